"""A run's own account of itself. The server's list of tasks lags, so nothing is read from there."""

import time
from dataclasses import dataclass, field

from prefect_chunks.engine.chunk import Outcome
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.survey import Survey
from prefect_chunks.storage.parts import Saved


@dataclass(repr=False)
class Record:
    request: Request
    started: float = field(default_factory=time.time)
    survey: Survey | None = None
    reasons: list[str] = field(default_factory=list)
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    rows_done: int = 0
    """Input rows dealt with in this run, those of running chunks included where that is known."""
    _rows_ended: int = 0

    def add(self, chunk: Chunk, outcome: Outcome) -> None:
        self.outcomes[chunk.id] = outcome
        self._rows_ended += chunk.rows
        self.rows_done = max(self.rows_done, self._rows_ended)

    @property
    def calls(self) -> int:
        return sum(outcome.calls for outcome in self.outcomes.values())

    @property
    def calls_reused(self) -> int:
        hits = self.survey.hits.values() if self.survey else ()
        return sum(s.section.calls for s in hits) + sum(o.reused for o in self.outcomes.values())

    def problems(self) -> list[str]:
        return [outcome.problem for _, outcome in sorted(self.outcomes.items()) if outcome.problem]

    def by_chunk(self) -> dict[int, Saved]:
        """The chunks that have a checkpoint, in order."""
        made = {number: o.saved for number, o in self.outcomes.items() if o.saved}
        return dict(sorted((made | (self.survey.hits if self.survey else {})).items()))

    def finished(self) -> list[Saved]:
        return list(self.by_chunk().values())

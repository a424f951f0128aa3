"""A run's own account of itself. The server's list of tasks lags, so nothing is read from there."""

import time
from dataclasses import dataclass, field

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.planning.step_plan import StepPlan
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.storage.parts import StoredChunk


class StepState:
    def __init__(self, plan: StepPlan, shared: Shared) -> None:
        self.plan, self.name, self._shared = plan, plan.identity.step.name, shared
        self.outcomes: dict[int, Outcome] = {}
        self.rows = sum(chunk.rows for chunk in plan.chunks)
        self.rows_stored = sum(plan.chunks[number].rows for number in plan.stored)
        self._before = self._counters()
        self._after: tuple[float, ...] | None = None
        self._ended = [0.0, 0.0, 0.0]
        self._failed_chunks = 0

    def _counters(self) -> tuple[float, ...]:
        return self._shared.rows.value, self._shared.calls.value, self._shared.dollars.value

    def add(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        self._failed_chunks += bool(outcome.problem)
        own = outcome.rows, outcome.calls, outcome.cost
        self._ended = [total + more for total, more in zip(self._ended, own, strict=True)]

    def end(self) -> None:
        """From here on, what the run counts is another step's."""
        self._after = self._counters()

    def _count(self, at: int) -> float:
        """Workers on this machine count as they go. Those of a cluster tell when a chunk ends."""
        return max(self._ended[at], (self._after or self._counters())[at] - self._before[at])

    @property
    def rows_done(self) -> int:
        """Input rows that this run has finished."""
        return min(int(self._count(0)), self.rows - self.rows_stored)

    @property
    def rows_finished(self) -> int:
        """With those of earlier runs. A chunk that failed, even after its last call, lacks one."""
        return max(0, min(self.rows_stored + self.rows_done, self.rows - self._failed_chunks))

    @property
    def calls(self) -> int:
        return int(self._count(1))

    @property
    def cost(self) -> float:
        return self._count(2)

    @property
    def calls_reused(self) -> int:
        whole = sum(saved.section.calls for saved in self.plan.stored.values())
        return whole + sum(outcome.reused for outcome in self.outcomes.values())

    def problems(self) -> list[str]:
        return [outcome.problem for _, outcome in sorted(self.outcomes.items()) if outcome.problem]

    def by_chunk(self) -> dict[int, StoredChunk]:
        """The chunks that are stored, in order."""
        made = {number: o.saved for number, o in self.outcomes.items() if o.saved}
        return dict(sorted((made | self.plan.stored).items()))

    def finished(self) -> list[StoredChunk]:
        return list(self.by_chunk().values())


@dataclass(repr=False)
class RunState:
    spec: JobSpec
    started: float = field(default_factory=time.time)
    plan: Plan | None = None
    steps: list[StepState] = field(default_factory=list)
    """Those that the run has reached."""
    reasons: list[str] = field(default_factory=list)
    """What is known to have changed."""
    likely_reason: str = ""
    """Why there are calls to make, where nothing is."""

    @property
    def failed_calls(self) -> int:
        return sum(o.failed_calls for step in self.steps for o in step.outcomes.values())

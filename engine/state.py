"""A run's own account of itself. The server's list of tasks lags, so nothing is read from there."""

from dataclasses import dataclass, field

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.planning.step_plan import StepPlan
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.storage.diff import Changes
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.wording import dollars


def may_spend(step: Step, code: Fingerprint) -> bool:
    """Whether it is a service, or its code uses this package, as a call of `spend` does."""
    return bool(step.service) or "prefect_chunks" in code.found.packages


class StepState:
    def __init__(self, plan: StepPlan, shared: Shared) -> None:
        self.plan, self.name, self._shared = plan, plan.identity.step.name, shared
        self.outcomes: dict[int, Outcome] = {}
        self.rows = sum(chunk.rows for chunk in plan.chunks)
        self.rows_stored = sum(plan.chunks[number].rows for number in plan.stored)
        self._before = self._counters()
        self._after: tuple[float, ...] | None = None
        self._ended = [0.0, 0.0, 0.0]
        self.answered = 0
        """Calls that a service made in bulk, whose results the chunks then find stored."""
        self._bulk_cost = self._reused_cost = 0.0
        self._stored_cost = sum(saved.section.cost for saved in plan.stored.values())
        self._planned = plan.calls
        self._failed_chunks = 0

    def _counters(self) -> tuple[float, ...]:
        return self._shared.rows.value, self._shared.calls.value, self._shared.dollars.value

    def add(self, number: int, outcome: Outcome) -> None:
        self.outcomes[number] = outcome
        self._reused_cost += outcome.reused_cost
        self._failed_chunks += bool(outcome.problem)
        own = outcome.rows, outcome.calls, outcome.cost
        self._ended = [total + more for total, more in zip(self._ended, own, strict=True)]

    def add_bulk(self, calls: int, amount: float) -> None:
        """Count calls that a service made outside any chunk."""
        self.answered += calls
        self._shared.dollars.add(amount)
        self._ended[2] += amount
        self._bulk_cost += amount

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
        return int(self._count(1)) + self.answered

    @property
    def calls_left(self) -> int:
        return max(0, self._planned - self.calls)

    @property
    def cost(self) -> float:
        """Dollars so far."""
        return self._count(2)

    @property
    def projected(self) -> float:
        """The dollars by the step's end, if the calls that are left cost what those so far did."""
        return self.cost * (1 + self.calls_left / self.calls) if self.calls else self.cost

    @property
    def saved(self) -> float:
        """What the results that were reused so far cost when they were made."""
        return self._stored_cost + max(0, round(self._reused_cost - self._bulk_cost, 9))

    @property
    def resume_at(self) -> float:
        """The time until which a service has asked the step to wait."""
        return self._shared.resume_at.value

    @property
    def calls_reused(self) -> int:
        whole = sum(saved.section.calls for saved in self.plan.stored.values())
        return whole + max(0, sum(o.reused for o in self.outcomes.values()) - self.answered)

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
    plan: Plan
    how_to_resume: str = ""
    steps: list[StepState] = field(default_factory=list)
    """Those that the run has reached."""
    accepted: list[Identity] = field(default_factory=list)
    """The steps that an `accept` was carried out for."""
    reasons: list[str] = field(default_factory=list)
    """What is known to have changed."""
    likely_reason: str = ""
    """Why there are calls to make, where nothing is."""
    changes: Changes | None = None
    """What the new version has added and removed, if there is one and that was quick to count."""

    @property
    def spec(self) -> JobSpec:
        return self.plan.spec

    @property
    def cost(self) -> float:
        return sum(step.cost for step in self.steps)

    @property
    def projected(self) -> float:
        """By the end of the current step: later ones are not planned yet."""
        return sum(step.projected for step in self.steps)

    @property
    def saved(self) -> float:
        return sum(step.saved for step in self.steps)

    @property
    def failed_calls(self) -> int:
        return sum(o.failed_calls for step in self.steps for o in step.outcomes.values())


def in_dollars(state: RunState | StepState) -> list[str]:
    """Phrases for what was spent, is projected and was saved. Empty where nothing has a cost."""
    phrases = [f"{dollars(state.cost)} spent"] if state.cost or state.saved else []
    if state.projected > state.cost:
        phrases.append(f"{dollars(state.projected)} projected")
    if state.saved:
        phrases.append(f"{dollars(state.saved)} saved by reuse")
    return phrases

"""What a run would do. The same plan and the same chunks, but without a call or a trace in the job."""

import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from prefect_chunks.engine.costs import require_prices
from prefect_chunks.engine.execution.executor import LocalExecutor
from prefect_chunks.engine.fanout import fan_out
from prefect_chunks.engine.observer import Tasks
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.planning import reasons
from prefect_chunks.engine.planning.accepting import accept_pending, refuse_paying_again
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.porting import require_known
from prefect_chunks.engine.result import StepCounts
from prefect_chunks.engine.run import step_config, workload
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import RunState, StepState, may_spend
from prefect_chunks.storage.errors import DamageError, SourceError, UpgradeError, UsageError
from prefect_chunks.storage.folder import Url, open_folder
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.pending import waiting_for


@dataclass(frozen=True)
class DryRun:
    rows: int
    """Input rows."""
    chunks: int
    chunks_reused: int
    calls: int
    calls_reused: int
    steps: dict[str, StepCounts]
    exact: bool
    """False if a step has calls to make before another. Later steps' calls are then an estimate,
    which takes the rows that are not computed yet to be new to them."""
    reasons: list[str]
    """Why there is work."""
    code_version: str
    """The value of `version` that stands for the code of the first step as it is now."""
    refusal: str | None = None
    """Why the run would stop before its first call."""
    cost: float | None = None
    """Dollars, by what stored calls cost. None if no step has a cost, or one's is not known yet."""
    pending: list[str] = field(default_factory=list)
    """Batches that a provider still has. Their requests count among `calls`, but are not sent again."""


def plan(source: Any, transform: Any, output: Url, **options: Any) -> DryRun:
    """What `map_chunks` would reuse and compute with these arguments. Nothing is called or stored."""
    require_known(options)
    settings = replace(Options(**options), max_errors=sys.maxsize)
    if settings.credentials or settings.source_credentials:
        raise UsageError("plan() needs no Prefect server, so it takes storage_options, not blocks.")
    spec = JobSpec.of(source, transform, output, settings)
    inputs = spec.inputs
    job = Job.read(spec.folder, settings.checkpoints, settings.storage_options)
    generation = job.refreshed_generation("plan") if settings.refresh else job.generation()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(LocalExecutor(spec, inputs, open_folder(scratch), print)) as executor,
    ):
        return _rehearse(Plan(spec, job, inputs, generation, executor))


def _rehearse(plan: Plan) -> DryRun:
    state, executor = RunState(plan, reasons=reasons.of_input(plan)), plan.executor
    refusals: list[str] = []
    with _noting_refusal(refusals):
        plan.spec.refuse_foreign_export()
        require_prices(plan.spec)
        plan.check_input()
        state.accepted = accept_pending(plan)

    chunks, counts, exact = plan.first_chunks(), {}, True
    is_priced = True
    unknown = 0.0  # Rows that earlier steps have yet to make.
    for identity in plan.steps:
        state.steps.append(step := StepState(plan.of_step(identity, chunks), executor.shared))
        if exact:  # Else the step's rows are not all known yet.
            with _noting_refusal(refusals):
                refuse_paying_again(plan, step.plan, identity in state.accepted)
        state.reasons += [plan.label(identity, why) for why in reasons.of_step(plan, identity)]
        if step.plan.accepted:
            state.reasons.append(plan.label(identity, "earlier results are kept, as accepted"))
        if step.plan.todo and not state.reasons:
            state.reasons.append(reasons.unexplained(plan, step.plan))
        calls = step.plan.calls + math.ceil(unknown / (identity.keying.batch_size or 1))
        if identity.step.functions:
            usual = plan.usual_cost(identity)
            cost = calls * usual if usual else None
            counts[step.name] = StepCounts(calls, step.plan.calls_reused, cost)
            if calls and usual is None and may_spend(identity.step, identity.code):
                is_priced = False
        if identity is plan.steps[-1]:
            break
        if step.plan.todo:  # The next step's keys need this one's stored results in today's order.
            config = step_config(plan, step.plan, executor.scratch, "0" * 8)
            work = workload(step.plan, identity.step, replace(config, dry=True))
            with executor.running(replace(work, calls=0, size=0)) as slots:
                fan_out(state, slots, Tasks(), lambda: None)
        exact = exact and not step.plan.calls
        missing = (
            step.rows - sum(outcome.rows for outcome in step.outcomes.values()) - step.rows_stored
        )
        unknown = (unknown + missing) * _rows_a_row(plan, step, missing)
        chunks = plan.next_chunks(step.plan, step.finished())

    calls = sum(step.calls for step in counts.values())
    costs = [step.cost for step in counts.values() if step.cost is not None]
    return DryRun(
        rows=state.steps[0].rows,
        chunks=sum(len(step.plan.chunks) for step in state.steps),
        chunks_reused=sum(len(step.plan.stored) for step in state.steps),
        calls=calls,
        calls_reused=sum(step.calls_reused for step in counts.values()),
        steps=counts,
        exact=exact,
        reasons=reasons.shortened(state.reasons),
        code_version=plan.steps[0].code_version,
        refusal=next(iter(refusals), None),
        cost=sum(costs) if costs and is_priced else None,
        pending=waiting_for(plan.job),
    )


@contextmanager
def _noting_refusal(refusals: list[str]) -> Iterator[None]:
    try:
        yield
    except (DamageError, SourceError, UpgradeError, UsageError) as error:
        refusals.append(str(error))


def _rows_a_row(plan: Plan, step: StepState, missing: int) -> float:
    """How many rows the step makes of one: by its stored results, or else by the published version."""
    if step.rows > missing:
        return sum(saved.section.rows for saved in step.finished()) / (step.rows - missing)
    head, position = plan.job.history.head, step.plan.identity.position
    if head and len(head.steps) == len(plan.steps):
        sections = [saved.section for saved in head.by_step(plan.job.folder)[position]]
        return sum(s.rows for s in sections) / max(1, sum(s.inputs for s in sections))
    return 1

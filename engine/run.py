"""The run loop: for each step, look up what is stored and call for the rest. Then publish.

Nothing here knows Prefect. The flow passes in its own `Tasks`, `Observer` and executor.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from prefect_chunks.engine import appended
from prefect_chunks.engine.costs import recording_dollars, require_prices
from prefect_chunks.engine.execution.context import StepConfig
from prefect_chunks.engine.execution.executor import Executor, LocalExecutor, Workload
from prefect_chunks.engine.fanout import fan_out
from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.engine.observer import Observer, Progress, Tasks
from prefect_chunks.engine.planning import reasons
from prefect_chunks.engine.planning.accepting import (
    accept_pending,
    confirm_if_used,
    refuse_paying_again,
)
from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.planning.step_plan import StepPlan, reads_of
from prefect_chunks.engine.publishing import publish_run, result_of
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.serving import serving
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import RunState, StepState
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import DamageError, NotPublishedError, RunFailedError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.job import Job, open_job
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.versions import read_manifest
from prefect_chunks.storage.wording import counted

MakeExecutor = Callable[[Job, Lease, Sequence[Input]], Executor]


def run_here(spec: JobSpec) -> Result:
    """Run a job on this machine, without Prefect."""
    observer = Observer()

    def make_executor(job: Job, _: Lease, inputs: Sequence[Input]) -> LocalExecutor:
        return LocalExecutor(spec, inputs, spec.local_scratch(job.checkpoints), observer.warn)

    return run_job(spec, observer, Tasks(), make_executor)


def run_job(spec: JobSpec, observer: Observer, tasks: Tasks, make_executor: MakeExecutor) -> Result:
    state = None
    try:
        with _holding_job(spec, observer, make_executor) as (plan, lease):
            state = RunState(plan, observer.how_to_resume)
            _check(state, observer)
            with recording_dollars(state, lease):
                _run_steps(state, observer, tasks, lease)
                if spec.options.limit:
                    result = result_of(state, published=False)
                else:
                    result = publish_run(state, lease, observer)
    except BaseException as error:
        observer.failed(state, error)
        raise
    observer.finished(state, result)
    return result


@contextmanager
def _holding_job(
    spec: JobSpec, observer: Observer, make_executor: MakeExecutor
) -> Iterator[tuple[Plan, Lease]]:
    """Wait for any other run of the job to end, and plan this one."""
    options = spec.options
    spec.refuse_foreign_export()
    require_prices(spec)
    inputs = spec.inputs
    seen = _published_generation(spec) if options.refresh else ""
    holding = open_job(spec.folder, observer.waiting, options.checkpoints, options.storage_options)
    with holding as (job, lease):
        if lease.waited and spec.paths:
            inputs = spec.list_inputs()
        generation, head = job.generation(), job.history.head
        # A refresh that another run published while this one waited is the one that was asked for.
        if options.refresh and not (lease.waited and head and head.generation != seen):
            generation = job.refreshed_generation(observer.run_id)
        with closing(make_executor(job, lease, inputs)) as executor:
            yield Plan(spec, job, inputs, generation, executor), lease


def _check(state: RunState, observer: Observer) -> None:
    """Raise if the run must not start, and carry out any `accept`."""
    plan = state.plan
    plan.check_input()
    for notice in appended.notices(plan):
        observer.warn(notice)
    state.reasons = reasons.of_input(plan)
    was_asked = bool(plan.history.accepting)
    with _using_up_accept(plan):
        state.accepted = accept_pending(plan)
    if was_asked and not state.accepted:
        observer.warn(reasons.NOTHING_TO_ACCEPT)


def _run_steps(state: RunState, observer: Observer, tasks: Tasks, lease: Lease) -> None:
    plan = state.plan
    chunks, planned = plan.first_chunks(), list[str]()
    for identity in plan.steps:
        step = StepState(plan.of_step(identity, chunks), plan.executor.shared)
        state.steps.append(step)
        planned += step.plan.keys
        confirm_if_used(plan.history, step.plan)
        with _using_up_accept(plan):
            refuse_paying_again(plan, step.plan, identity in state.accepted)
        _refuse_left_over(step.plan)
        _announce(state, observer)
        if step.plan.todo:
            plan.history.keys = planned.copy()
            plan.history.last_step, plan.history.run = plan.steps[-1].fingerprint, lease.token[:8]
        config = step_config(plan, step.plan, plan.job.checkpoints, lease.token)
        config = replace(config, filled=plan.columns_to_fill(step.plan))
        with serving(state, config, lease, observer.log) as ready:
            _do_step(state, workload(step.plan, ready, config), observer, tasks, lease)
        if identity is not plan.steps[-1]:
            chunks = plan.next_chunks(step.plan, step.finished())
    plan.history.keys = planned
    plan.write()


@contextmanager
def _using_up_accept(plan: Plan) -> Iterator[None]:
    """A run that stops to ask about an `accept` records that, so that the next one goes on."""
    try:
        yield
    except UsageError:
        plan.write_history()
        raise


def _published_generation(spec: JobSpec) -> str:
    try:
        return read_manifest(spec.folder).generation
    except NotPublishedError, DamageError:
        return ""


def _refuse_left_over(step: StepPlan) -> None:
    own = step.identity.step
    if step.calls and own.in_order and (names := Fingerprint(own.calls, own.kwargs).left_over):
        raise UsageError(
            f"{names[0]} still holds what an earlier run in this process put there, so the rows of "
            f"{own.name} would be wrong. The step made no call. Reset {names[0]} and "
            "run again, or make it in the __init__ of a class."
        )


def _announce(state: RunState, observer: Observer) -> None:
    plan, step = state.plan, state.steps[-1].plan
    identity, changes = step.identity, reasons.of_step(plan, step.identity)
    why = reasons.shortened([*changes, *(state.reasons if not identity.position else ())])
    state.reasons = [*state.reasons, *(plan.label(identity, change) for change in changes)]
    if step.todo:
        why = why or [reasons.unexplained(plan, step)]
        state.likely_reason = state.likely_reason or (why[0] if step.calls else "")
        counts = (
            f"{len(step.todo):,} of {len(step.chunks):,} chunks to do, with "
            f"{counted(step.calls, 'call')} to make and {step.calls_reused:,} reused"
        )
        observer.log(plan.label(identity, f"{counts}: {'; '.join(why)}."))
        for notice in reasons.shortened(plan.source.notices) if not identity.position else ():
            observer.warn(notice)
    for notice in reasons.notices(plan, step, changes):
        observer.warn(plan.label(identity, notice))


def step_config(plan: Plan, step: StepPlan, into: Folder, token: str) -> StepConfig:
    identity, options = step.identity, plan.spec.options
    return StepConfig(
        identity.fingerprint,
        identity.keying,
        identity is plan.steps[-1],
        tuple(options.remove_columns),
        options.max_errors,
        identity.digests,
        step.reads,
        into,
        plan.job.checkpoint_prefix(identity.fingerprint, token),
        plan.executor.cache,
        plan.spec.secrets,
    )


def workload(plan: StepPlan, step: Step, config: StepConfig) -> Workload:
    size = sum(plan.chunks[number].size for number in plan.todo)
    return Workload(step, plan.identity.code, config, len(plan.todo), plan.calls, size)


def _do_step(
    state: RunState, work: Workload, observer: Observer, tasks: Tasks, lease: Lease
) -> None:
    plan, step = state.plan, state.steps[-1]
    identity, executor = step.plan.identity, plan.executor

    def check_lease() -> None:
        lease.check()
        executor.shared.lease_expires.set(lease.expires)

    def note(reads: dict[str, str], finished: bool) -> None:
        is_trial = bool(plan.spec.options.limit)
        plan.history.note(identity, plan.generation, lease.token[:8], reads, finished, is_trial)

    with executor.running(work) if work.chunks else nullcontext() as slots:
        stored = step.plan.stored.items()
        tasks.stored([(plan.chunk_name(step.plan, n), step.plan.key(n), s) for n, s in stored])
        if slots:
            now = reads_of(plan.store.everything(identity.fingerprint), identity)
            note(step.plan.reads | now, finished=False)
            plan.write()  # Only now, when nothing can refuse the step any more.
            with observer.showing(Progress(step, plan.label(identity, ""))):
                fan_out(state, slots, tasks, check_lease)
    step.end()
    _keep_unchanged_errors(step, plan)
    note(_require_steady_reads(step, identity), finished=True)
    absent = [] if step.plan.stored else [outcome.unseen for outcome in step.outcomes.values()]
    if absent and (unseen := set.intersection(*absent)):
        observer.warn(f"remove_columns names {sorted(unseen)}, which no input row has.")


def _keep_unchanged_errors(step: StepState, plan: Plan) -> None:
    """A chunk whose failed rows all failed again is the published one, so nothing has changed."""

    def summary(saved: StoredChunk) -> Any:
        return saved.section.errors, saved.section.reads, Ledger.read(saved).calls["id"].tobytes()

    intact = plan.store.chunks(step.plan.identity.fingerprint)
    published = {s.section.key: s for s in reversed(intact) if s.folder is plan.job.folder}
    for outcome in step.outcomes.values():
        new = outcome.saved
        if new and new.section.errors and (old := published.get(new.section.key)):
            outcome.saved = old if summary(old) == summary(new) else new


def _require_steady_reads(step: StepState, identity: Identity) -> dict[str, str]:
    """What the step has read. Raises if its rows may come from two states of one file."""
    found = {pair for saved in step.finished() for pair in saved.section.reads.items()}
    reads = dict(sorted(found))
    binding = identity.counted(reads)
    now = {name: identity.digests.of(name) for name in binding} if step.outcomes else binding
    if changed := sorted(name for name, held in found if now.get(name, held) != held):
        raise RunFailedError(
            f"While the step {step.name} ran, {describe(changed[0])} changed, so some rows would be "
            "stale and nothing was published. Run again: it computes with the content as it is now. "
            "If only the step writes it, delete it, or move a database into a folder named cache. On "
            "a cluster, make sure that the workers see the same as the flow."
        )
    return reads

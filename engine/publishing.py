"""The end of a run: commit a version, write the export, clean up, and say what was done."""

from contextlib import suppress

from prefect_chunks.engine.appended import removed_columns, store_appended, with_appended_columns
from prefect_chunks.engine.fanout import joined
from prefect_chunks.engine.observer import Observer
from prefect_chunks.engine.planning.accepting import settle
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.result import Access, Result, StepCounts
from prefect_chunks.engine.state import RunState, StepState
from prefect_chunks.engine.unchanged import leave_note
from prefect_chunks.storage.checksums import to_checked_json
from prefect_chunks.storage.cleanup import clear_scratch, tidy
from prefect_chunks.storage.diff import count_changes
from prefect_chunks.storage.errors import ChunksError, StorageError
from prefect_chunks.storage.kept import next_expiry
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.publish import Draft, publish
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.versions import Manifest


def publish_run(state: RunState, lease: Lease, observer: Observer) -> Result:
    """Nothing that follows the commit can undo it."""
    plan, spec, options = state.plan, state.spec, state.spec.options
    job, inventory, executor = plan.job, plan.store.inventory, plan.executor
    before, published = job.history.head, False
    if before and plan.appended and not plan.source.rows:
        observer.log("The source has no rows, so there is nothing new to append.")
    else:
        draft = _draft(state, lease, observer.run_id)
        published = publish(job, lease, draft, inventory, options.keep_versions, executor.map)
        plan.history.removed = sorted(removed_columns(plan))
    head = job.history.head
    assert head
    if published:
        with suppress(ChunksError, FileNotFoundError):  # The version before may be damaged.
            state.changes = count_changes(job.folder, before, head)
    if before and state.changes:
        added, removed = state.changes.added, state.changes.removed
        observer.log(f"Rows since version {before.version}: {added:,} added, {removed:,} removed.")
    try:
        if spec.is_export:
            from prefect_chunks.storage.export import export

            lease.confirm()
            if marked := export(job.folder, head, spec.output, job.folder.options).marked:
                observer.log(f"Marked {marked:,} cells that a spreadsheet would run as formulas.")
    finally:
        if published:
            observer.published(state)
    result = result_of(state, published)
    try:
        for identity in plan.steps:
            settle(plan.history, identity)
        plan.history.trials = []
        plan.write_history()
        days = options.keep_results
        if dropped := tidy(job, lease, inventory, options.keep_checkpoints, days, executor.map):
            observer.log(
                f"Dropped {dropped:,} results that no kept version uses, because they are older than "
                f"keep_results={days:g} days or past 1 GB."
            )
        clear_scratch(executor.scratch)
        job.checkpoints.remove_empty()
        if _is_plain(plan, head):
            leave_note(spec, plan.inputs, result, next_expiry(job, days))
    except StorageError as error:
        observer.warn(f"Version {head.version} is published, but cleaning up failed. {error}")
    return result


def _is_plain(plan: Plan, head: Manifest) -> bool:
    """Whether the same request, input and job's files would leave a run nothing to do or to say."""
    options = plan.spec.options
    if options.refresh or options.checkpoints or plan.spec.is_export or head.append:
        return False
    if any(step.pinned for step in plan.steps) or any(file.cast for file in head.files):
        return False
    sections = (saved.section for saved in head.results(plan.job.folder))
    return not any(s.reads or s.row_reads or s.errors or s.cost for s in sections)


def _draft(state: RunState, lease: Lease, run: str) -> Draft:
    plan, steps = state.plan, [step.finished() for step in state.steps]
    schema = with_appended_columns(plan, joined(state).schema)
    appended = store_appended(plan, schema, lease.token) if plan.appended else None
    origins = to_checked_json(plan.origins.pieces)
    return Draft(steps, schema, plan.spec.options.features, plan.generation, run, origins, appended)


def _counts(step: StepState) -> StepCounts:
    has_cost = step.cost or any(saved.section.cost for saved in step.finished())
    return StepCounts(step.calls, step.calls_reused, step.cost if has_cost else None)


def result_of(state: RunState, published: bool) -> Result:
    plan, spec = state.plan, state.spec
    version = None if spec.options.limit else plan.job.history.number
    head = plan.job.history.head if version else None
    chunks = [step.finished() for step in state.steps]
    steps = {s.name: _counts(s) for s in state.steps if s.plan.identity.step.functions}
    costs = [counts.cost for counts in steps.values() if counts.cost is not None]
    url = spec.output if "://" in spec.output else spec.folder.url
    return Result(
        output=redact(spec.output),
        version=version,
        rows=head.total("rows") if head else sum(saved.section.rows for saved in chunks[-1]),
        chunks=sum(map(len, chunks)),
        chunks_reused=sum(len(step.plan.stored) for step in state.steps),
        calls=sum(counts.calls for counts in steps.values()),
        errors=sum(saved.section.errors for own in chunks for saved in own),
        calls_reused=sum(counts.calls_reused for counts in steps.values()),
        published=published,
        steps=steps,
        cost=sum(costs) if costs else None,
        _access=Access(url, spec.folder.options, () if version else chunks),
    )

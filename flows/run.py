"""The parent flow's work: plan, fan out, publish, clean up, report."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from prefect import get_run_logger
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from prefect_chunks.engine.collector import frozen
from prefect_chunks.engine.crew import Crew
from prefect_chunks.engine.headstart import LARGE_INPUT
from prefect_chunks.engine.landing import Ticket
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.result import Access, Result
from prefect_chunks.engine.station import Setup
from prefect_chunks.engine.survey import Survey, take_survey
from prefect_chunks.flows.cluster import ClusterCrew, runner_for
from prefect_chunks.flows.fanout import fan_out
from prefect_chunks.flows.progress import showing_progress
from prefect_chunks.flows.record import Record
from prefect_chunks.flows.report import post_report, summary
from prefect_chunks.storage.cleanup import SCRATCH, clear_scratch, tidy
from prefect_chunks.storage.errors import DamageError, NotPublishedError, StorageError
from prefect_chunks.storage.job import Job, open_job
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.parts import Saved
from prefect_chunks.storage.publish import Draft, publish
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.sealed import seal
from prefect_chunks.storage.versions import PLAN, read_manifest

PUBLISHED_EVENT = "prefect-chunks.version.published"
Logger = logging.Logger | logging.LoggerAdapter[logging.Logger]


class BusyError(Exception):
    """Raised by a `wait` that would rather skip the run."""


def run_job(request: Request, wait: Callable[[str], None]) -> Result:
    """Do a job inside a flow run. `wait` is told when another run holds the job."""
    log, record = get_run_logger(), Record(request)
    try:
        with frozen(), ExitStack() as exits:
            result = _run(record, log, wait, exits)
    except BusyError:
        raise
    except BaseException as error:
        post_report(record, None, error)
        raise
    post_report(record, result, None)
    log.info(summary(record, result))
    return result


def _run(record: Record, log: Logger, wait: Callable[[str], None], exits: ExitStack) -> Result:
    request, options = record.request, record.request.options
    context = FlowRunContext.get()
    assert context
    assert context.flow_run
    request.refuse_foreign_export()
    inputs = request.list_inputs()
    seen = _published_generation(request) if options.refresh else ""
    job, lease = exits.enter_context(
        open_job(request.folder, wait, options.checkpoints, options.storage_options)
    )
    if lease.waited and request.names_files:
        inputs = request.list_inputs()

    generation, run = job.generation(), str(context.flow_run.id)
    head = job.history.head
    # A refresh that another run published while this one waited is the one that was asked for.
    if options.refresh and not (lease.waited and head and head.generation != seen):
        generation = job.refreshed_generation(run)

    runner: TaskRunner[Any] = context.task_runner
    if options.cluster:
        runner = exits.enter_context(runner_for(options.cluster))
    crew: Crew | ClusterCrew
    if isinstance(runner, ThreadPoolTaskRunner):
        crew, scratch = Crew(request, inputs, log.warning), request.local_scratch(job.checkpoints)
    else:
        crew = ClusterCrew(request, runner, Ticket(job.folder, lease.token))
        scratch = job.checkpoints.sub(SCRATCH)
    exits.enter_context(closing(crew))
    large = sum(source.size for source in inputs) > LARGE_INPUT
    if (large and not head) or isinstance(crew, ClusterCrew):
        crew.warm_up()

    survey = take_survey(
        request, job, inputs, generation, scratch, crew.width, crew.spread, crew.scan, crew.scanned
    )
    survey.refuse_shrinking()
    record.survey, record.reasons = survey, survey.reasons()
    prefix = job.checkpoint_prefix(survey.work, lease.token)
    if todo := survey.todo:
        cache = scratch.url if isinstance(crew, Crew) and scratch.is_local else None
        bare = replace(options, fn_kwargs={}, features={})
        crew.start(
            Setup(bare, survey.work, job.checkpoints, prefix, cache, request.secrets), len(todo)
        )
        survey.lend(crew.keys, crew.width)
        _announce(record, survey, log)

    # Nothing is recorded until nothing can refuse the run, and a trial binds no later run.
    if generation != job.generation():
        job.start_generation(generation, trial=bool(options.limit))
    if options.limit:
        survey.plan.memory.recipe = survey.last.recipe
    if survey.plan.memory != survey.last:
        job.folder.write(PLAN, [seal(survey.plan.memory)])

    with showing_progress(record, log):
        schema = fan_out(record, crew, runner, lease).schema
    crew.close()
    if not survey.hits and (
        unseen := set.intersection(*(o.unseen for o in record.outcomes.values()))
    ):
        log.warning(f"remove_columns names {sorted(unseen)}, which no input row has.")
    chunks = record.finished()
    if options.limit:
        return _result(record, chunks, None, False)

    draft = Draft(survey.without_vain_retries(chunks), schema, options.features, generation, run)
    published = publish(job, lease, draft, survey.inventory, options.keep_versions, crew.spread)
    _finish(request, job, lease, survey, published, prefix, log)
    return _result(record, chunks, job.history.number, published)


def _published_generation(request: Request) -> str:
    try:
        return read_manifest(request.folder).generation
    except (NotPublishedError, DamageError):
        return ""


def _announce(record: Record, survey: Survey, log: Logger) -> None:
    options, recipe = record.request.options, record.request.recipe
    log.info(
        f"{len(survey.todo):,} of {len(survey.plan.chunks):,} chunks to do, with "
        f"{survey.calls_needed:,} calls to make and {survey.calls_saved:,} reused: "
        f"{'; '.join(record.reasons)}."
    )
    if recipe.unexplained and not options.version:
        log.warning(
            f"The transform holds a {recipe.unexplained[0]}, which has no stable hash and was built "
            "by code that could not all be found. If you change how it is built, change version= too."
        )
    if options.timeout and not any(step.waits for step in record.request.steps):
        log.warning(
            "timeout interrupts only async calls. Others are awaited and their results kept."
        )


def _finish(
    request: Request,
    job: Job,
    lease: Lease,
    survey: Survey,
    published: bool,
    prefix: str,
    log: Logger,
) -> None:
    """All that follows the commit. None of it can undo the new version."""
    head = job.history.head
    assert head
    try:
        if request.is_export:
            from prefect_chunks.storage.export import export

            lease.confirm()
            exported = export(job.folder, head, request.output, job.folder.options)
            if exported.marked:
                log.info(
                    f"Marked {exported.marked:,} cells that a spreadsheet would run as formulas."
                )
    finally:
        if published:
            output = redact(request.output if request.is_export else job.folder.url)
            emit_event(
                PUBLISHED_EVENT,
                resource={
                    "prefect.resource.id": f"prefect-chunks.dataset.{output}",
                    "prefect.resource.name": output,
                },
                payload={
                    "output": output,
                    "version": head.version,
                    "rows": head.total("rows"),
                    "errors": head.total("errors"),
                },
            )
    try:
        tidy(job, lease, survey.inventory, prefix, request.options.keep_checkpoints)
        clear_scratch(survey.scratch)
        job.checkpoints.remove_empty()
    except StorageError as error:
        log.warning(f"Version {head.version} is published, but cleaning up failed. {error}")


def _result(record: Record, chunks: list[Saved], version: int | None, published: bool) -> Result:
    request = record.request
    assert record.survey
    url = request.output if "://" in request.output else request.folder.url
    return Result(
        output=redact(request.output),
        version=version,
        rows=sum(saved.section.rows for saved in chunks),
        chunks=len(chunks),
        chunks_reused=len(record.survey.hits),
        calls=record.calls,
        errors=sum(saved.section.errors for saved in chunks),
        calls_reused=record.calls_reused,
        published=published,
        _access=Access(url, request.folder.options, () if version else chunks),
    )

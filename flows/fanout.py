"""One Prefect task a chunk, submitted through a bounded window."""

import queue
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner

from prefect_chunks.engine.chunk import Outcome
from prefect_chunks.engine.crew import Crew
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.station import explain
from prefect_chunks.flows.cluster import ClusterCrew
from prefect_chunks.flows.record import Record
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.errors import RunFailedError, SchemaConflictError
from prefect_chunks.storage.lease import Lease
from prefect_chunks.tasks.chunk import ChunkError, Work, process_chunk

MOST_CACHED_TASKS = 100  # Each costs the server tens of milliseconds, so the rest are only counted.
MOST_FAILURES_IN_A_ROW = 8
_TICK = 0.02


def fan_out(
    record: Record, crew: Crew | ClusterCrew, runner: TaskRunner[Any], lease: Lease
) -> Joiner:
    """Finish every chunk, noting each outcome in `record`, and return their joint schema.

    Raises:
        RunFailedError: Some chunks failed. The others have finished, unless many failed in a row.
        SchemaConflictError: Two chunks disagree. No further chunk was started.
    """
    survey, options = record.survey, record.request.options
    assert survey
    joiner, conflict = _joined(record, options.features), None
    chunks, waiting = survey.plan.chunks, deque(survey.todo)
    cached = deque(sorted(survey.hits)[:MOST_CACHED_TASKS])
    running: dict[int, PrefectFuture[Any]] = {}
    ended: queue.Queue[Chunk] = queue.Queue()
    rows_started = failures_in_a_row = failed_calls = 0

    while waiting or running or cached:
        lease.check()
        crew.board.allow_until(lease.expires)
        record.rows_done = max(crew.board.rows, record.rows_done)
        while waiting and crew.has_room(len(running), rows_started) and ended.empty():
            chunk = waiting.popleft()
            work = Work(chunk.name, crew.job_for(survey.order(chunk), failed_calls))
            running[chunk.id] = future = runner.submit(process_chunk, {"work": work})
            future.add_done_callback(lambda _, chunk=chunk: ended.put(chunk))
            rows_started += chunk.rows
        if cached:
            process_chunk(Work(chunks[cached.popleft()].name))
        with suppress(queue.Empty):
            chunk = ended.get(block=bool(running) and not cached, timeout=_TICK)
            outcome = _outcome(running.pop(chunk.id), chunk, record)
            record.add(chunk, outcome)
            failed_calls += outcome.failed_calls
            failures_in_a_row = failures_in_a_row + 1 if outcome.problem else 0
            try:
                if outcome.saved:
                    joiner.add(outcome.saved.schema, chunk.name)
            except SchemaConflictError as error:
                conflict = error
                crew.board.stop()
            if conflict or failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
                waiting.clear()

    if conflict:
        _joined(record, options.features)  # Names the same chunks, whichever finished first.
        raise _kept(conflict, record)
    if any(outcome.saved is None for outcome in record.outcomes.values()):
        raise RunFailedError(_failure(record))
    if failed_calls > options.max_errors:  # On a cluster, chunks cannot count together.
        raise RunFailedError(
            f"{failed_calls} calls failed, more than max_errors={options.max_errors}, so nothing "
            f"was published.\n{_how_to_resume(record)}"
        )
    return _joined(record, None)


def _joined(record: Record, mixable: Collection[str] | None) -> Joiner:
    """The schemas of the finished chunks, in order."""
    assert record.survey
    joiner, chunks = Joiner(mixable=mixable), record.survey.plan.chunks
    try:
        for number, saved in record.by_chunk().items():
            joiner.add(saved.schema, chunks[number].name)
    except SchemaConflictError as error:
        raise _kept(error, record) from None
    return joiner


def _outcome(future: PrefectFuture[Any], chunk: Chunk, record: Record) -> Outcome:
    try:
        result = future.result(raise_on_failure=False)
    except Exception as error:
        result = error
    if isinstance(result, ChunkError):
        return result.outcome
    if isinstance(result, Outcome):
        return result
    line, trace = explain(result, record.request.secrets)
    return Outcome(problem=f"{chunk.name} failed: {line}\n{trace}".strip(), ended=time.time())


def _kept(error: SchemaConflictError, record: Record) -> SchemaConflictError:
    return SchemaConflictError(f"{error} Nothing was published.\n{_how_to_resume(record)}")


def _failure(record: Record) -> str:
    assert record.survey
    problems = record.problems()
    total, unstarted = (
        len(record.survey.plan.chunks),
        len(record.survey.todo) - len(record.outcomes),
    )
    lines = [f"{len(problems)} of {total} chunks failed, so nothing was published."]
    if unstarted:
        lines[0] += f" After so many failures in a row, {unstarted} were not started."
    lines += ["", *problems[:1], "", *(p.partition("\n")[0] for p in problems[1:6])]
    lines += [f"... and {len(problems) - 6} more."] * (len(problems) > 6)
    return "\n".join([*lines, _how_to_resume(record)])


def _how_to_resume(record: Record) -> str:
    assert record.survey
    advice = (
        f"Finished work is saved in {record.survey.job.checkpoints}. "
        "To resume, run the same job again, or press Retry in the Prefect UI."
    )
    if record.request.options.version or not record.request.steps:
        return advice
    return (
        f'{advice} If you fix the code first, add version="{record.request.code_version}" to keep '
        "that work."
    )

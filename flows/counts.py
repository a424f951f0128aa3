"""A report's counts of rows, calls and chunks, by step."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from prefect_chunks.engine.state import RunState, StepState
from prefect_chunks.flows.markdown import Quoting, table
from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import StoredChunk, inspect_part

_CALLS = ["Rows finished", "Calls made", "Calls reused", "Calls kept"]
_CHUNKS = ["Chunks reused", "Chunks computed", "Chunks failed", "Chunks not done"]
_LONGEST_NAME = 14  # Of a step, on one line beside four columns.


@dataclass
class _Stored:
    """What storage holds of a step."""

    chunks: dict[int, StoredChunk]
    calls: int | None
    """None if storage could not be asked."""


def counts_section(state: RunState, quote: Quoting) -> list[str]:
    assert state.plan
    calls, chunks = [], []
    for step in state.steps:
        stored = _stored(step, state.plan.job)
        calls.append(_of_calls(step, stored))
        chunks.append(_of_chunks(step, stored))

    def by_step(header: list[str], rows: list[list[str]]) -> str:
        steps = state.spec.steps
        if len(steps) == 1:
            return table(header, rows)
        rows = rows + [["not started", "", "", ""] for _ in steps[len(rows) :]]
        names = (quote.inline(step.name, longest_word=_LONGEST_NAME) for step in steps)
        return table(["Step", *header], ([n, *row] for n, row in zip(names, rows, strict=True)))

    legend = "A call takes one row or one batch. Those made include any that failed. Those kept "
    legend += "have a stored result, which the next run reuses."
    if cost := sum(step.cost for step in state.steps):
        legend += f" This run spent ${cost:,.4f}." if cost < 1 else f" This run spent ${cost:,.2f}."
    return [by_step(_CALLS, calls), legend, by_step(_CHUNKS, chunks)]


def _of_calls(step: StepState, stored: _Stored) -> list[str]:
    is_done = len(step.by_chunk()) == len(step.plan.chunks)
    reused = step.calls_reused if is_done else step.plan.calls_reused
    # A cluster's workers tell nothing of a chunk that was cut short, but its calls are stored.
    made = max(step.calls, (stored.calls or 0) - reused)
    rows = max(step.rows_finished, sum(step.plan.chunks[n].rows for n in stored.chunks))
    kept = "unknown" if stored.calls is None else f"{stored.calls:,}"
    return [f"{rows:,} of {step.rows:,}", f"{made:,}", f"{reused:,}", kept]


def _of_chunks(step: StepState, stored: _Stored) -> list[str]:
    reused = len(step.plan.stored)
    failed = sum(bool(o.problem) for n, o in step.outcomes.items() if n not in stored.chunks)
    not_done = len(step.plan.chunks) - len(stored.chunks) - failed
    return [f"{count:,}" for count in (reused, len(stored.chunks) - reused, failed, not_done)]


def _stored(step: StepState, job: Job) -> _Stored:
    """A chunk that failed or was cut short has saved calls of which the run has no account."""
    chunks = step.by_chunk()
    calls = 0
    with suppress(StorageError):
        written = _written_for_unfinished(step, job) if len(chunks) < len(step.plan.chunks) else {}
        for number in step.plan.todo:
            files = written.get(number, [])
            if whole := next((saved for saved in files if saved.section.key), None):
                chunks[number] = whole
            elif number not in chunks:
                # Small files of calls are joined into larger ones, so a call may be in two.
                ids = {int(id) for saved in files for id in Ledger.read(saved).calls["id"]}
                calls += len(ids) + sum(len(hit.indices) for hit in step.plan.hits.get(number, ()))
        return _Stored(chunks, calls + sum(saved.section.calls for saved in chunks.values()))
    return _Stored(chunks, None)


def _written_for_unfinished(step: StepState, job: Job) -> dict[int, list[StoredChunk]]:
    """By chunk, the files that this run wrote for those of the step that it did not see finish."""
    folder, finished = job.checkpoints, step.by_chunk()
    fingerprint, numbers = step.plan.identity.fingerprint, {}
    for name in folder.list().keys() - job.pending.keys():
        if (match := CHECKPOINT.fullmatch(name)) and fingerprint.startswith(match[2]):
            numbers[name] = int(name.split("-")[-2])
    names = [name for name, number in numbers.items() if number not in finished]
    files: dict[int, list[StoredChunk]] = defaultdict(list)
    inspections = ahead(lambda name: inspect_part(folder, name), names, folder.readers)
    for name, found in zip(names, inspections, strict=True):
        if found.intact and found.part:
            files[numbers[name]] += found.part.saved(folder, name)
    return files

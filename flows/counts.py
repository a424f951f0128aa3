"""A report's counts of rows, calls and chunks, by step."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from prefect_chunks.engine.state import RunState, StepState, in_dollars
from prefect_chunks.flows.markdown import Quoting, table
from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import StoredChunk, inspect_part

Counts = dict[str, str]
"""A line of a table, by heading."""
_LONGEST_NAME = 12  # Of a step, on one line beside five columns.


@dataclass
class _Stored:
    """What storage holds of a step."""

    chunks: dict[int, StoredChunk]
    calls: int | None
    """None if storage could not be asked."""

    @property
    def errors(self) -> int:
        return sum(saved.section.errors for saved in self.chunks.values())


def counts_section(state: RunState, quote: Quoting) -> list[str]:
    stored = [_stored(step, state.plan.job) for step in state.steps]
    calls = list(map(_of_calls, state.steps, stored, strict=True))
    chunks = list(map(_of_chunks, state.steps, stored, strict=True))
    has_errors = any(own.errors for own in stored)

    def by_step(header: list[str], rows: list[Counts]) -> str:
        steps = state.spec.steps
        rows = rows + [{header[0]: "not started"} for _ in steps[len(rows) :]]
        if len(steps) > 1:
            names = (quote.inline(step.name, longest_word=_LONGEST_NAME) for step in steps)
            rows = [{"Step": name, **row} for name, row in zip(names, rows, strict=True)]
            header = ["Step", *header]
        return table(header, ([row.get(name, "") for name in header] for row in rows))

    legend = "A call takes one row or one batch. Those made include any that failed. Those kept "
    legend += "have a stored result, which the next run reuses."
    if money := in_dollars(state):
        legend += f" This run: {', '.join(money)}."
    header = [name for name in calls[0] if has_errors or name != "Rows set aside"]
    return [by_step(header, calls), legend, by_step(list(chunks[0]), chunks)]


def _of_calls(step: StepState, stored: _Stored) -> Counts:
    is_done = len(step.by_chunk()) == len(step.plan.chunks)
    reused = step.calls_reused if is_done else step.plan.calls_reused
    # A cluster's workers tell nothing of a chunk that was cut short, but its calls are stored.
    made = max(step.calls, (stored.calls or 0) - reused)
    rows = max(step.rows_finished, sum(step.plan.chunks[n].rows for n in stored.chunks))
    return {
        "Rows finished": f"{rows - stored.errors:,} of {step.rows:,}",
        "Rows set aside": f"{stored.errors:,}",
        "Calls made": f"{made:,}",
        "Calls reused": f"{reused:,}",
        "Calls kept": "unknown" if stored.calls is None else f"{stored.calls:,}",
    }


def _of_chunks(step: StepState, stored: _Stored) -> Counts:
    reused = len(step.plan.stored)
    failed = sum(bool(o.problem) for n, o in step.outcomes.items() if n not in stored.chunks)
    return {
        "Chunks reused": f"{reused:,}",
        "Chunks computed": f"{len(stored.chunks) - reused:,}",
        "Chunks failed": f"{failed:,}",
        "Chunks not done": f"{len(step.plan.chunks) - len(stored.chunks) - failed:,}",
    }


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

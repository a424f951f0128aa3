"""`accept` and `redo`: telling the next run which stored results are still good, and which are not."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from prefect_chunks.engine.planning.history import StepHistory, StepRecord
from prefect_chunks.engine.planning.lineage import CLAIM
from prefect_chunks.engine.planning.store import ResultStore
from prefect_chunks.engine.summary import log
from prefect_chunks.storage.checksums import read_cache
from prefect_chunks.storage.columns.hashes import ordinals
from prefect_chunks.storage.errors import UpgradeError, UsageError
from prefect_chunks.storage.folder import Url
from prefect_chunks.storage.job import Job, open_job
from prefect_chunks.storage.ledger import CALL, Ledger, readable_ledgers
from prefect_chunks.storage.loading import load_marked
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.status import find_job
from prefect_chunks.storage.store import CheckpointStore
from prefect_chunks.storage.versions import CLAIMS, Manifest, read_manifest

StorageOptions = Mapping[str, Any] | None


@contextmanager
def _editing(
    output: Url, storage_options: StorageOptions, checkpoints: Url | None
) -> Iterator[tuple[Job, StepHistory]]:
    folder = find_job(output, storage_options, checkpoints).folder
    with open_job(folder, log, checkpoints, storage_options) as (job, lease):
        yield job, (history := StepHistory.read(job))
        lease.confirm()
        history.write(job)


def accept(
    output: Url | CheckpointStore,
    step: str | None = None,
    *,
    cancel: bool = False,
    storage_options: StorageOptions = None,
    checkpoints: Url | None = None,
) -> None:
    """Have the next run take a step's most recent results from other code as made by today's code.

    Only that run does so, and it records this for good. A later edit is noticed again. `step` may
    be left out if only one has changed. `cancel` takes back what no run has carried out yet: for
    that step, or for all. Given a `CheckpointStore`, it keeps what `checkpointed` stored there in
    format 1.
    """
    if isinstance(output, CheckpointStore):
        if cancel:
            raise UsageError("A store accepts at once, so there is nothing to cancel.")
        return output.accept_format_1()
    with _editing(output, storage_options, checkpoints) as (_, history):
        if not cancel:
            history.accepting.append(step or "")
        elif step and step not in history.accepting:
            raise UsageError(
                f"No accept is waiting for the step {step!r}. Nothing was changed. To cancel every "
                "one that `prefect-chunks status` lists, leave the step out."
            )
        else:
            history.accepting = [name for name in history.accepting if step and name != step]


def redo(
    output: Url,
    where: Callable[[dict[str, Any]], Any] | None = None,
    *,
    errors: bool = False,
    step: str | None = None,
    storage_options: StorageOptions = None,
    checkpoints: Url | None = None,
) -> int:
    """Discard a step's results for the published rows where `where(row)` holds. Returns how many.

    With `errors`, also or only those behind the rows that were set aside. The next run calls for
    them, and later steps follow where their input then differs.
    """
    if where is None and not errors:
        raise UsageError(
            "redo needs where or errors=True. To compute every row again, run with refresh."
        )
    with _editing(output, storage_options, checkpoints) as (job, history):
        head = read_manifest(job.folder)
        steps = head.by_step(job.folder)
        if steps[0][0].section.format == 1:
            raise UpgradeError(
                f"An earlier release published {job.folder}. Run the job once, then redo."
            )
        position, name = _find_step(steps, history, step)
        dataset = load_marked(job.folder, head) if where else []
        rows = np.array([n for n, row in enumerate(dataset) if where and where(row)], np.int64)
        for chunks in reversed(steps[position + 1 :]):
            rows = _behind(chunks, rows, errors)[1]
        calls = _behind(steps[position], rows, False)[0]
        # A record with this step beside it is of another one, which had the name at the time.
        own = steps[position][-1].section.fingerprint
        records = (r for r in history.records if r.name == name and own not in r.beside.values())
        fingerprints = {record.fingerprint for record in records}
        earlier = _with_keys(job, fingerprints, calls["key"][:, 0])
        used = np.concatenate([ledger.calls["id"] for ledger in readable_ledgers(steps[position])])
        claims = read_cache(job.folder, CLAIMS, dict[str, bytes]) or {}
        used = np.append(used, np.frombuffer(b"".join(claims.values()), CLAIM)["result"])
        ids = [history.retired_ids, calls["id"], np.setdiff1d(earlier, used)]
        history.retired = np.unique(np.concatenate(ids)).tobytes()
    return len(calls)


def restore(job: Job, manifest: Manifest) -> None:
    """Before a rollback to this version, take back any `redo` of its results.

    Its code becomes the latest, so that `accept` takes its results and not those that were rejected.
    """
    history, results = StepHistory.read(job), manifest.results(job.folder)
    if len(retired := history.retired_ids):
        for ledger in readable_ledgers(results):
            retired = np.setdiff1d(retired, ledger.calls["id"])
        history.retired = retired.tobytes()
    reads = {saved.section.fingerprint: saved.section.reads for saved in results}

    def made_it(record: StepRecord) -> bool:
        found = reads.get(record.fingerprint)
        return found is not None and all(record.reads.get(n, d) == d for n, d in found.items())

    history.records = (
        sorted(history.records, key=made_it) if any(map(made_it, history.records)) else []
    )
    history.write(job)


def _find_step(
    steps: Sequence[Sequence[StoredChunk]], history: StepHistory, name: str | None
) -> tuple[int, str]:
    latest = {record.fingerprint: record.name for record in history.records}
    names = [
        latest.get(chunks[-1].section.fingerprint, f"step {n}") for n, chunks in enumerate(steps, 1)
    ]
    if name in names or (name is None and len(names) == 1):
        return (names.index(name), name) if name else (0, names[0])
    problem = f"has no step {name!r}" if name else "has several steps"
    raise UsageError(
        f"The published version {problem}. Nothing was changed. Name the step to redo: {', '.join(names)}."
    )


def _behind(chunks: Sequence[StoredChunk], rows: Any, errors: bool) -> tuple[Any, Any]:
    """The calls that made these rows of a step's output, and the input rows that those came from.

    With `errors`, the latter include the rows that the step set aside.
    """
    calls, inputs = [np.empty(0, CALL)], [np.empty(0, np.int64)]
    first_row = first_input = 0
    for saved in chunks:
        section = saved.section
        own = rows[(first_row <= rows) & (rows < first_row + section.rows)] - first_row
        if not section.appended and (len(own) or (errors and section.errors)):
            ledger = Ledger.read(saved)
            numbers = np.unique(np.searchsorted(np.cumsum(ledger.calls["rows"]), own, "right"))
            calls.append(made := ledger.calls[numbers])
            # Any input row of a regrouped batch may be behind any of its output rows.
            sizes = ledger.calls["inputs"]
            starts = (np.cumsum(sizes, dtype=np.int64) - sizes)[numbers]
            counts = made["inputs"] * (made["inputs"] != made["rows"])
            whole = ledger.called_rows()[np.repeat(starts, counts) + ordinals(counts)]
            found = [ledger.parents()[own], whole, ledger.skipped if errors else whole]
            inputs.append(first_input + np.concatenate(found).astype(np.int64))
        first_row, first_input = first_row + section.rows, first_input + section.inputs
    return np.concatenate(calls), np.unique(np.concatenate(inputs))


def _with_keys(job: Job, fingerprints: set[str], keys: Any) -> Any:
    """The ids of all stored results that have one of these keys."""
    store = ResultStore(job, fingerprints, job.folder.each)
    chunks = [saved for fingerprint in fingerprints for saved in store.everything(fingerprint)]
    calls = (ledger.calls for ledger in readable_ledgers(chunks))
    return np.concatenate(
        [np.empty(0, np.uint64), *(c["id"][np.isin(c["key"][:, 0], keys)] for c in calls)]
    )

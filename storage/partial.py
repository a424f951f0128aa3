"""The rows that the latest run has saved so far. They are read without the lease, during a run too.

A finished chunk of the last step holds whole rows. All other saved calls have a preview: a copy with
the input columns, and in place of a ledger the position of each row's call in its chunk.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa

from prefect_chunks.storage.checksums import read_cache
from prefect_chunks.storage.columns.tables import concat, take
from prefect_chunks.storage.errors import DamageError, NotPublishedError
from prefect_chunks.storage.job import CHECKPOINT, PREVIEW, Job
from prefect_chunks.storage.parts import StoredChunk, read_footer
from prefect_chunks.storage.versions import STEPS, History

_ATTEMPTS = 20


class LastPlan(msgspec.Struct):
    keys: list[str] = []
    accepting: list[str] = []
    last_step: str = ""
    run: str = ""


def saved_rows(job: Job) -> list[tuple[str, pa.Table]] | None:
    """Each chunk's split and saved rows, from the furthest step that has any.

    None if the current version is the latest work.

    Raises:
        NotPublishedError: Nothing is saved or published.
    """
    for _ in range(_ATTEMPTS):
        try:
            return _saved_rows(job)
        except FileNotFoundError as error:  # The run has replaced a file since it was listed.
            if isinstance(error, NotPublishedError):
                raise
            job.list_again()
            job.history = History.read(job.folder, job.files)
    return _saved_rows(job)


def _saved_rows(job: Job) -> list[tuple[str, pa.Table]] | None:
    plan, head = read_cache(job.folder, STEPS, LastPlan) or LastPlan(), job.history.head
    places = {key: at for at, key in enumerate(plan.keys)}
    pending = [saved for saved in _pending(job, plan) if saved.section.key in places]
    if not pending:
        if head:
            return None
        raise NotPublishedError(
            f"No row is saved at {job.folder} yet. If the job has checkpoints=, pass it here too."
        )
    step = max(pending, key=lambda saved: places[saved.section.key]).section.fingerprint
    published = head.by_step(job.folder)[-1] if head else []
    chunks = [s for s in (*published, *pending) if s.section.fingerprint == step]
    reads = {name: found for saved in chunks for name, found in saved.section.reads.items()}
    by_key: dict[str, list[StoredChunk]] = defaultdict(list)
    for saved in reversed(chunks):
        if saved.section.reads.items() <= reads.items():  # Not those of an earlier prompt file.
            by_key[saved.section.key].append(saved)
    found = [by_key[key] for key in plan.keys if key in by_key]
    tables = job.checkpoints.each(_rows_of, found)
    return [(own[0].section.split, table) for own, table in zip(found, tables, strict=True)]


def _pending(job: Job, plan: LastPlan) -> list[StoredChunk]:
    """The checkpoints that hold whole rows, the latest last."""

    def holds_rows(name: str) -> bool:
        if match := PREVIEW.fullmatch(name):
            return int(match[1]) >= job.computed
        match = CHECKPOINT.fullmatch(name)
        if not match or int(match[1]) < job.computed:
            return False
        return match[3] == "arrow" and match[2] == plan.last_step[:12]

    def read(name: str) -> list[StoredChunk]:
        try:
            part = read_footer(job.checkpoints, name, job.pending[name].size)
        except DamageError:
            return []
        return part.saved(job.checkpoints, name)

    def age(name: str) -> tuple[bool, bool, int]:
        return f"-{plan.run}-" in name, name.endswith(".arrow"), job.pending[name].changed_ns

    names = sorted(filter(holds_rows, job.pending), key=age)
    return [saved for own in job.checkpoints.each(read, names) for saved in own]


def _rows_of(chunks: Sequence[StoredChunk]) -> pa.Table:
    """One chunk's rows in order, from all that is stored of it, the latest first."""
    if finished := [saved for saved in chunks if not PREVIEW.fullmatch(saved.name)]:
        return finished[0].mapped(None)
    tables, positions = [], np.empty(0, np.uint32)
    for saved in chunks:
        data, ledger = saved.fetch()
        own = np.frombuffer(ledger, "<u4")
        rows = np.flatnonzero(~np.isin(own, positions))
        tables.append(take(saved.table(data), rows))
        positions = np.append(positions, own[rows])
    return take(concat(tables), np.argsort(positions, kind="stable"))

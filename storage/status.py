"""Looking at a job from outside a run."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prefect_chunks.storage.access import job_folder
from prefect_chunks.storage.checksums import read_cache
from prefect_chunks.storage.cleanup import record_stamps
from prefect_chunks.storage.errors import NotPublishedError
from prefect_chunks.storage.folder import Url
from prefect_chunks.storage.inventory import take_inventory
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.kept import chunks_in, kept_files
from prefect_chunks.storage.lease import holder
from prefect_chunks.storage.names import MARKER, STATE
from prefect_chunks.storage.partial import LastPlan
from prefect_chunks.storage.pending import read_dollars, waiting_for
from prefect_chunks.storage.versions import STEPS


@dataclass(frozen=True)
class Status:
    running: bool
    version: int | None
    published: datetime | None
    rows: int
    errors: int
    chunks: int
    """How many the latest run has planned, over the steps that it has reached."""
    chunks_done: int
    unpublished_calls: int
    """Calls that are saved in checkpoints, for a later run to reuse."""
    kept_bytes: int
    """The size of the results that no kept version uses, which stay for `keep_results` days."""
    cost: float | None
    """The dollars that the latest run has spent so far. None if no call has had a cost."""
    cost_projected: float | None
    cost_saved: float | None
    """What the results that it reused had cost."""
    pending: list[str]
    """A line for each batch of requests that a provider has, and a run has yet to collect."""
    accepting: list[str]
    """The steps whose results the next run is to accept. `*` is whichever one has changed."""


def find_job(
    output: Url, storage_options: Mapping[str, Any] | None = None, checkpoints: Url | None = None
) -> Job:
    job = Job.read(job_folder(output, storage_options), checkpoints, storage_options)
    if MARKER not in job.files and STATE not in job.files:
        raise NotPublishedError(f"There is no job at {job.folder}. Check the path.")
    return job


def status(
    output: Url, *, storage_options: Mapping[str, Any] | None = None, checkpoints: Url | None = None
) -> Status:
    """What is published and how far the latest run has come. It can be called during a run."""
    job = find_job(output, storage_options, checkpoints)
    head = job.history.head

    names = [n for n in job.pending if (m := CHECKPOINT.fullmatch(n)) and int(m[1]) >= job.computed]
    pending = [s.section for s in chunks_in(job.checkpoints, [(n, job.pending[n]) for n in names])]
    stored = [*pending, *(s for manifest in job.history.kept.values() for s in manifest.sections)]
    last = read_cache(job.folder, STEPS, LastPlan) or LastPlan()
    dollars = read_dollars(job)
    return Status(
        running=holder(job.folder) is not None,
        version=head.version if head else None,
        published=head.created if head else None,
        rows=head.total("rows") if head else 0,
        errors=head.total("errors") if head else 0,
        chunks=len(last.keys),
        chunks_done=len({s.key for s in stored}.intersection(last.keys)),
        unpublished_calls=sum(s.calls for s in pending),
        kept_bytes=sum(stat.size for stat in kept_files(job).values()),
        cost=dollars.spent if dollars else None,
        cost_projected=dollars.projected if dollars else None,
        cost_saved=dollars.saved if dollars else None,
        pending=waiting_for(job),
        accepting=sorted({name or "*" for name in last.accepting}),
    )


def verify(job: Job) -> list[str]:
    """Read every kept file and checkpoint in full, and return the places of the damaged ones."""
    inventory = take_inventory(job, None, job.folder.each, trust=False)
    if inventory.damage:
        record_stamps(job, inventory.intact)  # So that the next run does not trust them.
    return inventory.damage

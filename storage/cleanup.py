"""Deleting what no kept version needs. Only names that this package makes are ever candidates."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from prefect_chunks.storage.checksums import to_checked_json
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.inventory import Inventory, ParallelMap
from prefect_chunks.storage.job import CHECKPOINT, GENERATION, PREVIEW, Job
from prefect_chunks.storage.kept import KEPT, chunks_in, expired, keep
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.local import final_name
from prefect_chunks.storage.names import LAST_RUN, MARKER, SCRATCH, STATE
from prefect_chunks.storage.pending import DOLLARS
from prefect_chunks.storage.versions import (
    CLAIMS,
    DATA,
    DIGESTS,
    INFO,
    MANIFEST,
    ORIGINS,
    PLAN,
    RECEIPTS,
    STAMPS,
    STEPS,
)

_UNPACKED = re.compile(SCRATCH + r"/[0-9a-f]{32}[\w.-]*")
_RECORDS = STATE, INFO, STAMPS, MARKER, PLAN, STEPS, DIGESTS, CLAIMS, DOLLARS, LAST_RUN
_REPLACED = re.compile("|".join([*map(re.escape, _RECORDS), RECEIPTS.pattern, KEPT.pattern]))


@dataclass
class Garbage:
    unused: dict[str, Stat]
    """In the job's folder: pruned versions, and what a killed run left half-done."""
    spent: dict[str, Stat]
    """In the checkpoint folder: files from before the current version, and scratch files."""
    unpublished: dict[str, Stat]
    """In the checkpoint folder: finished work that no version holds."""


def find_garbage(job: Job) -> Garbage:
    """Sort the job's files. Some of them hold results, which `keep_results_of` saves."""
    history = job.history
    needed = {*history.kept, *(f.name for m in history.kept.values() for f in m.stored)}
    needed |= {manifest.origins for manifest in history.kept.values()}
    unreadable = history.damage or not history.kept  # Then data files may hold the only copy.
    garbage = Garbage({}, {}, {})
    for name, stat in job.files.items():
        final = final_name(name)
        versioned = MANIFEST.fullmatch(final) or DATA.fullmatch(final) or ORIGINS.fullmatch(final)
        half_written = final != name and (versioned or _REPLACED.fullmatch(final))
        if half_written or (versioned and name not in needed and not unreadable):
            garbage.unused[name] = stat
    for name, stat in job.pending.items():
        final = final_name(name)
        if match := CHECKPOINT.fullmatch(final) or PREVIEW.fullmatch(final):
            spent = int(match[1]) < job.computed
        elif final == GENERATION:
            spent = history.head is not None and job.generation() == history.head.generation
        elif _UNPACKED.fullmatch(final):
            spent = True
        else:
            continue
        (garbage.spent if spent or final != name else garbage.unpublished)[name] = stat
    return garbage


def keep_results_of(
    job: Job, unused: Collection[str], pending: Collection[str], map_all: ParallelMap
) -> int:
    """Keep the results in files that are about to be removed. Returns how many did not fit."""
    data = [n for n in unused if DATA.fullmatch(n) and not n.startswith("data/cast-")]
    checkpoints = [name for name in pending if CHECKPOINT.fullmatch(name)]
    leaving = chunks_in(job.folder, [(name, job.files[name]) for name in data])
    leaving += chunks_in(job.checkpoints, [(name, job.pending[name]) for name in checkpoints])
    return keep(job, leaving, map_all)


def remove(job: Job, lease: Lease, unused: Collection[str], pending: Collection[str]) -> None:
    """Delete files that were listed before this call, if the lease is still held.

    Names are never reused, so a run that is paused after that check cannot harm a later run's files.
    """
    if unused or pending:
        lease.confirm()
    manifests = [name for name in unused if MANIFEST.fullmatch(name)]
    job.folder.delete(manifests)  # First, so that no manifest outlives its data.
    job.folder.delete([name for name in unused if not MANIFEST.fullmatch(name)])
    job.checkpoints.delete(list(pending))
    job.checkpoints.remove_empty([*pending, f"{SCRATCH}/"])


def tidy(
    job: Job,
    lease: Lease,
    inventory: Inventory,
    keep_checkpoints: bool,
    keep_days: float,
    map_all: ParallelMap,
) -> int:
    """After a successful run: prune old versions, empty the checkpoint folder, expire old results.

    Returns how many results of calls are gone for good.
    """
    before = set(job.files)
    job.list_again()
    garbage = find_garbage(job)
    pending = [
        name
        for name in garbage.spent | garbage.unpublished
        if (name != GENERATION or name in garbage.spent)
        and not (keep_checkpoints and CHECKPOINT.fullmatch(name) and name.endswith(".arrow"))
    ]
    of_other_runs = [name for name in pending if f"-{lease.token[:8]}-" not in name]
    dropped = keep_results_of(job, garbage.unused, of_other_runs, map_all)
    if garbage.unused or of_other_runs:
        job.list_again()
    old = expired(job, keep_days)
    dropped += sum(saved.section.calls for saved in chunks_in(job.folder, old.items()))
    remove(job, lease, [*garbage.unused, *old], pending)
    kept = {file.name for manifest in job.history.kept.values() for file in manifest.stored}
    whole = {
        name for name in kept & job.files.keys() if name in inventory.intact or name not in before
    }
    if whole != inventory.trusted:
        record_stamps(job, whole)
    return dropped


def record_stamps(job: Job, whole: Collection[str]) -> None:
    """Note how the files known to be whole look, so that later runs need not read them."""
    stamps = {name: job.files[name].stamp for name in whole if name in job.files}
    job.folder.write(
        STAMPS, [to_checked_json({name: stamp for name, stamp in stamps.items() if stamp})]
    )


def clear_scratch(scratch: Folder) -> None:
    """Delete unpacked input and cached downloads."""
    if scratch.is_local:  # A remote one is among the checkpoints, so `tidy` has emptied it.
        scratch.delete(
            [name for name in scratch.list() if _UNPACKED.fullmatch(f"{SCRATCH}/{name}")]
        )
        scratch.remove_empty()

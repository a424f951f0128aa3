"""Finding every whole chunk that a job has stored, and naming what is damaged."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from prefect_chunks.storage.checksums import read_cache
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.job import CHECKPOINT, Job
from prefect_chunks.storage.parallel import ahead, lots_of
from prefect_chunks.storage.parts import Inspection, Part, StoredChunk, inspect_part
from prefect_chunks.storage.versions import DATA, STAMPS, File

ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Sequence[Any]]
"""Applies a picklable function to each item: in threads here, or on a cluster."""
_Stored = tuple[Folder, str, Part | None]
_BYTES_A_LOT, _FILES_A_LOT = 16 << 20, 4000


@dataclass
class Inventory:
    saved: list[StoredChunk] = field(default_factory=list)
    """Whole chunks and saved calls, those of the newest published version first."""
    intact: set[str] = field(default_factory=set)
    """The published files that a new version may keep."""
    trusted: set[str] = field(default_factory=set)
    """Those of them that were not read, because they look as they did when last found whole."""
    damage: list[str] = field(default_factory=list)
    """Where each damaged file is, fit for a message."""
    broken: set[str] = field(default_factory=set)
    """Their names."""


def _inspect(lot: list[_Stored]) -> list[Inspection]:
    """Small local files are quickest in turn, and remote ones many at a time."""
    readers = max((folder.readers for folder, _, _ in lot[1:]), default=0)
    return list(ahead(lambda file: inspect_part(*file), lot, readers))


def take_inventory(
    job: Job, fingerprints: Collection[str] | None, map_all: ParallelMap, trust: bool = True
) -> Inventory:
    """What versions and checkpoints hold for these fingerprints, or with None for all.

    Checkpoints are read in full. With `trust`, a published file is read only if its size or time
    differs from when it was last found whole.
    """

    def is_wanted(start: str) -> bool:
        return fingerprints is None or any(found.startswith(start) for found in fingerprints)

    folder, history = job.folder, job.history
    published: dict[str, File] = {}
    for manifest in sorted(history.kept.values(), key=lambda m: -m.version):
        published.update((file.name, file) for file in manifest.stored)
    files: list[_Stored] = [
        (folder, name, file.part)
        for name, file in published.items()
        if is_wanted(file.part.sections[0].fingerprint)
    ]
    # Data files describe themselves, so those of a lost or pruned version still count.
    files += [(folder, n, None) for n in job.files if DATA.fullmatch(n) and n not in published]
    for name in sorted(job.pending, key=lambda name: not name.endswith(".arrow")):
        if (match := CHECKPOINT.fullmatch(name)) and is_wanted(match[2]):
            files.append((job.checkpoints, name, None))

    stamps = read_cache(folder, STAMPS, dict[str, str]) if trust and STAMPS in job.files else None
    trusted = {n for n, stat in job.files.items() if stamps and stamps.get(n) == stat.stamp}
    doubtful = [file for file in files if not (file[2] and file[1] in trusted)]
    sizes = {name: stat.size for name, stat in (job.files | job.pending).items()}
    lots = lots_of(doubtful, lambda file: sizes.get(file[1], 0), _BYTES_A_LOT, _FILES_A_LOT)
    results = chain.from_iterable(map_all(_inspect, lots))
    inspected = dict(zip((file[1] for file in doubtful), results, strict=True))

    inventory = Inventory(
        [], set(trusted), trusted, [folder.place(name) for name in history.damage]
    )
    for home, name, known in files:
        found = inspected.get(name) or Inspection(known, known.sections if known else [], True)
        if found.intact:
            inventory.intact.add(name)
        elif known or home is not folder or history.damage:
            inventory.damage.append(home.place(name))
            inventory.broken.add(name)
        if found.part and not name.startswith("data/cast-") and (found.intact or home is folder):
            good = {s.ledger for s in found.good if is_wanted(s.fingerprint)}
            inventory.saved += [s for s in found.part.saved(home, name) if s.section.ledger in good]
    return inventory

"""Results that no kept version uses: of an earlier prompt, a trial, a failed run or removed rows.

They are copied here, without their input columns, before the file that held them is deleted. A kill
in between leaves them in both places, which is harmless since a result counts once by its id.
"""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.inventory import ParallelMap
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.ledger import Results, readable_ledgers, related
from prefect_chunks.storage.parallel import lots_of
from prefect_chunks.storage.parts import Content, StoredChunk, content_of, read_footer, write_part

# When it was kept, the fingerprint, and whether it is exempt from the limit on size.
KEPT = re.compile(r"_results/(\d+)-([0-9a-f]{12})-(spare|exempt)-[0-9a-f]{8}\.arrow")
MOST_BYTES = 1 << 30
_BYTES_A_FILE, _CHUNKS_A_FILE, _FILES_AT_ONCE = 32 << 20, 2000, 8
_DAY = 86400
_Unused = tuple[StoredChunk, Any]
"""A chunk, and the indices of its calls that are to be kept."""


def kept_files(job: Job) -> dict[str, Stat]:
    """Newest first."""
    return {
        name: job.files[name] for name in sorted(job.files, reverse=True) if KEPT.fullmatch(name)
    }


def chunks_in(folder: Folder, files: Iterable[tuple[str, Stat]]) -> list[StoredChunk]:
    """The chunks of these files, by their footers. Their rows are checked when they are read."""

    def read(file: tuple[str, Stat]) -> list[StoredChunk]:
        with suppress(FileNotFoundError, DamageError):
            return read_footer(folder, file[0], file[1].size).saved(folder, file[0])
        return []

    return [saved for found in folder.each(read, files) for saved in found]


def kept_chunks(job: Job, fingerprints: Collection[str]) -> list[StoredChunk]:
    """What is kept for these fingerprints, newest first and then in the order of their rows.

    Equal rows take results in this order, so each gets back the one that it had.
    """
    starts = {fingerprint[:12] for fingerprint in fingerprints}
    files = [file for file in kept_files(job).items() if file[0].split("-")[1] in starts]
    return sorted(chunks_in(job.folder, files), key=lambda s: (-_kept_at(s.name), s.section.number))


def keep(job: Job, leaving: Sequence[StoredChunk], map_all: ParallelMap) -> int:
    """Copy the results of these chunks that no kept version has. Returns how many did not fit."""
    live = [s for m in job.history.kept.values() for s in m.results(job.folder)]
    groups: dict[tuple[bool, str], list[_Unused]] = defaultdict(list)
    for saved, indices in _unused(leaving, live):
        exempt = saved.folder is job.checkpoints or saved.section.cost > 0
        groups[exempt, saved.section.fingerprint].append((saved, indices))

    room, dropped = MOST_BYTES, 0
    for (exempt, fingerprint), unused in groups.items():
        prefix = f"_results/{int(time.time())}-{fingerprint[:12]}-{'exempt' if exempt else 'spare'}"
        lots = list(lots_of(unused, lambda pair: pair[0].size, _BYTES_A_FILE, _CHUNKS_A_FILE))
        for start in range(0, len(lots), _FILES_AT_ONCE):
            some = lots[start : start + _FILES_AT_ONCE]
            if exempt or room > 0:
                room -= sum(map_all(partial(_write, job.folder, prefix), some))
            else:
                dropped += sum(len(indices) for lot in some for _, indices in lot)
    return dropped


def _unused(leaving: Sequence[StoredChunk], live: Sequence[StoredChunk]) -> Iterable[_Unused]:
    """A result that was accepted for other code or files is unused too, since a run may go back."""
    by_maker: dict[Any, dict[str, StoredChunk]] = defaultdict(dict)
    for saved in (saved for saved in leaving if saved.section.calls):
        section = saved.section
        maker = section.fingerprint, frozenset(section.reads.items())
        by_maker[maker][section.ledger.checksum] = saved
    for (fingerprint, reads), distinct in by_maker.items():
        alike = [
            saved
            for saved in live
            if saved.section.fingerprint == fingerprint
            if all(saved.section.reads.get(name, held) == held for name, held in reads)
        ]
        published = {saved.section.ledger.checksum for saved in alike}
        chunks = [saved for checksum, saved in distinct.items() if checksum not in published]
        sharing = related(alike, chunks)
        if not sharing:
            yield from ((saved, range(saved.section.calls)) for saved in chunks)
            continue
        used = np.concatenate([ledger.calls["id"].copy() for ledger in readable_ledgers(sharing)])
        used.sort()
        for saved, ledger in zip(chunks, readable_ledgers(chunks), strict=True):
            ids = ledger.calls["id"]
            is_new = np.searchsorted(used, ids, "left") == np.searchsorted(used, ids, "right")
            if is_new.any():
                yield saved, np.flatnonzero(is_new).astype(np.uint32)


def _write(folder: Folder, prefix: str, lot: list[_Unused]) -> int:
    """Store these calls, in a file for each schema. Returns the bytes of their rows and ledgers."""
    by_schema: dict[bytes, list[Content]] = defaultdict(list)
    for saved, indices in lot:
        with suppress(DamageError, FileNotFoundError):
            results, old = Results.read(saved).select(np.asarray(indices)), saved.section
            section = results.ledger.section("", old.fingerprint, 0, old.reads, old.number)
            content = content_of(section, results.table, results.ledger.encode())
            by_schema[content.own_schema].append(content)
    names = (f"{prefix}-{secrets.token_hex(4)}.arrow" for _ in by_schema)
    parts = [
        write_part(folder, name, contents[0].schema, contents)
        for name, contents in zip(names, by_schema.values(), strict=True)
    ]
    return sum(part.sections[-1].ledger.end for part in parts)


def _kept_at(name: str) -> int:
    return int(name.removeprefix("_results/").partition("-")[0])


def _expiry(name: str, days: float) -> float:
    return _kept_at(name) + days * _DAY


def next_expiry(job: Job, days: float) -> float | None:
    return min((_expiry(name, days) for name in kept_files(job)), default=None)


def expired(job: Job, days: float) -> dict[str, Stat]:
    """The files that are too old, and the oldest of those past the limit on size."""
    files = kept_files(job)
    going = {name: files[name] for name in files if _expiry(name, days) <= time.time()}
    size = sum(stat.size for name, stat in files.items() if name not in going)
    for name in reversed(files):
        if size > MOST_BYTES and name not in going and "-spare-" in name:
            going[name] = files[name]
            size -= files[name].size
    return going

"""Which exported files are ours. A file is recorded before it appears, and known by its content.

So a kill leaves no file of ours unrecorded, and a job can move along with its exports. A file that
someone has edited is theirs.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import msgspec
import xxhash

from prefect_chunks.storage.checksums import digest, read_cache, to_checked_json
from prefect_chunks.storage.folder import Folder, Stat
from prefect_chunks.storage.versions import RECEIPTS


class Receipt(msgspec.Struct):
    recipe: str
    """Equal for two files only if they are the same share of the same export."""
    size: int
    checksum: str
    marked: int = 0
    stamp: str = ""


class Receipts:
    """The receipts for one target, kept in the job's folder."""

    def __init__(self, job: Folder, target: Folder) -> None:
        self._job, self._name = job, f"_versions/export-{digest(str(target))[:16]}.json"
        self._own = self._read(self._name)

    def _read(self, name: str) -> list[Receipt]:
        return read_cache(self._job, name, list[Receipt]) or []

    @cached_property
    def every(self) -> list[Receipt]:
        """For all targets."""
        names = (f"_versions/{name}" for name in self._job.sub("_versions").list())
        return [
            receipt for name in filter(RECEIPTS.fullmatch, names) for receipt in self._read(name)
        ]

    def find(self, folder: Folder, name: str, stat: Stat) -> Receipt | None:
        """The latest receipt for a file that exists, if we wrote it."""
        for receipt in reversed(self._own):
            if stat.stamp and receipt.stamp == f"{name}:{stat.stamp}":
                return receipt
        alike = [r for r in [*self.every, *self._own] if r.size == stat.size]
        hasher = xxhash.xxh3_128()
        for block in folder.stream(name) if alike else ():
            hasher.update(block)
        return next((r for r in reversed(alike) if r.checksum == hasher.hexdigest()), None)

    def recording(self, receipt: Receipt, content: Iterable[Any]) -> Iterator[Any]:
        """The content, whose receipt is filled in and stored before the last of it is written."""
        hasher = xxhash.xxh3_128()
        for buffer in content:
            hasher.update(buffer)
            receipt.size += len(buffer)
            yield buffer
        receipt.checksum = hasher.hexdigest()
        self._store([*self._own, receipt])

    def settle(self, folder: Folder, files: dict[str, Receipt]) -> None:
        """Keep only these receipts, with stamps that spare the next call from reading the files."""
        stamps = [f"{name}:{stat.stamp}" if (stat := folder.stat(name)) else "" for name in files]
        pairs = zip(files.values(), stamps, strict=True)
        receipts = [msgspec.structs.replace(receipt, stamp=stamp) for receipt, stamp in pairs]
        if receipts != self._own:
            self._store(receipts)

    def _store(self, receipts: list[Receipt]) -> None:
        self._job.write(self._name, [to_checked_json(receipts)])
        self._own = receipts


def exported_by(job: Folder, files: Iterable[tuple[Folder, str, int]]) -> Iterator[str]:
    """Where those of some files are that the job has exported. Each is a folder, a name and a size."""
    receipts = Receipts(job, job)
    sizes = {receipt.size for receipt in receipts.every}
    for folder, name, size in files:
        if size in sizes and (stat := folder.stat(name)) and receipts.find(folder, name, stat):
            yield folder.place(name)

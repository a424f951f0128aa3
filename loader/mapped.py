"""Arrow streams that are memory-mapped, among them the files of a `save_to_disk` folder."""

import os
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from prefect_chunks.loader import convert
from prefect_chunks.loader.cache import Entry, Need
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.schemas import read_schema
from prefect_chunks.storage.columns.tables import typed
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.names import STATE


def _map(path: str) -> pa.Buffer:
    with pa.memory_map(path) as file:
        return file.read_buffer()


def read_table(path: str) -> pa.Table:
    return _reader(_map(path)).read_all()


def _reader(data: pa.Buffer) -> pa.RecordBatchStreamReader:
    read_schema(pa.ipc.read_message(data).serialize().to_pybytes())  # Registers its types.
    return pa.ipc.open_stream(data)


@dataclass(frozen=True)
class SavedFile:
    """A file of the user's. Unlike ours, it may be overwritten while it is mapped."""

    path: str
    inode: int
    stamp: tuple[int, int]

    @classmethod
    def at(cls, path: str) -> SavedFile:
        info = os.stat(path)
        return cls(path, info.st_ino, (info.st_size, info.st_mtime_ns))

    def table(self) -> pa.Table:
        if not os.path.exists(self.path) or self.at(self.path) != self:
            raise self._changed()
        return typed(read_table(self.path))

    def require_unchanged(self) -> None:
        """Deleting or replacing a file leaves its mapping as it was. Writing into it does not."""
        with suppress(FileNotFoundError):
            now = self.at(self.path)
            if now.inode == self.inode and now != self:
                raise self._changed()

    def _changed(self) -> SourceError:
        return SourceError(
            f"{self.path} has changed since the loader opened it, and the loader reads it where it "
            "is. Build a new loader, and save new data to another folder while one is in use."
        )


def saved_file(source: Input) -> SavedFile | None:
    """The input, if it belongs to a local saved dataset and its bytes can be used as they are."""
    folder = source.folder
    if not (folder and folder.is_local) or source.format != "arrow" or source.compression:
        return None
    if source.partitions or source.is_marked:  # Its columns are not those of the file.
        return None
    if not folder.stat(os.path.join(os.path.dirname(source.name), STATE)):
        return None
    file = SavedFile.at(folder.path(source.name))
    with suppress(pa.ArrowException, OSError, EOFError, StopIteration):  # Converting says why.
        data = _map(file.path)
        first = pa.table(next(_reader(data)))
        buffers = [b for column in first.columns for b in column.chunk(0).buffers() if b]
        decompressed = any(not 0 <= b.address - data.address < data.size for b in buffers)
        converted = typed(first.slice(0, 0)).schema != first.schema or first.schema.pandas_metadata
        if not (decompressed or converted):
            return file
    return None


def need(source: Input) -> Need:
    """Only what identifies a saved file's rows is cached, which takes one pass to check them."""
    return Need(
        digest("in place", source.identity or source.place),
        source.place,
        lambda _: Entry([], convert.contents(convert.pieces_of(source))),
        bool(source.identity),
    )

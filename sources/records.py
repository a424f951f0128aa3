"""Records in memory: Python dicts as they were parsed, or an Arrow table.

A record is hashed and handed out as it was parsed. It never passes through a column shared with
its neighbours first, so they cannot change it.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prefect_chunks.sources.blobs import pickled, unpickled
from prefect_chunks.storage.columns.arrays import items_of, table_from_rows, table_of
from prefect_chunks.storage.columns.notes import feature_of, strict
from prefect_chunks.storage.columns.schemas import is_list
from prefect_chunks.storage.columns.tables import concat, take, to_rows
from prefect_chunks.storage.errors import SourceError

Row = dict[str, Any]
_OFFSETS = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}


@dataclass(frozen=True)
class Malformed:
    """Stands where a record could not be parsed."""

    reason: str
    text: str

    @classmethod
    def of(cls, reason: str, record: Any) -> Malformed:
        """With the start of the record's bytes as its text."""
        return cls(reason, bytes(record[:1000]).decode(errors="replace"))


class Records(ABC):
    """Consecutive records of one input."""

    schema: pa.Schema | None = None
    """The columns, where the format has types of its own."""
    added: tuple[str, ...] = ()
    """The columns that the file does not store: its partitions, or a pandas range index."""

    def __init__(self, count: int, place: Callable[[int], str]) -> None:
        self.count = count
        self.place = place
        """Names the file and the line or row of the record at an index."""

    def __len__(self) -> int:
        return self.count

    def _place_from(self, start: int) -> Callable[[int], str]:
        place = self.place
        return lambda index: place(start + index)

    @abstractmethod
    def slice(self, start: int, stop: int) -> Records: ...

    @abstractmethod
    def rows(self) -> list[Row | Malformed]:
        """The records as new objects, which the caller may change."""

    @abstractmethod
    def key(self) -> bytes:
        """16 bytes that are equal only for the same records."""

    def as_table(self) -> pa.Table | None:
        """The records as a table, where that needs no `rows()`. None of them is malformed then."""
        return None

    def without_added(self) -> Records:
        """The records as their file stores them, with the rows and the key of that."""
        return self


class Parsed(Records):
    """Records held as one blob each, and made again on demand."""

    def __init__(self, blobs: Sequence[bytes], place: Callable[[int], str]) -> None:
        super().__init__(len(blobs), place)
        self._blobs = blobs

    @classmethod
    def of(cls, rows: Iterable[Row | Malformed], place: Callable[[int], str]) -> Parsed:
        return cls(pickled(rows), place)

    def each(self) -> Sequence[bytes]:
        return self._blobs

    def slice(self, start: int, stop: int) -> Parsed:
        return Parsed(self._blobs[start:stop], self._place_from(start))

    def rows(self) -> list[Row | Malformed]:
        rows: list[Row | Malformed] = []
        try:
            rows.extend(unpickled(self._blobs))
        except Exception as error:
            raise SourceError(
                f"{self.place(len(rows))} holds an object that cannot be unpickled: {error} "
                f"({type(error).__name__}). Finished calls are kept. If workers cannot import its "
                "class, pass workers=0."
            ) from None
        return rows

    def key(self) -> bytes:
        hasher = xxhash.xxh3_128(np.fromiter(map(len, self._blobs), "<i8", self.count).tobytes())
        hasher.update(b"".join(self._blobs))
        return hasher.digest()


class Columns(Records):
    """Records held as a table that has been through `typed`, or that has no strict column."""

    schema: pa.Schema

    def __init__(
        self, table: pa.Table, place: Callable[[int], str], added: tuple[str, ...] = ()
    ) -> None:
        super().__init__(table.num_rows, place)
        self.table, self.schema, self.added = table, table.schema, added

    def slice(self, start: int, stop: int) -> Columns:
        rows = np.arange(start, min(stop, self.count))
        return Columns(take(self.table, rows), self._place_from(start), self.added)

    def with_column(self, name: str, values: pa.Array) -> Columns:
        table = self.table.append_column(strict(pa.field(name, values.type)), values)
        return Columns(table, self.place, (*self.added, name))

    def without_added(self) -> Columns:
        return Columns(self.table.drop_columns(list(self.added)), self.place)

    def rows(self) -> list[Row | Malformed]:
        return list(to_rows(self.table))

    def as_table(self) -> pa.Table:
        return self.table

    def key(self) -> bytes:
        columns = [(field.name, str(field.type), feature_of(field)) for field in self.schema]
        hasher = xxhash.xxh3_128(repr((self.count, columns)).encode())
        for column in self.table.columns:
            streams: _Streams = defaultdict(xxhash.xxh3_128)
            for chunk in column.chunks:
                _hash_values(chunk, "", streams)
            hasher.update(b"".join(streams[name].digest() for name in sorted(streams)))
        return hasher.digest()


_Streams = defaultdict[str, xxhash.xxh3_128]


def _hash_values(array: pa.Array, path: str, streams: _Streams) -> None:
    """Feed nulls, lengths and values to a hash each, so that Arrow's layout leaves no trace."""
    if not len(array):
        return
    if array.null_count:
        streams[f"{path}?"].update(array.is_null().to_numpy(zero_copy_only=False))
        array = array.drop_null() if array.null_count < len(array) else array[:0]
    else:
        streams[f"{path}?"].update(bytes(len(array)))
    _hash_present(array, path, streams)


def _hash_present(array: pa.Array, path: str, streams: _Streams) -> None:
    kind, start, stop = array.type, array.offset, array.offset + len(array)
    if not len(array):
        return
    if isinstance(array, pa.ExtensionArray):
        _hash_present(array.storage, path, streams)
    elif pa.types.is_struct(kind):
        for index, child in enumerate(array.flatten()):
            _hash_values(child, f"{path}.{index}", streams)
    elif is_list(kind):
        streams[f"{path}#"].update(array.value_lengths().to_numpy())
        _hash_values(items_of(array), f"{path}[]", streams)
    elif kind in _OFFSETS:
        offsets = np.frombuffer(array.buffers()[1], _OFFSETS[kind], stop + 1)[start:]
        streams[f"{path}#"].update(np.diff(offsets).data)
        streams[path].update((array.buffers()[2] or b"")[offsets[0] : offsets[-1]])
    elif kind.num_buffers == 2 and not kind.num_fields and kind.bit_width >= 8:
        streams[path].update(array.buffers()[1][start * kind.byte_width : stop * kind.byte_width])
    elif pa.types.is_boolean(kind):
        streams[path].update(array.to_numpy(zero_copy_only=False))
    else:
        streams[path].update(b"".join(pickled(array.to_pylist())))


def table_of_records(
    parsed: Sequence[tuple[Records, Sequence[Row | Malformed] | None]], skip: Collection[str] = ()
) -> pa.Table:
    """One table for some records, given with their `rows()` where those are at hand.

    A malformed record is a row of nulls. Columns in `skip` are left out.
    """
    parts = [
        (records.as_table() if own is None or records.schema is not None else None, records, own)
        for records, own in parsed
    ]
    tables = []
    for from_rows, group in groupby(parts, lambda part: part[0] is None):
        rows: list[Any] = []
        for table, records, own in group:
            if table is None:
                rows += records.rows() if own is None else own
            else:
                columns = zip(table.schema, table.columns, strict=True)
                tables.append(table_of([c for c in columns if c[0].name not in skip], len(table)))
        if from_rows:
            if Malformed in set(map(type, rows)):
                rows = [{} if isinstance(row, Malformed) else row for row in rows]
            tables.append(table_from_rows(rows, skip))
    return concat(tables)

"""Consecutive rows of a step's input, as dicts, columns or a table."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.sources.framing import Framed
from prefect_chunks.sources.records import (
    Columns,
    Malformed,
    Parsed,
    Records,
    table_of_records,
)
from prefect_chunks.storage.columns.arrays import keys_of, table_of
from prefect_chunks.storage.columns.hashes import hashes_of_bytes, hashes_of_rows, mixed
from prefect_chunks.storage.columns.tables import concat, rows_of_columns, to_python, to_rows

Names = Sequence[str] | None
"""Some columns, of which a row may lack any. None stands for all."""


class Rows(ABC):
    """Consecutive rows of a step's input. They are parsed once; a `slice` parses them anew."""

    count: int
    holds_objects = False
    """Whether values may be the user's own objects, as those of a list may."""

    def __len__(self) -> int:
        return self.count

    @abstractmethod
    def slice(self, start: int, stop: int) -> Rows: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """The file and the line or row that a row comes from."""

    @abstractmethod
    def dicts(self, names: Names) -> list[Any]:
        """A dict for each row, with `names` in their order, or else a `Malformed`."""

    @abstractmethod
    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        """The rows without the columns in `skip`. A malformed one is all nulls."""

    @abstractmethod
    def names(self) -> set[str]:
        """The columns that any of the rows has."""

    @abstractmethod
    def fields(self, names: Names) -> list[pa.Field]:
        """Those of the columns that have a type or a feature of their own."""

    @abstractmethod
    def origins(self) -> Any:
        """For each row a hash that stays the same while its source row does."""

    def malformed(self) -> dict[int, Malformed]:
        return {}

    def columns(self, names: Names) -> dict[str, list[Any]]:
        """The rows as a batch, without the malformed ones."""
        rows = [row for row in self.dicts(names) if type(row) is not Malformed]
        return {
            name: [row.get(name) for row in rows] for name in chosen_names(keys_of(rows), names)
        }


def chosen_names(present: Collection[str], names: Names) -> list[str]:
    return list(present) if names is None else [name for name in names if name in present]


def selected_rows(rows: list[Any], names: Names) -> list[Any]:
    if names is None:
        return rows
    with suppress(KeyError, TypeError):  # Unless a row lacks a column, or is malformed.
        if names:
            return rows_of_columns({name: list(map(itemgetter(name), rows)) for name in names})
    return [
        row if type(row) is Malformed else {name: row[name] for name in names if name in row}
        for row in rows
    ]


def selected_columns(table: pa.Table, names: Names) -> pa.Table:
    chosen = chosen_names(table.column_names, names)
    return table.select(chosen) if chosen else table_of([], table.num_rows)


def _sliced[Part: (Rows, Records)](parts: Sequence[Part], start: int, stop: int) -> list[Part]:
    """At least one part, if there is any, since even one without rows has columns."""
    ends = list(accumulate(map(len, parts)))
    first = max(0, min(bisect_right(ends, start), len(parts) - 1))
    last = max(first, bisect_right(ends, stop - 1))
    chosen = zip(parts[first : last + 1], ends[first : last + 1], strict=True)
    bounds = ((part, end - len(part)) for part, end in chosen)
    return [part.slice(max(0, start - at), min(len(part), stop - at)) for part, at in bounds]


class SourceRows(Rows):
    def __init__(self, records: list[Records]) -> None:
        self.records, self.count = records, sum(map(len, records))
        self.holds_objects = any(isinstance(some, Parsed) for some in records)
        self._parsed: dict[int, list[Any]] = {}

    def slice(self, start: int, stop: int) -> SourceRows:
        return SourceRows(_sliced(self.records, start, stop))

    def place(self, index: int) -> str:
        return _sliced(self.records, index, index + 1)[0].place(0)

    def _rows(self, at: int) -> list[Any]:
        if at not in self._parsed:
            self._parsed[at] = self.records[at].rows()
        return self._parsed[at]

    def _tables(self) -> Iterator[tuple[int, pa.Table | None]]:
        """For each part its table, unless it has none or its rows are at hand and say as much."""
        for at, records in enumerate(self.records):
            yield at, None if at in self._parsed and records.schema is None else records.as_table()

    def dicts(self, names: Names) -> list[Any]:
        rows: list[Any] = []
        for at, records in enumerate(self.records):
            if isinstance(records, Columns):  # Python may be unable to hold an unread column.
                rows += to_rows(selected_columns(records.table, names))
            else:
                rows += selected_rows(self._rows(at), names)
        return rows

    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        if not self.records:
            return table_of([], 0)
        unread = () if names is None else self.names() - set(names)
        parts = [
            (self.records[at], self._rows(at) if t is None else None) for at, t in self._tables()
        ]
        return selected_columns(table_of_records(parts, {*skip, *unread}), names)

    def names(self) -> set[str]:
        found: set[str] = set()
        for at, table in self._tables():
            rows = self._rows(at) if table is None else [table.column_names]
            found = found.union(*(row for row in rows if type(row) is not Malformed))
        return found

    def fields(self, names: Names) -> list[pa.Field]:
        typed = {field.name: field for records in self.records for field in records.schema or ()}
        return [typed[name] for name in chosen_names(typed, names)]

    def origins(self) -> Any:
        def hashes(records: Records) -> Any:
            stored = records.without_added()
            if isinstance(stored, Framed | Parsed):
                own = hashes_of_bytes(stored.each())
            else:
                own = hashes_of_rows(table_of_records([(stored, None)]))
            added = SourceRows([records]).table(records.added) if records.added else None
            return own if added is None else mixed(own, hashes_of_rows(added))

        return np.concatenate(list(map(hashes, self.records)))

    def malformed(self) -> dict[int, Malformed]:
        starts = [0, *accumulate(map(len, self.records))]
        found: dict[int, Malformed] = {}
        for at, table in self._tables():
            if table is None and Malformed in set(map(type, rows := self._rows(at))):
                found |= {n: r for n, r in enumerate(rows, starts[at]) if type(r) is Malformed}
        return found

    def columns(self, names: Names) -> dict[str, list[Any]]:
        table = self.records[0].as_table() if len(self.records) == 1 else None
        if table is not None:
            table = selected_columns(table, names)
            if isinstance(self.records[0], Columns) or all(map(_is_as_parsed, table.columns)):
                return {name: to_python(table[name]) for name in table.column_names}
        return super().columns(names)


def _is_as_parsed(column: pa.ChunkedArray) -> bool:
    """Whether neighbours cannot have made 1 into 1.0, or put an object's keys in their order."""
    if pa.types.is_list(column.type):
        return _is_as_parsed(pc.list_flatten(column))
    if pa.types.is_floating(column.type):
        return not pc.any(pc.equal(pc.floor(column), column)).as_py()
    return not pa.types.is_nested(column.type)


class _Joined(Rows):
    """The end of one chunk's output and the start of the next, as in a batch that spans both."""

    def __init__(self, parts: list[Rows]) -> None:
        self._parts, self.count, self.holds_objects = parts, sum(map(len, parts)), True

    def slice(self, start: int, stop: int) -> Rows:
        return joined(_sliced(self._parts, start, stop))

    def place(self, index: int) -> str:
        return _sliced(self._parts, index, index + 1)[0].place(0)

    def dicts(self, names: Names) -> list[Any]:
        return [row for part in self._parts for row in part.dicts(names)]

    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        return selected_columns(concat([part.table(names, skip) for part in self._parts]), names)

    def names(self) -> set[str]:
        return set().union(*(part.names() for part in self._parts))

    def fields(self, names: Names) -> list[pa.Field]:
        return list({f.name: f for part in self._parts for f in part.fields(names)}.values())

    def origins(self) -> Any:
        return np.concatenate([part.origins() for part in self._parts])


def joined(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    sources = [part.records for part in parts if isinstance(part, SourceRows)]
    return SourceRows(list(chain(*sources))) if len(sources) == len(parts) else _Joined(parts)

"""Reading a chunk: the source's records, extended by what each earlier step returned for them.

Only what is asked for is read. A step that takes all its columns from the step before it never
opens the source.
"""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, islice
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.engine.planning.chunks import Chunk, Output, Pieces, Slice, split
from prefect_chunks.engine.steps.merging import merge
from prefect_chunks.engine.steps.returns import copied
from prefect_chunks.sources import formats
from prefect_chunks.sources.framing import Framed
from prefect_chunks.sources.records import (
    Columns,
    Malformed,
    Parsed,
    Records,
    Row,
    table_of_records,
)
from prefect_chunks.storage.columns.arrays import keys_of, table_of
from prefect_chunks.storage.columns.exact import values_of, with_natural_types
from prefect_chunks.storage.columns.hashes import hashes_of_bytes, hashes_of_rows, mixed, ordinals
from prefect_chunks.storage.columns.notes import feature_of
from prefect_chunks.storage.columns.tables import concat, take, to_python, to_rows
from prefect_chunks.storage.ledger import Results, Shape
from prefect_chunks.storage.parallel import ahead

Names = Sequence[str] | None
"""Some columns, of which a row may lack any. None stands for all."""
Part = TypeVar("Part", "Rows", Records)


class Rows(ABC):
    """Consecutive rows of a step's input. They are parsed once; a `slice` parses them anew."""

    count: int
    holds_objects = False
    """Whether values may be the user's own objects, as those of a list may."""

    def __len__(self) -> int:
        return self.count

    @abstractmethod
    def slice(self, start: int, stop: int) -> "Rows": ...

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
        return {name: [row.get(name) for row in rows] for name in _chosen(keys_of(rows), names)}


def _chosen(present: Collection[str], names: Names) -> list[str]:
    return list(present) if names is None else [name for name in names if name in present]


def _selected(rows: list[Any], names: Names) -> list[Any]:
    if names is None:
        return rows
    return [
        row if type(row) is Malformed else {name: row[name] for name in names if name in row}
        for row in rows
    ]


def _select(table: pa.Table, names: Names) -> pa.Table:
    chosen = _chosen(table.column_names, names)
    return table.select(chosen) if chosen else table_of([], table.num_rows)


def _sliced(parts: Sequence[Part], start: int, stop: int) -> list[Part]:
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

    def slice(self, start: int, stop: int) -> "SourceRows":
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
                rows += to_rows(_select(records.table, names))
            else:
                rows += _selected(self._rows(at), names)
        return rows

    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        if not self.records:
            return table_of([], 0)
        unread = () if names is None else self.names() - set(names)
        parts = [
            (self.records[at], self._rows(at) if t is None else None) for at, t in self._tables()
        ]
        return _select(table_of_records(parts, {*skip, *unread}), names)

    def names(self) -> set[str]:
        found: set[str] = set()
        for at, table in self._tables():
            rows = self._rows(at) if table is None else [table.column_names]
            found = found.union(*(row for row in rows if type(row) is not Malformed))
        return found

    def fields(self, names: Names) -> list[pa.Field]:
        typed = {field.name: field for records in self.records for field in records.schema or ()}
        return [typed[name] for name in _chosen(typed, names)]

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
            table = _select(table, names)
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


class _Stored:
    """The results behind one slice of a step's output, and on demand the input that they extend."""

    def __init__(self, part: Slice, output: Output, cache: str | None) -> None:
        self.part, self.output, self.cache = part, output, cache
        results = Results.read(output.saved, cache)
        self.table, self.ledger = results.table, results.ledger
        self.parents = self.ledger.parents()
        # No input column of a regrouped batch is left: its step has checked that none is wanted.
        self.shapes = [s._replace(dropped=None) if s.regrouped else s for s in self.ledger.shapes]
        counts = self.ledger.calls["rows"]
        self.origins = mixed(np.repeat(self.ledger.calls["origin"], counts), ordinals(counts))

    @cached_property
    def inputs(self) -> tuple[Rows, int]:
        """The input rows that the slice needs, and the number of the first one."""
        slices, first = self.output.chunk.slices, 0
        if self.part.rows < len(self.parents):
            first, last = self.parents[[self.part.start, max(self.part.start, self.part.stop - 1)]]
            slices = split(split(slices, int(last) + 1)[0], int(first))[1]
        return joined(list(read_slices(slices, self.cache))), int(first)


class StepRows(Rows):
    def __init__(self, stored: _Stored, start: int, stop: int) -> None:
        self._stored, self._start, self.count = stored, start, stop - start
        self._parents = stored.parents[start:stop]
        self._numbers = stored.ledger.shape_of_row[start:stop]
        used = np.unique(self._numbers).tolist() or range(len(stored.shapes[:1]))
        self._shapes = {number: stored.shapes[number] for number in used}
        self._returned = take(stored.table, np.arange(start, stop))

    def slice(self, start: int, stop: int) -> "StepRows":
        return StepRows(self._stored, self._start + start, self._start + stop)

    @cached_property
    def _input(self) -> tuple[Rows, Any]:
        """The input rows that these extend, and for each of these the index of its own."""
        rows, first = self._stored.inputs
        low, high = (
            (int(self._parents[0]), int(self._parents[-1]) + 1) if self.count else (first, first)
        )
        return rows.slice(low - first, high - first), self._parents - low

    @property
    def holds_objects(self) -> bool:  # type: ignore[override]
        return "_input" in vars(self) and self._input[0].holds_objects

    @cached_property
    def _remove(self) -> Collection[str]:
        """The step's `remove_columns`, less any new column that a function set in its argument."""
        output = self._stored.output
        echoed = {name for shape in self._shapes.values() for name in shape.echoed}
        if output.is_chain or echoed.isdisjoint(output.remove):
            return output.remove
        return set(output.remove) & self._input[0].names()

    def _inherits(self, names: Names) -> bool:
        """Whether any of these columns may come from the step's input."""

        def does(shape: Shape) -> bool:
            if names is None:
                return shape.dropped is not None
            kept = shape.kept(self._remove)
            return any(name not in kept and shape.passes(name, self._remove) for name in names)

        return not self._shapes or any(map(does, self._shapes.values()))

    def place(self, index: int) -> str:
        rows, parents = self._input
        return rows.place(int(parents[index]))

    def dicts(self, names: Names) -> list[Any]:
        returned, remove = _select(self._returned, names), self._remove
        values = {f.name: values_of(f, returned[f.name]) for f in returned.schema}
        kept = {
            n: [c for c in shape.kept(remove) if c in values] for n, shape in self._shapes.items()
        }
        numbers = self._numbers.tolist()
        made = [{name: values[name][at] for name in kept[n]} for at, n in enumerate(numbers)]
        if not self._inherits(names):
            return _selected(made, names) if len(values) > 1 else made
        rows, parents = self._input
        inputs, shapes, before, merged = rows.dicts(names), self._shapes, -1, []
        for own, parent, number in zip(made, parents.tolist(), numbers, strict=True):
            passes = shapes[number].passes
            row: Row = {k: v for k, v in inputs[parent].items() if passes(k, remove)}
            merged.append(
                (copied(row) if parent == before else row) | own
            )  # Siblings share nothing.
            before = parent
        return _selected(merged, names)

    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        if self._inherits(names) or self._replaces_input(names):
            rows, parents = self._input
            inputs = rows.table(names, {*skip, *self._stored.output.remove})
        else:
            inputs, parents = table_of([], self.count), np.arange(self.count)
        wanted = [n for n in _chosen(self._returned.column_names, names) if n not in skip]
        returned = with_natural_types(_select(self._returned, wanted))
        ledger = replace(
            self._stored.ledger, shapes=self._stored.shapes, shape_of_row=self._numbers
        )
        return _select(merge(inputs, parents, returned, ledger, self._remove), names)

    def _replaces_input(self, names: Names) -> bool:
        """Whether a returned column may stand for an input column, whose type it then takes."""
        return names is None and not all(shape.regrouped for shape in self._shapes.values())

    def names(self) -> set[str]:
        shapes, remove = self._shapes.values(), self._remove
        inputs = self._input[0].names() if self._inherits(None) else set()
        passed = {n for n in inputs if not shapes or any(s.passes(n, remove) for s in shapes)}
        return passed.union(*(shape.kept(remove) for shape in shapes))

    def fields(self, names: Names) -> list[pa.Field]:
        returned = _select(self._returned, names).schema
        inherited = self._input[0].fields(names) if self._inherits(names) else []
        left = [
            f for f in inherited if f.name not in returned.names or not self._all_return(f.name)
        ]
        return [*left, *(field for field in returned if feature_of(field))]

    def _all_return(self, name: str) -> bool:
        return all(name in shape.columns for shape in self._shapes.values())

    def origins(self) -> Any:
        return self._stored.origins[self._start : self._start + self.count]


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
        return _select(concat([part.table(names, skip) for part in self._parts]), names)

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


def read_slices(slices: Sequence[Slice], cache: str | None) -> Iterator[Rows]:
    """The rows of each slice. Remote pieces are fetched while earlier ones are worked on."""
    pieces = [pair for s in slices if isinstance(s.source, Pieces) for pair in s.source.pieces]
    readers = max((source.folder.readers for source, _ in pieces[1:] if source.folder), default=0)
    records = ahead(lambda pair: formats.read(*pair), pieces, readers)
    for part in slices:
        if isinstance(part.source, Output):
            yield StepRows(_Stored(part, part.source, cache), part.start, part.stop)
        else:
            rows = SourceRows(list(islice(records, len(part.source.pieces))))
            yield rows if part.rows == len(rows) else rows.slice(part.start, part.stop)


def cut(chunk: Chunk, sizes: Sequence[int], cache: str | None) -> Iterator[Rows]:
    """The chunk in blocks of these sizes. An input without rows, which has columns, comes alone."""
    left, taken = list(reversed(sizes)), []
    for rows in read_slices(chunk.slices, cache):
        at = 0
        if not len(rows):
            yield rows
        while at < len(rows):
            count = min(left[-1], len(rows) - at)
            taken.append(rows if count == len(rows) else rows.slice(at, at + count))
            at, left[-1] = at + count, left[-1] - count
            if not left[-1]:
                yield joined(taken)
                taken = []
                left.pop()

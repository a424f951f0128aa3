"""Reading a chunk: the source's records, extended by what each earlier step returned for them.

Only what is asked for is read. A step that takes all its columns from the step before it never
opens the source.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.chunks.model import Chunk, Output, Pieces, Slice, split
from prefect_chunks.engine.chunks.rows import (
    Names,
    Rows,
    SourceRows,
    chosen_names,
    joined,
    selected_columns,
    selected_rows,
)
from prefect_chunks.engine.steps.merging import merge
from prefect_chunks.engine.steps.returns import copied
from prefect_chunks.sources import formats
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.exact import values_of, with_natural_types
from prefect_chunks.storage.columns.hashes import mixed, ordinals
from prefect_chunks.storage.columns.notes import feature_of
from prefect_chunks.storage.columns.tables import rows_of_columns, take
from prefect_chunks.storage.ledger import Results, Shape
from prefect_chunks.storage.parallel import ahead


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
        origins, numbers = np.repeat(self.ledger.calls["origin"], counts), ordinals(counts)
        # A call's first row keeps its origin, so a step that is put in between swaps no samples.
        self.origins = np.where(numbers, mixed(origins, numbers), origins)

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

    def slice(self, start: int, stop: int) -> StepRows:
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

    def _own_columns(self, names: Names) -> dict[str, list[Any]] | None:
        """These columns, if the step returned all of them for every row, as it usually does."""
        kept = [set(shape.kept(self._remove)) for shape in self._shapes.values()]
        if not (
            names and kept and set(self._returned.column_names).intersection(*kept) >= {*names}
        ):
            return None
        return {name: values_of(self._returned.field(name), self._returned[name]) for name in names}

    def columns(self, names: Names) -> dict[str, list[Any]]:
        return self._own_columns(names) or super().columns(names)

    def dicts(self, names: Names) -> list[Any]:
        if columns := self._own_columns(names):
            return rows_of_columns(columns)
        returned, remove = selected_columns(self._returned, names), self._remove
        values = {f.name: values_of(f, returned[f.name]) for f in returned.schema}
        kept = {
            n: [c for c in shape.kept(remove) if c in values] for n, shape in self._shapes.items()
        }
        numbers = self._numbers.tolist()
        made = [{name: values[name][at] for name in kept[n]} for at, n in enumerate(numbers)]
        if not self._inherits(names):
            return selected_rows(made, names) if len(values) > 1 else made
        rows, parents = self._input
        inputs, shapes, before, merged = rows.dicts(names), self._shapes, -1, []
        for own, parent, number in zip(made, parents.tolist(), numbers, strict=True):
            passes = shapes[number].passes
            row: Row = {k: v for k, v in inputs[parent].items() if passes(k, remove)}
            is_sibling = parent == before  # Siblings share nothing.
            merged.append((copied(row) if is_sibling else row) | own)
            before = parent
        return selected_rows(merged, names)

    def table(self, names: Names, skip: Collection[str] = ()) -> pa.Table:
        if self._inherits(names) or self._replaces_input(names):
            rows, parents = self._input
            inputs = rows.table(names, {*skip, *self._stored.output.remove})
        else:
            inputs, parents = table_of([], self.count), np.arange(self.count)
        wanted = [n for n in chosen_names(self._returned.column_names, names) if n not in skip]
        returned = with_natural_types(selected_columns(self._returned, wanted))
        ledger = replace(
            self._stored.ledger, shapes=self._stored.shapes, shape_of_row=self._numbers
        )
        return selected_columns(merge(inputs, parents, returned, ledger, self._remove), names)

    def _replaces_input(self, names: Names) -> bool:
        """Whether a returned column may stand for an input column, whose type it then takes."""
        return names is None and not all(shape.regrouped for shape in self._shapes.values())

    def names(self) -> set[str]:
        shapes, remove = self._shapes.values(), self._remove
        inputs = self._input[0].names() if self._inherits(None) else set()
        passed = {n for n in inputs if not shapes or any(s.passes(n, remove) for s in shapes)}
        return passed.union(*(shape.kept(remove) for shape in shapes))

    def fields(self, names: Names) -> list[pa.Field]:
        returned = selected_columns(self._returned, names).schema
        inherited = self._input[0].fields(names) if self._inherits(names) else []
        left = [
            f for f in inherited if f.name not in returned.names or not self._all_return(f.name)
        ]
        return [*left, *(field for field in returned if feature_of(field))]

    def _all_return(self, name: str) -> bool:
        return all(name in shape.columns for shape in self._shapes.values())

    def origins(self) -> Any:
        return self._stored.origins[self._start : self._start + self.count]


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

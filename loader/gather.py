"""Copying scattered rows out of many Arrow arrays at once, without joining the arrays first.

Arrow's own `take` either concatenates a chunked column or costs a call a chunk. Here the buffers of
all chunks are seen as one stretch of the address space, so a gather is a few vectorised copies
however many files and record batches there are. Only addresses inside those buffers are read.
"""

import copy
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from prefect_chunks.loader.order import Indices
from prefect_chunks.storage.columns.narrow import wide_type
from prefect_chunks.storage.columns.schemas import family, is_list
from prefect_chunks.storage.errors import UsageError

Counts = Indices | int
_CHUNK_ROWS = 1 << 20
_GUESSES = 1 << 17
_LONGEST_ITEM = 1 << 14  # Times the address space, this is still a size that NumPy can count.


class Rows:
    """Tables of one schema, as one numbered sequence of rows."""

    def __init__(self, tables: Sequence[pa.Table], schema: pa.Schema) -> None:
        batches = [b for b in chain.from_iterable(t.to_batches(_CHUNK_ROWS) for t in tables) if b]
        self.schema = schema
        self.columns = [
            Column(field.type, [batch.column(index) for batch in batches], tables)
            for index, field in enumerate(schema)
        ]
        self.row_bytes = max((t.nbytes // len(t) for t in tables if t), default=0) + 1
        """The mean size of a row, in the table where it is largest."""
        self._starts = np.cumsum([0, *map(len, batches)], dtype=np.int64)
        self._shift = int(self._starts[-1] // _GUESSES).bit_length()
        self._guesses = self._search(np.arange(0, self._starts[-1], 1 << self._shift))

    def _search(self, rows: Indices) -> Indices:
        return np.searchsorted(self._starts, rows, "right") - 1

    def take(self, rows: Indices) -> list[pa.Array]:
        """Each column at these rows, in new memory."""
        chunks = self._guesses[rows >> self._shift]
        missed = np.flatnonzero(rows >= self._starts[1:][chunks])
        chunks[missed] = self._search(rows[missed])
        within = rows - self._starts[chunks]
        return [column.take(chunks, within, 1) for column in self.columns]


class Column:
    """The chunks of a column, or of one level inside a nested column."""

    def __init__(self, kind: pa.DataType, arrays: list[pa.Array], owner: Any) -> None:
        """`owner` keeps the memory of `arrays` alive."""
        self.kind = kind
        if isinstance(kind, pa.BaseExtensionType):
            kind, arrays = kind.storage_type, [array.storage for array in arrays]
        self.storage = kind
        self._nullable = np.array([array.null_count > 0 for array in arrays], bool)
        self.has_nulls = bool(self._nullable.any())
        self.length: int | None = None
        """For lists, how many items each has, if that is the same in the whole dataset."""
        self.children: list[Column] = []
        self.is_dense = not self.has_nulls and family(kind) in ("integer", "floating", "bool")
        """Whether it fits one NumPy array: numbers, in lists of one length, with no null."""
        self.ragged_axes = 0
        """If each row fits an array of its own, how many levels of lists are above dense ones."""
        if types.is_null(kind):
            return
        self._first = np.array([array.offset for array in arrays], np.int64)
        self._offset = np.dtype(np.int64 if str(kind).startswith("large_") else np.int32)
        buffers = [array.buffers() for array in arrays]
        self._buffers = [_Memory([b[i] for b in buffers], owner) for i in range(kind.num_buffers)]
        if types.is_struct(kind):
            self.children = [
                Column(field.type, [array.field(index) for array in arrays], owner)
                for index, field in enumerate(kind)
            ]
        elif is_list(kind):
            self.children = [Column(kind.value_type, self._items(arrays, buffers), owner)]
            items = self.children[0]
            if self.has_nulls or not (items.is_dense or items.ragged_axes):
                return
            self.is_dense = items.is_dense and self.length is not None
            self.ragged_axes = 0 if self.is_dense else items.ragged_axes + 1
            if items.ragged_axes and any(self.shapes(array) is None for array in arrays):
                self.ragged_axes = 0

    def widened(self) -> Column:
        """Describes this column's gathered arrays once they are cast to 64-bit integers."""
        wide = copy.copy(self)
        wide.kind = wide.storage = wide_type(self.kind)
        wide.children = [child.widened() for child in self.children]
        return wide

    def shapes(self, array: pa.Array) -> Indices | None:
        """Each row's lengths along the ragged axes. None if some row's lists differ in length."""
        shapes = np.zeros((len(array), self.ragged_axes), np.int64)
        level, lists = self, np.ones(len(array), np.int64)  # How many each row has at this level.
        for axis in shapes.T:
            array = storage_of(array)
            lengths = pc.list_value_length(array).to_numpy()
            axis[:] = level.length or 0
            axis[lists > 0] = lengths[(np.cumsum(lists) - lists)[lists > 0]]
            if (lengths != np.repeat(axis, lists)).any():
                return None
            level, lists, array = level.children[0], lists * axis, array.flatten()
        return shapes

    def _items(self, arrays: list[pa.Array], buffers: list[Any]) -> list[pa.Array]:
        """Each chunk's items. Notes where they begin, and whether all lists are equally long."""
        if types.is_fixed_size_list(self.storage):
            size = self.length = self.storage.list_size
            return [array.values.slice(array.offset * size, len(array) * size) for array in arrays]
        sizes = np.array(list(map(len, arrays)), np.int64)
        filled = np.flatnonzero(sizes)
        self._base, counts = np.zeros((2, len(arrays)), np.int64)
        self._base[filled] = self._bounds(filled, np.zeros_like(filled))[0]
        counts[filled] = self._bounds(filled, sizes[filled] - 1)[1] - self._base[filled]
        length = int(counts.sum()) // max(1, int(sizes.sum()))
        if len(filled) and not self.has_nulls and (counts == sizes * length).all():
            offsets = (
                np.frombuffer(buffers[i][1], self._offset, n + 1, first * self._offset.itemsize)
                for i, n, first in zip(filled, sizes[filled], self._first[filled], strict=True)
            )
            if all((ends[1:] - ends[:-1] == length).all() for ends in offsets):
                self.length = length
        spans = zip(arrays, self._base.tolist(), counts.tolist(), strict=True)
        return [array.values.slice(base, count) for array, base, count in spans]

    def take(self, chunks: Indices, starts: Indices, counts: Counts) -> pa.Array:
        """The runs of `counts` values that begin at `starts` in `chunks`, end to end."""
        kind = self.storage
        total = len(starts) * counts if isinstance(counts, int) else int(counts.sum())
        if not total or types.is_null(kind):
            return pa.nulls(total, self.kind)
        runs = chunks, starts, counts
        buffers = [self._validity(*_singles(*runs)) if self.has_nulls else None]
        children = []
        if types.is_struct(kind):
            children = [child.take(*runs) for child in self.children]
        elif (length := self.length) is not None:
            children = [self.children[0].take(chunks, starts * length, counts * length)]
            if not types.is_fixed_size_list(kind):
                buffers.append(self._offsets(np.full(total, length)))
        elif is_list(kind) or family(kind) in ("text", "bytes"):
            chunks, starts = _singles(*runs)
            low, high = self._bounds(chunks, starts)
            buffers.append(self._offsets(sizes := high - low))
            if is_list(kind):
                children = [self.children[0].take(chunks, low - self._base[chunks], sizes)]
            else:
                buffers.append(self._buffers[2].copy(chunks, low, sizes))
        elif types.is_boolean(kind):
            buffers.append(packed(self._bits(1, *_singles(*runs))))
        else:
            size = kind.byte_width
            at = (self._first[chunks] + starts) * size
            buffers.append(self._buffers[1].copy(chunks, at, counts * size))
        array = pa.Array.from_buffers(kind, total, buffers, children=children)
        return array if self.kind is kind else self.kind.wrap_array(array)

    def _bounds(self, chunks: Indices, rows: Indices) -> tuple[Indices, Indices]:
        size = self._offset.itemsize
        pairs = self._buffers[1].copy(chunks, (self._first[chunks] + rows) * size, 2 * size)
        bounds = np.frombuffer(pairs, self._offset).astype(np.int64)
        return bounds[::2], bounds[1::2]

    def _offsets(self, sizes: Indices) -> pa.Buffer:
        offsets = np.concatenate([[0], np.cumsum(sizes)])
        if offsets[-1] > np.iinfo(self._offset.name).max:
            raise UsageError(
                f"One batch holds more than a column of type {self.kind} can: {offsets[-1]:,} "
                "items or bytes. Lower batch_size."
            )
        return pa.py_buffer(offsets.astype(self._offset))

    def _bits(self, buffer: int, chunks: Indices, rows: Indices) -> Any:
        at = self._first[chunks] + rows
        return np.frombuffer(self._buffers[buffer].copy(chunks, at >> 3, 1), "B") >> (at & 7) & 1

    def _validity(self, chunks: Indices, rows: Indices) -> pa.Buffer:
        valid = np.ones(len(rows), bool)
        unsure = self._nullable[chunks]  # The other chunks may have no bitmap.
        valid[unsure] = self._bits(0, chunks[unsure], rows[unsure])
        return packed(valid)


def storage_of(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def packed(bits: Any) -> pa.Buffer:
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _singles(chunks: Indices, starts: Indices, counts: Counts) -> tuple[Indices, Indices]:
    """The chunk and the index of every value in some runs."""
    if isinstance(counts, int) and counts == 1:
        return chunks, starts
    sizes = np.broadcast_to(counts, starts.shape)
    ends = np.cumsum(sizes)
    return np.repeat(chunks, sizes), np.repeat(starts - ends + sizes, sizes) + np.arange(ends[-1])


class _Memory:
    """One buffer of each chunk, addressed through a single span that covers them all."""

    def __init__(self, buffers: list[pa.Buffer | None], owner: Any) -> None:
        starts = np.array([b.address if b else 0 for b in buffers], np.int64)
        ends = starts + np.array([b.size if b else 0 for b in buffers], np.int64)
        high = int(ends.max(initial=0))
        low = int(starts.min(initial=high, where=starts > 0))
        self._starts = np.maximum(starts - low, 0)
        self._span = pa.foreign_buffer(low, high - low, owner) if high else pa.py_buffer(b"")

    def copy(self, chunks: Indices, offsets: Indices, sizes: Counts) -> pa.Buffer:
        """The given ranges of bytes, end to end."""
        at, span = self._starts[chunks] + offsets, self._span
        if len(at) and isinstance(sizes, int) and sizes <= _LONGEST_ITEM:
            items: Any = np.ndarray(span.size - sizes + 1, f"V{sizes}", span, strides=1)
            return pa.py_buffer(items[at].view("B"))
        # Arrow copies ranges of unequal size when they are every other value of a binary array.
        # It reserves memory by the distance from the first offset to the last.
        bounds = np.zeros(2 * len(at) + 2, np.int64)
        bounds[1:-1:2], bounds[2:-1:2] = at, at + sizes
        bounds[-1] = min(span.size, 2 * (bounds[2:-1:2] - at).sum() + 1024)
        parts = [None, pa.py_buffer(bounds), span]
        ranges = pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, parts)
        wanted = pa.py_buffer(np.arange(1, 2 * len(at), 2))
        return ranges.take(pa.Array.from_buffers(pa.int64(), len(at), [None, wanted])).buffers()[2]

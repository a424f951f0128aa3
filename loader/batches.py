"""From gathered columns to batches.

A column's form is settled by the whole dataset, never by the rows that happen to share a batch. So
it is the same in every batch and on every rank, in an empty batch too.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from prefect_chunks.loader.gather import Column, Rows, packed, storage_of
from prefect_chunks.storage.columns.narrow import is_narrowed, widened
from prefect_chunks.storage.columns.schemas import family
from prefect_chunks.storage.columns.tables import to_python
from prefect_chunks.storage.errors import UsageError

PADDING = "_padding"
Cutter = Callable[[int, int], Any]
"""Gives the batch, or one column of it, between two rows of a window."""


def _dense(column: Column, array: pa.Array) -> Any:
    """A writable view of a gathered array, which `to_numpy` would not give."""
    array, kind = storage_of(array), column.storage
    if column.length is not None:
        items = _dense(column.children[0], array.values)
        return items.reshape(len(array), column.length, *items.shape[1:])
    data = array.buffers()[1] or bytearray()
    if types.is_boolean(kind):
        return np.unpackbits(np.frombuffer(data, "B"), None, len(array), "little").view(bool)
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return np.frombuffer(data, f"{letter}{kind.byte_width}", len(array))


def _column(column: Column, array: pa.Array, torch: Any) -> Cutter:
    if column.is_dense:
        dense = _dense(column, array)
        return (lambda a, b: torch.from_numpy(dense[a:b])) if torch else (lambda a, b: dense[a:b])
    if not len(array):
        return lambda a, b: []
    if not column.ragged_axes:
        values = to_python(array)
        return lambda a, b: values[a:b]
    return _ragged(column, array, torch)


def _ragged(column: Column, array: pa.Array, torch: Any) -> Cutter:
    """An array for each row."""
    shapes, level = column.shapes(array), column
    assert shapes is not None
    for _ in range(column.ragged_axes):
        level, array = level.children[0], storage_of(array).values
    items, ends = _dense(level, array), [0, *np.cumsum(shapes.prod(axis=1)).tolist()]

    def cut(a: int, b: int) -> list[Any]:
        if torch:  # One storage a batch is what a worker process can hand over quickly.
            sizes = [high - low for low, high in pairwise(ends[a : b + 1])]
            rows = list(torch.from_numpy(items[ends[a] : ends[b]]).split(sizes)) if sizes else []
        else:
            rows = [items[low:high] for low, high in pairwise(ends[a : b + 1])]
        if column.ragged_axes == 1:
            return rows
        pairs = zip(rows, shapes[a:b].tolist(), strict=True)
        return [row.reshape(*shape, *items.shape[1:]) for row, shape in pairs]

    return cut


def _numpy(
    schema: pa.Schema, columns: Sequence[Column], arrays: Sequence[pa.Array], torch: Any = None
) -> Cutter:
    cutters = [
        (name, _column(column, array, torch))
        for name, column, array in zip(schema.names, columns, arrays, strict=True)
    ]
    return lambda a, b: {name: cut(a, b) for name, cut in cutters}


def _torch(schema: pa.Schema, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> Cutter:
    import torch

    return _numpy(schema, columns, arrays, torch)


def _arrow(schema: pa.Schema, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> Cutter:
    window = pa.RecordBatch.from_arrays(arrays, schema=schema)
    # A copy, because a slice would be pickled with the whole window.
    return lambda a, b: pa.Table.from_batches([pa.concat_batches([window.slice(a, b - a)])])


def _pandas(schema: pa.Schema, columns: Sequence[Column], arrays: Sequence[pa.Array]) -> Cutter:
    import pandas as pd

    def series(column: Column, array: pa.Array) -> Any:
        kind = column.kind
        if column.has_nulls and family(kind) in ("integer", "bool"):  # Floats would round them.
            return array.to_pandas(types_mapper=pd.ArrowDtype)
        if types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            return pd.Series(list(_column(column, array, None)(0, len(array))), dtype=object)
        return array.to_pandas()

    window = pd.DataFrame(
        dict(zip(schema.names, map(series, columns, arrays, strict=True), strict=True))
    )
    return lambda a, b: window.iloc[a:b].reset_index(drop=True)


FORMATS = {"numpy": _numpy, "torch": _torch, "pandas": _pandas, "arrow": _arrow}


def window(rows: Rows, indices: Any, padding: Any, batch_format: str) -> Cutter:
    """Gather the rows of several batches at once. `padding` is a mask to add, or None."""
    schema, columns, arrays = rows.schema, list(rows.columns), rows.take(indices)
    for at in (at for at, field in enumerate(rows.schema) if is_narrowed(field)):
        field, arrays[at] = widened(schema.field(at), arrays[at])
        schema, columns[at] = schema.set(at, field), columns[at].widened()
    if padding is not None:
        if PADDING in schema.names:
            raise UsageError(
                f"last_batch='pad' adds a column {PADDING!r}, which the source has already. "
                "Leave it out with columns=."
            )
        schema = schema.append(pa.field(PADDING, pa.bool_()))
        columns = [*columns, Column(pa.bool_(), [], None)]
        arrays.append(pa.Array.from_buffers(pa.bool_(), len(padding), [None, packed(padding)]))
    cutter: Cutter = FORMATS[batch_format](schema, columns, arrays)
    return cutter

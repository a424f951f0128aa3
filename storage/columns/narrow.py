"""Tokens and masks are stored in the small integers that `datasets` gives them.

A note marks such a column, so that functions and `Loader` get the 64-bit integers that were returned.
"""

from contextlib import suppress
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.columns.arrays import table_of, to_column
from prefect_chunks.storage.columns.notes import NARROWED, Notes, feature_of, noted, notes_of

_TYPES = {
    "input_ids": pa.int32(),
    "attention_mask": pa.int8(),
    "special_tokens_mask": pa.int8(),
    "token_type_ids": pa.int8(),
}


def _with_items(kind: pa.DataType, old: set[pa.DataType], new: pa.DataType) -> pa.DataType:
    """The type with `new` at the bottom of its lists, if one of `old` is there."""
    if pa.types.is_list(kind):
        return pa.list_(_with_items(kind.value_type, old, new))
    if pa.types.is_large_list(kind):
        return pa.large_list(_with_items(kind.value_type, old, new))
    return new if kind in old else kind


def wide_type(kind: pa.DataType) -> pa.DataType:
    return _with_items(kind, set(_TYPES.values()), pa.int64())


def narrow_column(name: str, values: Any, notes: Notes | None = None) -> tuple[pa.Field, pa.Array]:
    """`to_column`, in a smaller type if the column has such a name and every value fits."""
    field, array = to_column(name, values, notes)
    kind = _with_items(field.type, {pa.int64()}, _TYPES[name]) if name in _TYPES else field.type
    if kind != field.type:
        with suppress(pa.ArrowInvalid):
            return noted(name, kind, notes_of(field) | {(NARROWED, "")}), array.cast(kind)
    return field, array


def is_narrowed(field: pa.Field) -> bool:
    return field.name in _TYPES and (NARROWED, "") in notes_of(field)


def widened(field: pa.Field, column: Any) -> tuple[pa.Field, Any]:
    """A column as it was before `narrow_column`."""
    if not is_narrowed(field):
        return field, column
    kind, notes = wide_type(field.type), notes_of(field) - {(NARROWED, "")}
    return noted(field.name, kind, notes, feature_of(field)), column.cast(kind)


def widened_table(table: pa.Table) -> pa.Table:
    if not any(map(is_narrowed, table.schema)):
        return table
    return table_of(list(map(widened, table.schema, table.columns, strict=True)), table.num_rows)

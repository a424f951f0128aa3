"""Columns whose values come back as they went in, whatever their neighbours are.

An Arrow column makes 1 into 1.0 beside a float, and gives each object its neighbours' keys. A later
step could tell, and its keys would then depend on how rows were grouped. So between steps such a
column is held as JSON, and gets its natural type only in the output.
"""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.columns.arrays import (
    HUGE_INTEGER,
    JSON,
    json_array,
    table_of,
)
from prefect_chunks.storage.columns.narrow import narrow_column
from prefect_chunks.storage.columns.notes import (
    MIXED,
    NEGATIVE,
    WIDE,
    feature_of,
    noted,
    notes_of,
)
from prefect_chunks.storage.columns.schemas import is_list
from prefect_chunks.storage.columns.tables import concat, to_python

Column = tuple[pa.Field, Any]
_JSON_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), pa.string(), JSON)


def _json_keeps(kind: pa.DataType) -> bool:
    """Whether values of this type get the same type again from JSON, as float32 would not."""
    if pa.types.is_struct(kind):
        return all(_json_keeps(field.type) for field in kind)
    return _json_keeps(kind.value_type) if is_list(kind) else kind in (*_JSON_TYPES, HUGE_INTEGER)


def _as_json(name: str, values: Any) -> Column:
    return noted(name, JSON, [(MIXED, "")]), json_array(values)


def _is_altered(kind: pa.DataType, values: list[Any]) -> bool:
    if is_list(kind):
        nested = pa.types.is_nested(kind.value_type) or kind.value_type == pa.float64()
        lists = (value for value in values if type(value) in (list, tuple))
        return nested and _is_altered(kind.value_type, [i for value in lists for i in value])
    return pa.types.is_struct(kind) or (kind == pa.float64() and int in set(map(type, values)))


def exact_column(name: str, values: Any) -> Column:
    """`narrow_column`, but as JSON where that keeps a value which the column's type would alter."""
    field, array = narrow_column(name, values)
    if type(values) is list and _json_keeps(field.type) and _is_altered(field.type, values):
        return _as_json(name, values)
    return field, array


def values_of(field: pa.Field, column: Any) -> list[Any]:
    """A returned column as Python values, with all that its notes can restore."""
    return to_python(column, notes_of(field))


def concat_exact(tables: Sequence[pa.Table]) -> pa.Table:
    """`concat`, but a column whose type differs between the tables becomes JSON where it can."""
    kinds: dict[str, set[pa.DataType]] = {}
    for schema in {table.schema for table in tables}:
        for field in schema:
            kinds.setdefault(field.name, set()).add(field.type)
    differing = {
        name
        for name, found in kinds.items()
        if len(found - {pa.null(), pa.list_(pa.null())}) > 1 and all(map(_json_keeps, found))
    }

    def converted(field: pa.Field, column: Any) -> Column:
        if field.name in differing and field.type != JSON:
            return _as_json(field.name, values_of(field, column))
        return field, column

    return concat([_each(table, converted) for table in tables] if differing else tables)


def with_natural_types(table: pa.Table) -> pa.Table:
    """The table with each JSON column in the type that its present values have, if they share one."""

    def converted(field: pa.Field, column: Any) -> Column:
        if any(flag == MIXED for flag, _ in notes_of(field)):
            return narrow_column(field.name, values_of(field, column))
        return field, column

    return _each(table, converted)


def without_ranges(table: pa.Table) -> pa.Table:
    """The table without notes on the size of its integers, which may be about rows that are gone."""

    def converted(field: pa.Field, column: Any) -> Column:
        notes = {note for note in notes_of(field) if note[0] not in (WIDE, NEGATIVE)}
        return noted(field.name, field.type, notes, feature_of(field)), column

    return _each(table, converted)


def _each(table: pa.Table, convert: Any) -> pa.Table:
    return table_of(list(map(convert, table.schema, table.columns, strict=True)), table.num_rows)

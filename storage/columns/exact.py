"""Columns whose values come back as they went in, whatever their neighbours are.

An Arrow column makes 1 into 1.0 beside a float, and gives each object its neighbours' keys. A later
step could tell, and its keys would then depend on how rows were grouped. So between steps such a
column is held as JSON, and gets its natural type only in the output. The last step may get a later
one some day, so it does the same for the columns whose notes could not restore their values.
"""

import json
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.columns.arrays import (
    BLURRED,
    HUGE_INTEGER,
    JSON,
    are_in_order,
    json_array,
    table_of,
)
from prefect_chunks.storage.columns.narrow import narrow_column
from prefect_chunks.storage.columns.notes import (
    ABSENT,
    MIXED,
    NEGATIVE,
    NULL,
    STRICT,
    TYPED,
    WIDE,
    Notes,
    feature_of,
    noted,
    notes_of,
)
from prefect_chunks.storage.columns.schemas import is_list, join_schemas, read_schema
from prefect_chunks.storage.columns.tables import concat, conform, to_python

Column = tuple[pa.Field, Any]
_LONGEST_NO_VECTOR = 32
_JSON_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.uint64(), pa.float64(), pa.string(), JSON)


def _json_keeps(kind: pa.DataType) -> bool:
    """Whether values of this type get the same type again from JSON, as float32 would not."""
    if pa.types.is_struct(kind):
        return all(_json_keeps(field.type) for field in kind)
    return _json_keeps(kind.value_type) if is_list(kind) else kind in (*_JSON_TYPES, HUGE_INTEGER)


def _as_json(name: str, values: Any, kind: pa.DataType | None = None) -> Column:
    """`kind` is a type that the column had, for the parts of it that hold no value to tell theirs."""
    notes = (
        {(TYPED, pa.schema([("", kind)]).serialize().to_pybytes().hex())}
        if kind is not None
        else set()
    )
    return noted(name, JSON, {(MIXED, ""), *notes}), json_array(values)


def _without_null_types(kind: pa.DataType, other: pa.DataType) -> pa.DataType:
    """The type, with the one that `other` has in each place where its own is null."""
    if is_list(kind) and is_list(other):
        return pa.list_(_without_null_types(kind.value_type, other.value_type))
    if pa.types.is_struct(kind) and pa.types.is_struct(other):
        theirs = {field.name: field.type for field in other}
        return pa.struct(
            {f.name: _without_null_types(f.type, theirs.get(f.name, f.type)) for f in kind}
        )
    return other if kind == pa.null() else kind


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


def restorable_column(name: str, values: Any) -> Column:
    """`narrow_column`, but as JSON where `values_of` would not give these values back."""
    notes: Notes = set()
    field, array = narrow_column(name, values, notes)
    is_lossy = type(values) is list and _is_lossy(notes) and _json_keeps(field.type)
    return _as_json(name, values) if is_lossy and not _holds_vectors(array) else (field, array)


def _holds_vectors(array: pa.Array) -> bool:
    """Those are most of an output, and a stray integer is not worth storing them twice."""
    if not (is_list(array.type) and pa.types.is_floating(array.type.value_type)):
        return False
    return len(array.values) > _LONGEST_NO_VECTOR * len(array)


def _is_lossy(notes: Notes) -> bool:
    return BLURRED in notes or any(flag == ABSENT and (NULL, path) in notes for flag, path in notes)


def values_of(field: pa.Field, column: Any) -> list[Any]:
    """A returned column as Python values, with all that its notes can restore."""
    return to_python(column, notes_of(field))


def concat_exact(tables: Sequence[pa.Table], is_last: bool) -> pa.Table:
    """`concat`, but a column whose type differs between the tables becomes JSON where it can.

    For the last step, only one whose values would be lost.
    """
    fields: dict[str, list[pa.Field]] = {}
    schemas = {table.schema.serialize().to_pybytes(): table.schema for table in tables}
    for schema in schemas.values() if len(schemas) > 1 else ():
        for field in schema:
            fields.setdefault(field.name, []).append(field)

    def needs_json(own: list[pa.Field]) -> bool:
        kinds = list(dict.fromkeys(field.type for field in own))
        if not is_last:
            return len({*kinds} - {pa.null(), pa.list_(pa.null())}) > 1
        alone = (pa.schema([field]) for field in own)
        return not _are_alike(kinds) or _is_lossy(notes_of(join_schemas(alone)[0]))

    beyond = {name for name, own in fields.items() if not all(_json_keeps(f.type) for f in own)}
    differing = {name for name, own in fields.items() if name not in beyond and needs_json(own)}
    stated = {name: _stated_type(fields[name]) for name in differing}

    def converted(field: pa.Field, column: Any) -> Column:
        if field.name in differing and field.type != JSON:
            return _as_json(field.name, values_of(field, column), stated[field.name])
        return _natural(field, column) if field.name in beyond else (field, column)

    return concat([_each(table, converted) for table in tables] if fields else tables)


def _stated_type(fields: Sequence[pa.Field]) -> pa.DataType | None:
    """The common type of those that were returned in a table, and not as Python values."""
    kinds = [f.type for f in fields if f.type != JSON and (STRICT, "") in notes_of(f)]
    return join_schemas(pa.schema([("", kind)]) for kind in kinds)[0].type if kinds else None


def _are_alike(kinds: Sequence[pa.DataType]) -> bool:
    """Whether they differ only by nulls, and by keys that some objects lack."""
    kinds = [kind for kind in kinds if kind != pa.null()]
    if kinds and all(map(is_list, kinds)):
        return _are_alike([kind.value_type for kind in kinds])
    if kinds and all(map(pa.types.is_struct, kinds)):
        names = list(dict.fromkeys(name for kind in kinds for name in kind.names))
        inner = ([kind[name].type for kind in kinds if name in kind.names] for name in names)
        return are_in_order((kind.names for kind in kinds), names) and all(map(_are_alike, inner))
    return len(set(kinds)) < 2


def blurred_columns(returned: pa.Table, output: pa.Schema) -> dict[str, bytes]:
    """As JSON Lines, the returned columns whose values their type in the output does not give back."""
    found = {}
    for field in (field for field in returned.schema if field.name in output.names):
        own, shown = field.type, output.field(field.name).type
        is_widened = _json_keeps(own) and _json_keeps(shown) and not _are_alike([own, shown])
        if shown != JSON and (own == JSON or is_widened):
            texts = json_array(values_of(field, returned[field.name])).to_pylist()
            found[field.name] = "\n".join(text or "null" for text in texts).encode()
    return found


def with_json_lines(table: pa.Table, columns: Mapping[str, bytes]) -> pa.Table:
    """The table with these columns, from `blurred_columns`, in place of its own."""

    def converted(field: pa.Field, column: Any) -> Column:
        if field.name not in columns:
            return field, column
        return _as_json(field.name, map(json.loads, columns[field.name].splitlines()), field.type)

    return _each(table, converted) if columns else table


def with_natural_types(table: pa.Table) -> pa.Table:
    """The table with each JSON column in the type that its present values have, if they share one."""
    return _each(table, _natural)


def _natural(field: pa.Field, column: Any) -> Column:
    notes = notes_of(field)
    if not any(flag == MIXED for flag, _ in notes):
        return field, column
    field, array = narrow_column(field.name, values_of(field, column))
    stated = (
        read_schema(bytes.fromhex(text))[0].type for flag, text in sorted(notes) if flag == TYPED
    )
    field = field.with_type(reduce(_without_null_types, stated, field.type))
    return field, conform(pa.table({field.name: array}), pa.schema([field]))[0]


def without_ranges(table: pa.Table) -> pa.Table:
    """The table without notes on the size of its integers, which may be about rows that are gone."""

    def converted(field: pa.Field, column: Any) -> Column:
        notes = {note for note in notes_of(field) if note[0] not in (WIDE, NEGATIVE)}
        return noted(field.name, field.type, notes, feature_of(field)), column

    return _each(table, converted)


def _each(table: pa.Table, convert: Any) -> pa.Table:
    return table_of(list(map(convert, table.schema, table.columns, strict=True)), table.num_rows)

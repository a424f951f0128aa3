"""Arrow tables from one schema to another, and back into Python, without changing a value."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from prefect_chunks.storage.columns.arrays import (
    EXACT_IN_FLOAT,
    HUGE_INTEGER,
    JSON,
    items_of,
    json_array,
    table_from_rows,
    table_of,
    to_column,
)
from prefect_chunks.storage.columns.media import linked_paths
from prefect_chunks.storage.columns.notes import (
    ABSENT,
    LINKED,
    NEGATIVE,
    NULL,
    WIDE,
    Notes,
    feature_of,
    features_in,
    noted,
    notes_of,
    strict,
)
from prefect_chunks.storage.columns.plain import bases_of
from prefect_chunks.storage.columns.schemas import is_list, join_schemas, read_schema
from prefect_chunks.storage.errors import InexactError


def typed(table: pa.Table) -> pa.Table:
    """A table from outside, in types that `datasets` opens and with its features on its fields."""
    if len(set(table.column_names)) < table.num_columns:
        raise InexactError(f"Two columns have the same name in {table.column_names}. Rename one.")
    features = features_in(table.schema)
    schema = table.schema
    if features:
        schema = read_schema(schema.serialize().to_pybytes())
    fields = [
        strict(noted(f.name, _loadable(f.type), notes_of(f), features.get(f.name) or feature_of(f)))
        for f in schema
    ]
    return conform(table, pa.schema(fields))


def _loadable(kind: pa.DataType) -> pa.DataType:
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return _loadable(kind.value_type)
    if types.is_map(kind):
        pair = {"key": _loadable(kind.key_type), "value": _loadable(kind.item_type)}
        return pa.list_(pa.struct(pair))
    if types.is_struct(kind):
        return pa.struct({field.name: _loadable(field.type) for field in kind})
    if types.is_fixed_size_list(kind):
        return pa.list_(_loadable(kind.value_type), kind.list_size)
    if is_list(kind) or types.is_list_view(kind) or types.is_large_list_view(kind):
        large = types.is_large_list(kind) or types.is_large_list_view(kind)
        return (pa.large_list if large else pa.list_)(_loadable(kind.value_type))
    if isinstance(kind, pa.BaseExtensionType):
        known = kind == JSON or kind.extension_name.startswith("datasets.")
        return kind if known else _loadable(kind.storage_type)
    if types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    return kind


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly this schema. Columns that it lacks are null."""
    if not len(schema):
        return table_of([], table.num_rows)
    if table.schema.equals(schema):
        return pa.Table.from_arrays(table.columns, schema=schema)
    present = set(table.column_names)
    columns = []
    for field in schema:
        if field.name not in present:
            columns.append(pa.nulls(table.num_rows, field.type))
            continue
        notes = notes_of(table.field(field.name))
        try:
            chunks = [_convert(c, field.type, "", notes) for c in table[field.name].chunks]
        except (TypeError, ValueError, pa.ArrowException) as error:
            raise InexactError(
                f"Column {field.name!r} cannot be stored exactly as {field.type}: {error}."
            ) from None
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _convert(array: pa.Array, kind: pa.DataType, path: str, notes: Notes) -> pa.Array:
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if kind == JSON:
        return json_array(to_python(array, notes, path))
    if array.type == JSON:
        return _convert(to_column(path, to_python(array))[1], kind, path, notes)
    if isinstance(array, pa.ExtensionArray):
        return _convert(array.storage, kind, path, notes)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_convert(array, kind.storage_type, path, notes))
    if types.is_dictionary(array.type):
        return _convert(array.dictionary_decode(), kind, path, notes)
    if types.is_run_end_encoded(array.type):
        return _convert(pc.run_end_decode(array), kind, path, notes)
    mask = array.is_null() if array.null_count else None
    if types.is_struct(kind) and types.is_struct(array.type):
        if not len(kind):
            return pa.array([{} if valid else None for valid in array.is_valid().to_pylist()], kind)
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        children = [
            _convert(own.get(f.name, pa.nulls(len(array))), f.type, f"{path}.{f.name}", notes)
            for f in kind
        ]
        return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
    if is_list(kind):
        return _convert_lists(array, kind, mask, path, notes)
    if types.is_integer(array.type) and types.is_floating(kind):
        return array.cast(pa.float64()).cast(kind)
    return array.cast(kind)


def _convert_lists(
    array: pa.Array, kind: pa.DataType, mask: pa.Array | None, path: str, notes: Notes
) -> pa.Array:
    """Built by hand, because Arrow's own cast corrupts lists that hold nulls of no type."""
    if types.is_map(array.type):
        pairs = pa.StructArray.from_arrays(array.values.flatten(), ["key", "value"])
        array = pa.ListArray.from_arrays(array.offsets, pairs)
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    items = _convert(items_of(array), kind.value_type, f"{path}[]", notes)
    if not types.is_fixed_size_list(kind):
        builder = pa.LargeListArray if types.is_large_list(kind) else pa.ListArray
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        return builder.from_arrays(offsets, items, kind, mask=mask)
    present = array.is_valid().to_numpy(zero_copy_only=False)
    if (lengths[present] != kind.list_size).any():
        raise ValueError(f"a list does not have {kind.list_size} items")
    if mask is not None:  # A null list takes as many slots as any other.
        slots = np.repeat(present, kind.list_size)
        items = items.take(pa.array(np.cumsum(slots) - 1, mask=~slots))
    return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=mask)


def concat(tables: Sequence[pa.Table]) -> pa.Table:
    """The tables end to end, in a schema that holds them all."""
    if len(tables) == 1:
        return tables[0]
    if not any(table.num_columns for table in tables):
        return table_of([], sum(table.num_rows for table in tables))
    if not all(table.schema.equals(tables[0].schema) for table in tables):
        tables = [with_ranges(table) for table in tables]
    schema = join_schemas(table.schema for table in tables)
    return pa.concat_tables(conform(table, schema) for table in tables)


def with_ranges(table: pa.Table) -> pa.Table:
    """The table, with notes on the integers and timestamps that a wider type could not take.

    It also notes the columns that name media files in place of holding them.
    """
    columns = []
    for field, column in zip(table.schema, table.columns, strict=True):
        notes = notes_of(field) - {(LINKED, "")}
        _note_ranges(column, "", notes)
        if any(linked_paths(column, feature_of(field))):
            notes.add((LINKED, ""))
        columns.append((noted(field.name, field.type, notes, feature_of(field)), column))
    return table_of(columns, table.num_rows)


def _note_ranges(column: pa.ChunkedArray, path: str, notes: Notes) -> None:
    if types.is_struct(column.type):
        for name, child in zip(column.type.names, column.flatten(), strict=True):
            _note_ranges(child, f"{path}.{name}", notes)
    elif is_list(column.type):
        items = pa.chunked_array(list(map(items_of, column.chunks)), column.type.value_type)
        _note_ranges(items, f"{path}[]", notes)
    elif types.is_integer(column.type):
        low, high = (bound or 0 for bound in pc.min_max(column).as_py().values())
        if low < 0:
            notes.add((NEGATIVE, path))
        if max(-low, high) > EXACT_IN_FLOAT:
            notes.add((WIDE, path))
    elif types.is_timestamp(column.type) and column.type.unit != "ns":
        try:
            column.cast(pa.timestamp("ns", column.type.tz))
        except pa.ArrowInvalid:
            notes.add((WIDE, path))


def take(table: pa.Table, indices: Any) -> pa.Table:
    """The rows at `indices`, copying no others and never joining a column past Arrow's 2 GB."""
    if not len(indices) or not table.num_columns:
        return table.slice(0, 0) if table.num_columns else table_of([], len(indices))
    steps = np.diff(indices)
    if (steps == 1).all():
        return table.slice(int(indices[0]), len(indices))
    if (steps < 0).any():
        if table.nbytes < 1 << 30 and len(indices) <= table.num_rows:
            return table.take(indices)
        blocks = np.array_split(indices, min(len(indices), 2 + (table.nbytes >> 27)))
        orders = [np.unique(block, return_inverse=True) for block in blocks]
        return pa.concat_tables(take(table, rows).take(order) for rows, order in orders)
    taken, start = [], 0
    for batch in table.to_batches():
        low, high = np.searchsorted(indices, [start, start + len(batch)])
        step = max(1, (1 << 28) * len(batch) // max(1, batch.nbytes))
        for at in range(low, high, step):
            taken.append(batch.take(indices[at : min(high, at + step)] - start))
        start += len(batch)
    return pa.Table.from_batches(taken, table.schema)


def to_python(column: Any, notes: Notes | None = None, path: str = "") -> list[Any]:
    """A column's values, with JSON decoded.

    With the column's `notes`, keys that were absent and integers that were stored as decimals are
    restored too.
    """
    values: list[Any] = column.to_pylist()
    restore = _restorer(column.type, notes, path)
    return [v if v is None else restore(v) for v in values] if restore else values


def _restorer(kind: pa.DataType, notes: Notes | None, path: str) -> Callable[[Any], Any] | None:
    if kind == JSON:
        return json.loads
    if kind == HUGE_INTEGER and notes is not None:
        return int
    if is_list(kind) and (item := _restorer(kind.value_type, notes, f"{path}[]")):
        return lambda items: [v if v is None else item(v) for v in items]
    if not types.is_struct(kind):
        return None
    paths = {field.name: f"{path}.{field.name}" for field in kind}
    inner = {f.name: r for f in kind if (r := _restorer(f.type, notes, paths[f.name]))}
    absent = {
        n for n, p in paths.items() if notes and (ABSENT, p) in notes and (NULL, p) not in notes
    }
    if not inner and not absent:
        return None
    return lambda row: {
        name: inner[name](v) if v is not None and name in inner else v
        for name, v in row.items()
        if v is not None or name not in absent
    }


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    if not table.num_columns:
        return [{} for _ in range(table.num_rows)]
    return rows_of_columns(dict(zip(table.column_names, map(to_python, table), strict=True)))


def rows_of_columns(columns: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """A batch of at least one column as rows. Filling them by column is twice as fast as by row."""
    (first, values), *rest = columns.items()
    rows = [{first: value} for value in values]
    for name, values in rest:
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def as_table(value: Any) -> pa.Table | None:
    """An Arrow table, record batch, `DataFrame` or `Dataset` as a typed table; else None."""
    if isinstance(value, pa.Table | pa.RecordBatch):
        return typed(pa.table(value))
    bases = bases_of(type(value))
    if "datasets.Dataset" in bases:
        if value.format["type"] == "custom" and len(value):  # Its transform makes the rows.
            return table_from_rows(list(value))
        return dataset_slice(without_hidden(value), 0, len(value))
    if "polars.DataFrame" in bases:
        return typed(value.to_arrow())
    if "pandas.DataFrame" not in bases:
        return None
    if any(name is not None and name not in value.columns for name in value.index.names):
        value = value.reset_index()
    columns = [_from_series(str(name), series) for name, series in value.items()]
    return typed(table_of(columns, len(value)))


def without_hidden(dataset: Any) -> Any:
    """A `Dataset` with only the columns that its format lets a loop see."""
    format = dataset.format
    hidden = [name for name in dataset.column_names if name not in format["columns"]]
    return dataset if format["output_all_columns"] or not hidden else dataset.remove_columns(hidden)


def dataset_slice(dataset: Any, start: int, end: int) -> pa.Table:
    """Rows of a `Dataset` as they are stored, whatever its format."""
    table = dataset.with_format("arrow")[start:end]
    return typed(table.replace_schema_metadata(dataset.features.arrow_schema.metadata))


def _from_series(name: str, series: Any) -> tuple[pa.Field, Any]:
    if series.dtype == object:
        gaps = series.isna().tolist()
        return to_column(name, [None if gap else v for v, gap in zip(series, gaps, strict=True)])
    try:
        array = pa.array(series.copy(), from_pandas=True)
    except pa.ArrowException as error:
        raise InexactError(f"Column {name!r} cannot be stored exactly: {error}.") from None
    return pa.field(name, array.type), array

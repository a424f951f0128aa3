"""Applying the user's `features` to finished rows."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.storage.columns.arrays import JSON
from prefect_chunks.storage.columns.media import leaves
from prefect_chunks.storage.columns.notes import MARK, for_datasets, is_special, noted
from prefect_chunks.storage.columns.tables import conform
from prefect_chunks.storage.errors import InexactError, UsageError

_FREE = "No call is lost: correct `features` and run again."


def as_json(features: Any) -> dict[str, Any]:
    """`datasets.Features`, an Arrow schema, or a dict of features or type names, as JSON values."""
    from datasets import Features, Value

    try:
        if isinstance(features, pa.Schema):
            features = Features.from_arrow_schema(features)
        named = {k: Value(v) if isinstance(v, str) else v for k, v in features.items()}
        return dict(Features.from_dict(Features(named).to_dict()).to_dict())
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"`features` is not a set of datasets features: {error}") from None


def cast_schema(schema: pa.Schema, features: Mapping[str, Any], has_rows: bool) -> pa.Schema:
    """The schema with the named columns retyped, and in their order if all are named."""
    from datasets import Features

    if has_rows and (unknown := [name for name in features if name not in schema.names]):
        raise UsageError(
            f"`features` names the column {unknown[0]!r}, but the rows have {schema.names}. {_FREE}"
        )
    named = {
        f.name: noted(
            f.name, f.type, (), features[f.name] if is_special(features[f.name]) else None
        )
        for f in Features.from_dict(features).arrow_schema
    }
    fields = {field.name: field for field in schema}
    order = [*named, *fields] if fields.keys() - {MARK} <= named.keys() else [*fields, *named]
    return for_datasets(pa.schema((fields | named)[name] for name in dict.fromkeys(order)))


def fits(column: pa.ChunkedArray, feature: Any) -> bool:
    """Whether values that have a feature's Arrow type also keep to its classes and its shapes."""
    return all(_fits(*leaf) for chunk in column.chunks for leaf in leaves(chunk, feature))


def _fits(array: pa.Array, feature: Mapping[str, Any]) -> bool:
    if feature["_type"] == "ClassLabel" and pa.types.is_integer(array.type):
        bounds = pc.min_max(array).as_py()
        return bool(bounds["min"] >= -1 and bounds["max"] < len(feature["names"]))  # -1: no label.
    array = getattr(array, "storage", array)
    for length in feature.get("shape", ()):
        if length is not None and set(array.value_lengths().drop_null().to_pylist()) - {length}:
            return False
        array = array.flatten()
    return True


def cast(table: pa.Table, schema: pa.Schema, features: Mapping[str, Any]) -> pa.Table:
    """The table in `schema`, which `cast_schema` made from the same `features`."""
    from datasets import Features
    from datasets.table import cast_array_to_feature

    for name, feature in Features.from_dict(features).items():
        if name not in table.column_names or not table.num_rows:
            continue
        kind = schema.field(name).type
        try:
            if str(JSON) in f"{kind} {table.field(name).type}":  # `datasets` would round floats.
                column = conform(table, pa.schema([schema.field(name)]))[name]
            else:
                column = cast_array_to_feature(table[name], feature)
        except Exception as error:
            raise InexactError(
                f"Column {name!r} does not fit {feature}: {error}\n{_FREE}"
            ) from None
        table = table.set_column(table.column_names.index(name), name, column)
    return conform(table, schema)

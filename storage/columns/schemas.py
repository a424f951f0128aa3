"""Joining the schemas of chunks into one that holds all their values unchanged."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa
from pyarrow import types

from prefect_chunks.storage.columns.arrays import HUGE_INTEGER, JSON, MOST_STRUCT_FIELDS
from prefect_chunks.storage.columns.media import image_feature
from prefect_chunks.storage.columns.notes import (
    ABSENT,
    MIXED,
    NEGATIVE,
    STRICT,
    UNFIT,
    WIDE,
    Notes,
    feature_of,
    for_datasets,
    noted,
    notes_of,
)
from prefect_chunks.storage.errors import SchemaConflictError


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def family(kind: pa.DataType) -> str:
    """A name shared by the types that differ only in width."""
    if types.is_string(kind) or types.is_large_string(kind):
        return "text"
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return "bytes"
    if types.is_timestamp(kind):
        return "instant" if kind.tz else "timestamp"
    if is_list(kind):
        return "list"
    names = ("integer", "floating", "decimal", "struct", "date", "time", "duration")
    return next((name for name in names if getattr(types, f"is_{name}")(kind)), str(kind))


def _fits_json(kind: pa.DataType) -> bool:
    if types.is_struct(kind):
        return all(_fits_json(field.type) for field in kind)
    if is_list(kind):
        return _fits_json(kind.value_type)
    scalars = ("text", "integer", "floating", "bool", "null")
    return kind in (JSON, HUGE_INTEGER) or family(kind) in scalars


def _join_types(a: pa.DataType, b: pa.DataType, path: str, notes: Notes) -> pa.DataType:
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    a, b = (kind.storage_type if isinstance(kind, pa.ExtensionType) else kind for kind in (a, b))
    families = {family(a), family(b)}
    if families == {"struct"}:
        return _join_structs(a, b, path, notes)
    if families == {"list"}:
        items = _join_types(a.value_type, b.value_type, f"{path}[]", notes)
        large = types.is_large_list(a) or types.is_large_list(b)
        return pa.large_list(items) if large else pa.list_(items)
    if families == {"integer"} and pa.uint64() in (a, b):
        return HUGE_INTEGER if (NEGATIVE, path) in notes else pa.uint64()
    if families == {"integer", "floating"} and (WIDE, path) not in notes:
        return pa.float64()
    if families == {"instant"} and a.tz != b.tz:
        a, b = pa.timestamp(a.unit, "UTC"), pa.timestamp(b.unit, "UTC")
    if families <= {"timestamp", "instant"} and (WIDE, path) in notes:
        a, b = (pa.timestamp("us", kind.tz) if kind.unit == "ns" else kind for kind in (a, b))
    if families == {"integer", "decimal"}:
        a, b = (pa.decimal128(20, 0) if types.is_integer(kind) else kind for kind in (a, b))
    if family(a) == family(b):
        pair = [pa.schema([("x", a)]), pa.schema([("x", b)])]
        return pa.unify_schemas(pair, promote_options="permissive")[0].type
    if not (_fits_json(a) and _fits_json(b)):
        raise TypeError
    if JSON not in (a, b):
        notes.add((MIXED, path))
    return JSON


def _join_structs(a: pa.DataType, b: pa.DataType, path: str, notes: Notes) -> pa.DataType:
    fields = {field.name: field.type for field in a}
    for field in b:
        known = fields.get(field.name, pa.null())
        fields[field.name] = _join_types(known, field.type, f"{path}.{field.name}", notes)
    notes.update((ABSENT, f"{path}.{name}") for name in set(a.names) ^ set(b.names))
    joined = pa.struct(fields)
    return JSON if len(fields) > MOST_STRUCT_FIELDS and _fits_json(joined) else joined


def _join_fields(a: pa.Field, b: pa.Field) -> pa.Field:
    notes = notes_of(a) | notes_of(b)
    kind = _join_types(a.type, b.type, "", notes)
    features: list[Any] = [f for field in (a, b) if (f := feature_of(field))]
    if any((UNFIT, "") in notes_of(field) and not feature_of(field) for field in (a, b)):
        features = []
    elif features and all(feature_of(f) == image_feature(f.type, notes_of(f)) for f in (a, b)):
        features = [image_feature(kind, notes)]  # The fields beside the images may have widened.
    if features and features[0] != features[-1]:
        raise TypeError
    return noted(a.name, kind, notes, features[0] if features else None)


class Joiner:
    """The schema of all chunks seen so far.

    A column whose values differ in type is kept as JSON. With `mixable`, that is a conflict for a
    typed or returned column unless the column is named there.
    """

    def __init__(self, mixable: Collection[str] | None = None) -> None:
        self._mixable = mixable
        self._fields: dict[str, pa.Field] = {}
        self._setters: dict[str, str] = {}
        self._last: pa.Schema | None = None

    def add(self, schema: pa.Schema, label: str = "other rows") -> None:
        """Widen the schema by that of the chunk named `label`, or raise `SchemaConflictError`."""
        if self._last is not None and schema.equals(self._last, check_metadata=True):
            return
        for field in schema:
            known = self._fields.get(field.name, field)
            try:
                joined = _join_fields(known, field)
            except TypeError, pa.ArrowException:
                raise self._conflict(known, field, label, "") from None
            notes = notes_of(joined)
            if (
                self._mixable is not None
                and field.name not in self._mixable
                and (STRICT, "") in notes
                and any(flag == MIXED for flag, _ in notes)
            ):
                hint = f", or keep the mix with features={{{field.name!r}: datasets.Json()}}"
                raise self._conflict(known, field, label, hint)
            if field.name not in self._fields or joined.type != known.type:
                self._setters[field.name] = label
            self._fields[field.name] = joined
        self._last = schema

    def _conflict(self, a: pa.Field, b: pa.Field, label: str, hint: str) -> SchemaConflictError:
        if any(flag == MIXED for flag, _ in notes_of(b)):
            found = f"holds values of unlike types in {label}"
        else:
            first, second = (feature_of(field) or field.type for field in (a, b))
            found = f"is {first} in {self._setters[a.name]} but {second} in {label}"
        return SchemaConflictError(f"Column {a.name!r} {found}. Give it one type{hint}.")

    @property
    def schema(self) -> pa.Schema:
        return for_datasets(pa.schema(self._fields.values()))


def join_schemas(schemas: Iterable[pa.Schema]) -> pa.Schema:
    joiner = Joiner()
    for schema in schemas:
        joiner.add(schema)
    return joiner.schema


def same_schema(a: pa.Schema, b: pa.Schema) -> bool:
    """Whether `datasets` would see the same columns, types and features."""
    return bool(a.equals(b)) and list(map(feature_of, a)) == list(map(feature_of, b))


def read_schema(data: bytes) -> pa.Schema:
    """A serialized schema, with the same types whether or not `datasets` was imported before."""
    if b"datasets.features" in data:
        import datasets  # noqa: F401  Registers the extension types of Array2D and its kin.
    return pa.ipc.read_schema(pa.py_buffer(data))

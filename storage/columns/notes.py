"""What a column's type does not say, kept in its field's metadata.

Notes let two chunks be joined from their schemas alone, with the result that one pass over all
their values would give. A note is a flag and a path inside the column: `""` is the column itself,
`".a"` a struct field and `"[]"` the items of a list.
"""

import json
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

WIDE = "wide"  # An integer that a float would round, or a timestamp beyond nanoseconds' years.
NEGATIVE = "negative"  # An integer that an unsigned type would refuse.
ABSENT = "absent"  # Some objects lack this key.
NULL = "null"  # Some objects have this key, with a null.
MIXED = "mixed"  # Values of unlike types, held as JSON.
STRICT = "strict"  # The column comes from a typed file or a transform, so a mix is a conflict.
IMAGE = "image"  # A function returned images here.
LINKED = "linked"  # Some media are stored as a local path, without their bytes.
NARROWED = "narrowed"  # Returned as 64-bit integers, and stored as smaller ones.
UNFIT = "unfit"  # The values replace a column whose feature they do not fit.
TYPED = "typed"  # Held as JSON. In place of a path, it has the type from before, serialized.

MARK = "_split"  # The column in which an output with splits names each row's.

Notes = set[tuple[str, str]]
_NOTES, _FEATURE, _DATASETS = b"chunks.notes", b"chunks.feature", b"huggingface"
_PLAIN_FEATURES = {"Value", "List", "LargeList", "Sequence", "Json"}


def notes_of(field: pa.Field) -> Notes:
    stored = (field.metadata or {}).get(_NOTES)
    return {(flag, path) for flag, path in json.loads(stored)} if stored else set()


def feature_of(field: pa.Field) -> Any:
    """The column's `datasets` feature as JSON, if its Arrow type does not imply it."""
    stored = (field.metadata or {}).get(_FEATURE)
    return json.loads(stored) if stored else None


def noted(
    name: str, kind: pa.DataType, notes: Iterable[tuple[str, str]], feature: Any = None
) -> pa.Field:
    entries = {_NOTES: sorted(notes), _FEATURE: feature}
    return pa.field(name, kind, metadata={k: json.dumps(v) for k, v in entries.items() if v})


def strict(field: pa.Field) -> pa.Field:
    return noted(field.name, field.type, notes_of(field) | {(STRICT, "")}, feature_of(field))


def features_in(schema: pa.Schema) -> dict[str, Any]:
    """The features that `datasets` recorded in a file's schema and that types do not imply."""
    recorded = json.loads((schema.metadata or {}).get(_DATASETS, "{}"))
    features = recorded.get("info", {}).get("features") or {}
    return {name: value for name, value in features.items() if is_special(value)}


def is_special(feature: Any) -> bool:
    if isinstance(feature, dict) and isinstance(kind := feature.get("_type"), str):
        return kind not in _PLAIN_FEATURES or is_special(feature.get("feature"))
    inner = feature.values() if isinstance(feature, dict) else feature
    return isinstance(feature, dict | list) and any(map(is_special, inner))


def for_datasets(schema: pa.Schema) -> pa.Schema:
    """The schema, with its columns' features recorded where `datasets` looks for them."""
    features = {field.name: feature for field in schema if (feature := feature_of(field))}
    recorded = {_DATASETS: json.dumps({"info": {"features": features}})}
    return schema.with_metadata(recorded) if features else schema.remove_metadata()

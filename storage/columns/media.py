"""Columns of images, sounds and the like, whose values are `{"bytes": ..., "path": ...}`."""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.storage.columns.notes import IMAGE, Notes

MEDIA = ("Image", "Audio", "Video", "Pdf", "Nifti")
STORED = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def kinds_in(feature: Any) -> set[str]:
    """The kinds of media in a feature's JSON, at any depth."""
    text = str(feature)
    return {kind for kind in MEDIA if f"'_type': '{kind}'" in text}


def image_feature(kind: pa.DataType, notes: Notes, path: str = "") -> Any:
    """The feature of a column whose notes say where it holds images, or None if it holds none."""
    if not any(flag == IMAGE and at.startswith(path) for flag, at in notes):
        return None
    if (IMAGE, path) in notes and kind == STORED:
        return {"_type": "Image"}
    if isinstance(kind, _LISTS) and (item := image_feature(kind.value_type, notes, f"{path}[]")):
        return {"_type": "LargeList" if pa.types.is_large_list(kind) else "List", "feature": item}
    if not pa.types.is_struct(kind):
        return None
    from datasets import Features

    images = {
        f.name: own for f in kind if (own := image_feature(f.type, notes, f"{path}.{f.name}"))
    }
    return Features.from_arrow_schema(pa.schema(kind)).to_dict() | images if images else None


def leaves(array: pa.Array, feature: Any) -> Iterator[tuple[pa.Array, dict[str, Any]]]:
    """The values inside a column's lists and objects, each array with its own feature."""
    if isinstance(feature, list):  # As earlier releases of `datasets` wrote a list.
        feature = {"_type": "List", "feature": feature[0]}
    if not isinstance(feature, dict) or array.null_count == len(array):
        return
    if not isinstance(feature.get("_type"), str):
        for field in array.type if pa.types.is_struct(array.type) else ():
            yield from leaves(pc.struct_field(array, [field.name]), feature.get(field.name))
    elif "feature" not in feature:
        yield array, feature
    elif isinstance(array.type, _LISTS) and array.value_lengths().sum().as_py():
        yield from leaves(array.flatten(), feature["feature"])


def linked_paths(column: pa.ChunkedArray, feature: Any) -> Iterator[str]:
    """The local files that a column names in place of their bytes."""
    for chunk in column.chunks if kinds_in(feature) else ():
        for array, own in leaves(chunk, feature):
            if own["_type"] in MEDIA and pa.types.is_struct(array.type):
                content, paths = (pc.struct_field(array, [name]) for name in STORED.names)
                yield from filter(_is_local, paths.filter(content.is_null()).to_pylist())


def _is_local(path: str | None) -> bool:
    return bool(path) and "://" not in str(path)


def with_bytes(value: Any, feature: Any, read: Callable[[str], dict[str, Any]]) -> Any:
    """A Python value in which `read(path)` stands for each of its `linked_paths`."""
    if value is None or not kinds_in(feature):
        return value
    if isinstance(value, list):
        item = feature[0] if isinstance(feature, list) else feature["feature"]
        return [with_bytes(own, item, read) for own in value]
    if feature.get("_type") not in MEDIA:
        return {name: with_bytes(own, feature.get(name), read) for name, own in value.items()}
    return read(value["path"]) if value["bytes"] is None and _is_local(value["path"]) else value

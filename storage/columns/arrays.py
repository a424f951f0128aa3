"""Python values into Arrow columns, exactly or not at all.

`pa.array` alone turns `[1.5, True]` into floats, text beside bytes into bytes and a datetime beside
a date into a date. So the types present are looked at first, a column at a time.
"""

import datetime as dt
import json
import marshal
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import reduce
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from prefect_chunks.storage.columns.media import STORED, image_feature
from prefect_chunks.storage.columns.notes import ABSENT, IMAGE, MIXED, NULL, Notes, noted
from prefect_chunks.storage.columns.plain import PLAIN, bases_of, plain
from prefect_chunks.storage.errors import InexactError

JSON = pa.json_()
HUGE_INTEGER = pa.decimal128(38, 0)
EXACT_IN_FLOAT = 2**53
MOST_STRUCT_FIELDS = 1000  # Objects with more distinct keys are data, not a schema: kept as JSON.
_DEEPEST_TYPE = 32  # Arrow files allow 64 levels. What lies deeper than this is kept as JSON.
BLURRED = ("blurred", "")
"""Says that 1 became 1.0, or that some keys lost their order. No field has this note."""
_NONE = type(None)
_SIMPLE = {bool: pa.bool_(), float: pa.float64(), dt.date: pa.date32()}
_INFERRED = {Decimal, dt.timedelta, dt.time}


def table_from_rows(rows: Sequence[Mapping[str, Any]], skip: Iterable[str] = ()) -> pa.Table:
    """A table with every key of every row, in order of first appearance."""
    left_out = set(skip)
    names = [name for name in keys_of(rows) if name not in left_out]
    return table_of([to_column(name, [r.get(name) for r in rows]) for name in names], len(rows))


def keys_of(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    if rows and len(set().union(*rows)) == len(rows[0]):
        return list(rows[0])
    return list(dict.fromkeys(chain.from_iterable(rows)))


def table_of(columns: Sequence[tuple[pa.Field, Any]], rows: int) -> pa.Table:
    """A table of these columns. It has `rows` rows even if there is no column."""
    if not columns:
        return pa.Table.from_arrays([pa.nulls(rows)], ["_"]).select([])
    fields, arrays = zip(*columns, strict=True)
    return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


def to_column(name: str, values: Any, notes: Notes | None = None) -> tuple[pa.Field, pa.Array]:
    """A list, a NumPy array or a tensor as a column. `notes` is filled with its own, and `BLURRED`.

    Raises:
        InexactError: No Arrow type holds these values unchanged.
    """
    notes = set() if notes is None else notes
    try:
        if not isinstance(name, str):
            raise TypeError("column names must be text")
        values = values if type(values) in (list, np.ndarray) else plain(values)
        if isinstance(values, np.ndarray):
            array = _from_numpy(values, "", notes, 0)
        else:
            array = _build(values, "", notes, 0)
    except (TypeError, ValueError, OverflowError, RecursionError, pa.ArrowException) as error:
        raise InexactError(f"Column {name!r} cannot be stored exactly: {error}.") from None
    return noted(name, array.type, notes - {BLURRED}, image_feature(array.type, notes)), array


def _build(values: list[Any], path: str, notes: Notes, depth: int) -> pa.Array:
    if (numbers := _numbers(values)) is not None:
        return pa.array(numbers)
    kinds = set(map(type, values)) - {_NONE}
    if not kinds:
        return pa.nulls(len(values))
    if kinds == {tuple} and depth < _DEEPEST_TYPE:  # Such as a tokenizer's millions of offsets.
        return _lists(values, path, notes, depth + 1)
    if not kinds <= PLAIN:
        return _from_objects(values, kinds, path, notes, depth)
    if kinds == {int, float} and all(abs(v) <= EXACT_IN_FLOAT for v in values if type(v) is int):
        notes.add(BLURRED)
        return pa.array(values, pa.float64())
    if np.ndarray in kinds and any(type(v) is np.ndarray and not v.ndim for v in values):
        return _build([v[()] if type(v) is np.ndarray else v for v in values], path, notes, depth)
    if kinds == {list, np.ndarray}:
        values, kinds = [v if v is None else list(v) for v in values], {list}
    if kinds == {int, Decimal}:
        values, kinds = [v if v is None else Decimal(v) for v in values], {Decimal}
    if len(kinds) > 1:
        notes.add((MIXED, path))
        return json_array(values)
    (kind,) = kinds
    if kind in _SIMPLE:
        return pa.array(values, _SIMPLE[kind])
    if kind in (str, bytes):
        array = pa.array(values, pa.string() if kind is str else pa.binary())
        large = pa.large_string() if kind is str else pa.large_binary()
        return array if isinstance(array, pa.Array) else pa.array(values, large)
    if kind is int:
        return _integers(values)
    if kind is dt.datetime:
        return _timestamps(values, "us")
    if kind is dt.time and any(v and v.tzinfo for v in values):
        raise ValueError("a time of day has a time zone")
    if kind in _INFERRED:
        return pa.array(values)
    if depth >= _DEEPEST_TYPE:
        return json_array(values)
    return (_structs if kind is dict else _lists)(values, path, notes, depth + 1)


def _numbers(values: list[Any]) -> Any:
    """A NumPy array, if all are 32-bit integers or all are floats, as tokens and embeddings are.

    Serializers check types several times as fast as Python can, and where each value gets the same
    tag and width, NumPy reads their output as it is.
    """
    if type(values) is not list or not values or type(values[0]) not in (int, float):
        return None
    with suppress(TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        if type(values[0]) is int:
            return _tagged(memoryview(marshal.dumps(values, 2))[5:], ord("i"), "<i4", np.int64)
        header = 1 if len(values) < 16 else 3 if len(values) < 1 << 16 else 5
        return _tagged(memoryview(msgspec.msgpack.encode(values))[header:], 0xCB, ">f8", np.float64)
    return None


def _tagged(data: Any, tag: int, stored: str, wanted: Any) -> Any:
    items = np.frombuffer(data, [("tag", "u1"), ("value", stored)])
    return items["value"].astype(wanted) if (items["tag"] == tag).all() else None


def _from_objects(
    values: list[Any], kinds: set[type], path: str, notes: Notes, depth: int
) -> pa.Array:
    kind = next(iter(kinds))
    if len(kinds) == 1 and issubclass(kind, np.number) and not issubclass(kind, np.timedelta64):
        return pa.array(values, pa.from_numpy_dtype(kind))
    if all(issubclass(k, dt.datetime) for k in kinds) and all(v == v for v in values):
        return _timestamps(
            values, "ns" if any(getattr(v, "nanosecond", 0) for v in values) else "us"
        )
    if all(issubclass(k, dt.timedelta) for k in kinds):
        exact = any(getattr(v, "nanoseconds", 0) for v in values)
        return pa.array(values, pa.duration("ns" if exact else "us"))
    simpler = list(map(plain, values))
    if all("PIL.Image" in bases_of(k) for k in kinds):
        notes.add((IMAGE, path))
        return pa.array(simpler, STORED)
    if set(map(type, simpler)) - {_NONE} == kinds:
        raise TypeError(f"it mixes {' and '.join(sorted(kind.__name__ for kind in kinds))}")
    return _build(simpler, path, notes, depth)


def _integers(values: list[int | None]) -> pa.Array:
    try:
        return pa.array(values, pa.int64())
    except OverflowError:
        low, high = min(v for v in values if v is not None), max(v or 0 for v in values)
    if low >= 0 and high < 2**64:
        return pa.array(values, pa.uint64())
    return pa.array(values, HUGE_INTEGER) if max(-low, high) < 10**38 else json_array(values)


def _timestamps(values: list[Any], unit: str) -> pa.Array:
    zones = {value.tzinfo for value in values if value is not None}
    if None in zones and len(zones) > 1:
        raise ValueError("some datetimes have a time zone and some do not")
    return pa.array(values, pa.timestamp(unit, zones.pop() if len(zones) == 1 else "UTC"))


def _null_mask(values: list[Any], present: list[Any]) -> pa.Array | None:
    return None if len(present) == len(values) else pa.array([v is None for v in values])


def are_in_order(objects: Iterable[Sequence[str]], names: Sequence[str]) -> bool:
    """Whether the keys of each object come in the order of `names`."""
    places = {name: at for at, name in enumerate(names)}
    return all(sorted(keys, key=places.__getitem__) == list(keys) for keys in objects)


def _structs(values: list[Any], path: str, notes: Notes, depth: int) -> pa.Array:
    present = [value for value in values if value is not None]
    names = keys_of(present)
    if odd := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"the dict key {odd[0]!r} is not text")
    if len(names) > MOST_STRUCT_FIELDS:
        return json_array(values)
    if not names:
        return pa.array(values, pa.struct([]))
    if not are_in_order(set(map(tuple, present)), names):
        notes.add(BLURRED)
    rows = [value or {} for value in values]
    children = []
    for name in names:
        child = _build([row.get(name) for row in rows], f"{path}.{name}", notes, depth)
        if gaps := child.null_count - (len(values) - len(present)):
            absent = sum(name not in row for row in present)
            flags = [ABSENT] * (absent > 0) + [NULL] * (gaps > absent)
            notes.update((flag, f"{path}.{name}") for flag in flags)
        children.append(child)
    return pa.StructArray.from_arrays(children, names, mask=_null_mask(values, present))


def _lists(values: list[Any], path: str, notes: Notes, depth: int) -> pa.Array:
    present = [value for value in values if value is not None]
    if type(present[0]) is np.ndarray and len({(v.dtype, v.shape[1:]) for v in present}) == 1:
        items = _from_numpy(np.concatenate(present), f"{path}[]", notes, depth)
    else:
        items = _build(reduce(operator.iconcat, present, []), f"{path}[]", notes, depth)
    sized = values if len(present) == len(values) else [() if v is None else v for v in values]
    offsets = np.cumsum(np.fromiter(map(len, chain([()], sized)), np.int64, len(values) + 1))
    return list_array(offsets, items, _null_mask(values, present))


def list_array(offsets: Any, items: pa.Array, mask: pa.Array | None = None) -> pa.Array:
    kind = pa.ListArray if len(items) < 2**31 else pa.LargeListArray
    return kind.from_arrays(offsets, items, mask=mask)


def items_of(lists: pa.Array) -> pa.Array:
    """The items of all lists. `flatten` alone fails where there are none and they would be JSON."""
    return lists.flatten() if lists.value_lengths().sum().as_py() else lists.values[:0]


def _from_numpy(array: Any, path: str, notes: Notes, depth: int) -> pa.Array:
    if array.ndim > 1:
        inner = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
        offsets = np.arange(len(array) + 1) * array.shape[1]
        return list_array(offsets, _from_numpy(inner, f"{path}[]", notes, depth + 1))
    if array.dtype.kind in "OUST":
        return _build(array.tolist(), path, notes, depth)
    # A copy, because a model may fill the same buffer again on its next call.
    return pa.array(array.astype(array.dtype.newbyteorder("=")))


def json_array(values: Iterable[Any]) -> pa.Array:
    """A column of JSON texts, for values that share no Arrow type."""
    texts = [v if v is None else json.dumps(_jsonable(v), ensure_ascii=False) for v in values]
    return pa.ExtensionArray.from_storage(JSON, pa.array(texts, pa.string()))


def _jsonable(value: Any) -> Any:
    value = plain(value)
    if isinstance(value, np.ndarray):
        return _jsonable(value.tolist())
    if isinstance(value, list):
        return [_jsonable(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _jsonable(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"its values differ in type, and JSON cannot hold a {type(value).__name__}")

"""What the user's function returned, as columns and a note of how they meet the input.

Only what a call adds is kept as its result. Input columns are taken from the input each time, so
they keep their exact types, and changing `remove_columns` costs no calls.
"""

import operator
from collections.abc import Iterable, Mapping, Sized
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.transform.arguments import Lazy
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.columns.arrays import keys_of, table_from_rows, table_of, to_column
from prefect_chunks.storage.columns.plain import plain
from prefect_chunks.storage.columns.tables import as_table, to_rows

Names = tuple[str, ...]
_MEDIA = ("PIL", "datasets", "torchcodec", "pdfplumber")
_SCALARS = {bool, int, float, str, bytes}
_IMMUTABLE = {type(None), *_SCALARS}


class Shape(NamedTuple):
    columns: Names
    """The columns that the call returned."""
    echoed: Names = ()
    """Those of them that were the function's input handed back, which `remove_columns` removes."""
    dropped: Names | None = ()
    """The input columns that the call deleted. None if its result replaces the input."""


class Echo(dict[str, Any]):
    """A copy of the function's own argument, from the moment when it was yielded."""


def yielded(item: Any, argument: Any) -> Any:
    """What a generator yields, safe from what it does next."""
    if not isinstance(item, dict):
        return item
    own = item.touched() if item is argument and type(item) is Lazy else item
    copied = {name: _frozen(value) for name, value in own.items()}
    return Echo(copied) if item is argument else copied


def _frozen(value: Any) -> Any:
    """A copy of a list, dict or array, which the function may fill again for its next row."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is list:
        nested = value and type(value[0]) not in _SCALARS
        return list(map(_frozen, value)) if nested else value.copy()
    if kind is dict:
        return {name: _frozen(item) for name, item in value.items()}
    if kind is np.ndarray:
        return value.copy()
    return plain(value).copy() if hasattr(kind, "detach") else value


def from_row_call(result: Any, argument: Row, before: Row) -> tuple[list[Row], Shape]:
    """The result of one call on `argument`, of which `before` is a shallow copy from before it.

    As in `datasets.map`, keys that the function set in its argument, or deleted, stay so.
    """
    if type(result) is dict and result is not argument and _is_untouched(argument, before):
        return [{name: _frozen(value) for name, value in result.items()}], _shape(tuple(result))
    if not isinstance(result, dict | list) and (table := as_table(result)) is not None:
        return to_rows(table), Shape(tuple(table.column_names), (), None)
    single = result if isinstance(result, dict) else _as_dict(result)
    if single is None and (isinstance(result, str | bytes) or not isinstance(result, Iterable)):
        raise _wrong(result, "a dict, or a list of dicts ([] drops the row)")
    items = [single] if single is not None else result
    if _is_untouched(argument, before) and _are_flat(items, argument):
        rows = list(map(dict.copy, items))
        returned = set().union(*rows)
    else:
        rows, returned = _rows(items, argument, before)
    names = keys_of(rows)
    for name in (name for name in names if name in before):
        for row in rows:  # A row that leaves an input column alone keeps the input's value.
            row.setdefault(name, before[name])
    echoed = tuple(name for name in names if name in before and name not in returned)
    return rows, Shape(tuple(names), echoed, tuple(name for name in before if name not in argument))


def _are_flat(items: Any, argument: Row) -> bool:
    """Whether they are a list of new dicts, of which shallow copies are enough."""
    if type(items) is not list or set(map(type, items)) - {dict} or id(argument) in map(id, items):
        return False
    return _IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, items))))


def _rows(items: Iterable[Any], argument: Row, before: Row) -> tuple[list[Row], set[str]]:
    """A row for each item, and the columns that were returned rather than handed back."""
    rows, returned = [], set[str]()
    for given in items:
        item = given if type(given) is Echo else yielded(given, argument)
        if (row := item if isinstance(item, dict) else _as_dict(item)) is None:
            raise _wrong(item, "dicts in its list")
        if type(item) is Echo:
            row = {k: v for k, v in row.items() if not _is_same_scalar(v, before.get(k, row))}
        else:
            returned.update(row)
            row = {**_frozen(_assigned(argument, before)), **row}
        rows.append(_without_media(row, argument) if type(argument) is Lazy else row)
    return rows, returned


# Looking one up is quicker than making it, and this is done for each row.
_shape = lru_cache(Shape)


def _is_untouched(argument: Row, before: Row) -> bool:
    same_keys = type(argument) is dict and argument.keys() == before.keys()
    return same_keys and all(map(operator.is_, argument.values(), before.values()))


def _is_same_scalar(value: Any, before: Any) -> bool:
    return value is before and type(value) in _IMMUTABLE


def _assigned(argument: Any, before: Row) -> Row:
    """The keys of its argument that the function gave another value."""
    now, given = (
        (argument.touched(), argument.decoded) if type(argument) is Lazy else (argument, before)
    )
    return {name: value for name, value in now.items() if given.get(name, now) is not value}


def _without_media(columns: Mapping[str, Any], argument: Lazy) -> dict[str, Any]:
    """Leave out the images and sounds that came back unchanged, so that they keep their bytes."""

    def unchanged(name: str, value: Any) -> bool:
        sample = next((v for v in value if v is not None), None) if type(value) is list else value
        home = type(sample).__module__.partition(".")[0]
        if name not in argument.decoded or home not in _MEDIA:
            return False
        if home == "PIL":  # It may have been changed in place.
            return bool(argument.readers[name]() == value)
        return bool(argument.decoded[name] == value)

    return {name: value for name, value in columns.items() if not unchanged(name, value)}


def _as_dict(value: Any) -> Row | None:
    try:
        value = plain(value)
    except TypeError:
        return None
    return dict(value) if isinstance(value, dict) else None


def _wrong(result: Any, wanted: str) -> TypeError:
    what = "None (is a return missing?)" if result is None else f"a {type(result).__name__}"
    return TypeError(f"The transform returned {what}. It must return {wanted}.")


def from_batch_call(result: Any, argument: Any, names: Names, rows: int) -> tuple[pa.Table, Shape]:
    """The result of one call on a batch of `rows` rows with the columns `names`."""
    if (table := as_table(result)) is not None:
        own = tuple(table.column_names)
        return table, Shape(own, tuple(name for name in own if name in names), None)
    if isinstance(result, list) and None not in (items := [_as_dict(item) for item in result]):
        table = table_from_rows(items)  # type: ignore[arg-type]
        return table, Shape(tuple(table.column_names))
    lazy = type(argument) is Lazy
    if (returned := {} if lazy and result is argument else _as_dict(result)) is None:
        raise _wrong(result, "a dict of columns, a DataFrame or an Arrow table")
    columns = returned
    if lazy:
        edits = argument.touched() if result is argument else _assigned(argument, {})
        columns = _without_media({**edits, **returned}, argument)
    built = [_column(name, values) for name, values in columns.items()]
    lengths = {field.name: len(array) for field, array in built}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The transform returned columns of different lengths: {lengths}.")
    table = table_of(built, next(iter(lengths.values()), rows))
    echoed = tuple(name for name in columns if name in names and name not in returned)
    return table, Shape(
        tuple(columns), echoed, tuple(n for n in names if lazy and n not in argument)
    )


def _column(name: str, values: Any) -> tuple[pa.Field, Any]:
    if type(values) is not list:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.table({name: values})
        elif hasattr(values, "to_frame"):
            if set(values.index) == set(range(len(values))):  # As pandas would line it up.
                values = values.sort_index()
            values = values.reset_index(drop=True).to_frame(name)
        if (table := as_table(values)) is not None and table.num_columns == 1:
            return table.field(0), table[0]
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise TypeError(
                f"With batched=True a column is a list with a value for each row, but the "
                f"transform returned a {type(values).__name__} for {name!r}."
            )
    return to_column(name, values)

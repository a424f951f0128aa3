"""What the user's function returned, as values that it can no longer change, and their shape.

Only what a call adds is kept as its result. Input columns are taken from the input each time, so
they keep their exact types, and changing `remove_columns` costs no calls.
"""

from collections.abc import Callable, Iterable, Mapping, Sized
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.steps.arguments import Lazy
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.columns.arrays import keys_of, table_of
from prefect_chunks.storage.columns.exact import Column
from prefect_chunks.storage.columns.plain import PLAIN, plain
from prefect_chunks.storage.columns.tables import as_table, to_rows
from prefect_chunks.storage.errors import InexactError
from prefect_chunks.storage.ledger import Shape

Returned = list[tuple[Row, Shape]]
Snapshot = Callable[[Any], Any]
"""`copied` for a value that the next function gets, or `storable` for one that is to be saved."""
MakeColumn = Callable[[str, Any], Column]
_MEDIA = ("PIL", "datasets", "torchcodec", "pdfplumber")
_SCALARS = {bool, int, float, str, bytes}
_IMMUTABLE = {type(None), *PLAIN} - {dict, list, np.ndarray}
_shape = lru_cache(Shape)  # Looking one up is quicker than making it, and each row needs one.


class Echo(dict[str, Any]):
    """A copy of the function's own argument, from the moment when it was yielded."""


def copied(value: Any, to_store: bool = False) -> Any:
    """A copy of a list, dict or array, which the function may fill again for its next row."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind in (list, tuple):
        nested = value and type(value[0]) not in _SCALARS
        return kind([copied(item, to_store) for item in value] if nested else value)
    if kind is dict:
        if to_store and (odd := [name for name in value if not isinstance(name, str)]):
            raise TypeError(f"the dict key {odd[0]!r} is not text")
        return {name: copied(item, to_store) for name, item in value.items()}
    if kind is np.ndarray or (to_store and kind.__module__.startswith("PIL.")):
        return value.copy()
    simpler = plain(value) if to_store and not isinstance(value, np.generic) else value
    return value if simpler is value else copied(simpler, to_store)


def storable(value: Any) -> Any:
    """A copy in plain types, so that a Counter or a model is stored as it is now."""
    return copied(value, to_store=True)


def yielded(item: Any, argument: Any, snapshot: Snapshot) -> Any:
    """What a function returns or yields as one row, safe from what it does next."""
    if (row := item if isinstance(item, dict) else _as_dict(item)) is None:
        return item
    if type(argument) is Lazy:
        row = _without_media(argument.touched() if item is argument else row, argument)
    row = _snapshots(row, snapshot)
    return Echo(row) if item is argument else row


def _snapshots(row: Mapping[str, Any], snapshot: Snapshot) -> Row:
    safe = {}
    for name, value in row.items():
        try:
            safe[name] = value if type(value) in _IMMUTABLE else snapshot(value)
        except (TypeError, RecursionError) as error:
            raise InexactError(f"Column {name!r} cannot be stored exactly: {error}.") from None
    return safe


def from_row_call(result: Any, argument: Row, before: Row, snapshot: Snapshot) -> Returned:
    """The rows of one call on `argument`, of which `before` is a shallow copy from before it.

    As in `datasets.map`, keys that the function set in its argument, or deleted, stay so.
    """
    if type(result) is dict and result is not argument and _is_untouched(argument, before):
        return [(_snapshots(result, snapshot), _shape(tuple(result)))]
    if not isinstance(result, dict | list) and (table := as_table(result)) is not None:
        shape = Shape(tuple(table.column_names), (), None)
        return [(row, shape) for row in to_rows(table)]
    is_one = isinstance(result, dict) or _as_dict(result) is not None
    if not is_one and (isinstance(result, str | bytes) or not isinstance(result, Iterable)):
        raise _wrong(result, "a dict, or a list of dicts ([] drops the row)")
    items = [result] if is_one else result
    if _is_untouched(argument, before) and _are_flat(items, argument):
        return [(row.copy(), _shape(tuple(row))) for row in items]

    rows = []
    for given in items:
        item = given if type(given) is Echo else yielded(given, argument, snapshot)
        if not isinstance(item, dict):
            raise _wrong(item, "dicts in its list")
        if type(item) is Echo:
            row = {k: v for k, v in item.items() if not _is_same_scalar(v, before.get(k, item))}
            rows.append((row, tuple(row)))
        else:
            edits = yielded(_assigned(argument, before), argument, snapshot)
            rows.append(({**edits, **item}, tuple(name for name in edits if name not in item)))
    dropped = tuple(name for name in before if name not in argument)
    return [(row, _shape(tuple(row), echoed, dropped)) for row, echoed in rows]


def _are_flat(items: Any, argument: Row) -> bool:
    """Whether they are a list of new dicts, of which shallow copies are enough."""
    if type(items) is not list or set(map(type, items)) - {dict} or id(argument) in map(id, items):
        return False
    return _IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, items))))


def _is_untouched(argument: Row, before: Row) -> bool:
    if type(argument) is not dict or len(argument) != len(before):
        return False
    for name, value in before.items():  # noqa: SIM110  It runs for every row, and all() is slower.
        if argument.get(name, before) is not value:
            return False
    return True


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


def table_of_returned(rows: list[Row], make_column: MakeColumn) -> pa.Table:
    return table_of([make_column(n, [r.get(n) for r in rows]) for n in keys_of(rows)], len(rows))


def batch_before(argument: Any) -> dict[str, Any]:
    """By name, each column of a batch that is about to be called with: the list, and its copy."""
    if type(argument) is dict:
        return {name: (column, column.copy()) for name, column in argument.items()}
    return dict.fromkeys(argument.column_names if isinstance(argument, pa.Table) else argument, ())


def from_batch_call(
    result: Any, argument: Any, before: dict[str, Any], rows: int, make_column: MakeColumn
) -> tuple[pa.Table, Shape]:
    """The result of one call on a batch of `rows` rows. `before` is from `batch_before`."""
    if (table := as_table(result)) is not None:
        own = tuple(table.column_names)
        # The argument itself may lack the unread columns, so it cannot stand for the whole input.
        extends = result is argument and table.num_rows == rows
        dropped = tuple(name for name in before if name not in own) if extends else None
        shape = Shape(own, tuple(name for name in own if name in before), dropped)
    elif isinstance(result, list) and None not in (items := [_as_dict(item) for item in result]):
        table = table_of_returned(items, make_column)  # type: ignore[arg-type]
        shape = Shape(tuple(table.column_names))
    else:
        returned = {} if result is argument else _as_dict(result)
        if returned is None:
            raise _wrong(result, "a dict of columns, a DataFrame or an Arrow table")
        columns = {**_edits(argument, before, echoed=result is argument), **returned}
        columns = _without_media(columns, argument) if type(argument) is Lazy else columns
        built = [_column(name, values, make_column) for name, values in columns.items()]
        lengths = {field.name: len(array) for field, array in built}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The transform returned columns of different lengths: {lengths}.")
        table = table_of(built, next(iter(lengths.values()), rows))
        gone = tuple(n for n in before if isinstance(argument, dict) and n not in argument)
        shape = Shape(tuple(columns), tuple(n for n in columns if n not in returned), gone)
    return table, shape._replace(regrouped=table.num_rows != rows)


def _edits(argument: Any, before: dict[str, Any], echoed: bool) -> dict[str, Any]:
    """The columns that the function set in its batch or, if it returned that, may have changed."""
    if type(argument) is Lazy:
        return argument.touched() if echoed else _assigned(argument, {})

    def is_edited(name: str, column: Any) -> bool:
        if name not in before or before[name][0] is not column:
            return True
        copy = before[name][1]
        return echoed and not (
            len(column) == len(copy) and all(map(_is_same_scalar, column, copy, strict=True))
        )

    columns = argument.items() if type(argument) is dict else ()
    return {name: column for name, column in columns if is_edited(name, column)}


def _column(name: str, values: Any, make_column: MakeColumn) -> Column:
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
    return make_column(name, values)

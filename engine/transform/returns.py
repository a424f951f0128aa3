"""What the user's function returned, as columns and a note of how they meet the input.

Only what a call adds is kept as its result. Input columns are taken from the input each time, so
they keep their exact types, and changing `remove_columns` costs no calls.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import pyarrow as pa

from prefect_chunks.engine.transform.arguments import Lazy
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.arrays import keys_of, plain, table_from_rows, table_of, to_column
from prefect_chunks.storage.tables import as_table, to_rows

Names = tuple[str, ...]
_IMMUTABLE = {type(None), bool, int, float, str, bytes}


class Shape(NamedTuple):
    columns: Names
    """The columns that the call returned."""
    echoed: Names = ()
    """Those of them that were the function's input handed back, which `remove_columns` removes."""
    dropped: Names | None = ()
    """The input columns that the call deleted. None if its result replaces the input."""


def from_row_call(result: Any, argument: Row, before: Row) -> tuple[list[Row], Shape]:
    """The result of one call on `argument`, of which `before` is a shallow copy from before it."""
    if result is argument:
        changed = _changed(argument, before)
        dropped = tuple(name for name in before if name not in argument)
        return [changed], Shape(tuple(changed), tuple(n for n in changed if n in before), dropped)
    if type(result) is dict:
        result = _without_media(result, argument) if type(argument) is Lazy else result.copy()
        return [result], Shape(tuple(result))
    if (table := as_table(result)) is not None:
        return to_rows(table), Shape(tuple(table.column_names), (), None)
    single = _as_dict(result)
    if single is None and (isinstance(result, str | bytes) or not isinstance(result, Iterable)):
        raise _wrong(result, "a dict, or a list of dicts ([] drops the row)")
    rows, echoed = [], True
    for item in [single] if single is not None else result:
        echoed &= item is argument
        if (row := _as_dict(item)) is None:
            raise _wrong(item, "dicts in its list")
        rows.append(_changed(argument, before) if item is argument else row)
        if item is argument and any(name not in argument for name in before):
            rows[-1] |= {name: None for name in before if name not in argument}
    names = keys_of(rows)
    for name in (name for name in names if name in before):
        for row in rows:  # A row that leaves an input column alone keeps the input's value.
            row.setdefault(name, before[name])
    return rows, Shape(tuple(names), tuple(n for n in names if echoed and n in before))


def _changed(argument: Row, before: Row) -> Row:
    touched = _without_media(argument.touched(), argument) if type(argument) is Lazy else argument
    return {
        name: value
        for name, value in touched.items()
        if type(value) not in _IMMUTABLE or name not in before or before[name] is not value
    }


def _without_media(columns: Mapping[str, Any], argument: Lazy) -> dict[str, Any]:
    """Leave out the images and sounds that came back unchanged, so that they keep their bytes."""

    def unchanged(name: str, value: Any) -> bool:
        sample = next((v for v in value if v is not None), None) if type(value) is list else value
        home = type(sample).__module__.partition(".")[0]
        if argument.decoded.get(name) is not value or home in ("builtins", "datetime", "decimal"):
            return False
        return home != "PIL" or bool(argument.readers[name]() == value)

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
        returned = tuple(table.column_names)
        return table, Shape(returned, tuple(name for name in returned if name in names), None)
    if isinstance(result, list) and None not in (items := [_as_dict(item) for item in result]):
        table = table_from_rows(items)  # type: ignore[arg-type]
        return table, Shape(tuple(table.column_names))
    echo = result is argument and type(argument) is Lazy
    if (columns := argument.touched() if echo else _as_dict(result)) is None:
        raise _wrong(result, "a dict of columns, a DataFrame or an Arrow table")
    if type(argument) is Lazy:
        columns = _without_media(columns, argument)
    built = [_column(name, values) for name, values in columns.items()]
    lengths = {field.name: len(array) for field, array in built}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The transform returned columns of different lengths: {lengths}.")
    table = table_of(built, next(iter(lengths.values()), rows))
    if not echo:
        return table, Shape(tuple(columns))
    echoed = tuple(name for name in columns if name in names)
    return table, Shape(tuple(columns), echoed, tuple(n for n in names if n not in argument))


def _column(name: str, values: Any) -> tuple[pa.Field, Any]:
    if type(values) is not list:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = pa.table({name: values})
        elif hasattr(values, "to_frame"):
            values = values.reset_index(drop=True).to_frame(name)
        if (table := as_table(values)) is not None and table.num_columns == 1:
            return table.field(0), table[0]
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Sized):
            raise TypeError(
                f"With batched=True a column is a list with a value for each row, but the "
                f"transform returned a {type(values).__name__} for {name!r}."
            )
    return to_column(name, values)

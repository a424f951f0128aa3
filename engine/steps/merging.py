"""Joining what calls returned with the input columns that they left alone."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.storage.columns.arrays import JSON, table_of
from prefect_chunks.storage.columns.features import fits
from prefect_chunks.storage.columns.media import kinds_in
from prefect_chunks.storage.columns.notes import STRICT, UNFIT, feature_of, noted, notes_of, strict
from prefect_chunks.storage.columns.schemas import family, is_list
from prefect_chunks.storage.columns.tables import concat, conform, take
from prefect_chunks.storage.errors import InexactError, UsageError
from prefect_chunks.storage.ledger import Ledger, Shape


def merge(
    inputs: pa.Table, parents: Any, returned: pa.Table, ledger: Ledger, remove: Collection[str]
) -> pa.Table:
    """The output rows: each row of `returned` extends the row of `inputs` that `parents` gives."""
    used, firsts = np.unique(ledger.shape_of_row, return_index=True)
    numbers = used[np.argsort(firsts)].tolist()
    if len(numbers) < 2:
        shape = ledger.shapes[numbers[0] if numbers else 0] if ledger.shapes else Shape(())
        return merge_alike(inputs, parents, returned, shape, remove)
    groups = [np.flatnonzero(ledger.shape_of_row == number) for number in numbers]
    tables = [
        merge_alike(inputs, parents[rows], take(returned, rows), ledger.shapes[number], remove)
        for number, rows in zip(numbers, groups, strict=True)
    ]
    return take(concat(tables), np.argsort(np.concatenate(groups)))


def require_lined_up(shape: Shape, inputs: Collection[str], remove: Collection[str]) -> None:
    """Raise if a regrouped batch would have to keep any of these input columns."""
    passed = [name for name in inputs if shape.passes(name, remove) and name not in shape.columns]
    if shape.regrouped and passed:
        raise UsageError(
            f"The transform returned a batch with another number of rows, so the input columns "
            f"{passed} no longer line up. Its results are kept: run again with "
            f"remove_columns={passed}."
        )


def merge_alike(
    inputs: pa.Table, parents: Any, returned: pa.Table, shape: Shape, remove: Collection[str]
) -> pa.Table:
    """As `merge`, for rows that were all returned in one shape."""
    given = {field.name: field for field in inputs.schema}
    if len(parents):
        require_lined_up(shape, given, remove)
    present = set(returned.column_names)
    made = [name for name in shape.kept(remove) if name in present]
    order = [name for name in given if shape.passes(name, remove)]
    taken = take(inputs.select([name for name in order if name not in made]), parents)
    columns = {field.name: (field, taken[field.name]) for field in taken.schema}
    columns |= {n: _like_input(returned.field(n), returned[n], given.get(n)) for n in made}
    return table_of([columns[name] for name in dict.fromkeys([*order, *made])], len(parents))


def _like_input(
    field: pa.Field, column: pa.ChunkedArray, given: pa.Field | None
) -> tuple[pa.Field, pa.ChunkedArray]:
    """A returned column in the type of the input column that it replaces, if no value changes.

    It takes that column's feature too, if the values fit it.
    """
    unfit = noted(field.name, field.type, notes_of(field) | {(STRICT, ""), (UNFIT, "")})
    if not fits(column, own := feature_of(field)):  # An Arrow table may keep its argument's fields.
        return unfit, column
    if given is None:
        return strict(field), column
    if (STRICT, "") not in notes_of(given):
        notes = notes_of(field) - {(STRICT, "")}
        return noted(field.name, field.type, notes, feature_of(field)), column
    feature = feature_of(given)
    if kinds_in(own) - kinds_in(feature):
        return strict(field), column
    if _alike(field.type, given.type):
        try:
            table = pa.Table.from_arrays([column], schema=pa.schema([field]))
            retyped = conform(table, pa.schema([given]))
            same = given.type == JSON or conform(retyped, table.schema)[0].equals(column)
            if same and fits(retyped[0], feature):
                return given, retyped[0]
        except InexactError:
            pass
    # A reused result may carry the classes that the input column had when it was stored.
    return unfit if feature and not kinds_in(own) else strict(field), column


def _alike(found: pa.DataType, wanted: pa.DataType) -> bool:
    if wanted == JSON or pa.types.is_null(found):
        return True
    wanted = getattr(wanted, "storage_type", wanted)
    if is_list(found) and is_list(wanted):
        return _alike(found.value_type, wanted.value_type)
    if pa.types.is_struct(found) and pa.types.is_struct(wanted):
        pairs = zip(found, wanted, strict=False)
        return found.names == wanted.names and all(_alike(a.type, b.type) for a, b in pairs)
    return family(found) == family(wanted)

"""Joining what calls returned with the input columns that they left alone."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.ledger import Results
from prefect_chunks.engine.transform.returns import Shape
from prefect_chunks.storage.columns.arrays import JSON, table_of
from prefect_chunks.storage.columns.notes import STRICT, feature_of, noted, notes_of, strict
from prefect_chunks.storage.columns.schemas import family, is_list
from prefect_chunks.storage.columns.tables import concat, conform, take
from prefect_chunks.storage.errors import InexactError, UsageError

NO_PARENT = -1


def kept_columns(shape: Shape, remove: Collection[str]) -> list[str]:
    """The returned columns that reach the output."""
    return [name for name in shape.columns if not (name in remove and name in shape.echoed)]


def merge(inputs: pa.Table, parents: Any, results: Results, remove: Collection[str]) -> pa.Table:
    """The output rows of `results`, each of which extends the row of `inputs` in `parents`."""
    of_row = np.repeat(results.calls["shape"], results.calls["rows"])
    numbers = list(dict.fromkeys(results.calls["shape"][results.calls["rows"] > 0].tolist()))
    if not numbers:
        shape = results.shapes[0] if results.shapes else Shape(())
        return merge_alike(inputs, parents, results.table, shape, remove)
    groups = [np.flatnonzero(of_row == number) for number in numbers]
    tables = [
        merge_alike(inputs, parents[rows], take(results.table, rows), results.shapes[n], remove)
        for n, rows in zip(numbers, groups, strict=True)
    ]
    return (
        tables[0] if len(tables) == 1 else take(concat(tables), np.argsort(np.concatenate(groups)))
    )


def merge_alike(
    inputs: pa.Table, parents: Any, returned: pa.Table, shape: Shape, remove: Collection[str]
) -> pa.Table:
    """As `merge`, for rows that were all returned in one shape."""
    given = {field.name: field for field in inputs.schema}
    present = set(returned.column_names)
    made = [name for name in kept_columns(shape, remove) if name in present]
    order = [n for n in given if shape.dropped is not None and n not in (*shape.dropped, *remove)]
    passed = [name for name in order if name not in made]
    if passed and len(parents) and parents.min() == NO_PARENT:
        raise UsageError(
            f"The transform returned a batch with another number of rows, so the input columns "
            f"{passed} no longer line up. Its results are kept: run again with "
            f"remove_columns={passed}."
        )
    taken = take(inputs.select(passed), parents)
    columns = {field.name: (field, taken[field.name]) for field in taken.schema}
    columns |= {n: _like_input(returned.field(n), returned[n], given.get(n)) for n in made}
    return table_of([columns[name] for name in dict.fromkeys([*order, *made])], len(parents))


def _like_input(
    field: pa.Field, column: pa.ChunkedArray, given: pa.Field | None
) -> tuple[pa.Field, pa.ChunkedArray]:
    """A returned column in the type of the input column that it replaces, if no value changes."""
    if given is None:
        return strict(field), column
    if (STRICT, "") not in notes_of(given):
        notes = notes_of(field) - {(STRICT, "")}
        return noted(field.name, field.type, notes, feature_of(field)), column
    if _alike(field.type, given.type):
        try:
            table = pa.Table.from_arrays([column], schema=pa.schema([field]))
            retyped = conform(table, pa.schema([given]))
            if given.type == JSON or conform(retyped, table.schema)[0].equals(column):
                return given, retyped[0]
        except InexactError:
            pass
    return strict(field), column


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

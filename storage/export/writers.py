"""Tables as the bytes of a Parquet, JSON Lines or CSV file, a few rows at a time."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from pyarrow import types

from prefect_chunks.storage.columns.arrays import JSON, items_of
from prefect_chunks.storage.columns.notes import (
    NARROWED,
    Notes,
    feature_of,
    for_datasets,
    noted,
    notes_of,
)
from prefect_chunks.storage.columns.schemas import family, is_list
from prefect_chunks.storage.columns.tables import conform, to_python
from prefect_chunks.storage.errors import InexactError
from prefect_chunks.storage.export.receipts import Receipt

_ROW_GROUP_BYTES = 32 << 20
_TEXT_BYTES = 1 << 20
_FORMULA = r"^([\s\p{Z}]*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|[\t\r\n])"
# The hook is for the pandas types in which Arrow hands out nanoseconds.
_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda value: value.isoformat())


def _slices(tables: Iterable[pa.Table], size: int) -> Iterator[pa.Table]:
    for table in tables:
        step = max(1, size * len(table) // max(1, table.nbytes, 8 * len(table)))
        yield from (
            table.slice(at, min(step, len(table) - at)) for at in range(0, len(table), step)
        )


def _for_parquet(kind: pa.DataType) -> pa.DataType:
    """Parquet has no struct without fields."""
    if types.is_struct(kind):
        return pa.struct({f.name: _for_parquet(f.type) for f in kind}) if len(kind) else JSON
    if is_list(kind) and (items := _for_parquet(kind.value_type)) != kind.value_type:
        return pa.list_(items)
    return kind


def parquet(schema: pa.Schema, tables: Iterable[pa.Table], receipt: Receipt) -> Iterator[Any]:
    fields = [
        noted(f.name, _for_parquet(f.type), notes_of(f) & {(NARROWED, "")}, feature_of(f))
        for f in schema
    ]
    schema, sink = for_datasets(pa.schema(fields)), io.BytesIO()
    with pq.ParquetWriter(sink, schema, write_page_checksum=True, write_page_index=True) as writer:
        group, size = [], 0
        for table in _slices(tables, _ROW_GROUP_BYTES // 2):
            group.append(conform(table, schema))
            if (size := size + table.nbytes) >= _ROW_GROUP_BYTES // 2:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
                yield sink.getvalue()
                sink.truncate(sink.seek(0))
        if group:
            writer.write_table(pa.concat_tables(group))
    yield sink.getvalue()


def _is_finite(array: Any) -> bool:
    if array.type == JSON:
        constants: list[str] = []
        for text in array.storage.filter(pc.match_substring_regex(array.storage, "NaN|Infinity")):
            json.loads(text.as_py(), parse_constant=constants.append)
        return not constants
    if isinstance(array, pa.ExtensionArray):
        return _is_finite(array.storage)
    if types.is_struct(array.type):
        return all(map(_is_finite, array.flatten()))
    if is_list(array.type):
        return _is_finite(items_of(array))
    floats = types.is_floating(array.type)
    return not floats or bool(pc.all(pc.is_finite(array.cast(pa.float64())), min_count=0).as_py())


def _values(name: str, column: Any, notes: Notes | None = None) -> list[Any]:
    try:
        return to_python(column, notes)
    except OverflowError as error:
        raise InexactError(
            f"Column {name!r} holds a value that cannot be written as text: {error}. The dataset "
            "is safe, and nothing was exported. Export to .parquet instead."
        ) from None


def jsonl(schema: pa.Schema, tables: Iterable[pa.Table], receipt: Receipt) -> Iterator[Any]:
    for table in _slices(tables, _TEXT_BYTES):
        for name, column in zip(schema.names, table.columns, strict=True):
            if not all(map(_is_finite, column.chunks)):
                raise InexactError(
                    f"Column {name!r} holds NaN or infinity, which JSON cannot. The dataset is "
                    "safe, and nothing was exported. Export to .parquet or .csv instead."
                )
        columns = map(_values, schema.names, table.columns, strict=True)
        rows = zip(*columns, strict=True) if schema else [()] * len(table)
        yield _encoder.encode_lines([dict(zip(schema.names, row, strict=True)) for row in rows])


def _flattened(table: pa.Table) -> Iterator[tuple[str, Any]]:
    def leaves(name: str, column: Any) -> Iterator[tuple[str, Any]]:
        if types.is_struct(column.type) and len(column.type):
            for field, child in zip(column.type, column.flatten(), strict=True):
                yield from leaves(f"{name}.{field.name}", child)
        else:
            yield name, column

    for name, column in zip(table.column_names, table.columns, strict=True):
        yield from leaves(name, column)


def _marked(texts: Any, receipt: Receipt, exempt: Any = False) -> Any:
    """An apostrophe before each text that a spreadsheet would run."""
    texts = texts.cast(pa.large_string())
    risky = pc.and_not(pc.match_substring_regex(texts, _FORMULA), exempt)
    receipt.marked += (count := pc.sum(risky, min_count=0).as_py())
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts) if count else texts


def _text(value: Any) -> str | None:
    """Bytes and times as JSON Lines has them, without the quotes; lists and objects as JSON."""
    if value is None or isinstance(value, str):
        return value
    value = msgspec.to_builtins(value, enc_hook=_encoder.enc_hook)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _cells(name: str, column: Any, receipt: Receipt) -> Any:
    if family(column.type) in ("integer", "floating", "decimal", "bool", "null"):
        return column
    if family(column.type) == "text":
        return _marked(column, receipt)
    values = _values(name, column, set())
    numbers = pa.array([isinstance(value, int | float) for value in values], pa.bool_())
    return _marked(pa.array(map(_text, values), pa.large_string()), receipt, numbers)


def _csv_lines(columns: list[Any]) -> Any:
    if len(columns) == 1 and columns[0].null_count:  # A blank line would not count as a row.
        columns = [columns[0].cast(pa.large_string()).fill_null("")]
    sink = pa.BufferOutputStream()
    table = pa.table(columns, [""] * len(columns))
    pyarrow.csv.write_csv(table, sink, pyarrow.csv.WriteOptions(include_header=False))
    return sink.getvalue()


def csv(schema: pa.Schema, tables: Iterable[pa.Table], receipt: Receipt) -> Iterator[Any]:
    names = [name for name, _ in _flattened(pa.Table.from_batches([], schema))]
    for name, count in Counter(names).items():
        if count > 1:
            raise InexactError(
                f"Two columns would both be named {name!r} in CSV. The dataset is safe, and "
                "nothing was exported. Rename one, or export to .parquet or .jsonl."
            )
    yield codecs.BOM_UTF8  # Excel reads other files in the system's own encoding.
    if names:
        yield _csv_lines([_marked(pa.array([name]), receipt) for name in names])
        for table in _slices(tables, _TEXT_BYTES):
            yield _csv_lines([_cells(name, column, receipt) for name, column in _flattened(table)])


Writer = Callable[[pa.Schema, Iterable[pa.Table], Receipt], Iterator[Any]]
WRITERS: dict[str, Writer] = {"parquet": parquet, "jsonl": jsonl, "csv": csv}

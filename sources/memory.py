"""Rows that Python objects hold or yield, and `range`. A piece takes its rows to its worker."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa

from prefect_chunks.sources.blobs import pickled_rows
from prefect_chunks.sources.dataset import DatasetRows
from prefect_chunks.sources.model import MOST_ROWS, SMALLEST_ROW, Cut, Input, Piece
from prefect_chunks.sources.records import Columns, Parsed, Records
from prefect_chunks.sources.spool import Spool
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.arrays import table_from_rows
from prefect_chunks.storage.columns.plain import bases_of, plain
from prefect_chunks.storage.columns.tables import as_table, typed, without_hidden
from prefect_chunks.storage.errors import SourceError

_STREAMED_ROWS = 100  # Held at a time, and each may be an image.


def _require_no_format(dataset: Any, batch_format: str) -> None:
    kind = dataset.format["type"]
    if kind not in (None, "python", batch_format) or dataset.format["format_kwargs"]:
        raise SourceError(
            f"The Dataset has the format {kind!r}, which would not be applied. Pass "
            "dataset.with_format(None), and either choose a batch_format or convert the values in "
            "your function, as with numpy.asarray or torch.tensor."
        )


def as_input(value: Any, limit: int | None = None, batch_format: str | None = None) -> Input:
    """`batch_format` is the form in which the user's code gets the rows, if it gets any."""
    place, bases = f"the {type(value).__name__}", bases_of(type(value))
    if isinstance(value, range):
        return Input("memory", repr(value), len(value) * SMALLEST_ROW, value=value)
    if "datasets.Dataset" in bases:  # It may exceed memory.
        if value.format["type"] == "custom":
            raise SourceError(
                "The Dataset has a transform from with_transform or set_transform, which would "
                "not be applied. Pass dataset.with_format(None), and do that work in transform=."
            )
        if batch_format:
            _require_no_format(value, batch_format)
        value = without_hidden(value)
        size = value.data.nbytes * len(value) // max(1, value.data.num_rows)
        return Input("memory", place, size, value=DatasetRows(value))
    # A format such as "numpy" is applied by iterating, so such a dataset counts as a generator.
    if "datasets.IterableDataset" in bases and value.features and not value._formatting:
        spool = Spool.of_tables(_streamed_tables(value, limit))
        return Input("memory", place, spool.size, value=spool)
    if "polars.LazyFrame" in bases:
        value = value.collect()
    if (table := as_table(value)) is not None:
        return Input("memory", place, table.nbytes, value=table)
    if isinstance(value, Mapping):
        raise SourceError(
            f"A split cannot be a {type(value).__name__}. Give a path, a table or rows."
        )
    if not isinstance(value, Iterable):
        raise SourceError(f"A {type(value).__name__} is no source. Give a path, a table or rows.")
    if not isinstance(value, Collection):
        # Each row is pickled at once, since a generator may fill the same dict again.
        script_names: set[str] = set()
        numbered = enumerate(islice(value, limit or None))
        spool = Spool.of_blobs(_pickled([row], at, script_names)[0] for at, row in numbered)
        return Input("memory", place, spool.size, value=spool, script_names=script_names)
    rows = list(value)
    sample = _pickled(rows[:100], 0, set())
    return Input(
        "memory", place, sum(map(len, sample)) * len(rows) // max(1, len(sample)), value=rows
    )


def _streamed_tables(dataset: Any, limit: int | None) -> Iterator[pa.Table]:
    """The rows of an `IterableDataset` as they are stored, in the types of its features."""
    from datasets.table import table_cast

    schema = dataset.features.arrow_schema
    yield typed(pa.Table.from_batches([], schema))
    wanted = dataset.take(limit) if limit else dataset
    for table in wanted.with_format("arrow").iter(min(limit or _STREAMED_ROWS, _STREAMED_ROWS)):
        yield typed(table_cast(table, schema))


def as_rows(values: list[Any], first: int, place: str = "the source") -> list[dict[str, Any]]:
    if set(map(type, values)) <= {dict}:
        return values
    rows = []
    for index, value in enumerate(values, first):
        try:
            row = plain(value)
        except TypeError:
            row = value
        if not isinstance(row, dict):
            raise SourceError(f"Item {index} of {place} is a {type(value).__name__}, not a dict.")
        rows.append(row)
    return rows


def _pickled(values: list[Any], first: int, script_names: set[str]) -> list[bytes]:
    rows = as_rows(values, first)
    try:
        return pickled_rows(rows, script_names)
    except Exception as error:
        table_from_rows(rows)  # Names the column that holds the odd value.
        raise SourceError(
            f"One of the source's rows {first} to {first + len(rows) - 1} cannot be pickled: "
            f"{error}. No call was made. Give such an object as a dict."
        ) from None


def _slice(source: Input, start: int, end: int) -> Any:
    if isinstance(value := source.value, list):
        return _pickled(value[start:end], start, source.script_names)
    if isinstance(value, range):
        return value[start:end]
    if isinstance(value, pa.Table):
        return value.slice(start, end - start)
    return value.rows(start, end)


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    count = len(source.value)
    step = cut.refined(MOST_ROWS * source.size // (count or 1), MOST_ROWS).step(source.size, count)
    for start in range(0, count or 1, step):
        end = min(count, start + step)
        rows = _slice(source, start, end)
        if isinstance(rows, range):
            content = digest(rows.start, rows.step, len(rows))
        else:
            content = _records(rows, source, start).key().hex()
        _note_read(source, end - start)
        yield Piece(
            start, end, start, end - start, source.size * (end - start) // (count or 1), content
        )


def narrow(source: Input, piece: Piece) -> Input:
    """The input with only this piece's rows, in a form that pickles nothing else."""
    if isinstance(source.value, DatasetRows | pa.Table):
        return replace(source, value=_Pending(source, piece))
    return replace(source, value=_copied(source, piece))


@dataclass(frozen=True, repr=False)
class _Pending:
    """A piece that is copied only when it is sent or read, so that a waiting chunk holds no rows."""

    source: Input
    piece: Piece

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """It arrives as the copy."""
        return _copied(self.source, self.piece).__reduce_ex__(protocol)


def _copied(source: Input, piece: Piece) -> Any:
    """A piece's rows apart from all others: a table as the bytes of an Arrow stream."""
    if not isinstance(rows := _slice(source, piece.start, piece.end), pa.Table):
        return rows

    def write(sink: Any) -> None:
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)

    write(counter := pa.MockOutputStream())  # A buffer that grew would be copied several times.
    write(pa.FixedSizeBufferWriter(buffer := pa.allocate_buffer(counter.size())))
    _note_read(source, piece.rows)
    return buffer


def _note_read(source: Input, rows: int) -> None:
    if isinstance(source.value, DatasetRows):
        source.value.note_read(rows)


def read(source: Input, piece: Piece) -> Records:
    rows = source.value
    if isinstance(rows, _Pending):
        rows = _copied(rows.source, rows.piece)
    if isinstance(rows, pa.Buffer):
        rows = typed(pa.ipc.open_stream(rows).read_all())
    records = _records(rows, source, piece.first)
    if isinstance(records, Parsed) and records.key().hex() != piece.checksum:
        raise source.changed()
    return records


def _records(rows: Any, source: Input, first: int) -> Records:
    def place(index: int) -> str:
        return f"{source.place}, row {first + index}"

    if isinstance(rows, range):
        rows = pa.table({"index": np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)})
    return Columns(rows, place) if isinstance(rows, pa.Table) else Parsed(rows, place)

"""Parquet. A piece is a range of row groups, known by their raw bytes without decoding them."""

import io
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefect_chunks.sources import arrow, pandas_index
from prefect_chunks.sources.checked import Checked
from prefect_chunks.sources.model import BLOCKS_A_PIECE, LARGEST_PIECE, Cut, Input, Piece
from prefect_chunks.sources.records import Records
from prefect_chunks.sources.unpacking import stored
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder

_BATCH_BYTES = 8 << 20
_FOOTERS_A_PIECE = 50  # Every read fetches the whole footer, so pieces stay much larger than it.
_USUAL_FOOTER = 1 << 16


def _open(file: Any, metadata: Any = None, unit: str = "ns") -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=unit,
    )


def _int96_unit(source: Input, file: Any, parquet: pq.ParquetFile) -> str:
    """The unit that holds the file's INT96 timestamps. Nanoseconds wrap outside 1677 to 2262."""
    leaves = [leaf.path for leaf in parquet.schema if leaf.physical_type == "INT96"]
    if not leaves:
        return "ns"
    readers = parquet, _open(file, parquet.metadata, "us")
    batches = (reader.iter_batches(columns=leaves, use_threads=False) for reader in readers)
    far = fine = False
    for nanos, micros in zip(*batches, strict=True):
        fine = fine or not micros.cast(nanos.schema, safe=False).equals(nanos)
        try:
            micros.cast(nanos.schema)
        except pa.ArrowInvalid:
            far = True
    if far and fine:
        raise SourceError(
            f"{source.place} has both nanoseconds and years outside 1677 to 2262 in "
            f"{', '.join(leaves)}, and no timestamp type holds both. Write it in microseconds."
        )
    return "us" if far else "ns"


def _groups(parquet: pq.ParquetFile) -> list[Any]:
    return [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]


def _row_size(parquet: pq.ParquetFile) -> int:
    """Bytes a row in memory. Repeated values take far more there than the footer says."""
    rows = parquet.metadata.num_rows
    size: int = sum(group.total_byte_size for group in _groups(parquet))
    if rows * size <= LARGEST_PIECE:
        return size // max(1, rows) + 1
    sample = next(parquet.iter_batches(16, use_threads=False))
    return int(max(size // rows, sample.nbytes // len(sample)) + 1)


def _batches(parquet: pq.ParquetFile, groups: Sequence[int], row_size: int) -> Iterator[Any]:
    rows = max(1, _BATCH_BYTES // row_size)
    for group in groups:
        yield from parquet.iter_batches(rows, [group], use_threads=False)


def _as_arrow(source: Input, row_size: int) -> Iterator[Any]:
    with source.open() as file, arrow.decoding(source):
        parquet = _open(file, unit=_int96_unit(source, file, _open(file)))
        batches = _batches(parquet, range(parquet.num_row_groups), row_size)
        yield from arrow.as_stream(parquet.schema_arrow, batches)


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    """A row group decodes only from its start, so a very large one is decoded once, to Arrow."""
    with source.open() as file, arrow.decoding(source):
        parquet = _open(file)
        row_size = _row_size(parquet)
        sizes = [
            (max(g.total_byte_size, g.num_rows * row_size), g.num_rows) for g in _groups(parquet)
        ]
    if any(size > 8 * LARGEST_PIECE or cut.is_dwarfed(size, rows) for size, rows in sizes):
        return stored(source, scratch, "arrow", _as_arrow(source, row_size))
    return source


def _span(group: Any) -> tuple[int, int]:
    chunks = [group.column(index) for index in range(group.num_columns)] if group.num_rows else []
    starts = [
        min(c.dictionary_page_offset or c.data_page_offset, c.data_page_offset) for c in chunks
    ]
    ends = [start + c.total_compressed_size for start, c in zip(starts, chunks, strict=True)]
    return min(starts, default=0), max(ends, default=0)


def _columns(source: Input, parquet: pq.ParquetFile) -> str:
    """The names, types and features, the same whether or not `datasets` was imported before."""
    return arrow.columns(source, pa.Table.from_batches([], parquet.schema_arrow), 0).key().hex()


def _cuts(bounds: list[int], cut: Cut, row_size: int, footer: int) -> list[int]:
    """The rows at which pieces meet: between row groups if it can be, so that each decodes once."""
    between = [] if cut.rows else [b for b in bounds if b % cut.align == 0 or b == bounds[-1]]
    largest = max((stop - start for start, stop in pairwise(bounds)), default=0)
    rows = largest if between == bounds else BLOCKS_A_PIECE * largest
    step = cut.refined(max(rows * row_size, _FOOTERS_A_PIECE * footer), rows).step(row_size, 1)
    cuts = [0]
    while len(cuts) == 1 or cuts[-1] < bounds[-1]:
        at = cuts[-1]
        near = between[bisect_right(between, at + step // 2) : bisect_right(between, at + 2 * step)]
        cuts.append(
            min(bounds[-1], next((b for b in near if b >= at + step), max(near, default=at + step)))
        )
    return cuts


def scan(source: Input, cut: Cut) -> list[Piece]:
    with source.open() as file, arrow.decoding(source):
        parquet = _open(file)
        row_size, groups, columns = _row_size(parquet), _groups(parquet), _columns(source, parquet)
        spans, size = list(map(_span, groups)), file.seek(0, io.SEEK_END)
        if not all(0 <= start <= end <= size for start, end in spans):
            raise EOFError("its footer points outside it")
        details = None if _int96_unit(source, file, parquet) == "ns" else {"int96": "us"}
    sums = [Checked(source).admit(*span) for span in spans]
    bounds = [0, *accumulate(group.num_rows for group in groups)]
    pieces = []
    for first, stop in pairwise(_cuts(bounds, cut, row_size, parquet.metadata.serialized_size)):
        rows = stop - first
        start = bisect_right(bounds, first) - 1
        end = bisect_left(bounds, stop) if rows else start
        skip = first - bounds[start]
        content = digest(columns, sums[start:end], skip, rows)
        pieces.append(Piece(start, end, first, rows, rows * row_size, content, details, skip))
    return pandas_index.noted(pieces, parquet.schema_arrow)


def _footer(source: Input) -> bytes:
    """An end of the file that holds it. Its last 8 bytes are its length and a magic number."""
    with source.open() as file:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(0, size - _USUAL_FOOTER))
        end: bytes = file.read()
        if (length := 8 + int.from_bytes(end[-8:-4], "little")) > len(end):
            file.seek(max(0, size - length))
            end = file.read()
    return end


@lru_cache(maxsize=1)  # With thousands of row groups, this takes longer than a piece's rows.
def _metadata(footer: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(footer))


def read(source: Input, piece: Piece) -> Records:
    checked = Checked(source)
    with arrow.decoding(source, scanned=True):
        parquet = _open(checked, _metadata(_footer(source)))
    groups = range(piece.start, min(piece.end, parquet.num_row_groups))
    spans = [_span(parquet.metadata.row_group(index)) for index in groups]
    sums = [checked.admit(*span) for span in spans]
    if digest(_columns(source, parquet), sums, piece.skip, piece.rows) != piece.checksum:
        raise source.changed()
    kept, at, stop = [], 0, piece.skip + piece.rows
    with arrow.decoding(source):
        # Opened again, also because `datasets` may have registered types since.
        parquet = _open(checked, parquet.metadata, (piece.details or {}).get("int96", "ns"))
        row_size = piece.size // max(1, piece.rows)
        for batch in _batches(parquet, groups, row_size or 1):
            if at + len(batch) > piece.skip:
                kept.append(batch[max(0, piece.skip - at) : stop - at])
                kept[-1].validate(full=True)
            if (at := at + len(batch)) >= stop:
                break
        if at < stop:
            raise EOFError("it holds fewer rows than its footer says")
        table = pa.Table.from_batches(kept, parquet.schema_arrow)
        return pandas_index.restored(arrow.columns(source, table, piece.first), piece)

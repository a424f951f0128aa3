"""A chunk's records in blocks that are parsed, hashed and called together."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice
from typing import Any

import pyarrow as pa
import xxhash

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.transform.arguments import batch_of_rows, batch_of_table
from prefect_chunks.sources import formats
from prefect_chunks.sources.blobs import pickled, pickled_rows
from prefect_chunks.sources.records import Columns, Malformed, Parsed, Records, Row
from prefect_chunks.storage.columns.arrays import table_from_rows
from prefect_chunks.storage.parallel import ahead

_BLOCK_ROWS = 1000
_BLOCK_BYTES = 4 << 20


@dataclass
class Span:
    """One batch; or, for a row function, some rows of one piece."""

    records: Records
    first: int
    """How many rows of the chunk come before it."""

    @cached_property
    def rows(self) -> list[Any]:
        return self.records.rows()

    def row(self, index: int, fresh: bool) -> Any:
        """`fresh` if an earlier attempt may have changed it."""
        return self.records.slice(index, index + 1).rows()[0] if fresh else self.rows[index]

    def keys(self, batched: bool) -> list[bytes]:
        """The key of each call. They are to be taken before any call can change a row."""
        if batched:
            return [self.records.key()]
        # Pickled afresh: stored keys are of rows as calls get them, and a round trip alters some.
        blobs = (pickled_rows if isinstance(self.records, Parsed) else pickled)(self.rows)
        return list(map(xxhash.xxh3_128_digest, blobs))

    def parsed(self, by_row: bool) -> list[Row | Malformed] | None:
        """The rows, unless the records give a table and nothing needs them one by one."""
        if by_row and self.records.schema is None:
            return self.rows
        return self.rows if self.records.as_table() is None else None

    def names(self, by_row: bool) -> set[str]:
        """The columns that any of the records has."""
        if self.parsed(by_row) is None:
            return set(self.table().column_names)
        return set().union(*self._good_rows(fresh=False))

    def _good_rows(self, fresh: bool) -> list[Row]:
        rows = self.records.rows() if fresh else self.rows
        return [row for row in rows if not isinstance(row, Malformed)]

    def table(self) -> pa.Table:
        """The batch as it was read, without malformed records."""
        table = self.records.as_table()
        return table_from_rows(self._good_rows(True)) if table is None else table

    def batch(self, batch_format: str, fresh: bool) -> Any:
        """The batch for the transform. `fresh` if an earlier attempt may have changed `rows`."""
        if batch_format != "dict" or isinstance(self.records, Columns):
            return batch_of_table(self.table(), batch_format)
        return batch_of_rows(cache(partial(self._good_rows, fresh)), self.records.as_table())


def _each_read(chunk: Chunk) -> Iterator[Records]:
    """The records of each stretch. Remote pieces are fetched while earlier ones are worked on."""
    pieces = [pair for stretch in chunk.stretches for pair in stretch.pieces]
    readers = max((source.folder.readers for source, _ in pieces[1:] if source.folder), default=0)
    every = ahead(lambda pair: formats.read(*pair), pieces, readers)
    for stretch in chunk.stretches:
        yield _together(list(islice(every, len(stretch.pieces))))


def _together(read: list[Records]) -> Records:
    if len(read) == 1:
        return read[0]
    rows = [row for document in read for row in document.rows()]
    return Parsed.of(rows, lambda index: read[index].place(0))


def blocks(chunk: Chunk, options: Options) -> Iterator[list[Span]]:
    block: list[Span] = []
    first = rows = size = 0
    for stretch, records in zip(chunk.stretches, _each_read(chunk), strict=True):
        count = min(len(records), chunk.rows - first)
        row_size = max(1, stretch.size // max(1, stretch.rows))
        most = max(1, min(_BLOCK_ROWS, _BLOCK_BYTES // row_size))
        step = options.batch_size if options.batched else most
        for start in range(0, count or (not len(records)), step):  # No rows still have columns.
            span = Span(records.slice(start, min(count, start + step)), first)
            block.append(span)
            first, rows = first + len(span.records), rows + len(span.records)
            size += row_size * len(span.records)
            if rows >= _BLOCK_ROWS or size >= _BLOCK_BYTES:
                yield block
                block, rows, size = [], 0, 0
    if block:
        yield block


def call_keys(chunk: Chunk, options: Options) -> bytes:
    """The keys of the chunk's calls, end to end."""
    spans = (span for block in blocks(chunk, options) for span in block if len(span.records))
    return b"".join(b"".join(span.keys(options.batched)) for span in spans)

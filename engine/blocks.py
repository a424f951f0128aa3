"""A chunk's records in blocks that are parsed, hashed and called together."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.planning import Chunk, Stretch
from prefect_chunks.sources import formats
from prefect_chunks.sources.records import Columns, Malformed, Parsed, Records, Row, pickled

_BLOCK_ROWS = 1000
_BLOCK_BYTES = 4 << 20


@dataclass
class Span:
    """One batch; or, for a row function, some rows of one piece."""

    records: Records
    first: int
    """How many rows of the chunk come before it."""

    @cached_property
    def rows(self) -> list[Row | Malformed]:
        return self.records.rows()

    @cached_property
    def blobs(self) -> list[bytes]:
        """Each row as bytes, from before any call could change it."""
        return pickled(self.rows)

    @property
    def parsed(self) -> list[Row | Malformed] | None:
        """The rows, unless they are held as a table, which needs no parsing."""
        return None if isinstance(self.records, Columns) else self.rows

    def keys(self, batched: bool) -> list[bytes]:
        """The key of each call."""
        return [self.records.key()] if batched else list(map(xxhash.xxh3_128_digest, self.blobs))


def _read(stretch: Stretch) -> Records:
    read = [formats.read(source, piece) for source, piece in stretch.pieces]
    if len(read) == 1:
        return read[0]
    rows = [row for document in read for row in document.rows()]
    return Parsed.of(rows, lambda index: read[index].place(0))


def blocks(chunk: Chunk, options: Options) -> Iterator[list[Span]]:
    block: list[Span] = []
    first = rows = size = 0
    for stretch in chunk.stretches:
        records = _read(stretch)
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

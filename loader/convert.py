"""Any source that the flow reads, as Arrow tables in memory or in the cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from prefect_chunks.loader.cache import Cache, Entry, Need
from prefect_chunks.sources import formats
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, table_of_records
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.tables import with_ranges
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parallel import lots_of

Pieces = Sequence[tuple[Input, Piece]]
FILE_BYTES = 32 << 20
_MOST_INPUTS = 1000
CUT = Cut(size=32 << 20)  # Stored states name data by its pieces, so this size never changes.


def needs(inputs: Sequence[Input], cache: Cache) -> list[Need]:
    """What it takes to cache these inputs. Small ones share a file."""
    return [
        Need(
            digest([_key(source) for source in group]),
            group[0].place + (" and its neighbours" if group[1:] else ""),
            partial(_fill, group, cache),
            all(source.identity for source in group),
        )
        for group in lots_of(inputs, lambda source: source.size, FILE_BYTES, _MOST_INPUTS)
    ]


def _key(source: Input) -> str:
    key = source.identity or source.place
    return f"{key} without its splits' names" if source.is_marked else key


def _fill(inputs: Sequence[Input], cache: Cache, scratch: Folder) -> Entry:
    def scanned(numbered: tuple[int, Input]) -> Pieces:
        number, source = numbered
        # Scanning and reading would each download the file. Unpacking copies the others anyway.
        remote = source.folder and not source.folder.is_local
        if remote and not source.compression and not source.place.startswith("http"):
            assert source.folder
            scratch.copy(source.folder, source.name, str(number))
            source = replace(source, folder=scratch, name=str(number))
        return pieces_of(formats.unpack(source, CUT, scratch))

    def rows(group: Pieces) -> tuple[pa.Schema, list[pa.Table]]:
        table = table_of_pieces(group)
        return table.schema, [table]

    found = (inputs[0].folder or scratch).each(scanned, enumerate(inputs))
    pieces = [pair for own in found for pair in own]
    names = [
        cache.store(digest(contents(group)), partial(rows, group))
        for group in lots_of(pieces, lambda pair: pair[1].size, FILE_BYTES, _MOST_INPUTS)
    ]
    return Entry(names, contents(pieces))


def pieces_of(source: Input) -> Pieces:
    return [(source, piece) for piece in formats.scan(source, CUT)]


def contents(pieces: Pieces) -> list[str]:
    return [formats.content(source, piece) for source, piece in pieces]


def table_of_pieces(pieces: Pieces) -> pa.Table:
    """The rows of some pieces, in few record batches.

    Raises:
        SourceError: A record is malformed.
    """
    parsed = []
    for source, piece in pieces:
        records = formats.read(formats.narrow(source, piece), piece)
        rows = records.rows() if records.as_table() is None else None
        for index, row in enumerate(rows or ()):
            if isinstance(row, Malformed):
                raise SourceError(
                    f"{records.place(index)}: {row.reason}. No batch was delivered. Correct the "
                    "record, or publish the good ones with map_chunks(..., max_errors=)."
                )
        parsed.append((records, rows))
    table = table_of_records(parsed) if parsed else pa.table({})
    return with_ranges(table.combine_chunks() if table.nbytes < 1 << 30 else table)

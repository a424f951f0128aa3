"""Documents: a row a file, with its `path` and either its `text` or its `bytes`."""

from collections.abc import Iterator

from prefect_chunks.sources.model import LARGEST_DOCUMENT, Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Parsed, Records, Row
from prefect_chunks.sources.unpacking import encoding_of, too_large, wrong_encoding
from prefect_chunks.storage.checksums import checksum


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    assert source.folder
    unpacked = source.layout and source.folder.stat(source.name)
    if (unpacked.size if unpacked else source.size) > LARGEST_DOCUMENT:
        raise too_large(source.place)
    data = source.read()
    yield Piece(0, len(data), 0, 1, len(data), checksum(data), source.label)


def read(source: Input, piece: Piece) -> Records:
    return Parsed.of([_row(source, source.read_piece(piece))], lambda _: source.place)


def _row(source: Input, data: bytes) -> Row | Malformed:
    if source.format == "bytes":
        return {"path": source.label, "bytes": data}
    encoding = encoding_of(source, data)
    try:
        return {"path": source.label, "text": data.decode(encoding).removeprefix("\ufeff")}
    except UnicodeError:
        return Malformed.of(f"{wrong_encoding(encoding)}, or pass format='bytes'", data)

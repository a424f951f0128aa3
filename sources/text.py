"""Text documents: a row a file, with its `path` and its `text`."""

from collections.abc import Iterator

from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Parsed, Records, Row
from prefect_chunks.storage.sealed import checksum


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    data = source.read()
    yield Piece(0, len(data), 0, 1, len(data), checksum(data), source.label)


def read(source: Input, piece: Piece) -> Records:
    data = source.read_piece(piece)
    row: Row | Malformed
    try:
        row = {
            "path": source.label,
            "text": data.decode(source.options.get("encoding", "utf-8-sig")),
        }
    except UnicodeDecodeError as error:
        row = Malformed(f"{error}; name its encoding with read_options={{'encoding': ...}}", "")
    return Parsed.of([row], lambda _: source.place)

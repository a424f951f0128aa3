"""Which source rows a version was made from, and which of them are still in today's source.

Every version records its source's pieces. Only a job that appends also hashes each row, so no other
pays for a second pass over its input.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from prefect_chunks.engine.chunks.model import OPENING, Pieces
from prefect_chunks.engine.chunks.rows import SourceRows
from prefect_chunks.engine.execution.executor import Executor
from prefect_chunks.engine.planning.source import Source
from prefect_chunks.sources import formats
from prefect_chunks.sources.model import Input, Piece
from prefect_chunks.storage.checksums import digest, read_cache
from prefect_chunks.storage.columns.hashes import hashes_of_bytes, mixed, occurrences
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parallel import ahead, lots_of
from prefect_chunks.storage.versions import DATA, Manifest

_BYTES_A_LOT, _PIECES_A_LOT, _BYTES_AT_ONCE = 16 << 20, 200, 512 << 20


class Origin(msgspec.Struct, array_like=True, gc=False):
    """A piece of the source."""

    file: str
    content: str
    rows: int
    hashes: bytes = b""
    """Of each row, if they have been taken."""
    place: str = ""
    """For a file that a list names, a hash of where it is."""
    document: str = ""
    """For a document, a hash of its bytes alone. `content` also covers its path."""

    @property
    def is_hashed(self) -> bool:
        return len(self.hashes) == 8 * self.rows


def recorded(folder: Folder, manifest: Manifest) -> list[Origin] | None:
    """The source of a version. None if it is in format 1, or its record is lost."""
    return read_cache(folder, manifest.origins, list[Origin])


@dataclass(repr=False)
class Origins:
    """Today's source."""

    pieces: list[Origin]
    _places: list[tuple[Input, Piece]]
    _source: Source
    _executor: Executor

    @classmethod
    def of(cls, source: Source, executor: Executor) -> Origins:
        pieces, places = [], []
        for part in (part for chunk in source.chunks for part in chunk.slices):
            assert isinstance(part.source, Pieces)
            for file, piece in (own := part.source.pieces):
                content = formats.content(file, piece) if own[1:] else part.content
                place = digest(file.place)[:16] if file.is_listed else ""
                document = piece.checksum[:16] if formats.is_document(file) else ""
                pieces.append(Origin(_name(file), content[:16], piece.rows, b"", place, document))
                places.append((file, piece))
        return cls(pieces, places, source, executor)

    def hashed(self, numbers: Sequence[int]) -> Iterator[bytes]:
        """Read these pieces, and yield the hashes of each one's rows."""
        places = [self._places[number] for number in numbers]
        for some in lots_of(places, lambda place: place[1].size, _BYTES_AT_ONCE, len(places)):
            readable = [(self._source.readable(*place), place[1]) for place in some]
            lots = lots_of(readable, lambda place: place[1].size, _BYTES_A_LOT, _PIECES_A_LOT)
            size = sum(OPENING + piece.size for _, piece in some)
            yield from (own for lot in self._executor.map(_hash, lots, size) for own in lot)

    def keep_names(self, earlier: Sequence[Origin]) -> None:
        """A listed file is named from the folder that the list shares, which may change.

        So one that is where it was stays the file that it was.
        """
        known = {piece.place: piece for piece in earlier if piece.place}
        kept = {known[piece.place].file for piece in self.pieces if piece.place in known}
        for piece in self.pieces:
            if old := known.get(piece.place):
                piece.file = old.file
                is_same = piece.document and piece.document == old.document
                piece.content = old.content if is_same else piece.content
            elif piece.place and piece.file in kept:
                piece.file += f" {piece.place}"

    def hash_rows(self, earlier: Sequence[Origin]) -> None:
        """Give every piece its hashes. Those that `earlier` has are not read again."""
        known = {piece.content: piece.hashes for piece in earlier}
        for piece in self.pieces:
            piece.hashes = known.get(piece.content, b"")
        numbers = [number for number, piece in enumerate(self.pieces) if not piece.is_hashed]
        for number, hashes in zip(numbers, self.hashed(numbers), strict=True):
            self.pieces[number].hashes = hashes


def _name(file: Input) -> str:
    """The files of a published dataset have random names, so they all count as one."""
    label = "" if DATA.search(file.place) else file.label
    return f"{file.split}:{label}" if file.split else label


def _hash(lot: list[tuple[Input, Piece]]) -> list[bytes]:
    readers = max((file.folder.readers for file, _ in lot[1:] if file.folder), default=0)
    read = ahead(lambda place: formats.read(*place), lot, readers)
    return [SourceRows([r]).origins().astype("<u8").tobytes() if len(r) else b"" for r in read]


def by_row(pieces: Sequence[Origin], values: Any) -> Any:
    """A value of each piece, repeated for each of its rows."""
    return np.repeat(values, np.array([piece.rows for piece in pieces], np.int64))


def files_of(pieces: Sequence[Origin]) -> Any:
    """For each row, a hash of its file's name."""
    return by_row(pieces, hashes_of_bytes(piece.file.encode() for piece in pieces))


def hashes_of(pieces: Sequence[Origin]) -> Any:
    return np.frombuffer(b"".join(piece.hashes for piece in pieces), "<u8")


def numbered(hashes: Any) -> Any:
    """The hashes made distinct, so that the second of two equal rows matches only a second one."""
    return mixed(hashes, occurrences(hashes))


def row_ids(pieces: Sequence[Origin]) -> Any:
    """For each row of hashed pieces, a number that stands for its file's name and its content."""
    return numbered(mixed(files_of(pieces), hashes_of(pieces)))


def place_ids(pieces: Sequence[Origin]) -> Any:
    """Ids for rows that were never hashed: by their file's name, their piece and their place in it."""
    own = hashes_of_bytes(f"{piece.content}{piece.file}".encode() for piece in pieces)
    return numbered(by_row(pieces, own))


def matched(keys: Sequence[Any], others: Sequence[Any]) -> Any:
    """For each key, whether it has an equal among the others. Each of those is used once."""
    left, found = Counter(others), np.zeros(len(keys), bool)
    for at, key in enumerate(keys):
        left[key] -= 1
        found[at] = left[key] >= 0
    return found


def stored_hashes(folder: Folder, manifest: Manifest) -> tuple[Any, Any]:
    """What the first step's ledgers say of each source row: half a hash, and the row that has it.

    That is the row itself, or the first of its batch, or -1 if no call was made for it.
    """
    chunks = [saved for saved in manifest.by_step(folder)[0] if not saved.section.appended]
    count = sum(saved.section.inputs for saved in chunks)
    hashes, leaders, first = np.zeros(count, np.uint32), np.full(count, -1, np.int64), 0
    for saved, ledger in zip(chunks, ahead(Ledger.read, chunks, folder.readers), strict=True):
        if saved.section.calls:
            rows, sizes = first + ledger.called_rows(), ledger.calls["inputs"].astype(np.int64)
            starts = rows[np.cumsum(sizes) - sizes]
            hashes[starts], leaders[rows] = ledger.calls["origin"], np.repeat(starts, sizes)
        first += saved.section.inputs
    return hashes, leaders

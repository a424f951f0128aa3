"""The words that every format shares: an input is cut into pieces, and a piece holds records.

A format is a module with two functions, and sometimes more:

    scan(source: Input, cut: Cut) -> Iterable[Piece]       reads the input once, in bounded memory
    read(source: Input, piece: Piece) -> Records           raises if the piece has changed since
    unpack(source: Input, cut: Cut, scratch: Folder) -> Input      for an input that cannot seek
    rescan(source: Input, cut: Cut, earlier: Sequence[Piece])      a quicker scan after a change

A format with a limit on its records has one of these, to stop a compressed file as it is unpacked:

    frame_of(source: Input, head: bytes) -> (Frame, int)   how records are found, from which byte on
    watch(source: Input, content: Iterator[bytes]) -> Iterator[bytes]
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from prefect_chunks.storage.checksums import checksum
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder

LARGEST_PIECE = 48 << 20
BLOCKS_A_PIECE = 8  # Of rows stored together. A block that two pieces share is read for both.
LARGEST_RECORD = 64 << 20
LARGEST_DOCUMENT = 512 << 20
MOST_ROWS = 1 << 17  # Of a chunk. Its results are held whole, and a short row may get a long one.
SMALLEST_ROW = 64  # What a row costs in memory at least, however few bytes it takes in its file.


class Partition(NamedTuple):
    """A column that a file gets from a folder above it, such as `lang=de`."""

    name: str
    type: str
    value: str | int | None


@dataclass(frozen=True)
class Input:
    """One file, or one object in memory."""

    format: str
    place: str
    """Where it is, fit for a message."""
    size: int
    """Roughly how many bytes it holds once unpacked."""
    identity: str = ""
    """Stays the same only while the content and the way to read it do. Empty if unknown."""
    folder: Folder | None = None
    name: str = field(default="", repr=False)  # It may end in a URL's signature.
    label: str = ""
    """Its path below the source's folder, which does not change when that folder moves."""
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    value: Any = field(default=None, repr=False)
    compression: str = ""
    layout: str = ""
    """The format of the unpacked copy that `name` now points to, if there is one."""
    script_names: set[str] = field(default_factory=set, compare=False)
    """The running script's classes that a scan found in its rows. No other process has them."""
    partitions: tuple[Partition, ...] = ()
    notices: tuple[str, ...] = ()
    """What the listing has to tell the user."""
    copies: tuple[str, ...] = ()
    """The names in `folder` of all the copies that unpacking it made."""
    split: str = ""
    """Empty unless the source has several."""
    is_marked: bool = False
    """Whether it is a job's file whose column of split names is to be left out."""
    is_listed: bool = False
    """Whether the source names it by itself, so that its label depends on the others in the list."""

    def open(self) -> Any:
        assert self.folder
        try:
            return self.folder.open(self.name)
        except FileNotFoundError:
            raise self.changed() from None

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        assert self.folder
        try:
            return self.folder.read(self.name, start, end)
        except FileNotFoundError:
            raise self.changed() from None

    def read_piece(self, piece: Piece) -> bytes:
        """The bytes of a piece whose range and checksum are those of the raw file."""
        return self.read_checked(piece.start, piece.end, piece.checksum)

    def read_checked(self, start: int, end: int, expected: str) -> bytes:
        data = self.read(start, end)
        if checksum(data) != expected:
            raise self.changed()
        return data

    def changed(self) -> SourceError:
        return SourceError(
            f"{self.place} changed during the run. Finished calls are kept: run again once it is "
            "no longer being written."
        )


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A run of consecutive records in one input."""

    start: int
    end: int
    """The range, in the format's own unit."""
    first: int
    """How many lines or rows come before it, for messages."""
    rows: int
    size: int
    checksum: str
    """With `details`, the format and the read options, this settles what the records are."""
    details: Any = None
    """What else `read` needs, as JSON values."""
    skip: int = 0
    """Rows at the start of the range that belong to earlier pieces."""
    notices: tuple[str, ...] = ()
    """What the scan has to tell the user about the whole input. No part of the piece's content."""


class Cut(msgspec.Struct, frozen=True):
    """How large a piece should be."""

    size: int = LARGEST_PIECE
    rows: int | None = None
    """An exact number of rows, which overrides `size`."""
    align: int = 1
    """Pieces cut by size hold whole batches of this many rows."""
    fine: int | None = None
    """A smaller size, for inputs that can be read in such pieces at little extra cost."""

    def refined(self, size: int = 0, rows: int = 0) -> Cut:
        """This cut at its fine size, but with room for `rows` rows in `size` bytes."""
        wanted = max(size, rows * SMALLEST_ROW, self.fine or self.size)
        return msgspec.structs.replace(self, size=min(self.size, wanted))

    def step(self, size: int, rows: int) -> int:
        """Rows a piece, for an input in which `rows` rows take `size` bytes.

        A power of two of batches, so that appending to an input rarely moves its cuts.
        """
        if self.rows:
            return self.rows
        batches = int(self.size / max(size / max(rows, 1), SMALLEST_ROW) / self.align)
        return self.align << max(0, batches.bit_length() - 1)

    def wanted(self, size: int, rows: int, step: int) -> int:
        """How many more rows complete a piece that has `rows` rows in `size` bytes so far."""
        large = not self.rows and size > 2 * LARGEST_PIECE
        return self.align - rows % self.align if large else step - rows

    def is_dwarfed(self, size: int, rows: int) -> bool:
        """Whether a block of rows is too large to decode again for each piece inside it."""
        return size > 4 << 20 and rows > 4 * self.step(size, rows)

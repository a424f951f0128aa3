"""What the formats share whose records lie end to end as bytes: JSON, CSV, lines and TFRecord.

Such a format supplies a `Frame`, which finds the records in bytes that begin between two of them.
A piece is the range from its first record to its last, so the same frame serves `scan` and `read`.
"""

import codecs
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from prefect_chunks.sources.model import LARGEST_RECORD, Cut, Input, Piece
from prefect_chunks.sources.records import Records
from prefect_chunks.storage.errors import SourceError

SPACE = b" \t\r\n"
NEWLINE = ord("\n")
LARGEST_HEAD = 16 << 20  # Of a file, from which its format chooses a frame.
_BLOCK = 1 << 20
_WINDOW = 1 << 18  # What a processor's cache holds.


class Spans(NamedTuple):
    starts: Any
    stops: Any
    used: int
    """How many bytes are dealt with. The rest is the start of a record."""


Frame = Callable[[bytes, bool], Spans]
"""Takes the bytes, and whether they are the last."""


class BrokenError(Exception):
    """From this offset on, a frame cannot tell where records begin."""

    def __init__(self, offset: int, reason: str) -> None:
        self.offset, self.reason = offset, reason


class RecordBytes(NamedTuple):
    data: bytes
    spans: Spans
    offset: int
    lines: int
    """How many lines come before it."""


def octets(data: Any) -> Any:
    return np.frombuffer(data, np.uint8)


def positions(data: Any, *wanted: int) -> Any:
    """Where any of these bytes are."""
    array = octets(data)

    def matches(at: int) -> Any:
        found = reduce(operator.ior, [array[at : at + _WINDOW] == byte for byte in wanted])
        return found.nonzero()[0] + at

    return np.concatenate(list(map(matches, range(0, len(array) or 1, _WINDOW))))


@cache
def _members(characters: bytes) -> Any:
    return np.isin(np.arange(256), octets(characters))


def among(values: Any, characters: bytes) -> Any:
    return _members(characters).take(values)


def breaks(data: bytes) -> Any:
    """Where the newlines and carriage returns are."""
    return positions(data, *(b"\n\r" if b"\r" in data else b"\n"))


def _line_ends(data: Any) -> Any:
    """Where lines end. A carriage return counts in text that has no newline at all."""
    ends = positions(data, NEWLINE)
    return ends if len(ends) else positions(data[:-1], ord("\r"))


def count_lines(data: bytes, start: int, end: int) -> int:
    mark = NEWLINE if NEWLINE in data or data.find(b"\r", 0, -1) < 0 else ord("\r")
    array = octets(data)[start:end]
    windows = range(0, len(array), _WINDOW)
    return sum(int(np.count_nonzero(array[at : at + _WINDOW] == mark)) for at in windows)


def split_at(data: bytes, separators: Any, final: bool) -> Spans:
    """What lies between one-byte separators."""
    starts = np.concatenate([[0], separators + 1])
    if final:
        return Spans(starts, np.concatenate([separators, [len(data)]]), len(data))
    return Spans(starts[:-1], separators, int(starts[-1]))


def trim(data: bytes, spans: Spans, characters: bytes = SPACE) -> Spans:
    """The spans without these characters at either end. Some may become empty."""
    array, starts, stops = octets(data), spans.starts.copy(), spans.stops.copy()
    (left,) = (starts < stops).nonzero()
    for _ in range(8):
        front, back = (among(array[at], characters) for at in (starts[left], stops[left] - 1))
        if not np.count_nonzero(front | back):
            return Spans(starts, stops, spans.used)
        starts[left] += front
        stops[left] -= back & (starts[left] < stops[left])
        left = left[(front | back) & (starts[left] < stops[left])]
    for index in left:
        rest = data[starts[index] : stops[index]].lstrip(characters)
        starts[index] = stops[index] - len(rest)
        stops[index] = starts[index] + len(rest.rstrip(characters))
    return Spans(starts, stops, spans.used)


def filled(spans: Spans, trimmed: Spans | None = None) -> Spans:
    """The spans that are not empty, or that are not once `trimmed`."""
    starts, stops, _ = trimmed or spans
    kept = starts < stops
    return Spans(spans.starts[kept], spans.stops[kept], spans.used)


def blocks(
    source: Input, frame: Frame, start: int = 0, unit: str = "line", above: int | None = None
) -> Iterator[RecordBytes]:
    """The file from `start` on, in blocks of whole records.

    Messages count in `unit`. `above` is the number of lines before `start`, if that is known.
    """
    with source.open() as file:
        lines = count_lines(file.read(start), 0, start) if start and above is None else above or 0
        left, offset, final = 0, start, False
        while not final:
            size = next_size(left)
            file.seek(offset)  # Reading a record's start again costs less than joining bytes.
            data = file.read(size)
            final = len(data) < size
            if not offset and unit == "line" and data.startswith(codecs.BOM_UTF8):
                data, offset = data[len(codecs.BOM_UTF8) :], len(codecs.BOM_UTF8)
            spans = checked_spans(source, frame, data, final, unit, offset, lines)
            if spans.used or final:
                yield RecordBytes(data, spans, offset, lines)
                lines += 0 if final else count_lines(data, 0, spans.used)
            left, offset = len(data) - spans.used, offset + spans.used


def next_size(left: int) -> int:
    """How many bytes to frame next, of which `left` are the start of a record."""
    return left + max(_BLOCK, min(left, LARGEST_RECORD + _BLOCK - left))


def checked_spans(
    source: Input, frame: Frame, data: bytes, final: bool, unit: str, offset: int, lines: int
) -> Spans:
    """The records in `data`, which lies at `offset`, or an error that names the place."""
    try:
        spans = frame(data, final)
        if len(data) > LARGEST_RECORD:
            _require_small(data, spans)
    except BrokenError as error:
        line = lines + count_lines(data, 0, error.offset) + 1
        at = line if unit == "line" else offset + error.offset
        raise SourceError(f"{source.place}, {unit} {at}: {error.reason}") from None
    return spans


def joined(run: Sequence[RecordBytes]) -> RecordBytes:
    """Consecutive blocks as one."""
    data = b"".join(memoryview(block.data)[: block.spans.used] for block in run)
    edges = [np.add(block.spans[:2], block.offset - run[0].offset) for block in run]
    starts, stops = np.hstack(edges)
    return run[0]._replace(data=data, spans=Spans(starts, stops, len(data)))


def _require_small(data: bytes, spans: Spans) -> None:
    starts, stops = np.append(spans.starts, spans.used), np.append(spans.stops, len(data))
    for start in starts[stops - starts > LARGEST_RECORD]:
        raise too_long(len(data) - len(data[start:].lstrip(SPACE)))


def too_long(offset: int) -> BrokenError:
    return BrokenError(
        offset,
        f"a record is longer than the limit of {LARGEST_RECORD >> 20} MB. Look for an unclosed "
        "quote or bracket there, or name the file's real format with format=.",
    )


def pieces(file: Iterable[RecordBytes], cut: Cut, step: int = 0) -> Iterator[Piece]:
    """Cut the records of consecutive blocks into pieces, of `step` rows if that is settled."""
    cut = cut.refined()
    start = end = first = rows = 0
    hasher, checksum = xxhash.xxh3_128(), ""
    for data, (starts, stops, used), offset, lines in file:
        view, hashed, counted, taken = memoryview(data), 0, 0, 0
        while taken < len(starts):
            step = step or cut.step(used, len(starts))
            if not rows:
                hashed = int(starts[taken])
                lines, counted = lines + count_lines(data, counted, hashed), hashed
                start = end = offset + hashed
                first, hasher = lines, xxhash.xxh3_128()
            wanted = cut.wanted(end - start, rows, step)
            count = min(wanted, len(starts) - taken)
            rows, taken = rows + count, taken + count
            hasher.update(view[hashed : (hashed := int(stops[taken - 1]))])
            end, checksum = offset + hashed, hasher.hexdigest()
            if count == wanted:
                yield Piece(start, end, first, rows, end - start, checksum)
                rows = 0
        hasher.update(view[hashed:used])
    if rows:
        yield Piece(start, end, first, rows, end - start, checksum)


class Framed(Records):
    """Records as ranges of a piece's bytes, which are parsed only on demand."""

    context = b""
    """Whatever, beside its bytes, decides how a record is parsed."""

    def __init__(self, data: bytes, spans: Spans, place: str, first: int) -> None:
        ends = cache(lambda: _line_ends(data))

        def line(index: int) -> str:
            return f"{place}, line {first + np.searchsorted(ends(), spans.starts[index]) + 1}"

        super().__init__(len(spans.starts), line)
        self.data, self.starts, self.stops = data, spans.starts, spans.stops
        self._tables: list[pa.Table | None] = []
        self._text: Any = None

    def slice(self, start: int, stop: int) -> Self:
        part = copy.copy(self)
        part.starts, part.stops = self.starts[start:stop], self.stops[start:stop]
        part.count, part.place = len(part.starts), self._place_from(start)
        part._tables, part._text = [], None
        return part

    def as_table(self) -> pa.Table | None:
        if not self._tables:
            self._tables.append(self._tabulate())
        return self._tables[0]

    def _tabulate(self) -> pa.Table | None:
        return None

    def each(self) -> list[memoryview]:
        view, starts, stops = memoryview(self.data), self.starts.tolist(), self.stops.tolist()
        return [view[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def text(self) -> Any:
        """The records with a newline between them: in most files, bytes that are there already."""
        if self._text is None:
            self._text = self._joined()
        return self._text

    def _joined(self) -> Any:
        if not self.count:
            return b""
        start, stop, gaps = self.starts[0], self.stops[-1], self.starts[1:] - self.stops[:-1]
        if (octets(self.data)[self.starts[1:] - 1] == NEWLINE).all():
            if (gaps == 1).all():
                return memoryview(self.data)[start:stop]
            if (gaps == 2).all() and (octets(self.data)[self.stops[:-1]] == ord("\r")).all():
                text = self.data[start:stop].replace(b"\r", b"")
                if len(text) == stop - start - len(gaps):  # No record has one of its own.
                    return text
        if self.count < 200:
            return b"\n".join(self.each())
        edges = np.column_stack([self.starts, self.stops]).astype(np.int64)
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(self.data)]
        with_gaps = pa.Array.from_buffers(pa.large_binary(), edges.size - 1, buffers)
        records = with_gaps.take(np.arange(0, edges.size, 2))
        newline = pa.scalar(b"\n", pa.large_binary())
        as_one_list = pa.LargeListArray.from_arrays([0, self.count], records)
        return pc.binary_join(as_one_list, newline)[0].as_buffer()

    def key(self) -> bytes:
        hasher = xxhash.xxh3_128(
            b"%s %d %b" % (type(self).__name__.encode(), self.count, self.context)
        )
        hasher.update((self.stops - self.starts).astype("<i8").tobytes())
        hasher.update(self.text())
        return hasher.digest()

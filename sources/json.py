"""JSON records, however a file holds them: a line each, in an array, or one after another."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
from msgspec.structs import replace

from prefect_chunks.sources import framing
from prefect_chunks.sources.framing import SPACE, BrokenError, Spans
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.objects import Objects, outline
from prefect_chunks.sources.records import Records
from prefect_chunks.storage.checksums import checksum
from prefect_chunks.storage.parallel import ahead

_HEAD = 1 << 16
_THREADS = 2
_START = rb"(?:\xef\xbb\xbf)?\s*+"
_ARRAY = re.compile(_START + rb"\[(?![^\n]*\][ \r]*\n\s*[\[{])")  # Unless it is one line of many.
_OPEN_FIRST_LINE = re.compile(_START + rb'\{[^\n]*+(?<!\})(?<!\}\r)\n[\r\n]*+[ \t"}\]]')
_UNCLOSED = (
    "the file ends before the record or array that starts here. Look for an unclosed quote, or "
    "copy the file again."
)


def _lines(data: bytes, final: bool) -> Spans:
    return _between(data, framing.breaks(data), final)


def _items(data: bytes, final: bool) -> Spans:
    """What lies between commas, inside an array."""
    offsets, marks, depths, _ = outline(data)
    return _between(data, offsets[(marks == ord(",")) & (depths == 0)], final)


def _between(data: bytes, separators: Any, final: bool) -> Spans:
    return framing.filled(framing.trim(data, framing.split_at(data, separators, final)))


def _rest_of_array(data: bytes, final: bool) -> Spans:
    """`_items`, up to the bracket that closes the array."""
    offsets, marks, depths, _ = outline(data)
    commas, closing = offsets[(marks == ord(",")) & (depths == 0)], offsets[depths < 0]
    if not len(closing):
        spans = _between(data, commas, False)
        if final:
            raise BrokenError(len(data) - len(data[spans.used :].lstrip(SPACE)), _UNCLOSED)
        return spans
    end = int(closing[0])
    if data[end:].strip(SPACE) != b"]":
        raise BrokenError(
            end, "the array ends here, but the file does not. Look for a stray bracket or quote."
        )
    return _between(data[:end], commas, final)


def _objects(data: bytes, final: bool) -> Spans:
    """Each ends where its brackets close."""
    offsets, marks, depths, _ = outline(data)
    for offset in offsets[depths < 0]:
        raise BrokenError(int(offset), "this bracket closes nothing. Correct the file.")
    stops = offsets[(depths == 0) & (marks != ord(","))] + 1
    starts = np.concatenate([[0], stops])
    used = int(starts[-1])
    if final and (rest := data[used:].lstrip(SPACE)):
        raise BrokenError(len(data) - len(rest), _UNCLOSED)
    return framing.trim(data, Spans(starts[:-1], stops, used), SPACE + b",")


def _shape(head: bytes) -> str:
    return "array" if _ARRAY.match(head) else "objects" if _OPEN_FIRST_LINE.match(head) else "lines"


def frame_of(source: Input, head: bytes) -> tuple[framing.Frame, int]:
    head = head[:_HEAD]
    frame = {"array": _rest_of_array, "objects": _objects, "lines": _lines}[_shape(head)]
    return frame, opening.end() if (opening := _ARRAY.match(head)) else 0


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    head = source.read(0, _HEAD)
    shape, blocks = _shape(head), framing.blocks(source, *frame_of(source, head))
    return (replace(piece, details=shape) for piece in framing.pieces(blocks, cut))


def rescan(source: Input, cut: Cut, earlier: Sequence[Piece]) -> Iterable[Piece]:
    """`scan`, which only hashes the lines before the first change, as when a file has grown."""

    def is_intact(pair: tuple[Piece, Piece]) -> bool:
        piece, after = pair
        data = source.read(piece.start, after.start)
        gap = data[piece.size :]
        lines_alike = gap in (b"\n", b"\r\n") and len(data) == after.start - piece.start
        return lines_alike and checksum(memoryview(data)[: piece.size]) == piece.checksum

    kept = 0
    if not earlier[0].start and earlier[0].details == _shape(source.read(0, _HEAD)) == "lines":
        kept = sum(takewhile(bool, ahead(is_intact, pairwise(earlier), _THREADS)))
    if not kept:
        return scan(source, cut)
    blocks = framing.blocks(source, _lines, earlier[kept].start, above=earlier[kept].first)
    rest = framing.pieces(blocks, cut, earlier[0].rows)
    return [*earlier[:kept], *(replace(piece, details="lines") for piece in rest)]


def read(source: Input, piece: Piece) -> Records:
    frame = {"array": _items, "objects": _objects, "lines": _lines}[piece.details]
    data = source.read_piece(piece)
    return Objects(data, frame(data, True), source.place, piece.first)

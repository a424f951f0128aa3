"""Plain text with a row a line, in the column `text`. Blank lines are rows too."""

from collections.abc import Iterator

import numpy as np

from prefect_chunks.sources import framing
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Records, Row
from prefect_chunks.sources.unpacking import wrong_encoding


def _frame(data: bytes, final: bool) -> framing.Spans:
    """A record includes its newline, so that a blank line has bytes of its own."""
    ends = framing.breaks(data)
    if b"\r" in data:  # One that a newline follows, or may yet follow, ends no line.
        array = framing.octets(data + b"\n")
        ends = ends[(array[ends] == framing.NEWLINE) | (array[ends + 1] != framing.NEWLINE)]
    starts, stops, used = framing.split_at(data, ends, final)
    return framing.filled(framing.Spans(starts, np.minimum(stops + 1, len(data)), used))


class Lines(framing.Framed):
    def rows(self) -> list[Row | Malformed]:
        return list(map(_row, self.each()))


def _row(line: memoryview) -> Row | Malformed:
    try:
        return {"text": str(line, "utf-8").removesuffix("\n").removesuffix("\r")}
    except UnicodeDecodeError:
        return Malformed.of(wrong_encoding("utf-8"), line)


def frame_of(source: Input, head: bytes) -> tuple[framing.Frame, int]:
    return _frame, 0


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    return framing.pieces(framing.blocks(source, _frame), cut)


def read(source: Input, piece: Piece) -> Records:
    data = source.read_piece(piece)
    return Lines(data, _frame(data, True), source.place, piece.first)

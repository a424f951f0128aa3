"""JSON Lines. A record is a line that is not blank."""

import codecs
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import xxhash

from prefect_chunks.sources.model import LARGEST_PIECE, Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Parsed, Records, Row
from prefect_chunks.storage.errors import SourceError

LARGEST_RECORD = 256 << 20
_BLOCK = 1 << 20
_decode = msgspec.json.Decoder(dict).decode


def _line_ends(data: Any) -> Any:
    return np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1


def _blocks(source: Input) -> Iterator[tuple[bytes, Any]]:
    """The file as blocks of whole lines, each with the offsets at which its lines end."""
    with source.open() as file:
        lines = 0
        while block := file.read(_BLOCK):
            if not block.endswith(b"\n"):
                rest = file.readline(LARGEST_RECORD)
                if len(rest) == LARGEST_RECORD:
                    raise SourceError(
                        f"{source.place}, line {lines + block.count(10) + 1} is longer than the "
                        f"limit of {LARGEST_RECORD >> 20} MB. Is this really JSON Lines?"
                    )
                block += rest
            ends = _line_ends(block)
            yield block, ends if block.endswith(b"\n") else np.append(ends, len(block))
            lines += len(ends)


def _filled(data: bytes, ends: Any) -> Any:
    """The indices of the lines that are not blank."""
    starts = np.concatenate([[0], ends[:-1]])
    filled = np.frombuffer(data, np.uint8)[starts] == ord("{")
    for index in np.flatnonzero(~filled):
        line = data[starts[index] : ends[index]]
        filled[index] = bool(line.removeprefix(codecs.BOM_UTF8).strip())
    return np.flatnonzero(filled)


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    hasher = xxhash.xxh3_128()
    start = offset = first = lines = rows = step = 0
    for block, ends in _blocks(source):
        filled, view, used, taken = _filled(block, ends), memoryview(block), 0, 0
        step = step or cut.step(len(block), len(filled))
        while taken < len(filled):
            large = not cut.rows and offset + used - start > 2 * LARGEST_PIECE
            wanted = cut.align - rows % cut.align if large else step - rows
            count = min(wanted, len(filled) - taken)
            rows, taken = rows + count, taken + count
            if count == wanted:
                line = int(filled[taken - 1])
                hasher.update(view[used : (used := int(ends[line]))])
                end = offset + used
                yield Piece(start, end, first, rows, end - start, hasher.hexdigest())
                start, first, rows, hasher = end, lines + line + 1, 0, xxhash.xxh3_128()
        hasher.update(view[used:])
        offset, lines = offset + len(block), lines + len(ends)
    if rows:
        yield Piece(start, offset, first, rows, offset - start, hasher.hexdigest())


def read(source: Input, piece: Piece) -> Records:
    data = source.read_piece(piece)
    ends = _line_ends(data)
    if not data.endswith(b"\n"):
        ends = np.append(ends, len(data))
    filled, view = _filled(data, ends), memoryview(data)
    starts = np.concatenate([[0], ends[:-1]])[filled].tolist()
    # Without its newline, the last line stays the same record when more lines follow it.
    stops = (ends - (np.frombuffer(data, np.uint8)[ends - 1] == 10))[filled].tolist()
    lines = list(map(view.__getitem__, map(slice, starts, stops)))
    return Parsed(lines, parse, lambda i: f"{source.place}, line {piece.first + filled[i] + 1}")


def parse(lines: Sequence[Any]) -> list[Row | Malformed]:
    try:
        return list(map(_decode, lines))
    except (ValueError, RecursionError):
        return [_parse_slowly(bytes(line)) for line in lines]


def _parse_slowly(line: bytes) -> Row | Malformed:
    """The standard parser also takes NaN, Infinity and a byte-order mark, and explains itself."""
    try:
        row = json.loads(line.decode("utf-8-sig"))
        json.dumps(row, ensure_ascii=False).encode()  # Half a surrogate pair is not text.
        if isinstance(row, dict):
            return row
        reason = f"a record must be a JSON object, not {type(row).__name__}"
    except json.JSONDecodeError as error:
        reason = f"not valid JSON: {error.msg} at column {error.colno}"
    except ValueError as error:
        reason = f"not valid JSON text: {error}"
    except RecursionError:
        reason = "nested too deeply"
    return Malformed(reason, line[:1000].decode(errors="replace"))

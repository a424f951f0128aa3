"""JSON objects as rows, whether they came from lines or from an array.

Two parsers give the same values. Arrow's is quick, but guesses: it turns text into dates and
rounds large integers. So it only ever reads with the schema of a block's first rows, and a block
that strays from that schema goes through Python objects instead.
"""

import json
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from prefect_chunks.sources.framing import Framed, octets, positions
from prefect_chunks.sources.records import Malformed, Row
from prefect_chunks.sources.unpacking import wrong_encoding
from prefect_chunks.storage.columns.arrays import EXACT_IN_FLOAT, table_from_rows

DEEPEST = 200
_WINDOW = 2 << 20
_SAMPLES = (1, 32)
_FEWEST_FOR_ARROW = 64
_LONGEST_FOR_ARROW = 900_000  # It gives up on a record of a million bytes, but only late.
_DECODER = msgspec.json.Decoder(dict)
_MARKS = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Outline(NamedTuple):
    """The commas and closing brackets that lie outside every string and every record."""

    offsets: Any
    marks: Any
    depths: Any
    """After each: 0, or less past a bracket that closes something opened before the data."""
    deepest: int


def outline(data: bytes) -> Outline:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    found, quoted, depth, deepest = [], False, 0, 0
    for start in range(0, len(data) or 1, _WINDOW):
        window = data[start : start + _WINDOW]
        offsets = np.flatnonzero(np.frombuffer(window.translate(_MARKS), bool))
        marks = octets(window)[offsets]
        quotes = marks == ord('"')
        outside = ~((np.logical_xor.accumulate(quotes) ^ quoted) | quotes)
        offsets, marks = offsets[outside], marks[outside]
        depths = np.cumsum(_STEPS[marks], dtype=np.int32) + depth
        outer = depths <= 0
        found.append((offsets[outer] + start, marks[outer], depths[outer]))
        quoted ^= bool(np.count_nonzero(quotes) % 2)
        depth, deepest = int(depths[-1]) if len(depths) else depth, int(depths.max(initial=deepest))
    offsets, marks, depths = map(np.concatenate, zip(*found, strict=True))
    return Outline(offsets, marks, depths, deepest)


class Objects(Framed):
    def rows(self) -> list[Row | Malformed]:
        deep = self._too_deep()
        if not deep and self._are_braced():
            with suppress(ValueError, RecursionError):
                rows: list[Any] = _DECODER.decode_lines(self.text())
                if len(rows) == self.count:
                    return rows
        too_deep = f"nested deeper than the limit of {DEEPEST} levels"
        return [
            Malformed.of(too_deep, record) if index in deep else _parse(record)
            for index, record in enumerate(self.each())
        ]

    def _are_braced(self) -> bool:
        """Then two halves cannot pass for one record, when a parser is given the whole text."""
        array = octets(self.data)
        opened, closed = array[self.starts] == ord("{"), array[self.stops - 1] == ord("}")
        return bool((opened & closed).all())

    def _too_deep(self) -> set[int]:
        if not self.count or (self.stops - self.starts).max() <= DEEPEST:
            return set()
        low = self.starts[0]
        opening = positions(memoryview(self.data)[low : self.stops[-1]], *b"[{")
        if len(opening) <= DEEPEST:
            return set()
        counts = np.diff(np.searchsorted(opening, self.stops - low), prepend=0)
        return {
            int(index)
            for index in np.flatnonzero(counts > DEEPEST)
            if outline(self.data[self.starts[index] : self.stops[index]]).deepest > DEEPEST
        }

    def _tabulate(self) -> pa.Table | None:
        if self.count < _FEWEST_FOR_ARROW or not self._are_braced():
            return None
        if (self.stops - self.starts).max() > _LONGEST_FOR_ARROW:
            return None
        text, tried = pa.py_buffer(self.text()), None
        for count in _SAMPLES:
            sample: list[Any] = self.slice(0, count).rows()
            if Malformed in map(type, sample):
                return None
            schema = table_from_rows(sample).schema
            if schema == tried or not len(schema) or not all(_is_plain(f.type) for f in schema):
                continue
            table, tried = _read(text, schema), schema
            if table is not None:
                exact = len(table) == self.count and all(_is_exact(c.chunk(0)) for c in table)
                return pa.Table.from_arrays(table.columns, schema=schema) if exact else None
        return None


def _read(text: pa.Buffer, schema: pa.Schema) -> pa.Table | None:
    try:
        table = pyarrow.json.open_json(  # read_json would start a thread each time.
            pa.BufferReader(text),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        ).read_all()
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return table.combine_chunks()


def _is_plain(kind: pa.DataType, in_list: bool = False) -> bool:
    if pa.types.is_struct(kind):
        return len(kind) > 0 and all(_is_plain(field.type, True) for field in kind)
    if pa.types.is_list(kind):
        return _is_plain(kind.value_type, True)
    if pa.types.is_null(kind):
        return not in_list
    return kind in (pa.string(), pa.int64(), pa.float64(), pa.bool_())


def _is_exact(array: pa.Array) -> bool:
    """Whether no integer can have been rounded, and no absent key taken for a null."""
    if pa.types.is_struct(array.type):
        return all(c.null_count == array.null_count and _is_exact(c) for c in array.flatten())
    if pa.types.is_list(array.type):
        return _is_exact(array.flatten())
    if pa.types.is_floating(array.type):
        values = pc.drop_null(array).to_numpy()
        negative_zero = np.signbit(values) & (values == 0)  # Or the integer -0.
        return bool((np.abs(values) < EXACT_IN_FLOAT).all() and not negative_zero.any())
    return True


def _parse(record: memoryview) -> Row | Malformed:
    """The standard parser also takes NaN, Infinity and a byte-order mark, and explains itself."""
    try:
        row: Row = _DECODER.decode(record)
        return row
    except ValueError, RecursionError:
        pass
    try:
        row = json.loads(str(record, "utf-8-sig"))
        json.dumps(row, ensure_ascii=False).encode()
        if isinstance(row, dict):
            return row
        reason = f"a record must be a JSON object, not {type(row).__name__}"
    except json.JSONDecodeError as error:
        reason = f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except UnicodeDecodeError:
        reason = wrong_encoding("utf-8")
    except UnicodeEncodeError:
        reason = "a string holds half of a surrogate pair, which is not text"
    except (ValueError, RecursionError) as error:
        reason = f"not valid JSON: {error}"
    return Malformed.of(reason, record)

"""The results of calls, and the ledger that says which call made which rows.

A call is known by the hash of its input (`key`) and its result by a random `id`. The id stays with
a result wherever it is copied, so that one result is never handed to two equal rows.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from prefect_chunks.engine.transform.returns import Shape
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.columns.arrays import table_from_rows, table_of, to_column
from prefect_chunks.storage.columns.notes import MIXED, NEGATIVE, WIDE, feature_of, noted, notes_of
from prefect_chunks.storage.columns.tables import concat, take, to_python

CALL = np.dtype([("key", "<u8", 2), ("id", "<u8"), ("rows", "<u4"), ("shape", "<u4")])


class Failure(msgspec.Struct):
    """An input row that was set aside."""

    place: str
    error: str
    input: str
    """The row, as JSON."""
    traceback: str = ""


class Ledger(msgspec.Struct):
    packed: bytes = b""
    shapes: list[Shape] = []
    failures: list[Failure] = []

    @classmethod
    def decode(cls, data: Any) -> "Ledger":
        return msgspec.msgpack.decode(data, type=cls)

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @property
    def calls(self) -> Any:
        return np.frombuffer(self.packed, CALL)


def row_indices(starts: Any, counts: Any) -> Any:
    """The ranges `start .. start + count`, end to end."""
    counts = counts.astype(np.int64)
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@dataclass
class Results:
    positions: Any
    """For each call, its place among the calls of its chunk."""
    calls: Any
    shapes: list[Shape]
    table: pa.Table
    """The returned columns: the rows of each call in turn."""

    @classmethod
    def new(
        cls,
        positions: Sequence[int],
        keys: Sequence[bytes],
        counts: Sequence[int],
        shapes: Sequence[Shape],
        table: pa.Table,
    ) -> "Results":
        numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
        calls = np.empty(len(positions), CALL)
        calls["key"] = np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2)
        calls["id"] = np.frombuffer(os.urandom(8 * len(calls)), "<u8")
        calls["rows"] = counts
        calls["shape"] = list(map(numbers.__getitem__, shapes)) if len(numbers) > 1 else 0
        return cls(np.array(positions, np.int64), calls, list(numbers), table)

    @classmethod
    def of_rows(cls, finished: Sequence[tuple[int, bytes, list[Row], Shape]]) -> "Results":
        positions, keys, rows, shapes = zip(*finished, strict=True)
        table = table_from_rows(list(chain.from_iterable(rows)))
        return cls.new(positions, keys, list(map(len, rows)), shapes, table)

    @classmethod
    def join(cls, many: Sequence["Results"]) -> "Results":
        """All the calls, in order of position."""
        if not many:
            return cls.new([], [], [], [], table_of([], 0))
        many = sorted(many, key=lambda results: results.positions[0])
        numbers: dict[Shape, int] = {}
        calls = np.concatenate([results.calls for results in many])
        calls["shape"] = np.concatenate(
            [
                np.array([numbers.setdefault(s, len(numbers)) for s in r.shapes])[r.calls["shape"]]
                for r in many
            ]
        )
        positions = np.concatenate([results.positions for results in many])
        joined = cls(positions, calls, list(numbers), concat([results.table for results in many]))
        order = np.argsort(positions)
        return cls(positions[order], calls[order], joined.shapes, joined.rows_of(order))

    def rows_of(self, indices: Any) -> pa.Table:
        counts = self.calls["rows"].astype(np.int64)
        return take(self.table, row_indices((np.cumsum(counts) - counts)[indices], counts[indices]))

    def ledger(self, failures: Sequence[Failure] = ()) -> bytes:
        return Ledger(self.calls.tobytes(), self.shapes, list(failures)).encode()

    @classmethod
    def stored(cls, ledger: Ledger, table: pa.Table, indices: Any, positions: Any) -> "Results":
        """The stored calls at ascending `indices`, with no trace of the rows they were kept with."""
        calls = ledger.calls[indices]
        used, calls["shape"] = np.unique(calls["shape"], return_inverse=True)
        shapes = [ledger.shapes[number] for number in used]
        present = set(table.column_names)
        names = dict.fromkeys(n for shape in shapes for n in shape.columns if n in present)
        table = cls(None, ledger.calls, [], table.select(list(names))).rows_of(indices)
        columns = [_afresh(field, table[field.name]) for field in table.schema]
        return cls(positions, calls, shapes, table_of(columns, int(calls["rows"].sum())))


def _afresh(field: pa.Field, column: pa.ChunkedArray) -> tuple[pa.Field, Any]:
    notes = {note for note in notes_of(field) if note[0] not in (WIDE, NEGATIVE)}
    if any(flag == MIXED for flag, _ in notes):
        return to_column(field.name, to_python(column, notes))
    return noted(field.name, field.type, notes, feature_of(field)), column

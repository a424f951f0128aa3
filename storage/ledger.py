"""The results of calls, and the ledger that says which call made which rows.

A call is known by the hash of its input (`key`) and its result by a random `id`. The id stays with
a result wherever it is copied, so that one result is never handed to two equal rows.
"""

import secrets
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from prefect_chunks.storage.checksums import FORMAT
from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.exact import concat_exact, with_json_lines, without_ranges
from prefect_chunks.storage.columns.hashes import ordinals
from prefect_chunks.storage.columns.tables import take
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import Section, StoredChunk

CALL = np.dtype(
    [
        ("key", "<u8", 2),
        ("id", "<u8"),
        ("origin", "<u4"),  # A hash of the whole input row, to choose among results of equal keys.
        ("inputs", "<u4"),
        ("rows", "<u4"),
        ("cost", "<f8"),
    ]
)
_USUAL = {"origin": 0, "inputs": 1, "rows": 1, "cost": 0}  # Not stored where every call has these.
_FORMAT_1_CALL = np.dtype([("key", "<u8", 2), ("id", "<u8"), ("rows", "<u4"), ("shape", "<u4")])
_MOST_FAMILIES = 16


class Shape(NamedTuple):
    """How a returned row joins the input row that it came from."""

    columns: tuple[str, ...]
    """The columns that the call returned."""
    echoed: tuple[str, ...] = ()
    """Those of them that came back in the function's argument, which `remove_columns` removes."""
    dropped: tuple[str, ...] | None = ()
    """The input columns that the call deleted. None if its result replaces the input."""
    regrouped: bool = False
    """Whether a batch came back with another number of rows, so that no input row is this one's."""

    def kept(self, remove: Collection[str]) -> list[str]:
        """The returned columns that reach the output."""
        return [name for name in self.columns if not (name in remove and name in self.echoed)]

    def passes(self, name: str, remove: Collection[str]) -> bool:
        """Whether the output still has this input column."""
        return self.dropped is not None and name not in self.dropped and name not in remove


class Failure(msgspec.Struct):
    """An input row that was set aside."""

    place: str
    error: str
    input: str
    """The row, as JSON."""
    traceback: str = ""
    step: str = ""


class _Encoded(msgspec.Struct, omit_defaults=True):
    calls: dict[str, bytes] = {}
    shapes: list[Shape] = []
    shape_of_row: bytes = b""
    reads: dict[int, dict[str, str]] = {}
    skipped: bytes = b""
    failures: list[Failure] = []
    exact: dict[str, bytes] = {}
    packed: bytes = b""
    """Format 1 has this in place of `calls` and `shape_of_row`."""


@dataclass
class Ledger:
    calls: Any = field(default_factory=lambda: np.empty(0, CALL))
    shapes: list[Shape] = field(default_factory=list)
    shape_of_row: Any = field(default_factory=lambda: np.empty(0, np.uint32))
    reads: dict[int, dict[str, str]] = field(default_factory=dict)
    """By id, the files that only this call depends on, with their digests."""
    skipped: Any = field(default_factory=lambda: np.empty(0, np.uint32))
    """The chunk's input rows that have no result. The calls cover the others, in order."""
    failures: list[Failure] = field(default_factory=list)
    exact: dict[str, bytes] = field(default_factory=dict)
    """The returned columns whose type in the output has changed some value, as JSON Lines."""

    def encode(self) -> bytes:
        calls = self.calls
        names = [n for n in CALL.names or () if n not in _USUAL or (calls[n] != _USUAL[n]).any()]
        encoded = _Encoded(
            {name: calls[name].tobytes() for name in names},
            self.shapes,
            self.shape_of_row.astype("<u4").tobytes() if len(self.shapes) > 1 else b"",
            self.reads,
            self.skipped.astype("<u4").tobytes(),
            self.failures,
            self.exact,
        )
        return msgspec.msgpack.encode(encoded)

    @classmethod
    def read(cls, saved: StoredChunk) -> Ledger:
        found = msgspec.msgpack.decode(saved.read(saved.section.ledger), type=_Encoded)
        calls = np.zeros(saved.section.calls, CALL)
        calls["inputs"] = calls["rows"] = 1
        for name, data in found.calls.items():
            calls[name] = np.frombuffer(data, CALL[name])
        shape_of_row: Any = np.frombuffer(found.shape_of_row, "<u4")
        if found.packed:
            old = np.frombuffer(found.packed, _FORMAT_1_CALL)
            calls[["key", "id", "rows"]] = old[["key", "id", "rows"]]
            shape_of_row = np.repeat(old["shape"], old["rows"])
        elif not found.shape_of_row:
            shape_of_row = np.zeros(calls["rows"].sum(), np.uint32)
        skipped = np.frombuffer(found.skipped, "<u4")
        rest = found.reads, skipped, found.failures, found.exact
        return cls(calls, found.shapes, shape_of_row, *rest)

    def section(
        self, key: str, fingerprint: str, inputs: int, reads: dict[str, str], number: int = 0
    ) -> Section:
        """The footer's entry for a chunk with this ledger."""
        families = np.unique(self.calls["id"] >> 32)
        return Section(
            key,
            fingerprint,
            inputs,
            len(self.calls),
            len(self.failures),
            format=FORMAT,
            reads=reads,
            row_reads=bool(self.reads),
            cost=float(self.calls["cost"].sum()),
            families=families.tolist() if len(families) <= _MOST_FAMILIES else None,
            number=number,
        )

    def called_rows(self) -> Any:
        """The numbers of the chunk's input rows that the calls were given, in order."""
        count = int(self.calls["inputs"].sum()) + len(self.skipped)
        return np.delete(np.arange(count), self.skipped)

    def parents(self) -> Any:
        """For each output row, the input row that it extends, or the first one of its batch."""
        inputs, rows = self.calls["inputs"].astype(np.int64), self.calls["rows"]
        offsets = ordinals(rows) * np.repeat(inputs == rows, rows)
        return self.called_rows()[np.repeat(np.cumsum(inputs) - inputs, rows) + offsets]


def readable_ledgers(chunks: Sequence[StoredChunk]) -> Iterator[Ledger]:
    """Each chunk's ledger. One that is damaged or gone is empty, so its calls are made again."""

    def read(saved: StoredChunk) -> Ledger:
        with suppress(DamageError, FileNotFoundError):
            return Ledger.read(saved)
        return Ledger()

    return ahead(read, chunks, max((saved.folder.readers for saved in chunks), default=0))


def new_ids(count: int) -> Any:
    """Consecutive ids from a random start. Their upper half, which they share, is their family."""
    return np.arange(count, dtype=np.uint64) + np.uint64(secrets.randbits(63))


def related(chunks: Iterable[StoredChunk], others: Iterable[StoredChunk]) -> list[StoredChunk]:
    """Those of `chunks` that may hold a result that one of `others` holds, by the footers alone."""
    theirs = [saved.section.families for saved in others if saved.section.calls]
    known = {family for families in theirs for family in families or ()}
    unlisted = None in theirs

    def may_share(families: list[int] | None) -> bool:
        return unlisted or families is None or not known.isdisjoint(families)

    return [s for s in chunks if theirs and s.section.calls and may_share(s.section.families)]


def rows_of(calls: Any, indices: Any) -> Any:
    """The numbers of the output rows that the calls at `indices` made."""
    counts = calls["rows"].astype(np.int64)
    starts = (np.cumsum(counts) - counts)[indices]
    return np.repeat(starts, counts[indices]) + ordinals(counts[indices])


@dataclass
class Results:
    positions: Any
    """For each call, its place among the calls of its chunk."""
    ledger: Ledger
    table: pa.Table
    """The returned columns: the rows of each call in turn."""

    def select(self, indices: Any) -> Results:
        """The calls at `indices`, with no trace of the rows that they were stored beside."""
        old = self.ledger
        calls, rows = old.calls[indices], rows_of(old.calls, indices)
        used, shape_of_row = np.unique(old.shape_of_row[rows], return_inverse=True)
        shapes = [old.shapes[number] for number in used] or old.shapes[:1]
        present = set(self.table.column_names)
        names = dict.fromkeys(n for shape in shapes for n in shape.columns if n in present)
        table = take(self.table.select(list(names)), rows) if names else table_of([], len(rows))
        ids = calls["id"].tolist() if old.reads else []
        reads = {id: old.reads[id] for id in ids if id in old.reads}
        ledger = Ledger(calls, shapes, shape_of_row, reads)
        return Results(self.positions[indices], ledger, without_ranges(table))

    @classmethod
    def read(cls, saved: StoredChunk, cache: str | None = None) -> Results:
        """All of a stored chunk. `cache` is a local folder that keeps a download for others."""
        ledger = Ledger.read(saved)
        return cls(
            np.arange(len(ledger.calls)), ledger, with_json_lines(saved.mapped(cache), ledger.exact)
        )

    @classmethod
    def join(cls, many: Sequence[Results], is_last: bool) -> Results:
        """All the calls, in order of position. No value is widened to fit another."""
        if not many:
            return cls(np.empty(0, np.int64), Ledger(), table_of([], 0))
        many = sorted(many, key=lambda results: results.positions[0])
        numbers: dict[Shape, int] = {}
        shape_of_row = []
        for ledger in (results.ledger for results in many):
            renumbered = [numbers.setdefault(shape, len(numbers)) for shape in ledger.shapes]
            shape_of_row.append(np.array(renumbered, np.uint32)[ledger.shape_of_row])
        joined = cls(
            np.concatenate([results.positions for results in many]).astype(np.int64),
            Ledger(
                np.concatenate([results.ledger.calls for results in many]),
                list(numbers),
                np.concatenate(shape_of_row),
                {id: reads for results in many for id, reads in results.ledger.reads.items()},
            ),
            concat_exact([results.table for results in many], is_last),
        )
        in_order = (np.diff(joined.positions) > 0).all()
        return joined if in_order else joined.select(np.argsort(joined.positions))

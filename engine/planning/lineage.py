"""Which source rows the output rows of a version, and the calls behind them, were made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prefect_chunks.storage.columns.hashes import ordinals
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.versions import Manifest

CLAIM = np.dtype([("source", "<u8"), ("result", "<u8")])
"""The id of a source row that has gone, and that of a result which was made from it."""


@dataclass
class Lineage:
    """Output row `n` was made from the source rows `ids[starts[n] : stops[n]]`."""

    ids: Any
    starts: Any
    stops: Any

    def count(self, marked: Any) -> Any:
        """For each output row, how many of its source rows are marked."""
        sums = np.append(0, np.cumsum(marked))
        return sums[self.stops] - sums[self.starts]

    def encode(self) -> bytes:
        arrays = self.ids.astype("<u8"), self.starts.astype("<u4"), self.stops.astype("<u4")
        return msgspec.msgpack.encode({"sources": [array.tobytes() for array in arrays]})

    @classmethod
    def read(cls, saved: StoredChunk) -> Lineage:
        arrays = msgspec.msgpack.decode(saved.read(saved.section.ledger))["sources"]
        return cls(*map(np.frombuffer, arrays, ("<u8", "<u4", "<u4"), strict=True))

    def select(self, rows: Any) -> Lineage:
        """For these output rows alone, of which there is at least one."""
        starts, stops = self.starts[rows], self.stops[rows]
        first = starts.min()
        return Lineage(self.ids[first : stops.max()], starts - first, stops - first)

    @classmethod
    def join(cls, many: Sequence[Lineage]) -> Lineage:
        offsets = np.cumsum([0, *(len(own.ids) for own in many)])
        shifted = [
            (o.ids, o.starts + at, o.stops + at) for o, at in zip(many, offsets, strict=False)
        ]
        return cls(*map(np.concatenate, zip(*shifted, strict=True)))


class Trace(NamedTuple):
    lineage: Lineage
    failed: Any
    """The numbers of the source rows behind failed calls."""
    claims: dict[str, Any]
    """By the fingerprint of each step."""


def trace(folder: Folder, head: Manifest, ids: Any, gone: Any) -> Trace:
    """Follow a version's source rows, which have these `ids`, through its steps."""
    starts, stops = np.arange(len(ids)), np.arange(len(ids)) + 1
    failed, claims, staying = [], {}, np.append(0, np.cumsum(~gone))
    for step in head.by_step(folder):
        chunks = [saved for saved in step if not saved.section.appended]
        firsts, lasts, own, offset = [], [], [], 0
        for saved, ledger in zip(chunks, ahead(Ledger.read, chunks, folder.readers), strict=True):
            called = offset + np.delete(np.arange(saved.section.inputs), ledger.skipped)
            first, last = _inputs_of_rows(ledger, called)
            firsts.append(first)
            lasts.append(last)
            failed.append(starts[offset + ledger.skipped.astype(np.int64)])
            ends = np.cumsum(inputs := ledger.calls["inputs"].astype(np.int64))
            start, stop = starts[called[ends - inputs]], stops[called[ends - 1]]
            has_gone = staying[start] == staying[stop]  # All of the source rows behind the call.
            pairs = ids[start[has_gone]], ledger.calls["id"][has_gone]
            own.append(np.rec.fromarrays(pairs, CLAIM))
            offset += saved.section.inputs
        claims[chunks[0].section.fingerprint] = np.concatenate(own)
        starts, stops = starts[np.concatenate(firsts)], stops[np.concatenate(lasts)]
    return Trace(Lineage(ids, starts, stops), np.unique(np.concatenate(failed)), claims)


def _inputs_of_rows(ledger: Ledger, called: Any) -> tuple[Any, Any]:
    """For each output row of a chunk, the first and the last `called` row that it may come from."""
    if not len(ledger.calls):  # A job without a function copies its rows.
        return called, called
    inputs, rows = ledger.calls["inputs"].astype(np.int64), ledger.calls["rows"]
    lined_up = np.repeat(inputs == rows, rows)
    first = np.repeat(np.cumsum(inputs) - inputs, rows) + np.where(lined_up, ordinals(rows), 0)
    return called[first], called[np.where(lined_up, first, first + np.repeat(inputs, rows) - 1)]

"""Matching the calls that a step needs with results that are stored. Each result is used once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.storage.ledger import readable_ledgers, related
from prefect_chunks.storage.parts import StoredChunk

IsCurrent = Callable[[StoredChunk, dict[str, str]], bool]
"""Whether a call of this chunk still holds, given the digests of its own files."""
_NONE = -1


@dataclass(frozen=True, repr=False)
class Hit:
    """Stored calls that a chunk uses in place of calling."""

    saved: StoredChunk
    indices: Any
    """Their places in that chunk's ledger, ascending."""
    positions: Any
    """Their places among the calls of this chunk."""
    keying: Keying
    """How their keys were made."""


class _Queues:
    """For each key, the places that have it, to be handed out in order."""

    def __init__(self, keys: Any, places: Any) -> None:
        order = np.argsort(keys, kind="stable")
        self._keys, self._places = keys[order], places[order]
        self._taken = np.zeros(len(keys), np.uint32)  # Counted at the first of some equal keys.

    def take(self, keys: Any) -> Any:
        """The next place for each key, or `_NONE`."""
        order = np.argsort(keys, kind="stable")
        keys = keys[order]
        first, end = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        known = np.flatnonzero(first < end)
        earlier = known - np.searchsorted(keys, keys[known])
        at = first[known] + self._taken[first[known]] + earlier
        known, at = known[at < end[known]], at[at < end[known]]
        np.add.at(self._taken, first[known], 1)
        places = np.full(len(keys), _NONE, np.int64)
        places[order[known]] = self._places[at]
        return places


def _with_origins(keys: Any, origins: Any) -> Any:
    return keys ^ origins.astype(np.uint64)


class Index:
    """The results in `chunks`, earlier ones first, less those that are in use, withheld or stale.

    It holds half of each key, which the chunk that reads a result compares in full.
    """

    def __init__(
        self,
        chunks: Sequence[StoredChunk],
        in_use: Sequence[StoredChunk],
        withheld: Any,
        is_current: IsCurrent,
    ) -> None:
        self._chunks = [saved for saved in chunks if saved.section.calls]
        self._starts = np.cumsum([0, *(saved.section.calls for saved in self._chunks)])
        total = int(self._starts[-1])
        self._keys, self._origins = np.zeros(total, np.uint64), np.zeros(total, np.uint32)
        ids, self._free = np.zeros(total, np.uint64), np.zeros(total, bool)
        ledgers = readable_ledgers(self._chunks)
        for saved, start, ledger in zip(self._chunks, self._starts, ledgers, strict=False):
            calls, span = ledger.calls, slice(start, start + len(ledger.calls))
            self._keys[span], self._origins[span] = calls["key"][:, 0], calls["origin"]
            stale = [id for id, reads in ledger.reads.items() if not is_current(saved, reads)]
            ids[span] = calls["id"]
            self._free[span] = ~np.isin(calls["id"], np.array(stale, np.uint64))

        order = np.argsort(ids, kind="stable")
        ids = ids[order]
        self._free[order[1:][ids[1:] == ids[:-1]]] = False  # A result that was copied counts once.
        taken = (ledger.calls["id"] for ledger in readable_ledgers(related(in_use, self._chunks)))
        for some in chain([withheld], taken) if total else ():
            at = np.minimum(np.searchsorted(ids, some), total - 1)
            self._free[order[at[ids[at] == some]]] = False
        self.left = int(self._free.sum())

    def _queues(self, keys: Any) -> _Queues:
        places = np.flatnonzero(self._free)
        return _Queues(keys[places], places.astype(np.min_scalar_type(len(keys))))

    def _take(self, queues: _Queues, keys: Any, wanted: Any, places: Any) -> None:
        positions = np.flatnonzero(wanted)
        found = queues.take(keys[positions])
        positions, found = positions[found != _NONE], found[found != _NONE]
        places[positions], wanted[positions], self._free[found] = found, False, False
        self.left -= len(found)

    def match(self, chunks: Iterable[tuple[Any, Any, Any]], keying: Keying) -> list[list[Hit]]:
        """The hits of chunks that are each given as its calls' keys, origins and which are wanted.

        The last is cleared where there is a hit. Rows that had a result get it back first, in all
        chunks, so that a new row with the same key cannot take it.
        """
        same_rows, found = self._queues(_with_origins(self._keys, self._origins)), []
        for keys, origins, wanted in chunks:
            places = np.full(len(keys), _NONE, np.int64)
            self._take(same_rows, _with_origins(keys, origins), wanted, places)
            found.append((keys, wanted, places))
        del same_rows
        same_keys = self._queues(self._keys)
        for chunk in found:
            self._take(same_keys, *chunk)
        return [self._hits(places, keying) for _, _, places in found]

    def unused_origins(self) -> Any:
        return self._origins[self._free]

    def _hits(self, places: Any, keying: Keying) -> list[Hit]:
        positions = np.flatnonzero(places != _NONE)
        positions = positions[np.argsort(places[positions])].astype(np.uint32)
        places = places[positions]
        bounds = np.searchsorted(places, self._starts)
        hits = []
        for number in np.flatnonzero(np.diff(bounds)):
            span = slice(bounds[number], bounds[number + 1])
            indices = (places[span] - self._starts[number]).astype(np.uint32)
            hits.append(Hit(self._chunks[number], indices, positions[span], keying))
        return hits

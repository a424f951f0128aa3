"""Matching the calls that a run needs with results that are stored. Each result is used once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefect_chunks.engine.ledger import CALL, Ledger
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import Saved


@dataclass(frozen=True)
class Loan:
    """Stored calls that a chunk may use instead of calling."""

    holder: Saved
    indices: Any
    """Their places in the holder's ledger, ascending."""
    positions: Any
    """Their places among the calls of the chunk."""


def _calls(saved: Saved) -> Any:
    with suppress(DamageError, FileNotFoundError):
        return Ledger.decode(saved.read(saved.section.ledger)).calls
    return np.empty(0, CALL)


def _ledgers(holders: Sequence[Saved]) -> Iterator[Any]:
    return ahead(_calls, holders, max((saved.folder.readers for saved in holders), default=0))


class Index:
    """The results in `holders` that no chunk in `used` holds too.

    It keeps 13 bytes a call: half of the key, which the borrower checks in full, and a place.
    """

    def __init__(self, holders: Iterable[Saved], used: Iterable[Saved] = ()) -> None:
        self._holders = [saved for saved in holders if saved.section.calls]
        self._starts = np.cumsum([0, *(saved.section.calls for saved in self._holders)])
        total = int(self._starts[-1])
        keys, ids = np.zeros(total, np.uint64), np.zeros(total, np.uint64)
        for start, calls in zip(self._starts, _ledgers(self._holders), strict=False):
            keys[start : start + len(calls)] = calls["key"][:, 0]
            ids[start : start + len(calls)] = calls["id"]

        places: Any = np.argsort(ids, kind="stable").astype(
            np.uint32 if total < 2**32 else np.int64
        )
        ids.sort()
        free = np.ones(total, bool)
        free[1:] = ids[1:] != ids[:-1]  # A result that was copied counts once.
        for calls in _ledgers([saved for saved in used if total and saved.section.calls]):
            at = np.minimum(np.searchsorted(ids, calls["id"]), total - 1)
            free[at[ids[at] == calls["id"]]] = False
        del ids
        places = places[free]
        places.sort()
        keys = keys[places]
        self._places = places[np.argsort(keys, kind="stable")]
        keys.sort()
        self._keys = keys
        self._lent = np.zeros(len(keys), places.dtype)
        """At the first of some equal keys, how many of their results have gone."""
        self.left = len(keys)

    def lend(self, packed_keys: bytes, wanted: Any = None) -> list[Loan]:
        """Results for as many of a chunk's calls as have one; or only for those `wanted`."""
        keys = np.frombuffer(packed_keys, "<u8")[::2]
        positions = np.arange(len(keys)) if wanted is None else np.flatnonzero(wanted)
        positions = positions[np.argsort(keys[positions], kind="stable")]
        keys = keys[positions]
        first, end = (np.searchsorted(self._keys, keys, side) for side in ("left", "right"))
        known = first < end
        positions, keys, first, end = positions[known], keys[known], first[known], end[known]
        at = first + self._lent[first] + np.arange(len(keys)) - np.searchsorted(keys, keys)
        found = at < end
        np.add.at(self._lent, first[found], 1)
        self.left -= int(found.sum())

        places = self._places[at[found]]
        order = np.argsort(places)
        places, positions = places[order], positions[found][order].astype(np.uint32)
        bounds = np.searchsorted(places, self._starts)
        return [
            Loan(
                self._holders[number],
                (places[bounds[number] : bounds[number + 1]] - self._starts[number]).astype(
                    np.uint32
                ),
                positions[bounds[number] : bounds[number + 1]],
            )
            for number in np.flatnonzero(np.diff(bounds))
        ]

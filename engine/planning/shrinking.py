"""The guard against a source that has lost most of its rows.

A file has lost as many rows as it is shorter, so edits count for nothing. Rows that are now found in
another file have moved. The source is read for this only if the run would otherwise be refused.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from prefect_chunks.engine.planning.origins import (
    Origin,
    Origins,
    by_row,
    matched,
    numbered,
    recorded,
    stored_hashes,
)
from prefect_chunks.storage.errors import DamageError, SourceError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.versions import Manifest


def refuse_shrinking(folder: Folder, head: Manifest, today: Origins) -> None:
    before, rows = head.total("inputs"), sum(piece.rows for piece in today.pieces)
    earlier = recorded(folder, head)
    gone = before - rows if earlier is None else _rows_gone(folder, head, earlier, today)
    if 2 * gone > before:
        raise SourceError(
            f"The source has {rows:,} rows, and {gone:,} of the {before:,} that the published "
            "version was made from have gone. Nothing was changed. To keep their output and add "
            "the new rows, pass append=True. If they are meant to go, or are only saved in another "
            "format now, pass force=True: rows that have a result keep it."
        )


def _lost(earlier: Sequence[Origin], now: Sequence[Origin]) -> Counter[str]:
    """By file, how many rows fewer it has."""
    lost = Counter[str]()
    for piece in earlier:
        lost[piece.file] += piece.rows
    for piece in now:
        lost[piece.file] -= piece.rows
    return +lost


def _rows_gone(folder: Folder, head: Manifest, earlier: list[Origin], today: Origins) -> int:
    """Up to half of the earlier rows, this may be too high."""
    if 2 * (most := _lost(earlier, today.pieces).total()) <= head.total("inputs"):
        return most
    old, new = ([p.document or p.content for p in own] for own in (earlier, today.pieces))
    stays, is_known = matched(old, new), matched(new, old)
    numbers = np.flatnonzero(~is_known).tolist()
    left = [piece for piece, same in zip(earlier, stays, strict=True) if not same]
    lost = _lost(left, [today.pieces[number] for number in numbers])
    if 2 * lost.total() <= head.total("inputs") or not numbers:
        return lost.total()
    with suppress(DamageError, FileNotFoundError):
        hashes, leaders = stored_hashes(folder, head)
        now = np.frombuffer(b"".join(today.hashed(numbers)), "<u8").astype(np.uint32)
        asked = np.flatnonzero(by_row(earlier, ~stays) & (leaders == np.arange(len(leaders))))
        found = asked[np.isin(numbered(hashes[asked]), numbered(now))]
        moved = np.isin(leaders, found)  # A batch goes where its first row goes.
        ends = np.cumsum([piece.rows for piece in earlier])
        for piece, own in zip(earlier, np.split(moved, ends), strict=False):
            lost[piece.file] -= int(own.sum())
    return (+lost).total()

"""`append`: published rows whose input has gone stay, ahead of today's rows.

A source row is known by its file's name and its content. An appended chunk holds output rows with
the ids of the source rows behind them, so when those come back, today's rows take their place.
Appended rows cannot be computed again, so whatever would lose them is refused without `force`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.planning.lineage import CLAIM, Lineage, trace
from prefect_chunks.engine.planning.origins import (
    Origin,
    Origins,
    by_row,
    files_of,
    hashes_of,
    matched,
    numbered,
    place_ids,
    recorded,
    row_ids,
    stored_hashes,
)
from prefect_chunks.engine.planning.store import ResultStore
from prefect_chunks.storage.columns.hashes import mixed
from prefect_chunks.storage.errors import DamageError, SourceError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.parts import Recipe, StoredChunk
from prefect_chunks.storage.versions import Manifest

_MOST_MISMATCHES = 0.001  # Expected, where rows can be told apart only by half a hash.


@dataclass(repr=False)
class Staying:
    """Rows of a published chunk whose input has gone."""

    shown: list[StoredChunk]
    """The chunk as readers see it: after `features`, and with the bytes of its media."""
    recipe: Recipe
    rows: Any = None
    """None for an appended chunk that stays as it is."""
    lineage: Lineage | None = None

    @property
    def count(self) -> int:
        return self.shown[0].section.rows if self.rows is None else len(self.rows)


@dataclass(repr=False)
class Appended:
    staying: list[Staying] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    claims: dict[str, Any] = field(default_factory=dict)
    """By a step's fingerprint, the results of source rows that have gone."""
    present: Any = ()
    """The ids of today's source rows."""

    @property
    def withheld(self) -> Any:
        """The ids of the results that wait for their own rows, so that no new row repeats a sample."""
        claims = np.concatenate([np.empty(0, CLAIM), *self.claims.values()])
        return claims["result"][~np.isin(claims["source"], self.present)]

    def claims_to_keep(self, store: ResultStore, todays: Collection[str]) -> dict[str, bytes]:
        """Those whose results may still be stored. `todays` are the fingerprints of the steps."""
        kept = {}
        for fingerprint, claims in self.claims.items():
            stored = store.everything(fingerprint) if fingerprint in todays else []
            families = [saved.section.families for saved in stored]
            if families and None not in families:
                listed = [family for own in families for family in own or ()]
                claims = claims[np.isin(claims["result"] >> 32, listed)]
            if len(claims) and store.has_results(fingerprint):
                kept[fingerprint] = claims.tobytes()
        return kept


def recipe_of(folder: Folder, head: Manifest) -> Recipe:
    """The code that made a version's rows, other than the appended ones."""
    steps = ([s.section for s in own if not s.section.appended] for own in head.by_step(folder))
    return [(own[0].fingerprint, {k: v for s in own for k, v in s.reads.items()}) for own in steps]


def find_appended(
    job: Job, today: Origins, claims: Mapping[str, bytes], intact: set[str], force: bool
) -> Appended:
    """Hash today's rows, and find the published rows that are not made from them."""
    folder, head, found = job.folder, job.history.head, Appended()
    if not force and job.history.number != (head.version if head else 0):
        raise _damaged(f"The manifest of version {job.history.number} of {folder}")
    earlier = recorded(folder, head) if head else []
    today.keep_names(earlier or [])
    today.hash_rows(earlier or [])
    if head is None:
        return found
    if earlier is None and not force:
        raise UsageError(
            f"Version {head.version} of {folder} has no record of its input, so append cannot tell "
            "which rows have gone. Nothing was changed. Run once on that version's input, with "
            "append=True and force=True. That keeps only the rows that were appended before."
        )
    ids = row_ids(today.pieces)
    before = _earlier_ids(folder, head, earlier or [], today.pieces, ids, force)
    is_new, places = ~np.isin(ids, before), place_ids(today.pieces)
    arrived, present = np.sort(np.append(ids[is_new], places[is_new])), np.append(ids, places)
    found.present = present
    for fingerprint, data in claims.items():  # A row that the version has again has a result in it.
        own = np.frombuffer(data, CLAIM)
        found.claims[fingerprint] = own[~np.isin(own["source"], before)]

    for saved in (saved for saved in head.saved(folder) if saved.section.appended):
        try:
            found.staying += _still_gone(saved, present, arrived, saved.name in intact)
        except DamageError, FileNotFoundError:
            if not force:
                raise _damaged(folder.place(saved.name)) from None
    if (gone := ~np.isin(before, ids)).any():
        try:
            _add_newly_gone(found, folder, head, before, gone, intact, force)
        except DamageError, FileNotFoundError:
            if not force:
                raise _damaged(f"A file of version {head.version} of {folder}") from None
    return found


def require_same_splits(appended: Appended, chunks: Sequence[Chunk]) -> None:
    kinds = {bool(staying.shown[0].section.split) for staying in appended.staying}
    if len(kinds | {bool(chunk.split) for chunk in chunks if chunk.rows}) > 1:
        raise SourceError(
            "Rows with splits and rows without cannot be appended to each other. Nothing was "
            "changed. Give every run at least two splits, or choose another output."
        )


def _damaged(what: str) -> DamageError:
    return DamageError(
        f"{what} is damaged or missing, and rows whose input has gone cannot be computed again. "
        "Nothing was changed. `prefect-chunks verify` names the file: restore it from a copy, or "
        "pass append=True and force=True to go on without those rows."
    )


def _earlier_ids(
    folder: Folder, head: Manifest, earlier: list[Origin], now: list[Origin], ids: Any, force: bool
) -> Any:
    """The ids of a version's source rows. If it did not append, they only tell which have gone."""
    known = {piece.content: piece.hashes for piece in now}
    for piece in earlier:
        piece.hashes = piece.hashes or known.get(piece.content, b"")
    if all(piece.is_hashed for piece in earlier):
        return row_ids(earlier)

    # The ledgers have half of each row's hash. That finds it among the changed pieces of its file.
    old, new = ([(piece.file, piece.content) for piece in own] for own in (earlier, now))
    changed, fresh = by_row(earlier, ~matched(old, new)), by_row(now, ~matched(new, old))
    files, files_now = files_of(earlier), files_of(now)
    halves, leaders = stored_hashes(folder, head)
    asked = np.flatnonzero(changed & np.isin(files, files_now[fresh]))
    keys = numbered(mixed(files[asked], halves[asked]))
    keys_now = numbered(mixed(files_now[fresh], hashes_of(now)[fresh].astype(np.uint32)))
    present = np.isin(keys, keys_now)
    has_own_hash = (leaders[asked] == asked) | ((leaders[asked] < 0) & bool(head.total("calls")))
    mismatches = int((~present).sum()) * int((~np.isin(keys_now, keys)).sum()) / 2**32
    if not has_own_hash.all() or mismatches > _MOST_MISMATCHES:
        if not force:
            name = by_row(earlier, np.arange(len(earlier)))[asked[0]]
            raise SourceError(
                f"{earlier[name].file or 'The source'} has changed since version {head.version}, "
                "which did not append, so it is unknown which of its rows have gone. Nothing was "
                "changed. Run with append=True on the input as it was, or add force=True to let "
                "today's rows replace those of the files that changed."
            )
        present[:] = True
    changed[asked[present]] = False
    before = np.full(len(files), ids[0] if len(ids) else 0, np.uint64)
    before[changed] = place_ids(earlier)[changed]
    return before


def _still_gone(saved: StoredChunk, ids: Any, arrived: Any, is_intact: bool) -> Iterator[Staying]:
    """An appended chunk, less the rows whose input has come back."""
    if not is_intact:
        saved.fetch()
    lineage = Lineage.read(saved) if len(arrived) else None
    if lineage is None or not _among(lineage.ids, arrived).any():
        yield Staying([saved], saved.section.appended)
    elif len(rows := np.flatnonzero(lineage.count(~np.isin(lineage.ids, ids)))):
        yield Staying([saved], saved.section.appended, rows, lineage.select(rows))


def _among(values: Any, ordered: Any) -> Any:
    return ordered[np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)] == values


def _add_newly_gone(
    found: Appended,
    folder: Folder,
    head: Manifest,
    ids: Any,
    gone: Any,
    intact: set[str],
    force: bool,
) -> None:
    lineage, failed, claims = trace(folder, head, ids, gone)
    for fingerprint, own in claims.items():
        found.claims[fingerprint] = np.append(found.claims.get(fingerprint, own[:0]), own)
    counts, recipe = lineage.count(gone), recipe_of(folder, head)
    if repeated := int(((counts > 0) & (counts < lineage.stops - lineage.starts)).sum()):
        found.notices.append(
            f"{repeated:,} rows come from batches that changed their number of rows, and only some "
            "of whose input has gone. They all stay, so rows of the remaining input may be there "
            "twice. A function of one row, which may return several, has no such overlap."
        )
    if lost := int(gone[failed].sum()):
        found.notices.append(
            f"{lost:,} rows that were set aside have left the input, and have no output. "
            f"load_errors has them while version {head.version} is kept."
        )
    chunks: dict[str, list[StoredChunk]] = defaultdict(list)
    for saved in head.saved(folder):
        if not saved.section.appended:
            chunks[saved.section.key].append(saved)
    first = 0
    for shown in chunks.values():
        size = sum(saved.section.rows for saved in shown)
        rows = np.flatnonzero(counts[first : first + size])
        if len(rows) and (shown[0].name in intact or _is_whole(shown, force)):
            found.staying.append(Staying(shown, recipe, rows, lineage.select(first + rows)))
        first += size


def _is_whole(chunks: Sequence[StoredChunk], force: bool) -> bool:
    try:
        for saved in chunks:
            saved.read(saved.section.data)
    except DamageError, FileNotFoundError:
        if not force:
            raise
        return False
    return True

"""One step's plan: which chunks are stored whole, and which calls of the others have a result."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import takewhile
from typing import Any

import numpy as np

from prefect_chunks.engine.chunks.blocks import call_count, keys_of_chunk
from prefect_chunks.engine.chunks.index import Hit, Index, IsCurrent
from prefect_chunks.engine.chunks.model import OPENING, Chunk, first_indices
from prefect_chunks.engine.execution.executor import Executor
from prefect_chunks.engine.fingerprint.digests import ABSENT
from prefect_chunks.engine.fingerprint.reads import is_made
from prefect_chunks.engine.planning.history import StepHistory
from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.store import ResultStore
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.ledger import readable_ledgers, related
from prefect_chunks.storage.parallel import lots_of
from prefect_chunks.storage.parts import StoredChunk

_BYTES_A_WORKER, _MOST_CHUNKS = 128 << 20, 500  # Of the chunks that are keyed at one time.


@dataclass(repr=False)
class StepPlan:
    identity: Identity
    chunks: list[Chunk]
    indices: list[int]
    """By chunk, how many rows come before it."""
    keys: list[str]
    """By chunk: names its content and all that is done to it."""
    stored: dict[int, StoredChunk] = field(default_factory=dict)
    hits: dict[int, list[Hit]] = field(default_factory=dict)
    reads: dict[str, str] = field(default_factory=dict)
    """What the stored results depend on."""
    accepted: int = 0
    """How many of the hits other code made."""
    repeats_rows: bool = False
    """Whether batches are called again whose rows stored batches have."""

    def key(self, number: int) -> str:
        """The key of a chunk's task."""
        return f"{number}-{self.keys[number]}"

    @property
    def todo(self) -> list[int]:
        return [number for number in range(len(self.chunks)) if number not in self.stored]

    @property
    def calls(self) -> int:
        """Those that are left to make."""
        if not self.identity.step.functions:
            return 0
        return (
            sum(call_count(self.chunks[n], self.identity.keying) for n in self.todo) - self._found
        )

    @property
    def calls_reused(self) -> int:
        return self._found + sum(saved.section.calls for saved in self.stored.values())

    @property
    def _found(self) -> int:
        return sum(len(hit.indices) for hits in self.hits.values() for hit in hits)


def find_stored(
    identity: Identity,
    chunks: list[Chunk],
    form: Any,
    store: ResultStore,
    history: StepHistory,
    withheld: Any,
) -> StepPlan:
    """A plan with the chunks that need no work.

    `form` is what else shapes a stored chunk, and `withheld` the ids of results that are not to be used.
    """
    indices = first_indices(chunks)
    keying, seen, keys = identity.keying, Counter[str](), []
    form = (form, keying.outputs) if keying.outputs else form
    if identity.step.in_order:
        form = digest(form, [chunk.content for chunk in chunks])
    for chunk, index in zip(chunks, indices, strict=True):
        batches = [rows for _, rows in chunk.runs] if keying.batch_size else []
        content = digest(chunk.content, batches, index if keying.with_indices else 0)
        seen[content] += 1  # Equal chunks are told apart by their order.
        keys.append(digest(identity.fingerprint, keying.columns, form, content, seen[content]))
    current = [s for s in store.chunks(identity.fingerprint) if _is_current(s, identity)]
    whole = {s.section.key: s for s in reversed(current) if not s.section.errors}
    if _has_accepted_published(identity, store, history):  # Those win, which only `look_up` sees.
        whole = {key: saved for key, saved in whole.items() if store.is_published(saved)}
    stored = {number: whole[key] for number, key in enumerate(keys) if key in whole}
    holds = _row_files_hold(identity, store, history)
    unusable = set(_unusable(list(stored.values()), holds, store, withheld))
    plan = StepPlan(identity, chunks, indices, keys)
    plan.stored = {number: saved for number, saved in stored.items() if id(saved) not in unusable}
    if identity.step.in_order and plan.todo:  # Only calls can rebuild what the step carries.
        plan.stored = {}
    plan.reads = reads_of(current, identity)
    return plan


def _has_accepted_published(identity: Identity, store: ResultStore, history: StepHistory) -> bool:
    return any(
        acceptance.covers(saved.section, identity) and not _is_own(saved, identity)
        for acceptance in history.accepted.get(identity.fingerprint, ())
        for saved in store.published
    )


def _is_current(saved: StoredChunk, identity: Identity) -> bool:
    return not identity.changed(identity.counted(saved.section.reads))


def _row_files_hold(identity: Identity, store: ResultStore, history: StepHistory) -> IsCurrent:
    """A file that a call made counts only if another call of the step may have written over it.

    The latest results are not checked, so a later step or the user may change or delete their files.
    """
    records = [*history.of(identity), *history.of(identity, trials=True)]

    @cache
    def has_gone_back() -> bool:
        """Whether other code has made calls that were not published."""
        recent = (s for own in {r.fingerprint for r in records} for s in store.recent(own))
        return any(not (store.is_published(s) or _is_own(s, identity)) for s in recent)

    def holds(saved: StoredChunk, reads: dict[str, str]) -> bool:
        made = {name: held for name, held in reads.items() if is_made(name)}
        if identity.changed({name: reads[name] for name in reads.keys() - made.keys()}):
            return False
        if made and (store.is_published(saved) or store.is_pending(saved)) and not has_gone_back():
            return True
        return all(identity.digest_of(name) == ABSENT for name in identity.changed(made))

    return holds


def reads_of(chunks: Sequence[StoredChunk], identity: Identity) -> dict[str, str]:
    names = {name for saved in chunks for name in identity.counted(saved.section.reads)}
    # Tables are hashed only here, since a worker that did so would hold up the others' writes.
    names |= set() if identity.pinned else identity.digests.scope.tables()
    return {name: identity.digest_of(name) for name in sorted(names)}


def _unusable(
    chunks: list[StoredChunk], holds: IsCurrent, store: ResultStore, withheld: Any
) -> Iterator[int]:
    """The `id` of each chunk with a result that is stale, withheld, or in another of the chunks.

    Chunks that were published together share no result, so as a rule no ledger is read.
    """
    with_files = [saved for saved in chunks if saved.section.row_reads]
    for saved, ledger in zip(with_files, readable_ledgers(with_files), strict=True):
        if not ledger.reads or not all(holds(saved, reads) for reads in ledger.reads.values()):
            yield id(saved)

    discarded = set(np.unique(withheld >> 32).tolist())
    counts = Counter(family for s in chunks for family in s.section.families or ())
    unlisted = any(s.section.families is None for s in chunks)

    def is_doubtful(saved: StoredChunk) -> bool:
        families = saved.section.families
        if discarded and (families is None or not discarded.isdisjoint(families)):
            return True
        shares = unlisted or any(counts[family] > 1 for family in families or ())
        return shares and not store.is_published(saved)

    involved = related(chunks, list(filter(is_doubtful, chunks)))
    involved.sort(key=lambda saved: not store.is_published(saved))
    ids = [withheld, *(ledger.calls["id"].copy() for ledger in readable_ledgers(involved))]
    is_first = np.zeros(sum(map(len, ids)), bool)
    is_first[np.unique(np.concatenate(ids), return_index=True)[1]] = True
    by_chunk = np.split(is_first, np.cumsum(list(map(len, ids))))[1:]
    yield from (id(saved) for saved, own in zip(involved, by_chunk, strict=False) if not own.all())


def look_up(
    plan: StepPlan,
    store: ResultStore,
    history: StepHistory,
    withheld: Any,
    executor: Executor,
    readable: Callable[[Chunk], Chunk],
) -> None:
    """Find the stored results for the calls of the chunks that are not stored whole."""
    identity, in_use = plan.identity, list(plan.stored.values())
    candidates = _candidates(plan, store, history)
    plan.reads = plan.reads | reads_of([s for some in candidates.values() for s in some], identity)
    wanted = {n: np.ones(call_count(plan.chunks[n], identity.keying), bool) for n in plan.todo}
    row_origins: dict[int, Any] = {}

    def keyed(index: Index, keying: Keying) -> Iterator[tuple[Any, Any, Any]]:
        """Chunks are read only while there are results left to match."""
        for lot, size in takewhile(lambda _: index.left, in_lots(plan, plan.todo, executor)):
            jobs = [(readable(plan.chunks[n]), plan.indices[n]) for n in lot]
            results = executor.map(partial(keys_of_chunk, keying, executor.cache), jobs, size)
            for n, keys in zip(lot, results, strict=True):
                row_origins[n] = keys.row_origins
                yield keys.keys, keys.origins, wanted[n]

    for keying in sorted(candidates, key=lambda k: not any(map(store.is_published, candidates[k]))):
        chunks = sorted(candidates[keying], key=lambda saved: not store.is_published(saved))
        index = Index(chunks, in_use, withheld, _row_files_hold(identity, store, history))
        for n, hits in zip(plan.todo, index.match(keyed(index, keying), keying), strict=False):
            plan.hits.setdefault(n, []).extend(hits)
            in_use += [hit.saved for hit in plan.hits[n]]
            others = (
                h for h in hits if keying != identity.keying or not _is_own(h.saved, identity)
            )
            plan.accepted += sum(len(hit.indices) for hit in others)
            if keying.batch_size and not plan.repeats_rows:
                missed = np.repeat(wanted[n], [rows for _, rows in plan.chunks[n].runs])
                plan.repeats_rows = bool(
                    np.isin(index.unused_origins(), row_origins[n][missed]).any()
                )
    if identity.step.in_order:
        offered = {s.section.key: s.section.calls for some in candidates.values() for s in some}
        if plan.calls or plan.calls_reused != sum(offered.values()):  # Rows have come or gone.
            plan.hits, plan.accepted = {}, 0


def _candidates(
    plan: StepPlan, store: ResultStore, history: StepHistory
) -> dict[Keying, list[StoredChunk]]:
    """The step's own chunks and the accepted ones, by their keys' kind, less those that it uses whole."""
    identity, whole = plan.identity, set(map(id, plan.stored.values()))
    own = [s for s in store.everything(identity.fingerprint) if _is_current(s, identity)]
    found = {identity.keying: own}
    for acceptance in history.accepted.get(identity.fingerprint, ()):
        keying = acceptance.keying
        if keying.format == 1:  # Its batch size is not on record, so the keys have to tell.
            keying = Keying(None, identity.keying.batch_size, format=1)
        if keying.batch_size == identity.keying.batch_size:
            stored = store.everything(acceptance.fingerprint)
            found.setdefault(keying, []).extend(
                s for s in stored if acceptance.covers(s.section, identity)
            )
    if identity.step.in_order:  # Only `accept` can say that results hold for the rows before them.
        return {
            keying: [s for s in some if store.is_published(s) and not _is_own(s, identity)]
            for keying, some in found.items()
        }
    return {keying: [s for s in some if id(s) not in whole] for keying, some in found.items()}


def in_lots(
    plan: StepPlan, numbers: Sequence[int], executor: Executor
) -> Iterator[tuple[list[int], int]]:
    """Some chunks in lots to read at one time, each with how many bytes that parses."""
    most, chunks = _BYTES_A_WORKER * executor.workers, plan.chunks
    for lot in lots_of(numbers, lambda n: chunks[n].size, most, _MOST_CHUNKS):
        yield lot, sum(OPENING * len(chunks[n].slices) + chunks[n].size for n in lot)


def _is_own(saved: StoredChunk, identity: Identity) -> bool:
    return saved.section.fingerprint == identity.fingerprint and _is_current(saved, identity)

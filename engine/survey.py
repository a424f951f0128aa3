"""What is left to do: which chunks are finished, and which calls the others can borrow."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from prefect_chunks.engine.chunk import Order
from prefect_chunks.engine.planning import Chunk, Memory, Plan, make_plan
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.reuse import Index, Loan
from prefect_chunks.engine.transform.version import changes
from prefect_chunks.sources.csv import Layout
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.inventory import Inventory, Spread, take_inventory
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.parts import Saved
from prefect_chunks.storage.sealed import digest
from prefect_chunks.storage.versions import PLAN, read_cache

_MOST_CHANGES_NAMED = 8
_CODE = "code: "
_COLUMNS = "columns: "


@dataclass(repr=False)
class Survey:
    request: Request
    job: Job
    work: str
    plan: Plan
    last: Memory
    inventory: Inventory
    scratch: Folder
    keys: list[str]
    """By chunk id: names the chunk's content and all that is done to it."""
    hits: dict[int, Saved]
    loans: dict[int, list[Loan]] = field(default_factory=dict)

    @property
    def todo(self) -> list[Chunk]:
        return [chunk for chunk in self.plan.chunks if chunk.id not in self.hits]

    def readable(self, chunk: Chunk) -> Chunk:
        return chunk.readable(self.plan.cut, self.scratch, self.plan.unpacked)

    def order(self, chunk: Chunk) -> Order:
        return Order(self.readable(chunk), self.keys[chunk.id], self.loans.get(chunk.id, []))

    def lend(self, keys_of: Callable[[list[Chunk]], Sequence[bytes]], width: int) -> None:
        """Find stored results for unfinished chunks, hashing `width` at a time while any are left."""
        used = {id(saved) for saved in self.hits.values()}
        todo = self.todo
        spare = (saved for saved in self.inventory.saved if todo and id(saved) not in used)
        index = Index(spare, self.hits.values())
        for start in range(0, len(todo), width):
            if not index.left:
                break
            some = todo[start : start + width]
            for chunk, keys in zip(some, keys_of([self.readable(c) for c in some]), strict=True):
                self.loans[chunk.id] = index.lend(keys)

    @property
    def calls_needed(self) -> int:
        options = self.request.options
        wanted = sum(chunk.calls(options) for chunk in self.todo) if self.request.steps else 0
        return wanted - sum(len(loan.indices) for loans in self.loans.values() for loan in loans)

    @property
    def calls_saved(self) -> int:
        lent = sum(len(loan.indices) for loans in self.loans.values() for loan in loans)
        return lent + sum(saved.section.calls for saved in self.hits.values())

    def reasons(self) -> list[str]:
        """Why there is work, in words."""
        head, last, now = self.job.history.head, self.last.recipe, self.plan.memory.recipe
        reasons = [f"{place} is damaged" for place in self.inventory.damage]
        if last:
            hashed = all(any(key.startswith(_CODE) for key in parts) for parts in (last, now))
            reasons += changes(_telling(last, hashed), _telling(now, hashed))
            reasons += _retyped(last, now) if self.todo else ()
        if head and (before := head.total("inputs")) != self.plan.rows:
            reasons.append(f"the input went from {before:,} to {self.plan.rows:,} rows")
        if head and head.total("errors"):
            reasons.append(f"{head.total('errors'):,} rows were set aside last time")
        if self.todo and not reasons:
            edited = "the input or the way it is cut changed" if head else "this is the first run"
            reasons.append("the last run did not finish" if self.job.unfinished else edited)
        more = len(reasons) - _MOST_CHANGES_NAMED
        return reasons[:_MOST_CHANGES_NAMED] + [f"{more} more changes"] * (more > 0)

    def without_vain_retries(self, chunks: list[Saved]) -> list[Saved]:
        """A chunk whose failed rows all failed again is the published one, so nothing has changed."""

        def outcome(saved: Saved) -> tuple[int, int]:
            return saved.section.calls, saved.section.errors

        published = (s for s in reversed(self.inventory.saved) if s.folder is self.job.folder)
        old = {saved.section.key: saved for saved in published if saved.section.errors}
        pairs = ((old.get(new.section.key, new), new) for new in chunks)
        return [before if outcome(before) == outcome(new) else new for before, new in pairs]

    def refuse_shrinking(self) -> None:
        head, options = self.job.history.head, self.request.options
        before = head.total("inputs") if head else 0
        if 2 * self.plan.rows < before and not options.force and not options.limit:
            raise SourceError(
                f"The source has {self.plan.rows:,} rows, but the published version was made from "
                f"{before:,}. Nothing was changed. If the rest are meant to go, pass force=True."
            )


def _telling(parts: dict[str, str], hashed: bool) -> dict[str, str]:
    """The parts of the code if both runs hashed it, and else just its version."""
    parts = {key: value for key, value in parts.items() if not key.startswith(_COLUMNS)}
    if hashed:
        return {key.removeprefix(_CODE): value for key, value in parts.items() if key != "version"}
    return {key: value for key, value in parts.items() if not key.startswith(_CODE)}


def _column_types(plan: Plan) -> dict[str, str]:
    """Those of each CSV file, by its name, which unlike its identity outlasts an edit."""
    pieces = (pair for c in plan.chunks for stretch in c.stretches for pair in stretch.pieces)
    files = {s.label: piece.details for s, piece in pieces if s.format in ("csv", "tsv")}
    found = {}
    for label, details in files.items():
        layout = msgspec.convert(details, Layout)
        kinds = (kind.removesuffix("!") for kind in layout.kinds)
        types = ("float64" if kind in ".," else kind for kind in kinds)
        found[_COLUMNS + label] = json.dumps(dict(zip(layout.names, types, strict=True)))
    return found


def _retyped(last: dict[str, str], now: dict[str, str]) -> Iterator[str]:
    for key, types in now.items():
        if key.startswith(_COLUMNS) and last.get(key, types) != types:
            before = json.loads(last[key])
            for name, kind in json.loads(types).items():
                if before.get(name, kind) != kind:
                    yield (
                        f"column {name!r} of {key.removeprefix(_COLUMNS)} went from {before[name]} "
                        f"to {kind}, which changes the file's rows (column_types in read_options "
                        "fixes a column's type)"
                    )


def take_survey(
    request: Request,
    job: Job,
    inputs: Sequence[Input],
    generation: str,
    scratch: Folder,
    width: int,
    spread: Spread,
    scan: Spread,
    scanned: Memory,
) -> Survey:
    """Plan the source for `width` workers, and find the chunks that are finished."""
    options, work = request.options, request.work(generation)
    last = (read_cache(job.folder, PLAN, Memory) if PLAN in job.files else None) or scanned
    plan = make_plan(inputs, options, width, last, scratch, scan)
    code = {} if options.version else {_CODE + k: v for k, v in request.recipe.code.items()}
    plan.memory.recipe = code | request.parts(generation) | _column_types(plan)
    inventory = take_inventory(job, work, spread)
    if options.limit:
        plan.chunks = _first_rows(plan.chunks, options.limit, options.batch_size * options.batched)
    remove = sorted(options.remove_columns)
    keys = [digest(work, chunk.content, chunk.rows, remove) for chunk in plan.chunks]
    plan.memory.keys = keys
    whole = {s.section.key: s for s in reversed(inventory.saved) if not s.section.errors}
    hits = {number: whole[key] for number, key in enumerate(keys) if key in whole}
    return Survey(request, job, work, plan, last, inventory, scratch, keys, hits)


def _first_rows(chunks: list[Chunk], limit: int, batch_size: int) -> list[Chunk]:
    """The start of the plan. Batches stay whole, so that the full run can reuse them."""
    taken = []
    for chunk in chunks:
        stretches, rows = [], 0
        for stretch in chunk.stretches:
            if limit > 0:
                wanted = -(-limit // batch_size) * batch_size if batch_size else limit
                stretches.append(stretch)
                rows, limit = rows + min(wanted, stretch.rows), limit - stretch.rows
        taken.append(replace(chunk, stretches=stretches, rows=rows))
        if limit <= 0:
            break
    return taken

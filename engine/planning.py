"""Cutting a source into chunks, the same way as last time wherever the content allows.

A chunk is a description, never rows. What the last plan learnt is remembered, so a file that looks
untouched is not read again, and chunks keep their bounds when input is added around them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import msgspec

from prefect_chunks.engine.options import Options
from prefect_chunks.sources import formats
from prefect_chunks.sources.model import MOST_ROWS, SMALLEST_ROW, Cut, Input, Piece
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.inventory import Spread
from prefect_chunks.storage.parallel import ahead, lots_of
from prefect_chunks.storage.sealed import digest

_FEWEST_CHUNKS = 8  # A task costs the Prefect server tens of milliseconds, so chunks are few.
_LARGEST_CHUNK = 64 << 20
_SMALLEST_TAIL = 16 << 20
_FINE_PIECE = 8 << 20  # A worker reads each into the memory that held the one before.
_BYTES_A_SCAN, _FILES_A_SCAN = 16 << 20, 200  # Worth handing to another process or machine.
_Scanned = tuple[Input, list[Piece]]
Groups = dict[str, tuple[int, str]]
"""By the content of a group's first member: how many members it had, and its own content."""


class Memory(msgspec.Struct):
    """What a run tells the next one. Losing it costs time, and calls only for batched documents."""

    cut: Cut | None = None
    pieces: dict[str, list[Piece]] = {}
    batches: Groups = {}
    chunks: Groups = {}
    recipe: dict[str, str] = {}
    """The parts of the transform's version, to say what has changed."""
    keys: list[str] = []
    """Of the chunks, to say how far the run has come."""
    identities: dict[str, str] = {}
    """By label, of the inputs that have several pieces."""


@dataclass(frozen=True)
class Stretch:
    """Pieces that batches run through without a break: one piece, or a batch of documents."""

    pieces: list[tuple[Input, Piece]]
    content: str
    rows: int
    size: int


@dataclass(frozen=True)
class Chunk:
    id: int
    content: str
    """Unique in its plan: equal chunks are told apart by their order."""
    stretches: list[Stretch]
    rows: int

    @property
    def name(self) -> str:
        return f"chunk {self.id}"

    def calls(self, options: Options) -> int:
        if not options.batched:
            return self.rows
        left, calls = self.rows, 0
        for stretch in self.stretches:
            calls += -(-min(left, stretch.rows) // options.batch_size)
            left -= min(left, stretch.rows)
        return calls

    def readable(self, cut: Cut, scratch: Folder, unpacked: dict[int, Input]) -> "Chunk":
        """The chunk with inputs that a worker can read. `unpacked` is shared between chunks."""

        def ready(source: Input, piece: Piece) -> tuple[Input, Piece]:
            if id(source) not in unpacked:
                unpacked[id(source)] = formats.unpack(source, cut, scratch)
            return formats.narrow(unpacked[id(source)], piece), piece

        stretches = [replace(s, pieces=[ready(*p) for p in s.pieces]) for s in self.stretches]
        return replace(self, stretches=stretches)


@dataclass
class Plan:
    chunks: list[Chunk]
    cut: Cut
    memory: Memory
    unpacked: dict[int, Input]
    """By the id of each input that was read for this plan, its unpacked form."""

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)


def make_plan(
    inputs: Sequence[Input],
    options: Options,
    workers: int,
    last: Memory,
    scratch: Folder,
    spread: Spread,
) -> Plan:
    cut = choose_cut(inputs, options, workers, last.cut)
    known = last if cut == last.cut else Memory(batches=last.batches)
    unknown = [source for source in inputs if source.identity not in known.pieces]
    scan = partial(_scan, cut, scratch)
    changed = [(s, known.pieces.get(known.identities.get(s.label, ""), [])) for s in unknown]
    lots = list(lots_of(changed, lambda pair: pair[0].size, _BYTES_A_SCAN, _FILES_A_SCAN))
    in_memory = any(source.value is not None for source in unknown)
    scanned = chain.from_iterable(map(scan, lots) if in_memory else spread(scan, lots))
    found = dict(zip(map(id, unknown), scanned, strict=True))

    memory = Memory(cut)
    stretches: list[Stretch] = []
    documents: list[Stretch] = []

    def end_documents() -> None:
        batch = Cut(rows=min(options.batch_size, cut.rows or options.batch_size))
        batches = _regroup(documents, batch, known.batches, memory.batches)
        stretches.extend(_joined(*group) for group in batches)
        documents.clear()

    for source in inputs:
        pieces = found[id(source)][1] if id(source) in found else known.pieces[source.identity]
        if source.identity:
            memory.pieces[source.identity] = pieces
            memory.identities |= {source.label: source.identity} if pieces[1:] else {}
        in_batch = options.batched and formats.is_document(source)
        if not in_batch and documents:
            end_documents()
        for piece in pieces:
            size = max(piece.size, piece.rows * SMALLEST_ROW)
            stretch = Stretch([(source, piece)], formats.content(source, piece), piece.rows, size)
            (documents if in_batch else stretches).append(stretch)
    end_documents()

    chunks: list[Chunk] = []
    seen: Counter[str] = Counter()
    # Only now is the input's size in memory known, which for compressed columns is far larger.
    size = _chunk_size(sum(stretch.size for stretch in stretches), workers)
    roomy = msgspec.structs.replace(cut, size=max(cut.size, size))
    for members, content in _regroup(stretches, roomy, known.chunks, memory.chunks, workers):
        seen[content] += 1
        rows = sum(member.rows for member in members)
        chunks.append(Chunk(len(chunks), f"{content}-{seen[content]}", members, rows))
    unpacked = {key: source for key, (source, _) in found.items()}
    return Plan(chunks or [Chunk(0, "", [], 0)], cut, memory, unpacked)


def choose_cut(inputs: Sequence[Input], options: Options, workers: int, last: Cut | None) -> Cut:
    if options.chunk_size:
        return Cut(rows=options.chunk_size)
    align = options.batch_size if options.batched else 1
    size = _chunk_size(sum(max(source.size, SMALLEST_ROW) for source in inputs), workers)
    if last and not last.rows and last.align == align and size / 4 <= last.size <= size * 4:
        return last
    return Cut(size, None, align, _FINE_PIECE)


def _chunk_size(total: int, workers: int) -> int:
    return max(1, min(_LARGEST_CHUNK, total // max(_FEWEST_CHUNKS, 4 * workers)))


def _scan(cut: Cut, scratch: Folder, lot: list[_Scanned]) -> list[_Scanned]:
    """From inputs with their earlier pieces to unpacked ones with their pieces now."""

    def scanned(pair: _Scanned) -> _Scanned:
        unpacked = formats.unpack(pair[0], cut, scratch)
        return unpacked, formats.scan(unpacked, cut, pair[1])

    return list(ahead(scanned, lot, folder.readers if (folder := lot[0][0].folder) else 0))


def _joined(members: list[Stretch], content: str) -> Stretch:
    pieces = [piece for member in members for piece in member.pieces]
    return Stretch(pieces, content, len(pieces), sum(member.size for member in members))


def _regroup(
    items: Sequence[Stretch], cut: Cut, last: Groups, groups: Groups, workers: int = 1
) -> Iterator[tuple[list[Stretch], str]]:
    """Neighbouring items in groups within `cut`, keeping each `last` group that is unchanged.

    Yields each group with its content, and records it in `groups`. Large groups get smaller towards
    the end, so that `workers` finish together and an append rewrites little.
    """

    def content(members: Sequence[Stretch]) -> str:
        return digest([member.content for member in members])

    def kept_at(start: int) -> int:
        count, wanted = last.get(items[start].content, (0, ""))
        members = items[start : start + count]
        fits = not cut.rows or sum(member.rows for member in members) <= cut.rows
        return count if count and fits and content(members) == wanted else 0

    start, left = 0, sum(item.size for item in items)
    while start < len(items):
        kept, most = kept_at(start), min(cut.size, max(_SMALLEST_TAIL, left // max(2, workers)))
        end = start + (kept or 1)
        rows, size = items[start].rows, items[start].size
        while not kept and end < len(items) and not kept_at(end):
            rows, size = rows + items[end].rows, size + items[end].size
            if rows > (cut.rows or MOST_ROWS) or (size > most and not cut.rows):
                break
            end += 1
        members = list(items[start:end])
        whole = content(members)
        groups.setdefault(members[0].content, (len(members), whole))
        yield members, whole
        start, left = end, left - sum(member.size for member in members)

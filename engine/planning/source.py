"""Cutting a source into chunks, the same way as last time wherever the content allows.

What the last plan learnt is cached, so a file that looks untouched is not read again, and chunks
keep their bounds when input is added around them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from typing import Any

import msgspec

from prefect_chunks.engine.chunks.model import OPENING, Chunk, Pieces, Slice
from prefect_chunks.sources import formats
from prefect_chunks.sources.model import MOST_ROWS, SMALLEST_ROW, Cut, Input, Piece
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parallel import ahead, lots_of
from prefect_chunks.storage.versions import DATA

_FEWEST_CHUNKS = 8  # A task costs the Prefect server tens of milliseconds, so chunks are few.
_LARGEST_CHUNK = 64 << 20
_SMALLEST_TAIL = 16 << 20
_FINE_PIECE = 8 << 20  # A worker reads each into the memory that held the one before.
_BYTES_A_SCAN, _FILES_A_SCAN = 16 << 20, 200  # Worth handing to another process or machine.
_Member = tuple[Slice, int]
"""A piece or a batch of documents, and the number of its file."""
_Scanned = tuple[Input, list[Piece]]
Groups = dict[str, tuple[int, str]]
"""By the content of a group's first member: how many members it had, and its own content."""


class PlanCache(msgspec.Struct):
    """What a run tells the next one. Losing it costs time, and calls only for batched documents."""

    cut: Cut | None = None
    pieces: dict[str, list[Piece]] = {}
    batches: Groups = {}
    chunks: Groups = {}
    identities: dict[str, str] = {}
    """By label, of the inputs that have several pieces."""
    column_types: dict[str, dict[str, str]] = {}
    """By label, of the inputs whose types were inferred, to say when one changes."""
    generation: str = ""


@dataclass(repr=False)
class Source:
    """The input, listed and cut."""

    chunks: list[Chunk]
    cache: PlanCache
    scratch: Folder
    unpacked: dict[int, Input]
    """By the id of an input, its unpacked form. Each is unpacked when it is first needed."""
    notices: list[str]

    @property
    def rows(self) -> int:
        return sum(chunk.rows for chunk in self.chunks)

    def readable(self, source: Input, piece: Piece) -> Input:
        """All that a worker needs to read a piece."""
        assert self.cache.cut
        if id(source) not in self.unpacked:
            self.unpacked[id(source)] = formats.unpack(source, self.cache.cut, self.scratch)
        return formats.narrow(self.unpacked[id(source)], piece)


def cut_source(
    inputs: Sequence[Input],
    chunk_size: int | None,
    batch_size: int,
    workers: int,
    last: PlanCache,
    scratch: Folder,
    map_all: Callable[[Any, Any, int], Sequence[Any]],
) -> Source:
    """Chunks for this many workers, in which a first step's batches of `batch_size` end if they can.

    `batch_size` is 0 if that step keeps its results by row.
    """
    cut = _choose_cut(inputs, chunk_size, batch_size or 1, workers, last.cut)
    known = last if cut == last.cut else PlanCache(batches=last.batches)
    unknown = [source for source in inputs if source.identity not in known.pieces]
    scan = partial(_scan, cut, scratch)
    changed = [(s, known.pieces.get(known.identities.get(s.label, ""), [])) for s in unknown]
    lots = list(lots_of(changed, lambda pair: pair[0].size, _BYTES_A_SCAN, _FILES_A_SCAN))
    in_memory = any(source.value is not None for source in unknown)
    size = sum(OPENING + source.size for source in unknown)
    scanned = chain.from_iterable(map(scan, lots) if in_memory else map_all(scan, lots, size))
    found = dict(zip(map(id, unknown), scanned, strict=True))

    cache, notices, numbers = PlanCache(cut), [], count()
    slices: dict[str, list[_Member]] = {source.split: [] for source in inputs}
    documents: list[_Member] = []

    def end_documents() -> None:
        batches = _regroup(documents, Cut(rows=batch_size), known.batches, cache.batches)
        slices[split].extend(_joined(*group, next(numbers)) for group in batches)
        documents.clear()

    file, dataset, split = 0, "", ""
    for source in inputs:
        pieces = found[id(source)][1] if id(source) in found else known.pieces[source.identity]
        if source.identity:
            cache.pieces[source.identity] = pieces
            cache.identities |= {source.label: source.identity} if pieces[1:] else {}
        if types := pieces and formats.column_types(source, pieces[0]):
            cache.column_types[source.label] = types
        notices += formats.notices(source, pieces[0]) if pieces else []
        in_batch = batch_size and formats.is_document(source)
        if documents and (not in_batch or source.split != split):
            end_documents()
        before, dataset, split = (dataset, split), _dataset_of(source), source.split
        file = file if dataset and (dataset, split) == before else next(numbers)
        for piece in pieces:
            size = max(piece.size, piece.rows * SMALLEST_ROW)
            content = formats.content(source, piece)
            whole = Slice(Pieces([(source, piece)]), content, 0, piece.rows, size)
            (documents if in_batch else slices[split]).append((whole, file))
    if documents:
        end_documents()

    # Only now is the input's size in memory known, which for compressed columns is far larger.
    size = _chunk_size(sum(whole.size for own in slices.values() for whole, _ in own), workers)
    roomy = msgspec.structs.replace(cut, size=max(cut.size, size))
    chunks = [
        Chunk([whole for whole, _ in members], [(n, whole.rows) for whole, n in members], split)
        for split, own in slices.items()
        for members, _ in list(_regroup(own, roomy, known.chunks, cache.chunks, workers))
        or [([], "")]
    ]
    unpacked = {key: source for key, (source, _) in found.items()}
    return Source(chunks, cache, scratch, unpacked, list(dict.fromkeys(notices)))


def _dataset_of(source: Input) -> str:
    """The folder of the published dataset that an input is a part of. Its parts count as one file."""
    match = DATA.search(source.place)
    return source.place[: match.start()] if match else ""


def _choose_cut(
    inputs: Sequence[Input], rows: int | None, align: int, workers: int, last: Cut | None
) -> Cut:
    if rows:
        return Cut(rows=rows)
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


def _joined(members: list[_Member], content: str, file: int) -> _Member:
    sources: list[Any] = [whole.source for whole, _ in members]
    pieces = Pieces([piece for source in sources for piece in source.pieces])
    return Slice(pieces, content, 0, len(members), sum(whole.size for whole, _ in members)), file


def _regroup(
    members: Sequence[_Member], cut: Cut, last: Groups, groups: Groups, workers: int = 1
) -> Iterator[tuple[list[_Member], str]]:
    """Neighbouring items in groups within `cut`, keeping each `last` group that is unchanged.

    Yields each group with its content, and records it in `groups`. Large groups get smaller towards
    the end, so that `workers` finish together and an append rewrites little.
    """

    items = [whole for whole, _ in members]

    def content(group: Sequence[Slice]) -> str:
        return digest([item.content for item in group])

    def kept_at(start: int) -> int:
        length, wanted = last.get(items[start].content, (0, ""))
        group = items[start : start + length]
        fits = not cut.rows or sum(item.rows for item in group) <= cut.rows
        return length if length and fits and content(group) == wanted else 0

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
        whole = content(items[start:end])
        groups.setdefault(items[start].content, (end - start, whole))
        yield list(members[start:end]), whole
        start, left = end, left - sum(item.size for item in items[start:end])

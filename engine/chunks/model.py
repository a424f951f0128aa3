"""A chunk: a description of some consecutive rows of a step's input, never the rows themselves.

The first step's chunks are pieces of the source. A later step's are the chunks of the step before
it, each with the results that were stored for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from prefect_chunks.sources.model import Input, Piece
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.parts import StoredChunk

OPENING = 32 << 10
"""Starting on a file or a piece takes as long as parsing this many bytes of it."""
Runs = list[tuple[int, int]]
"""Consecutive rows that came from one input file: the file's number, and how many rows."""


@dataclass(frozen=True, repr=False)
class Pieces:
    """One piece of a file, or a batch of documents."""

    pieces: list[tuple[Input, Piece]]


@dataclass(frozen=True, repr=False)
class Output:
    """The rows that a step made of one chunk."""

    chunk: Chunk
    saved: StoredChunk
    remove: tuple[str, ...]
    """The step's own `remove_columns`."""
    is_chain: bool
    """Whether the step has several functions."""


@dataclass(frozen=True, repr=False)
class Slice:
    source: Pieces | Output
    content: str
    """Equal for two sources only if they hold the same rows."""
    start: int
    stop: int
    size: int
    """Roughly, in bytes."""

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Slice:
        size = self.size * (stop - start) // max(1, self.rows)
        return replace(self, start=self.start + start, stop=self.start + stop, size=size)


@dataclass(frozen=True, repr=False)
class Chunk:
    slices: list[Slice]
    runs: Runs
    """After `in_batches`, each is one batch."""
    split: str = ""

    @cached_property
    def rows(self) -> int:
        return sum(part.rows for part in self.slices)

    @cached_property
    def size(self) -> int:
        return sum(part.size for part in self.slices)

    def __reduce__(self) -> Any:
        """Without the cached values, which another thread may add while this is being pickled."""
        return Chunk, (self.slices, self.runs, self.split)

    @property
    def content(self) -> str:
        parts = [(part.content, part.start, part.stop) for part in self.slices]
        return digest(parts, self.split) if self.split else digest(parts)

    def with_inputs(self, convert: Callable[[Input, Piece], Input]) -> Chunk:
        """The same chunk, with each piece of the source read through another input."""

        def converted(source: Pieces | Output) -> Pieces | Output:
            if isinstance(source, Output):
                return replace(source, chunk=source.chunk.with_inputs(convert))
            return Pieces([(convert(*pair), pair[1]) for pair in source.pieces])

        return replace(self, slices=[replace(s, source=converted(s.source)) for s in self.slices])


def output_of(output: Output, ledger: Ledger | None) -> Chunk:
    """A step's output as a chunk for the next. Its `ledger` tells which rows came from which file."""
    chunk, section = output.chunk, output.saved.section
    content = digest(section.key, section.ledger.checksum, output.remove)
    whole = Slice(output, content, 0, section.rows, chunk.size + output.saved.size)
    if ledger is None:
        return Chunk([whole], [], chunk.split)
    ends = np.searchsorted(ledger.parents(), np.cumsum([rows for _, rows in chunk.runs]))
    counts = np.diff(ends, prepend=0).tolist()
    runs = [(file, n) for (file, _), n in zip(chunk.runs, counts, strict=True)]
    return Chunk([whole], runs, chunk.split)


def first_indices(chunks: Sequence[Chunk]) -> list[int]:
    """For each chunk, how many rows of its split come before it."""
    splits = (own for _, own in groupby(chunks, lambda chunk: chunk.split))
    return [at for own in splits for at in [0, *accumulate(chunk.rows for chunk in own)][:-1]]


def split(slices: Sequence[Slice], rows: int) -> tuple[list[Slice], list[Slice]]:
    """The slices of the first `rows` rows, and those of the rest."""
    head, rest = [], []
    for part in slices:
        taken = min(rows, part.rows)
        if rows:
            head.append(part.between(0, taken))
        if not rows or taken < part.rows:
            rest.append(part.between(taken, part.rows))
        rows -= taken
    return head, rest


def in_batches(chunks: Sequence[Chunk], size: int) -> list[Chunk]:
    """The same rows, with each file cut into batches from its start, wherever the chunks ended.

    A batch belongs to the chunk in which it starts.
    """
    made: list[tuple[list[Slice], Runs, str]] = []
    open_slices: list[Slice] = []
    open_runs: Runs = []
    for chunk in chunks:
        runs: Runs = []
        moved = 0
        for file, rows in chunk.runs:
            latest = runs or open_runs
            if latest and latest[-1][0] == file:
                added = min(rows, size - latest[-1][1])
                latest[-1] = file, latest[-1][1] + added
                moved, rows = moved + (0 if runs else added), rows - added
            runs += [(file, min(size, rows - start)) for start in range(0, rows, size)]
        head, rest = split(chunk.slices, moved)
        open_slices += head
        if rest or not moved:
            made.append((rest, runs, chunk.split))
        if runs:
            open_slices, open_runs = rest, runs
    return [Chunk(*parts) for parts in made]


def first_rows(chunks: Sequence[Chunk], limit: int, whole_runs: bool) -> list[Chunk]:
    """The start of the chunks. Batches stay whole, so that the full run can reuse them."""
    taken = []
    for chunk in chunks:
        runs = []
        for file, rows in chunk.runs:
            if limit > 0:
                runs.append((file, rows if whole_runs else min(rows, limit)))
                limit -= rows
        count = sum(rows for _, rows in runs)
        start = Chunk(split(chunk.slices, count)[0], runs, chunk.split)
        taken.append(chunk if count == chunk.rows else start)
        if limit <= 0:
            break
    return taken

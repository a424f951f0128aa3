"""A chunk in blocks that are parsed and keyed together: one batch, or some rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prefect_chunks.engine.chunks import format_1
from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.chunks.reading import cut
from prefect_chunks.engine.chunks.rows import Rows
from prefect_chunks.engine.steps.arguments import media_features
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.engine.steps.service import plain
from prefect_chunks.sources.blobs import hashed, pickled, pickler_for
from prefect_chunks.sources.records import Columns, Malformed
from prefect_chunks.storage.columns.narrow import widened_table
from prefect_chunks.storage.columns.tables import take
from prefect_chunks.storage.ledger import CALL

_BLOCK_ROWS = 1000
_BLOCK_BYTES = 4 << 20


@dataclass(repr=False, eq=False)
class Block:
    rows: Rows
    keying: Keying
    first: int
    """How many rows of the chunk come before it."""
    index: int
    """How many rows of the step's whole input come before it."""
    batches: int
    """How many batches of the chunk come before it."""

    @cached_property
    def _dicts(self) -> list[Any]:
        return self.rows.dicts(self.keying.columns)

    @cached_property
    def malformed(self) -> dict[int, Malformed]:
        if self.keying.batch_size:
            return self.rows.malformed()
        if Malformed not in set(map(type, self._dicts)):
            return {}
        return {at: row for at, row in enumerate(self._dicts) if type(row) is Malformed}

    @cached_property
    def good(self) -> list[int]:
        """The rows that could be parsed."""
        every, malformed = range(len(self.rows)), self.malformed
        return [at for at in every if at not in malformed] if malformed else list(every)

    @cached_property
    def _good(self) -> Any:
        return np.delete(np.arange(len(self.rows)), list(self.malformed))

    @cached_property
    def values(self) -> list[Any]:
        """For each call, the columns that it reads: a row, a dict of lists, or a table."""
        if not self.keying.batch_size:
            return [self._dicts[at] for at in self.good] if self.malformed else self._dicts
        if not self.good:
            return []
        return [self.rows.columns(self.keying.columns) if self._takes_dicts else self.table]

    @property
    def _takes_dicts(self) -> bool:
        return self.keying.batch_format == "dict"

    @cached_property
    def table(self) -> pa.Table:
        return widened_table(take(self.rows.table(self.keying.columns), self._good))

    @cached_property
    def positions(self) -> Any:
        """For each call, its place among the chunk's: the number of its row or of its batch."""
        if self.keying.batch_size:
            return np.full(min(1, len(self.good)), self.batches)
        return self.first + self._good

    @cached_property
    def keys(self) -> list[bytes]:
        """They are to be taken before any call can change a value."""
        if self.keying.format == 1:
            return format_1.keys(self.rows, self.keying) if self.good else []
        if self.keying.batch_size:  # A batch may take a good part of the memory.
            return self._pickled(hashed)
        return list(map(xxhash.xxh3_128_digest, self.encoded))

    @cached_property
    def entries(self) -> Any:
        """For each call, its entry in a ledger as far as its input settles that."""
        entries = np.zeros(len(self.keys), CALL)
        entries["key"] = np.frombuffer(b"".join(self.keys), "<u8").reshape(-1, 2)
        entries["origin"] = self._origins()
        entries["inputs"] = len(self.good) if self.keying.batch_size else 1
        return entries

    @cached_property
    def encoded(self) -> list[bytes]:
        """For each call, all that its function can tell apart, as bytes."""
        return self._pickled(pickled)

    def _pickled(self, dump: Callable[..., list[bytes]]) -> list[bytes]:
        keying, values = self.keying, self.values
        if keying.outputs:
            values = [plain([*row.values()]) for row in values]
        if keying.batch_size and not self._takes_dicts:
            values = [Columns(table, str).key() for table in values]
        fields = self.rows.fields(keying.columns)
        types = [] if self._takes_dicts else [(field.name, str(field.type)) for field in fields]
        if media := media_features(fields):
            types.append(("", str(media)))
        if keying.batch_size:
            indices = (
                [self.index + at for at in self.good] if keying.with_indices else len(self.good)
            )
            values = [(batch, indices) for batch in values]
        elif keying.with_indices:
            values = [(row, self.index + at) for row, at in zip(values, self.good, strict=True)]
        if types:
            values = [(value, types) for value in values]
        return dump(values, pickler_for(values)) if self.rows.holds_objects else dump(values)

    def _origins(self) -> Any:
        """For each call, a hash of its whole row, or of the first row of its batch."""
        if self.keying.batch_size:
            return self.rows.slice(0, 1).origins()[: len(self.positions)].astype(np.uint32)
        return self.rows.origins()[self._good].astype(np.uint32)

    def keyed(self, keying: Keying) -> Block:
        """The same rows, parsed anew."""
        rows = self.rows.slice(0, len(self.rows))
        return Block(rows, keying, self.first, self.index, self.batches)


def blocks(chunk: Chunk, keying: Keying, index: int, cache: str | None) -> Iterator[Block]:
    """`index` is the number of the chunk's first row in the step's whole input."""
    if keying.batch_size:
        sizes = [rows for _, rows in chunk.runs]
    else:
        most = max(1, min(_BLOCK_ROWS, _BLOCK_BYTES * chunk.rows // max(1, chunk.size)))
        sizes = [min(most, chunk.rows - start) for start in range(0, chunk.rows, most)]
    first = batches = 0
    for rows in cut(chunk, sizes, cache):
        yield Block(rows, keying, first, index + first, batches)
        first, batches = first + len(rows), batches + bool(len(rows))


def call_count(chunk: Chunk, keying: Keying) -> int:
    return len(chunk.runs) if keying.batch_size else chunk.rows


@dataclass(repr=False)
class ChunkKeys:
    keys: Any
    """By position, half of each call's key."""
    origins: Any
    row_origins: Any
    """For a step that keeps whole batches, the origin of every row."""


def keys_of_chunk(keying: Keying, cache: str | None, job: tuple[Chunk, int]) -> ChunkKeys:
    """What a plan needs to look a chunk's calls up. `job` is the chunk and its first row's index."""
    count = call_count(job[0], keying)
    keys, origins, of_rows = np.zeros(count, np.uint64), np.zeros(count, np.uint32), []
    for block in blocks(job[0], keying, job[1], cache):
        if block.keys:
            keys[block.positions] = block.entries["key"][:, 0]
            origins[block.positions] = block.entries["origin"]
        of_rows += [block.rows.origins().astype(np.uint32)] if keying.batch_size else []
    return ChunkKeys(keys, origins, np.concatenate([np.empty(0, np.uint32), *of_rows]))

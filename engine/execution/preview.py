"""Saved calls joined with their input columns, for `load(partial=True)`. No run reads these files.

Only the last step's finished chunks hold whole rows, so all other saved work needs this copy. A chunk
that is both large and quick writes it only if it fails, so that bulk work does not pay for it.
"""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.chunks.reading import read_slices
from prefect_chunks.engine.chunks.rows import Rows, joined
from prefect_chunks.engine.execution.context import StepConfig
from prefect_chunks.engine.execution.journal import new_name
from prefect_chunks.engine.steps.merging import merge
from prefect_chunks.storage.checksums import FORMAT
from prefect_chunks.storage.columns.exact import with_natural_types
from prefect_chunks.storage.columns.hashes import ordinals
from prefect_chunks.storage.ledger import Results
from prefect_chunks.storage.parts import Section, write_checkpoint
from prefect_chunks.storage.splits import marked

_FREE_BYTES = _BYTES_A_SECOND = 1 << 20


class Preview:
    def __init__(
        self, chunk: Chunk, key: str, config: StepConfig, prefix: str, remove: Collection[str]
    ) -> None:
        self._chunk, self._key, self._config = chunk, key, config
        self._prefix, self._remove = prefix, remove
        self._started, self._calls_done = time.monotonic(), 0
        self._written: list[Any] = []

    def write_if_cheap(self, many: Sequence[Results], reads: dict[str, str]) -> list[str]:
        """Write the calls, if the chunk has got through few bytes for the time that it has run."""
        chunk = self._chunk
        ends = (int(results.positions.max(initial=0)) + 1 for results in many)
        self._calls_done = max([self._calls_done, *ends])
        calls = len(chunk.runs) if self._config.keying.batch_size else chunk.rows
        size = chunk.size * self._calls_done / max(1, calls) + sum(r.table.nbytes for r in many)
        allowed = _FREE_BYTES + _BYTES_A_SECOND * (time.monotonic() - self._started)
        return self._write_any(many, reads) if size <= allowed else []

    def write_rest(self, many: Sequence[Results], reads: dict[str, str]) -> None:
        """Write those of the calls that no file has yet."""
        written = np.concatenate([np.empty(0, np.int64), *self._written])
        rest = [own.select(np.flatnonzero(~np.isin(own.positions, written))) for own in many]
        self._write_any(rest, reads)

    def _write_any(self, many: Sequence[Results], reads: dict[str, str]) -> list[str]:
        """Returns the file's name, if there is one. A failure here is never the chunk's."""
        with suppress(Exception):
            if many := [results for results in many if len(results.positions)]:
                return [self._write(Results.join(many, self._config.is_last), reads)]
        return []

    @cached_property
    def _inputs(self) -> tuple[pa.Table, set[str], Any]:
        """The chunk's columns that stay, the names of all, and the rows that are well formed."""
        rows: Rows = joined(list(read_slices(self._chunk.slices, self._config.cache)))
        good = np.delete(np.arange(len(rows)), list(rows.malformed()))
        return rows.table(None, self._remove), rows.names(), good

    def _write(self, results: Results, reads: dict[str, str]) -> str:
        (inputs, names, good), ledger, config = self._inputs, results.ledger, self._config
        called = results.positions.astype(np.int64)
        if config.keying.batch_size:
            starts = np.cumsum([0, *(rows for _, rows in self._chunk.runs if rows)])[called]
            sizes = ledger.calls["inputs"]
            called = good[np.repeat(np.searchsorted(good, starts), sizes) + ordinals(sizes)]
        returned, remove = with_natural_types(results.table), names.intersection(self._remove)
        table = merge(inputs, called[ledger.parents()], returned, ledger, remove)
        section = Section(self._key, config.fingerprint, format=FORMAT, reads=reads)
        positions = np.repeat(results.positions, ledger.calls["rows"]).astype("<u4")
        name = new_name(f"preview-{self._prefix}", "rows")
        section, table = marked(section, table, self._chunk.split)
        write_checkpoint(config.checkpoints, name, section, table, positions.tobytes())
        self._written.append(results.positions)
        return name

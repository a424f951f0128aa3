"""The rows of a `datasets.Dataset`, whose mapped files may be larger than memory."""

import ctypes
import mmap
from bisect import bisect_left
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.storage.columns.tables import conform, dataset_slice, take

_MAPS = Path("/proc/self/maps")  # Only Linux has it.
_WORTH_RELEASING = 8 << 20


class DatasetRows:
    def __init__(self, dataset: Any) -> None:
        self._dataset, self._table = dataset, dataset.data.table
        self._schema = dataset_slice(dataset, 0, 0).schema
        self._batches = self._table.to_batches()
        self._firsts = np.cumsum([0, *map(len, self._batches)])
        self._row_size = self._table.nbytes / max(1, len(self._table))
        self._mappings = _mappings_of(self._table) if _MAPS.exists() else []
        self._read = 0.0

    def __reduce__(self) -> Any:
        """A copy has to find its own addresses."""
        return DatasetRows, (self._dataset,)

    def __len__(self) -> int:
        return len(self._dataset)

    def rows(self, start: int, end: int) -> pa.Table:
        if self._dataset._indices is None or start == end:
            return conform(self._table.slice(start, end - start), self._schema)
        if not self._table.schema.equals(self._schema):  # Arrow cannot take from every type.
            return dataset_slice(self._dataset, start, end)
        indices = self._dataset._indices.column(0)[start:end].to_numpy()
        table = self._gathered(indices.astype(np.int64))
        pa.default_memory_pool().release_unused()  # It would keep the copies made on the way.
        return table

    def _gathered(self, indices: Any) -> pa.Table:
        """After a shuffle or a filter. `datasets` would make a batch of each single row."""
        wanted, order = np.unique(indices, return_inverse=True)
        owners = np.searchsorted(self._firsts, wanted, "right") - 1
        numbers, starts = np.unique(owners, return_index=True)
        taken = []
        for number, (low, high) in zip(numbers, pairwise([*starts, len(wanted)]), strict=True):
            batch = self._batches[number]
            taken.append(batch.take(wanted[low:high] - self._firsts[number]))
            self.note_read(len(batch))  # The OS maps a row's neighbours with it.
        return take(conform(pa.Table.from_batches(taken), self._schema), order)

    def note_read(self, rows: int) -> None:
        """Now and then, give up the pages that were read. The OS caches them and maps them again."""
        self._read += rows * self._row_size
        if self._read >= _WORTH_RELEASING:
            self._read = 0
            for start, end in self._mappings:  # They last as long as the table does.
                length = ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), length, mmap.MADV_DONTNEED)


def _mappings_of(table: pa.Table) -> list[tuple[int, int]]:
    """The addresses of the read-only files that the table's buffers lie in."""
    buffers = (b for column in table.columns for chunk in column.chunks for b in chunk.buffers())
    addresses = sorted(buffer.address for buffer in buffers if buffer)
    found = []
    for line in _MAPS.read_bytes().splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        # Any other memory would lose its content.
        if permissions.startswith(b"r--") and inode != b"0":
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            if bisect_left(addresses, start) < bisect_left(addresses, end):
                found.append((start, end))
    return found

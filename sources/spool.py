"""A stream's rows in a temporary file, from which any range of them can be read again.

The file has no name, so the system removes it once the spool is dropped or the process ends.
"""

import os
import tempfile
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.errors import StorageError
from prefect_chunks.storage.parallel import lots_of

_BATCH_BYTES, _BATCH_ROWS = 1 << 20, 4096
_BLOBS = pa.schema({"row": pa.large_binary()})


class Spool:
    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._schema, self._offsets, self._firsts = schema, [0], [0]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for batch in filter(len, batches):
            self._append(batch)

    @classmethod
    def of_blobs(cls, blobs: Iterable[bytes]) -> Spool:
        """Of pickled rows, which `rows` gives back as a list."""
        lots = lots_of(blobs, len, _BATCH_BYTES, _BATCH_ROWS)
        return cls(_BLOBS, (pa.record_batch([lot], schema=_BLOBS) for lot in lots))

    @classmethod
    def of_tables(cls, tables: Iterable[pa.Table]) -> Spool:
        """Of tables with the schema of the first, which is empty. `rows` gives back a table."""
        tables = iter(tables)
        return cls(next(tables).schema, (batch for table in tables for batch in table.to_batches()))

    def _append(self, batch: pa.RecordBatch) -> None:
        try:
            self._offsets.append(self.size + self._file.write(batch.serialize()))
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Could not keep the source's rows in {tempfile.gettempdir()}: {error}. No call "
                "was made. Set TMPDIR to a folder with room for them."
            ) from None
        self._firsts.append(len(self) + len(batch))

    def __len__(self) -> int:
        return self._firsts[-1]

    @property
    def size(self) -> int:
        return self._offsets[-1]

    def _batch(self, index: int) -> pa.RecordBatch:
        start, end = self._offsets[index : index + 2]
        data = pa.py_buffer(os.pread(self._file.fileno(), end - start, start))
        return pa.ipc.read_record_batch(data, self._schema)

    def rows(self, start: int, end: int) -> Any:
        low, high = bisect_right(self._firsts, start) - 1, bisect_left(self._firsts, end)
        table = pa.Table.from_batches(map(self._batch, range(low, high)), self._schema)
        table = table.slice(start - self._firsts[low], end - start)
        return table["row"].to_pylist() if self._schema is _BLOBS else table

"""Arrow files and streams, which saved datasets consist of. A piece is a range of batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from prefect_chunks.sources import pandas_index
from prefect_chunks.sources.model import BLOCKS_A_PIECE, Cut, Input, Piece
from prefect_chunks.sources.records import Columns
from prefect_chunks.sources.unpacking import stored
from prefect_chunks.storage.columns.tables import typed
from prefect_chunks.storage.errors import InexactError, SourceError, StorageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parts import END_OF_STREAM

_FILE_MAGIC = b"ARROW1"
_BATCH_BYTES = 1 << 20


@contextmanager
def decoding(source: Input, scanned: bool = False) -> Iterator[None]:
    """Turn Arrow's complaints into one that names the file."""
    try:
        yield
    except StorageError:
        raise
    except InexactError as error:
        raise SourceError(f"{source.place}: {error}") from None
    except (pa.ArrowException, OSError, EOFError, MemoryError, UnicodeDecodeError) as error:
        if scanned:
            raise source.changed() from None
        cause = str(error).strip().removesuffix(".") or "a block claims more than fits in memory"
        raise SourceError(
            f"{source.place} is not a whole {source.format} file: {cause}. "
            "Copy it again, or name its real format with format=."
        ) from None


def columns(source: Input, table: pa.Table, first: int) -> Columns:
    return Columns(typed(table), lambda index: f"{source.place}, row {first + index}")


def as_stream(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[Any]:
    """An Arrow stream in small batches that each decode on their own."""
    plain = typed(pa.Table.from_batches([], schema)).schema
    yield plain.with_metadata(pandas_index.metadata_of(schema)).serialize()
    for batch in batches:
        table = typed(pa.table(batch))
        rows = max(1, _BATCH_BYTES * len(table) // max(1, table.nbytes))
        yield from (small.serialize() for small in table.to_batches(rows) if len(small))
    yield END_OF_STREAM


def _stream(reader: Any, file: Any) -> Iterator[tuple[pa.RecordBatch, int, int]]:
    """Each batch with its range. Arrow itself takes a stream cut off between batches for whole."""
    start = file.tell()
    for batch in reader:
        yield batch, start, file.tell()
        start = file.tell()
    if file.tell() == start:
        raise EOFError("its end is missing")


def _rewritten(source: Input) -> Iterator[Any]:
    with source.open() as file, decoding(source):
        if source.read(0, len(_FILE_MAGIC)) == _FILE_MAGIC:
            reader = pa.ipc.open_file(file)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            reader = pa.ipc.open_stream(file)
            batches = (batch for batch, _, _ in _stream(reader, file))
        yield from as_stream(reader.schema, batches)


def _can_seek(source: Input, cut: Cut) -> bool:
    assert source.folder
    with source.open() as file, decoding(source):
        if file.read(len(_FILE_MAGIC)) == _FILE_MAGIC:
            return False
        file.seek(0)
        reader = pa.ipc.open_stream(file)
        for batch, start, end in _stream(reader, file):
            mapped = source.folder.is_local and batch.nbytes <= end - start
            if reader.stats.num_dictionary_batches:
                return False
            return mapped or not cut.is_dwarfed(batch.nbytes, len(batch))
    return True


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    if _can_seek(source, cut):
        return source
    return stored(source, scratch, "arrow", _rewritten(source))


def _step(cut: Cut, first: pa.RecordBatch) -> int:
    size, rows = BLOCKS_A_PIECE * first.nbytes, BLOCKS_A_PIECE * len(first)
    return cut.refined(size, rows).step(size, rows)


def scan(source: Input, cut: Cut) -> list[Piece]:
    return pandas_index.noted(list(_pieces(source, cut)), schema_of(source))


def _pieces(source: Input, cut: Cut) -> Iterator[Piece]:
    held: list[pa.RecordBatch] = []
    start = end = skip = first = rows = size = step = 0

    def piece() -> Piece:
        key = columns(source, pa.Table.from_batches(held, reader.schema), first).key()
        return Piece(start, end, first, rows, size, key.hex(), skip=skip)

    with source.open() as file, decoding(source):
        reader = pa.ipc.open_stream(file)
        for batch, begins, end in _stream(reader, file):  # noqa: B007
            batch.validate(full=True)
            taken = 0
            while taken < len(batch):
                step = step or _step(cut, batch)
                if not held:
                    start, skip = begins, taken
                wanted = cut.wanted(size, rows, step)
                held.append(part := batch.slice(taken, wanted))
                taken, rows, size = taken + len(part), rows + len(part), size + part.nbytes
                if len(part) == wanted:
                    yield piece()
                    held, first, rows, size = [], first + rows, 0, 0
        if held or not first:
            yield piece()


def schema_of(source: Input) -> pa.Schema:
    """From its own bytes alone: opening a remote file would fetch megabytes for every piece."""
    head = source.read(0, 8)
    length = int.from_bytes(head.removeprefix(END_OF_STREAM[:4])[:4], "little")
    return pa.ipc.open_stream(source.read(0, len(head) + length)).schema


def read(source: Input, piece: Piece) -> Columns:
    assert source.folder
    with decoding(source, scanned=True):
        schema = schema_of(source)
        if source.folder.is_local:
            with pa.memory_map(source.folder.path(source.name)) as file:
                data = file.read_buffer()[piece.start : piece.end]
        else:
            data = pa.py_buffer(source.read(piece.start, piece.end))
        messages = pa.ipc.MessageReader.open_stream(data) if piece.rows else []
        table = pa.Table.from_batches(
            [pa.ipc.read_record_batch(m, schema) for m in messages], schema
        )
        batches = table.slice(piece.skip, piece.rows).to_batches()
        for batch in batches:
            batch.validate(full=True)
        # Copied, so that the rows no longer follow the mapped file.
        copies = [pa.ipc.read_record_batch(batch.serialize(), schema) for batch in batches]
        records = columns(source, pa.Table.from_batches(copies, schema), piece.first)
    if records.key().hex() != piece.checksum:
        raise source.changed()
    return pandas_index.restored(records, piece)

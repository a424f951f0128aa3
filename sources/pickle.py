"""A pickled list of rows. It can only be loaded whole, so that is done once, into a copy."""

import pickle
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from prefect_chunks.sources import arrow, memory
from prefect_chunks.sources.blobs import pickled_rows
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Parsed, Records
from prefect_chunks.sources.unpacking import stored
from prefect_chunks.storage.errors import SourceError, StorageError
from prefect_chunks.storage.folder import Folder

_SCHEMA = pa.schema({"row": pa.large_binary()})
_STEP = 1000


def _batches(source: Input) -> Iterator[pa.RecordBatch]:
    with source.open() as file:
        while file.read(1):  # `pickle.dump` may have been called several times.
            file.seek(-1, 1)
            items = _load(source, file)
            for start in range(0, len(items), _STEP):
                rows = memory.as_rows(list(items[start : start + _STEP]), start, source.place)
                yield pa.record_batch([pickled_rows(rows)], schema=_SCHEMA)


def _load(source: Input, file: Any) -> Any:
    try:
        items = pickle.load(file)
    except StorageError:
        raise
    except Exception as error:
        raise SourceError(
            f"{source.place} cannot be unpickled: {error} ({type(error).__name__}). "
            "Copy it again, or install what it needs."
        ) from None
    if not isinstance(items, list | tuple):
        raise SourceError(
            f"{source.place} holds a {type(items).__name__}, not a list of dicts. "
            "Load it yourself and pass the rows as the source."
        )
    return items


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    return stored(source, scratch, "pickle", arrow.as_stream(_SCHEMA, _batches(source)))


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    return (piece for piece in arrow.scan(source, cut) if piece.rows)


def read(source: Input, piece: Piece) -> Records:
    blobs = arrow.read(source, piece)
    return Parsed(blobs.table["row"].to_pylist(), blobs.place)

"""A named index of evenly spaced integers, which pandas stores as metadata instead of a column."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from prefect_chunks.sources.model import Piece
from prefect_chunks.sources.records import Columns


def metadata_of(schema: pa.Schema) -> dict[bytes, bytes]:
    """What a copy of the file has to keep."""
    return {key: value for key, value in (schema.metadata or {}).items() if key == b"pandas"}


def _named_range(schema: pa.Schema) -> tuple[str, range] | None:
    try:
        (index,) = json.loads(metadata_of(schema)[b"pandas"])["index_columns"]
        name: Any = index["name"]
        values = range(index["start"], index["stop"], index["step"])
    except KeyError, TypeError, ValueError:  # There is none, or it is stored as columns.
        return None
    return None if name is None or str(name) in schema.names else (str(name), values)


def noted(pieces: list[Piece], schema: pa.Schema) -> list[Piece]:
    """All the pieces of a file, each with its part of the index among its details."""
    if not (index := _named_range(schema)):
        return pieces
    name, values = index
    if len(values) != sum(piece.rows for piece in pieces):
        notice = (
            f"the pandas index {name!r} is left out, because the file has only some of the frame's "
            "rows and does not say which. Write it again after reset_index()."
        )
        return [replace(piece, notices=(notice,)) for piece in pieces]
    starts = ([name, values.start + piece.first * values.step, values.step] for piece in pieces)
    return [
        replace(piece, details={**(piece.details or {}), "index": start})
        for piece, start in zip(pieces, starts, strict=True)
    ]


def restored(records: Columns, piece: Piece) -> Columns:
    if "index" not in (piece.details or {}):
        return records
    name, start, step = piece.details["index"]
    return records.with_column(name, pa.array(start + step * np.arange(len(records))))

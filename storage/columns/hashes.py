"""A quick 64-bit hash for each row of a table. It tells rows apart, and is never a cache key."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from prefect_chunks.storage.columns.arrays import items_of
from prefect_chunks.storage.columns.schemas import family, is_list

_ODD = np.uint64(0x9E3779B97F4A7C15)


def mixed(a: Any, b: Any) -> Any:
    """A hash of each pair of integers."""
    both = (a.astype(np.uint64) * _ODD + b.astype(np.uint64)) * _ODD
    return both ^ (both >> np.uint64(32))


def ordinals(counts: Any) -> Any:
    """The ranges `0 .. count`, end to end."""
    counts = counts.astype(np.int64)
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def occurrences(values: Any) -> Any:
    """For each value, how many equal ones come before it."""
    counts = np.zeros(len(values), np.int64)
    ordered = np.sort(values)
    if (ordered[1:] == ordered[:-1]).any():
        ranks = np.arange(len(values)) - np.searchsorted(ordered, ordered)
        counts[np.argsort(values, kind="stable")] = ranks
    return counts


def hashes_of_bytes(values: Iterable[Any]) -> Any:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, values), np.uint64)


def hashes_of_rows(table: pa.Table) -> Any:
    batches = (_of_columns(batch.columns, len(batch)) for batch in table.to_batches())
    found = np.concatenate([np.empty(0, np.uint64), *batches])
    return found if table.num_columns else np.zeros(table.num_rows, np.uint64)


def _of_columns(arrays: Iterable[pa.Array], rows: int) -> Any:
    found = np.zeros(rows, np.uint64)
    for array in arrays:
        found = mixed(found, _of_values(array))
    return found


def _of_values(array: pa.Array) -> Any:
    kind, count = array.type, len(array)
    if array.null_count == count:
        return np.zeros(count, np.uint64)
    if isinstance(array, pa.ExtensionArray):
        return _of_values(array.storage)
    if pa.types.is_struct(kind):
        found = _of_columns(array.flatten(), count)
    elif is_list(kind):
        lengths = array.value_lengths().fill_null(0).to_numpy()
        places = ordinals(lengths) + 1  # Mixed twice, or two items could swap them unnoticed.
        sums = np.cumsum(mixed(mixed(_of_values(items_of(array)), places), places))
        found = np.diff(np.append(np.uint64(0), sums)[np.append(0, np.cumsum(lengths))])
    elif family(kind) in ("text", "bytes"):
        found = hashes_of_bytes(array.cast(pa.large_binary()).fill_null(b"").to_pylist())
    elif kind.bit_width in (8, 16, 32, 64):
        found = np.frombuffer(array.buffers()[1], f"<u{kind.byte_width}", array.offset + count)
        found = found[array.offset :]
    else:
        return _of_values(array.cast(pa.string()))
    found = found.astype(np.uint64) ^ _ODD  # So that a zero or an empty list differs from a null.
    return found * array.is_valid().to_numpy(zero_copy_only=False) if array.null_count else found

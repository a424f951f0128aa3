"""Values as bytes that depend on their content alone, so that every run gives a row the same key.

Plain pickles do not: they record which objects are shared, the order in which this process happens
to hold a set (as every pydantic model has), and the address of a tensor.
"""

import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from numbers import Number
from types import FunctionType, SimpleNamespace
from typing import Any

import xxhash

from prefect_chunks.storage.columns.plain import plain

_COMMON = {str, int, float, bytes, dict, list, tuple}


def _dumped(values: Iterable[Any], make: Any, write: Callable[[bytes], Any]) -> Iterator[None]:
    """Pauses after each value has been written."""
    pickler = make(SimpleNamespace(write=write), protocol=4)
    pickler.fast = True
    return map(pickler.dump, values)


def pickled(values: Iterable[Any], make: Any = pickle.Pickler) -> list[bytes]:
    """A blob for each value that a reader made. The user's own need `make` from `pickler_for`."""
    writes: list[bytes] = []
    ends = [len(writes) for _ in _dumped(values, make, writes.append)]
    if len(writes) == len(ends):  # Only a large value takes several writes.
        return writes
    return [b"".join(writes[start:end]) for start, end in pairwise([0, *ends])]


def hashed(values: Iterable[Any], make: Any = pickle.Pickler) -> list[bytes]:
    """The 16-byte hash of each blob that `pickled` would give, without holding the blob."""
    hasher, hashes = xxhash.xxh3_128(), []
    for _ in _dumped(values, make, hasher.update):
        hashes.append(hasher.digest())
        hasher.reset()
    return hashes


def pickler_for(rows: Sequence[Any], script_names: set[str] | None = None) -> Any:
    """It adds to `script_names` the classes and functions of the running script that the rows hold."""
    with suppress(_NotBuiltInError):  # `_Steady` gives the same bytes for these, but slowly.
        probe = _OnlyBuiltIn(SimpleNamespace(write=len), protocol=3)  # Where a set is an object.
        probe.fast = True
        probe.dump(rows)
        return pickle.Pickler
    return partial(_Steady, set() if script_names is None else script_names)


def pickled_rows(rows: Sequence[Any], script_names: set[str] | None = None) -> list[bytes]:
    return pickled(rows, pickler_for(rows, script_names))


def unpickled(blobs: Sequence[bytes]) -> Iterator[Any]:
    reader = _Reader(io.BytesIO(b"".join(blobs)))
    return (reader.load() for _ in blobs)


class _NotBuiltInError(Exception):
    pass


class _OnlyBuiltIn(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise _NotBuiltInError


class _Steady(pickle.Pickler):
    def __init__(self, script_names: set[str], file: Any, protocol: int) -> None:
        super().__init__(file, protocol)
        self._script_names = script_names
        self._tensor = getattr(sys.modules.get("torch"), "Tensor", None)

    def persistent_id(self, value: Any) -> Any:
        """A function and the argument from which it makes this value, if its pickle would vary."""
        if (kind := type(value)) in _COMMON:
            return None
        if kind in (set, frozenset) and len(value) > 1 and not _are_numbers(value):
            return kind, sorted(value, key=lambda item: pickled_rows([item]))
        if kind is self._tensor and not vars(value):
            like = {name: getattr(value, name) for name in ("dtype", "device", "requires_grad")}
            with suppress(TypeError, RuntimeError):  # A sparse one is pickled as dense parts.
                return partial(sys.modules["torch"].tensor, **like), plain(value)
        if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
            self._script_names.add(value.__qualname__)
        return None


def _are_numbers(items: Iterable[Any]) -> bool:
    """Or tuples of them. Their hashes, and so their order in a set, are the same in any process."""
    return all(_are_numbers(i) if isinstance(i, tuple) else isinstance(i, Number) for i in items)


class _Reader(pickle.Unpickler):
    def persistent_load(self, recipe: Any) -> Any:
        make, argument = recipe
        return make(argument)

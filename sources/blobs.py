"""Values as bytes that depend on their content alone, so that every run gives a row the same key.

Plain pickles do not: they record which objects are shared, the order in which this process happens
to hold a set (as every pydantic model has), and the address of a tensor.
"""

import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

from prefect_chunks.storage.columns.plain import plain

Defined = Mapping[str, Any]
"""The classes and functions of the user's script that blobs name. A worker cannot import them."""
_SCRIPT = "__main__"
_COMMON = {str, int, float, bytes, dict, list, tuple}


def pickled(values: Iterable[Any], make: Any = pickle.Pickler) -> list[bytes]:
    """A blob for each value that a reader made. For the user's own, there is `pickled_rows`."""
    blobs: list[bytes] = []
    writes: list[bytes] = []
    pickler = make(SimpleNamespace(write=writes.append), protocol=4)
    pickler.fast = True
    for value in values:
        pickler.dump(value)
        blobs.append(b"".join(writes))
        writes.clear()
    return blobs


def pickled_rows(rows: Sequence[Any]) -> tuple[list[bytes], Defined]:
    defined: dict[str, Any] = {}
    with suppress(_NotBuiltInError):  # `_Steady` gives the same bytes for these, but slowly.
        probe = _OnlyBuiltIn(SimpleNamespace(write=len), protocol=3)  # Where a set is an object.
        probe.fast = True
        probe.dump(rows)
        return pickled(rows), defined
    return pickled(rows, partial(_Steady, defined)), defined


def unpickled(blobs: Sequence[bytes], defined: Defined) -> Iterator[Any]:
    reader = _Reader(io.BytesIO(b"".join(blobs)))
    reader.defined = defined
    return (reader.load() for _ in blobs)


class _NotBuiltInError(Exception):
    pass


class _OnlyBuiltIn(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise _NotBuiltInError


class _Steady(pickle.Pickler):
    def __init__(self, defined: dict[str, Any], file: Any, protocol: int) -> None:
        super().__init__(file, protocol)
        self._defined, self._tensor = defined, getattr(sys.modules.get("torch"), "Tensor", ())

    def persistent_id(self, value: Any) -> Any:
        """A function and the argument from which it makes this value, if its pickle would vary."""
        if type(value) in _COMMON:
            return None
        if isinstance(value, (set, frozenset)):
            if len(value) > 1 and not set(map(type, value)) <= {bool, int, float}:
                return type(value), sorted(value, key=lambda item: pickled_rows([item])[0])
        elif isinstance(value, self._tensor):
            make = partial(sys.modules["torch"].tensor, dtype=value.dtype, device=value.device)
            return make, plain(value)
        elif isinstance(value, (type, FunctionType)) and value.__module__ == _SCRIPT:
            self._defined[value.__qualname__] = value
        return None


class _Reader(pickle.Unpickler):
    defined: Defined

    def persistent_load(self, recipe: Any) -> Any:
        make, argument = recipe
        return make(argument)

    def find_class(self, module: str, name: str) -> Any:
        if module == _SCRIPT and name in self.defined:
            return self.defined[name]
        return super().find_class(module, name)

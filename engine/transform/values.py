"""Hashing the values that a transform reads, alike in every process and on every machine."""

import enum
import functools
import io
import logging
import os
import queue
import random
import re
import threading
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from prefect_chunks.engine.transform.project import Project
from prefect_chunks.sources.blobs import pickled
from prefect_chunks.sources.records import Columns
from prefect_chunks.storage.columns.plain import plain
from prefect_chunks.storage.columns.tables import as_table
from prefect_chunks.storage.errors import InexactError
from prefect_chunks.storage.redact import (
    MASK,
    environment_secrets,
    is_surely_secret,
    secrets_in,
    without_secrets,
)
from prefect_chunks.storage.sealed import checksum, digest

SCALARS = {type(None), bool, int, float, complex, str, bytes}
# Objects that coordinate or report, and so cannot shape a row.
INERT = (
    logging.Logger,
    logging.LoggerAdapter,
    logging.Handler,
    io.IOBase,
    queue.Queue,
    queue.SimpleQueue,
    threading.Thread,
    Executor,
    type(os.environ),
)
INERT_HOMES = {"_thread", "threading", "asyncio", "multiprocessing", "_contextvars", "weakref"}
INERT_HOMES |= {"tqdm", "rich", "loguru", "structlog", "filelock"}
_SHARED_GENERATORS = [getattr(module.random, "__self__", module) for module in (random, np.random)]
_SETTING = re.compile(
    r"model|checkpoint|revision|deployment|engine|prompt|temperature|top_[pk]|base_url|endpoint$"
)


class _LiveError(Exception):
    """An object's state cannot be read."""


class ValueHasher(ABC):
    """Digests of values. Code that is met among them is left to the subclass."""

    def __init__(self, project: Project, secrets: set[str]) -> None:
        """The `secrets` that are met are added to that set."""
        self.project, self._met = project, secrets
        self.live: list[Any] = []
        """The objects met so far that have no stable hash."""
        self._seen: dict[int, tuple[Any, str, list[Any]]] = {}
        self._in_library = False
        self._secrets = environment_secrets()

    @abstractmethod
    def code(self, value: Any, in_library: bool) -> Any:
        """What stands for a function, a class or a module."""

    def value(self, value: Any, name: object = "") -> str:
        if isinstance(value, str | bytes) or hasattr(type(value), "get_secret_value"):
            self._met.update(secrets_in(value, name))
        if is_surely_secret(name, value) or (type(value) is str and value in self._secrets):
            return MASK
        if type(value) is str:
            return ascii(self.project.relative(without_secrets(value) if "://" in value else value))
        if type(value) in SCALARS:
            return hex(value) if type(value) is int else ascii(value)
        if id(value) in self._seen:
            _, known, live = self._seen[id(value)]
            self.live += live
            return known
        self._seen[id(value)] = value, "cycle", []
        before = len(self.live)
        try:
            known = digest(self._describe(value))
        finally:
            del self._seen[id(value)]
        self._seen[id(value)] = value, known, self.live[before:]
        return known

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, dict) and len(value) > 1000:
            items = [*value, *value.values()] if kind is dict else value
            if set(map(type, items)) <= SCALARS:
                return checksum(pickled([value])[0])
        if kind in (list, tuple):
            return [kind.__name__, *map(self.value, value)]
        if kind in (dict, types.MappingProxyType):
            return self.items(value)
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.value, value))]
        if isinstance(value, types.FunctionType | types.ModuleType) or (
            isinstance(value, type) and not typing.get_origin(value)
        ):
            return self._outside_library(
                functools.partial(self.code, in_library=self._in_library), value
            )
        if (parts := _parts(value)) is not None:
            return [kind.__name__, self.value(parts)]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            content = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            return [str(value.dtype), value.shape, checksum(content)]
        if self.project.owns(kind.__module__):
            return self._outside_library(self._instance, value)
        if any(value is shared for shared in _SHARED_GENERATORS):
            return "inert"
        if isinstance(value, INERT) or kind.__module__.partition(".")[0] in INERT_HOMES:
            if self._in_library and kind.__module__ == "_thread":
                raise _LiveError  # A library's object that holds a lock is a client, not data.
            return "inert"
        return self._library_object(value)

    def items(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [[self.value(key), self.value(item, key)] for key, item in list(mapping.items())]

    def _outside_library(self, describe: Any, value: Any) -> Any:
        before, self._in_library = self._in_library, False
        try:
            return describe(value)
        finally:
            self._in_library = before

    def _instance(self, value: Any) -> Any:
        """An object of the user's own class: the class, and the attributes one by one."""
        slots = {
            name: getattr(value, name, None)
            for kind in type(value).__mro__
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType) and name != "__pydantic_fields_set__"
        }
        state = {**slots, **getattr(value, "__dict__", {})}
        bases: Any = (str, bytes, int, float, tuple, list, dict)
        content = [base(value) for base in bases if isinstance(value, base)]
        return [self.value(type(value)), self.items(state), self.value(content)]

    def _library_object(self, value: Any) -> Any:
        kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__qualname__}"
        before, self._in_library = self._in_library, True
        try:
            return [kind, self._state(value)]
        except (_LiveError, RecursionError):
            if before:
                raise _LiveError from None
            self.live.append(value)
            return [kind, self.items(settings_of(value, 3))]
        finally:
            self._in_library = before

    def _state(self, value: Any) -> Any:
        if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            raise _LiveError  # Its state differs in every process, unless its builder seeds it.
        try:
            if (table := as_table(value)) is not None:
                index = getattr(value, "index", None)
                return [
                    Columns(table, str).key().hex(),
                    self.value(index is not None and list(index)),
                ]
        except InexactError:
            pass
        try:
            if hasattr(type(value), "detach"):
                return self.value(plain(value))
            reduced = value.__reduce_ex__(4)
        except Exception:
            raise _LiveError from None
        if isinstance(reduced, str):
            return reduced
        parts = [list(p) if isinstance(p, typing.Iterator) else p for p in reduced[1:5]]
        return self.value(parts)


def _parts(value: Any) -> Any:
    """The values that make up a wrapper or a simple object. None for any other object."""
    if isinstance(value, functools.partial | functools.partialmethod):
        return value.func, value.args, dict(sorted(value.keywords.items()))
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
        return value.__name__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property | functools.singledispatchmethod):
        return value.func
    if isinstance(value, enum.Enum):
        return type(value), value.name, value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, re.Pattern):
        return value.pattern, value.flags
    if typing.get_origin(value):
        return typing.get_origin(value), typing.get_args(value)
    if isinstance(value, staticmethod | classmethod):
        return value.__func__
    if type(value).__module__.partition(".")[0] in ("functools", "prefect") and callable(value):
        return getattr(value, "__wrapped__", None)  # A cache, or a task.
    return None


def settings_of(value: Any, depth: int) -> dict[str, Any]:
    """The attributes of a live object, and of its parts, that say which model or code it runs."""
    if hasattr(type(value), "named_parameters"):  # A PyTorch module that cannot be pickled.
        return {name: plain(weights) for name, weights in value.state_dict().items()}
    found: dict[str, Any] = {}
    for name, item in list(getattr(value, "__dict__", {}).items()):
        if name == "__wrapped__" or (type(item) in SCALARS and _SETTING.search(name)):
            found[name] = item
        elif name.endswith("base_url"):
            found[name] = str(item)
        elif depth and not callable(item):
            found |= {f"{name}.{key}": inner for key, inner in settings_of(item, depth - 1).items()}
    return found

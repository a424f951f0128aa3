"""Hashing the values that a step reads, alike in every process and on every machine.

An object is only ever looked at through its attributes and the pickle protocol, so it is unchanged.
"""

import argparse
import enum
import functools
import io
import os
import re
import sys
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from prefect_chunks.engine.fingerprint import objects
from prefect_chunks.engine.fingerprint.mentions import Mentions
from prefect_chunks.engine.fingerprint.objects import SCALARS, attributes, is_a, package_of
from prefect_chunks.engine.fingerprint.project import OURSELVES, Project
from prefect_chunks.storage.checksums import checksum, digest
from prefect_chunks.storage.redact import MASK, is_surely_secret, secrets_in, without_secrets


class ValueHasher(ABC):
    """Digests of values. Code that is met among them is left to the subclass."""

    def __init__(self, project: Project) -> None:
        self.project, self.mentions = project, Mentions()
        self.secrets: set[str] = set()
        self.packages: set[str] = set()
        self.holders: list[Any] = []
        """The objects that lead to the one that is being hashed, outermost first."""
        self._seen: dict[int, tuple[Any, str]] = {}
        self._hidden = {v for k, v in os.environ.items() if len(v) > 7 and is_surely_secret(k, v)}

    @abstractmethod
    def code(self, value: Any) -> Any:
        """What stands for a function, a class or a module."""

    @abstractmethod
    def member(self, name: str, value: Any) -> str:
        """The digest of an attribute of the user's own object or class."""

    @abstractmethod
    def origin(self, is_needed: bool) -> Any:
        """What stands for the statements that built the current object, if they can be found."""

    def value(self, value: Any, name: object = "", is_key: bool = False) -> str:
        kind = type(value)
        if kind in (str, bytes) or hasattr(kind, "get_secret_value"):
            if is_surely_secret(name, value) or (kind is str and value in self._hidden):
                self.secrets.update(secrets_in(value, "secret"))
                return MASK
            if kind is str and "://" in value:
                self.secrets.update(secrets_in(value))
                value = without_secrets(value)
        if kind in SCALARS:
            if not is_key and (
                (kind is str and len(value) < 1024) or (kind is int and abs(value) < 1e9)
            ):
                self.mentions.texts.add(str(value))
            value = self.project.portable(value) if kind is str else value
            return checksum(value) if kind is bytes else hex(value) if kind is int else ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle {len(self.holders)}"
            self.holders.append(value)
            try:
                content = self._describe(value) if len(self.holders) < 60 else self._deep(value)
                self._seen[id(value)] = value, digest(content)
            finally:
                self.holders.pop()
        return self._seen[id(value)][1]

    def items(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [[self.value(k, is_key=True), self.value(v, k)] for k, v in list(mapping.items())]

    def is_record(self, value: Any) -> bool:
        """Whether each of its attributes is the user's to set."""
        plain = issubclass(type(value), argparse.Namespace | types.SimpleNamespace)
        return plain or (self.project.owns(type(value).__module__) and not isinstance(value, type))

    def _deep(self, value: Any) -> Any:
        return [type(value).__name__, self.origin(is_needed=True)]

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if hasattr(kind, "__fingerprint__"):
            return self.value(value.__fingerprint__())
        if kind in (list, tuple, dict, set, frozenset) and len(value) > 1000:
            items = [*value, *value.values()] if kind is dict else value
            if set(map(type, items)) <= SCALARS:
                text = ascii(sorted(map(ascii, value)) if kind in (set, frozenset) else value)
                return checksum(text.replace(self.project.root + "/", "").encode())
        if kind in (list, tuple):
            return [kind.__name__, *map(self.value, value)]
        if kind in (dict, types.MappingProxyType):
            return self.items(value)
        if kind in (set, frozenset):
            ordered = sorted(value, key=lambda item: getattr(item, "__name__", ""))
            return ["set", *sorted(self.value(item, is_key=True) for item in ordered)]
        if issubclass(kind, types.FunctionType | types.ModuleType | type):
            return self.code(value)
        if (parts := _parts(value)) is not None:
            return self.value(parts)
        if package_of(value) == OURSELVES:  # Only the user's functions and arguments in it count.
            held = [v for v in attributes(value).values() if v and type(v) not in SCALARS]
            return sorted(map(self.value, held))
        if self.is_record(value):
            state = objects.lasting(value, attributes(value), is_library=False)
            bases: Any = (str, bytes, int, float, tuple, list, dict, set)
            content = [base(value) for base in bases if issubclass(kind, base)]
            members = [[name, self.member(name, item)] for name, item in state.items()]
            return [self.value(kind), members, self.value(content)]
        self.packages.add(package_of(value))
        return "inert" if objects.is_inert(value) else [kind.__name__, self._library_object(value)]

    def _library_object(self, value: Any) -> Any:
        if (content := objects.array_content(value)) is not None:
            return content
        if (address := objects.address(value)) or objects.is_live(value):
            settings = self.items(objects.settings(value, only_plain=bool(address)))
            return [settings, self.value(address) if address else self.origin(is_needed=False)]
        if is_a(value, "random.Random", "numpy.Generator", "numpy.RandomState"):
            return self.origin(is_needed=False) or self._reduced(value)
        return self._reduced(value)

    def _reduced(self, value: Any) -> Any:
        try:
            reduced = value.__reduce_ex__(4)
        except Exception:  # Native state that cannot be read.
            state = objects.lasting(value, attributes(value))
            inside = any(package_of(holder) == package_of(value) for holder in self.holders[:-1])
            return [self.items(state), self.origin(is_needed=not state and not inside)]
        if isinstance(reduced, str):
            return reduced
        parts = [list(p) if isinstance(p, Iterator) else p for p in reduced[1:5]]
        if len(parts) > 1 and type(parts[1]) is dict:
            parts[1] = objects.lasting(value, parts[1])
        return self.value(parts)


def _parts(value: Any) -> Any:
    """The values that make up a wrapper or a simple object. None for any other object."""
    kind = type(value)
    if issubclass(kind, functools.partial | functools.partialmethod):
        return value.func, value.args, dict(sorted(value.keywords.items()))
    if kind in (types.MethodType, staticmethod, classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
        return value.__name__, value.__self__
    if kind is property:
        return value.fget, value.fset
    if kind in (functools.cached_property, functools.singledispatchmethod):
        return getattr(value, "dispatcher", value.func)
    if issubclass(kind, enum.Enum):
        return kind, value.name, value.value
    if is_a(value, "pathlib.PurePath"):
        return os.fspath(value)
    if kind in (io.TextIOWrapper, io.BufferedReader) and getattr(value, "mode", "") in ("r", "rb"):
        return value.name
    if kind is re.Pattern:
        return value.pattern, value.flags
    if kind is typing.ForwardRef:
        return value.__forward_arg__
    if typing.get_origin(value):
        return typing.get_origin(value), typing.get_args(value)
    if kind.__name__ == "TypeAliasType":
        return value.__name__, value.__value__
    if is_a(value, "pydantic.TypeAdapter"):
        return value._type, value._config
    if is_a(value, "pydantic.FieldInfo", "dataclasses.Field", "attr.Attribute"):
        said = {k: v for k, v in attributes(value).items() if v is not None and k[0] != "_"}
        return {k: v for k, v in sorted(said.items()) if k not in ("annotation", "type")}
    if package_of(value) in ("functools", "prefect") and callable(value):
        return getattr(value, "__wrapped__", None)  # A cache, or a task.
    if is_a(value, "sqlite3.Connection"):
        with suppress(sys.modules["sqlite3"].Error):
            return [row[2] for row in objects.databases(value) if row[2]] or None
    return None

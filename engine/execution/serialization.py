"""Sending a step to another process, and making sure that what arrives is what was hashed."""

import dataclasses
import functools
import importlib
import io
import marshal
import operator
import pickle
import pkgutil
import sys
import threading
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from prefect_chunks.engine.fingerprint.code import Fingerprint, walk
from prefect_chunks.engine.fingerprint.values import is_lazy_import
from prefect_chunks.engine.steps.definition import Step

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED_FUNCTION = type(functools.cache(int))
_REGISTRY = threading.Lock()
_Way = tuple[Iterable[str], dict[str, str]]


class UnsendableError(Exception):
    """Says why each way of sending a step failed."""


def send(
    payload: Any,
    functions: Sequence[Any],
    fingerprint: Fingerprint,
    deliver: Callable[[bytes], None],
    importable: bool,
) -> None:
    """Deliver an object that holds the functions, with the project's code or for it to be imported.

    Import is tried first where the project is known to be `importable`, and else last.
    """
    found = fingerprint.found
    modules = set(found.homes.values())
    by_value: _Way = modules, {}
    by_import: _Way = (), {k: found.parts[k] for k in found.homes if k in found.code_labels}
    ways = [by_import, by_value] if importable else [by_value, by_import]
    problems = []
    for whole_modules, expected in [by_value] if _is_importing(modules) else ways:
        imported = modules - set(whole_modules)
        needed = {key: value for key, value in found.needed.items() if key[0] not in imported}
        try:
            return deliver(_pack((payload, functions, expected, needed), whole_modules))
        except Exception as error:
            problems.append(str(error))
    raise UnsendableError("; ".join(dict.fromkeys(problems)))


def receive(packed: bytes) -> Any:
    """The payload that was sent.

    Raises:
        ImportError: A module that was imported here differs from the sender's, because its file was
            edited, or one of its variables was set, after the sender imported it.
    """
    payload, functions, expected, needed = pickle.loads(packed)
    for (module, name), value in needed.items():  # A module that was sent whole may not exist here.
        with suppress(ImportError):
            importlib.import_module(module)
        setattr(sys.modules.setdefault(module, type(sys)(module)), name, value)
    for (module, _), value in needed.items():  # The globals of a function that was sent are a copy.
        if getattr(value, "__globals__", {}).get("__name__") == module:
            value.__globals__.update({k[1]: v for k, v in needed.items() if k[0] == module})
    found = walk(functions, {}).parts if expected else {}
    if differing := [label for label, value in expected.items() if found.get(label) != value]:
        raise ImportError(f"{differing[0]} differs from what importing its module gives")
    return payload


def _pack(content: Any, whole_modules: Iterable[str]) -> bytes:
    """Code in `whole_modules` travels too, instead of being imported there."""
    with _REGISTRY:
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in whole_modules if name not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            stream = io.BytesIO()
            _Pickler(stream).dump(content)
            return stream.getvalue()
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if is_lazy_import(value):
            return operator.getitem, ([value.resolve()], 0)
        if type(value) is ForwardRef:  # Without the namespaces that it was made in.
            make = functools.partial(ForwardRef, module=value.__forward_module__)
            return make, (value.__forward_arg__,)
        if type(value) in _LOCKS:  # As after a fork, each process has a lock of its own.
            return _new_lock, (type(value).__name__,)
        if value is dataclasses.MISSING:  # A copy of it would be taken for a field's default.
            return pkgutil.resolve_name, ("dataclasses:MISSING",)
        if type(value) is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is _CACHED_FUNCTION:  # cloudpickle would send only its name.
            return _cached, (value.__wrapped__, value.cache_parameters())
        if _is_decorated(value):  # cloudpickle finds a step under its name, and would send a copy.
            return _undecorated, (value.__module__, value.__name__)
        if isinstance(value, type) and vars(value).get("__pydantic_complete__") is False:
            with suppress(Exception):  # Else pickling is its first use, and completes it halfway.
                vars(value)["__pydantic_validator__"].title  # noqa: B018
        if isinstance(value, type):  # cloudpickle sends only annotations that were evaluated.
            with suppress(NameError):
                getattr(value, "__annotations__", None)
        try:
            return super().reducer_override(value)
        except NameError:  # A function's annotation has a name that only type checkers import.
            return super().reducer_override(_with_quoted_annotations(value))


def _with_quoted_annotations(function: FunctionType) -> FunctionType:
    parts = function.__name__, function.__defaults__, function.__closure__, function.__kwdefaults__
    copy = FunctionType(function.__code__, function.__globals__, *parts)
    copy.__dict__, copy.__qualname__ = function.__dict__, function.__qualname__
    copy.__module__, copy.__doc__ = function.__module__, function.__doc__
    copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy


def _is_decorated(value: Any) -> bool:
    """Whether `@step` has taken the place of this function or class in a module that is imported."""
    if not isinstance(value, FunctionType | type) or value.__module__ == "__main__":
        return False
    found = getattr(sys.modules.get(value.__module__), "__dict__", {}).get(value.__name__)
    is_imported = value.__module__ not in cloudpickle.list_registry_pickle_by_value()
    return is_imported and isinstance(found, Step) and found.calls[0] is value


def _undecorated(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).calls[0]


def _new_lock(name: str) -> Any:
    return next(make for kind, make in _LOCKS.items() if kind.__name__ == name)()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_importing(modules: Iterable[str]) -> bool:
    """Whether the run was started by the import of one of these, which a worker would repeat."""
    specs = (getattr(sys.modules[name], "__spec__", None) for name in modules)
    return any(getattr(spec, "_initializing", False) for spec in specs)

"""Sending a transform to another process, and making sure that what arrives is what was hashed."""

import importlib
import io
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

import cloudpickle

from prefect_chunks.engine.transform.steps import Step
from prefect_chunks.engine.transform.version import Recipe, recipe_of

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_REGISTRY = threading.Lock()
_Way = tuple[Iterable[str], Mapping[str, str]]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:  # As after a fork, each process has a lock of its own.
            return _new_lock, (type(value).__name__,)
        if type(value) is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _new_lock(name: str) -> Any:
    return next(make for kind, make in _LOCKS.items() if kind.__name__ == name)()


class UnsendableError(Exception):
    """Says why each way of sending a transform failed."""


def send(
    steps: list[Step],
    recipe: Recipe,
    deliver: Callable[[bytes, Mapping[str, str]], None],
    importable: bool,
) -> None:
    """Deliver the steps with the project's code, or for import with the parts that must match.

    Import is tried first where the project is known to be `importable`, and else last.
    """
    by_value: _Way = (recipe.modules, {})
    by_import: _Way = ((), recipe.imported)
    ways = [by_import, by_value] if importable else [by_value, by_import]
    problems = []
    for whole_modules, expected in [by_value] if _is_importing(recipe.modules) else ways:
        try:
            return deliver(_pack(steps, recipe, whole_modules), expected)
        except Exception as error:
            problems.append(str(error))
    raise UnsendableError("; ".join(problems))


def _pack(steps: list[Step], recipe: Recipe, whole_modules: Iterable[str]) -> bytes:
    """The steps as bytes. Code in `whole_modules` travels too, instead of being imported there."""
    with _REGISTRY:
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in whole_modules if name not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            stream = io.BytesIO()
            _Pickler(stream).dump((steps, recipe.library_settings))
            return stream.getvalue()
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def unpack(packed: bytes) -> list[Step]:
    steps, library_settings = pickle.loads(packed)
    for (module, name), value in library_settings.items():
        setattr(importlib.import_module(module), name, value)
    return list(steps)


def _is_importing(modules: Iterable[str]) -> bool:
    """Whether the run was started by the import of one of these, which a worker would repeat."""
    specs = (getattr(sys.modules[name], "__spec__", None) for name in modules)
    return any(getattr(spec, "_initializing", False) for spec in specs)


def require_same(steps: list[Step], expected: Mapping[str, str]) -> None:
    """Raise unless the modules that were imported here match those of the flow's process.

    They differ if a file was edited, or a module's variable was set, after that process imported it.
    """
    found = recipe_of([step.function for step in steps], {}).code if expected else {}
    if differing := [label for label, value in expected.items() if found.get(label) != value]:
        raise ImportError(f"{differing[0]} differs from what importing its module gives")

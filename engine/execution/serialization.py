"""Sending a step to another process, and making sure that what arrives is what was hashed."""

import dataclasses
import enum
import functools
import importlib
import inspect
import io
import marshal
import operator
import pickle
import pkgutil
import sys
import threading
from annotationlib import Format, ForwardRef, get_annotations
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import cloudpickle

from prefect_chunks.engine.fingerprint.code import Fingerprint, walk
from prefect_chunks.engine.fingerprint.values import CACHED_FUNCTION, is_lazy_import
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.engine.steps.importing import JobAtImportError, loading

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_REGISTRY = threading.Lock()
_Way = tuple[Iterable[str], dict[str, str]]


class UnsendableError(Exception):
    """Says why each way of sending a step failed."""


def send(
    step: Step, fingerprint: Fingerprint, deliver: Callable[[bytes], None], importable: bool
) -> None:
    """Deliver a step, with the project's code or for it to be imported.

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
        needed |= _taken_by_script(found.homes) if expected else {}
        settings = [setting for setting in found.settings if setting.home not in imported]
        try:
            return deliver(_pack((step, expected, needed, settings), whole_modules))
        except Exception as error:
            problems.append(str(error))
    raise UnsendableError("; ".join(dict.fromkeys(problems)))


def receive(packed: bytes) -> Any:
    """The step that was sent.

    Raises:
        ImportError: A module that was imported here differs from the sender's, because its file was
            edited, or one of its variables was set, after the sender imported it.
    """
    with loading("the step in a worker"):
        return _unpack(io.BytesIO(packed))


def _unpack(stream: io.BytesIO) -> Any:
    sys.argv[1:], depth, digits = pickle.load(stream)  # A module may read them as it is imported.
    sys.setrecursionlimit(max(depth, sys.getrecursionlimit()))
    sys.set_int_max_str_digits(digits)
    step, expected, needed, settings = pickle.load(stream)
    functions = step.calls
    for setting in settings:
        setting.repeat()
    for (module, name), value in needed.items():  # A module that was sent whole may not exist here.
        with suppress(ImportError, JobAtImportError):
            importlib.import_module(module)
        setattr(sys.modules.setdefault(module, type(sys)(module)), name, value)
    calls = (inspect.getattr_static(function, "__call__", None) for function in functions)
    for value in [*needed.values(), *functions, *calls]:  # If sent, they have a copy of globals.
        names = getattr(value, "__globals__", {})
        names.update({k[1]: v for k, v in needed.items() if k[0] == names.get("__name__")})
    found = walk(functions, {}).parts if expected else {}
    if differing := [label for label, value in expected.items() if found.get(label) != value]:
        raise ImportError(f"{differing[0]} differs from what importing its module gives")
    return step


class _Imported(str):
    """A module's variable, as `module:name`. It arrives as the object that the module has there."""

    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, (str(self),)


def _taken_by_script(homes: Mapping[str, str]) -> dict[tuple[str, str], Any]:
    """The script's names for variables that a module's code reads too. A copy would be another object."""
    variables = [(home, label.partition(" ")[0]) for label, home in homes.items()]
    held = {
        id(vars(sys.modules[h])[n]): f"{h}:{n}" for h, n in variables if n in vars(sys.modules[h])
    }
    own = vars(sys.modules["__main__"]).copy().items()
    return {
        ("__main__", name): _Imported(held[id(value)]) for name, value in own if id(value) in held
    }


def _pack(content: Any, whole_modules: Iterable[str]) -> bytes:
    """Code in `whole_modules` travels too, instead of being imported there."""
    with _REGISTRY:
        already = cloudpickle.list_registry_pickle_by_value()
        modules = [sys.modules[name] for name in whole_modules if name not in already]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            stream = io.BytesIO()
            limits = sys.getrecursionlimit(), sys.get_int_max_str_digits()
            pickle.dump((sys.argv[1:], *limits), stream)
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
            return _LOCKS[type(value)], ()
        if value is dataclasses.MISSING:  # A copy of it would be taken for a field's default.
            return pkgutil.resolve_name, ("dataclasses:MISSING",)
        if type(value) is CodeType:  # cloudpickle would drop the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is CACHED_FUNCTION and _under_its_name(value) is not value:
            return _cached, (value.__wrapped__, value.cache_parameters())  # Not just its name.
        if _is_of_llama_index(type(value)):  # Its own pickle drops fields, such as a tokenizer.
            base = sys.modules["pydantic"].BaseModel
            return (
                object.__new__,
                (type(value),),
                base.__getstate__(value),
                None,
                None,
                base.__setstate__,
            )
        if _is_decorated(value):  # cloudpickle finds a step under its name, and would send a copy.
            return _undecorated, (value.__module__, value.__name__)
        if isinstance(value, type) and vars(value).get("__pydantic_complete__") is False:
            with suppress(Exception):  # Else pickling is its first use, and completes it halfway.
                vars(value)["__pydantic_validator__"].title  # noqa: B018
        if isinstance(value, type):  # cloudpickle sends only annotations that were evaluated.
            with suppress(NameError):
                getattr(value, "__annotations__", None)
        if _is_copied_wrongly(value) and super().reducer_override(value) is not NotImplemented:
            raise pickle.PicklingError(f"{value.__name__} can go to them only from a module")
        try:
            return super().reducer_override(value)
        except NameError:  # A function's annotation has a name that only type checkers import.
            return super().reducer_override(_with_quoted_annotations(value))


def _is_of_llama_index(kind: type) -> bool:
    getstate = getattr(kind, "__getstate__", None)
    return getattr(getstate, "__module__", None) == "llama_index.core.schema"


def _is_copied_wrongly(value: Any) -> bool:
    """cloudpickle would leave a msgspec `Struct` without fields, and members without attributes."""
    if isinstance(value, enum.EnumType):
        members: Any = value.__members__.values()
        return any(name[0] != "_" for member in members for name in vars(member))
    above = type(value).__mro__[:-2] if isinstance(value, type) else ()
    return any(isinstance(vars(kind).get("__new__"), BuiltinFunctionType) for kind in above)


def _with_quoted_annotations(function: FunctionType) -> FunctionType:
    parts = function.__name__, function.__defaults__, function.__closure__, function.__kwdefaults__
    copy = FunctionType(function.__code__, function.__globals__, *parts)
    copy.__dict__, copy.__qualname__ = function.__dict__, function.__qualname__
    copy.__module__, copy.__doc__ = function.__module__, function.__doc__
    copy.__annotations__ = get_annotations(function, format=Format.STRING)
    return copy


def _is_decorated(value: Any) -> bool:
    """Whether `@step` has taken the place of this function or class in a module that is imported."""
    found = isinstance(value, FunctionType | type) and _under_its_name(value)
    return isinstance(found, Step) and found.calls[0] is value


def _under_its_name(code: Any) -> Any:
    """What the receiver will find by importing the name of a function or class, if it imports it."""
    if code.__module__ in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return None
    return getattr(sys.modules.get(code.__module__), "__dict__", {}).get(code.__qualname__)


def _undecorated(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name).calls[0]


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_importing(modules: Iterable[str]) -> bool:
    """Whether the run was started by the import of one of these, which a worker would repeat."""
    specs = (getattr(sys.modules[name], "__spec__", None) for name in modules)
    return any(getattr(spec, "_initializing", False) for spec in specs)

"""What the user gave as a transform, as a list of functions to call."""

import functools
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.sealed import digest


@dataclass(frozen=True)
class Step:
    function: Callable[..., Any]
    """A class until the step is `built`."""
    kwargs: Mapping[str, Any]

    @property
    def is_class(self) -> bool:
        return inspect.isclass(innermost(self.function))

    @functools.cached_property
    def is_async(self) -> bool:
        target = innermost(self.function)
        call = (target if inspect.isclass(target) else type(target)).__call__
        tests = inspect.iscoroutinefunction, inspect.isasyncgenfunction
        return any(test(candidate) for test in tests for candidate in (target, call))

    @property
    def waits(self) -> bool:
        """Whether it is async, if need be behind a decorator that is not."""
        return self.is_async or Step(inspect.unwrap(innermost(self.function)), {}).is_async

    def built(self) -> "Step":
        return Step(self.function(), self.kwargs) if self.is_class else self


def innermost(function: Any) -> Any:
    """The function behind any `functools.partial`."""
    return innermost(function.func) if isinstance(function, functools.partial) else function


def resolve(transform: Any, fn_kwargs: Mapping[str, Any]) -> list[Step]:
    """The steps of a transform. In a list, each step gets the `fn_kwargs` that it accepts."""
    if transform is None or (isinstance(transform, str) and transform.lower() in ("", "none")):
        return []
    items = transform if isinstance(transform, list | tuple) else [transform]
    functions = [_import(item) if isinstance(item, str) else item for item in items]
    if len(functions) == 1 and isinstance(functions[0], list | tuple):
        return resolve(functions[0], fn_kwargs)
    for function in functions:
        if not callable(function):
            raise UsageError(
                f"The transform is a {type(function).__name__}. Give a function, a class, a "
                "string such as 'module:name', a list of these, or None."
            )
    steps = [Step(function, _accepted(function, fn_kwargs)) for function in functions]
    if unused := [name for name in fn_kwargs if not any(name in step.kwargs for step in steps)]:
        raise UsageError(
            f"fn_kwargs has {unused[0]!r}, which the transform does not take. For a class, they go "
            "to __call__; give arguments to __init__ with functools.partial."
        )
    return steps


def _accepted(function: Any, fn_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    target = innermost(function)
    call = target.__call__ if inspect.isclass(target) else function
    try:
        parameters = inspect.signature(call, follow_wrapped=False).parameters
        if all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in list(parameters.values())[1:]):
            parameters = inspect.signature(call).parameters  # A decorator passes them on.
    except (TypeError, ValueError):
        return dict(fn_kwargs)
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return {name: value for name, value in fn_kwargs.items() if takes_all or name in parameters}


def _import(text: str) -> Any:
    home, _, name = text.rpartition(":")
    if not home or not name:
        raise UsageError(f"The transform {text!r} is not like 'module:name' or 'file.py:name'.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if home.endswith(".py"):
            return functools.reduce(getattr, name.split("."), _run_file(Path(home).resolve()))
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, FileNotFoundError, SyntaxError) as error:
        raise UsageError(
            f"Cannot load the transform {text!r} from {os.getcwd()}: {error}"
        ) from None


def _run_file(path: Path) -> ModuleType:
    """The file as it is now, as a module that can import its neighbours."""
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    owner = getattr(sys.modules.get(path.stem), "__file__", str(path))
    taken = owner != str(path) or path.stem in sys.stdlib_module_names
    module = ModuleType(f"{path.stem}_{digest(str(path))[:8]}" if taken else path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module

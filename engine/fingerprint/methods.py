"""What a method that is given as a step uses of its object, whose other methods may be other steps."""

import ast
import inspect
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from prefect_chunks.engine.fingerprint import schemas, syntax
from prefect_chunks.engine.fingerprint.project import Project

_SEE_ALL = {"super", "locals", "vars", "eval", "exec"}


class Used(NamedTuple):
    by_method: set[str]
    by_setup: set[str]
    """By `__init__`, whose helpers may have set up more than the object's values show."""


def attributes_used(method: MethodType, project: Project) -> Used | None:
    """The names that it reaches as `self.name`, through other methods too. None if it may reach any."""
    kind = type(method.__self__)
    is_plain = kind.__new__ is object.__new__ and kind.__getattribute__ is object.__getattribute__
    if not is_plain or hasattr(kind, "__getattr__") or hasattr(kind, "__fingerprint__"):
        return None
    setup = [getattr(kind, name, None) for name in ("__init__", "__post_init__")]
    written = [f for f in setup if schemas.is_typed(f)]
    own, of_setup = (_reached(kind, some, project) for some in ([method.__func__], written))
    return None if own is None or of_setup is None else Used(own, of_setup)


def _reached(kind: type, waiting: list[Any], project: Project) -> set[str] | None:
    used: set[str] = set()
    while waiting:
        for name in _names_taken(waiting.pop(), project):
            if name is None or name.startswith("__"):
                return None
            member = None if name in used else inspect.getattr_static(kind, name, None)
            if isinstance(member, property):
                waiting += filter(None, [member.fget, member.fset])
            elif hasattr(member, "__get__") and not isinstance(member, staticmethod):
                waiting.append(member)
            used.add(name)
    return used


def _names_taken(function: Any, project: Project) -> Iterator[str | None]:
    """Those that a function takes from its first argument, and None for any other use of that."""

    def is_own(found: Any) -> bool:
        return type(found) is FunctionType and project.owns(found.__globals__.get("__name__"))

    function = inspect.unwrap(function, stop=is_own)  # A library's decorator only passes it on.
    source = syntax.find_source(function.__code__) if is_own(function) else None
    if not (source and source.args.args) or source.args.posonlyargs:
        yield None
        return
    for node in ast.walk(source):
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.Name) and child.id in _SEE_ALL:
                yield None
            elif isinstance(child, ast.Name) and child.id == source.args.args[0].arg:
                yield node.attr if isinstance(node, ast.Attribute) else None

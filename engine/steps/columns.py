"""Which columns a step reads, as far as its functions' code shows.

A function gets only these columns, so a mistake here would be an error and never a stale row.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

from prefect_chunks.engine.fingerprint.syntax import find_source
from prefect_chunks.engine.steps.definition import Step

_LOOK_UPS = ("get", "pop", "setdefault")
_SEE_LOCALS = {"locals", "vars", "eval", "exec"}


class _Use(NamedTuple):
    name: str | None
    """The constant key by which the argument is used. None for any other use."""
    how: Literal["needed", "optional", "set"] = "optional"


def columns_read(step: Step) -> tuple[str, ...] | None:
    """Their names, sorted. None stands for all columns."""
    if step.options.input_columns:
        return tuple(sorted(set(step.options.input_columns)))
    names = [use.name for call in step.calls for use in _uses_by(call) if use.how != "set"]
    return None if None in names else tuple(sorted(set(map(str, names))))


def columns_needed(step: Step) -> tuple[str, ...]:
    """Those that the first function takes as `row["name"]`, and neither tests for nor sets."""
    if step.options.input_columns:
        return tuple(step.options.input_columns)
    uses = list(_uses_by(step.calls[0]))
    others = {use.name for use in uses if use.how != "needed"}
    return tuple(sorted({use.name for use in uses if use.name and use.name not in others}))


def _uses_by(call: Any, position: int = 0) -> Iterator[_Use]:
    """What a callable does with the argument at `position`."""
    if isinstance(call, functools.partial):
        bound = 0 if inspect.isclass(call.func) else len(call.args)  # A class's go to __init__.
        yield from _uses_by(call.func, position + bound)
    elif inspect.ismethod(call):
        yield from _uses_by(call.__func__, position + 1)
    elif isinstance(call, FunctionType):
        source = find_source(call.__code__)
        yield from _uses_in(source, position) if source else [_Use(None)]
    else:
        method = inspect.getattr_static(call if inspect.isclass(call) else type(call), "__call__")
        is_plain = isinstance(method, FunctionType)
        yield from _uses_by(method, position + 1) if is_plain else [_Use(None)]


def _uses_in(function: Any, position: int) -> Iterator[_Use]:
    parameters = [*function.args.posonlyargs, *function.args.args]
    if position >= len(parameters):
        yield _Use(None)
        return
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    for node in parents:
        if isinstance(node, ast.Name) and node.id in _SEE_LOCALS:
            yield _Use(None)
        if not (isinstance(node, ast.Name) and node.id == parameters[position].arg):
            continue
        match parent := parents[node]:
            case ast.Subscript(slice=ast.Constant(str(name))):
                is_updated = isinstance(parents[parent], ast.AugAssign)
                is_set = isinstance(parent.ctx, ast.Store) and not is_updated
                yield _Use(name, "set" if is_set else "needed")
            case ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn()]):
                yield _Use(name)
            case ast.Attribute(attr=method) if method in _LOOK_UPS:
                yield _Use(_first_argument(parents[parent], parent))
            case ast.Return() | ast.Yield() if _function_around(parent, parents) is function:
                pass
            case _ if parent is function:  # `lambda row: row`
                pass
            case _:
                yield _Use(None)


def _first_argument(call: ast.AST, method: ast.AST) -> str | None:
    match call:
        case ast.Call(called, [ast.Constant(str(name)), *_]) if called is method:
            return name
    return None


def _function_around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        node = parents[node]
    return node

"""Which columns a step reads, as far as its functions' code shows.

A function gets only these columns, so a mistake here would be an error and never a stale row.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from prefect_chunks.engine.fingerprint.syntax import find_source
from prefect_chunks.engine.steps.definition import Step

_LOOK_UPS = ("get", "pop", "setdefault")
_SEE_LOCALS = {"locals", "vars", "eval", "exec"}


def columns_read(step: Step) -> tuple[str, ...] | None:
    """Their names, sorted. None stands for all columns."""
    if step.options.input_columns:
        return tuple(sorted(set(step.options.input_columns)))
    names = [name for call in step.calls for name in _names_read(call)]
    return None if None in names else tuple(sorted(set(map(str, names))))


def _names_read(call: Any, position: int = 0) -> Iterator[str | None]:
    """The constant keys by which the argument at `position` is read, and None for any other use."""
    if isinstance(call, functools.partial):
        bound = 0 if inspect.isclass(call.func) else len(call.args)  # A class's go to __init__.
        yield from _names_read(call.func, position + bound)
    elif inspect.ismethod(call):
        yield from _names_read(call.__func__, position + 1)
    elif isinstance(call, FunctionType):
        source = find_source(call.__code__)
        yield from _uses(source, position) if source else [None]
    else:
        method = inspect.getattr_static(call if inspect.isclass(call) else type(call), "__call__")
        yield from _names_read(method, position + 1) if isinstance(method, FunctionType) else [None]


def _uses(function: Any, position: int) -> Iterator[str | None]:
    parameters = [*function.args.posonlyargs, *function.args.args]
    if position >= len(parameters):
        yield None
        return
    parents = {child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)}
    for node in parents:
        if isinstance(node, ast.Name) and node.id in _SEE_LOCALS:
            yield None
        if not (isinstance(node, ast.Name) and node.id == parameters[position].arg):
            continue
        match parent := parents[node]:
            case ast.Subscript(slice=ast.Constant(str(name))):
                if not isinstance(parent.ctx, ast.Store) or isinstance(
                    parents[parent], ast.AugAssign
                ):
                    yield name
            case ast.Compare(ast.Constant(str(name)), [ast.In() | ast.NotIn()]):
                yield name
            case ast.Attribute(attr=method) if method in _LOOK_UPS:
                yield _first_argument(parents[parent], parent)
            case ast.Return() | ast.Yield() if _function_around(parent, parents) is function:
                pass
            case _ if parent is function:  # `lambda row: row`
                pass
            case _:
                yield None


def _first_argument(call: ast.AST, method: ast.AST) -> str | None:
    match call:
        case ast.Call(called, [ast.Constant(str(name)), *_]) if called is method:
            return name
    return None


def _function_around(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> ast.AST:
    while not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        node = parents[node]
    return node

"""What the script sets on the object that a function such as `get_tokenizer()` keeps for a step.

No value of the step holds that object yet, and a worker would build another one without the change.
"""

import ast
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.origins import Place
from prefect_chunks.engine.fingerprint.settings import (
    SETTER,
    Setting,
    Statement,
    Value,
    calls_in,
    loaded_by,
)
from prefect_chunks.engine.fingerprint.values import CACHED_FUNCTION, look_up


def of_getters(places: list[Place], caches: list[Any], functions: list[Any]) -> Iterator[Setting]:
    """For those of a step's `caches` and `functions` that may be keeping an object by now."""
    getters = [c for c in caches if type(c) is CACHED_FUNCTION and c.cache_info().currsize]
    getters += filter(_is_lazy, functions)
    for place in places:
        texts = syntax.texts_of(place.module)
        if any(f"{getter.__name__}(" in text for getter in getters for text in texts):
            yield from _set_in(place, getters)


def _is_lazy(function: Any) -> bool:
    """Whether it returns a global variable that it also fills."""
    source = type(function) is FunctionType and syntax.find_source(function.__code__)
    nodes = list(ast.walk(source)) if source else []
    shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return any(isinstance(n, ast.Return) and getattr(n.value, "id", "") in shared for n in nodes)


def _set_in(place: Place, getters: Collection[Any]) -> Iterator[Setting]:
    names, trees = place.visible, place.trees()
    nodes = [node for tree in trees for node in syntax.own_nodes(tree)]
    nodes = [node for node in nodes if getattr(node, "lineno", 0) <= place.last_line]
    for spelled, call in _objects(nodes, names, getters).items():
        start = re.compile(rf"{re.escape(spelled)}(?=[.\[])").match
        for node in nodes:
            if type(getattr(node, "ctx", None)) is ast.Store and start(target := ast.unparse(node)):
                whole = ast.unparse(call) + target.removeprefix(spelled)
                variables = {
                    name: names[name] for name in loaded_by(ast.parse(whole)) & names.keys()
                }
                with suppress(Exception):  # The statement has not run.
                    value = eval(target, names)
                    yield Value(target, place.name, partial(_assign, whole, variables), value)
        if type(look_up(syntax.chain_of(call.func), names)) is not CACHED_FUNCTION:
            continue  # A variable may reach a worker as it is, where a call would be made twice.
        for made, statement in (pair for tree in trees for pair in calls_in(tree.body, names)):
            subject, has_run = ast.unparse(made.func), (made.end_lineno or 0) < place.last_line
            if has_run and start(subject) and re.fullmatch(SETTER, syntax.name_of(made)):
                alias = ast.parse(f"{spelled} = {ast.unparse(call)}" if spelled in names else "")
                tree = ast.If(ast.Constant(True), [*alias.body, statement], [])
                variables = {
                    name: names[name] for name in loaded_by(tree) & names.keys() - {spelled}
                }
                yield Statement(subject, place.name, "", tree, variables)


def _objects(
    nodes: list[ast.AST], names: syntax.Names, getters: Collection[Any]
) -> dict[str, ast.Call]:
    """The calls of getters, by their own text and by each variable that is given their result."""
    found = {}
    for node in (node for node in nodes if isinstance(node, ast.Call)):
        if any(look_up(syntax.chain_of(node.func), names) is getter for getter in getters):
            found[ast.unparse(node)] = node
    for assignment in (node for node in nodes if isinstance(node, ast.Assign)):
        if (
            isinstance(name := assignment.targets[0], ast.Name)
            and ast.unparse(assignment.value) in found
        ):
            found[name.id] = found[ast.unparse(assignment.value)]
    return found


def _assign(target: str, variables: dict[str, Any], value: Any) -> None:
    exec(f"{target} = _value", variables | {"_value": value})

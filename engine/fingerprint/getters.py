"""What the script sets on the object that a function such as `get_tokenizer()` keeps for a step.

No value of the step holds that object yet, and a worker would build another one without the change.
"""

import ast
import re
from collections import defaultdict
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
    assign_to,
    calls_in,
    loaded_by,
)
from prefect_chunks.engine.fingerprint.values import CACHED_FUNCTION, look_up


def of_getters(
    places: list[Place],
    candidates: list[Any],
    reached: list[syntax.Function],
    whole: Collection[str],
) -> Iterator[Setting]:
    """For those of a step's functions that keep an object by now. `reached` is the step's code.

    The objects that are `whole`, as in `get_settings()`, have their fields sent, so no call is repeated.
    """
    getters = list(filter(_keeps_object, candidates))
    for place in places if getters else ():
        text = "".join(syntax.texts_of(place.module))
        if not any(f"{getter.__name__}(" in text for getter in getters):
            continue
        run = place.run_nodes()
        for spelled, call in _objects(run, place.visible, getters, reached).items():
            # An object in a variable may reach a worker as it is, where a call would be made twice.
            is_cached = type(look_up(syntax.chain_of(call.func), place.visible)) is CACHED_FUNCTION
            if is_cached and f"{syntax.name_of(call)}()" not in whole:
                yield from _called(place, spelled, call)
            yield from _assigned(place, spelled, call, run)


def _keeps_object(function: Any) -> bool:
    """Whether it is cached or returns a global variable that it fills, and has been called."""
    if type(function) is CACHED_FUNCTION:
        return bool(function.cache_info().currsize)
    source = type(function) is FunctionType and syntax.find_source(function.__code__)
    nodes = list(ast.walk(source)) if source else []
    shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    returned = {getattr(node.value, "id", "") for node in nodes if isinstance(node, ast.Return)}
    return any(function.__globals__.get(name) is not None for name in shared & returned)


def _objects(
    nodes: list[ast.AST], names: syntax.Names, getters: list[Any], reached: list[syntax.Function]
) -> dict[str, ast.Call]:
    """The calls of getters that the step makes too, by their text and by each variable for one."""
    of_step = {
        ast.dump(node) for tree in reached for node in ast.walk(tree) if type(node) is ast.Call
    }
    found = {
        ast.unparse(call): call
        for call in nodes
        if isinstance(call, ast.Call)
        and (not (call.args or call.keywords) or ast.dump(call) in of_step)
        if any(look_up(syntax.chain_of(call.func), names) is getter for getter in getters)
    }
    given = defaultdict(set)
    for assignment in (node for node in nodes if isinstance(node, ast.Assign)):
        if isinstance(target := assignment.targets[0], ast.Name):
            given[target.id].add(ast.unparse(assignment.value))
    only = {name: texts.pop() for name, texts in given.items() if len(texts) == 1}
    return found | {name: found[text] for name, text in only.items() if text in found}


def _is_part(text: str, spelled: str) -> bool:
    return text.startswith((f"{spelled}.", f"{spelled}["))


def _called(place: Place, spelled: str, call: ast.Call) -> Iterator[Statement]:
    names = place.visible
    alias = ast.parse(f"{spelled} = {ast.unparse(call)}" if spelled.isidentifier() else "").body
    for made, statement in (pair for tree in place.trees() for pair in calls_in(tree.body, names)):
        subject, has_run = ast.unparse(made.func), (made.end_lineno or 0) < place.last_line
        if has_run and _is_part(subject, spelled) and re.fullmatch(SETTER, syntax.name_of(made)):
            tree = ast.If(ast.Constant(True), [*alias, statement], [])
            variables = {name: names[name] for name in loaded_by(tree) & names.keys() - {spelled}}
            yield Statement(subject, place.name, "", tree, variables)


def _assigned(place: Place, spelled: str, call: ast.Call, nodes: list[ast.AST]) -> Iterator[Value]:
    """Each with the value that it has now, so their order does not matter."""
    names = place.visible
    stored = (node for node in nodes if type(getattr(node, "ctx", None)) is ast.Store)
    for target in (text for text in map(ast.unparse, stored) if _is_part(text, spelled)):
        whole = ast.unparse(call) + target.removeprefix(spelled)
        variables = {name: names[name] for name in loaded_by(ast.parse(whole)) & names.keys()}
        assign = partial(assign_to, whole, "", variables)
        with suppress(Exception):  # The statement has not run.
            yield Value(target, place.name, assign, eval(target, names))

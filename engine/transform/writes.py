"""Where a syntax tree sets or fills a variable."""

import ast
import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from prefect_chunks.engine.transform.syntax import Function

_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "update", "setdefault", "put"}
_CONTAINERS = {"dict", "list", "set", "Counter", "defaultdict", "deque", "OrderedDict"}


class Write(NamedTuple):
    node: ast.AST
    owner: ast.AST
    """The function that it is in, or else the scope."""
    conditions: list[ast.AST]


def _path(node: ast.AST) -> list[str]:
    """The names in `a.b[0].c`, with an empty one for each subscript."""
    if isinstance(node, ast.Attribute | ast.Subscript):
        return [*_path(node.value), getattr(node, "attr", "")]
    return [getattr(node, "id", "")]


def _is_within(node: ast.AST, name: str) -> bool:
    """Whether a node is the variable or a part of it. Its name may be dotted."""
    return _path(node)[: name.count(".") + 1] == name.split(".")


def _targets(node: ast.AST) -> list[ast.expr]:
    """What a node assigns to or adds to."""
    if isinstance(node, ast.Assign):
        return [t for target in node.targets for t in getattr(target, "elts", [target])]
    if isinstance(node, ast.AugAssign | ast.NamedExpr | ast.For | ast.AnnAssign):
        return list(getattr(node.target, "elts", [node.target]))
    if isinstance(node, ast.withitem) and node.optional_vars:
        return [node.optional_vars]
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _MUTATORS:
        return [node.func]
    return []


def _walk(scope: ast.AST, name: str) -> Iterator[tuple[Write, bool]]:
    """Each node in order, and whether a plain assignment there would reach the scope's variable."""
    stack = [(Write(node, scope, []), True) for node in list(ast.iter_child_nodes(scope))[::-1]]
    while stack:
        yield stack[-1]
        (node, owner, conditions), shared = stack.pop()
        if isinstance(node, Function):
            declared = (n for n in ast.walk(node) if isinstance(n, ast.Global | ast.Nonlocal))
            owner, shared = node, any(name in n.names for n in declared)
        if isinstance(node, ast.If) and "__name__" not in ast.dump(node.test):
            conditions = [*conditions, node.test]
        stack += [
            (Write(n, owner, conditions), shared) for n in list(ast.iter_child_nodes(node))[::-1]
        ]


@lru_cache(maxsize=4096)
def to(scope: ast.AST, name: str) -> list[Write]:
    """The nodes under `scope` that set or fill the variable."""
    return [
        write
        for write, shared in _walk(scope, name)
        if any(
            _is_within(t, name) and (shared or not isinstance(t, ast.Name))
            for t in _targets(write.node)
        )
    ]


def bindings(scope: ast.AST, name: str) -> list[Write]:
    """The nodes that give the variable a new value, which is not made from its old one."""
    return [
        write
        for write in to(scope, name)
        if name.split(".") in map(_path, _targets(write.node))
        if not isinstance(write.node, ast.AugAssign)
        if not any(
            _is_within(n, name) and isinstance(getattr(n, "ctx", None), ast.Load)
            for n in ast.walk(_head(write.node) if isinstance(write.node, ast.For) else write.node)
        )
    ]


def take_turns(found: list[Write]) -> bool:
    """Whether these bindings give a variable several objects, with nothing to tell which it has."""
    built = {
        ast.dump(write.node)
        for write in found
        if not write.conditions and not isinstance(getattr(write.node, "value", 0), ast.Constant)
    }
    return len(built) > 1 or any(isinstance(write.node, ast.For) for write in found)


def attributes(scope: ast.AST, name: str) -> list[str]:
    """The attributes of the variable that are assigned."""
    targets = (
        t
        for write in to(scope, name)
        if isinstance(write.node, ast.Assign)
        for t in _targets(write.node)
    )
    return [
        t.attr
        for t in targets
        if isinstance(t, ast.Attribute) and getattr(t.value, "id", "") == name
    ]


def _head(node: ast.AST) -> ast.AST:
    return getattr(node, "context_expr", getattr(node, "iter", node))


def builders(scope: ast.AST, name: str) -> list[ast.AST]:
    """What sets up the variable: its assignments with their conditions, and bare calls beside them."""
    found = to(scope, name)
    owners = {write.owner for write in found}
    calls = [
        node
        for (node, owner, _), _ in _walk(scope, name)
        if owner in owners and isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if _is_within(node.value.func, name) and not ast.unparse(node).endswith("close()")
    ]
    heads = [_head(write.node) for write in found]
    return [*heads, *(test for write in found for test in write.conditions), *calls]


def only_writes(function: Function, name: str) -> bool:
    """Whether the function adds to the variable, as to a log or a counter, and never reads it."""
    nodes = list(ast.walk(function))
    uses = sum(isinstance(node, ast.Name) and node.id == name for node in nodes)
    statements = [
        n.value if isinstance(n, ast.Expr) else n for n in nodes if isinstance(n, ast.stmt)
    ]
    return 0 < uses == sum(_is_within(t, name) for node in statements for t in _targets(node))


def only_tallied(functions: Iterable[ast.AST], name: str) -> bool:
    """Whether the functions add to `module.name`, and never read it or pass the module on."""
    nodes = [node for function in functions for node in ast.walk(function)]
    statements = [
        n.value if isinstance(n, ast.Expr) else n for n in nodes if isinstance(n, ast.stmt)
    ]
    paths = [path for n in statements for path in map(_path, _targets(n)) if name in path[1:]]
    modules = {path[path.index(name, 1) - 1] for path in paths}
    bases = {n.value for n in nodes if isinstance(n, ast.Attribute)}
    uses = sum(
        _path(n)[-1] == name or (_path(n)[-1] in modules and n not in bases)
        for n in nodes
        if isinstance(n, ast.Name | ast.Attribute)
    )
    return 0 < uses == len(paths)


def first_value(scope: ast.AST, name: str, value: Any) -> Any:
    """What a container or a number started as, if the scope spells that out. Otherwise `value`."""
    starts = [write.node for write in to(scope, name) if write.owner is scope]
    if len(starts) == 1 and (written := getattr(starts[0], "value", None)):
        if hasattr(value, "clear") and empties(starts[0], value):
            (value := copy.copy(value)).clear()
            return value
        target = _targets(starts[0])
        with suppress(ValueError, TypeError, IndexError):
            first = ast.literal_eval(written)
            return first[[*map(_path, target)].index([name])] if len(target) > 1 else first
    return value


def empties(node: ast.AST, value: Any) -> bool:
    """Whether a node assigns an empty container or zero to a whole variable."""
    whole = all(isinstance(target, ast.Name | ast.Attribute) for target in _targets(node))
    return whole and _is_empty(getattr(node, "value", None), value)


def fillers(scope: ast.AST, name: str, value: Any) -> set[ast.AST]:
    """The functions that fill a cache or a counter. None do unless the variable starts empty.

    One that starts as None and now has a `value` is neither: it may have been set up with any.
    """
    found = to(scope, name)
    starts = [write.node for write in found if write.owner is scope]
    plain = all(isinstance(target, ast.Name) for node in starts for target in _targets(node))
    if starts and plain and all(_is_empty(getattr(node, "value", None), value) for node in starts):
        return {write.owner for write in found if write.owner is not scope}
    return set()


def _is_empty(node: ast.AST | None, value: Any) -> bool:
    if isinstance(node, ast.Tuple):
        return all(_is_empty(item, value) for item in node.elts)
    if isinstance(node, ast.Call):
        kind = ast.unparse(node.func).rpartition(".")[2]
        return (
            kind in _CONTAINERS and len(node.args) <= (kind == "defaultdict") and not node.keywords
        )
    text = ast.unparse(node) if node else ""
    return text in ("{}", "[]", "0", "0.0") or (text == "None" and value is None)

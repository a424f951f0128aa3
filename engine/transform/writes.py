"""Where a syntax tree sets or fills a variable."""

import ast
from collections.abc import Iterator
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


def _root_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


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
            _root_name(t) == name and (shared or not isinstance(t, ast.Name))
            for t in _targets(write.node)
        )
    ]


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


def builders(scope: ast.AST, name: str) -> list[ast.AST]:
    """What sets up the variable: its assignments with their conditions, and bare calls beside them."""
    found = to(scope, name)
    owners = {write.owner for write in found}
    calls = [
        node
        for (node, owner, _), _ in _walk(scope, name)
        if owner in owners and isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        if _root_name(node.value.func) == name and not ast.unparse(node).endswith("close()")
    ]
    heads = [
        getattr(write.node, "context_expr", getattr(write.node, "iter", write.node))
        for write in found
    ]
    return [*heads, *(test for write in found for test in write.conditions), *calls]


def only_writes(function: Function, name: str) -> bool:
    """Whether the function adds to the variable, as to a log or a counter, and never reads it."""
    nodes = list(ast.walk(function))
    uses = sum(isinstance(node, ast.Name) and node.id == name for node in nodes)
    statements = [
        n.value if isinstance(n, ast.Expr) else n for n in nodes if isinstance(n, ast.stmt)
    ]
    return 0 < uses == sum(_root_name(t) == name for node in statements for t in _targets(node))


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

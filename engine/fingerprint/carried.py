"""Finding what a step carries from one row to the next: keys that it has seen, a count, a buffer.

Such a step's results depend on all earlier rows, so it cannot be spread over workers or reused in part.
That makes a false alarm costly, so the variable must also reach what the step returns. A cache, a
counter for a log and a turn among several clients do not.
"""

import ast
import builtins
import re
from collections.abc import Collection, Iterator, Sequence

from prefect_chunks.engine.fingerprint.state import State, uses
from prefect_chunks.engine.fingerprint.syntax import Function, name_of, own_nodes

_MARKS = ("add", "append", "remove", "discard")
_FILLS = ("add", "append", "extend", "update")
# The calls whose result is taken to show their arguments, as that of a request or a model is not.
_SHOWS = re.compile("|".join([*dir(builtins), "[A-Z].*|format|get|setdefault|copy|join|arange"]))


def carried(state: State, lasting: Collection[str]) -> list[str]:
    """Those of the `lasting` variables and attributes that are carried."""
    found = {
        variable
        for function in state.called
        for variable in _accumulated(function, state)
        if (name := variable.partition("[")[0]) in lasting and name not in uses(function).own
    }
    kept = (v for v in found if not _starts_anew(v, state.called) and _shapes_rows(v, state))
    return sorted({variable.partition("[")[0] for variable in kept})


def _variable(node: ast.AST) -> str:
    """The last name in an expression, with its key if that is constant, as in `totals['rows']`."""
    match node:
        case ast.Subscript(_, ast.Constant(str(key))):
            return f"{name_of(node)}[{key!r}]"
    return name_of(node)


def _accumulated(function: Function, state: State) -> Iterator[str]:
    """What a function adds to, other than by storing a result under its key."""
    nodes = list(own_nodes(function))
    tested = {
        (_variable(node.comparators[0]), ast.dump(node.left))
        for node in nodes
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn)
    }
    stored = {_variable(t) for t, value in _assignments(nodes) if not _is_mark(value, function)}
    for node in nodes:
        match node:
            case ast.AugAssign(target) | ast.Delete([ast.Subscript(target, ast.Slice())]):
                yield _variable(target)
            case ast.Call(ast.Attribute(held, how), [key]) if how in _MARKS:
                yield from {_variable(held)} if (_variable(held), ast.dump(key)) in tested else ()
            case ast.Call(ast.Name("next"), [counter]) if state.is_assigned(counter, "count"):
                yield _variable(counter)
    for target, value in _assignments(nodes):
        variable, key = _variable(target), getattr(target, "slice", target)
        is_marked = (variable, ast.dump(key)) in tested and variable not in stored
        is_derived = isinstance(value, ast.BinOp | ast.Subscript) or name_of(value) == "len"
        if is_marked or (is_derived and _shows(value, {variable})):
            yield variable


def _assignments(nodes: Sequence[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(targets, values, strict=False)
            case ast.Assign(targets, value):
                yield from ((target, value) for target in targets)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                yield target, value
            case ast.Call(ast.Attribute(held, "setdefault"), [key, value]):
                yield ast.Subscript(held, key), value


def _is_mark(value: ast.expr, function: Function) -> bool:
    """Whether it is a constant or a part of an argument, and so no result to keep."""
    is_given = isinstance(value, ast.Subscript) and name_of(value) in uses(function).given
    return is_given or isinstance(value, ast.Constant)


def _starts_anew(variable: str, functions: Sequence[Function]) -> bool:
    """Whether each call resets it, or only the first one fills it."""
    name = re.escape(variable)
    resets = re.compile(rf"[\w.]*\b{name}(\.clear\(\)| = (?!.*\b{name}\b))").match
    is_empty = re.compile(rf"if (not [\w.]*\b{name}|[\w.]*\b{name} is None):").match
    statements = (s for f in functions if not isinstance(f, ast.Lambda) for s in f.body)
    return any(resets(text) or is_empty(text) for text in map(ast.unparse, statements))


def _shapes_rows(variable: str, state: State) -> bool:
    """Follow a variable through local ones and the step's functions, to see if a root returns it."""
    sources = {variable}
    while more := {uses(f).title for f in state.called if _returns(f, sources)} - sources:
        sources |= more
    return not sources.isdisjoint(state.roots)


def _returns(function: Function, sources: set[str]) -> bool:
    """Whether what a function returns shows one of these, or is chosen by one."""
    if isinstance(function, ast.Lambda):
        return _shows(function.body, sources)
    nodes, shown, size = list(own_nodes(function)), set(sources), 0
    while size < (size := len(shown)):
        tests = (n for n in nodes if isinstance(n, ast.If | ast.While) and _shows(n.test, shown))
        chosen = {part for test in tests for part in own_nodes(test)}
        for node in (node for node in nodes if node in chosen or _shows(_taken(node), shown)):
            if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Continue):
                return True
            shown |= _set_by(node) & {*uses(function).own, *uses(function).given}
    return False


def _taken(node: ast.AST) -> ast.AST:
    """The value that a statement assigns, returns, loops over or adds to a container."""
    if isinstance(node, ast.Call):
        return ast.Tuple(node.args)
    return getattr(node, "iter", None) or getattr(node, "value", None) or ast.Pass()


def _set_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Call(ast.Attribute(held, how)) if how in _FILLS:
            return {name_of(held)}
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return {name_of(part) for one in targets if one for part in getattr(one, "elts", [one])}


def _shows(node: ast.AST, variables: set[str]) -> bool:
    if not isinstance(node, ast.AST):  # The value of a constant.
        return False
    if _variable(node) in variables or name_of(node) in variables:
        return True
    if isinstance(node, ast.Call) and not _SHOWS.fullmatch(name_of(node)):
        return False
    return any(_shows(child, variables) for child in ast.iter_child_nodes(node))

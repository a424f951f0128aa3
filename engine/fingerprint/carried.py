"""Finding what a step carries from one row to the next: keys that it has seen, a count, a buffer.

Such a step's results depend on all earlier rows, so it cannot be spread over workers or reused in part.
That makes a false alarm costly, so the variable must also show in what the step returns, or decide which
rows it drops. A cache, a count for a log and a turn among several clients do neither.
"""

import ast
import builtins
import re
from collections.abc import Collection, Iterator, Sequence

from prefect_chunks.engine.fingerprint.state import State, uses
from prefect_chunks.engine.fingerprint.syntax import Function, chain_of, name_of, own_nodes

_FILLS = ("add", "append", "extend", "update", "remove", "discard")
# The calls whose result shows their arguments, as that of a request or a model is not taken to.
_SHOWS = re.compile(
    "|".join([*dir(builtins), "[A-Z].*|format|zfill|join|arange|assign|isin"])
).fullmatch
_IS_EMPTY = re.compile(r"0(\.0)?|''|\[\]|\{\}|\w+\(\)").fullmatch
_IS_VERDICT = re.compile(r"\[\]|True|False|\{.*: (True|False)\b.*").fullmatch


def carried(state: State, lasting: Collection[str]) -> list[str]:
    """Those of the `lasting` variables and attributes that are carried."""
    found = {
        variable
        for function in state.called
        for variable in _accumulated(function, state)
        if _name(variable) in lasting and _root(variable) not in uses(function).assigned_here
    }
    kept = (v for v in found if not _starts_anew(v, state.called) and _shapes_rows(v, state))
    return sorted(set(map(_name, kept)))


def _variable(node: ast.AST) -> str:
    """As the code spells it, with its key if that is constant: `self.seen`, `totals['rows']`."""
    match node:
        case ast.Subscript(inner, ast.Constant(str(key))):
            return f"{_variable(inner)}[{key!r}]"
        case ast.Subscript(inner):
            return _variable(inner)
    return ".".join(chain_of(node))


def _name(variable: str) -> str:
    return variable.partition("[")[0].rpartition(".")[2]


def _root(variable: str) -> str:
    return re.split(r"[.[]", variable)[0]


def _accumulated(function: Function, state: State) -> Iterator[str]:
    """What a function adds to, other than by storing a result under its key as a cache does."""
    nodes, own = list(own_nodes(function)), uses(function)
    given = own.given if own.title in state.roots else set()
    results = {_variable(t) for t, value in _assignments(nodes) if not _is_mark(value, given)}
    for node in nodes:
        match node:
            case ast.AugAssign(target) | ast.Delete([ast.Subscript(target, ast.Slice())]):
                yield _variable(target)
            case ast.Call(ast.Attribute(held, how), [_]) if how in _FILLS and own.given:
                is_cache = how == "update" and _is_looked_up(_variable(held), state.called)
                yield from () if is_cache else [_variable(held)]
            case ast.Call(ast.Name("next"), [counter]) if state.is_assigned(counter, "count"):
                yield _variable(counter)
    for target, value in _assignments(nodes):
        variable = _variable(target)
        is_keyed = isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant)
        is_derived = isinstance(value, ast.BinOp | ast.Subscript) or name_of(value) == "len"
        if is_keyed and variable not in results:
            yield variable
        elif is_derived and _root(variable) not in own.assigned_here:
            yield from [variable] if _shows(value, _followed(function, {variable})) else ()


def _is_looked_up(variable: str, functions: Sequence[Function]) -> bool:
    texts = map(ast.unparse, functions)
    return any(f"{variable}[" in text or f"{variable}.get(" in text for text in texts)


def _assignments(nodes: Sequence[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(targets, values, strict=False)
            case ast.Assign(targets, value):
                yield from ((target, value) for target in targets)
            case ast.Call(ast.Attribute(held, "setdefault"), [key, value]) if (
                type(value) is not ast.Constant  # Every row would get the same.
            ):
                yield ast.Subscript(held, key), value


def _is_mark(value: ast.expr, given: set[str]) -> bool:
    """Whether it is a constant or a part of the row, and so no result to keep."""
    is_given = isinstance(value, ast.Subscript) and _root(_variable(value)) in given
    return is_given or isinstance(value, ast.Constant)


def _starts_anew(variable: str, functions: Sequence[Function]) -> bool:
    """Whether each call resets it, or only the first one fills it."""
    statements = [s for f in functions if not isinstance(f, ast.Lambda) for s in f.body]
    starts = (f"if not {variable}:", f"if {variable} is None:", f"{variable}.clear()")
    return any(ast.unparse(statement).startswith(starts) for statement in statements) or any(
        ast.unparse(target) == variable and _IS_EMPTY(ast.unparse(value))
        for target, value in _assignments(statements)
    )


def _shapes_rows(variable: str, state: State) -> bool:
    """Follow a variable through local ones and the step's functions, to see if a root returns it."""
    sources = {variable}
    while more := {f"{uses(f).title}()" for f in state.called if _returns(f, sources)} - sources:
        sources |= more
    return any(f"{root}()" in sources for root in state.roots)


def _returns(function: Function, sources: set[str]) -> bool:
    """Whether what a function returns shows one of these, or one decides if a row is kept."""
    if isinstance(function, ast.Lambda):
        return _shows(function.body, sources)
    nodes, shown = list(own_nodes(function)), _followed(function, sources)
    exits = [node for node in nodes if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom)]
    if any(_shows(_taken(node), shown) for node in exits):
        return True
    tests = _tests_of(nodes, shown)
    in_for = {part for node in nodes if isinstance(node, ast.For) for part in node.body}
    if any(test in in_for and isinstance(test.body[-1], ast.Continue) for test in tests):
        return True
    may_drop = any(type(n) is ast.Yield or _IS_VERDICT(ast.unparse(_taken(n))) for n in exits)
    return may_drop and any(node in exits for test in tests for node in own_nodes(test))


def _followed(function: Function, sources: set[str]) -> set[str]:
    """These, and the function's own variables that come to show them or are filled by their choice."""
    nodes, own, size = list(own_nodes(function)), uses(function), 0
    shown = {source for source in sources if _root(source) not in own.assigned_here}
    while size < (size := len(shown)):
        chosen = {part for test in _tests_of(nodes, shown) for part in own_nodes(test)}
        for node in nodes:
            if _shows(_taken(node), shown) or (node in chosen and isinstance(node, ast.Call)):
                shown |= set(map(_root, _set_by(node))) & (own.assigned_here | own.given)
    return shown


def _tests_of(nodes: Sequence[ast.AST], sources: set[str]) -> list[ast.If | ast.While]:
    return [n for n in nodes if isinstance(n, ast.If | ast.While) and _shows(n.test, sources)]


def _taken(node: ast.AST) -> ast.AST:
    """The value that a statement assigns, returns, loops over or adds to a container."""
    if isinstance(node, ast.Call):
        return ast.Tuple(node.args)
    return getattr(node, "iter", None) or getattr(node, "value", None) or ast.Pass()


def _set_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Call(ast.Attribute(held, how)) if how in _FILLS:
            return {_variable(held)}
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return {_variable(part) for one in targets if one for part in getattr(one, "elts", [one])}


def _shows(node: ast.AST, sources: set[str]) -> bool:
    match node:
        case ast.BinOp(left, ast.Mod()) if not isinstance(left, ast.Constant):  # As for a turn.
            return False
        case ast.Call(ast.Attribute(held, "get" | "setdefault" | "copy" | "index")):
            return _variable(held) in sources
        case ast.Call(called) if not _SHOWS(name_of(called)):
            return f"{name_of(called)}()" in sources
        case ast.AST():
            children = ast.iter_child_nodes(node)
            return _variable(node) in sources or any(_shows(child, sources) for child in children)
    return False  # The value of a constant.

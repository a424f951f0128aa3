"""What a function's source says: its tree, the names it reads, and how its variables are set.

A tree is used only if compiling its file gives the very code that is loaded. Otherwise (the file
was edited after import, or there is none) the bytecode stands in, so the hash is of what will run.
"""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from prefect_chunks.storage.redact import MASK, is_secret

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MUTATORS = {"append", "appendleft", "add", "extend", "insert", "update", "setdefault", "put"}
_CONTAINERS = {"dict", "list", "set", "Counter", "defaultdict", "deque", "OrderedDict"}
_UNSAID = {"ctx", "kind", "type_comment", "annotation", "returns", "type_params"}


@dataclass
class Source:
    """A function's tree, and the scopes around it from the innermost to the module."""

    node: Function
    scopes: list[ast.AST]


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(maxsize=64)
def _parse(text: str, filename: str) -> tuple[ast.Module, list[CodeType], dict[int, list[Source]]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        compiled = compile(tree, filename, "exec", flags=flags, dont_inherit=True)
    by_line: dict[int, list[Source]] = {}
    stack: list[tuple[ast.AST, list[ast.AST]]] = [(tree, [tree])]
    while stack:
        node, scopes = stack.pop()
        if isinstance(node, Function):
            first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", []))])
            by_line.setdefault(first, []).append(Source(node, scopes))
            scopes = [node, *scopes]
        stack += [(child, scopes) for child in ast.iter_child_nodes(node)]
    return tree, list(nested(compiled)), by_line


def _parsed(filename: str) -> tuple[ast.Module, list[CodeType], dict[int, list[Source]]] | None:
    linecache.checkcache(filename)
    try:
        return _parse("".join(linecache.getlines(filename)), filename)
    except (SyntaxError, ValueError, RecursionError):
        return None


def module_tree(filename: str) -> ast.Module | None:
    parsed = _parsed(filename)
    return parsed[0] if parsed else None


def find_source(code: CodeType, exact: bool = True) -> Source | None:
    parsed = _parsed(code.co_filename)
    if parsed is None or (exact and code not in parsed[1]):
        return None
    spots = [(line, column) for line, _, column, end in code.co_positions() if line and end]
    candidates = [
        source
        for source in parsed[2].get(code.co_firstlineno, [])
        if getattr(source.node, "name", "<lambda>") == code.co_name
    ]
    if len(candidates) > 1:  # Lambdas on one line: the innermost whose body holds all the code.
        candidates = [c for c in candidates if spots and all(_holds(c.node.body, s) for s in spots)]
    return max(candidates, key=lambda source: len(source.scopes), default=None)


def _holds(body: Any, spot: tuple[Any, Any]) -> bool:
    return bool((body.lineno, body.col_offset) <= spot <= (body.end_lineno, body.end_col_offset))


def normal(node: Any, name: object = "") -> Any:
    """A tree as JSON values, without layout, annotations or secrets, alike in every Python."""
    if isinstance(node, list):
        return [normal(item) for item in node]
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Constant):
        return MASK if is_secret(name, node.value) else ascii(node.value)
    if isinstance(node, ast.Expr) and isinstance(text := getattr(node.value, "value", None), str):
        return text.split()  # A docstring, which can be a prompt. Formatters indent it anew.
    if isinstance(node, ast.Dict):
        names = [getattr(key, "value", "") for key in node.keys]
        return ["Dict", normal(node.keys), list(map(normal, node.values, names))]
    if isinstance(node, ast.keyword):
        return [node.arg, normal(node.value, node.arg)]
    if isinstance(node, ast.Assign):
        return ["Assign", normal(node.targets), normal(node.value, ast.unparse(node.targets[0]))]
    if isinstance(node, ast.arguments):  # Defaults count by their values.
        every = [*node.posonlyargs, *node.args, node.vararg, *node.kwonlyargs, node.kwarg]
        return [argument and argument.arg for argument in every]
    entries = [(k, v) for k, v in ast.iter_fields(node) if k not in _UNSAID and v not in (None, [])]
    return [type(node).__name__, *([key, normal(value)] for key, value in entries)]


def inner_defaults(function: Function) -> list[Any]:
    """The defaults of the functions defined inside this one, which have no values yet."""
    inner = [
        n for n in ast.walk(function) if isinstance(n, ast.arguments) and n is not function.args
    ]
    return [normal([*node.defaults, *node.kw_defaults]) for node in inner]


def bytecode(code: Any) -> Any:
    """What stands in for the tree of a function without source."""
    if isinstance(code, frozenset):
        return sorted(map(ascii, code))
    if not isinstance(code, CodeType):
        return MASK if is_secret("", code) else ascii(code)
    steps = [
        [step.opname, bytecode(step.argval) if step.opcode not in _JUMPS else step.arg]
        for step in dis.get_instructions(code)
        if step.opname != "NOP"
    ]
    constants = list(map(bytecode, code.co_consts))
    return [steps, constants, code.co_varnames, code.co_argcount, code.co_exceptiontable.hex()]


_JUMPS = {*dis.hasjrel, *dis.hasjabs}


@dataclass
class Reads:
    """The names that code loads, each with the attributes taken from it at once."""

    outer: dict[tuple[str, ...], None] = field(default_factory=dict)
    """Globals, in order of first use."""
    local: dict[tuple[str, ...], None] = field(default_factory=dict)
    """Locals and closure variables."""
    imports: list[tuple[str, int, tuple[str, ...], str]] = field(default_factory=list)
    """For each import statement: the module, the level, the names taken, and the name bound."""


def reads(code: CodeType) -> Reads:
    found = Reads()
    for block in nested(code):
        steps = [s for s in dis.get_instructions(block) if s.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                bound = next(s.argval for s in steps[at:] if s.opname.startswith("STORE_"))
                taken, level = steps[at - 1].argval or (), steps[at - 2].argval
                found.imports.append((step.argval, level, taken, _names(bound)[0]))
            is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
            if is_global or "LOAD_FAST" in step.opname or step.opname.endswith("DEREF"):
                if step.opname.startswith(("STORE_DEREF", "DELETE")):
                    continue
                *others, name = _names(step.argval)
                end = at + 1
                while steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    end += 1
                chains = [*zip(others), (name, *(s.argval for s in steps[at + 1 : end]))]
                (found.outer if is_global else found.local).update(dict.fromkeys(chains))
    return found


def _names(argument: Any) -> tuple[str, ...]:
    return argument if isinstance(argument, tuple) else (argument,)


def root_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _written(node: ast.AST) -> list[ast.expr]:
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


def writes(scope: ast.AST, name: str) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node under `scope` that sets or fills the variable, with the function that it is in."""
    stack: list[tuple[ast.AST, ast.AST, bool]] = [(n, scope, True) for n in _children(scope)]
    while stack:
        node, owner, shared = stack.pop()
        for target in _written(node):
            if root_name(target) == name and (shared or not isinstance(target, ast.Name)):
                yield node, owner
        if isinstance(node, Function):
            declared = (n for n in ast.walk(node) if isinstance(n, ast.Global | ast.Nonlocal))
            owner, shared = node, any(name in n.names for n in declared)
        stack += [(child, owner, shared) for child in _children(node)]


def _children(node: ast.AST) -> list[ast.AST]:
    return list(ast.iter_child_nodes(node))[::-1]


def only_writes(function: Function, name: str) -> bool:
    """Whether the function adds to the variable, as to a log or a counter, and never reads it."""
    uses = sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(function))
    statements = [
        n.value if isinstance(n, ast.Expr) else n
        for n in ast.walk(function)
        if isinstance(n, ast.stmt)
    ]
    targets = [t for node in statements for t in _written(node) if root_name(t) == name]
    return 0 < uses == len(targets)


def fillers(scope: ast.AST, name: str) -> set[ast.AST]:
    """The functions that fill a variable which starts empty. Empty if it starts any other way."""
    found = list(writes(scope, name))
    starts = [node for node, owner in found if owner is scope]
    if not starts or not all(_is_empty(getattr(node, "value", None)) for node in starts):
        return set()
    if any(not isinstance(target, ast.Name) for node in starts for target in _written(node)):
        return set()
    return {owner for _, owner in found if owner is not scope}


def _is_empty(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Tuple):
        return all(map(_is_empty, node.elts))
    if isinstance(node, ast.Call):
        kind = ast.unparse(node.func).rpartition(".")[2]
        return (
            kind in _CONTAINERS and len(node.args) <= (kind == "defaultdict") and not node.keywords
        )
    return node is not None and ast.unparse(node) in ("{}", "[]", "0", "0.0", "None")


def chains(node: ast.AST) -> Iterator[tuple[str, ...]]:
    """The names that a tree loads, each with the attributes taken from it at once."""
    attributes, inner = [], node
    while isinstance(inner, ast.Attribute):
        attributes.append(inner.attr)
        inner = inner.value
    if isinstance(inner, ast.Name):
        yield inner.id, *attributes[::-1]
    elif not (isinstance(inner, ast.keyword) and is_secret(inner.arg, "")):
        for child in ast.iter_child_nodes(inner):
            yield from chains(child)

"""What a function's source says: its tree, the names it reads, and how its variables are set.

A tree is used only if compiling its file gives the very code that is loaded. Otherwise (the file
was edited after import, or there is none) the bytecode stands in, so the hash is of what will run.
"""

import ast
import dis
import linecache
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from prefect_chunks.storage.redact import MASK, is_secret, is_surely_secret

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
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


@lru_cache(maxsize=4096)
def cell_tree(text: str) -> ast.Module:
    """A notebook cell as IPython records it. For a magic such as `%%time`, the code inside."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])
    match tree.body:
        case [ast.Expr(ast.Call(called, [_, _, ast.Constant(str(inside))]))]:
            return cell_tree(inside) if ast.unparse(called).endswith("run_cell_magic") else tree
    return tree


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
        return MASK if _is_written_secret(name, node.value) else ascii(node.value)
    if isinstance(node, ast.Expr) and isinstance(text := getattr(node.value, "value", None), str):
        return text.split()  # A docstring, which can be a prompt. Formatters indent it anew.
    if isinstance(node, ast.Dict):
        names = [getattr(key, "value", "") for key in node.keys]
        return ["Dict", normal(node.keys), list(map(normal, node.values, names))]
    if isinstance(node, ast.AnnAssign):  # In a class, such as a response's schema, it is data.
        return [
            "AnnAssign",
            normal([node.target, node.annotation]),
            normal(node.value, ast.unparse(node.target)),
        ]
    if isinstance(node, ast.keyword):
        return [node.arg, normal(node.value, node.arg)]
    if isinstance(node, ast.Assign):
        return ["Assign", normal(node.targets), normal(node.value, ast.unparse(node.targets[0]))]
    if isinstance(node, ast.arguments):  # Defaults count by their values.
        every = [*node.posonlyargs, *node.args, node.vararg, *node.kwonlyargs, node.kwarg]
        return [argument and argument.arg for argument in every]
    entries = [(k, v) for k, v in ast.iter_fields(node) if k not in _UNSAID and v not in (None, [])]
    return [type(node).__name__, *([key, normal(value)] for key, value in entries)]


def _is_written_secret(name: object, value: Any) -> bool:
    """A literal under a secret's name may also be a placeholder that goes into rows."""
    return is_surely_secret(name, value) and len(value) > 7 and str(value)[0] not in "[<*{"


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
        return MASK if _is_written_secret("", code) else ascii(code)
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


def environment_reads(
    nodes: Iterable[ast.AST], namespace: Mapping[str, Any], purpose: object = ""
) -> Iterator[tuple[str, str]]:
    """The environment variables that trees read and their values, other than to pass as secrets."""
    for node in nodes:
        match node:
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    yield from environment_reads([value], namespace, getattr(key, "value", purpose))
                continue
            case ast.Subscript(source, key) | ast.Call(source, [key, *_]):
                called = (getattr(n, "attr", getattr(n, "id", "")) for n in ast.walk(source))
                name = getattr(key, "value", namespace.get(getattr(key, "id", "")))
                if isinstance(name, str) and not {"environ", "getenv"}.isdisjoint(called):
                    text = os.environ.get(name)
                    yield from [] if text is None or is_secret(purpose, text) else [(name, text)]
        inner = node.arg if isinstance(node, ast.keyword) else purpose
        yield from environment_reads(ast.iter_child_nodes(node), namespace, inner)

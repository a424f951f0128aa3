"""A function's syntax tree, and the names that it uses.

A tree is used only if compiling its file gives the very code that is loaded. Otherwise (the file
was edited after import, or there is none) the bytecode stands in, so the hash is of what will run.
"""

import ast
import inspect
import linecache
import warnings
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from prefect_chunks.storage.redact import MASK, is_key_name, is_left_out, without_secrets

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Chain = tuple[str, ...]
"""A name and the attributes that are taken from it at once, as in `config.model.name`."""
Names = Mapping[str, Any]
"""Variables or attributes, by name."""
_LAYOUT = {"ctx", "is_lazy", "kind", "type_comment", "type_params"}


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def texts_of(namespace: Names) -> list[str]:
    """A module's source, or the cells that a notebook has run, in order."""
    linecache.checkcache(filename := namespace.get("__file__") or "")
    return list(namespace.get("_ih") or ["".join(linecache.getlines(filename))])


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.Module:
    """The tree of a module or a cell; for a magic such as `%%time`, that of the code inside."""
    match tree := _compiled(text, ast.PyCF_ONLY_AST):
        case ast.Module([ast.Expr(ast.Call(called, [_, _, ast.Constant(str(inside))]))]):
            return parse(inside) if name_of(called) == "run_cell_magic" else tree
    return tree  # type: ignore[no-any-return]


def _compiled(source: Any, flags: int = 0) -> Any:
    """What cannot be compiled counts as empty."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(source, "", "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
    except SyntaxError, ValueError, RecursionError:
        return _compiled("", flags)


@lru_cache(maxsize=64)
def _functions(text: str) -> tuple[list[CodeType], list[Function]]:
    nodes = [node for node in ast.walk(parse(text)) if isinstance(node, Function)]
    return list(nested(_compiled(parse(text)))), nodes


def find_source(code: CodeType) -> Function | None:
    compiled, nodes = _functions(*texts_of({"__file__": code.co_filename}))
    found = [
        node
        for node in (nodes if code in compiled else [])
        if [*getattr(node, "decorator_list", []), node][0].lineno == code.co_firstlineno
        if getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(found) > 1:  # Lambdas on one line: the innermost whose body holds all the code.
        spots = [(line, column) for line, _, column, end in code.co_positions() if line and end]
        found = [node for node in found if spots and all(_holds(node.body, s) for s in spots)]
    return found[-1] if found else None


def _holds(body: Any, spot: tuple[Any, Any]) -> bool:
    return bool((body.lineno, body.col_offset) <= spot <= (body.end_lineno, body.end_col_offset))


def name_of(node: ast.AST) -> str:
    """The last name in an expression: `c` for `a.b.c`, `a.c[0]` and `c()`."""
    if isinstance(node, ast.Subscript | ast.Call):
        return name_of(node.func if isinstance(node, ast.Call) else node.value)
    return str(getattr(node, "attr", getattr(node, "id", "")))


def normal(node: Any, name: object = "") -> Any:
    """A tree as JSON values, without layout or secrets, alike in every Python."""
    match node:
        case list():
            return [normal(item) for item in node]
        case ast.Constant(value):
            hidden = without_secrets(value) if isinstance(value, str) else value
            return MASK if is_left_out(name, value) else ascii(hidden)
        case ast.Expr(ast.Constant(str(text))):
            return lines_of(text)
        case ast.Dict(keys, values):
            names = [getattr(key, "value", "") for key in keys]
            return [normal(keys), list(map(normal, values, names, strict=True))]
        case ast.keyword(keyword, value):
            return [keyword, normal(value, keyword)]
        case ast.Assign(targets, value):
            return ["=", normal(targets), normal(value, ast.unparse(targets[0]))]
        case ast.AST():
            fields = [(k, v) for k, v in ast.iter_fields(node) if v not in (None, [])]
            return [type(node).__name__, *([k, normal(v)] for k, v in fields if k not in _LAYOUT)]
    return ascii(node)


def lines_of(docstring: str) -> list[str]:
    """A docstring, which can be a prompt, without the margins that formatters change."""
    return [line.rstrip() for line in inspect.cleandoc(docstring).strip().splitlines()]


def bytecode(code: Any) -> Any:
    """What stands in for the tree of a function without source."""
    if isinstance(code, frozenset):
        return sorted(map(ascii, code))
    if not isinstance(code, CodeType):
        return normal(ast.Constant(code))
    names = code.co_names, code.co_varnames, code.co_freevars
    return [code.co_code.hex(), code.co_exceptiontable.hex(), names, *map(bytecode, code.co_consts)]


def chain_of(node: ast.AST) -> Chain:
    """Empty for anything but a name and its attributes."""
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := chain_of(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def chains(node: ast.AST, with_keys: bool = False) -> Iterator[Chain]:
    """The names that a tree loads, other than to pass them as secrets.

    `with_keys` ends a chain with the constant keys that are looked up in it, each after a `[`.
    """
    if chain := _keyed(node) if with_keys else chain_of(node):
        yield chain
        for default in getattr(node, "args", [])[1:]:
            yield from chains(default, with_keys)
    elif not (isinstance(node, ast.keyword) and is_key_name(node.arg)):
        for child in ast.iter_child_nodes(node):
            yield from chains(child, with_keys)


def _keyed(node: ast.AST) -> Chain:
    match node:
        case ast.Subscript(inner, ast.Constant(str(key))):
            method: Chain = ()
        case ast.Call(ast.Attribute(inner, "get"), [ast.Constant(str(key)), *_], []):
            method = ("get",)
        case _:
            return chain_of(node)
    start = () if isinstance(inner, ast.Call) else _keyed(inner)
    return (*start, *method, f"[{key}") if start else ()


def entry(node: Any, key: str) -> Any:
    """The expression under a key, if this one spells a dict that has it. Else this one."""
    pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
    return next((value for own, value in pairs if getattr(own, "value", 0) == key), node)


def own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a module or function in order, without the bodies of its inner functions."""
    for child in ast.iter_child_nodes(scope):
        yield child
        outside = ast.Tuple(getattr(child, "decorator_list", []))
        yield from own_nodes(outside if isinstance(child, Function) else child)

"""The statements that built an object whose state cannot be read, such as a database connection."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.project import Project


def builders(value: Any, project: Project) -> tuple[list[ast.AST], Mapping[str, Any]]:
    """What has set up a variable that holds `value`, and the names that those statements see."""
    for trees, names, outer, line in _scopes(project):
        for name in [name for name, held in names.items() if held is value]:
            found: list[ast.AST] = []
            for tree in trees():
                nodes = [n for n in syntax.own_nodes(tree) if getattr(n, "lineno", 0) <= line]
                own = [part for node in nodes for part in _sets_up(node, name)]
                starts_anew = any(_binds(node, name) for node in tree.body) and (name,) not in [
                    chain for node in own for chain in syntax.chains(getattr(node, "value", node))
                ]
                found = own if starts_anew else found + own
            rebound = any(name in getattr(n, "names", ()) for t in trees() for n in ast.walk(t))
            if found and not rebound:
                return found, {k: v for k, v in {**outer, **names}.items() if k != name}
    return [], {}


def _scopes(project: Project) -> Iterator[tuple[Any, dict[str, Any], dict[str, Any], float]]:
    """The user's modules and running functions: their trees, names, globals and current line."""
    frames = [frame.frame for frame in inspect.stack(0)]
    lines = {id(f.f_globals): f.f_lineno for f in frames if f.f_code.co_name == "<module>"}
    for namespace in [vars(sys.modules[module]) for module in project.modules()]:
        line = sys.maxsize if "_ih" in namespace else lines.get(id(namespace), sys.maxsize)
        yield lambda n=namespace: map(syntax.parse, syntax.texts_of(n)), namespace.copy(), {}, line
    for frame in frames:
        is_own = project.owns(frame.f_globals.get("__name__"), frame.f_code.co_filename)
        if is_own and (source := syntax.find_source(frame.f_code)):
            yield lambda s=source: [s.node], dict(frame.f_locals), frame.f_globals, frame.f_lineno


def _binds(node: ast.AST, name: str) -> bool:
    targets = getattr(node, "targets", [getattr(node, "optional_vars", getattr(node, "target", 0))])
    is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.withitem)
    parts = [part for target in targets for part in getattr(target, "elts", [target])]
    return is_assignment and any(getattr(part, "id", "") == name for part in parts)


def _sets_up(node: ast.AST, name: str) -> list[ast.AST]:
    match node:
        case ast.If(test) if any(_binds(inner, name) for inner in ast.walk(node)):
            return [] if "__name__" in ast.dump(test) else [test]
        case ast.Expr(ast.Call(part, [_, *_]) | ast.Call(part, _, [_, *_])) | ast.Assign([part]):
            if next(syntax.chains(part), ("",))[0] == name:
                return [node]
    return [node] if _binds(node, name) else []

"""The statements that built an object whose state cannot be read, such as a database connection."""

import ast
import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.project import Project


def builders(holders: list[Any], project: Project) -> Iterator[tuple[ast.AST, dict[str, Any]]]:
    """What has set up each variable that holds one of these objects, and the names that it saw."""
    stack = (f for f, _ in traceback.walk_stack(None) if project.owns(f.f_globals.get("__name__")))
    # Each access to a function's `f_locals` makes another mapping, so these are kept for their ids.
    frames = [(frame, frame.f_locals) for frame in stack if "_ih" not in frame.f_locals]
    running = {id(names): frame for frame, names in frames}
    scopes = [*project.namespaces(), *(names for _, names in frames)]
    for value, names in itertools.product(holders, scopes):
        frame = running.get(id(names))
        outer, last = (frame.f_globals, frame.f_lineno) if frame else ({}, sys.maxsize)
        for name in [name for name, held in list(names.items()) if held is value]:
            source = frame and syntax.find_source(frame.f_code)
            trees = [source] if source else map(syntax.parse, syntax.texts_of(names))
            nodes = (node for tree in trees for node in syntax.own_nodes(tree))
            if found := _setting_up(name, [n for n in nodes if getattr(n, "lineno", 0) <= last]):
                yield ast.Module(found, []), {k: v for k, v in (outer | names).items() if k != name}


def _setting_up(name: str, nodes: list[ast.AST]) -> list[Any]:
    """Assignments to a variable with their conditions, and what is then passed to its methods."""
    found: list[Any] = []
    for node in nodes:
        if _binds(node, name):  # One at the left margin replaces those of earlier cells.
            uses = [chain for chain in syntax.chains(node) if chain[0] == name]
            is_new = getattr(node, "col_offset", 1) == 0 and len(uses) == 1
            found = [node] if is_new else [*found, node]
        elif isinstance(node, ast.If) and any(_binds(part, name) for part in ast.walk(node)):
            found += [] if "__name__" in ast.dump(node.test) else [node.test]
        elif found and isinstance(node, ast.Expr | ast.Assign):
            found += [node] if re.fullmatch(rf"{name}\..*(?<!\(\))", ast.unparse(node)) else []
    return found


def _binds(node: ast.AST, name: str) -> bool:
    single = node.target if isinstance(node, ast.AnnAssign) else getattr(node, "optional_vars", 0)
    return any((name,) in syntax.chains(t) for t in getattr(node, "targets", [single]) if t)

"""Where the project's statements have run, and those that built an object such as a connection."""

import ast
import itertools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.project import Project

_FILLS_NOTHING = re.compile(r"print|log|register|map_|plan|display").search
_IN_MEMORY = re.compile(r":memory:|duckdb\.connect\(\)|'sqlite://'").search


class Place(NamedTuple):
    """One of the project's modules, or one of its functions that is running."""

    own: Mapping[str, Any]
    frame: FrameType | None

    @property
    def module(self) -> Mapping[str, Any]:
        return self.frame.f_globals if self.frame else self.own

    @property
    def name(self) -> str:
        return str(self.module.get("__name__"))

    @property
    def visible(self) -> dict[str, Any]:
        return {**self.module, **self.own}

    @property
    def last_line(self) -> int:
        """No later one has run yet."""
        return self.frame.f_lineno if self.frame else sys.maxsize

    def trees(self) -> list[ast.Module | syntax.Function]:
        source = self.frame and syntax.find_source(self.frame.f_code)
        return [source] if source else list(map(syntax.parse, syntax.texts_of(self.own)))

    def run_nodes(self) -> list[ast.AST]:
        """Its own nodes that may have run by now, in order, without the bodies of its functions."""
        nodes = (node for tree in self.trees() for node in syntax.own_nodes(tree))
        return [node for node in nodes if getattr(node, "lineno", 0) <= self.last_line]


def places(project: Project) -> list[Place]:
    stack = (f for f, _ in traceback.walk_stack(None) if project.owns(f.f_globals.get("__name__")))
    running = [Place(frame.f_locals, frame) for frame in stack if "_ih" not in frame.f_locals]
    at = {id(place.own): place for place in running}
    modules = [at.pop(id(names), Place(names, None)) for names in project.namespaces()]
    return [*modules, *at.values()]


def builders(holders: list[Any], project: Project) -> Iterator[tuple[ast.AST, dict[str, Any]]]:
    """What has set up each variable that holds one of these objects, and the names that it saw."""
    for value, place in itertools.product(holders, places(project)):
        for name in [name for name, held in list(place.own.items()) if held is value]:
            if found := _setting_up(name, place.run_nodes()):
                # A loop's variables hold only their last values by now.
                loops = (ast.walk(node) for node in found if isinstance(node, ast.For))
                stored = (
                    n for nodes in loops for n in nodes if type(getattr(n, "ctx", 0)) is ast.Store
                )
                hidden = {name, *(getattr(node, "id", "") for node in stored)}
                yield (
                    ast.Module(found, []),
                    {k: v for k, v in place.visible.items() if k not in hidden},
                )


def _setting_up(name: str, nodes: list[ast.AST]) -> list[Any]:
    """Assignments to a variable with their conditions, and the calls that it then takes part in.

    No file shows what a database in memory holds, so its cursors' calls count too, and loops around them.
    """
    found: list[Any] = []
    handles, is_in_memory = {name}, False
    for node in nodes:
        if _binds(node, name):  # One at the left margin replaces those of earlier cells.
            uses = [chain for chain in syntax.chains(node) if chain[0] == name]
            is_new = getattr(node, "col_offset", 1) == 0 and len(uses) == 1
            found, is_in_memory = (
                [node] if is_new else [*found, node],
                bool(_IN_MEMORY(ast.unparse(node))),
            )
        elif isinstance(node, ast.If) and any(_binds(part, name) for part in ast.walk(node)):
            found += [] if "__name__" in ast.dump(node.test) else [node.test]
        elif is_in_memory and (handle := _handle_from(handles, node)):
            handles.add(handle)
        elif is_in_memory and isinstance(node, ast.For):
            found += [node] if any(_fills(handles, part) for part in ast.walk(node)) else []
        elif found and _fills(handles, node):
            found.append(node)
    return found


def _handle_from(names: set[str], node: ast.AST) -> str | None:
    match node:
        case ast.Assign(
            [ast.Name(handle)], ast.Call(ast.Attribute(ast.Name(name), how))
        ) | ast.withitem(ast.Call(ast.Attribute(ast.Name(name), how)), ast.Name(handle)) if (
            name in names and how in ("cursor", "connect", "begin")
        ):
            return handle
    return None


def _fills(names: set[str], node: ast.AST) -> bool:
    text = ast.unparse(node) if isinstance(node, ast.Expr | ast.Assign) else ""
    return any(re.fullmatch(rf"{n}\..*(?<!\(\))", text) or _is_given(n, node) for n in names)


def _is_given(name: str, statement: ast.AST) -> bool:
    """Whether a statement is a call that may fill the variable's object, as `load_tables(db)` does."""
    match statement:
        case ast.Expr(ast.Call(called, given, options)) if not _FILLS_NOTHING(ast.unparse(called)):
            return (name,) in map(syntax.chain_of, [*given, *(option.value for option in options)])
    return False


def _binds(node: ast.AST, name: str) -> bool:
    single = node.target if isinstance(node, ast.AnnAssign) else getattr(node, "optional_vars", 0)
    return any((name,) in syntax.chains(t) for t in getattr(node, "targets", [single]) if t)

"""The paths, environment variables and modules that code spells out.

Native code opens files unseen, and a cache that was filled before the run opens none, so what code
names counts as well as what it is seen to read.
"""

import ast
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prefect_chunks.engine.fingerprint.syntax import Chain, chain_of, name_of

WRITER = re.compile(
    r"(?i)(im)?write|save|dump$|export|sink_|to_(csv|json|parquet|file)|touch|unlink"
)
_JOINS = {"Path", "join", "joinpath", "glob", "rglob", "str", "fspath", "files"}
_JOINS |= {"resolve", "absolute", "abspath", "realpath", "expanduser", "as_posix"}


@dataclass
class Mentions:
    texts: set[str] = field(default_factory=set)
    """The short texts and whole numbers among the values that count."""
    spelled: set[str] = field(default_factory=set)
    """The texts that the code puts together, with `*` for each part that is not known yet."""
    written: set[str] = field(default_factory=set)
    """Those of them that it hands to a function that writes."""
    variables: set[str] = field(default_factory=set)
    imports: set[str] = field(default_factory=set)
    """The modules that it imports by a name that it puts together."""
    writes_unseen: bool = False
    """Whether it calls a library function or a program that may write files natively."""

    def scan(self, node: ast.AST, look_up: Callable[[Chain], Any]) -> None:
        """Add what a tree spells out. `look_up` gives the value of a name, or None."""
        spell, children = lambda part: _spell(part, look_up), list(ast.iter_child_nodes(node))
        match node:
            case ast.If(_, [*_, ast.Raise()], []) | ast.Expr(ast.Constant()):
                return  # A flag file that only makes a call fail, or a docstring.
            case ast.Subscript(source, key) | ast.Call(ast.Attribute(source, "get"), [key, *_]):
                self.variables.update([spell(key)] if name_of(source) == "environ" else [])
                children.remove(key)  # A key such as "data" is not the folder of that name.
            case ast.Dict(_, values):
                children = list(values)
            case ast.Compare(left, _, [*_, right]) if name_of(right) == "environ":
                self.variables.add(spell(left))
            case ast.Call(called, [first, *_]) if name_of(called) == "getenv":
                self.variables.add(spell(first))
            case ast.Call(called, [first, *_]) if name_of(called) in (
                "import_module",
                "__import__",
            ):
                self.imports.add(spell(first))
            case ast.Call(called, arguments, keywords):
                given = [*arguments, *(k.value for k in keywords if k.arg == "mode")]
                modes = [a for a in map(spell, given) if re.fullmatch(r"[wax][bt+]*|rb?\+b?", a)]
                if name_of(called) == "open" and modes:
                    self.written.update(map(spell, [getattr(called, "value", called), *given]))
                elif name_of(called) in ("write_text", "write_bytes", "touch", "unlink"):
                    self.written.add(spell(getattr(called, "value", called)))
        if isinstance(node, ast.expr) and (text := spell(node)).strip("*/"):
            self.spelled.add(text)
            children = [child for child in children if "*" in spell(child)]
            for child in [part for top in children for part in ast.walk(top)]:
                if isinstance(child, ast.Call | ast.Subscript) and spell(child) == "*":
                    self.scan(child, look_up)
        else:
            for child in children:
                self.scan(child, look_up)


def _spell(node: ast.AST, look_up: Callable[[Chain], Any]) -> str:
    """The text or path that an expression gives, with `*` for each part that is not known yet."""
    value = getattr(node, "value", None) if isinstance(node, ast.Constant) else None
    if isinstance(value := look_up(c) if (c := chain_of(node)) else value, str | os.PathLike):
        return str(value)
    match node:
        case ast.JoinedStr(parts):
            return "".join(_spell(part, look_up) for part in parts)
        case ast.FormattedValue(inner, _, None):
            return _spell(inner, look_up)
        case ast.BinOp(left, ast.Add() | ast.Div() as operator, right):
            sides = _spell(left, look_up), _spell(right, look_up)
            return "".join(sides) if isinstance(operator, ast.Add) else os.path.join(*sides)
        case ast.Attribute(inner, "parent") | ast.Call(ast.Attribute(_, "dirname"), [inner]):
            return os.path.dirname(_spell(inner, look_up)) or "*"
        case ast.Call(called, parts) if name_of(called) in _JOINS:
            start = _spell(getattr(called, "value", called), look_up)
            texts = [*([] if start == "*" else [start]), *(_spell(p, look_up) for p in parts)]
            return os.path.join(*texts or "*")
    return "*"

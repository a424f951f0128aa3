"""The paths, environment variables and modules that code spells out."""

import ast
import os
import re
from collections.abc import Callable
from typing import Any

from prefect_chunks.engine.fingerprint.syntax import Chain, chain_of, name_of
from prefect_chunks.storage.redact import is_surely_secret

LookUp = Callable[[Chain], Any]
_JOINS = {"Path", "join", "joinpath", "glob", "str", "resolve", "abspath", "expanduser"}
_WRITER = re.compile(
    r"subprocess|imwrite|^(sf|soundfile)\.write|write_(?!text|bytes)|\b(save|export|sink_|to_csv|to_parquet)"
)


class Mentions:
    """Each is a text, with `*` for every part that is not known before the call."""

    def __init__(self) -> None:
        self.texts, self.keys = set[str](), set[str]()
        self.variables, self.modules, self.functions = set[str](), set[str](), set[str]()
        self.writes_unseen = False
        """Whether the code calls something that may write files natively."""

    def add(self, node: ast.AST, look_up: LookUp) -> None:
        """`look_up` gives the value of a name, or None."""
        children, name = list(ast.iter_child_nodes(node)), name_of(node)
        match node:
            case ast.If(_, [*_, ast.Raise()], []) if "environ" not in ast.dump(node):
                return  # A flag file that only makes a call fail.
            case ast.keyword(keyword) if is_surely_secret(keyword, "any"):
                return
            case ast.Subscript(source, key) | ast.Call(ast.Attribute(source, "get"), [key, *_]):
                keys = self.variables if name_of(source) == "environ" else self.keys
                keys.add(_spell(key, look_up))
                children.remove(key)  # A key such as "data" is not the folder of that name.
            case ast.Dict(_, values):
                children = list(values)
            case ast.Call(_, [first, *_]) if name in ("getenv", "import_module", "__import__"):
                (self.variables if name == "getenv" else self.modules).add(_spell(first, look_up))
            case ast.Call(called) if _WRITER.search(ast.unparse(called)):
                self.writes_unseen = True
        if (text := _spell(node, look_up)).strip("*/"):
            self.texts.add(text)
            children = [child for child in children if "*" in _spell(child, look_up)]
        for child in children:
            self.add(child, look_up)


def _spell(node: ast.AST, look_up: LookUp) -> str:
    """The text or path that an expression gives."""
    value = look_up(chain) if (chain := chain_of(node)) else getattr(node, "value", None)
    match node:
        case _ if isinstance(value, str | os.PathLike):
            return str(value)
        case ast.JoinedStr(parts):
            return "".join(_spell(part, look_up) for part in parts)
        case ast.FormattedValue(inner):
            return _spell(inner, look_up)
        case ast.BinOp(left, ast.Add(), right):
            return _spell(left, look_up) + _spell(right, look_up)
        case ast.BinOp(left, ast.Div(), right):
            return os.path.join(_spell(left, look_up), _spell(right, look_up))
        case ast.Attribute(inner, "parent") | ast.Call(ast.Attribute(_, "dirname"), [inner]):
            return os.path.dirname(_spell(inner, look_up)) or "*"
        case ast.Call(called, parts) if name_of(called) in _JOINS:
            start = _spell(getattr(called, "value", called), look_up).removeprefix("*")
            return os.path.join(start, *(_spell(part, look_up) for part in parts)) or "*"
    return "*"

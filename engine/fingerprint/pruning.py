"""A syntax tree without what cannot shape a row, so that editing that costs nothing."""

import ast
import copy
import re
from typing import Any

from prefect_chunks.engine.fingerprint.syntax import name_of

_REPORTS = re.compile(
    r"(?i)print|((time|asyncio)\.)?sleep"
    r"|(self\.)?_?log(ger|ging)?\.(debug|info|warning|error|exception|critical)"
).fullmatch
_CHANGES_NOTHING = {
    "len",
    "str",
    "repr",
    "round",
    "type",
    "get",
    "time",
    "monotonic",
    "perf_counter",
}
_PACES = re.compile(r"(\w+_)?timeout|(max_)?retries|rate_limiter|pool_\w+").fullmatch


def without_reports(body: Any, prints_count: bool) -> Any:
    """A function's statements, less those that only log or sleep and the hints of its variables."""
    return _Reports(prints_count).visit(ast.Module(copy.deepcopy(body), [])).body


def without_pacing(tree: ast.AST) -> ast.AST:
    """The statements that build a library's object, less options such as `timeout`."""
    for node in ast.walk(tree := copy.deepcopy(tree)):
        if isinstance(node, ast.Call):
            node.keywords = [option for option in node.keywords if not _PACES(option.arg or "")]
    return tree


class _Reports(ast.NodeTransformer):
    def __init__(self, prints_count: bool) -> None:
        self._prints_count = prints_count

    def visit_Expr(self, node: ast.Expr) -> Any:
        call = node.value.value if isinstance(node.value, ast.Await) else node.value
        if not (isinstance(call, ast.Call) and _REPORTS(ast.unparse(call.func))):
            return node
        text, inner = ast.unparse(call), [n for n in ast.walk(call) if isinstance(n, ast.Call)][1:]
        is_output = name_of(call) == "print" and (self._prints_count or "file=" in text)
        has_effect = ":=" in text or not _CHANGES_NOTHING.issuperset(map(name_of, inner))
        return node if is_output or has_effect else None

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.Assign([node.target], node.value, lineno=node.lineno)

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        return node  # Its hints are a schema.

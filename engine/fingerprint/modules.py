"""Project code that a step runs without importing it: by a name in a text, or as another program."""

import ast
import os
import re
from collections.abc import Iterable, Iterator

from prefect_chunks.engine.fingerprint import syntax

_IMPORT_STRING = re.compile(r"(\w+(?:\.\w+)*)[.:](\w+)").fullmatch


def files_of(module: str, folder: str) -> Iterator[str]:
    """The source files in a folder that importing a module runs: its packages', then its own."""
    parts = module.split(".")
    for depth in range(1, len(parts) + 1):
        stem = os.path.join(folder, *parts[:depth])
        yield from filter(os.path.isfile, (f"{stem}/__init__.py", f"{stem}.py"))


def named_in(texts: Iterable[str], folders: Iterable[str]) -> Iterator[str]:
    """The files that define what texts such as `models.Ranker` and `tools:search` name."""
    names = [match.groups() for match in map(_IMPORT_STRING, texts) if match]
    for folder in folders:
        for module, name in names:
            for path in files_of(module, folder):
                if re.search(rf"(?m)(def|class) {name}\b|^{name} *=", _source(path)):
                    yield path


def with_imports(paths: Iterable[str], folders: Iterable[str]) -> set[str]:
    """These source files, and all that they import from their own folder or from one of these."""
    found, waiting = set[str](), [os.path.abspath(path) for path in paths]
    while waiting:
        if (path := waiting.pop()) in found:
            continue
        found.add(path)
        for node in ast.walk(syntax.parse(_source(path))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start, level = getattr(node, "module", None), getattr(node, "level", 0)
                near = os.path.normpath(os.path.join(path, *[".."] * max(1, level)))
                modules = [f"{start}.{alias.name}" if start else alias.name for alias in node.names]
                for folder in [near] if level else [near, *folders]:
                    waiting += (file for module in modules for file in files_of(module, folder))
    return found


def _source(path: str) -> str:
    return syntax.texts_of({"__file__": path})[0]

"""The files and folders that a row's values name, which bind only that row's call."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from prefect_chunks.engine.fingerprint.scope import Scope, is_file_name

_MAY_BE_FOLDER = re.compile(r"(?!.*://)[^\n\0]{1,255}").fullmatch


def flat(cells: Iterable[Any]) -> Iterator[Any]:
    """The texts and whole numbers among some values, other than those of vectors and stored media."""
    for cell in cells:
        if type(cell) in (str, int):
            yield cell
        elif type(cell) is dict and not cell.get("bytes"):
            yield from flat(cell.values())
        elif type(cell) is list and cell and type(cell[0]) is str and {*map(type, cell)} == {str}:
            yield from cell  # The quick way for a batch's column of texts.
        elif type(cell) is list and cell and type(cell[0]) is not float:
            yield from flat(c for c in cell if not (type(c) is list and c and type(c[0]) is int))


def file_names(cells: Iterable[Any]) -> list[str]:
    dotted = (text for text in flat(cells) if type(text) is str and "." in text[-12:])
    return [text for text in dotted if is_file_name(text) and "://" not in text]


def naming(values: set[str], name: str) -> set[str]:
    """The values that are a whole part of a read's path, with or without the extension."""
    path = f"/{name[5:]}/"
    return {value for value in values if f"/{value}/" in path or f"/{value}." in path}


class RowPaths:
    def __init__(self, scope: Scope) -> None:
        self._scope, self._local = scope, scope.project.local
        folders = (name for name in scope.folders if "/" in name or "*" not in name)
        self.starts = tuple(re.sub(r"[^/]*\*.*", "", f"{name[5:]}/") for name in folders)
        """The folders that the step names, in which a row may name a file."""
        self._listed = lru_cache(maxsize=64)(self._list)

    def files(self, cell: Any) -> Iterator[str]:
        """The files that a value names by itself or inside a folder that the step names.

        So do those that differ only by an extension which the code spells, as a picture's mask does.
        """
        scope, folders = self._scope, ("", *self.starts)
        for path in {os.path.join(at, text) for text in file_names([cell]) for at in folders}:
            local = self._local(path)
            may_appear = "/" in path and os.path.isdir(os.path.dirname(local))
            if (may_appear or os.path.isfile(local)) and local not in scope.ignored:
                yield scope.name_of(path)
            for other in (os.path.splitext(path)[0] + extension for extension in scope.extensions):
                if os.path.isfile(beside := self._local(other)):
                    yield from () if beside in scope.ignored else [scope.name_of(other)]

    def in_folders(self, values: set[str]) -> Iterator[str]:
        """What native code may have read of the folders that some of a row's values name.

        That is each file whose name the code spells, or gets by filling in another value. A folder
        that may be given to a reader as it is counts whole, unless it is named by a mere word.
        """
        scope = self._scope
        for folder in filter(_MAY_BE_FOLDER, values):
            if os.path.isdir(at := self._local(folder)) and not scope.is_left_out(at):
                listed = self._listed(at)
                files = [file for key in listed.keys() & {"", *values} for file in listed[key]]
                yield from (scope.name_of(f"{folder}/{file}") for file in files)
                if not files and "/" in folder and scope.mentions.loads_cell:
                    yield scope.name_of(folder)

    def _list(self, folder: str) -> dict[str, list[str]]:
        """The files that fit one of the code's `ends`, by what they have in the place of its `*`."""
        found: dict[str, list[str]] = {}
        for start, star, end in (text.partition("*") for text in self._scope.ends):
            pattern = glob.escape(start) + star + glob.escape(end)
            for file in glob.glob(pattern, root_dir=folder):
                found.setdefault(file.removeprefix(start).removesuffix(end), []).append(file)
        return found

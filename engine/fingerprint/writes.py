"""Telling what a step writes, which never counts, from what others change, which does.

Python reports its own writes. Native code and other programs do not, so a change that nobody
reported is the step's only if its code says so.
"""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.scope import DATABASE, fits, lineage

_STATEMENT = re.compile(
    r"(?i)\b(?:(?:insert|replace|merge)\s[\w\s]*?into|update|delete\s+from|create\s+table(?: if not exists)?)"
    r"""\s+["`]?(?:\w+\.)?([\w*]+)"""
)


class Writes:
    def __init__(self, digests: Digests) -> None:
        self._digests, self._scope, self._paths = digests, digests.scope, set[str]()
        paths = {name: self._scope.path_of(name) for name in self._scope.named}
        self.folders = {name: at for name, at in paths.items() if "*" in at or os.path.isdir(at)}
        """The folders and patterns that the step names, with their paths."""
        self._targets = self._scope.mentions.targets_of("native", "program")
        patterns = (
            at if "*" in at else f"{at}/**" for at in self.folders.values() if "*" in self._targets
        )
        self._earlier = {file for at in patterns for file in glob.glob(at, recursive=True)}
        """A write to a path of which nothing is known explains only the files that are new."""

    def __contains__(self, name: str) -> bool:
        """Whether the step writes this file, or in this folder. That goes on record for reruns."""
        if self._paths and name.startswith("file:") and not self._digests.is_written(name):
            path = self._scope.path_of(name)
            if path in self._paths or (
                "*" in path and any(fits(p, [path]) for p in {*self._paths})
            ):
                self._digests.note_written(name)
        return self._digests.is_written(name)

    def add(self, path: str) -> None:
        counts = self._scope.counts_in_folder(path)
        self._paths.update(lineage(path) if counts else [path])
        if counts and fits(path, self.folders.values()):  # Other processes will come across it.
            self._digests.note_written(self._scope.name_of(path))

    def consider(self, path: str, is_new: bool) -> None:
        """Add a file that has changed unseen, if that was the step's doing."""
        if DATABASE(path := path.removesuffix("-wal")):
            is_own = self._is_usual(path) or self._writes_a_table_of(path)
        else:  # A file that it names in full is not one of those whose names it computes.
            is_named = not {
                self._scope.name_of(p) for p in (path, os.path.relpath(path))
            }.isdisjoint(self._scope.named)
            targets = self._targets - ({"*"} if path in self._earlier else set())
            fitting = [t for t in targets if not (is_named and "*" in os.path.basename(t))]
            is_own = fits(path, fitting) or bool(self._targets and self._is_usual(path))
        if is_new or is_own:
            self.add(path)

    def may_reach(self, name: str) -> bool:
        """Whether the step writes in a folder, or its code says that it may."""
        path = self._scope.path_of(name)
        targets = self._scope.mentions.targets_of("python", "native", "program") - {
            *self._scope.outputs
        }
        return name in self or any(fits(t, [path, f"*/{name[5:]}"]) for t in targets)

    def others(self, files: Iterable[str]) -> set[str]:
        """The names of those files in such a folder that are not the step's."""
        outputs = self._scope.mentions.outputs("python", "native", "program")
        return {
            self._scope.name_of(f) for f in files if not (self._is_usual(f) or fits(f, outputs))
        }

    def _is_usual(self, path: str) -> bool:
        """Whether it is a library's cache, or some version of the step has written it."""
        names = [self._scope.name_of(p) for p in (path, os.path.relpath(path))]
        return bool(re.search(r"(?i)cache|/\.\w", names[0])) or any(
            map(self._digests.writers, names)
        )

    def _writes_a_table_of(self, path: str) -> bool:
        import sqlite3

        tables = {table.lower() for text in self._scope.texts for table in _STATEMENT.findall(text)}
        if not tables:
            return self._scope.mentions.commits
        try:
            with closing(sqlite3.connect(f"{Path(path).as_uri()}?mode=ro", uri=True)) as database:
                names = database.execute("select lower(name) from sqlite_master").fetchall()
        except sqlite3.Error:  # It is of another kind, such as DuckDB, or the step has locked it.
            return True
        return any(fits(name, tables) for (name,) in names)

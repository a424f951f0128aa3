"""Telling what a step writes, which never counts, from what others change, which does.

Python reports its own writes. Native code and other programs do not, so a change that nobody
reported is the step's only if its code says so.
"""

import glob
import os
import re

from prefect_chunks.engine.fingerprint.databases import tables_of
from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.scope import DATABASE, fits, lineage

_CACHE = re.compile(r"(?i)cache|/\.\w").search


class Writes:
    def __init__(self, digests: Digests) -> None:
        self._digests, self._scope, self._paths = digests, digests.scope, set[str]()
        self._unseen = self._scope.mentions.targets_of("native", "program")
        self._mixed = self._scope.mentions.targets_of() - self._scope.outputs
        """The targets that may also fit files which the step reads."""
        patterns = (at if "*" in at else f"{at}/**" for at in self._scope.folders.values())
        self._earlier = {f for at in patterns if self._mixed for f in glob.glob(at, recursive=True)}
        """The files that were there before the first call, where that tells them from the step's."""

    def __contains__(self, name: str) -> bool:
        """Whether the step writes this file, or in this folder. That goes on record for reruns."""
        if self._digests.is_written(name):
            return True
        path = self._scope.path_of(name) if self._paths and name.startswith("file:") else name
        if path in self._paths or ("*" in path and any(fits(p, [path]) for p in {*self._paths})):
            self._digests.note_written(name)
            return True
        return False

    def add(self, path: str) -> None:
        counts = self._scope.counts_in_folder(path)
        self._paths.update(lineage(path) if counts else [path])
        if counts and fits(path, self._scope.folders.values()):  # Other workers will find it.
            self._digests.note_written(f"file:{path}")

    def consider(self, path: str, is_new: bool) -> None:
        """Add a file that has changed unseen, if that was the step's doing."""
        if DATABASE(path := path.removesuffix("-wal")):
            is_own = self._is_usual(path) or self._writes_a_table_of(path)
        else:
            is_own = fits(path, self._candidates(path))
        if is_new or is_own or (self._unseen and self._is_usual(path)):
            self.add(path)

    def _candidates(self, path: str) -> set[str]:
        """The targets that may stand for a file. `*` is one of which nothing is known."""
        mentions, found = self._scope.mentions, self._unseen
        is_single = path in self._scope.single_files
        if is_single:  # The step names it in full, so its name is not one that is computed.
            found = {target for target in found if "*" not in os.path.basename(target)}
            found |= mentions.targets_of("native") & {"*"}
        is_read = (is_single or path in self._earlier) and fits(path, mentions.sources)
        return found - {"*"} if is_read else found

    def spared(self, folder: str, changes: dict[str, int]) -> set[str]:
        """If the step writes in a folder or may, the names of those files in it that are not its own.

        `changes` has the time at which each file there last changed.
        """
        scope, patterns = self._scope, [self._scope.path_of(folder), f"*/{folder[5:]}"]
        if not (folder in self or any(fits(target, patterns) for target in self._mixed)):
            return set()
        old = (
            file for file, at in changes.items() if at <= scope.began_ns or file in self._earlier
        )
        outputs = scope.mentions.outputs()
        return {scope.name_of(f) for f in old if not (fits(f, outputs) or self._is_usual(f))}

    def _is_usual(self, path: str) -> bool:
        """Whether it is named as a cache, or some version of the step has written it."""
        return bool(_CACHE(name := self._scope.name_of(path)) or self._digests.writers(name))

    def _writes_a_table_of(self, path: str) -> bool:
        if not (sql := self._scope.sql).written:
            return self._scope.mentions.commits
        return not (tables := tables_of(path)) or any(map(sql.writes, tables))

"""Recording what a step's calls read.

A file binds one call if that call's values name it. Any other read binds the whole step, since
behind a cache only the first call opens the prompt. What the step writes is never a read.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from prefect_chunks.engine.fingerprint import events
from prefect_chunks.engine.fingerprint.digests import (
    ABSENT,
    DATABASE,
    SETTINGS,
    Digests,
    environment,
    files,
)
from prefect_chunks.engine.fingerprint.project import Project, is_under

Reads = dict[str, str]
CHANGED = "changed during the run"
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$")
_SYSTEM = re.compile(r"^/(proc|sys|dev|etc|run|usr(?!/src)|lib|bin)/|^~/\.|/\.(git|cache|env)/")
_OF_MACHINE = re.compile(
    r"env:(HOME|PATH|PWD|USER|HOSTNAME|TMPDIR|PREFECT_.*|.*_(DEVICES|THREADS))"
)
_ADDRESS = re.compile(r".*_(BASE_URL|API_BASE|ENDPOINT|HOST|MODEL|DEPLOYMENT)")


class Recorder:
    """The reads of one step in one process. Its calls may run in many threads or tasks at once."""

    def __init__(self, digests: Digests) -> None:
        self._digests, self.scope, self._project = digests, digests.scope, digests.scope.project
        self._began_ns, self._next_check = time.time_ns(), 0.0
        self._first: Reads = {}
        """For every read, its digest when it was first made, or `CHANGED`."""
        self._whole: set[str] = set()
        self._named = {name: self._path(name) for name in self.scope.named if name[:5] == "file:"}
        """What may be read unseen, less the folders in which rows name the files."""
        folders = (name for name, path in self._named.items() if "*" in path or os.path.isdir(path))
        self._folders = tuple(re.sub(r"[^/]*\*.*", "", f"{name[5:]}/") for name in folders)
        self._by_value: dict[str, set[str]] = {}
        """The reads that each value has named, which bind any later call with that value too."""
        self._written: set[str] = set()
        for name in {*self.scope.declared, *self.scope.named} - self._named.keys():
            self._bind(name, self._whole)
        events.install()
        events.recorders.add(self)

    def start(self, values: Any) -> Any:
        """Call this before a call, in its thread or task, with its row or batch as stored."""
        cells = [*values.values()] if values else []
        reads: Reads = {}
        for cell in cells:
            if (kind := type(cell)) is list and cell:
                kind = list if type(cell[0]) not in (int, float) else int
            if kind is list or kind is dict or (kind is str and _EXTENSION.search(cell[-12:])):
                reads |= {name: self._digest(name) for name in self._named_by(cell)}
        seen: set[str] = set()
        return events.current_call.set((self, seen)), cells, reads, seen

    def stop(self, token: Any) -> Reads | None:
        """Call this after it. Returns the reads that bind only this call."""
        reset, cells, reads, seen = token
        events.current_call.reset(reset)
        if not (seen or reads or self._by_value):
            return None
        values = set(map(str, _flat(cells))) - self.scope.mentions.texts - {""}
        self._sort_out(seen - reads.keys(), values)
        for name in {*reads}.union(*(self._by_value.get(value, ()) for value in values)):
            before, reads[name], path = reads.get(name), self._digest(name), self._path(name)
            may_write = before == ABSENT or self.scope.mentions.writes_unseen
            if before not in (None, reads[name]) and may_write:
                self._written.update(_lineage(path))
            for folder, pattern in self._named.copy().items() if reads[name] != ABSENT else ():
                if pattern != path and (is_under(path, pattern) or fnmatchcase(path, pattern)):
                    self._named.pop(folder, None)
        return {name: found for name, found in reads.items() if not self._is_written(name)} or None

    def reads(self) -> Reads:
        """All that binds the whole step so far."""
        if any("*" in module for module in self.scope.mentions.modules):
            for module in self._project.namespaces():
                if module["__name__"] != "__main__" and (path := module.get("__file__")):
                    self._bind(f"file:{self._project.portable(str(path))}", self._whole)
        if (began := time.monotonic()) >= self._next_check:
            databases = [n for n in self._whole.copy() if DATABASE(n) and n[:5] == "file:"]
            for name in [*self._named, *databases]:
                if not (self._is_left_out(self._path(name)) or self._is_written(name)):
                    self._check_unseen(name)
            self._next_check = began + 20 * (time.monotonic() - began - 0.05)  # For a large folder.
        names = sorted(self._whole | self._named.copy().keys())
        for name in filter(self._is_written, names):  # A result that is saved may list it already.
            self._digests.note_written(name)
        return {n: self._first[n] for n in names if n in self._first and not self._is_written(n)}

    def _is_written(self, name: str) -> bool:
        path = self._path(name) if name.startswith("file:") else name
        matches = (fnmatchcase(own, path) for own in (self._written.copy() if "*" in path else ()))
        return path in self._written or any(matches) or self._digests.is_written(name)

    def observe(self, action: str, subject: str, module: str, seen: set[str] | None) -> None:
        """Note what a module did. `seen` is None in a thread that a call has started."""
        project, is_own = self._project, self._project.owns(module)
        if action == "got":
            counts = is_own or subject in self.scope.mentions.texts or _ADDRESS.fullmatch(subject)
            if counts and f"env:{subject}" not in self._whole:
                self._bind(f"env:{subject}", self._whole)
        elif action == "set":
            variable, _, value = subject.partition("=")
            if value != environment(project).get(variable):
                self._written.add(f"env:{variable}")
                if module.startswith("dotenv"):  # The file has overridden the shell.
                    self._bind("file:<project>/.env", self._whole)
        elif self._is_left_out(path := os.path.abspath(subject)):
            return
        elif action == "written":
            self._written.update(_lineage(path))
        elif not os.path.isdir(path):
            name = f"file:{project.portable(os.path.normpath(subject))}"
            is_near = is_under(path, project.root) or name[5:].startswith(self._folders)
            if is_own or (action == "read" and is_near and "-packages/" not in path):
                if seen is None:  # What was read before and is not the step's is some row's.
                    seen = set() if name in self._first and name not in self._named else self._whole
                if SETTINGS(path) and name not in self._first:
                    self._follow(path)
                self._bind(name, seen)

    def _follow(self, settings: str) -> None:
        """A file of settings may name weights or tables, which native code then opens unseen."""
        with suppress(OSError), open(settings, errors="replace") as file:
            for text in re.findall(r"""[:=] *["']?([\w./~-]*[./][\w-]+)""", file.read(1 << 16)):
                if os.path.exists(path := self._project.local(text)) and not text.endswith(".log"):
                    self._named[f"file:{self._project.portable(text)}"] = path

    def _sort_out(self, names: set[str], values: set[str]) -> None:
        """Give each read to the values that are a whole part of its path, or else to the step."""
        paths = {name: f"/{name[5:]}/" for name in names}
        naming = {
            n: [v for v in values if f"/{v}/" in p or f"/{v}." in p] for n, p in paths.items()
        }
        # Row 0 may only happen to be the first to load 0.txt, 1.txt and 2.txt.
        shared = {(os.path.dirname(name), name[-4:]) for name in names if not naming[name]}
        self._whole.update(name for name in names if (os.path.dirname(name), name[-4:]) in shared)
        self._whole |= names & self.scope.named.keys()
        for name in names - self._whole:
            for value in naming[name]:
                self._by_value.setdefault(value, set()).add(name)

    def _check_unseen(self, name: str) -> None:
        """Digest what native code may have read, and tell the step's own write from an edit."""
        found = files(self._path(name), self.scope.ignored)
        changed_ns = max((info.st_ctime_ns for _, info in found), default=0)
        may_write = self.scope.mentions.writes_unseen or not self.scope.named.get(name)
        is_own = DATABASE(name) or (may_write and name not in self._whole)
        if changed_ns > self.scope.began_ns and is_own:
            self._written.update(_lineage(self._path(name)))
        elif changed_ns > self._began_ns and name not in self._first:
            self._first[name] = CHANGED
        elif changed_ns or name in self._first or not self.scope.named.get(name):
            self._digest(name)  # Unless only the flow's machine has it, and this is a cluster's.

    def _named_by(self, cell: Any) -> Iterator[str]:
        """The files that a value names by itself, or inside a folder that the step names."""
        texts = [t for t in _flat([cell]) if type(t) is str and is_file_name(t) and "://" not in t]
        for path in {os.path.join(folder, t) for t in texts for folder in ("", *self._folders)}:
            local = self._project.local(path)
            may_appear = "/" in path and os.path.isdir(os.path.dirname(local))
            if (may_appear or os.path.isfile(local)) and local not in self.scope.ignored:
                yield f"file:{self._project.portable(os.path.normpath(path))}"

    def _bind(self, name: str, names: set[str]) -> None:
        if not _OF_MACHINE.fullmatch(name):
            self._digest(name)
            names.add(name)

    def _digest(self, name: str) -> str:
        if self._first.setdefault(name, now := self._digests.of(name)) != now:
            self._first[name] = CHANGED
        return self._first[name]

    def _path(self, name: str) -> str:
        return self._project.local(name.removeprefix("file:"))

    def _is_left_out(self, path: str) -> bool:
        return is_machines(path, self._project) or not self.scope.ignored.isdisjoint(_lineage(path))


def is_file_name(text: str) -> bool:
    return len(text) < 1024 and bool(_EXTENSION.search(text[-12:]))


def is_machines(path: str, project: Project) -> bool:
    """Whether a path belongs to the machine, is temporary, or is a folder that holds everything."""
    path, everything = project.local(path), (project.root, os.getcwd(), project.local("~"))
    is_near = is_under(path, project.root) or is_under(path, project.script_root)
    is_temporary = is_under(path, tempfile.gettempdir()) and not is_near
    is_system = bool(_SYSTEM.search(f"{project.portable(path)}/"))
    return is_temporary or is_system or any(is_under(folder, path) for folder in everything)


def _lineage(path: str) -> list[str]:
    """A path and the folders above it."""
    return [path[: slash.start()] for slash in re.finditer("/|$", path)]


def _flat(cells: Iterable[Any]) -> Iterator[Any]:
    """The texts and whole numbers among some values, other than those of vectors and stored media."""
    for cell in cells:
        if type(cell) in (str, int):
            yield cell
        elif type(cell) is dict and not cell.get("bytes"):
            yield from _flat(cell.values())
        elif type(cell) is list and cell and type(cell[0]) is not float:
            yield from _flat(c for c in cell if not (type(c) is list and c and type(c[0]) is int))

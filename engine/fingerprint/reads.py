"""Recording what a step's calls read beside their rows: files, folders and environment variables.

A file binds one call if that call's values name it and no cache may keep it. Any other read binds
the whole step, since behind a cache only the first call opens the prompt. What the step writes is
never a read.
"""

import os
import re
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from prefect_chunks.engine.fingerprint import events, modules, references
from prefect_chunks.engine.fingerprint.by_row import RowPaths, file_names, flat, naming
from prefect_chunks.engine.fingerprint.digests import ABSENT, Digests
from prefect_chunks.engine.fingerprint.scope import DATABASE, fits, is_file_name
from prefect_chunks.engine.fingerprint.writes import Writes

Reads = dict[str, str]
CHANGED = "changed during the run"
_MOST_MISSING = 200  # Past this many files, a missing one stands for its kind in its folder.
_OF_MACHINE = re.compile(
    r"HOME|PATH|PWD|USER|HOSTNAME|TMPDIR|PREFECT_.*|.*_(VISIBLE_DEVICES|NUM_THREADS)"
)
_ADDRESS = re.compile(r".*_(BASE_URL|API_BASE|ENDPOINT|HOST|MODEL|DEPLOYMENT)")


def describe(name: str) -> str:
    kind, _, subject = name.replace("<project>/", "").partition(":")
    if kind == "table":
        return "the table {2} of {0}".format(*subject.rpartition(":"))
    is_file = is_file_name(subject) or os.path.isfile(subject)
    noun = "environment variable" if kind == "env" else "file" if is_file else "folder"
    return f"the content of {subject}" if "*" in subject else f"the {noun} {subject}"


def is_declared(name: str) -> bool:
    """Whether a read comes from `depends_on`."""
    return name.startswith("declared:")


def is_made(name: str) -> bool:
    """Whether it is no read, but a file that a call wrote and returned the path of."""
    return name.startswith("made:")


class Recorder:
    """The reads of one step in one process. Its calls may run in many threads or tasks at once."""

    def __init__(self, digests: Digests) -> None:
        digests.scope.project.note_folders()
        self._digests, self._writes, self.scope = digests, Writes(digests), digests.scope
        self._began_ns, self._next_check = time.time_ns(), 0.0
        self._first: Reads = {}
        """For every read, its digest when it was first made, or `CHANGED`."""
        self._whole, self._named = set[str](), set(self.scope.named)
        """What binds the step: seen, and maybe unseen unless rows name the files in it."""
        self._paths = RowPaths(self.scope)
        self._by_value: dict[str, dict[str, set[str]]] = {}
        """Each read that values have named, under the rarest of them and with all. It binds any later
        call that has them all, which may get the file from a cache."""
        self._tested: set[str] = set()
        """The files that were only tested for, which says nothing of the others in their folder."""
        self._cached: set[str] = set()
        """What was opened behind a cache. It binds the step, as any call may get it unseen."""
        self._opened: set[str] = set()
        """Files opened for update or found missing: each is a read until it changes, then a write."""
        self._classes = set(self.scope.definitions)
        """The classes and functions, by module and name, whose code counts already."""
        for name in self.scope.declared:
            self._bind(name, self._whole)
        for variable in self.scope.variables:
            self.observe("got", variable, "__main__", None)
        for path in self.scope.single_files:
            self._follow(path)
            if self.scope.mentions.passes_environment:
                for variable in references.placeholders(path):
                    self.observe("got", variable, "__main__", None)
        events.install()
        events.recorders.add(self)

    @contextmanager
    def listening(self) -> Iterator[set[str]]:
        """Hear what this thread or task reads, in one call or in several in turn."""
        with events.current_call.set((self, seen := set[str]())):
            yield seen

    def start(self, values: Any) -> tuple[list[Any], Reads]:
        """Call this before a call, with its row or batch as stored."""
        cells = [*values.values()] if values else []
        reads: Reads = {}
        for cell in cells:  # This runs for every row, so most cells are ruled out without a call.
            if type(cell) is str:
                may_name = "." in cell[-12:-1] and is_file_name(cell)
            elif type(cell) is list and cell:
                may_name = type(cell[0]) not in (int, float)
            else:
                may_name = type(cell) is dict
            if may_name:
                reads |= {name: self._digest(name) for name in self._paths.files(cell)}
        return cells, reads

    def stop(self, started: tuple[list[Any], Reads], seen: set[str]) -> Reads | None:
        """Call this after it. Empties `seen`, and returns the reads that bind only this call."""
        cells, reads = started
        if not (seen or reads or self._by_value or self.scope.reads_row_paths):
            return None
        values = set(map(str, flat(cells))) - self.scope.texts - {""}
        stems = {os.path.splitext(value)[0] for value in values if is_file_name(value)}
        values |= {*stems, *map(os.path.basename, stems)} - {""}  # As for a picture's caption.
        own = {seen.pop() for _ in range(len(seen))}
        self._sort_out(own - reads.keys(), values)
        named = (pair for value in values for pair in [*self._by_value.get(value, {}).items()])
        for name in {*reads, *(name for name, namers in named if namers <= values)}:
            before, path = reads.get(name), self.scope.path_of(name)
            reads[name] = self._digest(name)
            if before not in (None, reads[name]):
                self._writes.consider(path, is_new=before == ABSENT)
            if name in self._writes:
                del reads[name]
            elif reads[name] == ABSENT or name in self._tested:
                continue
            elif not (self.scope.has_warm_cache and name in self._cached):
                self._named -= {n for n, at in self.scope.folders.items() if fits(path, [at])}
        for name in self._paths.in_folders(values) if self.scope.reads_row_paths else ():
            if name not in self._writes and name not in self._first and self._is_new(name):
                self._digests.note_written(name)
            if name not in self._writes:  # Hashed once, since all rows may share one large folder.
                reads.setdefault(name, self._first.get(name) or self._digest(name))
        return reads or None

    def made(self, returned: Iterable[Any]) -> Reads:
        """The files that a call has written under a computed name, among the values that it returned."""
        scope, found = self.scope, {}
        for name in map(scope.name_of, file_names(returned)):
            if scope.path_of(name) not in scope.single_files and self._is_new(name):
                found[name.replace("file:", "made:", 1)] = self._digests.of(name)
        return found

    def _is_new(self, name: str) -> bool:
        """Whether a file, or any in a folder, has changed since the run began."""
        files = self.scope.files(self.scope.path_of(name))
        return any(info.st_ctime_ns > self.scope.began_ns for _, info in files)

    def reads(self) -> Reads:
        """All that binds the whole step so far."""
        if any("*" in module for module in self.scope.mentions.modules):
            for module in self.scope.project.namespaces():
                if module["__name__"] != "__main__" and (path := module.get("__file__")):
                    self._bind(self.scope.name_of(str(path)), self._whole)
        if (began := time.monotonic()) >= self._next_check:
            for name in self._opened & (self._whole | self._named):
                if name not in self._writes:
                    self._digest(name)
            opened = (
                n for n in self._whole.copy() if n[:5] == "file:" and ("*" in n or DATABASE(n))
            )
            for name in {*self._named, *opened}:
                self._check_unseen(name)
            self._next_check = began + 20 * (time.monotonic() - began - 0.05)  # For a large folder.
        names = sorted(self._whole | self._named | self._cached)
        return {n: self._first[n] for n in names if n not in self._writes and n in self._first}

    def variables(self) -> Reads:
        """The environment variables that it has read and not set, as they were at first."""
        found = self._first.copy().items()
        return {n: held for n, held in found if n.startswith("env:") and n not in self._writes}

    def observe(self, action: str, subject: str, module: str, seen: set[str] | None) -> None:
        """Note what a module did. `seen` is None in a thread that a call has started."""
        project, is_jinja = self.scope.project, module.startswith("jinja2")
        is_own = project.owns(module) or (is_jinja and "-packages/" not in subject)
        if action not in ("got", "set", "unpickled") and os.getcwd() != project.folder:
            subject = os.path.abspath(subject)
        if action == "got":
            is_named = subject in self.scope.texts or _ADDRESS.fullmatch(subject)
            is_asked = is_named or project.owns(module) or module.startswith("omegaconf")
            counts = is_asked and not _OF_MACHINE.fullmatch(subject)
            if counts and f"env:{subject}" not in self._whole:
                self._bind(f"env:{subject}", self._whole)
        elif action == "set":
            variable, _, value = subject.partition("=")
            if value != project.environment().get(variable):
                self._digests.note_written(f"env:{variable}")
                if module.startswith("dotenv"):  # The file has overridden the shell.
                    self._bind("file:<project>/.env", self._whole)
        elif action == "unpickled":
            self._bind_class(*subject.split(":", 1))
        elif action != "tested" or (is_own and self._may_be_read(subject)):
            self._observe_path(action, subject, is_own, is_jinja, seen)

    def _observe_path(
        self, action: str, subject: str, is_own: bool, is_jinja: bool, seen: set[str] | None
    ) -> None:
        """`is_own` says that the project's code did it, and not a library's."""
        scope, name, path = self.scope, self.scope.name_of(subject), os.path.abspath(subject)
        is_there, is_read = os.path.lexists(path), action not in ("written", "listed")
        if action == "opened" or (action == "tested" and not is_there):
            self._opened.add(name)
        if action != "tested":
            self._tested.discard(name)
        elif name not in self._first:
            self._tested.add(name)

        if is_read and name in self._whole:
            if name not in self._writes:
                self._digest(name)
        elif scope.is_left_out(path):
            return
        elif action == "written":
            self._writes.add(path)
        elif not os.path.isdir(path) and name not in self._writes:
            is_near = path.startswith(scope.project.root + "/") or name[5:].startswith(
                self._paths.starts
            )
            if is_own or (is_read and is_near and "-packages/" not in path):
                if seen is None:  # What was read before and is not the step's is some row's.
                    seen = set() if name in self._first and name not in self._named else self._whole
                if name not in self._first:
                    self._follow(path)
                if is_there and action != "tested":
                    self._named -= {n for n in scope.guessed if fits(path, [scope.path_of(n)])}
                self._bind(name, seen)
                if is_jinja or self._is_filling_cache():
                    self._cached.add(name)

    def _is_filling_cache(self) -> bool:
        """Whether one of the step's functions that fill a cache has led to the present read."""
        fillers, owns = self.scope.cache_fillers, self.scope.project.owns
        frames = (frame for frame, _ in traceback.walk_stack(None)) if fillers else ()
        return any(
            f.f_code.co_name in fillers and owns(f.f_globals.get("__name__")) for f in frames
        )

    def _may_be_read(self, path: str) -> bool:
        """Of a file that is tested for: not if it only makes a call fail, or is an earlier output."""
        mentions = self.scope.mentions
        is_output = os.path.lexists(path) and fits(os.path.abspath(path), mentions.targets_of())
        return not (is_output or os.path.normpath(path) in mentions.flags)

    def _bind_class(self, module: str, name: str) -> None:
        """A pickle holds an object's state, but the code of its class stays in the project."""
        if (module, name) not in self._classes and self.scope.project.owns(module):
            roots, script = self.scope.project.import_roots, vars(sys.modules["__main__"])
            files = [file for root in roots for file in modules.files_of(module, root)]
            files += [script["__file__"]] if module == "__main__" and "__file__" in script else []
            for file in modules.with_imports(files, roots):
                self._bind(self.scope.name_of(file), self._whole)
        self._classes.add((module, name))

    def _follow(self, file: str) -> None:
        """Count what a file names as if the code did."""
        scope = self.scope
        for text in references.named_by(file, scope.project.local):
            path, name = scope.project.local(text), scope.name_of(text)
            counts = os.path.exists(path) and scope.counts_in_folder(path)
            if counts and name not in self._named and not scope.is_left_out(path):
                self._named.add(name)
                if references.is_template(path):
                    self._follow(path)

    def _sort_out(self, names: set[str], values: set[str]) -> None:
        """Give each read to the values that name it, or else to the step."""
        namers = {name: naming(values, name) for name in names}
        # Row 0 may only happen to be the first to load 0.txt, 1.txt and 2.txt.
        shared = {(os.path.dirname(name), name[-4:]) for name in names if not namers[name]}
        self._whole.update(name for name in names if (os.path.dirname(name), name[-4:]) in shared)
        self._whole |= names & self.scope.named.keys()
        for name in names - self._whole:
            rarest = min(sorted(namers[name]), key=lambda value: len(self._by_value.get(value, ())))
            files = self._by_value.setdefault(rarest, {})
            files[name] = files.get(name, values) & namers[name]
        for name in names & self._whole & self._opened if len(self._whole) > _MOST_MISSING else ():
            self._whole.discard(name)
            pattern = self.scope.name_of(
                f"{os.path.dirname(name[5:]) or '.'}/*{os.path.splitext(name)[1]}"
            )
            if pattern not in self._whole:
                self._opened.add(pattern)
                self._bind(pattern, self._whole)

    def _check_unseen(self, name: str) -> None:
        """Digest what native code may have read, and tell the step's own write from an edit."""
        path, is_new = self.scope.path_of(name), not self.scope.named.get(name, True)
        changes = {file: info.st_ctime_ns for file, info in self.scope.files(path)}
        for file, changed_ns in changes.items():
            if changed_ns > self.scope.began_ns and (name not in self._whole or DATABASE(name)):
                self._writes.consider(file, is_new)
        if name not in self._first and max(changes.values(), default=0) > self._began_ns:
            self._first[name] = CHANGED
        # A file that is not here is on the flow's machine alone, if this is a cluster's.
        elif name not in self._writes and (changes or name in self._first or is_new):
            self._digest(name)
        for other in () if path in changes else self._writes.spared(name, changes) - self._named:
            self._named.add(other)  # In a folder that the step writes in, files count one by one.
            self._check_unseen(other)

    def _bind(self, name: str, names: set[str]) -> None:
        self._digest(name)
        names.add(name)

    def _digest(self, name: str) -> str:
        if self._first.setdefault(name, now := self._digests.of(name)) != now:
            self._first[name] = CHANGED
            if name in self._opened:
                self._writes.add(self.scope.path_of(name))
        return self._first[name]

"""Recording what a step's calls read, through an audit hook and a wrapper around `os.environ`.

A file binds one call if that call's values name it. Any other read binds the whole step, since
behind a cache only the first call opens the prompt. What the step writes is never a read.
"""

import os
import re
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cache
from types import FrameType
from typing import Any

from prefect_chunks.engine.fingerprint.digests import (
    ABSENT,
    DATABASE,
    Digests,
    lineage,
    variables_in,
)
from prefect_chunks.engine.fingerprint.project import OURSELVES, Project, is_under

Reads = dict[str, str]
CHANGED = "changed during the run"
FILE_NAME = re.compile(r"(?s).{0,1000}\.[A-Za-z]\w{0,11}").fullmatch
_MACHINE = re.compile(
    r"/(proc|sys|dev|etc|run|usr/(?!src/)|lib|bin)\b|~/\.|<installed>|.*/(__pycache__|\.git|\.cache)/"
)
_MACHINE_VARIABLE = re.compile(
    r"HOME|PATH|PWD|USER|HOSTNAME|TMPDIR|PREFECT_.*|.*(VISIBLE_DEVICES|NUM_THREADS)"
)
_ADDRESS = re.compile(r"(?!AWS_ENDPOINT).*_(BASE_URL|API_BASE|ENDPOINT|HOST|MODEL|DEPLOYMENT)")
_EVENTS = {
    "open",
    "os.listdir",
    "os.scandir",
    "glob.glob",
    "pathlib.Path.glob",
    "pathlib.Path.rglob",
}
_EVENTS |= {"sqlite3.connect", "os.rename", "os.remove", "os.putenv", "pickle.find_class"}

# The recorder of the call that is running, the call's values, and what it has read so far.
_call: ContextVar[tuple["Recorder | None", list[Any], Reads] | None] = ContextVar(
    "call", default=None
)
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class Recorder:
    """The reads of one step in one process. Its calls may run in many threads or tasks at once."""

    def __init__(self, digests: Digests) -> None:
        self._digests, self.scope, self._project = digests, digests.scope, digests.scope.project
        self._began_ns, self._next_check, self._lock = time.time_ns(), 0.0, threading.RLock()
        self._first: Reads = {}
        """For every read, its digest when it was first made, or `CHANGED`."""
        self._whole = {
            *self.scope.declared,
            *(n for n in self.scope.named if not n.startswith("file:")),
        }
        self._named = {n: self._path(n) for n in self.scope.named if n.startswith("file:")}
        """Those that may be read unseen, less the folders in which rows name the files."""
        self._folders = [
            n[5:].partition("*")[0].rstrip("/") + "/"
            for n, p in self._named.items()
            if os.path.isdir(p.partition("*")[0])
        ]
        self._by_value: dict[str, set[str]] = {}
        """The reads that were named by each value, which bind any later call with that value too."""
        self._written: set[str] = set()
        self._write(*self.scope.written)
        self._whole = {n for n in self._whole if not _MACHINE_VARIABLE.fullmatch(n[4:])}
        for name in self._whole:
            self._digest(name)
        _install()
        _recorders.add(self)

    def start(self, values: Any) -> Any:
        """Call this before a call, in its thread or task, with its row or batch as stored."""
        cells = [*values.values()] if values else []
        reads: Reads = {}
        for cell in cells:
            if type(cell) in (list, dict) or (type(cell) is str and "." in cell[-12:-1]):
                self._find_named(cell, reads)
        return _call.set(call := (self, cells, {})), call, reads

    def stop(self, token: Any) -> Reads | None:
        """Call this after it. Returns the reads that bind only this call."""
        reset, (_, cells, seen), reads = token
        _call.reset(reset)
        if not (seen or reads or self._by_value):
            return None
        values = {str(cell) for cell in _flat(cells) if type(cell) is int or len(cell) < 1024}
        naming = {
            name: _naming(name, values - self.scope.words) for name in seen if name not in reads
        }
        loose = {_siblings(name) for name, found in naming.items() if not found}
        for name, found in naming.items():
            if (
                _siblings(name) in loose
            ):  # As when row 0 is the first to load 0.txt, 1.txt and 2.txt.
                self._whole.add(name)
            for value in found if name not in self._whole else ():
                self._by_value.setdefault(value, set()).add(name)
        for name in [
            n for value in values for n in [*self._by_value.get(value, ())] if n not in reads
        ]:
            reads[name] = self._digest(name)
        for name, before in [*reads.items()]:
            if (now := self._digest(name)) != before and (
                before == ABSENT or self.scope.writes_unseen
            ):
                self._write(self._path(name))
            reads[name] = now
            for folder in [
                n
                for n, p in [*self._named.items()]
                if now != ABSENT and _holds(p, self._path(name))
            ]:
                self._named.pop(folder, None)
        return {name: found for name, found in reads.items() if not self._is_written(name)} or None

    def reads(self) -> Reads:
        """All that binds the whole step so far."""
        with self._lock:
            if self.scope.imports_by_name:
                self._bind_modules(self._project.modules())
            if (began := time.monotonic()) >= self._next_check:
                self._check_unseen()
                spent = time.monotonic() - began
                self._next_check = began + 20 * spent if spent > 0.05 else 0  # A large folder.
            names = sorted(self._whole.copy() | (self._named.keys() & self._first.keys()))
            return {name: self._first[name] for name in names if not self._is_written(name)}

    def _check_unseen(self) -> None:
        """Digest what native code may have read, and tell the step's own writes from an edit."""
        databases = {
            n: self._path(n)
            for n in self._whole.copy()
            if DATABASE.fullmatch(n) and n[:5] == "file:"
        }
        for name, path in (self._named | databases).items():
            if (
                is_machines(path, self._project)
                or self.scope.ignores(path)
                or self._is_written(name)
            ):
                continue
            files = [*self.scope.files(path), f"{path}-wal"]
            changed_ns = max((s.st_ctime_ns for s in _stats(files) if s.st_size), default=0)
            may_be_own = (
                self.scope.writes_unseen or name in self.scope.absent or DATABASE.fullmatch(path)
            )
            if (
                changed_ns > self.scope.began_ns
                and may_be_own
                and (name in databases or name not in self._whole)
            ):
                self._write(path)
            elif changed_ns > self._began_ns and name not in self._first:
                self._first[name] = CHANGED
            elif changed_ns > self._began_ns or name not in self._first:
                self._digest(name)

    def _find_named(self, cell: Any, reads: Reads) -> None:
        for text in _flat([cell]):
            if type(text) is str and FILE_NAME(text) and "://" not in text:
                for path in (
                    [text] if text[0] in "/~" else [text, *(f + text for f in self._folders)]
                ):
                    name = "file:" + self._project.portable(os.path.normpath(path))
                    local = self._path(name)
                    is_there = os.path.isfile(local) or (
                        "/" in path and os.path.isdir(os.path.dirname(local))
                    )
                    if is_there and local not in self.scope.ignored:
                        reads[name] = self._digest(name)

    def _digest(self, name: str) -> str:
        reset = _call.set((None, [], {}))  # What this reads is no read of the step.
        try:
            now = self._digests.of(name)
        finally:
            _call.reset(reset)
        if self._first.setdefault(name, now) != now:
            self._first[name] = CHANGED
        return self._first[name]

    def _path(self, name: str) -> str:
        return self._project.local(name.partition(":")[2])

    def _write(self, *paths: str) -> None:
        self._written.update(folder for path in paths for folder in lineage(path))

    def _is_written(self, name: str) -> bool:
        if name.startswith(("file:", "list:")) and "*" in name:
            return any(fnmatchcase(path, self._path(name)) for path in self._written.copy())
        return (self._path(name) if name.startswith("file:") else name) in self._written

    def observe(self, event: str, arguments: Any, caller: FrameType, seen: Reads | None) -> None:
        """Note one event. `seen` is None in a thread that a call has started."""
        is_own = self._project.owns(caller.f_globals.get("__name__"), caller.f_code.co_filename)
        subject = arguments[0]
        if event == "environ":
            counts = is_own or subject in self.scope.words or _ADDRESS.fullmatch(subject)
            if (
                counts
                and not _MACHINE_VARIABLE.fullmatch(subject)
                and f"env:{subject}" not in self._whole
            ):
                self._bind(f"env:{subject}", None)
        elif event == "os.putenv":
            variable, value = map(os.fsdecode, arguments)
            if value != os.environ.get(variable, variables_in(".env").get(variable)):
                self._written.add(f"env:{variable}")
        elif event == "pickle.find_class":
            self._bind_modules([subject])
        elif isinstance(subject, str | bytes | os.PathLike):
            path = os.fsdecode(subject)
            if event in ("os.rename", "os.remove") or (
                event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            ):
                self._write(
                    *(
                        os.path.abspath(os.fsdecode(p))
                        for p in arguments[: 1 + (event == "os.rename")]
                    )
                )
            elif event in ("open", "sqlite3.connect"):
                self._bind_path(
                    "file",
                    re.sub(r"^file:|\?.*", "", path) if event != "open" else path,
                    is_own,
                    seen,
                )
            elif event.startswith("pathlib"):
                self._bind_path(
                    "list",
                    f"{path}/{'**/' if 'rglob' in event else ''}{arguments[1]}",
                    is_own,
                    seen,
                )
            elif is_own:
                self._bind_path("list", path if event == "glob.glob" else f"{path}/*", is_own, seen)

    def _bind_path(self, kind: str, path: str, is_own: bool, seen: Reads | None) -> None:
        subject, local = self._project.portable(os.path.normpath(path)), os.path.abspath(path)
        is_near = (
            is_own
            or is_under(local, self._project.root)
            or any(map(subject.startswith, self._folders))
        )
        if is_env_file(path):
            for variable in variables_in(path).keys() & {word.upper() for word in self.scope.words}:
                self._bind(f"dotenv:{variable}:{subject}", None)
        elif (is_own and subject.startswith("<installed>")) or (
            is_near and not is_machines(local, self._project)
        ):
            if not self.scope.ignores(local) and not os.path.isdir(local) and path != ":memory:":
                self._bind(f"{kind}:{subject}", seen)

    def _bind_modules(self, modules: Iterable[str]) -> None:
        for module in {*modules} - {"__main__", *self.scope.modules}:
            if self._project.owns(module) and (
                path := getattr(sys.modules.get(module), "__file__", None)
            ):
                self._bind("file:" + self._project.portable(path), None)

    def _bind(self, name: str, seen: Reads | None) -> None:
        is_new = name not in self._first
        self._digest(name)
        if seen is not None:
            seen[name] = ""
        elif is_new or name in self._named:
            self._whole.add(name)


def is_env_file(path: str) -> bool:
    return bool(re.search(r"\.env(\.\w+)?$", path))


def is_machines(path: str, project: Project) -> bool:
    """Whether a path belongs to the machine, is temporary, or is a folder that holds everything."""
    if any(is_under(p, path) for p in (project.root, os.getcwd(), os.path.expanduser("~"))):
        return True
    is_temporary = is_under(path, tempfile.gettempdir()) and not is_under(path, project.root)
    return is_temporary or bool(_MACHINE.match(project.portable(path)))


def _flat(cells: Iterable[Any]) -> Iterator[Any]:
    """The texts and whole numbers among some values. A long list of numbers is no list of ids."""
    for cell in cells:
        if type(cell) in (str, int):
            yield cell
        elif type(cell) is dict and not cell.get("bytes"):
            yield from _flat(cell.values())
        elif type(cell) is list and cell and type(cell[0]) is not float:
            yield from _flat(c for c in cell if not (type(c) is list and c and type(c[0]) is int))


def _naming(name: str, values: set[str]) -> set[str]:
    """The values that are a whole part of a path, with or without its extension."""
    path = f"/{name.partition(':')[2].replace('<project>', '')}/"
    return {v for v in values if v and (f"/{v}/" in path or f"/{v}." in path)}


def _siblings(name: str) -> tuple[str, str]:
    return os.path.dirname(name), os.path.splitext(name)[1]


def _holds(folder: str, path: str) -> bool:
    return path != folder and (is_under(path, folder) or fnmatchcase(path, folder))


def _stats(paths: Iterable[str]) -> Iterator[os.stat_result]:
    return (os.stat(path) for path in paths if os.path.exists(path))


def _hear(event: str, arguments: Any) -> None:
    """Pass an event to the recorder of the call that caused it."""
    if event not in _EVENTS and event != "environ":
        return
    recorder, _, seen = call = _call.get() or (None, None, None)
    if not (recorder or (call[1] is None and _recorders)):
        return
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2 if event == "environ" else 1)
    while frame and not (recorder and frames):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib._", "_frozen", "linecache", "zipimport")) and not frames:
            return
        if module.startswith(OURSELVES) and not recorder:
            break
        if module in ("glob", "pathlib") and event == "os.scandir":
            return
        if module.partition(".")[0] not in sys.stdlib_module_names:
            frames.append(frame)
        frame = frame.f_back
    reset = _call.set((None, [], {}))
    try:
        running = {f.f_code.co_name for f in frames}
        for one in (
            [recorder] if recorder else [r for r in list(_recorders) if r.scope.functions & running]
        ):
            if frames:
                one.observe(event, arguments, frames[0], seen)
    finally:
        _call.reset(reset)


@cache
def _install() -> None:
    """Neither the hook nor the wrapper can be removed, so both do little outside a call."""
    environ: Any = type(os.environ)
    get_item = environ.__getitem__

    def observed(self: Any, name: Any) -> Any:
        if type(name) is str:
            _hear("environ", (name,))
        return get_item(self, name)

    environ.__getitem__ = observed
    sys.addaudithook(_hear)

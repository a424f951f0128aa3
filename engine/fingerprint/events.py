"""Seeing files and variables being read, through an audit hook and wrappers in `os`.

None can be removed, so all do little while no step is being recorded.
"""

import genericpath
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache, wraps
from itertools import product
from typing import Any

from prefect_chunks.engine.fingerprint.project import OURSELVES

_EVENTS = {"open", "sqlite3.connect", "os.rename", "os.remove", "os.putenv", "os.environ"}
_EVENTS |= {"os.listdir", "os.scandir", "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob"}
_EVENTS |= {"pickle.find_class", "tested"}
_NOT_THE_STEP = (OURSELVES, "importlib._", "_frozen", "linecache", "zipimport")

current_call: ContextVar[Any] = ContextVar("current_call", default=None)
"""The recorder of the call that is running, and the files that the call has been seen to read."""
recorders: weakref.WeakSet[Any] = weakref.WeakSet()


@cache
def install() -> None:
    environ: Any = type(os.environ)
    get_item, keys, listed = environ.__getitem__, environ.__iter__, dict[str, str]()

    def observed(self: Any, name: Any) -> Any:
        if name is not listed.get(name):  # To copy the whole environment is to read no variable.
            _hear("os.environ", (name,))
        return get_item(self, name)

    environ.__getitem__ = observed
    environ.__iter__ = lambda self: (listed.setdefault(name, name) for name in keys(self))
    for name in ("exists", "isfile", "isdir"):
        setattr(os.path, name, test := _reporting(getattr(os.path, name)))
        setattr(genericpath, name, test)  # Where a pickle looks for it.
    sys.addaudithook(_hear)


def _reporting(test: Callable[..., bool]) -> Callable[..., bool]:
    """A test of a path, which no event reports, made to report itself."""

    @wraps(test)
    def observed(*arguments: Any, **options: Any) -> bool:
        if arguments and current_call.get():
            caller: Any = sys._getframe(1)
            module = caller.f_globals.get("__name__", "").partition(".")[0]
            is_of_path = module == "pathlib" and caller.f_back.f_globals.get("__name__") != module
            if is_of_path or module not in sys.stdlib_module_names:  # Not one within `makedirs`.
                _hear("tested", arguments)
        return test(*arguments, **options)

    return observed


def _hear(event: str, arguments: Any) -> None:
    if not (event in _EVENTS and recorders and isinstance(arguments[0], str | bytes | os.PathLike)):
        return
    callers = _callers(sys._getframe(2 if event in ("os.environ", "tested") else 1), event)
    if not (first := next(callers, None)):
        return
    if call := current_call.get():
        call[0].observe(*_meaning(event, arguments), first[0], call[1])
        return
    # A thread that a call has started knows of no call, but it runs one of the step's functions.
    for (module, function), recorder in product([first, *callers], recorders):
        if function in recorder.scope.functions and recorder.scope.project.owns(module):
            recorder.observe(*_meaning(event, arguments), first[0], None)


def _callers(frame: Any, event: str) -> Iterator[tuple[str, str]]:
    """The modules and functions that led to an event, other than the standard library's."""
    while frame and not (module := str(frame.f_globals.get("__name__"))).startswith(_NOT_THE_STEP):
        if event == "os.scandir" and module == "glob":  # The pattern was heard.
            return
        if module.partition(".")[0] not in sys.stdlib_module_names:
            yield module, frame.f_code.co_name
        frame = frame.f_back


def _meaning(event: str, arguments: Any) -> tuple[str, str]:
    """What was done, and to what.

    A variable is "got" or "set", and a class "unpickled". A path is "written", "read", "listed", "opened"
    to be read and maybe changed, or "tested" for.
    """
    if event == "pickle.find_class":
        return "unpickled", ":".join(arguments)
    subject = os.fsdecode(arguments[event == "os.rename"])
    if event == "os.environ":
        return "got", subject
    if event == "tested":
        return event, subject
    if event == "os.putenv":
        return "set", f"{subject}={os.fsdecode(arguments[1])}"
    if event == "os.remove" and arguments[1] != -1:  # Relative to some other folder.
        return "written", os.devnull
    if event == "open" and arguments[2] & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC) == os.O_RDWR:
        return "opened", subject
    if event in ("os.rename", "os.remove") or (event == "open" and arguments[2] & os.O_ACCMODE):
        return "written", subject
    if event in ("open", "sqlite3.connect"):
        return "read", re.sub(r"^file:|\?mode=.*", "", subject)
    if event == "glob.glob/2":
        return "listed", os.path.join(os.fsdecode(arguments[2] or ""), subject)
    pattern = ("**/" if "rglob" in event else "") + str(arguments[1]) if "Path" in event else "*"
    return "listed", f"{subject}/{pattern}"

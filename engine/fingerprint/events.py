"""Seeing files and variables being read, through an audit hook and a wrapper around `os.environ`.

Neither can be removed, so both do little while no step is being recorded.
"""

import os
import re
import sys
import traceback
import weakref
from contextvars import ContextVar
from functools import cache
from typing import Any

from prefect_chunks.engine.fingerprint.project import OURSELVES

_EVENTS = {"open", "sqlite3.connect", "os.rename", "os.remove", "os.putenv", "os.environ"}
_EVENTS |= {"os.listdir", "os.scandir", "glob.glob", "pathlib.Path.glob", "pathlib.Path.rglob"}
_IMPORTING = re.compile("importlib._|_frozen|linecache|zipimport")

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
    sys.addaudithook(_hear)


def _hear(event: str, arguments: Any) -> None:
    if not (event in _EVENTS and recorders and isinstance(arguments[0], str | bytes | os.PathLike)):
        return
    if event == "os.remove" and arguments[1] != -1:  # Relative to some other folder.
        return
    call, callers = current_call.get(), []
    for frame, _ in traceback.walk_stack(sys._getframe(2 if event == "os.environ" else 1)):
        module = str(frame.f_globals.get("__name__"))
        is_globbing = event == "os.scandir" and module in ("glob", "pathlib")
        if is_globbing or module.startswith(OURSELVES) or _IMPORTING.match(module):
            break
        if module.partition(".")[0] not in sys.stdlib_module_names:
            callers.append((module, frame.f_code.co_name))
    # A thread that a call has started knows of no call, but it runs one of the step's functions.
    others = [(recorder, None) for recorder in recorders] if callers and not call else []
    for recorder, seen in [call] if call else others:
        own, owns = recorder.scope.mentions.functions, recorder.scope.project.owns
        if any(call or (function in own and owns(module)) for module, function in callers):
            recorder.observe(*_meaning(event, arguments), callers[0][0], seen)


def _meaning(event: str, arguments: Any) -> tuple[str, str]:
    """Whether a variable was "got" or "set", or a path was "written", "read" or "listed"."""
    subject = os.fsdecode(arguments[event == "os.rename"])
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.rename", "os.remove"):
        return "written", subject
    if event in ("open", "sqlite3.connect"):
        return "read", re.sub(r"^file:|\?mode=.*", "", subject)
    if event in ("os.environ", "os.putenv"):
        return (
            ("got", subject)
            if event == "os.environ"
            else ("set", "=".join(map(os.fsdecode, arguments)))
        )
    pattern = ("**/" if "rglob" in event else "") + str(arguments[1]) if "Path" in event else "*"
    return "listed", subject if event == "glob.glob" else f"{subject}/{pattern}"

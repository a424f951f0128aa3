"""Finding the object that a string such as `module:name` or `file.py:name` stands for."""

import functools
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import ChunksError, UsageError
from prefect_chunks.storage.redact import environment_secrets, redact

_loading: ContextVar[str] = ContextVar("prefect_chunks_loading", default="")


class JobAtImportError(UsageError):
    """A module starts a job at its top level, and was imported only for its functions."""


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Refuse any job that the imports in this block would start."""
    with _loading.set(what):
        yield


def require_not_loading() -> None:
    if what := _loading.get():
        raise JobAtImportError(
            f"Loading {what} would start the job at the top level of its file. No call was made. "
            'Put that job under `if __name__ == "__main__":`.'
        )


def imported(text: str) -> Any:
    home, _, name = text.rpartition(":")
    if not home or not name:
        raise UsageError(f"The transform {text!r} is not like 'module:name' or 'file.py:name'.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    is_deployed = "PREFECT__FLOW_RUN_ID" in os.environ  # Such a run executes the whole script.
    try:
        with nullcontext() if is_deployed else loading(f"the transform {text!r}"):
            if home.endswith(".py"):
                return functools.reduce(getattr, name.split("."), _run_file(Path(home).resolve()))
            return pkgutil.resolve_name(text)
    except ChunksError:
        raise
    except Exception as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        advice = ". Name it as package.module:name." if "relative import" in str(error) else ""
        cause = redact(f"{type(error).__name__}: {error}", environment_secrets())
        raise UsageError(
            f"Cannot load the transform {text!r} from {os.getcwd()}: {cause}{place}{advice}"
        ) from error


def _run_file(path: Path) -> ModuleType:
    """The file as it is now, as a module that can import its neighbours."""
    code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    owner = getattr(sys.modules.get(path.stem), "__file__", str(path))
    taken = owner != str(path) or path.stem in sys.stdlib_module_names
    module = ModuleType(f"{path.stem}_{digest(str(path))[:8]}" if taken else path.stem)
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module

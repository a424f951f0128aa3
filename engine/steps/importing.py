"""Finding the object that a string such as `module:name` or `file.py:name` stands for."""

import functools
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import UsageError


def imported(text: str) -> Any:
    home, _, name = text.rpartition(":")
    if not home or not name:
        raise UsageError(f"The transform {text!r} is not like 'module:name' or 'file.py:name'.")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if home.endswith(".py"):
            return functools.reduce(getattr, name.split("."), _run_file(Path(home).resolve()))
        return pkgutil.resolve_name(text)
    except (ImportError, AttributeError, FileNotFoundError, SyntaxError) as error:
        raise UsageError(
            f"Cannot load the transform {text!r} from {os.getcwd()}: {error}"
        ) from None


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

"""Telling the user's own code, which is hashed, from installed libraries, which are not."""

import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

_OURSELVES = __name__.partition(".")[0]


@cache
def _is_installed(filename: str) -> bool:
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages()]
    return filename.startswith(("<frozen", *(home + os.sep for home in homes))) or any(
        folder in filename for folder in ("/site-packages/", "/dist-packages/")
    )


class Project:
    """Everything that is not installed, and the package of the transform even if that is."""

    def __init__(self, functions: Iterable[Any]) -> None:
        names = {str(getattr(function, "__module__", "")) for function in functions}
        self._packages = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
        roots = {_root(sys.modules[name]) for name in names if name in sys.modules}
        self._roots = sorted((r for r in roots if r.count(os.sep) > 1), key=len, reverse=True)

    def owns(self, module: str | None, filename: str | None = None) -> bool:
        package = (module or "").partition(".")[0]
        if package == "__main__" or (package in self._packages and package != _OURSELVES):
            return True
        if filename is None:
            loaded = sys.modules.get(module or "")
            if loaded is None:
                return package not in sys.stdlib_module_names
            paths = vars(loaded).get("__path__", [])
            filename = vars(loaded).get("__file__") or next(iter(paths), None)
        return filename is not None and package != _OURSELVES and not _is_installed(filename)

    def owns_unloaded(self, package: str) -> bool:
        """`owns`, without importing the package, which may be a large library."""
        if package in sys.modules:
            return self.owns(package)
        spec = importlib.util.find_spec(package)
        files = [spec.origin] if spec and spec.has_location else []
        places = [*files, *((spec and spec.submodule_search_locations) or [])]
        return bool(places) and self.owns(package, places[0])

    def relative(self, text: str) -> str:
        """A path inside the project as it would be in any checkout. Other text is unchanged."""
        for root in self._roots:
            if text == root or text.startswith(root + os.sep):
                return "<project>" + text[len(root) :]
        return text


def _root(module: ModuleType) -> str:
    """The checkout that holds a module, or else the folder that it is imported from."""
    filename = vars(module).get("__file__")
    folder = os.path.dirname(os.path.abspath(filename)) if filename else os.getcwd()
    while os.path.exists(os.path.join(folder, "__init__.py")):
        folder = os.path.dirname(folder)
    parent = folder
    while parent.count(os.sep) > 1:
        if any(os.path.exists(os.path.join(parent, n)) for n in ("pyproject.toml", ".git")):
            return parent
        parent = os.path.dirname(parent)
    return folder

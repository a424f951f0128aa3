"""Telling the user's own code and files, which count, from installed libraries, which do not."""

import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from glob import glob
from pathlib import Path

OURSELVES = __name__.partition(".")[0]
_STANDARD = ("<frozen", sysconfig.get_path("stdlib") + os.sep)
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")


@dataclass(frozen=True)
class Project:
    root: str
    packages: frozenset[str]
    """Those that define the step's functions, which count even if they came from an index."""

    def owns(self, module: str | None, filename: str | None = None) -> bool:
        """Whether a module is the user's. It is not imported, since it may be a large library."""
        package = (module or "").partition(".")[0]
        if package == "__main__" or package in self.packages:
            return True
        filename = filename or _file_of(module or "") or _file_of(package)
        if package == OURSELVES or filename is None:
            return package != OURSELVES and package not in {*sys.modules, *sys.stdlib_module_names}
        if found := _INSTALLED.match(filename):
            return found[2] in _from_source(found[1])
        return not filename.startswith(_STANDARD)

    def modules(self) -> list[str]:
        """The names of the user's modules that are loaded."""
        loaded = sys.modules.copy()
        packages = {name for name in loaded if "." not in name and self.owns(name)}
        return sorted(name for name in loaded if name.partition(".")[0] in packages)

    def portable(self, text: str) -> str:
        """A path as it would be on any machine. Other text is unchanged."""
        if not text.startswith("/"):
            return text
        if found := _INSTALLED.match(text):
            return "<installed>" + text[found.end(1) :]
        places = [(self.root, "<project>"), (os.path.expanduser("~"), "~")]
        return next((name + text[len(p) :] for p, name in places if is_under(text, p)), text)

    def local(self, text: str) -> str:
        """The absolute path on this machine of a `portable` or relative one."""
        start, _, rest = text.partition("/")
        if start == "<installed>":
            homes = (p for p in sys.path if os.path.exists(f"{p}/{rest.partition('/')[0]}"))
            text = f"{next(homes, start)}/{rest}"
        text = f"{self.root}/{rest}" if start == "<project>" else text
        return os.path.abspath(os.path.expanduser(text))


def project_of(modules: Iterable[str]) -> Project:
    """The project of a step whose functions are defined in these modules."""
    names = [n for n in modules if n.partition(".")[0] not in {OURSELVES, *sys.stdlib_module_names}]
    root, script = next(filter(None, map(_root, names)), None), _root("__main__")
    root = script if script and is_under(root or script, script) else root or os.getcwd()
    return Project(root, frozenset(name.partition(".")[0] for name in names))


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _root(module: str) -> str | None:
    """The checkout that holds a module, or else the folder that it is imported from."""
    filename = getattr(sys.modules.get(module), "__file__", None)
    if not filename or _INSTALLED.match(filename) or is_under(filename, sys.prefix + "/bin"):
        return None
    folders = Path(os.path.abspath(filename)).parents
    checkouts = (
        f for f in folders[:-2] if (f / "pyproject.toml").exists() or (f / ".git").exists()
    )
    depth = module.count(".") + filename.endswith("__init__.py")
    return str(next(checkouts, folders[min(depth, len(folders) - 1)]))


def _file_of(module: str) -> str | None:
    if module in sys.modules:
        found = getattr(sys.modules[module], "__dict__", {})
        return found.get("__file__") or next(iter(found.get("__path__", [])), None)
    spec = importlib.util.find_spec(module) if module.isidentifier() else None
    return spec and next(iter(spec.submodule_search_locations or []), spec.origin)


@cache
def _from_source(site: str) -> set[str]:
    """The packages in a site folder that were installed from a folder or a git URL."""
    packages: set[str] = set()
    for origin in map(Path, glob(f"{site}/*.dist-info/direct_url.json")):
        with suppress(OSError):  # Conda builds all of its packages from folders.
            is_source = re.search('"(dir|vcs)_info"', origin.read_text())
            if is_source and "conda" not in origin.with_name("INSTALLER").read_text():
                packages.update(re.findall(r"(?m)^\w+", origin.with_name("RECORD").read_text()))
    return packages


@cache
def distribution_of(package: str) -> dict[str, str]:
    """The name and version of what installed a package. `importlib.metadata` takes far longer."""
    found = _INSTALLED.match(_file_of(package) or "")
    records = glob(f"{found[1]}/*.dist-info/RECORD") if found else []
    for record in sorted(map(Path, records), key=lambda r: package not in r.parent.name.lower()):
        if re.search(rf"\n{package}(/|\.py,|\.\w+-)", "\n" + record.read_text()):
            name, _, version = record.parent.stem.partition("-")
            return {name.replace("_", "-").lower(): version}
    return {}

"""Telling the user's own code and files, which count, from installed libraries, which do not."""

import importlib.util
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from pathlib import Path

from prefect_chunks.engine.fingerprint.syntax import texts_of

OURSELVES = __name__.partition(".")[0]
_STANDARD = ("<frozen", "built-in", "frozen", sysconfig.get_path("stdlib") + os.sep)
# Their objects and functions are given as steps, as a tokenizer is, which does not make them the project.
_LIBRARIES = (
    "datasets jinja2 nltk numpy pandas polars pyarrow pydantic sentence_transformers sklearn spacy "
    "tiktoken tokenizers torch transformers"
)
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_ROUNDABOUT = re.compile(r"/\.\.?(/|$)").search  # As `__file__` is after `python ./job.py`.
_SYSTEM = re.compile(r"^/(proc|sys|dev|etc|run|usr(?!/src)|lib|bin)/|^~/\.|/\.(git|cache|env)/")


class Project:
    def __init__(self, modules: Iterable[str]) -> None:
        """`modules` define the step's functions. Their packages count even if they came from an index."""
        others = {OURSELVES, *_LIBRARIES.split(), *sys.stdlib_module_names}
        names = [name for name in modules if name.partition(".")[0] not in others]
        roots = [*filter(None, map(_root, [*names, "__main__"]))] or [os.getcwd()]
        self.root, self.script_root = roots[0], roots[-1]
        self.packages = {"__main__", *(name.partition(".")[0] for name in names)}
        self.note_folders()

    def note_folders(self) -> None:
        """Call this in each process, before a call. Neither may be asked for while one is observed.

        A call may change the current folder, and `tempfile` opens a file while it holds its lock.
        """
        self.folder, self._temporary = os.getcwd(), tempfile.gettempdir()

    @property
    def import_roots(self) -> set[str]:
        """The folders from which its modules may be imported."""
        folders = {os.path.abspath(folder) for folder in sys.path} | {self.root}
        near = (f for f in folders if is_under(f, self.root) or is_under(f, self.script_root))
        return {folder for folder in near if not is_under(folder, sys.prefix)}

    def owns(self, module: object) -> bool:
        """Whether a module is the user's. It is not imported, since it may be a large library."""
        package = str(module).partition(".")[0]
        if package in self.packages:
            return True
        if package == OURSELVES or package in sys.builtin_module_names:
            return False
        if found := _INSTALLED.match(filename := _file_of(package)):
            return found[2] in _from_source(found[1])
        return not filename.startswith(_STANDARD) if filename else package not in sys.modules

    def namespaces(self) -> list[dict[str, object]]:
        """The variables of each of the user's modules that is loaded."""
        loaded = sorted(sys.modules.copy().items())
        own = {name for name, _ in loaded if "." not in name and self.owns(name)}
        return [vars(module) for name, module in loaded if name.partition(".")[0] in own]

    def sources(self) -> list[str]:
        """The text of each of those modules."""
        return [text for names in self.namespaces() for text in texts_of(names)]

    def portable(self, text: str) -> str:
        """A path as it would be on any machine. Other text is unchanged."""
        path = os.path.normpath(text) if text.startswith("/") and _ROUNDABOUT(text) else text
        if is_under(path, self.root):
            return "<project>" + path[len(self.root) :]
        is_at_home = text.startswith("/") and is_under(text, home := os.path.expanduser("~"))
        return "~" + text[len(home) :] if is_at_home else text

    def local(self, path: str) -> str:
        """The absolute path on this machine of a `portable` or relative one."""
        path = os.path.expanduser(path.replace("<project>", self.root, 1))
        return os.path.normpath(os.path.join(self.folder, path))

    def is_machines(self, path: str) -> bool:
        """Whether a path belongs to the machine, is temporary, or is a folder that holds everything."""
        temporary, near = self._temporary, [self.root, self.script_root]
        near += [] if is_under(temporary, self.folder) else [self.folder]
        is_temporary = is_under(path, temporary) and not any(is_under(path, at) for at in near)
        holds_all = any(is_under(at, path) for at in (self.root, self.folder, self.local("~")))
        return is_temporary or holds_all or bool(_SYSTEM.search(f"{self.portable(path)}/"))

    def environment(self) -> dict[str, str]:
        """The variables as they are once `.env` is loaded, which a step may do for itself."""
        found: dict[str, str] = {}
        for path in filter(os.path.isfile, (f"{self.root}/.env", ".env")):
            from dotenv import dotenv_values

            found |= {name: value or "" for name, value in dotenv_values(path).items()}
        return found | os.environ.copy()


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _root(module: str) -> str | None:
    """The checkout that holds a module, or else the folder that it is imported from."""
    filename = getattr(sys.modules.get(module), "__file__", None)
    if not filename or _INSTALLED.match(filename) or is_under(filename, sys.prefix + "/bin"):
        return None
    folders = Path(os.path.abspath(filename)).parents
    tops = (f for f in folders[:-2] if (f / "pyproject.toml").exists() or (f / ".git").exists())
    name = getattr(sys.modules[module].__spec__, "name", module)  # As given to `python -m`.
    here = Path.cwd()  # A project's own folder may hold an `__init__.py` for no reason.
    packages = list(takewhile(lambda f: f != here and (f / "__init__.py").exists(), folders))
    depth = max(name.count(".") + filename.endswith("__init__.py"), len(packages))
    return str(next(tops, folders[min(depth, len(folders) - 1)]))


def _file_of(package: str) -> str:
    if package in sys.modules:
        found = getattr(sys.modules[package], "__dict__", {})
        return str(found.get("__file__") or next(iter(found.get("__path__", [])), ""))
    spec = importlib.util.find_spec(package) if package.isidentifier() else None
    return next(iter(spec.submodule_search_locations or []), spec.origin or "") if spec else ""


@cache
def _from_source(site: str) -> set[str]:
    """The packages that were installed from a folder or git, other than by conda, which builds so."""
    packages: set[str] = set()
    for origin in Path(site).glob("*.dist-info/direct_url.json"):
        files = {path.name: path.read_text("latin-1") for path in origin.parent.glob("[dIR]*")}
        if "archive_info" not in files[origin.name] and "conda" not in files.get("INSTALLER", ""):
            packages.update(re.findall(r"(?m)^\w+", files.get("RECORD", "")))
    return packages


@cache
def distribution_of(package: str) -> tuple[str, str] | None:
    """The name and version of what installed a package. `importlib.metadata` takes far longer."""
    found = _INSTALLED.match(_file_of(package))
    records = Path(found[1]).glob("*.dist-info/RECORD") if found else ()
    for record in sorted(records, key=lambda record: package not in record.parent.name.lower()):
        if re.search(rf"(?m)^{package}(/|\.py,|\.\w+-)", record.read_text("latin-1")):
            name, _, version = record.parent.stem.partition("-")
            return name.replace("_", "-").lower(), version
    return None

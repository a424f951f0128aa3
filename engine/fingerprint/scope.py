"""What a step's code and values say, before its first call, about what it reads and writes.

Native code opens files unseen, and a cache that was filled before the run opens none, so what the
step names counts as well as what it is seen to read.
"""

import fcntl
import glob
import logging
import os
import re
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import PurePath
from stat import S_ISREG
from typing import Any

from prefect_chunks.engine.fingerprint import modules
from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.databases import Statements, files_in_sql, tables_of
from prefect_chunks.engine.fingerprint.mentions import anywhere
from prefect_chunks.engine.fingerprint.state import cache_fillers, filled_by_runs, holds_content
from prefect_chunks.storage.access import options_for
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, Stat, open_folder, open_parent
from prefect_chunks.storage.redact import redact

DATABASE = re.compile(r".*\.(db|sqlite3?|duckdb)").fullmatch
_EXTENSION = re.compile(r"\.[A-Za-z]\w*$").search
_COMPUTED_NAME = re.compile(r"(?=.*\*)[\w*-][\w.*-]{1,254}").fullmatch  # Without a folder.
variables_in = re.compile(r"[${]([A-Z][A-Z0-9_]+)").findall
_LITTER = re.compile(r".*(/\.[^/]*|/__pycache__|\.log|\.lock|\.wal|-wal|-shm|-journal|~)").fullmatch


class Scope:
    def __init__(
        self,
        fingerprint: Fingerprint,
        depends_on: Sequence[str],
        ignored: Sequence[str],
        storage_options: Mapping[str, Any],
    ) -> None:
        """`ignored` are the absolute paths of the job's source, output and checkpoints."""
        found, self.code_version = fingerprint.found, fingerprint.code_version
        self.project, self.mentions = found.project, found.mentions
        self.label = next(iter(found.parts), "")
        self.definitions = {(code.__module__, code.__qualname__) for code in found.definitions()}
        self.ignored, self.began_ns = frozenset(ignored), time.time_ns()
        self.texts = found.texts | self.mentions.texts.keys()
        self.functions = {getattr(node, "name", "<lambda>") for node in found.reached}
        caches = [look() for look in found.caches.values()]
        self.cache_fillers = cache_fillers(found.reached, caches)
        watched = {id(cache) for cache, _ in filled_by_runs.values()}
        self.has_warm_cache = any(holds_content(c) for c in caches if id(c) not in watched)
        """Whether a call may get a file that no run was seen to open."""
        has_any_key = self.cache_fillers & (self.mentions.computed | found.roots | {"<lambda>"})
        self._has_keyed_cache = bool(has_any_key) or "jinja2" in found.packages
        outputs = self.mentions.outputs("python", "native")
        self.outputs = {path for path in outputs if re.search(r"[^*]/[^/]*$", path)}
        """The patterns of the files that the code only writes, where it spells their folder."""
        self.declared: dict[str, tuple[str, Mapping[str, Any]]] = {}
        """By name, each URL of `depends_on` and its storage options."""
        for url in map(os.fspath, depends_on):
            shown, options = redact(url.removeprefix("file://")), options_for(url, storage_options)
            if not listing(url, options)[1]:
                raise UsageError(f"depends_on names {shown}, which holds no file. Nothing was run.")
            self.declared[f"declared:{self.project.portable(shown)}"] = url, options

        spelled, values = self.mentions.texts.keys() - found.secrets, self.project.environment()
        self.variables = self.mentions.variables | {
            t for t in spelled if re.fullmatch("[A-Z_]+_", t)
        }
        self.variables |= self.mentions.keys & (values.keys() - os.environ.keys())
        if self.mentions.passes_environment:  # To a copy, a template or a shell.
            self.variables |= set(filter(str.isupper, self.mentions.keys))
            self.variables.update(name for text in self.texts for name in variables_in(text))
        texts = self.texts | {values.get(name, "") for name in self.variables}
        queried = {path for sql in spelled for path in files_in_sql(sql)}
        texts |= queried | {
            text for text in self.mentions.loaded if re.match(r"[^*]+/.*\*.*/[^*]+$", text)
        }
        texts = {t.removeprefix("*/") for t in texts if t in spelled or not t.endswith(".py")}
        paths = _paths(texts, ["", self.project.root])
        paths |= _paths(filter(is_file_name, texts), sorted(filter(os.path.isdir, paths)))
        paths |= {
            text for text in spelled if re.fullmatch(r"[\w./~-]+", text) and is_file_name(text)
        }
        paths |= {text for text in self.mentions.probed if "*" not in text}
        filled_in, patterns = self._computed(spelled, paths, texts)
        self.guessed = set(map(self.name_of, patterns))
        """Patterns of computed names, which count unless Python is seen to open their files."""
        paths |= filled_in | patterns
        scripts = (glob.escape(path).replace("[*]", "*") for path in paths if path.endswith(".py"))
        programs = (file for pattern in scripts for file in glob.glob(pattern))
        roots = self.project.import_roots
        paths |= {
            file
            for file in modules.with_imports([*programs, *modules.named_in(texts, roots)], roots)
            if os.path.relpath(file) not in paths
        }
        files = map(self.project.local, filter(is_file_name, paths))
        self._in_cache = {p for p in files if p.startswith(f"{self.project.root}/.cache/")}
        """The files that it names in the project's `.cache`, the rest of which is left out."""
        self.ignored |= _open_logs() - {*map(self.project.local, paths)}
        logs = {path for path in paths if path.endswith(".log")} - queried
        self.named = {
            self.name_of(path): any(self.files(self.project.local(path)))
            for path in paths - logs
            if not self.is_left_out(self.project.local(path))
        }
        """The files, folders and patterns that it names, each with whether it held anything."""
        local = {name: self.path_of(name) for name in self.named}
        self.folders = {name: at for name, at in local.items() if "*" in at or os.path.isdir(at)}
        self.single_files = {*local.values()} - {*self.folders.values()}
        ends = (t.removeprefix("*") for t in spelled if re.fullmatch(r"\*?\.[A-Za-z]\w*", t))
        self.extensions = set() if self.mentions.targets_of("native", "program") else set(ends)
        """Those by which it may turn a row's path into that of another file to read."""
        self.ends = {t[2:] for t in self.mentions.loaded if re.fullmatch(r"\*/[^*]*\*?[^*/]*", t)}
        """What it joins to an unknown folder and gives to a reader, such as `part-*.csv`."""
        self.reads_row_paths = bool(self.ends or self.mentions.loads_cell)
        self.sql = Statements(self.texts - self.mentions.of_setup)

    def _computed(
        self, spelled: set[str], paths: set[str], texts: set[str]
    ) -> tuple[set[str], set[str]]:
        """The files that computed names give with the step's texts, and the patterns to guess at."""
        mentions = self.mentions
        here = {text for text in spelled if _COMPUTED_NAME(text) and is_file_name(text)}
        here -= {text for text in here if anywhere(text) in mentions.targets_of()}
        native = [text for text in mentions.handed_on if "*" in text[1:] and is_file_name(text)]
        in_folders = {p for p in paths if "*" in os.path.basename(p) and is_file_name(p)}
        in_folders -= {path for path in in_folders if fits(self.project.local(path), native)}
        loaded = filter(glob.glob, here & mentions.loaded)
        patterns = {text for text in loaded if os.path.splitext(text)[0].strip("*._-")}
        files = {file for pattern in here | in_folders for file in _filled_in(pattern, texts)}
        # A cache that was filled before the run hides some of the files that Python opens.
        return files, patterns if self._has_keyed_cache else patterns | in_folders

    def tables(self) -> set[str]:
        """What the step only reads of the databases that it may write, which cannot count whole."""
        paths = filter(DATABASE, self.single_files) if self.sql.written else ()
        found = ((path, table) for path in paths for table in tables_of(path))
        return {f"table:{self.project.portable(p)}:{t}" for p, t in found if self.sql.only_reads(t)}

    def name_of(self, path: str) -> str:
        return f"file:{self.project.portable(os.path.normpath(path))}"

    def path_of(self, name: str) -> str:
        return self.project.local(name.partition(":")[2])

    def is_left_out(self, path: str) -> bool:
        is_machines = self.project.is_machines(path) and path not in self._in_cache
        return is_machines or not self.ignored.isdisjoint(lineage(path))

    def counts_in_folder(self, path: str) -> bool:
        """Hidden files, logs, and the files that the code only writes do not."""
        is_output = any(PurePath(path).match(pattern) for pattern in self.outputs)
        return not (is_output or path in self.ignored or _LITTER(path))

    def files(self, path: str, is_top: bool = True) -> Iterator[tuple[str, os.stat_result]]:
        """Each file at a path and its `stat`. Of a job's output, `state.json` tells the content."""
        try:
            if S_ISREG((info := os.stat(path)).st_mode):
                yield from [(path, info)] if info.st_size or not path.endswith("-wal") else []
                yield from self.files(f"{path}-wal") if DATABASE(path) else ()
                return
            if "_versions" in (names := os.listdir(path)):
                names = ["state.json"] if is_top else []
            inside = [f"{path}/{name}" for name in names]
        except OSError, ValueError:
            inside = glob.glob(path, recursive=True) if "*" in path else []
        for entry in sorted(inside):
            is_log = "*" in path and path.endswith(".log") and entry not in self.ignored
            if is_log or self.counts_in_folder(entry):
                yield from self.files(entry, is_top=False)


def is_file_name(text: str) -> bool:
    return len(text) < 1024 and "." in (end := text[-12:]) and bool(_EXTENSION(end))


def fits(path: str, patterns: Iterable[str]) -> bool:
    """Whether a path matches one of some patterns, or lies in a folder that does."""
    return any(fnmatchcase(f"{path}/", f"{pattern}/*") for pattern in patterns)


def lineage(path: str) -> list[str]:
    """A path and the folders above it."""
    return [path[: slash.start()] for slash in re.finditer("/|$", path)]


def listing(url: str, options: Mapping[str, Any]) -> tuple[Folder, dict[str, Stat]]:
    """The file at a URL, or the files in the folder there."""
    parent, name = open_parent(url, options)
    stat, folder = parent.url != "s3://" and parent.stat(name), open_folder(url, options)
    return (parent, {name: stat}) if stat else (folder, folder.list())


def _open_logs() -> set[str]:
    """The files of this process's output and log handlers, and any `.log` that it is appending to."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    found = {h.baseFilename for h in handlers if isinstance(h, logging.FileHandler)}
    for link in glob.glob("/proc/self/fd/*"):
        with suppress(OSError):  # It was closed meanwhile.
            number, path = int(os.path.basename(link)), os.readlink(link)
            is_appended = path.endswith(".log") and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_APPEND
            found.update([path] if number in (1, 2) or is_appended else [])
    return found


def _filled_in(pattern: str, texts: Container[str]) -> Iterator[str]:
    """The files that a name such as `labels_*.csv` gives with some of these texts."""
    parts = re.compile("(.*)".join(map(re.escape, re.split(r"\*+", pattern)))).fullmatch
    for file in glob.glob(pattern):
        if (found := parts(file)) and all(part in texts for part in found.groups()):
            yield file


def _paths(texts: Iterable[str], folders: Sequence[str]) -> set[str]:
    """The texts that name a file, a folder or some files in a folder, in one of these folders."""
    found = set()
    for text in texts:
        text = os.path.expanduser(re.sub(r"^(sqlite:///|file:(//)?)|\?.*", "", text))
        text = re.sub(r"(/\*)+$", "", re.sub(r"(\{\w*\}|%[sd]|\*)+", "*", text))
        known = os.path.dirname(text.partition("*")[0]) if "*" in text else text
        there = [folder for folder in folders if os.path.exists(os.path.join(folder, known))]
        if there and known.strip("./"):
            found.add(os.path.join(there[0], text))
    return found

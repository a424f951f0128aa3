"""What files, folders and environment variables hold now, under names that suit any machine.

A name is `env:MODEL`, `file:` and a path, or `declared:` and a path or URL from `depends_on`. A path
may be a file's, a folder's, or a pattern such as `docs/*.md`.
"""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from stat import S_ISDIR, S_ISREG
from typing import Any

import xxhash

from prefect_chunks.engine.fingerprint.mentions import Mentions
from prefect_chunks.engine.fingerprint.project import Project
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.folder import Folder, Stat, open_folder, open_parent
from prefect_chunks.storage.redact import is_secret_variable, without_assigned, without_secrets

ABSENT = "absent"
DATABASE = re.compile(r".*\.(db|sqlite3?|duckdb)").fullmatch
_LITTER = re.compile(r"\..*|__pycache__|.*(\.log|\.lock|\.wal|-wal|-shm|-journal|~)").fullmatch
SETTINGS = re.compile(
    r".*(\.(json|ya?ml|toml|ini|cfg|pem|env)|(key|token|secret)(\.txt)?)"
).fullmatch
# Closing any descriptor of a database would drop the locks that this process holds on it.
_databases: dict[tuple[int, int], int] = {}


@dataclass(frozen=True, repr=False)
class Scope:
    """What is known before a step's first call about the things that it may read."""

    project: Project
    code_version: str
    mentions: Mentions
    named: Mapping[str, bool]
    """The reads that its mentions stand for, each with whether it held anything."""
    declared: Mapping[str, tuple[str, Mapping[str, Any]]]
    """By name, each URL of `depends_on` and its storage options."""
    ignored: frozenset[str]
    began_ns: int


class Digests:
    """Safe to share between threads. An unchanged file costs one `stat`."""

    def __init__(self, scope: Scope, known: dict[str, tuple[str, str]]) -> None:
        """`known` holds a stamp and a digest for each file, and is added to in place."""
        self.scope, self.known = scope, known
        self.last_reads: dict[str, str] = {}
        """What the step's calls in this process are known to have read."""

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        if kind == "env":
            return _variable(subject.upper(), environment(self.scope.project))
        if "://" in subject:
            contents = self._remote(*self.scope.declared.get(name, (subject, {})))
        else:
            path = self.scope.project.local(subject)
            found, start = files(path, self.scope.ignored), len(path.partition("*")[0])
            contents = {ascii(file[start:]): self._file(file, info) for file, info in found}
        return digest(contents) if contents else ABSENT

    def is_written(self, name: str) -> bool:
        """Whether some process has found that the step writes this, after all, in any run."""
        return f"{self.scope.code_version} writes {name}" in self.known

    def note_written(self, name: str) -> None:
        self.known[f"{self.scope.code_version} writes {name}"] = "", ""

    def _remote(self, url: str, options: Mapping[str, Any]) -> dict[str, str]:
        folder, stats = listing(url, options)
        return {
            name: self._cached(folder.place(name), stat.stamp, partial(folder.stream, name))
            for name, stat in stats.items()
        }

    def _file(self, path: str, info: os.stat_result) -> str:
        # A second write within one tick of the filesystem's clock would leave the same stamp.
        is_settled = time.time_ns() - info.st_ctime_ns > 20_000_000
        stamp = f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}" if is_settled else ""
        with suppress(OSError):
            return self._cached(
                self.scope.project.portable(path), stamp, partial(_blocks, path, info)
            )
        return ABSENT

    def _cached(self, key: str, stamp: str, read: Callable[[], Iterable[bytes]]) -> str:
        known, content = self.known.get(key, ("", ""))
        if not stamp or known != stamp:
            hasher = xxhash.xxh3_128()
            for block in read():
                hasher.update(block)
            self.known[key] = stamp, (content := hasher.hexdigest())
        return content


def files(path: str, ignored: frozenset[str], is_top: bool = True) -> Iterator[tuple[str, Any]]:
    """Each file at a path and its `stat`, without hidden ones, logs and jobs' outputs in a folder."""
    inside = []
    try:
        info = os.stat(path)
        if S_ISREG(info.st_mode) and (info.st_size or not path.endswith("-wal")):
            yield path, info
            yield from files(f"{path}-wal", ignored) if DATABASE(path) else ()
        elif S_ISDIR(info.st_mode) and "_versions" not in (names := os.listdir(path)):
            inside = [f"{path}/{name}" for name in names]
        elif (
            S_ISDIR(info.st_mode) and is_top
        ):  # A job's output, of which this file tells the content.
            inside = [f"{path}/state.json"]
    except (OSError, ValueError):
        inside = glob.glob(path, recursive=True) if "*" in path else []
    for entry in sorted(inside):
        if entry not in ignored and not _LITTER(os.path.basename(entry)):
            yield from files(entry, ignored, is_top=False)


def _blocks(path: str, info: os.stat_result) -> Iterator[bytes]:
    """A file's content, without the secrets if it holds settings."""
    if info.st_size < 1 << 16 and SETTINGS(path):
        text = Path(path).read_text("latin-1")
        yield without_assigned(text, Path(path).name).encode()
    elif DATABASE(path):
        if (key := (info.st_dev, info.st_ino)) not in _databases:
            _databases[key] = os.open(path, os.O_RDONLY)
        yield from (
            os.pread(_databases[key], 1 << 22, at) for at in range(0, info.st_size, 1 << 22)
        )
    else:
        with open(path, "rb") as file:
            yield from iter(partial(file.read, 1 << 22), b"")


def listing(url: str, options: Mapping[str, Any]) -> tuple[Folder, dict[str, Stat]]:
    """The file at a URL, or the files in the folder there."""
    parent, name = open_parent(url, options)
    stat, folder = parent.url != "s3://" and parent.stat(name), open_folder(url, options)
    return (parent, {name: stat}) if stat else (folder, folder.list())


def environment(project: Project) -> dict[str, str]:
    """The variables as they are once `.env` is loaded, which a step may do for itself."""
    found: dict[str, str] = {}
    for path in filter(os.path.isfile, (f"{project.root}/.env", ".env")):
        from dotenv import dotenv_values

        found |= {name: value or "" for name, value in dotenv_values(path).items()}
    return found | os.environ.copy()


def _variable(name: str, variables: Mapping[str, str]) -> str:
    """As settings classes read it: in any case, and with `NAME__PART`. `APP_` stands for `APP_*`."""
    start = name if name.endswith("_") else f"{name}__"
    found = {k: v for k, v in variables.items() if f"{k.upper()}__".startswith(start)}
    return digest({k: without_secrets(v) for k, v in found.items() if not is_secret_variable(k, v)})

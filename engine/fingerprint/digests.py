"""What files, folders and environment variables hold now, under names that suit any machine.

A name is a kind and a subject: `file:prompts/a.j2` (a file, or a folder or pattern with all that is
in it), `list:docs/*.md` (only which files there are), `env:MODEL`, `dotenv:MODEL:prod.env`, or
`declared:` and a path or URL from `depends_on`.
"""

import glob
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import xxhash

from prefect_chunks.engine.fingerprint.project import Project
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.folder import open_folder, open_parent
from prefect_chunks.storage.redact import (
    is_secret_variable,
    without_assigned_secrets,
    without_secrets,
)

ABSENT = "absent"
DATABASE = re.compile(r".*\.(db|sqlite3?|duckdb)")
_LITTER = re.compile(r"\..*|__pycache__|.*(\.log|\.lock|\.wal|-wal|-shm|-journal|~)")
_SETTINGS = re.compile(r".*(\.(json|ya?ml|toml|ini|cfg|pem)|(key|token|secret|password)(\.txt)?)")
# Closing any descriptor of a file drops the locks that a database holds on it in this process.
_databases: dict[tuple[int, int], int] = {}


@dataclass(frozen=True, repr=False)
class Scope:
    """What is known before a step's first call about the things that it may read."""

    project: Project
    named: frozenset[str]
    """The names of the files, folders and variables that its code or its values spell out."""
    written: frozenset[str]
    """The paths that its code spells out in order to write them."""
    absent: frozenset[str]
    """Those of the `named` that held nothing."""
    words: frozenset[str]
    """The short texts in its code and values."""
    functions: frozenset[str]
    modules: frozenset[str]
    imports_by_name: bool
    writes_unseen: bool
    declared: Mapping[str, tuple[str, Mapping[str, Any]]]
    """By name, each URL of `depends_on` and its storage options."""
    ignored: frozenset[str]
    began_ns: int

    def ignores(self, path: str) -> bool:
        return any(folder in self.ignored for folder in lineage(path))

    def files(self, pattern: str) -> Iterator[str]:
        """A file itself, or the files that are in a folder or match a pattern."""
        top = os.path.dirname(pattern.partition("*")[0]) if "*" in pattern else pattern
        yield from [pattern] if os.path.isfile(pattern) else []
        for folder, folders, names in os.walk(top, followlinks=True):
            folders[:] = sorted(name for name in folders if self.shows(f"{folder}/{name}"))
            paths = (f"{folder}/{name}" for name in sorted(names))
            yield from (
                p for p in paths if self.shows(p) and (top == pattern or fnmatchcase(p, pattern))
            )

    def shows(self, path: str) -> bool:
        """Whether it is part of its folder: not hidden, a log, the source, or any job's output."""
        hidden = path in self.ignored or _LITTER.fullmatch(os.path.basename(path))
        return not hidden and ("." in path[-6:] or not os.path.exists(f"{path}/_versions"))


class Digests:
    """Safe to share between threads. An unchanged file costs one `stat`."""

    def __init__(self, scope: Scope, known: dict[str, tuple[str, str]]) -> None:
        """`known` holds a stamp and a digest for each file, and is added to in place."""
        self.scope, self.known = scope, known

    def of(self, name: str) -> str:
        kind, _, subject = name.partition(":")
        project = self.scope.project
        if kind == "env":
            defaults = variables_in(f"{project.root}/.env") | variables_in(".env")
            return _variable(subject, defaults | dict(os.environ))
        if kind == "dotenv":
            variable, _, path = subject.partition(":")
            return _variable(variable, variables_in(project.local(path)))
        if "://" in subject:
            return self._remote(*self.scope.declared.get(name, (subject, {})))
        path = project.local(subject)
        if kind == "list":
            found = [p for p in glob.glob(path, recursive=True) if self.scope.shows(p)]
            return digest(sorted(p[len(path.partition("*")[0]) :] for p in found))
        with suppress(IsADirectoryError):
            if (content := self._file(path)) != ABSENT or "*" not in path:
                return content
        contents = [
            (p[len(path.partition("*")[0]) :], self._file(p)) for p in self.scope.files(path)
        ]
        return digest(contents) if contents else ABSENT

    def _file(self, path: str) -> str:
        try:
            info = os.stat(path)
            if info.st_mode >> 12 == 4:
                raise IsADirectoryError(path)
            stamp = f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}:{info.st_ino}"
            # A second write within one tick of the filesystem's clock would leave the same stamp.
            is_settled = time.time_ns() - info.st_ctime_ns > 20_000_000
            read = partial(_blocks, path, info)
            content = self._cached(self.scope.project.portable(path), stamp * is_settled, read)
        except IsADirectoryError:
            raise
        except (OSError, ValueError):
            return ABSENT
        has_log = (
            DATABASE.fullmatch(path)
            and os.path.exists(f"{path}-wal")
            and os.path.getsize(f"{path}-wal")
        )
        return digest(content, self._file(f"{path}-wal")) if has_log else content

    def _remote(self, url: str, options: Mapping[str, Any]) -> str:
        folder, name = open_parent(url, options)
        if stat := folder.stat(name):
            return self._cached(folder.place(name), stat.stamp, partial(folder.stream, name))
        folder = open_folder(url, options)
        contents = {
            name: self._cached(folder.place(name), stat.stamp, partial(folder.stream, name))
            for name, stat in folder.list().items()
        }
        return digest(contents) if contents else ABSENT

    def _cached(self, key: str, stamp: str, read: Callable[[], Iterable[bytes]]) -> str:
        known, content = self.known.get(key, ("", ""))
        if not stamp or known != stamp:
            hasher = xxhash.xxh3_128()
            for block in read():
                hasher.update(block)
            self.known[key] = stamp, (content := hasher.hexdigest())
        return content


def _blocks(path: str, info: os.stat_result) -> Iterator[bytes]:
    """What counts of a file: for code its syntax tree, and for settings all but the secrets."""
    if info.st_mode >> 12 != 8:  # A pipe or a device, which reading would use up.
        return
    if DATABASE.fullmatch(path):
        if (key := (info.st_dev, info.st_ino)) not in _databases:
            _databases[key] = os.open(path, os.O_RDONLY)
        yield from (
            os.pread(_databases[key], 1 << 22, at) for at in range(0, info.st_size, 1 << 22)
        )
        return
    with open(path, "rb") as file:
        if info.st_size < 1 << 16 and _SETTINGS.fullmatch(path):
            text = file.read().decode("latin-1")
            yield without_assigned_secrets(text, os.path.basename(path)).encode("latin-1")
        yield from iter(partial(file.read, 1 << 22), b"")


def variables_in(path: str) -> dict[str, str]:
    """The variables that a `.env` file sets."""
    if not os.path.isfile(path):
        return {}
    from dotenv import dotenv_values

    return {name: value or "" for name, value in dotenv_values(path).items()}


def _variable(name: str, variables: Mapping[str, str]) -> str:
    """As settings classes read it: in any case, and with the nested `NAME__PART`."""
    return digest(
        {
            key: without_secrets(value)
            for key, value in variables.items()
            if f"{key.upper()}__".startswith(f"{name.upper()}__")
            and not is_secret_variable(key, value)
        }
    )


def lineage(path: str) -> Iterator[str]:
    """A path and the folders above it."""
    while len(path) > 1:
        yield path
        path = os.path.dirname(path)

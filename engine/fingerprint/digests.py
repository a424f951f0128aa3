"""What files, folders and environment variables hold now, under names that suit any machine.

A name is `env:MODEL`, `file:` and a path, `table:app.db:prompts`, or `declared:` and a path or URL
from `depends_on`. A path may be a file's, a folder's, or a pattern such as `docs/*.md`. What a call
wrote has `made:` in the place of `file:`.
"""

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import xxhash

from prefect_chunks.engine.fingerprint.databases import content_of
from prefect_chunks.engine.fingerprint.scope import DATABASE, Scope, listing
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.redact import is_left_out, without_assigned, without_secrets

ABSENT = "absent"
SETTINGS = re.compile(r".*(\.(json|ya?ml|toml|ini|cfg|pem|env)|(key|token|secret)(\.txt)?)$").match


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
            return self._variable(subject.upper())
        contents = {}
        if kind == "table":
            path, table = self.scope.path_of(name).rsplit(":", 1)
            stamps = [_stamp(info) for _, info in self.scope.files(path)]
            return self._cached(
                name, " ".join(stamps) if all(stamps) else "", content_of(path, table)
            )
        if "://" in subject:
            folder, stats = listing(*self.scope.declared.get(name, (subject, {})))
            for file, stat in stats.items():
                contents[file] = self._cached(folder.place(file), stat.stamp, folder.stream(file))
        else:
            start = len((path := self.scope.path_of(name)).partition("*")[0])
            contents = {ascii(f[start:]): self._file(f, info) for f, info in self.scope.files(path)}
        return digest(contents) if contents else ABSENT

    def writers(self, name: str) -> str:
        """The versions of the step's code that some process, in any run, has found to write this."""
        return self.known.get(self._note(name), ("", ""))[0]

    def is_written(self, name: str) -> bool:
        return self.scope.code_version in self.writers(name)

    def note_written(self, name: str) -> None:
        versions = sorted({*self.writers(name).split(), self.scope.code_version})
        self.known[self._note(name)] = " ".join(versions), ""

    def _note(self, name: str) -> str:
        subject = self.scope.name_of(self.scope.path_of(name)) if name[:5] == "file:" else name
        return f"{self.scope.label} writes {subject}"

    def _variable(self, name: str) -> str:
        """As settings classes read it: in any case, and with `NAME__PART`. `APP_` is `APP_*`."""
        start, every = name if name.endswith("_") else f"{name}__", self.scope.project.environment()
        found = [(k, v) for k, v in every.items() if f"{k.upper()}__".startswith(start)]
        counted = [(k, v) for k, v in found if not is_left_out(k, v, is_variable=True)]
        return digest({k: without_secrets(v) for k, v in counted})

    def _file(self, path: str, info: os.stat_result) -> str:
        with suppress(OSError):
            return self._cached(
                self.scope.project.portable(path), _stamp(info), _blocks(path, info)
            )
        return ABSENT

    def _cached(self, key: str, stamp: str, blocks: Iterable[bytes]) -> str:
        known, content = self.known.get(key, ("", ""))
        if not stamp or known != stamp:
            hasher = xxhash.xxh3_128()
            for block in blocks:
                hasher.update(block)
            self.known[key] = stamp, (content := hasher.hexdigest())
        return content


def _stamp(info: os.stat_result) -> str:
    """Empty if a second write, within one tick of the filesystem's clock, could leave it as it is."""
    is_settled = time.time_ns() - info.st_ctime_ns > 20_000_000
    return (
        f"{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}:{info.st_ino}" if is_settled else ""
    )


def _blocks(path: str, info: os.stat_result) -> Iterator[bytes]:
    """A file's content, without the secrets if it holds settings."""
    if info.st_size < 1 << 16 and SETTINGS(path):
        yield without_assigned(Path(path).read_text("latin-1"), Path(path).name).encode()
    elif DATABASE(path):
        for start in range(0, info.st_size, 1 << 22):
            yield os.pread(_kept_open(path, info.st_ino), 1 << 22, start)
    else:
        with open(path, "rb") as file:
            yield from iter(partial(file.read, 1 << 22), b"")


@cache
def _kept_open(path: str, inode: int) -> int:
    """Closing any descriptor of a database would drop the locks that this process holds on it."""
    return os.open(path, os.O_RDONLY)

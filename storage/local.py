"""Local disk: a file is synced under a temporary name, then renamed, then its folder is synced."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from prefect_chunks.storage.folder import Folder, Stat, temporary_name


def final_name(name: str) -> str:
    """The name that a temporary file, left by a kill, was going to take."""
    return re.sub(r"\.[0-9a-f]{8}\.tmp$", "", name)


class LocalFolder(Folder):
    is_local = True
    readers = 0

    def list(self, start: str = "") -> dict[str, Stat]:
        with self.attempt("list", ""):
            return dict(self._walk("", start, frozenset()))

    def _walk(self, prefix: str, start: str, above: frozenset[str]) -> Iterator[tuple[str, Stat]]:
        real = os.path.realpath(self.path(prefix))
        if real in above:  # A link back to a parent.
            return
        with suppress(FileNotFoundError), os.scandir(real) as entries:
            for entry in entries:
                if not entry.name.startswith(start):
                    continue
                if entry.is_dir():
                    yield from self._walk(f"{prefix}{entry.name}/", "", above | {real})
                elif entry.is_file():
                    with suppress(FileNotFoundError):
                        yield prefix + entry.name, _stat(entry.stat())

    def stat(self, name: str) -> Stat | None:
        with suppress(FileNotFoundError), self.attempt("read", name), suppress(NotADirectoryError):
            info = os.stat(self.path(name))
            return _stat(info) if stat.S_ISREG(info.st_mode) else None
        return None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self.attempt("read", name), open(self.path(name), "rb") as file:
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def open(self, name: str) -> Any:
        with self.attempt("read", name):
            return open(self.path(name), "rb")

    def write(self, name: str, data: Iterable[Any]) -> None:
        with self.writing(name) as file:
            file.writelines(data)

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """A file that takes this name only if the block ends without an exception."""
        path = self.path(name)
        temporary = temporary_name(path)
        try:
            with self.attempt("write", name):
                _make_folder(os.path.dirname(path))
                with open(temporary, "xb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(temporary, path)
                sync_folder(os.path.dirname(path))
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise

    def copy(self, origin: Folder, origin_name: str, name: str) -> None:
        if origin.is_local:
            with suppress(OSError):  # Another device, or a filesystem without links.
                path = self.path(name)
                _make_folder(os.path.dirname(path))
                os.link(origin.path(origin_name), path)
                sync_folder(os.path.dirname(path))
                return
        super().copy(origin, origin_name, name)

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            with self.attempt("delete", name), suppress(FileNotFoundError):
                os.unlink(self.path(name))

    def remove_empty(self, names: Iterable[str] = ()) -> None:
        parents = {name[: m.start()] for name in names for m in re.finditer("/", name)}
        for parent in sorted({"", *parents}, key=len, reverse=True):
            with suppress(OSError):
                os.rmdir(self.path(parent))


def _stat(info: os.stat_result) -> Stat:
    return Stat(info.st_size, f"{info.st_size}:{info.st_mtime_ns}", info.st_ctime_ns)


def _make_folder(path: str) -> None:
    if not os.path.isdir(path):
        _make_folder(os.path.dirname(path))
        with suppress(FileExistsError):
            os.mkdir(path)
        sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    """Sync a folder, where its mount can: some SMB and FUSE mounts sync only files."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        unsupported = error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)
        if not (unsupported and os.path.isdir(folder)):
            raise
    finally:
        os.close(descriptor)

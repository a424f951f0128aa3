"""A folder of files that appear whole or not at all, on any filesystem.

Names are literal, never patterns. `FileNotFoundError` means that storage answered "absent";
every other failure is a `StorageError`.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from prefect_chunks.storage.errors import ChunksError, StorageError, UsageError
from prefect_chunks.storage.redact import redact, secrets_in

T = TypeVar("T")
R = TypeVar("R")
Url = str | os.PathLike[str]
_SWAP = threading.Lock()


class Stat(NamedTuple):
    size: int
    stamp: str
    """Differs once the file is written again. Empty where the filesystem cannot tell."""
    changed_ns: int = 0
    """The inode's change time, which no program can set back. Local files only."""


class Folder:
    """The operations that jobs need, over fsspec. Local disk and S3 specialise them."""

    is_local = False
    readers = 16
    """How many threads it pays to read small files with."""

    def __init__(self, url: str, options: Mapping[str, Any] | None = None) -> None:
        self.url = url
        self.options = dict(options or {})

    def __str__(self) -> str:
        return redact(self.url)

    def __repr__(self) -> str:
        return f"<{self}>"

    def path(self, name: str) -> str:
        return f"{self.url.removesuffix('/')}/{name}" if name else self.url

    def place(self, name: str) -> str:
        """Where a file is, fit for a message."""
        return redact(self.path(name))

    def sub(self, name: str) -> "Folder":
        return type(self)(self.path(name), self.options)

    def locate(self, name: str) -> tuple[Any, str]:
        """The fsspec filesystem and path of a file. Made for each use, so it is safe after fork."""
        from fsspec.core import url_to_fs

        try:
            fs, path = url_to_fs(self.path(name), **self._filesystem_options())
        except (ImportError, ValueError) as error:
            raise UsageError(f"Cannot open {self}: {error}") from None
        return fs, path

    def _filesystem_options(self) -> dict[str, Any]:
        return {"use_listings_cache": False, **self.options}

    @contextmanager
    def attempt(self, action: str, name: str) -> Iterator[None]:
        """Report any failure inside, other than absence, as a `StorageError` with no secrets."""
        try:
            yield
        except ChunksError:
            raise
        except Exception as error:
            if isinstance(error, FileNotFoundError) and action == "read":
                raise FileNotFoundError(f"{self.place(name)} does not exist") from None
            cause = "no answer in time" if isinstance(error, TimeoutError) else str(error)
            text = (
                f"Could not {action} {self.path(name)}: {cause} ({type(error).__name__}). "
                "What is stored is safe. Check the storage and its credentials, then try again."
            )
            raise StorageError(redact(text, secrets_in(self.options))) from None

    def list(self, start: str = "") -> dict[str, Stat]:
        """The files below this folder whose relative names have this start. It may be absent."""
        fs, root = self.locate("")
        prefix = root.rstrip("/") + "/" if root else ""
        with self.attempt("list", ""):
            found = fs.find(root, detail=True)
        return {
            p[len(prefix) :]: stat_of(info)
            for p, info in found.items()
            if p.startswith(prefix + start)
        }

    def stat(self, name: str) -> Stat | None:
        fs, path = self.locate(name)
        with suppress(FileNotFoundError), self.attempt("read", name):
            info = fs.info(path)
            return stat_of(info) if info["type"] == "file" else None
        return None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        fs, path = self.locate(name)
        with self.attempt("read", name):
            return bytes(fs.cat_file(path, start=start or None, end=end))

    def open(self, name: str) -> Any:
        """A binary file to read from, for files too large to hold."""
        fs, path = self.locate(name)
        with self.attempt("read", name):
            return fs.open(path, "rb")

    def write(self, name: str, data: Iterable[Any]) -> None:
        """Store the concatenation of some buffers. A failure leaves the previous file."""
        content = b"".join(data)
        fs, path = self.locate(name)
        with self.attempt("write", name):
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            fs.pipe_file(path, content)

    def swap(self, name: str, data: bytes, expected: Stat | None) -> Stat | None:
        """Write only if the file is still as `expected` (None: absent); else return None.

        Only S3 makes this atomic between processes. On local disk the job's lock does.
        """
        with _SWAP:
            if self.stat(name) != expected:
                return None
            self.write(name, [data])
            return self.stat(name)

    def copy(self, origin: "Folder", origin_name: str, name: str) -> None:
        """Copy a file here, without moving its bytes where the filesystem can."""
        self.write(name, origin.stream(origin_name))

    def stream(self, name: str) -> Iterator[bytes]:
        with self.open(name) as file, self.attempt("read", name):
            while block := file.read(8 << 20):
                yield block

    def delete(self, names: Sequence[str]) -> None:
        """Delete exactly these files. One that is already gone is no error."""
        for name in names:
            fs, path = self.locate(name)
            with self.attempt("delete", name), suppress(FileNotFoundError):
                fs.rm_file(path)

    def remove_empty(self, names: Iterable[str] = ()) -> None:
        """Remove the folders that held these deleted files, and this one, where they are empty."""

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> Sequence[R]:
        """Apply a function that waits on this storage to every item, several at a time."""
        with ThreadPoolExecutor(2 if self.is_local else 16) as threads:
            return [*threads.map(function, items)]


def stat_of(info: Mapping[str, Any]) -> Stat:
    keys = ("ETag", "etag", "blob_id", "generation", "mtime", "last_modified", "created")
    marks = [str(info[key]) for key in keys if info.get(key)]
    return Stat(info["size"] or 0, ":".join([str(info["size"]), *marks]) if marks else "")


def open_folder(url: Url, options: Mapping[str, Any] | None = None) -> Folder:
    """The folder at a path or URL. Nothing is read or created."""
    text = os.fspath(url)
    if not text:
        raise UsageError("The path is empty. Give a folder or a URL.")
    if text.startswith(("s3://", "s3a://")):
        from prefect_chunks.storage.s3 import S3Folder

        return S3Folder("s3://" + text.partition("://")[2].rstrip("/"), options)
    if "://" in text and not text.startswith("file://"):
        return Folder(text, options)
    from prefect_chunks.storage.local import LocalFolder

    return LocalFolder(os.path.abspath(Path(text.removeprefix("file://")).expanduser()))


def open_parent(url: Url, options: Mapping[str, Any] | None = None) -> tuple[Folder, str]:
    """The folder that holds a file, and the file's name in it."""
    whole = open_folder(url, options)
    parent, _, name = whole.url.rpartition("/")
    return type(whole)(
        parent + "/" if not parent or parent.endswith("/") else parent, options
    ), name

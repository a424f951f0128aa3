"""A folder of files that appear whole or not at all, on any filesystem.

Names are literal, never patterns. `FileNotFoundError` means that storage answered "absent";
every other failure is a `StorageError`.
"""

import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from prefect_chunks.storage.errors import ChunksError, StorageError, UsageError
from prefect_chunks.storage.redact import redact, secrets_in

Url = str | os.PathLike[str]
_SWAP = threading.Lock()
_WEB_SILENCE_SECONDS = 120
_LISTED_AT_ONCE = {"abfs", "gcs", "hf", "oss"}  # Their `find` is one listing, which raises.
_WRITTEN_IN_PLACE = {"ftp", "sftp"}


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

    def sub(self, name: str) -> Folder:
        return type(self)(self.path(name), self.options)

    def locate(self, name: str, reading: bool = False) -> tuple[Any, str]:
        """The fsspec filesystem and path of a file. Made for each use, so it is safe after fork.

        It remembers no earlier listing. Only for `reading` a file may the Hub's still know the
        file's size, which saves a request that the Hub rations.
        """
        from fsspec.core import url_to_fs

        with self.attempt("reach", ""):
            try:
                fs, path = url_to_fs(self.path(name), **self._filesystem_options())
            except (ImportError, ValueError) as error:
                cause = redact(str(error), secrets_in([self.options, self.url]))
                raise UsageError(f"Cannot open {self}: {cause}") from None
            on_hub = self.url.rpartition("::")[2].startswith("hf://")
            if on_hub and not reading:  # Each thread has an instance, with listings of its own.
                _filesystem_class("hf").clear_instance_cache()
            if not fs.async_impl and not (on_hub and reading):
                fs.invalidate_cache()
        return fs, path

    def _filesystem_options(self) -> dict[str, Any]:
        from fsspec.core import split_protocol

        wrappers, _, last = self.url.rpartition("::")
        store = split_protocol(last)[0] or "file"
        # The others may hand this option on to a client that refuses it, as SFTP does.
        ours: dict[str, Any] = (
            {"use_listings_cache": False} if _filesystem_class(store).async_impl else {}
        )
        given = self.options.get(store, {}) if wrappers else self.options
        ours |= given
        if store in ("http", "https"):
            from aiohttp import ClientTimeout

            silence = ClientTimeout(sock_connect=30, sock_read=_WEB_SILENCE_SECONDS)
            ours["client_kwargs"] = {"timeout": silence, **given.get("client_kwargs", {})}
        return {**self.options, store: ours} if wrappers else ours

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
            at_once = _is_one_of(fs, _LISTED_AT_ONCE)
            found = fs.find(root, detail=True) if at_once else dict(_walk(fs, root, prefix + start))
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

    def age(self, name: str) -> float | None:
        """Seconds since the file was written, by the store's own clock, if it tells its time.

        An outage that this process saw starts the count again: nobody could write during it.
        """
        return None

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        fs, path = self.locate(name, reading=True)
        with self.attempt("read", name):
            return bytes(fs.cat_file(path, start=start or None, end=end))

    def open(self, name: str) -> Any:
        """A binary file to read from, for files too large to hold."""
        fs, path = self.locate(name, reading=True)
        with self.attempt("read", name):
            return fs.open(path, "rb")

    def write(self, name: str, data: Iterable[Any]) -> None:
        """Store the concatenation of some buffers. A failure leaves the previous file."""
        content = b"".join(data)
        fs, path = self.locate(name)
        with self.attempt("write", name):
            for _ in path.split("/"):  # At each level, another writer may make the folder first.
                with suppress(OSError):
                    fs.makedirs(path.rpartition("/")[0], exist_ok=True)
                    break
            if not _is_one_of(fs, _WRITTEN_IN_PLACE):
                fs.pipe_file(path, content)
                return
            temporary = temporary_name(path)
            try:
                fs.pipe_file(temporary, content)
                fs.mv(temporary, path)
            except BaseException:
                with suppress(Exception):
                    fs.rm_file(temporary)
                raise

    def swap(self, name: str, data: bytes, expected: Stat | None) -> Stat | None:
        """Write only if the file is still as `expected` (None: absent); else return None.

        Only S3 makes this atomic between processes. On local disk the job's lock does.
        """
        with _SWAP:
            if self.stat(name) != expected:
                return None
            self.write(name, [data])
            return self.stat(name)

    def check_swaps(self, name: str, data: bytes) -> None:
        """Refuse a store that should make `swap` atomic but does not. `data` is the file's own."""

    def copy(self, origin: Folder, origin_name: str, name: str) -> None:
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

    def each[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> Sequence[R]:
        """Apply a function that waits on this storage to every item, several at a time."""
        with ThreadPoolExecutor(2 if self.is_local else 16) as threads:
            return [*threads.map(function, items)]


def temporary_name(path: str) -> str:
    """Where to write a file before it is renamed to `path`."""
    return f"{path}.{secrets.token_hex(4)}.tmp"


def _filesystem_class(protocol: str) -> Any:
    from fsspec import get_filesystem_class

    return get_filesystem_class(protocol)


def _is_one_of(fs: Any, protocols: set[str]) -> bool:
    return not protocols.isdisjoint([fs.protocol] if isinstance(fs.protocol, str) else fs.protocol)


def _walk(fs: Any, folder: str, start: str) -> Iterator[tuple[str, Any]]:
    """The files below a folder. fsspec's own walk takes one that fails to list for empty."""
    try:
        entries = fs.ls(folder, detail=True)
    except FileNotFoundError:
        if fs.exists(folder):
            raise
        return
    for info in sorted(entries, key=lambda info: info["name"]):
        path = info["name"].rstrip("/")
        if info["type"] != "directory":
            yield path, info
        elif path != folder.rstrip("/") and (path.startswith(start) or start.startswith(path)):
            yield from _walk(fs, path, start)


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

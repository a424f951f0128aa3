"""A zip archive as a folder to read from.

Its directory is read once. After that a member is fetched by its offset, so neither time nor memory
grows with the number of its neighbours.
"""

import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder, Stat

_LOCAL_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the name and the extra field.
_FETCHED_WHOLE = 8 << 20  # Opening a remote file would read further ahead than this.
_ENCRYPTED = 1
_DAMAGE = (zipfile.BadZipFile, EOFError, struct.error, zlib.error, lzma.LZMAError)


@contextmanager
def _unzipping(place: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE, NotImplementedError) as error:
        raise SourceError(
            f"{place} cannot be unzipped: {str(error) or 'it is cut off'}. Copy the archive "
            "again, or unpack it and name the folder."
        ) from None


@dataclass(eq=False, repr=False)
class Archive(Folder):
    _parent: Folder
    _name: str
    _stat: Stat
    _shown: str
    _members: dict[str, zipfile.ZipInfo]

    def __post_init__(self) -> None:
        super().__init__("zip://", self._parent.options)
        self.readers = self._parent.readers

    @classmethod
    def of(cls, parent: Folder, name: str, stat: Stat, place: str) -> Archive:
        with parent.attempt("read", name), parent.open(name) as file, _unzipping(place):
            infos = zipfile.ZipFile(file).infolist()
        members = {}
        for info in infos:
            path = info.filename.replace("\\", "/")  # As some Windows programs write it.
            if not path.endswith("/"):
                members["/".join(p for p in path.split("/") if p not in ("", ".", ".."))] = info
        return cls(parent, name, stat, place, members)

    def only(self, name: str) -> Archive:
        """The archive with one member, which is small enough to send along with each piece."""
        return replace(self, _members={name: self._members[name]})

    def path(self, name: str) -> str:
        return f"{self._parent.path(self._name)}/{name}"

    def place(self, name: str) -> str:
        return f"{self._shown}/{name}".removesuffix("/")

    def stat(self, name: str) -> Stat | None:
        if not (info := self._members.get(name)):
            return None
        stamp = self._stat.stamp and f"{self._stat.stamp}:{info.CRC}"
        return Stat(info.file_size, stamp, self._stat.changed_ns)

    def list(self, start: str = "") -> dict[str, Stat]:
        return {n: stat for n in self._members if n.startswith(start) and (stat := self.stat(n))}

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with self.open(name) as file, self.attempt("read", name):
            return bytes(file.read(end)[start:])

    def open(self, name: str) -> Any:
        info, place = self._members[name], self.place(name)
        if info.flag_bits & _ENCRYPTED:
            raise SourceError(f"{place} is encrypted. Unpack the archive and name the folder.")
        with _unzipping(place):
            start = info.header_offset + _LOCAL_HEADER.size
            header = self._parent.read(self._name, info.header_offset, start)
            start += sum(_LOCAL_HEADER.unpack(header))
            if info.compress_size <= _FETCHED_WHOLE:
                file = io.BytesIO(self._parent.read(self._name, start, start + info.compress_size))
            else:
                file = self._parent.open(self._name)
                file.seek(start)
            member = _Member(file, "r", info, None, True)
        member.place = place
        return member


class _Member(zipfile.ZipExtFile):
    """Unpacks a member, checks its CRC at the end, and names it if it is damaged."""

    place = ""

    def read(self, n: int | None = -1) -> bytes:
        with _unzipping(self.place):
            return super().read(n)

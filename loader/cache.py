"""Local Arrow files for inputs that cannot be memory-mapped where they are.

    entries/<key>.json    which files hold some inputs, while those inputs do not change
    data/                 the files, named after their content
    locks/, scratch/      one process fills an entry while the others wait

Files appear whole and are checked again when they change, so any of this can be deleted.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import pyarrow as pa
from filelock import FileLock, Timeout
from platformdirs import user_cache_dir

from prefect_chunks.storage.checksums import read_cache, to_checked_json
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, Url, open_folder
from prefect_chunks.storage.parts import Content, Section, inspect_part, serialized, write_part


class Entry(msgspec.Struct):
    names: list[str]
    contents: list[str] = []
    """What identifies the rows, wherever they came from."""
    stamps: list[str] = []


@dataclass(frozen=True)
class Need:
    key: str
    label: str
    """Names the input in messages."""
    fill: Callable[[Folder], Entry]
    """Stores the files, given an empty scratch folder."""
    trusted: bool = True
    """Whether the key settles the content. If not, `fill` has to look each time."""


class Cache:
    def __init__(self, path: Url | None) -> None:
        default = os.environ.get("PREFECT_CHUNKS_CACHE") or user_cache_dir("prefect-chunks")
        self.folder = open_folder(path or default)
        if not self.folder.is_local:
            raise UsageError(f"The cache {self.folder} must be a folder on a local disk.")

    def entries(self, needs: Sequence[Need]) -> list[Entry]:
        """An entry for each need. Processes that ask together share the work."""
        ready: dict[int, Entry] = {}
        for patience in (0, -1):  # First whatever nobody else is filling.
            for index, need in enumerate(needs):
                if index not in ready:
                    with suppress(Timeout):
                        ready[index] = self._stored(need) or self._filled(need, patience)
        return [ready[index] for index in range(len(needs))]

    def _stamps(self, entry: Entry) -> list[str]:
        return [found.stamp if (found := self.folder.stat(name)) else "" for name in entry.names]

    def _stored(self, need: Need) -> Entry | None:
        entry = read_cache(self.folder, f"entries/{need.key}.json", Entry)
        return entry if entry and entry.stamps == self._stamps(entry) else None

    def _filled(self, need: Need, patience: int) -> Entry:
        scratch = self.folder.sub(f"scratch/{need.key}")
        with FileLock(self.folder.path(f"locks/{need.key}"), timeout=patience):
            if entry := self._stored(need):
                return entry
            shutil.rmtree(scratch.url, ignore_errors=True)  # What a killed process left.
            try:
                entry = need.fill(scratch)
            finally:
                shutil.rmtree(scratch.url, ignore_errors=True)
            if need.trusted:
                entry.stamps = self._stamps(entry)
                self.folder.write(f"entries/{need.key}.json", [to_checked_json(entry)])
            return entry

    def store(self, content: str, rows: Callable[[], tuple[pa.Schema, Iterable[pa.Table]]]) -> str:
        """The name of the file with this content. `rows` is called only if it is not there."""
        name = f"data/{content}.arrow"
        if not inspect_part(self.folder, name).intact:
            schema, tables = rows()
            data = (buffer for table in tables for buffer in serialized(table))
            own = schema.serialize().to_pybytes()
            write_part(self.folder, name, schema, [Content(Section(content, ""), own, data, b"")])
        return name

"""Putting the bytes of media that rows name by a local path into the files that readers get.

Each section of such a file lists the files that it took in, in place of a ledger. So the next run
can tell that one was replaced, although no row has changed.
"""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from prefect_chunks.storage.checksums import checksum
from prefect_chunks.storage.columns.media import linked_paths, with_bytes
from prefect_chunks.storage.columns.notes import feature_of
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.parts import StoredChunk

_SECTION_BYTES = 32 << 20
_SETTLED_NS = 2_000_000_000  # A newer file could change again without getting another stamp.
_Seen = dict[str, tuple[str, str]]
"""By path: the file's stamp, if that can be trusted, and its checksum."""


def _stamp(path: str) -> str:
    info = os.stat(path)
    settled = time.time_ns() - info.st_ctime_ns > _SETTLED_NS
    return f"{info.st_ino}:{info.st_size}:{info.st_mtime_ns}:{info.st_ctime_ns}" if settled else ""


def _paths(table: pa.Table) -> Iterator[tuple[str, str]]:
    for field in table.schema:
        yield from ((field.name, p) for p in linked_paths(table[field.name], feature_of(field)))


def embedded(table: pa.Table) -> Iterator[tuple[pa.Table, bytes]]:
    """The table with its media's bytes, in parts that fit in memory, each with its list of files."""
    size, names = 0, set()
    for name, path in _paths(table):
        if not os.path.isfile(path):
            raise SourceError(
                f"Column {name!r} names the file {path}, which cannot be found, so nothing was "
                "published. No call is lost: restore it, or leave the column out with "
                "remove_columns, and run again."
            )
        size += os.path.getsize(path)
        names.add(name)
    if size > _SECTION_BYTES and len(table) > 1:
        yield from embedded(table.slice(0, len(table) // 2))
        yield from embedded(table.slice(len(table) // 2))
        return
    seen: _Seen = {}

    def read(path: str) -> dict[str, Any]:
        stamp, content = _stamp(path), Path(path).read_bytes()
        seen[path] = stamp, checksum(content)
        return {"bytes": content, "path": os.path.basename(path)}

    for name in names:
        field, feature = table.field(name), feature_of(table.field(name))
        values = [with_bytes(value, feature, read) for value in table[name].to_pylist()]
        column = pa.array(values, field.type)
        table = table.set_column(table.column_names.index(name), field, column)
    yield table, msgspec.msgpack.encode(seen) if seen else b""


def is_current(saved: StoredChunk) -> bool:
    """Whether the files that a section took in still hold the same bytes."""
    span = saved.section.ledger
    seen = msgspec.msgpack.decode(saved.read(span), type=_Seen) if span.end > span.start else {}
    return all(
        os.path.isfile(path)
        and ((stamp and stamp == _stamp(path)) or checksum(Path(path).read_bytes()) == held)
        for path, (stamp, held) in seen.items()
    )

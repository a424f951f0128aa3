"""The one file format of checkpoints and published data: an Arrow stream with a trailer.

    schema | rows of each chunk | end of stream | ledger of each chunk | footer | length | magic

Arrow readers stop at the end of the stream, so a checkpoint can be published as it is. Each chunk's
rows and ledger have their own checksums, so damage costs only the chunk that it touches.
"""

import os
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from prefect_chunks.storage.checksums import checksum, from_checked_json, to_checked_json
from prefect_chunks.storage.columns.notes import for_datasets
from prefect_chunks.storage.columns.schemas import read_schema, same_schema
from prefect_chunks.storage.columns.tables import conform, with_ranges
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.folder import Folder, open_folder

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_TAIL = struct.Struct("<Q8s")
_MAGIC = b"PFCHUNKS"
_BATCH_ROWS, _BATCH_BYTES = 10_000, 16 << 20  # Each batch is copied once as it is written.
_WORTH_MAPPING = 1 << 16
_schema = lru_cache(maxsize=256)(read_schema)


Recipe = list[tuple[str, dict[str, str]]]
"""For each step of a job, its fingerprint and what it read."""


class ByteRange(msgspec.Struct, frozen=True, array_like=True):
    start: int = 0
    end: int = 0
    checksum: str = ""


class Section(msgspec.Struct, frozen=True, omit_defaults=True):
    """One chunk inside a file."""

    key: str
    """Names the chunk's content and everything that was done to it. Empty for loose calls."""
    fingerprint: str = msgspec.field(name="work")
    """Of the step that made the calls."""
    inputs: int = 0
    calls: int = 0
    errors: int = 0
    rows: int = 0
    schema: int = 0
    """Which of the file's schemas the chunk had before it was widened."""
    data: ByteRange = ByteRange()
    ledger: ByteRange = ByteRange()
    format: int = 1
    reads: dict[str, str] = {}
    """The files and variables that all of the calls depend on, with their digests."""
    row_reads: bool = False
    """Whether the ledger names files that single calls depend on."""
    cost: float = 0
    """What the calls cost when they were made, in dollars."""
    families: list[int] | None = None
    """The upper halves of the results' ids. None if there are too many to list."""
    split: str = ""
    """Of a chunk of the output, if that has several."""
    appended: Recipe = []
    """Set only for rows whose input has gone: what made them. Their ledger lists no calls."""
    number: int = 0
    """How many chunks of its step came before it. Kept results are put in order by this."""


class Part(msgspec.Struct):
    """A file's footer. Its rows are stored in the first schema."""

    schemas: list[bytes]
    sections: list[Section]

    def footer(self) -> bytes:
        encoded = to_checked_json(self)
        return encoded + _TAIL.pack(len(encoded), _MAGIC)

    @property
    def schema(self) -> pa.Schema:
        return _schema(self.schemas[0])

    def saved(self, folder: Folder, name: str) -> list[StoredChunk]:
        return [
            StoredChunk(folder, name, self.schemas[0], self.schemas[s.schema], s)
            for s in self.sections
        ]


@dataclass(frozen=True)
class StoredChunk:
    """Where a chunk is stored. Small enough to pass through Prefect."""

    folder: Folder
    name: str
    stored_schema: bytes
    own_schema: bytes
    section: Section

    def __repr__(self) -> str:
        return f"<{self.section.rows} rows in {self.folder.place(self.name)}>"

    @property
    def schema(self) -> pa.Schema:
        return _schema(self.own_schema)

    @property
    def size(self) -> int:
        return self.section.data.end - self.section.data.start

    def read(self, span: ByteRange) -> bytes:
        content = self.folder.read(self.name, span.start, span.end)
        self._checked(content, span)
        return content

    def fetch(self) -> tuple[Any, Any]:
        """The bytes of the rows and of the ledger, in one request if they are neighbours."""
        data, ledger = self.section.data, self.section.ledger
        if ledger.start != data.end + len(END_OF_STREAM):
            return self.read(data), self.read(ledger)
        both = memoryview(self.folder.read(self.name, data.start, ledger.end))
        rest = both[ledger.start - data.start :]
        return self._checked(both[: self.size], data), self._checked(rest, ledger)

    def _checked(self, content: Any, span: ByteRange) -> Any:
        if checksum(content) != span.checksum:
            raise DamageError(
                f"{self.folder.place(self.name)} is damaged at bytes {span.start}-{span.end}. "
                "Run `prefect-chunks verify` on the output, then run the job again: it redoes "
                "only the damaged part."
            )
        return content

    def table(self, data: Any = None) -> pa.Table:
        """The chunk's rows in its own schema, from `data` if they have been read already."""
        data = self.read(self.section.data) if data is None else data
        stored = _schema(self.stored_schema)
        messages = pa.ipc.MessageReader.open_stream(pa.py_buffer(data))
        batches = [pa.ipc.read_record_batch(message, stored) for message in messages]
        return conform(pa.Table.from_batches(batches, stored), self.schema)

    def head(self) -> pa.Table:
        """The chunk's first record batch, unchecked: a glimpse that reads little."""
        stored = _schema(self.stored_schema)
        with self.folder.open(self.name) as file:
            file.seek(self.section.data.start)
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(file), stored)
        return pa.Table.from_batches([batch])

    def mapped(self, cache: str | None) -> pa.Table:
        """`table`, for many readers who each want a few rows: downloaded and checked once."""
        span = self.section.data
        if self.folder.is_local:
            path, start = self.folder.path(self.name), span.start
        elif cache is None:
            return self.table()
        else:
            path, start = os.path.join(cache, span.checksum), 0
            if not os.path.exists(path):
                open_folder(cache).write(span.checksum, [self.read(span)])
        with pa.memory_map(path) as file:
            file.seek(min(start, file.size()))
            data = file.read_buffer(self.size)
        if (seen := (path, os.stat(path).st_ctime_ns, span)) not in _checked_spans:
            self._checked(data, span)
            _checked_spans.add(seen)
        return self.table(data)


_checked_spans: set[tuple[str, int, ByteRange]] = set()


@dataclass
class Content:
    """A chunk on its way into a file."""

    section: Section
    own_schema: bytes
    data: Iterable[Any]
    ledger: Any

    @property
    def schema(self) -> pa.Schema:
        return _schema(self.own_schema)


def serialized(table: pa.Table) -> Iterator[pa.Buffer]:
    """The table's batches, each of which is let go once it has been taken."""
    fitting = _BATCH_BYTES * table.num_rows // max(1, table.nbytes)
    batches = deque(filter(len, table.to_batches(max(1, min(_BATCH_ROWS, fitting)))))
    return (batches.popleft().serialize() for _ in range(len(batches)))


def restored(saved: StoredChunk, schema: pa.Schema) -> Content:
    """A stored chunk as content for a file of this schema. Bytes are copied where they can be."""
    data, ledger = saved.fetch()
    if same_schema(_schema(saved.stored_schema), schema):
        return Content(saved.section, saved.own_schema, [data], ledger)
    rows = serialized(conform(saved.table(data), schema))
    return Content(saved.section, saved.own_schema, rows, ledger)


def write_part(folder: Folder, name: str, schema: pa.Schema, contents: Iterable[Content]) -> Part:
    """Store chunks in one file, holding the rows of one at a time."""
    part = Part([schema.serialize().to_pybytes()], [])

    def buffers() -> Iterator[Any]:
        yield part.schemas[0]
        at, written = len(part.schemas[0]), []
        numbers = {part.schemas[0]: 0}
        for content in contents:
            start, hasher = at, xxhash.xxh3_128()
            for buffer in content.data:
                hasher.update(buffer)
                at += len(buffer)
                yield buffer
            number = numbers.setdefault(content.own_schema, len(numbers))
            span = ByteRange(start, at, hasher.hexdigest())
            section = msgspec.structs.replace(content.section, data=span, schema=number)
            written.append((section, bytes(content.ledger)))
        yield END_OF_STREAM
        at += len(END_OF_STREAM)
        for section, ledger in written:
            span = ByteRange(at, at + len(ledger), checksum(ledger))
            part.sections.append(msgspec.structs.replace(section, ledger=span))
            at = span.end
            yield ledger
        part.schemas = list(numbers)
        yield part.footer()

    folder.write(name, buffers())
    return part


def content_of(section: Section, table: pa.Table, ledger: bytes = b"") -> Content:
    """A table, ready to be written once. It holds no row that has been written."""
    table = with_ranges(table)
    schema = for_datasets(table.schema).serialize().to_pybytes()
    section = msgspec.structs.replace(section, rows=table.num_rows)
    return Content(section, schema, serialized(table), ledger)


def write_content(folder: Folder, name: str, content: Content) -> StoredChunk:
    """Store one chunk in a file of its own. It is durable when this returns."""
    return write_part(folder, name, content.schema, [content]).saved(folder, name)[0]


def write_checkpoint(
    folder: Folder, name: str, section: Section, table: pa.Table, ledger: bytes = b""
) -> StoredChunk:
    return write_content(folder, name, content_of(section, table, ledger))


@dataclass
class Inspection:
    part: Part | None
    """None if the footer cannot be read."""
    good: list[Section]
    intact: bool


def inspect_part(folder: Folder, name: str, known: Part | None = None) -> Inspection:
    """Check a whole file. With the `known` footer, a truncated file still yields some chunks."""
    try:
        if folder.is_local and (found := folder.stat(name)) and found.size > _WORTH_MAPPING:
            with folder.attempt("read", name), pa.memory_map(folder.path(name)) as file:
                data = memoryview(file.read_buffer()).cast("B")
        else:
            data = memoryview(folder.read(name))
        return _inspect(data, known or _footer(data, folder.place(name)))
    except FileNotFoundError, DamageError:
        return Inspection(known, [], False)


def read_checkpoint(folder: Folder, name: str) -> tuple[Section, pa.Table]:
    """The one chunk of a file, in one request. Raises `DamageError` unless the file is whole."""
    data = memoryview(folder.read(name))
    part = _footer(data, folder.place(name))
    if not _inspect(data, part).intact:
        raise DamageError(f"{folder.place(name)} is damaged.")
    saved = part.saved(folder, name)[0]
    return saved.section, saved.table(data[saved.section.data.start : saved.section.data.end])


def _inspect(data: memoryview, part: Part) -> Inspection:
    good = [
        section
        for section in part.sections
        if all(
            checksum(data[s.start : s.end]) == s.checksum for s in (section.data, section.ledger)
        )
    ]
    first, last = part.sections[0], part.sections[-1]
    frame = bytes(data[: first.data.start]), bytes(data[last.data.end : first.ledger.start])
    framed = frame == (part.schemas[0], END_OF_STREAM) and _ends_with(data[last.ledger.end :], part)
    return Inspection(part, good, framed and len(good) == len(part.sections))


def _ends_with(rest: memoryview, part: Part) -> bool:
    """Whether what follows the last ledger is exactly the footer of `part`."""
    if rest[-_TAIL.size :] != _TAIL.pack(max(0, len(rest) - _TAIL.size), _MAGIC):
        return False
    with suppress(DamageError):
        return _footer(rest, "") == part
    return False


def read_footer(folder: Folder, name: str, size: int) -> Part:
    """A checkpoint's footer, without reading or checking its rows."""
    tail = folder.read(name, max(0, size - (64 << 10)), size)
    if len(tail) >= _TAIL.size and _TAIL.unpack(tail[-_TAIL.size :])[0] > len(tail) - _TAIL.size:
        tail = folder.read(name)
    return _footer(memoryview(tail), folder.place(name))


def _footer(data: memoryview, place: str) -> Part:
    if data[-len(_MAGIC) :] != _MAGIC or len(data) < _TAIL.size:
        raise DamageError(f"{place} is incomplete.")
    length, _ = _TAIL.unpack(data[-_TAIL.size :])
    return from_checked_json(bytes(data[-_TAIL.size - length : -_TAIL.size]), Part, place)

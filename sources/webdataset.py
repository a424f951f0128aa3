"""Tar shards in WebDataset's layout: neighbouring files with one name and several extensions.

`a/1.jpg` and `a/1.txt` are the row `{"__key__": "a/1", "jpg": ..., "txt": ...}`. A piece is a range
of the tar file, known by the names and bytes of its files alone.
"""

import io
import json
import math
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple

import xxhash

from prefect_chunks.sources import names
from prefect_chunks.sources.model import LARGEST_DOCUMENT, Cut, Input, Piece
from prefect_chunks.sources.records import Malformed, Parsed, Records, Row
from prefect_chunks.storage.errors import SourceError

_TABLES = {"jsonl", "csv", "tsv", "parquet", "arrow", "tfrecord", "xlsx", "webdataset"}
_DECODERS: dict[str, Callable[[str], Any]] = {
    "txt": str,
    "text": str,
    "json": json.loads,
    "cls": int,
}
_END = bytes(tarfile.BLOCKSIZE)


class _Member(NamedTuple):
    key: str
    column: str
    data: bytes
    start: int
    end: int


def _members(source: Input, file: Any) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r:", errors="backslashreplace") as tar:
        while info := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
            folder, slash, name = info.name.removeprefix("./").rpartition("/")
            if info.isdir() or name.startswith(".") or names.is_description(name):
                continue
            stem, _, column = name.partition(".")
            if not info.isfile() or not column:
                raise _not_a_shard(source, f"{info.name} is a link, or has no extension")
            _require_small(source, info)
            data = tar.extractfile(info).read()  # type: ignore[union-attr]
            yield _Member(folder + slash + stem, column.lower(), data, info.offset, tar.offset)
        file.seek(tar.offset)  # tarfile takes any header that it cannot read for the end.
        if file.read(len(_END)) != _END:
            raise tarfile.ReadError(f"it is damaged or cut off at byte {tar.offset}")


def _require_small(source: Input, info: tarfile.TarInfo) -> None:
    if info.size > LARGEST_DOCUMENT:
        raise SourceError(
            f"{source.place}: {info.name} is larger than the limit of {LARGEST_DOCUMENT >> 20} MB. "
            "Unpack the archive and name the folder."
        )


def watch(source: Input, content: Iterator[bytes]) -> Iterator[bytes]:
    """A shard's bytes as they are unpacked, up to the header of a file past the limit."""
    held, header, size = b"", 0, tarfile.BLOCKSIZE
    with suppress(tarfile.HeaderError):  # The end, or damage that `scan` will name.
        for block in content:
            yield block
            held += block
            while header + size <= len(held):
                info = tarfile.TarInfo.frombuf(held[header : header + size], "utf-8", "replace")
                _require_small(source, info)
                header += size + max(0, math.ceil(info.size / size)) * size
            held, header = held[header:], max(0, header - len(held))
    yield from content


def _not_a_shard(source: Input, reason: str) -> SourceError:
    return SourceError(
        f"{source.place} is not in WebDataset's layout: {reason}. Pack it again with "
        "`tar --sort=name --dereference --hard-dereference`, or unpack it and name the folder."
    )


def _samples(source: Input, file: Any) -> Iterator[list[_Member]]:
    seen = set()
    try:
        for key, group in groupby(_members(source, file), lambda member: member.key):
            sample = list(group)
            if key in seen or len({member.column for member in sample}) < len(sample):
                raise _not_a_shard(source, f"the files of {key} lie apart, or one comes twice")
            if all(names.describe(f".{member.column}")[0] in _TABLES for member in sample):
                raise SourceError(
                    f"{source.place} holds {key}.{sample[0].column}, which is a file of many rows "
                    "and no WebDataset sample. Unpack the archive and name the folder."
                )
            seen.add(key)
            yield sample
    except tarfile.TarError as error:
        raise SourceError(
            f"{source.place} is not a whole tar file: {error}. Copy it again."
        ) from None


def _add(hasher: xxhash.xxh3_128, sample: list[_Member]) -> None:
    for member in sample:
        hasher.update(repr((member.key, member.column, len(member.data))).encode())
        hasher.update(member.data)


def scan(source: Input, cut: Cut) -> Iterator[Piece]:
    start = end = first = rows = step = 0
    hasher = xxhash.xxh3_128()
    with source.open() as file:
        for sample in _samples(source, file):
            if not rows:
                start = end = sample[0].start
            step = step or cut.refined().step(sample[-1].end - start, 1)
            wanted = cut.wanted(end - start, rows, step)
            _add(hasher, sample)
            end, rows = sample[-1].end, rows + 1
            if wanted == 1:
                yield Piece(start, end, first, rows, end - start, hasher.hexdigest())
                first, rows, hasher = first + rows, 0, xxhash.xxh3_128()
    if rows:
        yield Piece(start, end, first, rows, end - start, hasher.hexdigest())


def _row(sample: list[_Member]) -> Row | Malformed:
    row: Row = {"__key__": sample[0].key}
    for _, column, data, _, _ in sorted(sample):
        decode = _DECODERS.get(column.rpartition(".")[2])
        try:
            row[column] = decode(data.decode("utf-8-sig")) if decode else data
        except (ValueError, RecursionError) as error:
            return Malformed.of(f"its {column} file cannot be read: {error}", data)
    return row


def read(source: Input, piece: Piece) -> Records:
    data, hasher = source.read(piece.start, piece.end), xxhash.xxh3_128()
    try:
        samples = list(_samples(source, io.BytesIO(data + _END)))
    except SourceError:
        raise source.changed() from None
    for sample in samples:
        _add(hasher, sample)
    if hasher.hexdigest() != piece.checksum:
        raise source.changed()
    keys = [sample[0].key for sample in samples]
    return Parsed.of(map(_row, samples), lambda index: f"{source.place}, sample {keys[index]}")

"""Copies that workers can seek in, made once, of inputs that are compressed or not UTF-8."""

import bz2
import codecs
import gzip
import lzma
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa

from prefect_chunks.sources.model import LARGEST_DOCUMENT, Input
from prefect_chunks.sources.names import DOCUMENTS
from prefect_chunks.storage.errors import SourceError, StorageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.sealed import digest

_BLOCK = 1 << 20
_LINED = {"jsonl", "json", "csv", "tsv", "lines"}
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "": lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException)


def stored(source: Input, scratch: Folder, layout: str, content: Iterable[Any]) -> Input:
    """The input as a copy in `scratch`. `content` is consumed only if the copy is not there."""
    stem = digest(source.identity, source.layout) if source.identity else secrets.token_hex(16)
    name = f"{stem}.{layout}"
    if not (source.identity and scratch.stat(name)):
        scratch.write(name, content)
    return replace(source, folder=scratch, name=name, compression="", layout=layout)


def encoding_of(source: Input, head: bytes) -> str:
    """The encoding that a byte-order mark or else the options name."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-32" if head.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    named = "utf-8" if head.startswith(codecs.BOM_UTF8) else source.options.get("encoding", "utf-8")
    return codecs.lookup(named).name.removesuffix("-sig")


def wrong_encoding(encoding: str) -> str:
    return (
        f"not {encoding.upper()} text. Name the file's encoding, as in "
        "read_options={'encoding': 'cp1252'}"
    )


def needs_copy(source: Input) -> bool:
    if source.compression or _is_web(source):
        return True
    return source.format in _LINED and encoding_of(source, source.read(0, 4)) != "utf-8"


def plain_copy(source: Input, scratch: Folder) -> Input:
    """The input itself if it can be read in ranges, as UTF-8 where it has lines; else a copy."""
    if not needs_copy(source):
        return source
    blocks, lined = _blocks(source), source.format in _LINED
    return stored(source, scratch, source.format, _as_utf8(source, blocks) if lined else blocks)


def _is_web(source: Input) -> bool:
    """A web server need not serve ranges."""
    return source.place.startswith(("http://", "https://"))


def _blocks(source: Input) -> Iterator[bytes]:
    assert source.folder
    with source.folder.attempt("read", source.name):
        fs, path = source.folder.locate(source.name) if _is_web(source) else (None, "")
        with fs.open(path, "rb", block_size=0) if fs else source.open() as file:
            try:
                stream, size = _OPENERS[source.compression](file), 0
                while block := stream.read(_BLOCK):
                    yield block
                    size += len(block)
                    if source.format in DOCUMENTS and size > LARGEST_DOCUMENT:
                        return  # Enough for `scan` to refuse it.
            except _UNREADABLE as error:
                if isinstance(error, StorageError) or not source.compression:
                    raise
                raise SourceError(
                    f"{source.place} is not a whole {source.compression} file: {error}. "
                    "Copy it again, or correct its extension."
                ) from None


def _as_utf8(source: Input, blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = encoding_of(source, first)
    if encoding == "utf-8":
        yield from chain([first], blocks)
        return
    line = 1
    try:
        for text in codecs.iterdecode(chain([first], blocks), encoding):
            yield text.encode()
            line += text.count("\n")
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += error.object[: error.start].decode(encoding, "replace").count("\n")
        raise SourceError(f"{source.place}, line {line} is {wrong_encoding(encoding)}.") from None

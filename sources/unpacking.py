"""Copies that workers can seek in, made once, of inputs that are compressed or not UTF-8."""

import bz2
import codecs
import gzip
import lzma
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from dataclasses import replace
from itertools import chain
from typing import Any

from prefect_chunks.sources.archives import Archive
from prefect_chunks.sources.model import LARGEST_DOCUMENT, Input
from prefect_chunks.sources.names import DOCUMENTS
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import SourceError, StorageError
from prefect_chunks.storage.folder import Folder

_BLOCK = 1 << 20
_LINED = {"jsonl", "json", "csv", "tsv", "lines"}
_OWN_CODEC = {"parquet": b"PAR1", "arrow": b"ARROW1"}  # `df.parquet.gzip` names the codec inside.
_ANY_WINDOW = {int(zstd.DecompressionParameter.window_log_max): 31}  # For `zstd --long=31`.
_OPENERS: dict[str, Callable[[Any], Any]] = {
    "": lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda file: zstd.open(file, options=_ANY_WINDOW),
    "zlib": lambda file: _Zlib(file),
}
_UNREADABLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
Watch = Callable[[Iterator[bytes]], Iterator[bytes]]


class _Zlib:
    """The standard library opens every other compression as a file."""

    def __init__(self, file: Any) -> None:
        self._file, self._stream = file, zlib.decompressobj()

    def read(self, size: int) -> bytes:
        while True:
            data = self._stream.unused_data or self._stream.unconsumed_tail
            data = data or self._file.read(size)
            if self._stream.eof:
                if not data:
                    return b""
                self._stream = zlib.decompressobj()
            if block := self._stream.decompress(data, size):
                return block
            if not data and not self._stream.eof:
                raise EOFError("its end is missing")


def _copy_name(source: Input, layout: str) -> str:
    stem = digest(source.identity, source.layout) if source.identity else secrets.token_hex(16)
    return f"{stem}.{layout}"


def stored(source: Input, scratch: Folder, layout: str, content: Iterable[Any]) -> Input:
    """The input as a copy in `scratch`. `content` is consumed only if the copy is not there."""
    name = _copy_name(source, layout)
    if not (source.identity and scratch.stat(name)):
        scratch.write(name, content)
    copies = (*source.copies, name)
    return replace(source, folder=scratch, name=name, compression="", layout=layout, copies=copies)


def too_large(place: str) -> SourceError:
    return SourceError(
        f"{place} is larger than the limit of {LARGEST_DOCUMENT >> 20} MB for a document. "
        "Read it with format='lines', or pass a list of dicts that hold paths."
    )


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
    if isinstance(source.folder, Archive) and source.format not in DOCUMENTS:
        return True
    return source.format in _LINED and encoding_of(source, source.read(0, 4)) != "utf-8"


def plain_copy(source: Input, scratch: Folder, watch: Watch = iter) -> Input:
    """The input itself if it can be read in ranges, as UTF-8 where it has lines; else a copy.

    The copy's bytes pass through `watch`, which raises to refuse the input.
    """
    if not needs_copy(source):
        return source
    if not source.identity or not scratch.stat(_copy_name(source, source.format)):
        magic = _OWN_CODEC.get(source.format)
        if source.compression and magic and source.read(0, len(magic)).startswith(magic):
            return plain_copy(replace(source, compression=""), scratch, watch)
    blocks = _as_utf8(source, _blocks(source)) if source.format in _LINED else _blocks(source)
    return stored(source, scratch, source.format, watch(blocks))


def _is_web(source: Input) -> bool:
    """A web server need not serve ranges."""
    return bool(source.folder and source.folder.url.startswith(("http://", "https://")))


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
                        raise too_large(source.place)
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

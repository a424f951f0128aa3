"""The one interface to every format, shared by the flow and the loader."""

from importlib import import_module
from types import ModuleType

from prefect_chunks.sources import memory
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Records
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.sealed import digest

EXTENSIONS = {"jsonl": (".jsonl", ".ndjson"), "text": (".txt", ".md")}
_ROW_A_FILE = {"text"}


def _module(source: Input) -> ModuleType:
    return import_module(f"prefect_chunks.sources.{source.format}")


def is_document(source: Input) -> bool:
    """Whether the whole file is one row."""
    return source.format in _ROW_A_FILE


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    """The input in a form that `scan` and `read` can seek in. Most inputs already are.

    What has to be unpacked goes to `scratch`, where a later call finds it again.
    """
    module = _module(source)
    return module.unpack(source, cut, scratch) if hasattr(module, "unpack") else source


def scan(source: Input, cut: Cut) -> list[Piece]:
    """Cut an unpacked input into pieces, each with a checksum of its content."""
    return list(_module(source).scan(source, cut))


def content(source: Input, piece: Piece) -> str:
    """Equal for two pieces only if they hold the same records, wherever their files are."""
    return digest(source.format, source.options, piece.checksum, piece.details)


def narrow(source: Input, piece: Piece) -> Input:
    """All that another process needs to `read` this piece of an unpacked input."""
    return source if source.value is None else memory.narrow(source, piece)


def read(source: Input, piece: Piece) -> Records:
    """The records of a piece, from its narrowed input.

    Raises:
        SourceError: They are no longer what `scan` saw.
    """
    records: Records = _module(source).read(source, piece)
    return records

"""The one interface to every format, shared by the flow and the loader."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from types import ModuleType

from prefect_chunks.sources import memory, partitioned
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.names import DOCUMENTS
from prefect_chunks.sources.records import Columns, Records
from prefect_chunks.sources.unpacking import Watch, plain_copy
from prefect_chunks.sources.watching import watched
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.notes import MARK
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder

_SHARED_MODULES = {"jsonl": "json", "tsv": "csv", "bytes": "text"}


@cache
def _imported(layout: str) -> ModuleType:
    return import_module(f"prefect_chunks.sources.{_SHARED_MODULES.get(layout, layout)}")


def _module(source: Input) -> ModuleType:
    return _imported(source.layout or source.format)


def is_document(source: Input) -> bool:
    """Whether the whole file is one row."""
    return source.format in DOCUMENTS


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    """The input in a form that `scan` and `read` can seek in. Most inputs already are.

    What has to be unpacked goes to `scratch`, where a later call finds it again.
    """
    if source.folder is None or source.layout:
        return source
    module = _module(source)
    watch: Watch = iter
    if hasattr(module, "frame_of"):
        watch = partial(watched, source, module.frame_of)
    elif hasattr(module, "watch"):
        watch = partial(module.watch, source)
    source = plain_copy(source, scratch, watch)
    with _no_copy_if_refused(source):
        return module.unpack(source, cut, scratch) if hasattr(module, "unpack") else source


@contextmanager
def _no_copy_if_refused(source: Input) -> Iterator[None]:
    try:
        yield
    except SourceError:
        if source.folder and source.copies:
            source.folder.delete(source.copies)
        raise


def scan(source: Input, cut: Cut, earlier: Sequence[Piece] = ()) -> list[Piece]:
    """Cut an unpacked input into pieces, each with a checksum of its content.

    `earlier` is what the same cut gave before the input changed, which can save time.
    """
    module = _module(source)
    with _no_copy_if_refused(source):
        if earlier and hasattr(module, "rescan"):
            return list(module.rescan(source, cut, earlier))
        return list(module.scan(source, cut))


def content(source: Input, piece: Piece) -> str:
    """Equal for two pieces only if they hold the same records, wherever their files are."""
    columns = [*source.partitions, MARK] if source.is_marked else source.partitions
    return digest(source.format, source.options, piece.checksum, piece.details, *columns)


def notices(source: Input, piece: Piece) -> list[str]:
    """Sentences on what may surprise in how the input is read. All its pieces give the same."""
    return [*source.notices, *(f"{source.place}: {notice}" for notice in piece.notices)]


def column_types(source: Input, piece: Piece) -> dict[str, str]:
    """The types that a CSV file's cells gave its columns. Empty for other formats."""
    module = _imported(source.format)
    return module.column_types(piece) if hasattr(module, "column_types") else {}


def narrow(source: Input, piece: Piece) -> Input:
    """All that another process needs to `read` this piece of an unpacked input."""
    return source if source.value is None else memory.narrow(source, piece)


def read(source: Input, piece: Piece) -> Records:
    """The records of a piece, from its narrowed input.

    Raises:
        SourceError: They are no longer what `scan` saw.
    """
    records = _module(source).read(source, piece)
    if source.is_marked:
        records = Columns(records.table.drop_columns(MARK), records.place)
    return partitioned.applied(records, source.partitions)

"""Opening stored rows as a `datasets.Dataset`."""

import atexit
import copyreg
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from prefect_chunks.storage.access import job_folder
from prefect_chunks.storage.checksums import digest, read_cache
from prefect_chunks.storage.columns.notes import MARK, for_datasets
from prefect_chunks.storage.columns.tables import concat
from prefect_chunks.storage.errors import DamageError, UsageError
from prefect_chunks.storage.folder import Folder, Url, open_folder
from prefect_chunks.storage.partial import saved_rows
from prefect_chunks.storage.parts import StoredChunk, inspect_part
from prefect_chunks.storage.splits import choose
from prefect_chunks.storage.status import find_job
from prefect_chunks.storage.versions import STAMPS, File, Manifest, read_manifest

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

_LINK = ".prefect-chunks-link"


def load(
    url: Url,
    version: int | None = None,
    *,
    split: str | None = None,
    partial: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    checkpoints: Url | None = None,
) -> "Dataset | DatasetDict":
    """The published dataset, or a kept `version` of it: whole, and fresh on every call.

    One that has splits comes as a `DatasetDict`, unless `split` names one.
    Local files are memory-mapped. Remote ones are first downloaded to a temporary folder.
    With `partial`, it is the rows that an unfinished run has saved, if there are any. That needs the
    job's `checkpoints` if they are not in the output.

    Raises:
        NotPublishedError: There is no such dataset or version.
        DamageError: A file does not match its checksum.
    """
    if partial and version is not None:
        raise UsageError("partial reads a run that has no version yet. Leave one of them out.")
    if partial and (tables := saved_rows(find_job(url, storage_options, checkpoints))):
        return _load_tables(tables, split, "The unfinished run")
    folder = job_folder(url, storage_options)
    manifest = read_manifest(folder, version)
    try:
        return _by_split(
            manifest.splits,
            split,
            str(folder),
            lambda name: load_marked(folder, manifest.only(name)),
        )
    except FileNotFoundError, DamageError:
        if read_manifest(folder, version).version == manifest.version:
            raise
    # It was pruned as we read.
    return load(url, version, split=split, storage_options=storage_options)


def load_marked(folder: Folder, manifest: Manifest) -> "Dataset":
    """A version's rows in one table, with their splits' names in a column if they have any."""
    stamps = read_cache(folder, STAMPS, dict[str, str]) if folder.is_local else None
    paths = folder.each(lambda f: checked_path(folder, f.shown, stamps or {}), manifest.files)
    return open_dataset(paths, manifest.fingerprint)


def load_chunks(chunks: Sequence[StoredChunk], split: str | None) -> "Dataset | DatasetDict":
    """As `load`, but in memory, for the chunks of an output that is not published."""
    return _load_tables([(s.section.split, s.table()) for s in chunks], split, "The trial")


def _load_tables(
    tables: Sequence[tuple[str, pa.Table]], split: str | None, place: str
) -> "Dataset | DatasetDict":
    from datasets import Dataset

    def rows(name: str) -> "Dataset":
        own = [table for its_split, table in tables if its_split == name]
        table = concat([table for table in own if table.num_rows] or own)
        return Dataset(table.replace_schema_metadata(for_datasets(table.schema).metadata))

    return _by_split([name for name, _ in tables], split, place, rows)


def _by_split(
    splits: Sequence[str], wanted: str | None, place: str, rows: Callable[[str], "Dataset"]
) -> "Dataset | DatasetDict":
    from datasets import DatasetDict

    def unmarked(name: str) -> "Dataset":
        if not name:
            return rows(name)
        dataset = rows(name).remove_columns(MARK)
        _decode_json_exactly(dataset.info.features)
        return dataset

    if wanted is None and any(splits):
        return DatasetDict({name: unmarked(name) for name in dict.fromkeys(splits)})
    return unmarked(choose(splits, wanted, place))


def checked_path(
    folder: Folder, file: File, stamps: Mapping[str, str], downloads: Folder | None = None
) -> str:
    local = folder if folder.is_local else downloads or temporary_folder()
    found = local.stat(file.name)
    if found is None and local is not folder:
        local.copy(folder, file.name, file.name)
    trusted = found and found.stamp == stamps.get(file.name)
    if not trusted and not inspect_part(local, file.name, file.part).intact:
        if local is not folder:
            local.delete([file.name])
        raise DamageError(
            f"{folder.place(file.name)} is damaged or missing. "
            "Run the job again: it redoes only the damaged part."
        )
    return local.path(file.name)


@cache
def temporary_folder() -> Folder:
    """A local folder that lasts as long as this process."""
    path, owner = tempfile.mkdtemp(prefix="prefect-chunks-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # Not a forked child.
            shutil.rmtree(path, ignore_errors=True)

    return open_folder(path)


def _mapped(path: str, replays: Any = None) -> Any:
    """A file as a table of `datasets`, read through a link in the temporary folder.

    `datasets` writes the results of `map`, `filter` and `sort` beside the path that it read, which
    must not be in the job's folder.
    """
    from datasets.table import MemoryMappedTable

    link = temporary_folder().path(digest(os.fsencode(path)) + _LINK)
    with suppress(FileExistsError):
        os.symlink(path, link)
    copyreg.pickle(MemoryMappedTable, _reduce)
    return MemoryMappedTable.from_file(link, replays)


def _reduce(table: Any) -> Any:
    """Pickle a table by its file and not by our link, which other hosts and later processes lack."""
    if table.path.endswith(_LINK):
        return _mapped, (os.readlink(table.path), table.replays)
    return table.__reduce_ex__(2)


def open_dataset(paths: Sequence[str], fingerprint: str) -> "Dataset":
    """Local Arrow streams of one schema as a memory-mapped dataset."""
    from datasets import Dataset
    from datasets.table import concat_tables

    table = concat_tables([_mapped(path) for path in paths])
    dataset = Dataset(table, fingerprint=fingerprint)
    _decode_json_exactly(dataset.info.features)
    return dataset


def _decode_json_exactly(feature: Any) -> None:
    """`datasets.Json` decodes with a parser that rounds floats and refuses long integers."""
    if isinstance(feature, dict):
        for inner in feature.values():
            _decode_json_exactly(inner)
    elif hasattr(feature, "feature"):
        _decode_json_exactly(feature.feature)
    elif feature._type == "Json":
        feature.decode_example = _loads


def _loads(text: str | None, token_per_repo_id: Any = None) -> Any:
    return None if text is None else json.loads(text)

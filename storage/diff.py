"""What changed between two versions. A chunk that both have is never read.

Rows are compared by their values, wherever they stand, and equal rows are counted.
"""

import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from prefect_chunks.storage.access import job_folder
from prefect_chunks.storage.columns.hashes import hashes_of_rows, mixed, occurrences
from prefect_chunks.storage.columns.notes import MARK, for_datasets
from prefect_chunks.storage.columns.schemas import join_schemas, read_schema
from prefect_chunks.storage.columns.tables import conform, take
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder, Url
from prefect_chunks.storage.loading import open_dataset, temporary_folder
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.versions import Manifest, read_manifest

if TYPE_CHECKING:
    from datasets import Dataset

_MOST_BYTES_COUNTED = 160 << 20  # Room for both states of the largest chunk.
_READERS = 4


@dataclass(frozen=True)
class Changes:
    """How many rows a version has added and removed. An edited row counts as both."""

    added: int
    removed: int


@dataclass(repr=False)
class _Side:
    """The chunks that only one of the versions has."""

    chunks: list[StoredChunk]

    @property
    def rows(self) -> int:
        return sum(saved.section.rows for saved in self.chunks)

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        readers = _READERS if self.chunks and self.chunks[0].folder.readers else 0
        return ahead(lambda saved: conform(saved.table(), schema), self.chunks, readers)

    def hashes(self, schema: pa.Schema, key: Sequence[str] = ()) -> tuple[Any, Any]:
        """Of each row, made distinct among equal rows, and of each row's key."""
        rows, keys = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        for table in self.tables(schema):
            rows.append(hashes_of_rows(table))
            keys.append(hashes_of_rows(table.select(key)))
        whole = np.concatenate(rows)
        return mixed(whole, occurrences(whole)), np.concatenate(keys)

    def only(self, wanted: Any, schema: pa.Schema) -> Iterator[pa.Table]:
        """The rows that are marked in `wanted`."""
        marks = np.split(wanted, np.cumsum([saved.section.rows for saved in self.chunks]))
        pairs = [pair for pair in zip(self.chunks, marks, strict=False) if pair[1].any()]
        tables = _Side([saved for saved, _ in pairs]).tables(schema)
        return (take(t, np.flatnonzero(own)) for t, (_, own) in zip(tables, pairs, strict=True))


def _sides(folder: Folder, old: Manifest | None, new: Manifest) -> tuple[_Side, _Side]:
    @cache
    def types(schema: bytes) -> bytes:  # Its notes change with the values of other chunks.
        fields = (field.remove_metadata() for field in read_schema(schema))
        return bytes(pa.schema(fields).serialize())

    def content(saved: StoredChunk) -> Any:
        return saved.section.data.checksum, types(saved.stored_schema)

    def without(chunks: list[StoredChunk], others: list[StoredChunk]) -> _Side:
        left, own = Counter(map(content, others)), []
        for saved in chunks:
            left[content(saved)] -= 1
            if left[content(saved)] < 0 and saved.section.rows:
                own.append(saved)
        return _Side(own)

    before, after = old.saved(folder) if old else [], new.saved(folder)
    return without(before, after), without(after, before)


def count_changes(folder: Folder, old: Manifest | None, new: Manifest) -> Changes | None:
    """None if so much differs that counting would hold a run up."""
    before, after = _sides(folder, old, new)
    if not (old and before.chunks and after.chunks):
        return Changes(after.rows, before.rows)
    if sum(saved.size for saved in [*before.chunks, *after.chunks]) > _MOST_BYTES_COUNTED:
        return None
    schema = join_schemas([new.schema, old.schema])
    same = int(np.isin(before.hashes(schema)[0], after.hashes(schema)[0], assume_unique=True).sum())
    return Changes(after.rows - same, before.rows - same)


def diff(
    output: Url,
    since: int | None = None,
    key: str | Sequence[str] | None = None,
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "Dataset":
    """The rows that differ from version `since`, with a column `change`. Removed rows come first.

    `change` is `added` or `removed`. With `key`, the column or columns that tell rows apart, a row
    that was both is `changed`, and has its new values. `since` is by default the version before,
    and with 0 every row is added. `version` is by default the current one. If the rows have their
    own column `change`, this one is `_change`.

    Raises:
        NotPublishedError: One of the versions is not kept.
        UsageError: `key` is no column, or two rows that differ share a key.
    """
    folder = job_folder(output, storage_options)
    new = read_manifest(folder, version)
    since = new.version - 1 if since is None else since
    old = read_manifest(folder, since) if since else None
    schema = join_schemas([new.schema, *([old.schema] if old else [])])
    names = [key] if isinstance(key, str) else list(key or ())
    if unknown := [name for name in names if name not in schema.names]:
        raise UsageError(f"key names {unknown[0]!r}, but the columns are {schema.names}.")
    if names and any(new.splits):
        names = list(dict.fromkeys([*names, MARK]))

    before, after = _sides(folder, old, new)
    (rows_before, keys_before), (rows, keys) = (s.hashes(schema, names) for s in (before, after))
    removed, added = ~np.isin(rows_before, rows), ~np.isin(rows, rows_before)
    changed = np.zeros(len(rows), bool)
    if names:
        _require_distinct(before, keys_before, removed, schema, names)
        _require_distinct(after, keys, added, schema, names)
        changed = added & np.isin(keys, keys_before[removed])
        removed &= ~np.isin(keys_before, keys[changed])
    groups = {
        "removed": before.only(removed, schema),
        "changed": after.only(changed, schema),
        "added": after.only(added & ~changed, schema),
    }
    return _as_dataset(groups, schema)


def _require_distinct(
    side: _Side, keys: Any, differs: Any, schema: pa.Schema, names: Sequence[str]
) -> None:
    if (repeated := np.isin(keys, keys[occurrences(keys) > 0]) & differs).any():
        (values,) = next(side.only(repeated, schema)).select(names).slice(0, 1).to_pylist()
        raise UsageError(
            f"Several rows have the key {values}, so it does not say which of them changed. Name "
            "columns that tell all rows apart, or leave key out."
        )


def _as_dataset(groups: Mapping[str, Iterator[pa.Table]], schema: pa.Schema) -> "Dataset":
    """Through a temporary file, since every row may have changed."""
    label = pa.field("_change" if "change" in schema.names else "change", pa.string())
    labelled, name = for_datasets(schema.append(label)), secrets.token_hex(8)
    path = temporary_folder().path(f"diff-{name}.arrow")
    with pa.ipc.new_stream(path, labelled) as writer:
        for change, tables in groups.items():
            for table in tables:
                columns = [*table.columns, pa.repeat(change, table.num_rows)]
                writer.write_table(pa.Table.from_arrays(columns, schema=labelled))
    return open_dataset([path], name)

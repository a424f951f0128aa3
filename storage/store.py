"""Checkpoints by integer id, for users' own flows."""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from prefect_chunks.storage.checksums import FORMAT, digest
from prefect_chunks.storage.columns.notes import for_datasets
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.columns.tables import as_table, concat, conform, typed, with_ranges
from prefect_chunks.storage.errors import ChunksError, DamageError, UpgradeError, UsageError
from prefect_chunks.storage.folder import Stat, Url, open_folder
from prefect_chunks.storage.loading import open_dataset, temporary_folder
from prefect_chunks.storage.local import final_name
from prefect_chunks.storage.names import STATE
from prefect_chunks.storage.parts import (
    END_OF_STREAM,
    Content,
    Section,
    inspect_part,
    read_checkpoint,
    serialized,
    write_checkpoint,
    write_part,
)
from prefect_chunks.storage.versions import INFO, new_data_name

if TYPE_CHECKING:
    from datasets import Dataset

Ids = list[int]
Reads = dict[str, str]
"""The digests of the files and variables that a call read."""
_ACCEPTED = "accepted-format-1.json"
_ENTRY = re.compile(r"checkpoint-(0|[1-9][0-9]*)(\.arrow|/state\.json)")


class CheckpointStore:
    """A folder with one finished dataset a chunk, on local disk, S3 or any fsspec filesystem.

    A half-written or damaged checkpoint counts as absent. A failure of storage raises
    `StorageError`, and never counts as absent. `checkpoint-N` folders written by `save_to_disk`
    are read too; other files are ignored and left alone.
    """

    def __init__(self, url: Url, storage_options: Mapping[str, Any] | None = None) -> None:
        self.folder = open_folder(url, storage_options)
        self._known: dict[int, tuple[Stat, Section, pa.Schema]] = {}

    def __repr__(self) -> str:
        return f"CheckpointStore({str(self.folder)!r})"

    def save(
        self, dataset: Any, id: int, *, key: str = "", code: str = "", reads: Reads | None = None
    ) -> None:
        """Store a `Dataset`, `DataFrame` or Arrow table, whole or not at all.

        `key`, `code` and `reads` record what made it, for `checkpointed`.
        """
        table = as_table(dataset)
        if table is None:
            raise UsageError(
                f"Chunk {id} is a {type(dataset).__name__}, not a Dataset, DataFrame or Arrow "
                "table. Nothing was saved."
            )
        section = Section(key, code, format=FORMAT, reads=reads or {})
        write_checkpoint(self.folder, _name(id), section, table)

    def load(
        self,
        id: int,
        *,
        key: str | None = None,
        code: str = "",
        is_current: Callable[[Reads], bool] = lambda _: True,
    ) -> "Dataset | None":
        """The chunk's dataset. None if it is absent, or was saved with another `key` or stale reads.

        One that `checkpointed` stored in format 1 is saved again with `key` and `code`, once accepted.
        """
        from datasets import Dataset

        found = self._read(id)
        if found and key and found[0].format == 1 and found[0].key:
            if not self.folder.stat(_ACCEPTED):
                raise UpgradeError(
                    f"An earlier release stored chunk {id} in {self.folder}, and this one cannot tell "
                    "whether today's code and arguments made it. Nothing was changed. If they did, call "
                    "accept(store) once. To compute it anew, call store.delete()."
                )
            self.save(found[1], id, key=key, code=code)
        elif found is None or key not in (None, found[0].key) or not is_current(found[0].reads):
            return None
        section, table = found
        table = conform(table, for_datasets(table.schema))
        return Dataset(table, fingerprint=section.data.checksum or None)

    def accept_format_1(self) -> None:
        self.folder.write(_ACCEPTED, [b"{}"])

    def list(self) -> Ids:
        """The ids of the finished chunks, in order."""
        return sorted(self._survey())

    def missing(self, n: int) -> Ids:
        """The ids from 0 to `n - 1` that are not finished."""
        return sorted(set(range(n)) - self._survey().keys())

    def collect(self, n: int | None = None) -> "Dataset":
        """All chunks in id order, or exactly those from 0 to `n - 1`. It stays valid after `delete`."""
        found = self._survey()
        ids = sorted(found) if n is None else range(n)
        if absent := [id for id in ids if id not in found]:
            raise ChunksError(
                f"{self.folder} lacks {len(absent)} of {n} chunks, starting with {absent[:10]}. "
                "The others are safe. Compute the missing ones, then collect again."
            )
        if n is None and not ids:
            raise ChunksError(f"{self.folder} holds no finished checkpoint. Check the path.")
        versions = {found[id][0].fingerprint: id for id in ids if found[id][0].fingerprint}
        if len(versions) > 1:
            raise ChunksError(
                f"Chunks {sorted(versions.values())} in {self.folder} come from different versions "
                "of the code. Nothing was changed. Run every chunk with the current code, and pass "
                "their number to collect()."
            )
        joiner = Joiner(mixable=())
        for id in ids:
            joiner.add(found[id][1], f"chunk {id}")

        def rows() -> Iterator[pa.Buffer]:
            for id in ids:
                if (chunk := self._read(id)) is None:
                    raise DamageError(f"Chunk {id} vanished from {self.folder}. Compute it again.")
                yield from serialized(conform(chunk[1], joiner.schema))

        local, name = temporary_folder(), new_data_name()
        part = write_part(local, name, joiner.schema, [Content(Section("", ""), b"", rows(), b"")])
        return open_dataset([local.path(name)], digest(part)[:16])

    def delete(self) -> None:
        """Delete every checkpoint, damaged ones too, and no other file."""
        names = [_ACCEPTED]
        files = self.folder.list()
        for name in files:
            if match := _ENTRY.fullmatch(final_name(name)):
                names.append(name)
                if match[2] != ".arrow":
                    with suppress(ValueError, KeyError, TypeError, FileNotFoundError):
                        names += self._saved_to_disk(int(match[1]))
        self.folder.delete([name for name in names if name in files])
        self.folder.remove_empty(names)

    def _survey(self) -> dict[int, tuple[Section, pa.Schema]]:
        """What the finished chunks are. A file is read again only once it has changed."""

        def describe(id: int) -> tuple[Section, pa.Schema] | None:
            stat = files.get(_name(id))
            if id in self._known and self._known[id][0] == stat and stat.stamp:
                return self._known[id][1:]
            if stat and (found := inspect_part(self.folder, _name(id))).intact and found.part:
                self._known[id] = stat, found.good[0], found.part.schema
                return self._known[id][1:]
            chunk = None if stat else self._read_saved_to_disk(id)
            return chunk and (chunk[0], chunk[1].schema)

        files = self.folder.list()
        ids = sorted({int(match[1]) for name in files if (match := _ENTRY.fullmatch(name))})
        described = zip(ids, self.folder.each(describe, ids), strict=True)
        return {id: found for id, found in described if found}

    def _read(self, id: int) -> tuple[Section, pa.Table] | None:
        try:
            return read_checkpoint(self.folder, _name(id))
        except DamageError:
            return None
        except FileNotFoundError:
            return self._read_saved_to_disk(id)

    def _saved_to_disk(self, id: int) -> Sequence[str]:
        """The files of a `save_to_disk` folder other than its state: the info, then the data."""
        state = json.loads(self.folder.read(f"checkpoint-{id}/{STATE}"))
        names = [INFO, *(entry["filename"] for entry in state["_data_files"])]
        return [f"checkpoint-{id}/{name}" for name in names]

    def _read_saved_to_disk(self, id: int) -> tuple[Section, pa.Table] | None:
        from datasets import DatasetInfo, Features

        try:
            info, *streams = map(self.folder.read, self._saved_to_disk(id))
            features = DatasetInfo.from_dict(json.loads(info)).features or Features()
        except ValueError, KeyError, TypeError, FileNotFoundError:
            return None
        if not all(stream.endswith(END_OF_STREAM) for stream in streams):
            return None  # A stream that was cut between batches opens without complaint.
        try:
            tables = [pa.ipc.open_stream(stream).read_all() for stream in streams]
            table = concat([typed(t) for t in tables or [features.arrow_schema.empty_table()]])
            table.validate(full=True)
        except pa.ArrowException, OSError:
            return None
        return Section("", ""), with_ranges(table)


def _name(id: int) -> str:
    if operator.index(id) < 0:
        raise UsageError(f"Chunk ids start at 0, so {id} is not one.")
    return f"checkpoint-{operator.index(id)}.arrow"

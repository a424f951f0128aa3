"""From finished chunks to the files of a version, writing as few bytes as possible."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa

from prefect_chunks.storage import embedding
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.features import cast, cast_schema
from prefect_chunks.storage.columns.notes import LINKED, notes_of
from prefect_chunks.storage.columns.schemas import same_schema
from prefect_chunks.storage.columns.tables import conform
from prefect_chunks.storage.errors import DamageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.inventory import Inventory, ParallelMap
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.parts import (
    Content,
    Part,
    StoredChunk,
    inspect_part,
    restored,
    serialized,
    write_part,
)
from prefect_chunks.storage.versions import INFO, File, Manifest, new_data_name, read_manifest

_LARGE = 4 << 20  # A checkpoint of this size is published as it is.
_JOINED = 32 << 20  # Smaller ones are joined into files of about this size.
_MOST_SMALL_FILES = 64  # Past this many, the small files of earlier versions are joined too.


@dataclass
class Draft:
    """A version that is not stored yet."""

    steps: Sequence[Sequence[StoredChunk]]
    """The chunks of each step. Those of the last one are the output."""
    schema: pa.Schema
    features: Mapping[str, Any]
    generation: str
    run: str
    origins: bytes = b""
    """The record of its source."""
    appended: Sequence[StoredChunk] | None = None
    """The rows whose input has gone, which have been through `features`. None without `append`."""


def publish(
    job: Job, lease: Lease, draft: Draft, inventory: Inventory, keep: int, map_all: ParallelMap
) -> bool:
    """Commit the draft as a new version, unless it equals the current one. Return whether it did.

    A failure or a kill at any point leaves the current version and every checkpoint as they were.
    """
    history, features, intact = job.history, digest(draft.features), inventory.intact
    keepable: dict[str, File] = {}
    for manifest in sorted(
        history.kept.values(), key=lambda m: (m.features == features, m.version)
    ):
        for file in manifest.files:
            if file.name in intact and same_schema(file.part.schema, draft.schema):
                same_cast = manifest.features == features and file.shown.name in intact
                keepable[file.name] = file if same_cast else File(file.name, file.part)
        keepable |= {f.name: f for files in manifest.earlier for f in files if f.name in intact}

    def files_of(
        chunks: Sequence[StoredChunk], schema: pa.Schema | None, old: Mapping[str, File] = keepable
    ) -> list[File]:
        layout = _lay_out(chunks, old, any_schema=schema is not None)
        store = partial(_store, job.folder, job.checkpoints.url, schema)
        stored = iter(map_all(store, [group for group in layout if not isinstance(group, File)]))
        return [group if isinstance(group, File) else next(stored) for group in layout]

    earlier = [files_of(chunks, None) for chunks in draft.steps[:-1]]
    files = files_of(draft.steps[-1], draft.schema)
    schema = draft.schema
    if draft.features:
        has_rows = any(saved.section.rows for saved in draft.steps[-1])
        schema = cast_schema(draft.schema, draft.features, has_rows)
    uncast = [at for at, file in enumerate(files) if _needs_cast(job.folder, file, draft.features)]
    cast_one = partial(_cast, job.folder, schema, draft.features)
    for at, shown in zip(uncast, map_all(cast_one, [files[at] for at in uncast]), strict=True):
        files[at] = File(files[at].name, files[at].part, shown)
    if draft.appended and history.head:
        old = (f for f in history.head.files if same_schema(f.part.schema, schema))
        appended = files_of(draft.appended, schema, {f.name: f for f in old if f.name in intact})
        splits = [file.split for file in files]  # One that has only appended rows comes first.
        order = {split: at for at, split in enumerate(dict.fromkeys(splits))}
        files = sorted([*appended, *files], key=lambda f: (order.get(f.split, -1), f.split))

    number = history.number + 1
    manifest = Manifest(
        number, _now(), files, features, draft.generation, draft.run, number, earlier=earlier
    )
    manifest.append = draft.appended is not None
    if draft.origins:
        _record_origins(job, manifest.origins, draft.origins)
    whole = {
        n: m
        for n, m in history.kept.items()
        if inventory.broken.isdisjoint(f.name for f in m.stored)
    }
    damaged = history.damage or len(whole) < len(history.kept)
    head = history.head
    if head and (head.stored, head.append) == (manifest.stored, manifest.append) and not damaged:
        return False
    history.kept = whole  # A version that no longer loads is not kept.
    _commit(job, lease, manifest, keep)
    return True


def _record_origins(job: Job, name: str, origins: bytes) -> None:
    """Also for a version that stays, since its input's files may have new names."""
    if name not in job.files or job.folder.read(name) != origins:
        job.folder.write(name, [origins])


def roll_back(job: Job, lease: Lease, version: int, keep: int) -> Manifest:
    """Publish the files of a kept version as a new version."""
    old = read_manifest(job.folder, version)
    for file in old.files:
        if not inspect_part(job.folder, file.shown.name, file.shown.part).intact:
            raise DamageError(
                f"Version {version} cannot be restored: {job.folder.place(file.shown.name)} is "
                "damaged or missing. Nothing was changed."
            )
    manifest = msgspec.structs.replace(
        old,
        version=job.history.number + 1,
        created=_now(),
        run="",
        computed=job.computed,
        origin=f"rollback to {version}",
    )
    _commit(job, lease, manifest, keep)
    return manifest


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _commit(job: Job, lease: Lease, manifest: Manifest, keep: int) -> None:
    lease.confirm()
    job.folder.write(INFO, [b"{}"])  # Features travel in the data files, so they commit with them.
    job.history.commit(manifest, keep)


def _lay_out(
    chunks: Sequence[StoredChunk], keepable: Mapping[str, File], any_schema: bool
) -> list[File | list[StoredChunk]]:
    """A step's files in order: those that stay, and the chunks of each one to be written.

    Without `any_schema`, only chunks of the same schema share a file.
    """
    layout: list[File | list[StoredChunk]] = []
    at = size = 0
    while at < len(chunks):
        saved = chunks[at]
        file = keepable.get(saved.name)
        if file and saved.section == file.part.sections[0]:
            run = chunks[at : at + len(file.part.sections)]
            if [(s.name, s.section) for s in run] == [(file.name, s) for s in file.part.sections]:
                layout.append(file)
                at += len(run)
                continue
        group = layout[-1] if layout and isinstance(layout[-1], list) else []
        same_split = group and group[0].section.split == saved.section.split
        own = saved.size + saved.section.ledger.end - saved.section.ledger.start
        fits = own < _LARGE and size < _JOINED
        if same_split and fits and (any_schema or group[0].own_schema == saved.own_schema):
            group.append(saved)
            size += own
        else:
            layout.append([saved])
            size = own if own < _LARGE else _JOINED
        at += 1
    small = {
        f.name for f in layout if isinstance(f, File) and f.part.sections[-1].ledger.end < _LARGE
    }
    if len(small) > _MOST_SMALL_FILES + len(layout) // 2 and not all(
        isinstance(group, File) for group in layout
    ):
        large = {name: file for name, file in keepable.items() if name not in small}
        return _lay_out(chunks, large, any_schema)
    return layout


def _store(
    folder: Folder, checkpoints: str, output: pa.Schema | None, group: list[StoredChunk]
) -> File:
    """A file of the `output` schema, or with None a file of an earlier step's results."""
    first = group[0]
    name = new_data_name("_results/step" if output is None else "data/part")
    schema = first.schema if output is None else output
    if len(group) == 1 and first.folder.url == checkpoints and same_schema(first.schema, schema):
        folder.copy(first.folder, first.name, name)
        return File(name, Part([first.stored_schema], [first.section]))

    readers = max(saved.folder.readers for saved in group)
    contents = ahead(partial(restored, schema=schema), group, readers)
    return File(name, write_part(folder, name, schema, contents))


def _needs_cast(folder: Folder, file: File, features: Mapping[str, Any]) -> bool:
    if file.cast:
        return not all(map(embedding.is_current, file.cast.part.saved(folder, file.cast.name)))
    schemas = {saved.own_schema: saved.schema for saved in file.part.saved(folder, file.name)}
    fields = (field for schema in schemas.values() for field in schema)
    return bool(features) or any((LINKED, "") in notes_of(field) for field in fields)


def _cast(folder: Folder, schema: pa.Schema, features: Mapping[str, Any], file: File) -> File:
    name, own = new_data_name("data/cast"), schema.serialize().to_pybytes()

    def contents() -> Iterator[Content]:
        for saved in file.part.saved(folder, file.name):
            whole = (
                cast(saved.table(), schema, features)
                if features
                else conform(saved.table(), schema)
            )
            for table, taken_in in embedding.embedded(whole):
                section = msgspec.structs.replace(saved.section, rows=table.num_rows)
                yield Content(section, own, serialized(table), taken_in)

    return File(name, write_part(folder, name, schema, contents()))

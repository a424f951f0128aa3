"""A published version as one Parquet, JSON Lines or CSV file, or as a folder of shards."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.access import options_for
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.notes import MARK
from prefect_chunks.storage.columns.tables import conform
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.export.receipts import Receipt, Receipts
from prefect_chunks.storage.export.writers import WRITERS
from prefect_chunks.storage.folder import Folder, Stat, Url, open_folder, open_parent
from prefect_chunks.storage.local import final_name
from prefect_chunks.storage.splits import USUAL
from prefect_chunks.storage.versions import Manifest

SHARD_SIZE = 500_000_000
_DRAFT = re.compile(r"(data/)?\.[\w.]+-\d{5,}-of-\d{5,}\.(parquet|jsonl|csv)\.draft")
_NOT_A_FOLDER = {"json", "ndjson", "tsv", "txt", "xlsx", "arrow", "gz", "zst", "zip"}


@dataclass(frozen=True)
class Exported:
    rows: int
    files: list[str]
    """Where each file is, fit for a message."""
    marked: int
    """CSV cells that got an apostrophe, because a spreadsheet would have run them."""
    written: bool
    """False if the target was up to date already."""


def export(
    folder: Folder,
    manifest: Manifest,
    target: Url,
    storage_options: Mapping[str, Any] | None = None,
    *,
    shard_size: int | str | None = None,
) -> Exported:
    """Write a version of the job in `folder` to `target`, unless it is there already.

    A file is replaced in one step. Shards, of about `shard_size` bytes before compression, are all
    written under hidden names first, so that old and new ones never stand side by side.

    Raises:
        UsageError: The target holds a file that this job did not write. Nothing was changed.
        InexactError: The format cannot hold a value. The previous export stays.
    """
    storage_options = options_for(target, storage_options, [folder.url])
    whole, rows = open_folder(target, storage_options), manifest.total("rows")
    format, sharded = _kind(whole, shard_size)
    if sharded:
        if whole.url == folder.url:
            raise UsageError(f"{whole} is the job's own folder. Export to another one.")
        place, listing = whole, whole.list()
        groups = _shards(folder, manifest, _bytes(shard_size))
        present = {n: stat for n, stat in listing.items() if _is_data(n)}
        leftovers = [name for name in listing if _DRAFT.fullmatch(final_name(name))]
    else:
        place, name = open_parent(target, storage_options)
        groups, present = [(manifest, [name])], {name: stat} if (stat := place.stat(name)) else {}
        leftovers = _temporary_files(place, name)
    names = [name for _, own in groups for name in own]
    receipts = Receipts(folder, whole)
    files = _ours(place, present, receipts)
    place.delete(leftovers)
    recipes = {n: digest(manifest.fingerprint, format, i, len(names)) for i, n in enumerate(names)}
    stale = recipes != {name: receipt.recipe for name, receipt in files.items()}
    if stale:
        files = {name: Receipt(recipe, 0, "") for name, recipe in recipes.items()}
        schema = manifest.schema
        if sharded and any(manifest.splits):  # The shards' names tell the splits.
            schema = schema.remove(schema.get_field_index(MARK))
        for part, own in groups:
            tables = (conform(saved.table(), schema) for saved in part.saved(folder))
            for name, share in zip(
                own, _shares(tables, part.total("rows"), len(own)), strict=False
            ):
                content = receipts.recording(
                    files[name], WRITERS[format](schema, share, files[name])
                )
                place.write(_draft(name) if sharded else name, content)
        if sharded:
            _swap_shards(place, list(present), names)
    receipts.settle(place, files)
    marked = sum(receipt.marked for receipt in files.values())
    return Exported(rows, [place.place(name) for name in names], marked, stale)


def _shards(folder: Folder, manifest: Manifest, size: int) -> list[tuple[Manifest, list[str]]]:
    """Each split with the names of its shards.

    `load_dataset` finds other splits than the usual ones only in `data/`, and fails on an empty one.
    """
    parts = {split or "train": manifest.only(split) for split in manifest.splits}
    parts = {split: part for split, part in parts.items() if part.total("rows")} or parts
    above, groups = "" if parts.keys() <= set(USUAL) else "data/", []
    for split, part in parts.items():
        total = sum(saved.size for saved in part.saved(folder))
        count = max(1, min(part.total("rows"), -(-total // size)))
        groups.append(
            (part, [f"{above}{split}-{n:05}-of-{count:05}.parquet" for n in range(count)])
        )
    return groups


def _kind(target: Folder, shard_size: int | str | None) -> tuple[str, bool]:
    """The format, and whether the target is a folder of shards."""
    suffix = os.path.splitext(target.url)[1].lower().removeprefix(".")
    is_file = suffix in {*WRITERS, *_NOT_A_FOLDER}
    chosen = suffix if is_file else "parquet"
    if chosen not in WRITERS:
        raise UsageError(
            f"Cannot export as {chosen!r}. End the target with .parquet, .jsonl or .csv, or name "
            "a folder for Parquet shards."
        )
    if is_file and shard_size is not None:
        raise UsageError(f"A shard size needs a folder as the target, and {target} is a file.")
    return chosen, not is_file


def _bytes(size: int | str | None) -> int:
    from pydantic import ByteSize, TypeAdapter

    try:
        if number := TypeAdapter(ByteSize).validate_python(SHARD_SIZE if size is None else size):
            return max(1, int(number))
    except ValueError:
        pass
    raise UsageError(f"The shard size cannot be {size!r}. Give bytes, or text such as '500MB'.")


def _is_data(name: str) -> bool:
    """Whether a reader of the folder could take a file for one of the shards."""
    return name.rpartition(".")[2].lower() in WRITERS and "/." not in f"/{name}"


def _temporary_files(folder: Folder, name: str) -> list[str]:
    """What a killed export left beside its file."""
    found = glob.glob(f"{glob.escape(name)}.*.tmp", root_dir=folder.url) if folder.is_local else []
    return [leftover for leftover in found if final_name(leftover) == name]


def _ours(folder: Folder, present: Mapping[str, Stat], receipts: Receipts) -> dict[str, Receipt]:
    files = {}
    for name, stat in present.items():
        if not (receipt := receipts.find(folder, name, stat)):
            raise UsageError(
                f"{folder.place(name)} was not exported by this job, or has been edited since. "
                "It was left as it is, and the dataset is safe. Move it, or choose another target."
            )
        files[name] = receipt
    return files


def _shares(tables: Iterable[pa.Table], rows: int, count: int) -> Iterator[Iterable[pa.Table]]:
    """The rows as `count` runs of nearly equal length, each to be used up before the next."""

    def numbered() -> Iterator[tuple[int, pa.Table]]:
        at = 0
        for table in tables:
            start = at
            while at < start + len(table):
                share = at * count // rows
                stop = min(start + len(table), -(-(share + 1) * rows // count))
                yield share, table.slice(at - start, stop - at)
                at = stop

    if not rows:
        yield ()
    for _, group in groupby(numbered(), lambda pair: pair[0]):
        yield (table for _, table in group)


def _draft(name: str) -> str:
    above, slash, file = name.rpartition("/")
    return f"{above}{slash}.{file}.draft"


def _swap_shards(folder: Folder, old: Sequence[str], new: Sequence[str]) -> None:
    folder.delete(old)
    folder.each(lambda name: folder.copy(folder, _draft(name), name), new)
    folder.delete([_draft(name) for name in new])

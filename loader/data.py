"""Opening a loader's sources. Once open, the rows never change: an overwritten file is an error."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice, product
from typing import Any

import pyarrow as pa

from prefect_chunks.loader import convert, mapped
from prefect_chunks.loader.cache import Cache, Entry, Need
from prefect_chunks.loader.gather import Rows
from prefect_chunks.loader.mapped import SavedFile
from prefect_chunks.sources.listing import is_paths, list_inputs, paths_of
from prefect_chunks.sources.model import Input
from prefect_chunks.sources.splits import OPTION, by_name
from prefect_chunks.storage.access import chooser, is_export, options_for
from prefect_chunks.storage.checksums import digest, read_cache
from prefect_chunks.storage.columns.notes import MARK
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.columns.tables import as_table, conform, with_ranges, without_hidden
from prefect_chunks.storage.errors import NotPublishedError, SourceError, UsageError
from prefect_chunks.storage.folder import Folder, Url, open_folder
from prefect_chunks.storage.loading import checked_path
from prefect_chunks.storage.names import STATE
from prefect_chunks.storage.parts import inspect_part
from prefect_chunks.storage.splits import choose
from prefect_chunks.storage.versions import STAMPS, File, kept_numbers, read_manifest

_MOST_COMBINATIONS = 10_000


@dataclass
class DataFile:
    """Consecutive rows: the path of one of our Arrow streams, a `SavedFile`, a table or a `Dataset`."""

    held: Any
    label: str
    hidden: Collection[str] = ()
    """Columns that are delivered only if asked for: those that a format hides, or a split's name."""

    def table(self) -> pa.Table:
        if isinstance(self.held, SavedFile):
            return self.held.table()
        if not isinstance(self.held, str):
            return self.held if isinstance(self.held, pa.Table) else as_table(self.held)
        try:
            return mapped.read_table(self.held)
        except FileNotFoundError:
            raise NotPublishedError(
                f"{self.held} was deleted after the loader opened {self.label}, and this process "
                "needs to open it again. Raise keep_versions, or start workers with 'fork'."
            ) from None


@dataclass
class Data:
    """Open sources. Pickling this carries the names of files, not their rows."""

    sources: list[list[DataFile]] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    """Of the published datasets among the sources, in order."""
    published: list[tuple[int, Url, str | None]] = field(default_factory=list, repr=False)
    """For each of those, its place in `contents`, its URL, and the split that is read of it."""
    sizes: tuple[int, ...] = ()
    schema: pa.Schema = field(default_factory=lambda: pa.schema([]))

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.contents)[:16]

    @cached_property
    def rows(self) -> Rows:
        tables = [block.table() for blocks in self.sources for block in blocks]
        return Rows([conform(table, self.schema) for table in tables if len(table)], self.schema)

    def require_unchanged(self) -> None:
        for block in chain.from_iterable(self.sources):
            if isinstance(block.held, SavedFile):
                block.held.require_unchanged()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}


def sources_in(source: Any) -> list[Any]:
    """A list of paths, tables or lists is several sources. Any other list holds rows."""

    def is_source(entry: Any) -> bool:
        return isinstance(entry, str | os.PathLike | range | list) or hasattr(entry, "shape")

    several = isinstance(source, list | tuple) and source and all(map(is_source, source))
    return list(source) if several else [source]


def _leaves(source: Any) -> list[Any]:
    entries = sources_in(source)
    return entries if entries[0] is source else [x for entry in entries for x in _leaves(entry)]


@dataclass
class Opener:
    """What the user said about the data. It can be opened again at other versions."""

    sources: list[Any]
    columns: Sequence[str] | None
    format: str | None
    read_options: Mapping[str, Any] | None
    storage_options: Mapping[str, Any] | None = field(repr=False)
    cache: Cache
    split: str | None
    batch_format: str
    whole: str = "train"
    """The split that a source without splits counts as."""

    def open(self, versions: Sequence[int] = ()) -> Data:
        """Open each published dataset at the next of `versions`, or else at its current one."""
        data, wanted = Data(), iter(versions)
        data.sources = [list(self._source(source, wanted, data)) for source in self.sources]
        self._unify(data)
        return data

    def kept_versions(self, data: Data, versions: Sequence[int], fingerprint: str) -> Sequence[int]:
        """`versions`, or in place of deleted ones any others, such as rollbacks, with the same rows.

        `fingerprint` is that of all sources at `versions`. Only manifests are read.
        """
        choices = []
        for (at, url, split), version in zip(data.published, versions, strict=False):
            folder = self._folder(url)
            kept = [read_manifest(folder, number) for number in kept_numbers(folder)]
            kept = [manifest for manifest in kept if manifest.version == version] or kept
            choices.append([(at, m if split is None else m.only(split)) for m in kept])
        for chosen in islice(product(*choices), _MOST_COMBINATIONS):
            contents = dict(enumerate(data.contents)) | {at: m.fingerprint for at, m in chosen}
            if Data(contents=list(contents.values())).fingerprint == fingerprint:
                return [manifest.version for _, manifest in chosen]
        return versions

    def _source(self, source: Any, versions: Iterator[int], data: Data) -> Iterator[DataFile]:
        for kind, entries in groupby(_leaves(source), self._kind):
            if kind == "files":
                yield from self._files(self._inputs(list(entries)), data)
                continue
            for entry in entries:
                if kind == "published":
                    yield from self._published(entry, next(versions, None), data)
                elif isinstance(entry, Mapping):
                    parts = by_name(entry)
                    only = next(iter(parts)) if len(parts) == 1 else None
                    name = choose(parts, self.split or only, f"The {type(entry).__name__}")
                    opener = replace(self, split=name, whole=name)
                    yield from opener._source(parts[name], versions, data)
                else:
                    yield from self._shown(entry, data)

    @cached_property
    def _paths(self) -> list[Url]:
        return [
            path for source in self.sources for entry in _leaves(source) for path in paths_of(entry)
        ]

    def _folder(self, url: Url) -> Folder:
        return open_folder(url, options_for(url, self.storage_options, sources=self._paths))

    def _kind(self, entry: Any) -> str:
        if not is_paths(entry):
            return "memory"
        if os.fspath(entry).startswith("zip://"):
            return "files"
        folder = self._folder(entry)
        if folder.is_local and not os.path.isdir(folder.url):
            return "files"
        if folder.url.startswith("http") or is_export(entry):
            return "files"
        return "published" if folder.stat(STATE) and folder.sub("_versions").list() else "files"

    def _inputs(self, source: Any) -> list[Input]:
        inputs = list_inputs(
            source,
            format=self.format,
            read_options=self.read_options,
            options_of=chooser(self.storage_options, (), self._paths),
            exclude=[self.cache.folder.url],
            batch_format=self.batch_format,
        )
        split = choose([own.split for own in inputs], self.split, "The source", self.whole)
        return [own for own in inputs if own.split == split]

    def _blocks(self, needs: Sequence[Need], data: Data) -> Iterator[DataFile]:
        for entry, need in zip(self.cache.entries(needs), needs, strict=True):
            data.contents += entry.contents
            yield from (DataFile(self.cache.folder.path(name), need.label) for name in entry.names)

    def _cached(self, inputs: Sequence[Input], data: Data) -> Iterator[DataFile]:
        return self._blocks(convert.needs(inputs, self.cache), data)

    def _files(self, inputs: Sequence[Input], data: Data) -> Iterator[DataFile]:
        pairs = [(source, mapped.saved_file(source)) for source in inputs]
        for in_place, group in groupby(pairs, lambda pair: pair[1] is not None):
            sources, files = zip(*group, strict=True)
            if not in_place:
                yield from self._cached(sources, data)
                continue
            entries = self.cache.entries(list(map(mapped.need, sources)))
            for source, file, entry in zip(sources, files, entries, strict=True):
                data.contents += entry.contents
                yield DataFile(file, source.place)

    def _shown(self, value: Any, data: Data) -> list[DataFile]:
        """A state names a `Dataset` by all its columns, so hiding some does not invalidate it."""
        hidden: set[str] = set()
        if hasattr(value, "select_columns") and hasattr(value, "format"):
            hidden = set(value.column_names) - set(without_hidden(value).column_names)
            if hidden and (format := value.format)["type"] != "custom":
                value = value.with_format(format["type"], **format["format_kwargs"])
        blocks = self._in_memory(self._inputs(value)[0], data)
        return [replace(block, hidden=hidden) for block in blocks]

    def _in_memory(self, source: Input, data: Data) -> Iterator[DataFile]:
        value = source.value
        # A `Dataset` after `shuffle` or `select` may hold its rows in another order than its table.
        is_arrow = isinstance(value, pa.Table) or getattr(value, "_indices", True) is None
        if not is_arrow and source.size > convert.FILE_BYTES:
            yield from self._cached([source], data)
            return
        pieces = convert.pieces_of(source)
        data.contents += convert.contents(pieces)
        yield DataFile(value if is_arrow else convert.table_of_pieces(pieces), source.place)

    def _published(self, url: Url, version: int | None, data: Data) -> Iterator[DataFile]:
        folder = self._folder(url)
        manifest = read_manifest(folder, version)
        label, hidden, split = str(folder), set(), None
        if (self.read_options or {}).get(OPTION, True):
            split = choose(manifest.splits, self.split, label, self.whole)
            manifest, hidden = manifest.only(split), {MARK} if split else set()
        else:
            choose([], self.split, label, self.whole)
        files = [file.shown for file in manifest.files]
        data.published.append((len(data.contents), url, split))
        data.contents.append(manifest.fingerprint)
        data.versions.append(manifest.version)
        if folder.is_local:
            stamps = read_cache(folder, STAMPS, dict[str, str]) or {}
            return (DataFile(checked_path(folder, file, stamps), label, hidden) for file in files)

        def download(file: File, scratch: Folder) -> Entry:
            if not inspect_part(self.cache.folder, file.name, file.part).intact:
                self.cache.folder.delete([file.name])
                checked_path(folder, file, {}, self.cache.folder)
            return Entry([file.name])

        needs = [Need(digest(f.name), label, partial(download, f)) for f in files]
        return (replace(block, hidden=hidden) for block in self._blocks(needs, data))

    def _unify(self, data: Data) -> None:
        """Choose the columns, and give every block the one schema that holds all their values."""
        blocks = [block for own in data.sources for block in own]
        tables = [block.table() for block in blocks]
        lengths = map(len, tables)
        data.sizes = tuple(sum(next(lengths) for _ in own) for own in data.sources)
        present = list(dict.fromkeys(name for table in tables for name in table.column_names))
        pairs = zip(blocks, tables, strict=True)
        shown = {name for b, table in pairs for name in table.column_names if name not in b.hidden}
        names = [n for n in present if n in shown] if self.columns is None else list(self.columns)
        if not sum(data.sizes) or not present:
            where = blocks[0].label if blocks else "The source"
            raise SourceError(f"{where} holds no rows, so there is nothing to deliver.")
        if not names or len(set(names) & set(present)) < len(names):
            raise UsageError(f"columns={names} must name some of {present}, each once.")
        tables = [table.select([n for n in names if n in table.schema.names]) for table in tables]
        joiner, differ = Joiner(), any(table.schema != tables[0].schema for table in tables)
        for block, table in zip(blocks, tables, strict=True):
            noted = isinstance(block.held, str) or not differ
            joiner.add((table if noted else with_ranges(table)).schema, block.label)
        joined = joiner.schema
        data.schema = schema = pa.schema(map(joined.field, names), joined.metadata)
        for index, (block, table) in enumerate(zip(blocks, tables, strict=True)):
            if isinstance(block.held, str | SavedFile) and len(table) and table.schema != schema:
                block.held = self._widened(block, table, schema)
                tables[index] = block.table()
        data.rows = Rows([conform(table, schema) for table in tables if len(table)], schema)

    def _widened(self, block: DataFile, table: pa.Table, schema: pa.Schema) -> str:
        """A copy in the cache, because widening in memory would grow with the dataset."""
        name = os.path.basename(block.held) if isinstance(block.held, str) else repr(block.held)
        key = digest(name, schema.serialize().to_pybytes())
        batches = (conform(pa.table(batch), schema) for batch in table.to_batches())
        need = Need(
            key, block.label, lambda _: Entry([self.cache.store(key, lambda: (schema, batches))])
        )
        return self.cache.folder.path(self.cache.entries([need])[0].names[0])

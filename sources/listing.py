"""From what the user gave as a source to its inputs, in order."""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from prefect_chunks.sources import names, partitions, splits
from prefect_chunks.sources.archives import Archive
from prefect_chunks.sources.model import Input
from prefect_chunks.sources.walk import MAGIC, Tree, natural
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import NoFilesError, SourceError, UsageError
from prefect_chunks.storage.folder import Folder, Stat, Url, open_folder, open_parent
from prefect_chunks.storage.redact import redact, secrets_in

# A file written this recently could be written again within one tick of the filesystem's clock.
_SETTLED_NS = 2_000_000_000
_USUAL_COMPRESSION = 4
# Raised when a format's files may read differently, so that their cached pieces are not trusted.
_REVISIONS = {"csv": 1, "tsv": 1, "parquet": 1, "arrow": 1}
_ZIP_URL = re.compile(r"zip://(.*?)::(.+)", re.DOTALL)
_QUERY = re.compile(r"^(https?://[^?#]*).*", re.DOTALL)


class _File(NamedTuple):
    folder: Folder
    name: str
    stat: Stat
    place: str
    label: str | None
    """None for a file that was named on its own."""
    root: str
    """The folder that its entry of the source stands for, or else the folder that holds it."""
    split: str = ""
    is_marked: bool = False

    def as_found_in(self, tree: Tree) -> _File:
        """With the split that its saved dataset gives it."""
        split = tree.splits.get(self.name)
        return self._replace(split=split, is_marked=self.name in tree.marked) if split else self


_Described = tuple[_File, str, str]
"""A file, its format and its compression."""


def is_paths(source: Any) -> bool:
    """Whether a source names files, as opposed to holding rows."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def paths_of(source: Any) -> list[Any]:
    """The paths that a source names, also for its splits. Empty if it holds rows."""
    if isinstance(source, Mapping):
        return [path for own in source.values() for path in paths_of(own)]
    if not is_paths(source):
        return []
    return list(source) if isinstance(source, list | tuple) else [source]


def list_inputs(
    source: Any,
    *,
    format: str | None = None,
    read_options: Mapping[str, Any] | None = None,
    options_of: Callable[[Url], Mapping[str, Any]] = lambda _: {},
    exclude: Sequence[str] = (),
    limit: int | None = None,
    batch_format: str | None = None,
    missing_ok: bool = False,
) -> list[Input]:
    """The inputs of a source, leaving out the files at or below the URLs in `exclude`.

    `options_of` gives the storage options for an entry of the source. A stream, such as a
    generator, is used up by this call, but read no further than `limit` rows. The inputs of each
    split stand together.

    Raises:
        SourceError: An entry matches nothing, unless `missing_ok`, or a file's format is unknown.
        UsageError: `format` or `read_options` cannot work.
    """
    names.require_format(format)
    given = dict(read_options or {})
    if not isinstance(finds_splits := given.pop(splits.OPTION, True), bool):
        raise UsageError(f"read_options[{splits.OPTION!r}] is True or False, not {finds_splits!r}.")

    def inputs_of(part: Any) -> list[Input]:
        part = peeked(part) if isinstance(part, Iterator) else part
        if not is_paths(part):
            from prefect_chunks.sources import memory  # It loads Arrow, which files do not need.

            return [memory.as_input(part, limit, batch_format)]
        own = [_real(open_folder(url)) for url in exclude]
        entries = []
        for entry in paths_of(part):
            try:
                entries.append(_entry_files(entry, options_of, own, format))
            except NoFilesError:
                if not missing_ok:
                    raise
        described = (_with_formats(files, format) for files in entries)
        files = [file for some in described for file in _with_splits(some, finds_splits)]
        return splits.in_order(_file_inputs(files, dict(given), finds_splits)) if files else []

    if not isinstance(source, Mapping):
        return inputs_of(source)
    parts = splits.by_name(source)
    if len(set(map(is_paths, parts.values()))) > 1:
        raise SourceError("Some splits are paths and others are rows. Give all in the same way.")
    return splits.in_order(
        [i for n, part in parts.items() for i in splits.only(inputs_of(part), n)]
    )


def _with_splits(files: list[_Described], wanted: bool) -> list[_Described]:
    """The files of one entry, each with the split that its saved dataset or its path gives it."""
    if not wanted:
        return [(f._replace(split="", is_marked=False), kind, packed) for f, kind, packed in files]
    if any(file.split for file, _, _ in files):
        return files
    data = [entry for entry in files if not names.is_description(entry[0].place)] or files
    found = splits.of_paths([file.label or "" for file, _, _ in data])
    # Among documents, such as a project's, some names hold "test" or "dev" by chance.
    if not any(found) or (data[0][1] in names.DOCUMENTS and not all(found)):
        return files
    return [
        (file._replace(split=split), kind, compression)
        for (file, kind, compression), split in zip(data, found, strict=True)
    ]


def _file_inputs(files: list[_Described], given: dict[str, Any], finds_splits: bool) -> list[Input]:
    asked = given.pop(partitions.OPTION, {})
    options = names.options_by_format(given, {kind for _, kind, _ in files})
    columns, notices = partitions.of_files(_partition_folders(files), asked)
    if finds_splits and not any(f.split or kind in names.DOCUMENTS for f, kind, _ in files):
        above = _shared_depth(list({file.root for file, _, _ in files}))
        notices += splits.merging_notice([f.place.split("/", above)[-1] for f, _, _ in files])
    depth = _shared_depth([file.root for file, _, _ in files if file.label is None])
    inputs, now = [], time.time_ns()
    for (file, kind, compression), own_columns in zip(files, columns, strict=True):
        label = file.label or "/".join(file.place.split("/")[depth:])
        identity = ""
        if file.stat.stamp and now - file.stat.changed_ns > _SETTLED_NS:
            address = os.fsencode(file.folder.path(file.name))
            revision = [_REVISIONS[kind]] if kind in _REVISIONS else []
            reading = (kind, options[kind], *revision, *own_columns)
            identity = digest(address, label, file.stat, *reading)
        inputs.append(
            Input(
                kind,
                file.place,
                file.stat.size * (_USUAL_COMPRESSION if compression else 1),
                identity,
                file.folder,
                file.name,
                label,
                options[kind],
                compression=compression,
                partitions=own_columns,
                notices=notices,
                split=file.split,
                is_marked=file.is_marked,
                is_listed=file.label is None,
            )
        )
    return inputs


def peeked(source: Iterator[Any]) -> Any:
    """A list if it yields paths, as `Path.glob` does, and else a generator of the same rows."""
    if not (first := list(islice(source, 1))):
        raise UsageError(
            f"The source is a {type(source).__name__} that is empty or has already been read, as "
            "Prefect does to a flow's parameters. Nothing was changed. Create it inside the flow, "
            "or pass a list."
        )
    return [*first, *source] if is_paths(first) else (row for row in chain(first, source))


def _shared_depth(folders: Sequence[str]) -> int:
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _partition_folders(files: list[_Described]) -> list[list[str] | None]:
    """The folders between the source and each file. None for a document, which has its `path`."""
    depth = _shared_depth(list({file.root for file, _, _ in files}))
    return [
        None if kind in names.DOCUMENTS else file.place.split("/")[depth:-1]
        for file, kind, _ in files
    ]


def _real(folder: Folder) -> str:
    return os.path.realpath(folder.url) if folder.is_local else folder.url.rstrip("/")


def _shown(folder: Folder) -> str:
    return _printable(redact(_QUERY.sub(r"\1", folder.url), secrets_in(folder.options)))


def _printable(name: str) -> str:
    """A file name as text, even if its bytes are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _entry_files(
    entry: Url,
    options_of: Callable[[Url], Mapping[str, Any]],
    own: Sequence[str],
    format: str | None,
) -> list[_File]:
    """The files of an entry, in which a zip archive stands for its members."""
    if url := _ZIP_URL.fullmatch(os.fspath(entry)):
        archives = _files(url[2], options_of(url[2]), own)
        return [member for file in archives for member in _members(file, url[1])]
    found: list[_File] = []
    for file in _files(entry, options_of(entry), own):
        is_archive = format != "bytes" and file.place.lower().endswith(".zip")
        found += _members(file, "") if is_archive else [file]
    return found


def _members(file: _File, pattern: str) -> list[_File]:
    archive = Archive.of(file.folder, file.name, file.stat, file.place)
    tree, parts = Tree(archive, ()), [part for part in pattern.split("/") if part]
    tree.fetch_whole("")
    if not (found := dict(tree.matches(parts) if parts else tree.files())):
        raise SourceError(f"The archive {file.place} has no file that matches {pattern or '*'}.")
    above, root = (f"{file.label}/", file.root) if file.label else ("", file.place)
    return [
        _File(
            archive.only(name), name, found[name], f"{file.place}/{name}", above + name, root
        ).as_found_in(tree)
        for name in (sorted(found, key=natural) if "**" in parts[:-1] else found)
    ]


def _files(entry: Url, options: Mapping[str, Any] | None, own: Sequence[str]) -> list[_File]:
    whole = open_folder(entry, options)
    if any(f"{_real(whole)}/".startswith(f"{url}/") for url in own):
        raise SourceError(
            f"The source {_shown(whole)} is part of this job's own output. Choose another output."
        )
    parent, name = open_parent(entry, options)
    is_bucket = re.fullmatch(r"s3://[^/]*", whole.url)
    if name and not is_bucket and (stat := parent.stat(name)):
        return [_File(parent, name, stat, _shown(whole), None, _shown(whole).rpartition("/")[0])]
    tree, pattern = _split(whole, own)
    tree.refuse_part_of_table()
    found = dict(tree.matches(pattern) if pattern else tree.files())
    if not found:
        raise NoFilesError(
            f"The source {_shown(whole)} matches no file. Check the path. Hidden files do not "
            "count, nor does a job's output unless it is named itself."
        )
    order = sorted(found, key=natural) if "**" in pattern[:-1] else list(found)
    base = _shown(tree.root).removesuffix("/")
    return [
        _File(tree.root, name, found[name], f"{base}/{label}", label, base).as_found_in(tree)
        for name, label in zip(order, map(_printable, order), strict=True)
    ]


def _split(whole: Folder, own: Sequence[str]) -> tuple[Tree, list[str]]:
    """The fixed start of a path, and the rest if that is a pattern. A name that exists is fixed."""
    parts = _QUERY.sub(r"\1", whole.url).rstrip("/").split("/")
    for index, part in enumerate(parts):
        if MAGIC.search(part):
            start = "/".join(parts[:index])
            start += "" if parts[index - 1] else "/"
            tree = Tree(type(whole)(start, whole.options), own)
            if "*" in part or part not in tree.children(""):
                return tree, parts[index:]
    return Tree(whole, own), []


def _with_formats(files: list[_File], format: str | None) -> list[_Described]:
    """The files of one entry that hold rows, each with its format and its compression."""
    described = [(file, *names.describe(file.place)) for file in files]
    described = [(file, format or kind, compression) for file, kind, compression in described]
    data = [entry for entry in described if not names.is_description(entry[0].place)]
    tables = [file for file, kind, _ in data if kind and kind not in names.DOCUMENTS]
    if tables:
        described = data
        if documents := [file for file, kind, _ in data if kind in names.DOCUMENTS]:
            raise SourceError(
                f"The source holds both records, such as {tables[0].place}, and documents, such "
                f"as {documents[0].place}. Choose with a pattern such as "
                f"'**/*.{tables[0].place.rpartition('.')[2]}', or read every file as a document "
                "with format='text' or format='bytes'."
            )
    if unknown := [file for file, kind, _ in described if not kind]:
        raise SourceError(
            f"The name of {unknown[0].place} does not tell its format. Leave it out with a "
            f"pattern, or pass format= with one of {', '.join(names.EXTENSIONS)}."
        )
    return [(file, str(kind), compression) for file, kind, compression in described]

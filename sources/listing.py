"""From what the user gave as a source to its inputs, in order."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from prefect_chunks.sources import memory, names
from prefect_chunks.sources.model import Input
from prefect_chunks.sources.walk import MAGIC, Tree, natural
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder, Stat, Url, open_folder, open_parent
from prefect_chunks.storage.redact import redact, secrets_in
from prefect_chunks.storage.sealed import digest

# A file written this recently could be written again within one tick of the filesystem's clock.
_SETTLED_NS = 2_000_000_000
_USUAL_COMPRESSION = 4
_QUERY = re.compile(r"^(https?://[^?#]*).*", re.DOTALL)


class _File(NamedTuple):
    folder: Folder
    name: str
    stat: Stat
    place: str
    label: str | None
    """None for a file that was named on its own."""


def is_paths(source: Any) -> bool:
    """Whether a source names files, as opposed to holding rows."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def list_inputs(
    source: Any,
    *,
    format: str | None = None,
    read_options: Mapping[str, Any] | None = None,
    options_of: Callable[[Url], Mapping[str, Any]] = lambda _: {},
    exclude: Sequence[str] = (),
) -> list[Input]:
    """The inputs of a source, leaving out the files at or below the URLs in `exclude`.

    `options_of` gives the storage options for an entry of the source.

    Raises:
        SourceError: An entry matches nothing, or a file's format is unknown.
        UsageError: `format` or `read_options` cannot work.
    """
    names.require_format(format)
    if not is_paths(source):
        return [memory.as_input(source)]
    own = [_real(open_folder(url)) for url in exclude]
    files = [
        chosen
        for entry in (source if isinstance(source, list | tuple) else [source])
        for chosen in _with_formats(_files(entry, options_of(entry), own), format)
    ]
    options = names.options_by_format(read_options or {}, {kind for _, kind, _ in files})
    parents = [file.place.split("/")[:-1] for file, _, _ in files if file.label is None]
    depth, now = len(os.path.commonprefix(parents)), time.time_ns()  # noqa: RUF071
    inputs = []
    for (folder, name, stat, place, label), kind, compression in files:
        label = label or "/".join(place.split("/")[depth:])
        identity = ""
        if stat.stamp and now - stat.changed_ns > _SETTLED_NS:
            address = os.fsencode(folder.path(name))
            identity = digest(address, label, stat, kind, options[kind])
        size = stat.size * (_USUAL_COMPRESSION if compression else 1)
        inputs.append(
            Input(
                kind, place, size, identity, folder, name, label, options[kind], None, compression
            )
        )
    return inputs


def _real(folder: Folder) -> str:
    return os.path.realpath(folder.url) if folder.is_local else folder.url.rstrip("/")


def _shown(folder: Folder) -> str:
    return _printable(redact(_QUERY.sub(r"\1", folder.url), secrets_in(folder.options)))


def _printable(name: str) -> str:
    """A file name as text, even if its bytes are not UTF-8."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _files(entry: Url, options: Mapping[str, Any] | None, own: Sequence[str]) -> list[_File]:
    whole = open_folder(entry, options)
    if any(f"{_real(whole)}/".startswith(f"{url}/") for url in own):
        raise SourceError(
            f"The source {_shown(whole)} is part of this job's own output. Choose another output."
        )
    parent, name = open_parent(entry, options)
    is_bucket = re.fullmatch(r"s3://[^/]*", whole.url)
    if name and not is_bucket and (stat := parent.stat(name)):
        return [_File(parent, name, stat, _shown(whole), None)]
    tree, pattern = _split(whole, own)
    found = dict(tree.matches(pattern) if pattern else tree.files())
    if not found:
        raise SourceError(
            f"The source {_shown(whole)} matches no file. Check the path. Hidden files and this "
            "job's own files do not count."
        )
    order = sorted(found, key=natural) if "**" in pattern[:-1] else list(found)
    base = _shown(tree.root).removesuffix("/")
    return [
        _File(tree.root, name, found[name], f"{base}/{label}", label)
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


def _with_formats(files: list[_File], format: str | None) -> list[tuple[_File, str, str]]:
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

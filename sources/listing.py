"""From what the user gave as a source to its inputs, in order."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from prefect_chunks.sources import memory
from prefect_chunks.sources.formats import EXTENSIONS
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder, open_parent
from prefect_chunks.storage.sealed import digest

# A file written this recently could be written again within one tick of the filesystem's clock.
_SETTLED_NS = 2_000_000_000


def is_paths(source: Any) -> bool:
    """Whether a source names files, as opposed to holding rows."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    return all(isinstance(entry, str | os.PathLike) for entry in entries)


def list_inputs(
    source: Any,
    *,
    format: str | None = None,
    read_options: Mapping[str, Any] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    exclude: Sequence[str] = (),
) -> list[Input]:
    """The inputs of a source, leaving out the files at or below the URLs in `exclude`."""
    if not is_paths(source):
        return [memory.as_input(source)]
    inputs = []
    for entry in source if isinstance(source, list | tuple) else [source]:
        folder, name = open_parent(entry, storage_options)
        if stat := folder.stat(name):
            found = {name: stat}
        else:
            folder = open_folder(entry, storage_options)
            found = folder.list()
        if not found:
            raise SourceError(f"The source {folder} matches no file.")
        for name in sorted(found, key=_natural):
            stat = found[name]
            kind = format or next(k for k, ends in EXTENSIONS.items() if name.endswith(ends))
            settled = stat.stamp and time.time_ns() - stat.changed_ns > _SETTLED_NS
            place, options = folder.place(name), dict(read_options or {})
            identity = digest(place, name, stat, kind, options) if settled else ""
            inputs.append(Input(kind, place, stat.size, identity, folder, name, name, options))
    return inputs


def _natural(name: str) -> list[Any]:
    return [int(p) if i % 2 else p for i, p in enumerate(re.split(r"([0-9]+)", name))]

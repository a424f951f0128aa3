"""Columns from folder names such as `lang=de`, as Hive, Spark, pandas and DuckDB write them.

A column has one type over the whole source. Where a file stores the column too, its values win.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import unquote

import msgspec

from prefect_chunks.sources.model import Partition
from prefect_chunks.storage.errors import SourceError, UsageError

OPTION = "partition_types"
_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DIGITS = re.compile(r"-?[0-9]{1,18}")


def _texts(folders: Sequence[str]) -> dict[str, str | None]:
    parts = (folder.partition("=") for folder in folders)
    return {
        unquote(name): None if text == _NULL else unquote(text)
        for name, equals, text in parts
        if name and equals
    }


def of_files(
    folders: Sequence[Sequence[str] | None], asked: Any
) -> tuple[list[tuple[Partition, ...]], tuple[str, ...]]:
    """The partitions of each file, given the folders above it or None if it takes none; and notices."""
    found = [_texts(own or ()) for own in folders]
    names = list(dict.fromkeys(name for texts in found for name in texts))
    types, notices = _asked_types(asked, names), []
    for name in names:
        texts = sorted({text for own in found if (text := own.get(name)) is not None})
        odd = [text for text in texts if not _INTEGER.fullmatch(text)]
        if types.get(name) == "int64" and (bad := [t for t in odd if not _DIGITS.fullmatch(t)]):
            raise SourceError(f"The folder {name}={bad[0]} does not fit the int64 of {OPTION}.")
        if name not in types and 0 < len(odd) < len(texts):
            notices.append(
                f"The partition column {name!r} is read as text in every file, because of the "
                f"folder {name}={odd[0]}. To settle its type, pass read_options="
                f"{ {OPTION: {name: 'string'}} }, or 'int64'."
            )
        types.setdefault(name, "string" if odd else "int64" if texts else "null")

    def partition(name: str, text: str | None) -> Partition:
        return Partition(name, types[name], int(text) if text and types[name] == "int64" else text)

    columns = [
        () if own is None else tuple(partition(name, texts.get(name)) for name in names)
        for own, texts in zip(folders, found, strict=True)
    ]
    return columns, tuple(notices)


def _asked_types(asked: Any, names: list[str]) -> dict[str, str]:
    try:
        types: dict[str, str] = msgspec.convert(asked, dict[str, Literal["string", "int64"]])
    except msgspec.ValidationError as error:
        raise UsageError(f"read_options[{OPTION!r}] cannot be {asked!r}: {error}.") from None
    for name in types.keys() - set(names):
        raise UsageError(f"{OPTION} names {name!r}, but the source's partitions are {names}.")
    return types

"""Columns from folder names such as `lang=de`, as Hive, Spark, pandas and DuckDB write them.

A column has one type over the whole source. Where a file stores the column too, its values win.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import xxhash

from prefect_chunks.sources.model import Partition
from prefect_chunks.sources.records import Columns, Malformed, Parsed, Records, Row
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


def applied(records: Records, partitions: Sequence[Partition]) -> Records:
    """The records with the columns of their file's partitions."""
    stored = records.schema.names if partitions and records.schema is not None else ()
    if not (partitions := [own for own in partitions if own.name not in stored]):
        return records
    if isinstance(records, Columns):
        for partition in partitions:
            records = records.with_column(partition.name, _array(partition, len(records)))
        return records
    return (_PartitionedObjects if isinstance(records, Parsed) else _Partitioned)(
        records, partitions
    )


def _array(partition: Partition, rows: int) -> pa.Array:
    return pa.repeat(pa.scalar(partition.value, pa.type_for_alias(partition.type)), rows)


class _Partitioned(Records):
    """Records that are parsed on demand, and get their partitions then."""

    def __init__(self, stored: Records, partitions: Sequence[Partition]) -> None:
        Records.__init__(self, len(stored), stored.place)
        self._stored, self._partitions = stored, partitions
        self.added = tuple(partition.name for partition in partitions)
        if stored.schema is not None:
            fields = [pa.field(own.name, own.type) for own in partitions]
            self.schema = pa.schema([*stored.schema, *fields])

    def slice(self, start: int, stop: int) -> Any:
        return type(self)(self._stored.slice(start, stop), self._partitions)

    def without_added(self) -> Records:
        return self._stored

    def rows(self) -> list[Row | Malformed]:
        rows = self._stored.rows()
        for row in rows:
            if not isinstance(row, Malformed):
                for name, _, value in self._partitions:
                    row.setdefault(name, value)
        return rows

    def as_table(self) -> pa.Table | None:
        table = self._stored.as_table()
        if table is None or set(self.added) & set(table.column_names):
            return None  # Only the rows tell which of them have a value of their own.
        for partition in self._partitions:
            table = table.append_column(partition.name, _array(partition, self.count))
        return table

    def key(self) -> bytes:
        return xxhash.xxh3_128_digest(self._stored.key() + msgspec.json.encode(self._partitions))


class _PartitionedObjects(_Partitioned, Parsed):
    """Still `Parsed`, which tells callers that the rows may hold any Python object."""

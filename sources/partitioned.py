"""Records with the columns that their file's partitions add."""

from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa
import xxhash

from prefect_chunks.sources.model import Partition
from prefect_chunks.sources.records import Columns, Malformed, Parsed, Records, Row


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

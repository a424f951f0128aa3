"""Splits in an output. No chunk and no data file holds rows of two, and each row names its own.

So `datasets.load_from_disk`, which knows one table for each `state.json`, gives marked rows, and
all splits are still committed at once. Our own readers choose files, and leave the mark out.
"""

from collections.abc import Collection

import msgspec
import pyarrow as pa

from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.notes import MARK
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.names import USUAL as USUAL
from prefect_chunks.storage.parts import Section


def marked(section: Section, table: pa.Table, split: str) -> tuple[Section, pa.Table]:
    """A chunk of the output with the name of its split, if it has one, in its section and rows."""
    if not split:
        return section, table
    if MARK in table.column_names:
        raise UsageError(
            f"The rows have a column {MARK!r}, where a job with splits names each row's split. "
            "Finished calls are kept. Rename it, or leave it out with remove_columns."
        )
    mark = pa.field(MARK, pa.string()), pa.repeat(split, table.num_rows)
    columns = [*zip(table.schema, table.columns, strict=True), mark]
    return msgspec.structs.replace(section, split=split), table_of(columns, table.num_rows)


def choose(splits: Collection[str], wanted: str | None, place: str, whole: str = "train") -> str:
    """The one of `splits` to read. Data without splits has only "", which `whole` also names."""
    names = list(filter(None, dict.fromkeys(splits)))
    if not names and wanted in (None, whole):
        return ""
    if wanted is not None and wanted in names:
        return str(wanted)
    if not names:
        raise UsageError(f"{place} has no splits, so it has no {wanted!r}. Leave split out.")
    problem = "which are not to be mixed" if wanted is None else f"but no {wanted!r}"
    raise UsageError(
        f"{place} has the splits {', '.join(names)}, {problem}. Name one, as in split={names[0]!r}."
    )

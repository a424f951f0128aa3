"""The appended rows of a new version: saying which code made them, and storing those that are new."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.execution.journal import new_name
from prefect_chunks.engine.planning.appending import Staying
from prefect_chunks.engine.planning.lineage import Lineage
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.storage.checksums import FORMAT, digest
from prefect_chunks.storage.columns.features import cast, cast_schema
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.columns.tables import concat, take
from prefect_chunks.storage.errors import SchemaConflictError
from prefect_chunks.storage.parallel import lots_of
from prefect_chunks.storage.parts import Recipe, Section, StoredChunk, content_of, write_content

_BYTES_A_CHUNK, _MOST_JOINED = 16 << 20, 1000


def notices(plan: Plan) -> Iterator[str]:
    if plan.appended is None:
        return
    yield from plan.appended.notices
    if older := sum(s.count for s in plan.appended.staying if not _is_todays(s.recipe, plan)):
        yield (
            f"{older:,} rows are from older code, or from before a refresh, and have no input to "
            "redo. They stay as they are. To compute them again, put their files back."
        )


def _is_todays(recipe: Recipe, plan: Plan) -> bool:
    return len(recipe) == len(plan.steps) and all(
        fingerprint == step.fingerprint and not step.changed(step.counted(reads))
        for (fingerprint, reads), step in zip(recipe, plan.steps, strict=True)
    )


def removed_columns(plan: Plan) -> set[str]:
    options = [plan.spec.options, *(step.options for step in plan.spec.steps)]
    return {name for own in options for name in own.remove_columns}


def with_appended_columns(plan: Plan, schema: pa.Schema) -> pa.Schema:
    """A schema that holds today's rows and the appended ones, before `features`.

    The appended ones lose the columns that are new in `remove_columns`, unless today's have them.
    """
    if not (plan.appended and plan.appended.staying):
        return schema
    features = plan.spec.options.features
    before = plan.history.removed
    removed = set() if before is None else removed_columns(plan) - {*before, *schema.names}
    # Appended rows have been through `features`, so they have no say in those columns' first types.
    earlier = [
        pa.schema(
            pa.field(field.name, pa.null()) if field.name in features else field
            for field in own.schema
            if field.name not in removed
        )
        for own in {s.shown[0].own_schema: s.shown[0] for s in plan.appended.staying}.values()
    ]
    joiner = Joiner(mixable=features)
    try:
        for own in [*earlier, schema]:
            label = "today's rows" if own is schema else "the rows whose input has gone"
            joiner.add(own, label)
    except SchemaConflictError as error:
        raise SchemaConflictError(
            f"{error} Nothing was published, and finished calls are kept."
        ) from None
    return joiner.schema


def store_appended(plan: Plan, schema: pa.Schema, token: str) -> list[StoredChunk]:
    """The appended chunks in order. New ones are written among the checkpoints."""
    head, features = plan.job.history.head, plan.spec.options.features
    if not (head and plan.appended):
        return []
    recast = features if head.features != digest(features) else {}

    def kind(staying: Staying) -> Any:
        keeps_columns = set(staying.shown[0].schema.names) <= set(schema.names)
        stays_whole = staying.rows is None and keeps_columns and not recast
        return stays_whole, staying.recipe, staying.shown[0].section.split

    chunks, prefix = [], plan.job.checkpoint_prefix("0" * 12, token)
    for (stays_whole, recipe, split), group in groupby(plan.appended.staying, kind):
        if stays_whole:
            chunks += [staying.shown[0] for staying in group]
            continue
        for lot in lots_of(group, _size, _BYTES_A_CHUNK, _MOST_JOINED):
            table, lineage = _read(lot, schema, recast)
            section = Section("", "", format=FORMAT, split=split, appended=recipe)
            name = new_name(f"{prefix}-{len(chunks)}", "arrow")
            content = content_of(section, table, lineage.encode())
            chunks.append(write_content(plan.job.checkpoints, name, content))
    return chunks


def _size(staying: Staying) -> int:
    return sum(saved.size for saved in staying.shown)


def _read(
    lot: Sequence[Staying], schema: pa.Schema, features: Mapping[str, Any]
) -> tuple[pa.Table, Lineage]:
    tables = []
    for staying in lot:
        rows = np.arange(staying.count) if staying.rows is None else staying.rows
        table = take(concat([saved.table() for saved in staying.shown]), rows)
        table = table.drop_columns([n for n in table.column_names if n not in schema.names])
        if features:
            table = cast(table, cast_schema(schema, features, True), features)
        tables.append(table)
    return concat(tables), Lineage.join([s.lineage or Lineage.read(s.shown[0]) for s in lot])

"""One attempt at one call: a row or a batch through each step of the transform.

These are coroutines so that the logic is written once. Outside an event loop, `invoke` blocks and
never suspends, and they run like plain functions.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.merging import NO_PARENT, merge_alike
from prefect_chunks.engine.transform.arguments import Decoders, batch_of_table, row_argument
from prefect_chunks.engine.transform.returns import Shape, from_batch_call, from_row_call
from prefect_chunks.engine.transform.steps import Step
from prefect_chunks.sources.records import Row

Invoke = Callable[[Step, Any], Awaitable[Any]]


async def apply_to_row(
    invoke: Invoke, steps: Sequence[Step], row: Row, decoders: Decoders
) -> tuple[list[Row], Shape]:
    argument = row_argument(row, decoders) if decoders else row
    before = row.copy()
    rows, shape = from_row_call(await invoke(steps[0], argument), argument, before)
    if len(steps) == 1:
        return rows, shape

    outputs: list[Row] = []
    kept: set[str] = set()
    for returned in rows:
        left = {
            k: v for k, v in before.items() if shape.dropped is not None and k not in shape.dropped
        }
        current = {**left, **returned}
        undecoded = {name: decode for name, decode in decoders.items() if name not in returned}
        later, last = await apply_to_row(invoke, steps[1:], dict(current), undecoded)
        base = {
            k: v for k, v in current.items() if last.dropped is not None and k not in last.dropped
        }
        outputs += [{**base, **added} for added in later]
        kept |= set(last.columns) - set(last.echoed)
    names = tuple(dict.fromkeys(name for output in outputs for name in output))
    return outputs, Shape(names, tuple(name for name in names if name not in kept), None)


async def apply_to_batch(
    invoke: Invoke,
    steps: Sequence[Step],
    argument: Any,
    rows: int,
    as_table: Callable[[], pa.Table],
    batch_format: str,
    remove: Collection[str],
) -> tuple[pa.Table, Shape]:
    """`as_table` gives the batch as it was before any step, and is needed only between steps."""
    inputs = None
    for step in steps:
        names = tuple(argument.column_names if batch_format == "arrow" else argument)
        table, shape = from_batch_call(await invoke(step, argument), argument, names, rows)
        if len(steps) == 1:
            return table, shape
        same = table.num_rows == rows
        parents = np.arange(rows) if same else np.full(table.num_rows, NO_PARENT)
        gone = [] if same else [name for name in remove if name not in shape.columns]
        inputs = merge_alike(as_table() if inputs is None else inputs, parents, table, shape, gone)
        argument, rows = batch_of_table(inputs, batch_format), inputs.num_rows
        if not rows:
            break
    assert inputs is not None
    kept, names = set(shape.columns) - set(shape.echoed), tuple(inputs.column_names)
    return inputs, Shape(names, tuple(name for name in names if name not in kept), None)

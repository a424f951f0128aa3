"""One attempt at one call: a row or a batch through each function of a step.

These are coroutines so that the logic is written once. Outside an event loop, `invoke` blocks and
never suspends, and they run like plain functions.
"""

from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.steps.arguments import Decoders, batch_of_table, decoded
from prefect_chunks.engine.steps.definition import Function
from prefect_chunks.engine.steps.merging import merge_alike
from prefect_chunks.engine.steps.returns import (
    MakeColumn,
    Returned,
    Snapshot,
    batch_before,
    copied,
    from_batch_call,
    from_row_call,
    storable,
    yielded,
)
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.columns.narrow import narrow_column, widened_table
from prefect_chunks.storage.errors import FinalError
from prefect_chunks.storage.ledger import Shape

Invoke = Callable[[Function, Sequence[Any], Snapshot], Awaitable[Any]]
"""Calls a function with positional arguments, and takes a snapshot of each row that it yields."""


@dataclass(frozen=True, repr=False)
class Application:
    """A step's built functions, and how to call them."""

    functions: Sequence[Function]
    options: Options
    invoke: Invoke
    make_column: MakeColumn
    remove: Collection[str]

    def _arguments(self, argument: Any, index: Any) -> list[Any]:
        names = self.options.input_columns
        try:
            arguments = [argument[name] for name in names] if names else [argument]
        except KeyError as error:
            raise FinalError(
                f"The step takes the column {error}, which this input lacks."
            ) from None
        return [*arguments, index] if self.options.with_indices else arguments

    async def to_row(self, row: Row, index: int, decoders: Decoders, at: int = 0) -> Returned:
        """The result of the functions from number `at` on."""
        is_last = at + 1 == len(self.functions)
        snapshot = storable if is_last else copied
        argument = decoded(row, decoders, batched=False) if decoders else row
        before = row.copy()
        result = await self.invoke(self.functions[at], self._arguments(argument, index), snapshot)
        returned = from_row_call(result, argument, before, snapshot)
        if is_last:
            return returned

        outputs: Returned = []
        for first, shape in returned:
            passed = {k: v for k, v in before.items() if shape.passes(k, ())}
            if len(returned) > 1:  # Siblings share nothing.
                passed = copied(passed)
            current = passed | first
            undecoded = {name: decode for name, decode in decoders.items() if name not in first}
            for added, last in await self.to_row(current, index, undecoded, at + 1):
                left = {k: v for k, v in first.items() if last.passes(k, ()) and k not in added}
                left = yielded(left, None, storable if at == 0 else copied)
                names = dict.fromkeys(k for k in (*first, *added) if k in left or k in added)
                output = {k: added[k] if k in added else left[k] for k in names}
                outputs.append((output, _chained(tuple(output), shape, last)))
        return outputs

    async def to_batch(
        self, argument: Any, indices: list[int], as_table: Callable[[], pa.Table]
    ) -> tuple[pa.Table, Shape]:
        """`as_table` gives the batch as it was before any function. It is needed between two."""
        rows, alone = len(indices), len(self.functions) == 1
        current, chained = None, Shape(())
        for function in self.functions:
            before = batch_before(argument)
            result = await self.invoke(function, self._arguments(argument, indices), storable)
            make_column = self.make_column if alone else narrow_column
            table, shape = from_batch_call(result, argument, before, rows, make_column)
            if alone:
                return table, shape
            gone = [name for name in self.remove if shape.regrouped and name not in shape.columns]
            inputs = as_table() if current is None else current
            current = merge_alike(inputs, np.arange(table.num_rows), table, shape, gone)
            made = {*chained.columns, *shape.columns}
            chained = _chained(tuple(n for n in current.column_names if n in made), chained, shape)
            argument = batch_of_table(widened_table(current), self.options.batch_format)
            rows = current.num_rows
            if not rows:
                break
        assert current is not None
        return current.select(list(chained.columns)), chained


def _chained(columns: tuple[str, ...], first: Shape, last: Shape) -> Shape:
    """The shape of two functions in turn. Only what the last returns escapes `remove_columns`."""
    returned = set(last.columns) - set(last.echoed)
    dropped = None
    if first.dropped is not None and last.dropped is not None:
        dropped = tuple(name for name in (*first.dropped, *last.dropped) if name not in columns)
    echoed = tuple(name for name in columns if name not in returned)
    return Shape(columns, echoed, dropped, first.regrouped or last.regrouped)

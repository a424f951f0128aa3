"""A call that has no stored result, from its input to its entry in a ledger."""

from collections.abc import Sequence
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from prefect_chunks.engine.chunks.blocks import Block
from prefect_chunks.engine.steps.returns import MakeColumn, table_of_returned
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.ledger import Ledger, Results, Shape


class Call(msgspec.Struct, eq=False):
    """One row, or one whole batch."""

    block: Block
    number: int
    """Its place among the block's calls."""
    cost: float = 0.0
    reads: dict[str, str] | None = None
    returned: Sequence[tuple[Row, Shape]] = ()
    was_given: bool = False

    @property
    def rows(self) -> list[tuple[Block, int]]:
        """Its input rows."""
        block = self.block
        own = block.good if block.keying.batch_size else [block.good[self.number]]
        return [(block, at) for at in own]

    def values(self) -> Any:
        """The columns that it reads. They are parsed anew once a function may have changed them."""
        block = self.block
        if not self.was_given:
            self.was_given = True
            return block.values[self.number]
        if block.keying.batch_size:
            return block.keyed(block.keying).values[0]
        at = block.good[self.number]
        return block.rows.slice(at, at + 1).dicts(block.keying.columns)[0]


def calls_of(block: Block, numbers: Sequence[int], ids: Any) -> list[Call]:
    """These calls of a block. `ids` has one for each position in its chunk."""
    if numbers:
        block.entries["id"] = ids[block.positions]
    return list(map(Call, repeat(block), numbers))


def by_block(calls: Sequence[Call]) -> list[tuple[Block, Any]]:
    """Neighbouring calls of one block together: the block, and their numbers."""
    groups = groupby(calls, attrgetter("block"))
    return [(block, np.fromiter(map(attrgetter("number"), own), np.intp)) for block, own in groups]


def results_of(
    calls: Sequence[Call], counts: Any, shapes: Sequence[Shape], table: pa.Table
) -> Results:
    """`counts` says how many rows of `table` each call made, and `shapes` has one a row or for all."""
    parts = by_block(calls)
    entries = np.concatenate([block.entries[own] for block, own in parts])
    entries["cost"], entries["rows"] = [call.cost for call in calls], counts
    numbers = {shape: number for number, shape in enumerate(dict.fromkeys(shapes))}
    shape_of_row = np.zeros(table.num_rows, np.uint32)
    if len(numbers) > 1:
        shape_of_row[:] = list(map(numbers.__getitem__, shapes))
    reads = {int(entries["id"][at]): call.reads for at, call in enumerate(calls) if call.reads}
    positions = np.concatenate([block.positions[own] for block, own in parts])
    return Results(positions, Ledger(entries, list(numbers), shape_of_row, reads), table)


def results_of_rows(calls: Sequence[Call], make_column: MakeColumn) -> Results:
    returned = [pair for call in calls for pair in call.returned]
    table = table_of_returned([row for row, _ in returned], make_column)
    counts = [len(call.returned) for call in calls]
    return results_of(calls, counts, [shape for _, shape in returned], table)

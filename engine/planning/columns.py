"""Finding the columns that every batch of an `independent` step must have.

A row that lacks a key gets None for it beside rows that have it. Which rows share a batch is chance,
so it gets None in a batch of its own too. A column that no row has stays an error.
"""

from collections.abc import Callable
from functools import partial

from prefect_chunks.engine.chunks.blocks import blocks
from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.execution.executor import Executor
from prefect_chunks.engine.planning.step_plan import StepPlan, in_lots
from prefect_chunks.engine.steps.columns import columns_needed
from prefect_chunks.engine.steps.keys import Keying


def columns_to_fill(
    plan: StepPlan, executor: Executor, readable: Callable[[Chunk], Chunk]
) -> tuple[str, ...]:
    """Those that the function cannot do without and some row has. As a rule, the first rows do."""
    step = plan.identity.step
    if not (step.options.independent and plan.calls and (needed := columns_needed(step))):
        return ()
    lacking, numbers = set(needed), [*plan.todo, *plan.stored]
    lots = [*in_lots(plan, numbers[:1], executor), *in_lots(plan, numbers[1:], executor)]
    for lot, size in lots:
        if lacking:
            search = partial(_lacking, tuple(lacking), executor.cache)
            chunks = [readable(plan.chunks[number]) for number in lot]
            lacking.intersection_update(*executor.map(search, chunks, size if lot[1:] else 0))
    return tuple(name for name in needed if name not in lacking)


def _lacking(names: tuple[str, ...], cache: str | None, chunk: Chunk) -> set[str]:
    lacking = set(names)
    for block in blocks(chunk, Keying(names), 0, cache):
        if not (lacking := lacking.difference(*block.values)):
            break
    return lacking

"""Starting a chunk's calls, and handing each one's result to the journal or its error to `Failures`."""

import string
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.execution.calls import Call, results_of
from prefect_chunks.engine.execution.context import WorkerContext
from prefect_chunks.engine.execution.failures import Failures, RowCountError, stops_the_run
from prefect_chunks.engine.execution.journal import Journal
from prefect_chunks.engine.execution.shared import Stopped
from prefect_chunks.engine.execution.spending import payer
from prefect_chunks.engine.steps.applying import Application
from prefect_chunks.engine.steps.arguments import (
    Decoders,
    Lazy,
    batch_of_table,
    decoded,
    media_decoders,
)
from prefect_chunks.storage.columns.arrays import keys_of
from prefect_chunks.storage.columns.exact import exact_column
from prefect_chunks.storage.columns.narrow import narrow_column
from prefect_chunks.storage.columns.tables import concat, take

T = TypeVar("T")
_BATCHES_SORTED_TOGETHER = 128
_SIZE_SORTED_TOGETHER = 96 << 20
_WORDS = (string.ascii_letters + string.whitespace).encode()


def _size(row: bytes) -> int:
    """Grows as a row's tokens do: a digit, a mark or another script takes more than a letter."""
    return len(row) + 5 * len(row.translate(None, _WORDS)) if len(row) < 1 << 13 else 6 * len(row)


class Dispatcher:
    def __init__(self, context: WorkerContext, journal: Journal, failures: Failures) -> None:
        self._built, self._caller, self._shared = context.built, context.caller, context.shared
        self._journal, self._failures = journal, failures
        self._options = context.built.step.options
        self.calls = self.rows = 0
        """As of the last `report`: calls that were made, and input rows that are finished."""
        self.cost = 0.0
        self._unreported: deque[tuple[int, int]] = deque()
        self._counting = threading.Lock()
        self._waiting: list[tuple[int, Call]] = []
        """Independent rows that are not in a batch yet, each with its size."""
        self._started = 0
        self._ended: deque[bool] = deque()
        """For each started call that has ended, whether it was made."""
        self._all_started = self._has_collected = False
        self._all_ended = threading.Event()

    @cached_property
    def _application(self) -> Application:
        config, options = self._built.config, self._options
        make_column = narrow_column if config.is_last else exact_column
        remove = [*options.remove_columns, *config.job_remove]
        return Application(
            self._built.functions(), options, self._caller.invoke, make_column, remove
        )

    def start(self, calls: Sequence[Call]) -> None:
        """Start the calls of one block, as fast as the limits allow. Independent rows may wait."""
        if not calls:
            return
        block, options = calls[0].block, self._options
        decoders = media_decoders(block.rows.fields(block.keying.columns))
        if options.independent:
            self._waiting += [(_size(block.encoded[call.number]), call) for call in calls]
            enough = len(self._waiting) >= _BATCHES_SORTED_TOGETHER * options.batch_size
            if enough or sum(size for size, _ in self._waiting) > _SIZE_SORTED_TOGETHER:
                self.flush(whole_batches=True)
            return
        attempt = self._on_batch if options.batched else self._on_row
        for call in calls:
            self._start([call], partial(attempt, call, decoders))
        self._journal.collect(wait=False)

    def flush(self, whole_batches: bool = False) -> None:
        """Start the waiting rows, with those of similar size together, so that models pad little."""
        size = self._options.batch_size
        count = len(self._waiting) - (len(self._waiting) % size if whole_batches else 0)
        ready, self._waiting = self._waiting[:count], self._waiting[count:]
        calls = [call for _, call in sorted(ready, key=lambda pair: -pair[0])]
        for start in range(0, len(calls), size):
            batch = sorted(calls[start : start + size], key=lambda call: call.id)
            self._start(batch, partial(self._on_independent, batch, False))

    def _start(self, calls: list[Call], attempt: Callable[[int], Awaitable[None]]) -> None:
        self._journal.wait_if_overdue()
        if self._shared.stop.is_set or self._failures.abandoned.is_set:
            raise Stopped
        if not self._started:
            _ = self._application  # A class is built here, so that its failure is the chunk's.
        elif self._ended and not self._has_collected:
            self._has_collected = True
            self._journal.collect()  # Finds out at once if results cannot be stored.
        self._started += 1
        self._caller.start(self._run(calls, attempt))

    async def _run(self, calls: list[Call], attempt: Callable[[int], Awaitable[None]]) -> None:
        made = True
        try:
            await self._settle(calls, attempt)
        except Stopped:
            made = False
        except BaseException as error:  # Such as sys.exit(), which max_errors does not excuse.
            self._unreported.append((len(calls), 0))
            self._failures.fail(error, calls[0].rows)
        finally:
            self._ended.append(made)
            if self._all_started and len(self._ended) == self._started:
                self._all_ended.set()

    async def _settle(self, calls: list[Call], attempt: Callable[[int], Awaitable[None]]) -> None:
        """Get results for these calls, or reject them. A failed batch of independent rows is halved."""
        try:
            await self._caller.retrying(attempt, self._failures.abandoned)
        except Exception as error:
            if len(calls) == 1 or stops_the_run(error):
                rows = [row for call in calls for row in call.rows]
                self._failures.reject(rows, error)
                self._unreported.append((len(calls), 0 if self._failures.problem else len(rows)))
                return
        else:
            return
        for half in (calls[: len(calls) // 2], calls[len(calls) // 2 :]):
            await self._settle(half, partial(self._on_independent, half, True))

    async def _observed(self, calls: Sequence[Call], values: Any, work: Awaitable[T]) -> T:
        """Note what the function reads and spends."""
        recorder = self._built.recorder
        paying = payer.set(partial(self._pay, calls))
        token = None if self._built.step.service else recorder.start(values)
        try:
            return await work
        finally:
            payer.reset(paying)
            if token and (reads := recorder.stop(token)):
                self._bind(calls, reads)

    def _bind(self, calls: Sequence[Call], reads: dict[str, str]) -> None:
        """Of independent rows, each depends on the files that it names and on those that none does."""
        recorder, named = self._built.recorder, [reads]
        if len(calls) > 1:
            named = [recorder.stop(recorder.start(call.values(fresh=True))) or {} for call in calls]
        common = reads.keys() - {name for own in named for name in own}
        for call, own in zip(calls, named, strict=True):
            call.reads = (
                (call.reads or {}) | own | {n: reads[n] for n in reads if n in own or n in common}
            )

    def _pay(self, calls: Sequence[Call], dollars: float) -> None:
        self._shared.dollars.add(dollars)
        with self._counting:
            self.cost += dollars
            for call in calls:
                call.cost += dollars / len(calls)

    async def _on_row(self, call: Call, decoders: Decoders, attempt: int) -> None:
        row, block = call.values(fresh=attempt > 0), call.block
        work = self._application.to_row(row, block.index + block.good[call.number], decoders)
        call.returned = await self._observed((call,), row, work)
        self._journal.rows.append(call)
        self._unreported.append((1, 1))

    async def _on_batch(self, call: Call, decoders: Decoders, attempt: int) -> None:
        block = call.block
        values, as_table = call.values(fresh=attempt > 0), lambda: block.keyed(block.keying).table
        table, shape = await self._batch([call], values, decoders, as_table)
        self._journal.tables.append(results_of([call], [table.num_rows], [shape], table))
        self._unreported.append((1, len(block.good)))

    async def _on_independent(self, calls: list[Call], is_half: bool, attempt: int) -> None:
        by_block = [(block, list(own)) for block, own in groupby(calls, lambda call: call.block)]

        def as_table() -> pa.Table:
            return concat([take(b.table, np.array([c.number for c in own])) for b, own in by_block])

        values: Any
        if self._options.batch_format == "dict":
            rows = [call.values(fresh=is_half or attempt > 0) for call in calls]
            values = {name: [row.get(name) for row in rows] for name in keys_of(rows)}
        else:
            values = as_table()
        fields = [f for block, _ in by_block for f in block.rows.fields(block.keying.columns)]
        table, shape = await self._batch(calls, values, media_decoders(fields), as_table)
        if shape.regrouped:
            raise RowCountError(
                f"The function returned {table.num_rows} rows for {len(calls)}, but independent=True "
                "promises one row for each. Finished calls are kept. Return one row for each, or "
                "leave independent out."
            )
        self._journal.tables.append(results_of(calls, 1, [shape], table))
        self._unreported.append((len(calls), len(calls)))

    async def _batch(
        self, calls: list[Call], values: Any, decoders: Decoders, as_table: Callable[[], pa.Table]
    ) -> Any:
        if isinstance(values, pa.Table):
            argument = batch_of_table(values, self._options.batch_format)
            values = Lazy({name: values[name].to_pylist for name in values.column_names})
        else:
            argument = decoded(dict(values), decoders, batched=True)
        indices = [block.index + at for call in calls for block, at in call.rows]
        work = self._application.to_batch(argument, indices, as_table)
        return await self._observed(calls, values, work)

    def finished_without_call(self, rows: int) -> None:
        self._unreported.append((0, rows))

    def report(self) -> None:
        """Add what has ended since the last time to this chunk's counts and to the run's."""
        with self._counting:
            ended = [self._unreported.popleft() for _ in range(len(self._unreported))]
            calls, rows = sum(calls for calls, _ in ended), sum(rows for _, rows in ended)
            self.calls, self.rows = self.calls + calls, self.rows + rows
        if ended:
            self._shared.calls.add(calls)
            self._shared.rows.add(rows)

    def wait(self) -> bool:
        """Wait for the calls that were started, and say whether all of them were made."""
        self._all_started = True
        if len(self._ended) < self._started:
            self._all_ended.wait()
        self.report()
        return all(self._ended)

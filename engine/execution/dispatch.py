"""Starting a chunk's calls, and handing each one's result to the journal or its error to `Failures`."""

import string
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.execution.calls import Call, by_block, results_of
from prefect_chunks.engine.execution.context import WorkerContext
from prefect_chunks.engine.execution.failures import Failures, RowCountError, stops_the_run
from prefect_chunks.engine.execution.journal import Journal, drain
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
from prefect_chunks.storage.columns.tables import concat, take

Group = Sequence[Call]
"""What the function is given at one time: a row, a whole batch, or a batch of independent rows."""
_BATCHES_SORTED_TOGETHER = 128
_ROWS_SORTED_TOGETHER = 16_000  # However short, a waiting row takes a kilobyte.
_SIZE_SORTED_TOGETHER = 96 << 20
_WORDS = (string.ascii_letters + string.whitespace).encode()


@dataclass(slots=True)
class _Running:
    """What one coroutine is attempting, and the files that it has been seen to read."""

    seen: set[str]
    calls: Group = ()


Attempt = Callable[[_Running, Group], Awaitable[None]]


def _size(row: bytes) -> int:
    """Grows as a row's tokens do: a digit, a mark or another script takes more than a letter."""
    return len(row) + 5 * len(row.translate(None, _WORDS)) if len(row) < 1 << 13 else 6 * len(row)


class Dispatcher:
    def __init__(self, context: WorkerContext, journal: Journal, failures: Failures) -> None:
        self._built, self._caller, self._shared = context.built, context.caller, context.shared
        self._journal, self._failures = journal, failures
        self._options = context.built.step.options
        self._recorder = None if context.built.step.service else context.built.recorder
        self._notes_files = bool(self._recorder and self._recorder.scope.mentions.targets)
        self.calls = self.rows = 0
        """As of the last `report`: calls that were made, and input rows that are finished."""
        self.cost = 0.0
        self._unreported: list[tuple[int, int]] = []
        self._counting = threading.Lock()
        self._waiting: list[Call] = []
        """Independent rows that are not in a batch yet."""
        self._sizes: list[int] = []
        self._waiting_size = 0
        self._started = 0
        self._ended: deque[bool] = deque()
        """For each started coroutine that has ended, whether all of its calls were made."""
        self._all_started = False
        self._all_ended = threading.Event()

    @cached_property
    def _application(self) -> Application:
        config, options = self._built.config, self._options
        remove = [*options.remove_columns, *config.job_remove]
        return Application(
            self._built.functions(), options, self._caller.invoke, config.make_column, remove
        )

    def start(self, calls: Sequence[Call]) -> None:
        """Start the calls of one block, as fast as the limits allow. Independent rows may wait."""
        if not calls:
            return
        block, options = calls[0].block, self._options
        if options.independent:
            sizes = [_size(block.encoded[call.number]) for call in calls]
            self._waiting += calls
            self._sizes += sizes
            self._waiting_size += sum(sizes)
            most = min(_BATCHES_SORTED_TOGETHER * options.batch_size, _ROWS_SORTED_TOGETHER)
            if len(self._waiting) >= most or self._waiting_size > _SIZE_SORTED_TOGETHER:
                self.flush(whole_batches=True)
            return
        decoders = media_decoders(block.rows.fields(block.keying.columns))
        attempt = self._on_batch if options.batched else self._on_row
        self._start(zip(calls), partial(attempt, decoders))
        self._journal.collect()

    def flush(self, whole_batches: bool = False) -> None:
        """Start the waiting rows, with those of similar size together, so that models pad little."""
        size, waiting, sizes = self._options.batch_size, self._waiting, self._sizes
        if not (count := len(waiting) - (len(waiting) % size if whole_batches else 0)):
            return
        self._waiting, self._sizes = waiting[count:], sizes[count:]
        self._waiting_size = sum(self._sizes)
        order = np.argsort(-np.array(sizes[:count]), kind="stable")
        batches = (np.sort(order[at : at + size]).tolist() for at in range(0, count, size))
        self._start(([waiting[at] for at in batch] for batch in batches), self._on_independent)

    def _start(self, groups: Iterable[Group], attempt: Attempt) -> None:
        """Without concurrency all groups share one coroutine, which saves making one for each row."""
        _ = self._application  # A class is built here, so that its failure is the chunk's.
        paced = self._journal.paced(groups)
        for some in zip(paced) if self._caller.limits.concurrency else [paced]:
            if self._shared.stop.is_set or self._failures.abandoned.is_set:
                raise Stopped
            self._started += 1
            self._caller.start(self._run(some, attempt))

    async def _run(self, groups: Iterable[Group], attempt: Attempt) -> None:
        made = False
        try:
            with self._observing() as running:
                abandoned, own = self._failures.abandoned, partial(attempt, running)
                await self._caller.attempt_each(groups, own, self._give_up, abandoned)
            made = True
        except Stopped:
            pass
        except BaseException as error:
            self._failures.fail(error)
        finally:
            self._ended.append(made)
            if self._all_started and len(self._ended) == self._started:
                self._all_ended.set()

    def _give_up(self, calls: Group, error: BaseException) -> Iterable[Group]:
        """Reject the calls. A batch of independent rows is halved instead, to find the bad row."""
        rows = [row for call in calls for row in call.rows]
        if not isinstance(error, Exception):  # max_errors does not excuse sys.exit().
            self._failures.fail(error, calls[0].rows)
        elif len(calls) == 1 or stops_the_run(error):
            self._failures.reject(rows, error)
        else:
            return calls[: len(calls) // 2], calls[len(calls) // 2 :]
        self._unreported.append((len(calls), 0 if self._failures.problem else len(rows)))
        return ()

    @contextmanager
    def _observing(self) -> Iterator[_Running]:
        """Note what the functions that this coroutine calls read and spend."""
        with self._recorder.listening() if self._recorder else nullcontext(set[str]()) as seen:
            running = _Running(seen)
            with payer.set(partial(self._pay, running)):
                yield running

    def _bind(self, calls: Group, reads: dict[str, str]) -> None:
        """Of independent rows, each depends on the files that it names and on those that none does."""
        recorder, named = self._built.recorder, [reads]
        if len(calls) > 1:
            named = [recorder.stop(recorder.start(c.values()), set()) or {} for c in calls]
        common = reads.keys() - {name for own in named for name in own}
        for call, own in zip(calls, named, strict=True):
            call.reads = (
                (call.reads or {}) | own | {n: reads[n] for n in reads if n in own or n in common}
            )

    def _note_files(self, call: Call, returned: list[Any]) -> None:
        if made := self._built.recorder.made(returned):
            call.reads = (call.reads or {}) | made

    def _pay(self, running: _Running, dollars: float) -> None:
        calls = running.calls
        self._shared.dollars.add(dollars)
        with self._counting:
            self.cost += dollars
            for call in calls:
                call.cost += dollars / len(calls)

    async def _on_row(self, decoders: Decoders, running: _Running, calls: Group) -> None:
        (call,) = running.calls = calls
        row, index = call.values(), call.block.index + call.block.good[call.number]
        started = (recorder := self._recorder) and recorder.start(row)
        try:
            call.returned = await self._application.to_row(row, index, decoders)
        finally:
            if recorder and started and (reads := recorder.stop(started, running.seen)):
                self._bind(calls, reads)
        if self._notes_files:
            self._note_files(call, [row for row, _ in call.returned])
        self._journal.rows.append(call)
        self._unreported.append((1, 1))

    async def _on_batch(self, decoders: Decoders, running: _Running, calls: Group) -> None:
        block = calls[0].block
        values, as_table = calls[0].values(), lambda: block.keyed(block.keying).table
        table, shape = await self._batch(running, calls, values, decoders, as_table)
        self._journal.tables.append(results_of(calls, [table.num_rows], [shape], table))
        self._unreported.append((1, len(block.good)))

    async def _on_independent(self, running: _Running, calls: Group) -> None:
        parts, filled = by_block(calls), self._built.config.filled

        def as_table() -> pa.Table:
            table = concat([take(block.table, numbers) for block, numbers in parts])
            for name in (name for name in filled if name not in table.column_names):
                table = table.append_column(name, pa.nulls(len(calls)))
            return table

        values: Any
        if self._options.batch_format == "dict":
            rows = [call.values() for call in calls]
            names = dict.fromkeys([*keys_of(rows), *filled])
            values = {name: [row.get(name) for row in rows] for name in names}
        else:
            values = as_table()
        fields = [f for block, _ in parts for f in block.rows.fields(block.keying.columns)]
        table, shape = await self._batch(running, calls, values, media_decoders(fields), as_table)
        if shape.regrouped:
            raise RowCountError(
                f"The function returned {table.num_rows} rows for {len(calls)}, but independent=True "
                "promises one row for each. Finished calls are kept. Return one row for each, or "
                "leave independent out."
            )
        self._journal.tables.append(results_of(calls, 1, [shape], table))
        self._unreported.append((len(calls), len(calls)))

    async def _batch(
        self,
        running: _Running,
        calls: Group,
        values: Any,
        decoders: Decoders,
        as_table: Callable[[], pa.Table],
    ) -> Any:
        if isinstance(values, pa.Table):
            argument = batch_of_table(values, self._options.batch_format)
            values = Lazy({name: values[name].to_pylist for name in values.column_names})
        else:
            argument = decoded(dict(values), decoders, batched=True)
        first = calls[0].block
        if first.keying.batch_size:
            indices = [first.index + at for at in first.good]
        else:
            indices = [call.block.index + call.block.good[call.number] for call in calls]
        running.calls, started = calls, (recorder := self._recorder) and recorder.start(values)
        try:
            table, shape = await self._application.to_batch(argument, indices, as_table)
        finally:
            if recorder and started and (reads := recorder.stop(started, running.seen)):
                self._bind(calls, reads)
        if self._notes_files:
            rows = table.select(
                [f.name for f in table.schema if "string" in str(f.type)]
            ).to_pylist()
            for at, call in enumerate(calls):
                self._note_files(call, rows if len(calls) == 1 else rows[at : at + 1])
        return table, shape

    def finished_without_call(self, rows: int) -> None:
        self._unreported.append((0, rows))

    def report(self) -> None:
        """Add what has ended since the last time to this chunk's counts and to the run's."""
        with self._counting:
            ended = drain(self._unreported)
            calls, rows = (sum(map(itemgetter(at), ended)) for at in (0, 1))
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

"""Doing one chunk: read it, borrow what is stored, call for the rest, and write its checkpoint."""

import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.blocks import Span, blocks, call_keys
from prefect_chunks.engine.board import Stopped
from prefect_chunks.engine.borrowing import Borrowed, with_own_calls
from prefect_chunks.engine.failures import Failures
from prefect_chunks.engine.journal import Journal, new_name
from prefect_chunks.engine.ledger import Results
from prefect_chunks.engine.merging import NO_PARENT, merge
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.reuse import Loan
from prefect_chunks.engine.station import Later, Station
from prefect_chunks.engine.transform.applying import apply_to_batch, apply_to_row
from prefect_chunks.engine.transform.arguments import media_decoders
from prefect_chunks.engine.transform.steps import Step
from prefect_chunks.sources.records import Malformed, table_of_records
from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.tables import concat, take
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parts import Saved, Section, checkpoint_writer

_Call = tuple[int, bytes, int, Callable[[int], Awaitable[Any]]]
"""A call's position, its key, its number of rows, and a function that makes one attempt."""


@dataclass(frozen=True, repr=False)
class Order:
    chunk: Chunk
    key: str
    loans: list[Loan]
    again: bool = False
    """Whether this run may have started the chunk before, on a worker that died."""


@dataclass
class Outcome:
    saved: Saved | None = None
    calls: int = 0
    """Calls that were made, failed ones included."""
    reused: int = 0
    failed_calls: int = 0
    unseen: set[str] = field(default_factory=set)
    """The names in `remove_columns` that no input row had."""
    problem: str = ""
    """Why there is no checkpoint. Empty if that is because the run was stopped."""
    started: float = field(default_factory=time.time)
    ended: float = 0


def keys_of_chunk(station: Station, chunk: Chunk) -> bytes:
    return call_keys(chunk, station.setup.options)


def do_chunk(station: Station, order: Order) -> Outcome:
    """Never raises for a failed call or write: every finished call is saved, and the outcome says why."""
    outcome: Outcome = begin_chunk(station, order).finish()
    return outcome


def begin_chunk(station: Station, order: Order) -> Later:
    """`do_chunk` up to its last call. What is left waits on storage, so another chunk can begin."""
    return _Attempt(station, order).begin()


class _Attempt:
    def __init__(self, station: Station, order: Order) -> None:
        self.station, self.order, self.board = station, order, station.board
        self.setup, self.options = station.setup, station.setup.options
        self.prefix = f"{self.setup.prefix}-{order.chunk.id}"
        self.journal = Journal(
            self.setup.checkpoints, self.prefix, self.setup.work, self.board, self._reject
        )
        self.failures = Failures(station, order.chunk.name)
        self.outcome = Outcome(unseen=set(self.options.remove_columns))
        self.steps: list[Step] = []
        self.batches: list[Any] = []
        """For each batch call, the rows of the chunk that it was given."""
        self.started = 0
        self.settled: list[int] = []
        """For each call that has ended, its rows; negative if it was never made."""
        self._reported, self._uncounted = 0, order.chunk.rows
        self._counting = threading.Lock()
        self._saver = threading.Thread(
            target=self.journal.keep_saving, args=[self._count], daemon=True
        )

    def begin(self) -> Later:
        self._saver.start()
        with self._noting_failure():
            try:
                inputs, borrowed = self._start_calls()
            finally:
                while len(self.settled) < self.started:
                    time.sleep(0.002)
                made = self.journal.results()
                self.failures.forget_records()
                self._count(self.order.chunk.rows)
            if self._wanted() and min(self.settled, default=0) >= 0:
                section, table, ledger = self._checkpoint(inputs, Results.join([*borrowed, *made]))
                write = checkpoint_writer(section, table, ledger)
                return Later(partial(self._store, write), table.nbytes)
        return Later(self._end, 0)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            self.failures.fail(error)

    def _store(self, write: Callable[[Folder, str], Saved]) -> Outcome:
        with self._noting_failure():
            self.outcome.saved = write(self.setup.checkpoints, new_name(self.prefix, "arrow"))
            self.journal.discard()
        return self._end()

    def _end(self) -> Outcome:
        outcome, journal = self.outcome, self.journal
        journal.end()  # Only now, since a checkpoint can take longer to write than calls may wait.
        if outcome.saved is None:
            try:
                journal.save()
            except Exception as error:
                journal.error = error
            if journal.error:
                self.failures.fail(journal.error)
        outcome.calls = sum(rows >= 0 for rows in self.settled)
        outcome.problem, outcome.failed_calls = self.failures.problem, self.failures.count
        outcome.ended = time.time()
        self._saver.join()
        del self.journal  # It refers back to this, which would keep the rows until a collection.
        return outcome

    def _wanted(self) -> bool:
        return not self.failures.problem and self.journal.error is None

    def _count(self, uncalled: int = 0) -> None:
        """Add to the run's progress the rows of the calls that have ended, and these others."""
        with self._counting:
            ended = self.settled[self._reported :]
            rows = min(uncalled + sum(max(0, rows) for rows in ended), self._uncounted)
            self._reported, self._uncounted = self._reported + len(ended), self._uncounted - rows
        if rows:
            self.board.add_rows(rows)

    def _start_calls(self) -> tuple[pa.Table, list[Results]]:
        """Returns the input's columns, and the results that were stored already."""
        options, chunk, transform = self.options, self.order.chunk, self.station.transform
        loans = self.order.loans
        if self.order.again:
            loans = with_own_calls(loans, chunk, self.setup, f"{self.prefix}-")
        borrowed = Borrowed(loans, chunk.calls(options), self.setup)
        by_row, tables = bool(transform.unbuilt) and not options.batched, []
        for block in blocks(chunk, options):
            parsed = [(span.records, span.parsed(by_row)) for span in block]
            tables.append(table_of_records(parsed, options.remove_columns))
            for span in block if self.outcome.unseen else ():
                self.outcome.unseen -= span.names(by_row)
            # Every key is taken before any call can change a row.
            calls = [call for span in block for call in self._calls_of(span, span.parsed(by_row))]
            uncalled = sum(len(span.records) for span in block)
            for position, key, rows, attempt in calls:
                if loans and borrowed.covers(position, key):
                    continue
                if self.board.stopped or not self._wanted():
                    raise Stopped
                self.steps = self.steps or transform.built()
                self.started, uncalled = self.started + 1, uncalled - rows
                self.station.caller.start(self._call(position, key, rows, attempt))
            self._count(uncalled)
            idle = len(self.settled) == self.started
            if self.journal.collect(wait=False) and idle:
                self.failures.forget_records()
        stored = borrowed.results()
        self.outcome.reused = sum(len(results.calls) for results in stored)
        return concat(tables) if tables else table_of([], 0), stored

    def _calls_of(self, span: Span, parsed: list[Any] | None) -> Iterator[_Call]:
        if not len(span.records):
            return
        self.failures.watch(span.first, span.records)
        good = np.arange(len(span.records))
        if parsed and Malformed in set(map(type, parsed)):
            good = np.flatnonzero([not isinstance(row, Malformed) for row in parsed])
            for index, row in enumerate(parsed):
                if isinstance(row, Malformed):
                    self.failures.reject([span.first + index], SourceError(row.reason))
        if self.options.batched:
            self.batches.append(span.first + good)
        if not self.station.transform.unbuilt or not len(good):
            return
        keys = span.keys(self.options.batched)
        if self.options.batched:
            yield (
                len(self.batches) - 1,
                keys[0],
                len(good),
                partial(self._on_batch, span, len(good)),
            )
            return
        decoders = media_decoders(span.records.schema)
        for index in good.tolist():
            yield span.first + index, keys[index], 1, partial(self._on_row, span, index, decoders)

    def _on_row(self, span: Span, index: int, decoders: Any, attempt: int) -> Awaitable[Any]:
        row = span.row(index, fresh=attempt > 0)
        return apply_to_row(self.station.caller.invoke, self.steps, row, decoders)

    def _on_batch(self, span: Span, rows: int, attempt: int) -> Awaitable[Any]:
        form, remove = self.options.batch_format, self.options.remove_columns
        batch, invoke = span.batch(form, fresh=attempt > 0), self.station.caller.invoke
        return apply_to_batch(invoke, self.steps, batch, rows, span.table, form, remove)

    async def _call(self, position: int, key: bytes, rows: int, attempt: Any) -> None:
        try:
            returned, shape = await self.station.caller.retrying(attempt, self.board, self._wanted)
            if self.options.batched:
                results = Results.new([position], [key], [returned.num_rows], [shape], returned)
                self.journal.tables.append(results)
            else:
                self.journal.rows.append((position, key, returned, shape))
        except Stopped:
            rows = -1
        except Exception as error:
            self._reject(position, error)
        except BaseException as error:  # Such as sys.exit(), which max_errors does not excuse.
            self.failures.fail(error, self._rows_of(position))
        finally:
            self.settled.append(rows)

    def _rows_of(self, position: int) -> list[int]:
        return list(self.batches[position]) if self.options.batched else [position]

    def _reject(self, position: int, error: Exception) -> None:
        self.failures.reject(self._rows_of(position), error)

    def _parents(self, results: Results) -> Any:
        """For each output row, the input row that it extends."""
        counts = results.calls["rows"]
        if not self.options.batched:
            return np.repeat(results.positions, counts)
        given = zip((self.batches[position] for position in results.positions), counts, strict=True)
        lined_up = (
            rows if len(rows) == count else np.full(count, NO_PARENT) for rows, count in given
        )
        return np.concatenate([np.empty(0, np.int64), *lined_up])

    def _checkpoint(self, inputs: pa.Table, results: Results) -> tuple[Section, pa.Table, bytes]:
        aside, chunk = self.failures.set_aside, self.order.chunk
        if self.station.transform.unbuilt:
            table = merge(inputs, self._parents(results), results, self.options.remove_columns)
        else:
            table = take(inputs, np.delete(np.arange(inputs.num_rows), list(aside)))
        ledger = results.ledger([aside[row] for row in sorted(aside)])
        section = Section(
            self.order.key, self.setup.work, chunk.rows, len(results.calls), len(aside)
        )
        return section, table, ledger

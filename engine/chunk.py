"""Doing one chunk: read it, borrow what is stored, call for the rest, and write its checkpoint."""

import json
import pickle
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.blocks import Span, blocks, call_keys
from prefect_chunks.engine.board import Stopped
from prefect_chunks.engine.journal import Journal, new_name
from prefect_chunks.engine.merging import NO_PARENT, kept_columns, merge
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.results import Failure, Ledger, Results
from prefect_chunks.engine.reuse import Index, Loan
from prefect_chunks.engine.station import Station, explain
from prefect_chunks.engine.transform.applying import apply_to_batch, apply_to_row
from prefect_chunks.engine.transform.arguments import batch_of_rows, batch_of_table, media_decoders
from prefect_chunks.sources.records import Columns, Malformed, Records, table_of_records
from prefect_chunks.storage.arrays import table_from_rows, table_of
from prefect_chunks.storage.errors import DamageError, SourceError
from prefect_chunks.storage.parts import Saved, Section, inspect_part, write_checkpoint
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.tables import concat, take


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
    problem: str = ""
    """Why there is no checkpoint. Empty if that is because the run was stopped."""
    started: float = field(default_factory=time.time)
    ended: float = 0


def keys_of_chunk(station: Station, chunk: Chunk) -> bytes:
    return call_keys(chunk, station.setup.options)


def do_chunk(station: Station, order: Order) -> Outcome:
    """Never raises for a failed call or write: every finished call is saved, and the outcome says why."""
    return _Attempt(station, order).run()


class _Attempt:
    def __init__(self, station: Station, order: Order) -> None:
        self.station, self.order, self.board = station, order, station.board
        self.setup, self.options = station.setup, station.setup.options
        self.prefix = f"{self.setup.prefix}-{order.chunk.id}"
        self.journal = Journal(
            self.setup.checkpoints, self.prefix, self.setup.work, self.board, self._reject
        )
        self.outcome = Outcome()
        self.spans: list[tuple[int, Records]] = []
        """The chunk's records, each run with the number of rows before it."""
        self.batches: list[Any] = []
        """For each batch call, the rows of the chunk that it was given."""
        self.failures: dict[int, Failure] = {}
        self.settled: list[int] = []
        """For each call that has ended, its rows; negative if it was never made."""
        self.started = 0
        self._reported, self._uncounted = 0, order.chunk.rows
        self._reporting = threading.Lock()

    def run(self) -> Outcome:
        threading.Thread(target=self.journal.keep_saving, args=[self._report], daemon=True).start()
        try:
            try:
                inputs, borrowed = self._start_calls()
            finally:
                while len(self.settled) < self.started:
                    time.sleep(0.002)
                made = self.journal.end()
                self._count(self.order.chunk.rows)
            if self._wanted() and min(self.settled, default=0) >= 0:
                self.outcome.saved = self._write(inputs, Results.join([*borrowed, *made]))
                self.journal.discard()
        except Stopped:
            pass
        except BaseException as error:
            self._fail("", error)
        if self.outcome.saved is None:
            try:
                self.journal.save()
            except Exception as error:
                self.journal.error = error
            if self.journal.error:
                self._fail("", self.journal.error)
        self.outcome.calls = sum(rows >= 0 for rows in self.settled)
        self.outcome.ended = time.time()
        return self.outcome

    def _wanted(self) -> bool:
        return not self.outcome.problem and self.journal.error is None

    def _report(self) -> None:
        with self._reporting:
            new = self.settled[self._reported :]
            self._reported += len(new)
        self._count(sum(rows for rows in new if rows > 0))

    def _count(self, rows: int) -> None:
        with self._reporting:
            rows = min(rows, self._uncounted)
            self._uncounted -= rows
        if rows:
            self.board.add_rows(rows)

    def _start_calls(self) -> tuple[pa.Table, list[Results]]:
        options = self.options
        borrowed = [results for loan in self._loans() if (results := self._borrow(loan))]
        stored: Any = np.zeros((self.order.chunk.calls(options), 2), "<u8")
        for results in borrowed:
            stored[results.positions] = results.calls["key"]
        lent, packed = stored.any(axis=1).tolist(), stored.tobytes()
        refused: list[int] = []
        tables = []
        for block in blocks(self.order.chunk, options):
            pairs = [(span.records, span.parsed) for span in block]
            tables.append(table_of_records(pairs, options.remove_columns))
            calls = [call for span in block for call in self._calls_of(span)]
            skipped = sum(len(span.records) for span in block)
            for position, key, rows, attempt in calls:
                if lent[position] and packed[16 * position : 16 * position + 16] == key:
                    continue
                if lent[position]:  # The index matches by half of the key.
                    refused.append(position)
                if self.board.stopped or not self._wanted():
                    raise Stopped
                if not self.started:
                    self.steps = self.station.transform.built()
                self.started, skipped = self.started + 1, skipped - rows
                self.station.caller.start(self._call(position, key, rows, attempt))
            self._count(skipped)
            self.journal.collect(wait=False)
        borrowed = [kept for r in borrowed if len((kept := _without(r, refused)).calls)]
        self.outcome.reused = sum(len(results.calls) for results in borrowed)
        return concat(tables) if tables else table_of([], 0), borrowed

    def _loans(self) -> list[Loan]:
        loans, folder = self.order.loans, self.setup.checkpoints
        names = list(folder.list(f"{self.prefix}-")) if self.order.again else []
        found = [(name, inspect_part(folder, name)) for name in names]
        own = [s for name, i in found if i.intact and i.part for s in i.part.saved(folder, name)]
        if not own:
            return loans
        wanted = np.ones(self.order.chunk.calls(self.options), bool)
        for loan in loans:
            wanted[loan.positions] = False
        index = Index(own, [loan.holder for loan in loans])
        return loans + index.lend(call_keys(self.order.chunk, self.options), wanted)

    def _borrow(self, loan: Loan) -> Results | None:
        with suppress(DamageError, FileNotFoundError):  # Then the calls are made again.
            holder, remove = loan.holder, self.options.remove_columns
            ledger, table = (
                Ledger.decode(holder.read(holder.section.ledger)),
                holder.mapped(self.setup.cache),
            )
            # A column that was handed back and then removed is gone, if it is now wanted.
            whole = [set(kept_columns(s, remove)) <= set(table.column_names) for s in ledger.shapes]
            calls = ledger.calls[loan.indices]
            usable = np.array(whole)[calls["shape"]] | (calls["rows"] == 0)
            if usable.any():
                return Results.stored(ledger, table, loan.indices[usable], loan.positions[usable])
        return None

    def _calls_of(
        self, span: Span
    ) -> Iterator[tuple[int, bytes, int, Callable[[int], Awaitable[Any]]]]:
        """Each call's position, key, number of rows, and a function that makes one attempt."""
        self.spans.append((span.first, span.records))
        good = np.arange(len(span.records))
        if span.parsed and Malformed in set(map(type, span.parsed)):
            good = np.flatnonzero([not isinstance(row, Malformed) for row in span.parsed])
            for index, row in enumerate(span.parsed):
                if isinstance(row, Malformed):
                    self._set_aside([span.first + index], SourceError(row.reason))
        if not len(span.records):
            return
        if self.options.batched:
            self.batches.append(span.first + good)
        if not self.station.transform.unbuilt or not len(good):
            return
        keys = span.keys(self.options.batched)
        if self.options.batched:
            yield len(self.batches) - 1, keys[0], len(good), partial(self._on_batch, span, good)
            return
        decoders = media_decoders(span.records.schema)
        for index in good.tolist():
            yield span.first + index, keys[index], 1, partial(self._on_row, span, index, decoders)

    def _on_row(self, span: Span, index: int, decoders: Any, attempt: int) -> Awaitable[Any]:
        row = pickle.loads(span.blobs[index]) if attempt else span.rows[index]
        return apply_to_row(self.station.caller.invoke, self.steps, row, decoders)  # type: ignore[arg-type]

    def _on_batch(self, span: Span, good: Any, attempt: int) -> Awaitable[Any]:
        records, form = span.records, self.options.batch_format

        def rows(fresh: bool) -> list[Any]:
            every = records.rows() if fresh else span.rows
            return every if len(good) == len(every) else [every[index] for index in good]

        def table(fresh: bool = True) -> pa.Table:
            return records.table if isinstance(records, Columns) else table_from_rows(rows(fresh))

        if form == "dict" and not isinstance(records, Columns):
            argument = batch_of_rows(rows(attempt > 0))
        else:
            argument = batch_of_table(table(fresh=False), form)
        invoke, remove = self.station.caller.invoke, self.options.remove_columns
        return apply_to_batch(invoke, self.steps, argument, len(good), table, form, remove)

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
            self._fail(self._place(self._rows_of(position)), error)
        finally:
            self.settled.append(rows)

    def _rows_of(self, position: int) -> list[int]:
        return list(self.batches[position]) if self.options.batched else [position]

    def _locate(self, row: int) -> tuple[Records, int]:
        first, records = next(
            span for span in reversed(self.spans) if span[0] <= row and len(span[1])
        )
        return records, int(row - first)

    def _place(self, rows: list[int]) -> str:
        records, index = self._locate(rows[0])
        place = records.place(index)
        return f"the batch of {len(rows)} rows from {place}" if len(rows) > 1 else place

    def _reject(self, position: int, error: Exception) -> None:
        self._set_aside(self._rows_of(position), error)

    def _set_aside(self, rows: list[int], error: Exception) -> None:
        self.outcome.failed_calls += 1
        if self.board.add_errors() > self.options.max_errors:
            return self._fail(self._place(rows), error)
        line, trace = explain(error, self.setup.secrets)
        for row in rows:
            records, index = self._locate(row)
            (value,) = records.slice(index, index + 1).rows()
            text = value.text if isinstance(value, Malformed) else json.dumps(value, default=str)
            failure = Failure(records.place(index), line, redact(text, self.setup.secrets), trace)
            self.failures[row], trace = failure, ""

    def _fail(self, place: str, error: BaseException) -> None:
        line, trace = explain(error, self.setup.secrets)
        where = f" at {place}" if place else ""
        problem = f"{self.order.chunk.name} failed{where}: {line}\n{trace}".strip()
        self.outcome.problem = self.outcome.problem or problem

    def _write(self, inputs: pa.Table, results: Results) -> Saved:
        counts = results.calls["rows"]
        if not self.station.transform.unbuilt:
            table = take(inputs, np.delete(np.arange(inputs.num_rows), list(self.failures)))
        else:
            if self.options.batched:
                given = (self.batches[position] for position in results.positions)
                lined_up = (
                    rows if len(rows) == count else np.full(count, NO_PARENT)
                    for rows, count in zip(given, counts, strict=True)
                )
                parents = np.concatenate([np.empty(0, np.int64), *lined_up])
            else:
                parents = np.repeat(results.positions, counts)
            table = merge(inputs, parents, results, self.options.remove_columns)
        chunk, failures = self.order.chunk, [self.failures[row] for row in sorted(self.failures)]
        section = Section(self.order.key, self.setup.work, chunk.rows, len(counts), len(failures))
        name = new_name(self.prefix, "arrow")
        return write_checkpoint(
            self.setup.checkpoints, name, section, table, results.ledger(failures)
        )


def _without(results: Results, positions: list[int]) -> Results:
    if not positions:
        return results
    kept = np.flatnonzero(~np.isin(results.positions, positions))
    return Results(
        results.positions[kept], results.calls[kept], results.shapes, results.rows_of(kept)
    )

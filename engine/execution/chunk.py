"""Doing one chunk of one step: key its rows, reuse what is stored, call for the rest, and save."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from prefect_chunks.engine.chunks.blocks import Block, blocks, call_count
from prefect_chunks.engine.chunks.index import Hit
from prefect_chunks.engine.chunks.model import Chunk
from prefect_chunks.engine.chunks.reading import read_slices
from prefect_chunks.engine.execution.calls import calls_of
from prefect_chunks.engine.execution.context import WorkerContext
from prefect_chunks.engine.execution.dispatch import Dispatcher
from prefect_chunks.engine.execution.failures import Failures
from prefect_chunks.engine.execution.journal import Journal, new_name
from prefect_chunks.engine.execution.preview import Preview
from prefect_chunks.engine.execution.reusing import Reused, with_own_calls
from prefect_chunks.engine.execution.shared import Stopped
from prefect_chunks.engine.steps.merging import merge, require_lined_up
from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.exact import blurred_columns, with_natural_types
from prefect_chunks.storage.columns.tables import concat, take
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.ledger import Results, new_ids
from prefect_chunks.storage.parallel import in_background
from prefect_chunks.storage.parts import Content, StoredChunk, content_of, write_content
from prefect_chunks.storage.splits import marked

_FEWEST_ROWS_A_BATCH = 200  # Of a stored table. Each record batch costs its readers some time.


@dataclass(frozen=True, repr=False)
class ChunkTask:
    id: int
    name: str
    key: str
    chunk: Chunk
    index: int
    """How many rows of the step's input come before it."""
    hits: list[Hit]
    again: bool = False
    """Whether this run may have started the chunk before, on a worker that died."""
    dollars_left: float = math.inf
    """Of the budget when the chunk was handed out, for a worker that cannot see the run's count."""


@dataclass
class Outcome:
    saved: StoredChunk | None = None
    calls: int = 0
    """Calls that were made, failed ones included."""
    reused: int = 0
    failed_calls: int = 0
    rows: int = 0
    """Input rows that are finished."""
    cost: float = 0
    reused_cost: float = 0
    unseen: set[str] = field(default_factory=set)
    """The names in `remove_columns` that no input row had."""
    digests: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    problem: str = ""
    """Why there is no checkpoint. Empty if that is because the run was stopped."""
    stops_the_run: bool = False
    started: float = field(default_factory=time.time)
    ended: float = 0


class DeferredWrite(NamedTuple):
    """The rest of a chunk after its last call. It only waits on storage, so another can begin."""

    finish: Callable[[], Outcome]
    size: int
    """The bytes that it holds until then."""


def begin_chunk(context: WorkerContext, task: ChunkTask) -> DeferredWrite | Outcome:
    """Never raises for a failed call or write: finished calls are saved, and the outcome says why."""
    return _Attempt(context, task).begin()


class _Attempt:
    def __init__(self, context: WorkerContext, task: ChunkTask) -> None:
        self.task, self.built, self.config = task, context.built, context.built.config
        step, config = self.built.step, self.config
        self.prefix = f"{config.prefix}-{task.id}"
        self.remove = [*step.options.remove_columns, *(config.job_remove if config.is_last else ())]
        self.outcome = Outcome(unseen=set(self.remove))
        self.failures = Failures(context, task.name)
        self.preview = Preview(task.chunk, task.key, config, self.prefix, self.remove)
        self.journal = Journal(context, self.prefix, self.failures, self.preview.write_if_cheap)
        self._reused: list[Results] = []
        self.dispatcher = Dispatcher(context, self.journal, self.failures)
        self.uncalled: list[int] = []
        """In a dry run, the rows that would be called for."""
        self._saving = in_background(partial(self.journal.keep_saving, self.dispatcher.report))

    def begin(self) -> DeferredWrite | Outcome:
        with self._noting_failure():
            try:
                inputs, reused = self._call()
            finally:
                complete = self.dispatcher.wait()
                made = self.journal.results()
            if complete and not self.failures.problem:
                results = Results.join([*reused, *made], self.config.is_last)
                content, size = self._checkpoint(inputs, results)
                return DeferredWrite(partial(self._store, content), size)
        return self._end()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            pass
        except BaseException as error:
            self.failures.fail(error)

    def _call(self) -> tuple[pa.Table, list[Results]]:
        """Returns the input's columns if the output needs them, and the results that were stored."""
        task, config, hits = self.task, self.config, self.task.hits
        if task.again:
            hits = with_own_calls(hits, task.chunk, task.index, config, f"{self.prefix}-")
        count = call_count(task.chunk, config.keying)
        reused, ids, tables = Reused(hits, count, config, self.remove), new_ids(count), []
        has_calls = bool(self.built.step.functions)
        for block in blocks(task.chunk, config.keying, task.index, config.cache):
            # The keys and the input's columns are taken before any call can change a row.
            missing = reused.missing(block) if has_calls and block.keys else []
            if config.is_last:
                tables.append(block.rows.table(None, self.remove))
            if self.outcome.unseen:
                self.outcome.unseen -= block.rows.names()
            self._reject_malformed(block, has_calls)
            calls = calls_of(block, missing, ids)
            waiting = len(block.good) if calls and config.keying.batch_size else len(calls)
            self.dispatcher.finished_without_call(len(block.rows) - waiting)
            if config.dry:
                self.uncalled += [block.first + at for call in calls for _, at in call.rows]
            else:
                self.dispatcher.start(calls)
        self.dispatcher.flush()
        stored = self._reused = reused.results()
        self.outcome.reused = sum(len(results.positions) for results in stored)
        self.outcome.reused_cost = sum(float(r.ledger.calls["cost"].sum()) for r in stored)
        return concat(tables) if tables else table_of([], 0), stored

    def _reject_malformed(self, block: Block, is_parsed: bool) -> None:
        for at, record in (block.malformed if is_parsed else block.rows.malformed()).items():
            self.failures.reject([(block, at)], SourceError(record.reason))

    def _checkpoint(self, inputs: pa.Table, results: Results) -> tuple[Content, int]:
        ledger, aside, config = results.ledger, self.failures.set_aside, self.config
        ledger.skipped = np.array(sorted({*aside, *self.uncalled}), np.uint32)
        ledger.failures = [aside[row] for row in sorted(aside)]
        functions = self.built.step.functions
        assert (
            not functions
            or ledger.calls["inputs"].sum() + len(ledger.skipped) == self.task.chunk.rows
        )
        if not functions:
            table = take(inputs, np.delete(np.arange(inputs.num_rows), ledger.skipped))
        elif config.is_last:
            # A new column that a lone function sets in its argument is no input column to remove.
            remove = set(self.remove) - (set() if functions[1:] else self.outcome.unseen)
            returned = with_natural_types(results.table)
            table = merge(inputs, ledger.parents(), returned, ledger, remove)
            ledger.exact = blurred_columns(results.table, table.schema)
        else:
            table = results.table
            self._require_lined_up(results)
        small = table.num_columns and table.num_rows < _FEWEST_ROWS_A_BATCH * table[0].num_chunks
        table = table.combine_chunks() if small and table.nbytes < 1 << 30 else table
        task, reads = self.task, self.built.reads()
        section = ledger.section(task.key, config.fingerprint, task.chunk.rows, reads, task.id)
        if config.is_last:
            section, table = marked(section, table, task.chunk.split)
        return content_of(section, table, ledger.encode()), table.nbytes

    def _require_lined_up(self, results: Results) -> None:
        """Say now, before later steps are paid for, if regrouped rows cannot keep an input column."""
        if shapes := [s for s in results.ledger.shapes if s.regrouped and s.dropped is not None]:
            parts = read_slices(self.task.chunk.slices, self.config.cache)
            names = sorted(set().union(*(rows.names() for rows in parts)))
            for shape in shapes:
                require_lined_up(shape, names, [*self.remove, *self.config.job_remove])

    def _store(self, content: Content) -> Outcome:
        with self._noting_failure():
            name = new_name(self.prefix, "arrow")
            self.outcome.saved = write_content(self.config.checkpoints, name, content)
            if not (self.config.is_last or self.config.dry):
                made = [*self._reused, *self.journal.results()]
                self.preview.write_if_cheap(made, self.built.reads())
            self.journal.discard()
        return self._end()

    def _end(self) -> Outcome:
        outcome, dispatcher = self.outcome, self.dispatcher
        self.journal.end()  # Only now: a checkpoint can take longer to write than calls may wait.
        if outcome.saved is None:
            self.journal.save()
            self.preview.write_rest([*self._reused, *self.journal.results()], self.built.reads())
        self._saving.result()
        dispatcher.report()
        outcome.calls, outcome.rows = dispatcher.calls, dispatcher.rows
        outcome.cost = dispatcher.cost
        outcome.problem, outcome.failed_calls = self.failures.problem, self.failures.count
        outcome.stops_the_run = self.failures.stops_the_run
        outcome.digests, outcome.ended = self.built.new_digests(), time.time()
        return outcome

"""The workers of a run on this machine: starting them, and giving them the transform."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.chunk import Order, Outcome, begin_chunk, keys_of_chunk
from prefect_chunks.engine.headstart import take_spare
from prefect_chunks.engine.options import parse_rate
from prefect_chunks.engine.planning import Chunk, Memory
from prefect_chunks.engine.pool import BystanderError, Pool, WorkerDiedError
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.shipping import UnsendableError, send
from prefect_chunks.engine.station import Setup
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.engine.transform.drift import watching_drift
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import SourceError, UsageError
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.redact import redact

_GRACE = 2.0  # How long calls in flight may take to finish and be saved, once a run is stopped.
_FEWEST_FOR_WORKERS = 3
_TURN_SECONDS = 2.0  # How long a chunk waits for the one before it, whose task may have failed.
_MOST_STORING = 16  # Chunks that may wait for their checkpoints to be written while others run.


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Sequence[Any]:
    """The `Spread` of a run on one machine. Reading, hashing and writing release the GIL."""
    threads = ThreadPoolExecutor(4)
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)


def _apply(_station: None, function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def share(total: int | None, parts: int, index: int) -> int | None:
    return total and total // parts + (index < total % parts)


class Crew:
    spread = staticmethod(in_threads)

    def __init__(
        self, request: Request, inputs: Sequence[Input], say: Callable[[str], None]
    ) -> None:
        self.request, self._inputs, self._say = request, inputs, say
        self.width = max(1, request.workers())
        """How many chunks run at once, unless calls are concurrent."""
        self._exits = ExitStack()
        self._placed: threading.Event | None = None
        spare = take_spare() if request.workers() else None
        self._pool = spare.pool if spare else Pool(processes=bool(request.workers()))
        self.scanned = spare.scanned if spare else Memory()
        """What was learnt of the input before the run began."""

    @property
    def board(self) -> Board:
        return self._pool.board

    def warm_up(self) -> None:
        """Let all workers import their libraries while a large input is being planned."""
        self._pool.resize(self.width)

    def scan(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Sequence[Any]:
        """A `Spread` over the workers, for large items of work that would hold the GIL."""
        every = list(items)
        if self.width == 1 or len(every) < _FEWEST_FOR_WORKERS:
            return in_threads(function, every)
        self._pool.resize(min(self.width, len(every)))
        try:
            run = partial(self._pool.run, _apply, function)
            return list(ahead(run, every, 4 * self.width))
        except WorkerDiedError as error:
            raise SourceError(f"Reading the source failed: {error}. No call was made.") from None

    def start(self, setup: Setup, chunks: int) -> None:
        """Get ready to do this many chunks."""
        request, options = self.request, self.request.options

        def install(steps: Any, expected: Mapping[str, str]) -> None:
            shares = [share(request.concurrency, self.width, n) for n in range(self.width)]
            rate = parse_rate(options.rate_limit)
            policies = [Policy(own, options.retries, options.timeout, rate) for own in shares]
            arguments = [(setup, steps, policy, expected) for policy in policies]
            self._pool.install(arguments, side_by_side=bool(request.concurrency))

        self.width = min(self.width, chunks)
        if request.workers():
            if names := sorted(name for source in self._inputs for name in source.script_names):
                reason = f"The rows hold a {names[0]}, which worker processes cannot import"
                remedy = f"define {names[0]} in a module other than the script"
            else:
                try:
                    return send(request.steps, request.raw_recipe, install, importable=True)
                except UnsendableError as error:
                    problem = redact(str(error), request.secrets)
                reason = f"The transform cannot be sent to worker processes ({problem})"
                remedy = "use a class that builds such objects in __init__"
            if options.workers:
                raise UsageError(f"{reason}. Pass workers=0, or {remedy}.")
            self._say(f"{reason}, so it runs in this one. To use them, {remedy}.")
            self._pool.close()
            self._pool, self.width = Pool(processes=False), 1
        self._exits.enter_context(
            watching_drift(request.raw_recipe, request.functions, options.fn_kwargs)
        )
        install(request.steps, {})

    def keys(self, chunks: list[Chunk]) -> Sequence[bytes]:
        with ThreadPoolExecutor(len(chunks)) as threads:
            return list(threads.map(lambda chunk: self._pool.run(keys_of_chunk, chunk), chunks))

    def has_room(self, running: int, rows_started: int) -> bool:
        """Whether to start another chunk. With concurrency, as many run as keep every slot full."""
        options, concurrency = self.request.options, self.request.concurrency
        if running <= self.width or not concurrency:
            return running - min(self._pool.storing, _MOST_STORING) <= self.width
        rows_a_call = min(options.batch_size, options.chunk_size or options.batch_size)
        wanted = 3 * concurrency * (rows_a_call if options.batched else 1)
        return running < 2 * concurrency and rows_started - self.board.rows < wanted

    def job_for(self, order: Order, errors: int) -> Callable[[], Outcome]:
        """What the task for this order calls, given the run's failed calls so far."""
        before, self._placed = self._placed, (placed := threading.Event())

        def job() -> Outcome:
            if before:  # Tasks start in any order, but chunks should not.
                before.wait(_TURN_SECONDS)
            return self._do(order, placed.set)

        return job

    def _do(self, order: Order, placed: Callable[[], None]) -> Outcome:
        """Of several chunks on a worker that died, each is tried alone to find the one at fault."""
        started, retries, alone = time.time(), self.request.options.retries, False
        while True:
            try:
                outcome: Outcome = self._pool.run(begin_chunk, order, alone=alone, placed=placed)
                return outcome
            except WorkerDiedError as error:
                excused = isinstance(error, BystanderError) and not alone
                if self.board.stopped or not (excused or retries):
                    problem = "" if self.board.stopped else f"{order.chunk.name} failed: {error}."
                    return Outcome(problem=problem, started=started, ended=time.time())
                order, alone = replace(order, again=True), alone or excused
                retries -= not excused

    def close(self) -> None:
        self.board.stop()
        with self._exits:
            self._pool.close(_GRACE)

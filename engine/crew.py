"""The workers of a run on this machine: starting them, and giving them the transform."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.chunk import Order, Outcome, do_chunk, keys_of_chunk
from prefect_chunks.engine.options import parse_rate
from prefect_chunks.engine.planning import Chunk
from prefect_chunks.engine.pool import Pool, WorkerDiedError
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.shipping import is_importing, pack
from prefect_chunks.engine.station import Setup
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.engine.transform.version import watching_drift
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.redact import redact

_GRACE = 2.0  # How long calls in flight may take to finish and be saved, once a run is stopped.


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> Sequence[Any]:
    """The `Spread` of a run on one machine. Reading, hashing and writing release the GIL."""
    threads = ThreadPoolExecutor(4)
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)


def share(total: int | None, parts: int, index: int) -> int | None:
    return total and total // parts + (index < total % parts)


class Crew:
    spread = staticmethod(in_threads)

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self.request, self._say = request, say
        self.board = Board()
        self.width = max(1, request.workers())
        """How many chunks run at once, unless calls are concurrent."""
        self._pool: Pool | None = None
        self._exits = ExitStack()

    def warm_up(self) -> None:
        """Let the processes import their libraries while the run is being planned."""
        if self._pool is None and (count := self.request.workers()):
            self._pool = Pool(self.board, count)

    def start(self, setup: Setup, chunks: int) -> None:
        """Get ready to do this many chunks."""
        request, options = self.request, self.request.options

        def install(pool: Pool, steps: Any, expected: dict[str, str]) -> None:
            self.width = min(len(pool), chunks)
            shares = [share(request.concurrency, self.width, n) for n in range(self.width)]
            rate = parse_rate(options.rate_limit)
            policies = [Policy(own, options.retries, options.timeout, rate) for own in shares]
            pool.install([(setup, steps, p, expected) for p in policies], bool(request.concurrency))

        self.warm_up()
        if self._pool:
            recipe = request.raw_recipe
            ways: list[Any] = [((), recipe.imported)] * (not is_importing(recipe.modules)) + [
                (recipe.modules, {})
            ]
            problems = []
            for whole_modules, expected in ways:
                try:
                    return install(self._pool, pack(request.steps, whole_modules), expected)
                except Exception as error:
                    problems.append(redact(str(error), request.secrets))
            reason = f"The transform cannot be sent to worker processes ({'; '.join(problems)})"
            if options.workers:
                raise UsageError(
                    f"{reason}. Pass workers=0, or use a class that builds such objects in __init__."
                )
            self._say(f"{reason}, so it runs in this one.")
            self._pool.close()
        self._exits.enter_context(
            watching_drift(request.raw_recipe, request.functions, options.fn_kwargs)
        )
        self._pool = Pool(self.board, 0)
        install(self._pool, request.steps, {})

    def keys(self, chunks: list[Chunk]) -> Sequence[bytes]:
        pool = self._pool
        assert pool
        with ThreadPoolExecutor(len(chunks)) as threads:
            return list(threads.map(lambda chunk: pool.run(keys_of_chunk, chunk), chunks))

    def has_room(self, running: int, rows_started: int) -> bool:
        """Whether to start another chunk. With concurrency, as many run as keep every slot full."""
        options, concurrency = self.request.options, self.request.concurrency
        if running <= self.width or not concurrency:
            return running <= self.width
        rows_a_call = min(options.batch_size, options.chunk_size or options.batch_size)
        wanted = 3 * concurrency * (rows_a_call if options.batched else 1)
        return running < 2 * concurrency and rows_started - self.board.rows < wanted

    def job_for(self, order: Order, errors: int) -> Callable[[], Outcome]:
        """What the task for this order calls, given the run's failed calls so far."""
        return lambda: self._do(order, self.request.options.retries)

    def _do(self, order: Order, retries: int) -> Outcome:
        assert self._pool
        started = time.time()
        try:
            return self._pool.run(do_chunk, order)
        except WorkerDiedError as error:
            if retries and not self.board.stopped:
                return self._do(replace(order, again=True), retries - 1)
            problem = "" if self.board.stopped else f"{order.chunk.name} failed: {error}."
            return Outcome(problem=problem, started=started, ended=time.time())

    def close(self) -> None:
        self.board.stop()
        with self._exits:
            if self._pool:
                try:
                    self._pool.wait_until_idle(_GRACE)
                finally:
                    self._pool.close()

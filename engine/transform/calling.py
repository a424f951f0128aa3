"""Making calls: one at a time, in threads or on an event loop, with retries, a timeout and a rate."""

import asyncio
import contextvars
import email.utils
import inspect
import os
import queue
import random
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from prefect_chunks.engine.board import Board, Stopped
from prefect_chunks.engine.transform.returns import yielded
from prefect_chunks.engine.transform.steps import Step

T = TypeVar("T")
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 60.0
_POLL = 0.1


_loops: dict[int, asyncio.AbstractEventLoop] = {}
_starting = threading.Lock()


def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the life of the process, because async clients are bound to their first loop."""
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="prefect-chunks", daemon=True).start()
        return _loops[pid]


@dataclass(frozen=True)
class Policy:
    concurrency: int | None
    """Calls in flight in this process. None makes them one at a time, in the chunk's own thread."""
    retries: int
    timeout: float | None
    rate: tuple[float, float] | None


class Caller:
    """Runs the calls of every chunk in one process."""

    def __init__(self, policy: Policy, on_loop: bool) -> None:
        self.policy = policy
        self._on_loop = on_loop
        self._turns = threading.Lock()
        self._loop_turns = asyncio.Lock()
        self._slots = asyncio.Semaphore(policy.concurrency or 1)
        # As many calls wait as run, so that a slot is filled the moment it is free.
        self._room = threading.Semaphore(2 * (policy.concurrency or 1))
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = 0
        self._hiring = threading.Lock()
        self._tasks: set[Any] = set()

    def start(self, call: Coroutine[Any, Any, None]) -> None:
        """Run a call, which reports its own outcome. Blocks while enough calls are waiting."""
        if self.policy.concurrency is None:
            return _run_through(call)
        self._room.acquire()
        if self._on_loop:
            _event_loop().call_soon_threadsafe(self._schedule, call)
            return
        context = contextvars.copy_context()
        self._queue.put(lambda: context.run(_run_through, call))
        with self._hiring:
            if self._threads < self.policy.concurrency:
                self._threads += 1
                # Daemons, so that a call that hangs cannot keep a stopped run from exiting.
                threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self) -> None:
        while call := self._queue.get():
            call()
            self._room.release()

    def _schedule(self, call: Coroutine[Any, Any, None]) -> None:
        async def in_slot() -> None:
            try:
                async with self._slots:
                    await call
            finally:
                call.close()
                self._room.release()

        task = asyncio.ensure_future(in_slot())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)

    async def invoke(self, step: Step, argument: Any) -> Any:
        """What the step returns for this argument, awaited if need be."""
        if self._on_loop and not step.is_async:
            result = await asyncio.to_thread(_called, step, argument)
        else:
            result = step.function(argument, **step.kwargs)
        if type(result) is dict or not (inspect.isawaitable(result) or inspect.isasyncgen(result)):
            return result
        if self._on_loop:
            return await self._awaited(result, argument)
        loop = _event_loop()
        return asyncio.run_coroutine_threadsafe(self._awaited(result, argument), loop).result()

    async def _awaited(self, result: Awaitable[Any] | AsyncIterator[Any], argument: Any) -> Any:
        try:
            async with asyncio.timeout(self.policy.timeout) as limit:
                if isinstance(result, AsyncIterator):
                    return [yielded(item, argument) async for item in result]
                return await result
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no result within timeout={self.policy.timeout:g}") from None
            raise

    async def retrying(
        self, attempt: Callable[[int], Awaitable[T]], board: Board, wanted: Callable[[], bool]
    ) -> T:
        """The result of the first attempt that succeeds.

        Raises:
            Stopped: The run is ending, or the result is no longer `wanted`.
        """
        number = 0
        while True:
            if self.policy.rate:
                await self._turn(board, wanted)
            while not (board.open and wanted()):
                await self._pause(_POLL, board, wanted)
            try:
                return await attempt(number)
            except Exception as error:
                if number == self.policy.retries:
                    raise
                backoff = min(_FIRST_BACKOFF * 2 ** min(number, 30), _LONGEST_BACKOFF)
                delay = retry_after(error) + random.uniform(backoff / 2, backoff)
            await self._pause(delay, board, wanted)
            number += 1

    async def _turn(self, board: Board, wanted: Callable[[], bool]) -> None:
        """Wait for the rate to allow a call. One call watches the clock; the others queue."""

        async def wait() -> None:
            await self._pause(0, board, wanted)
            while self.policy.rate and (delay := board.wait_for_turn(self.policy.rate)):
                await self._pause(delay, board, wanted)

        if self._on_loop:
            async with self._loop_turns:
                await wait()
        else:
            with self._turns:
                await wait()

    async def _pause(self, seconds: float, board: Board, wanted: Callable[[], bool]) -> None:
        end = time.monotonic() + seconds
        while not board.stopped and wanted():
            if (left := min(end - time.monotonic(), _POLL)) <= 0:
                return
            if self._on_loop:
                await asyncio.sleep(left)
            else:
                time.sleep(left)
        raise Stopped


def _called(step: Step, argument: Any) -> Any:
    result = step.function(argument, **step.kwargs)
    return [yielded(item, argument) for item in result] if inspect.isgenerator(result) else result


def _run_through(call: Coroutine[Any, Any, None]) -> None:
    for _ in call.__await__():
        raise RuntimeError("A call that is not on the event loop cannot wait for it.")


def retry_after(error: BaseException) -> float:
    """The seconds that a service asked us to wait, in the places where clients put them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    else:
        headers = getattr(response, "headers", None) or getattr(error, "headers", None)
    named = {str(k).lower(): v for k, v in headers.items()} if hasattr(headers, "items") else {}
    value = named.get("retry-after", getattr(error, "retry_after", None))
    if value is None:
        return retry_after(error.__cause__) if error.__cause__ else 0
    with suppress(TypeError, ValueError):
        return max(0.0, float(value))
    with suppress(TypeError, ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    return 0

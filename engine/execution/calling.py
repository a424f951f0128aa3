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
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from prefect_chunks.engine.execution.shared import Flag, Rate, Shared, Stopped
from prefect_chunks.engine.steps.definition import Function
from prefect_chunks.engine.steps.returns import Snapshot, yielded
from prefect_chunks.storage.errors import InexactError

T = TypeVar("T")
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 60.0
_LEASE_SECONDS = 0.2  # Between looks at a lease that has expired and may yet be renewed.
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
class Limits:
    concurrency: int | None
    """Calls in flight in this process. None makes them one at a time, in the chunk's own thread."""
    retries: int
    timeout: float | None
    job_rate: Rate | None
    step_rate: Rate | None


class Caller:
    """Runs the calls of every chunk in one process."""

    def __init__(self, limits: Limits, shared: Shared, on_loop: bool) -> None:
        self.limits, self._shared = limits, shared
        rates = (shared.step_rate, limits.step_rate), (shared.job_rate, limits.job_rate)
        self._rates = [(limiter, rate) for limiter, rate in rates if rate]
        self._on_loop = on_loop
        self._turns = threading.Lock()
        self._loop_turns = asyncio.Lock()
        self._slots = asyncio.Semaphore(limits.concurrency or 1)
        # As many calls wait as run, so that a slot is filled the moment it is free.
        self._room = threading.Semaphore(2 * (limits.concurrency or 1))
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads = 0
        self._hiring = threading.Lock()
        self._tasks: set[Any] = set()

    def start(self, call: Coroutine[Any, Any, None]) -> None:
        """Run a call, which reports its own outcome. Blocks while enough calls are waiting."""
        if self.limits.concurrency is None:
            return _run_through(call)
        self._room.acquire()
        if self._on_loop:
            _event_loop().call_soon_threadsafe(self._schedule, call)
            return
        context = contextvars.copy_context()
        self._queue.put(lambda: context.run(_run_through, call))
        with self._hiring:
            if self._threads < self.limits.concurrency:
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

    async def invoke(self, function: Function, arguments: Sequence[Any], snapshot: Snapshot) -> Any:
        """What the function returns, awaited if need be, with a `snapshot` of each row it yields."""
        if self._on_loop and not function.is_async:
            result = await asyncio.to_thread(_called, function, arguments, snapshot)
        else:
            result = function.call(*arguments, **function.kwargs)
        if type(result) is dict or not (inspect.isawaitable(result) or inspect.isasyncgen(result)):
            return result
        awaited = self._awaited(result, arguments[0], snapshot)
        if self._on_loop:
            return await awaited
        return asyncio.run_coroutine_threadsafe(awaited, _event_loop()).result()

    async def _awaited(
        self, result: Awaitable[Any] | AsyncIterator[Any], argument: Any, snapshot: Snapshot
    ) -> Any:
        try:
            async with asyncio.timeout(self.limits.timeout) as limit:
                if isinstance(result, AsyncIterator):
                    return [yielded(item, argument, snapshot) async for item in result]
                return await result
        except TimeoutError:
            if limit.expired():
                raise TimeoutError(f"no result within timeout={self.limits.timeout:g}") from None
            raise

    async def retrying(self, attempt: Callable[[int], Awaitable[T]], abandoned: Flag) -> T:
        """The result of the first attempt that succeeds.

        Raises:
            Stopped: The run is ending, or the call's chunk is `abandoned`.
        """
        number = 0
        while True:
            if self._rates:
                await self._turn(abandoned)
            while abandoned.is_set or not self._shared.may_act:
                await self._pause(_LEASE_SECONDS, abandoned)
            try:
                return await attempt(number)
            except Exception as error:
                if number == self.limits.retries or isinstance(error, InexactError):
                    raise
                backoff = min(_FIRST_BACKOFF * 2 ** min(number, 30), _LONGEST_BACKOFF)
                delay = retry_after(error) + random.uniform(backoff / 2, backoff)
            await self._pause(delay, abandoned)
            number += 1

    async def _turn(self, abandoned: Flag) -> None:
        """Wait for the rates to allow a call. One call watches the clock; the others queue."""

        async def wait() -> None:
            for limiter, rate in self._rates:
                self._require_wanted(abandoned)
                while delay := limiter.take_turn(rate):
                    await self._pause(delay, abandoned)

        if self._on_loop:
            async with self._loop_turns:
                await wait()
        else:
            with self._turns:
                await wait()

    async def _pause(self, seconds: float, abandoned: Flag) -> None:
        """Sleep, but no longer than the call is wanted."""
        flags = abandoned, self._shared.stop
        if self._on_loop:
            waiting = [flag.on_loop() for flag in flags]
            await asyncio.wait(waiting, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        else:
            futures.wait([flag.future for flag in flags], seconds, futures.FIRST_COMPLETED)
        self._require_wanted(abandoned)

    def _require_wanted(self, abandoned: Flag) -> None:
        if abandoned.is_set or self._shared.stop.is_set:
            raise Stopped


def _called(function: Function, arguments: Sequence[Any], snapshot: Snapshot) -> Any:
    result = function.call(*arguments, **function.kwargs)
    if inspect.isgenerator(result):
        return [yielded(item, arguments[0], snapshot) for item in result]
    return result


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

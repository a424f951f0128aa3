"""Making calls: one at a time, in threads or on an event loop, with retries, a timeout and a rate."""

import asyncio
import contextvars
import inspect
import queue
import random
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent import futures
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prefect_chunks.engine.execution.diagnosis import Diagnosis, diagnose
from prefect_chunks.engine.execution.loop import Loop, event_loop
from prefect_chunks.engine.execution.shared import Flag, Rate, Shared, Stopped
from prefect_chunks.engine.execution.throttle import Throttle
from prefect_chunks.engine.steps.definition import Function
from prefect_chunks.engine.steps.returns import Snapshot, yielded

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 60.0
_LEASE_SECONDS = 0.2  # Between looks at a lease that has expired and may yet be renewed.
_RELEASE_SECONDS = 1.0  # A call that blocks the loop must not keep a stopped run from exiting.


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
        self._arrived: deque[Coroutine[Any, Any, None]] = deque()
        self._is_loop_told, self._ended_on_loop = False, 0
        self._throttle = Throttle() if limits.concurrency else None

    @cached_property
    def _loop(self) -> Loop:
        loop = event_loop()
        loop.users.add(self)
        return loop

    def start(self, call: Coroutine[Any, Any, None]) -> None:
        """Run a call, which reports its own outcome. Blocks while enough calls are waiting."""
        if self.limits.concurrency is None:
            return _run_through(call)
        self._room.acquire()
        if self._on_loop:
            self._arrived.append(call)
            if not self._is_loop_told:
                self._is_loop_told = True
                self._loop.call_soon_threadsafe(self._schedule)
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

    def _schedule(self) -> None:
        self._is_loop_told = False
        while self._arrived:
            task = asyncio.ensure_future(self._in_slot(self._arrived.popleft()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _in_slot(self, call: Coroutine[Any, Any, None]) -> None:
        """Room is made for many calls at once: waking a chunk's thread for each would slow the loop."""
        try:
            async with self._slots:
                await call
        finally:
            call.close()
            self._ended_on_loop += 1
            if 2 * self._ended_on_loop >= (self.limits.concurrency or 1):
                self._room.release(self._ended_on_loop)
                self._ended_on_loop = 0

    def close(self) -> None:
        for _ in range(self._threads):
            self._queue.put(None)
        for task in list(self._tasks):
            task.get_loop().call_soon_threadsafe(task.cancel)
        if "_loop" in vars(self):
            released = asyncio.run_coroutine_threadsafe(self._loop.release(self), self._loop)
            futures.wait([released], _RELEASE_SECONDS)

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
        return asyncio.run_coroutine_threadsafe(awaited, self._loop).result()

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

    async def attempt_each[T](
        self,
        items: Iterable[T],
        attempt: Callable[[T], Awaitable[None]],
        give_up: Callable[[T, BaseException], Iterable[T]],
        abandoned: Flag,
    ) -> None:
        """Attempt the items in turn, each until it succeeds or has no retry left.

        `give_up` then hears of its error, and returns any items to attempt in its place.

        Raises:
            Stopped: The run is ending, or the items' chunk is `abandoned`.
        """
        may_call, throttle = self._shared.may_call, self._throttle
        for item in items:
            failures = 0
            while True:
                if throttle or self._rates or abandoned.is_set or not may_call():
                    await self._turn(abandoned)
                verdict = None
                try:
                    await attempt(item)
                    break
                except BaseException as error:
                    verdict = diagnose(error)
                    if (delay := self._retry_delay(error, verdict, failures)) is None:
                        instead = give_up(item, error)
                finally:
                    if throttle:
                        throttle.leave(verdict is not None and verdict.kind == "throttled")
                if delay is None:
                    await self.attempt_each(instead, attempt, give_up, abandoned)
                    break
                await self._pause(delay, abandoned)
                failures += 1

    def _retry_delay(self, error: BaseException, verdict: Diagnosis, failures: int) -> float | None:
        """The seconds until the next attempt, if there is one. A service's wait holds the whole step."""
        is_final = verdict.kind in ("final", "fatal") or not isinstance(error, Exception)
        is_last = is_final or failures == self.limits.retries
        if verdict.wait and (verdict.kind == "throttled" or not is_last):
            wait = min(verdict.wait, _LONGEST_BACKOFF) if is_last else verdict.wait
            self._shared.resume_at.raise_to(time.time() + wait)
        backoff = min(_FIRST_BACKOFF * 2 ** min(failures, 30), _LONGEST_BACKOFF)
        return None if is_last else verdict.wait + random.uniform(backoff / 2, backoff)

    async def _turn(self, abandoned: Flag) -> None:
        """Wait until a call may start, and count it as in flight. One call watches; others queue."""
        if self._on_loop:
            async with self._loop_turns:
                await self._wait_for_turn(abandoned)
        else:
            with self._turns:
                await self._wait_for_turn(abandoned)

    async def _wait_for_turn(self, abandoned: Flag) -> None:
        shared = self._shared
        while (delay := shared.resume_at.value - time.time()) > 0:
            await self._pause(delay, abandoned)
        while self._throttle and (has_room := self._throttle.enter()):
            await self._pause(None, abandoned, has_room)
        try:
            for limiter, rate in self._rates:
                self._require_wanted(abandoned)
                while delay := limiter.take_turn(rate):
                    await self._pause(delay, abandoned)
            while abandoned.is_set or not shared.may_act:
                await self._pause(_LEASE_SECONDS, abandoned)
            if shared.dollars.value >= shared.budget.value:
                shared.stop.set()
                raise Stopped
        except BaseException:
            if self._throttle:
                self._throttle.leave(throttled=False)
            raise

    async def _pause(self, seconds: float | None, abandoned: Flag, *others: Flag) -> None:
        """Sleep until the time is up or one of `others` is set, but no longer than the call is wanted."""
        flags = abandoned, self._shared.stop, *others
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

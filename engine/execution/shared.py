"""What the processes of a run on one machine share: a stop flag, counters and rate limits."""

import asyncio
import fcntl
import math
import mmap
import os
import select
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress

Rate = tuple[float, float]
"""So many calls in so many seconds."""
_NUMBERS = 9
_LEASE, _ERRORS, _ROWS, _CALLS, _DOLLARS, _JOB_RATE, _STEP_RATE, _BUDGET, _RESUME = range(_NUMBERS)


class Stopped(BaseException):
    """The run is ending, so no call may start. Not an `Exception`, so that nothing retries it."""


class Flag:
    """Set once, from any thread. A thread waits on its `future`, and a coroutine on `on_loop()`."""

    def __init__(self) -> None:
        self.is_set = False
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._on_loop: asyncio.Future[None] | None = None

    def on_loop(self) -> asyncio.Future[None]:
        self._on_loop = self._on_loop or asyncio.wrap_future(self.future)
        return self._on_loop

    def set(self) -> None:
        self.is_set = True
        with suppress(InvalidStateError):
            self.future.set_result(None)


class StopFlag(Flag):
    """A flag that any process can set for all, by a byte in a pipe that nobody empties."""

    def __init__(self, reading: int, writing: int) -> None:
        super().__init__()
        self._reading, self._writing = open(reading, "rb", 0), open(writing, "wb", 0)  # noqa: SIM115
        threading.Thread(target=self._watch, daemon=True).start()

    def __del__(self) -> None:
        self._reading.close()
        self._writing.close()

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._reading, select.POLLIN)
        poll.poll()
        super().set()

    def set(self) -> None:
        if not self.is_set:
            self._writing.write(b".")
        super().set()


class _Memory:
    """A few floats in a mapped file, and a lock that holds for threads and processes."""

    def __init__(self, descriptor: int) -> None:
        self._file = open(descriptor, "rb+")  # noqa: SIM115
        os.ftruncate(descriptor, 8 * _NUMBERS)
        self.cells = memoryview(mmap.mmap(descriptor, 8 * _NUMBERS)).cast("d")
        self._threads = threading.Lock()

    def __del__(self) -> None:
        self._file.close()

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._threads:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)


class Counter:
    def __init__(self, memory: _Memory, cell: int) -> None:
        self._memory, self._cell = memory, cell

    @property
    def value(self) -> float:
        return self._memory.cells[self._cell]

    def set(self, value: float) -> None:
        self._memory.cells[self._cell] = value

    def add(self, amount: float) -> float:
        """Returns the new total."""
        with self._memory.locked():
            self._memory.cells[self._cell] += amount
            return self.value

    def raise_to(self, value: float) -> None:
        with self._memory.locked():
            self.set(max(self.value, value))


class RateLimiter:
    def __init__(self, memory: _Memory, cell: int) -> None:
        self._memory, self._next_turn = memory, Counter(memory, cell)

    def take_turn(self, rate: Rate) -> float:
        """Take the turn to start a call and return 0, or return the seconds until the next turn.

        Turns are evenly spaced at 96% of the rate. A late one may be made up for, by less than that
        margin, so no window of the rate's period holds more than its calls.
        """
        calls, period = rate
        with self._memory.locked():
            now, due = time.monotonic(), self._next_turn.value
            if now < due:
                return due - now
            start = max(due, now - min(0.015 * period, 0.05)) if due else now
            self._next_turn.set(start + period / calls / 0.96)
            return 0

    def reset(self) -> None:
        self._next_turn.set(0)


class Shared:
    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """New state, or that of another process through the `descriptors` inherited from it."""
        is_new = not descriptors
        if is_new:
            with tempfile.TemporaryFile() as file:
                descriptors = [os.dup(file.fileno()), *os.pipe()]
        self.descriptors = descriptors
        memory = _Memory(descriptors[0])
        self._cells = memory.cells
        self.stop = StopFlag(*descriptors[1:])
        self.lease_expires = Counter(memory, _LEASE)
        """The time until which calls may start, unless the lease is renewed."""
        self.errors = Counter(memory, _ERRORS)
        """Failed calls, over all steps."""
        self.rows = Counter(memory, _ROWS)
        """Input rows that are finished, over all steps."""
        self.calls = Counter(memory, _CALLS)
        self.dollars = Counter(memory, _DOLLARS)
        self.job_rate = RateLimiter(memory, _JOB_RATE)
        self.step_rate = RateLimiter(memory, _STEP_RATE)
        self.budget = Counter(memory, _BUDGET)
        """The `dollars` from which no call starts."""
        self.resume_at = Counter(memory, _RESUME)
        """The time until which a service has asked the running step to wait."""
        if is_new:
            self.lease_expires.set(math.inf)
            self.budget.set(math.inf)

    @property
    def may_act(self) -> bool:
        """Whether this run may start a call or delete a file."""
        return not self.stop.is_set and time.time() < self.lease_expires.value

    def may_call(self) -> bool:
        """Whether nothing that the run shares holds a call back. It is asked for every row."""
        cells = self._cells
        is_funded = cells[_DOLLARS] < cells[_BUDGET]
        return is_funded and cells[_RESUME] <= time.time() < cells[_LEASE] and not self.stop.is_set

"""A few numbers in shared memory, by which a run's processes stop, pace and count together."""

import fcntl
import math
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_STOPPED, _DEADLINE, _NEXT_CALL, _ERRORS, _ROWS = range(5)
_SIZE = 5 * 8


class Stopped(BaseException):
    """The run is ending, so no call may start. Not an `Exception`, so that nothing retries it."""


class Board:
    def __init__(self, descriptor: int | None = None) -> None:
        """A new board, or that of another process through an inherited `descriptor`."""
        self._file = tempfile.TemporaryFile() if descriptor is None else open(descriptor, "rb+")  # noqa: SIM115
        self.descriptor = self._file.fileno()
        os.ftruncate(self.descriptor, _SIZE)
        self._cells = memoryview(mmap.mmap(self.descriptor, _SIZE)).cast("d")
        self._threads = threading.Lock()
        if descriptor is None:
            self.allow_until(math.inf)

    def __del__(self) -> None:
        self._file.close()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._threads:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def stop(self) -> None:
        self._cells[_STOPPED] = 1

    @property
    def stopped(self) -> bool:
        return bool(self._cells[_STOPPED])

    def allow_until(self, deadline: float) -> None:
        """Let calls start until this time, when the lease expires unless it is renewed."""
        self._cells[_DEADLINE] = deadline

    @property
    def open(self) -> bool:
        """Whether this run may start a call or delete a file."""
        return not self._cells[_STOPPED] and time.time() < self._cells[_DEADLINE]

    def wait_for_turn(self, rate: tuple[float, float]) -> float:
        """Take the turn to start a call and return 0, or return the seconds until the next turn.

        Turns are evenly spaced at 96% of the rate. A late one may be made up for, by less than that
        margin, so no window of the rate's period holds more than its calls.
        """
        calls, period = rate
        with self._locked():
            now, due = time.monotonic(), self._cells[_NEXT_CALL]
            if now < due:
                return due - now
            start = max(due, now - min(0.015 * period, 0.05)) if due else now
            self._cells[_NEXT_CALL] = start + period / calls / 0.96
            return 0

    def _add(self, cell: int, amount: int) -> int:
        with self._locked():
            self._cells[cell] += amount
            return int(self._cells[cell])

    def add_errors(self, count: int = 1) -> int:
        """Count failed calls, and return how many the run has had."""
        return self._add(_ERRORS, count)

    def add_rows(self, count: int) -> None:
        self._add(_ROWS, count)

    @property
    def rows(self) -> int:
        """The input rows that chunks have dealt with in this run."""
        return int(self._cells[_ROWS])

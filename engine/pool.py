"""Worker processes that never import Prefect or the user's script, and end with their parent.

The standard pools import `__main__` again, and break as a whole when one process dies.
"""

import contextvars
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.channel import Channel
from prefect_chunks.engine.worker import FREE, Desk, Request, install
from prefect_chunks.storage.errors import ChunksError

_START = """
import gc, sys
gc.disable()
channel, board, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from prefect_chunks.engine.worker import main
main(int(channel), int(board))
"""
# Left alone, glibc hands each large buffer back to the system, which then clears new pages for the next.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Arrow's allocator keeps freed pages for a second, in which a worker frees over 50 MB.
_MALLOC["MIMALLOC_PURGE_DELAY"] = "100"


class WorkerDiedError(ChunksError):
    """A worker ended while it had work."""


class BystanderError(WorkerDiedError):
    """It had other work too, which may be what ended it."""


class _Worker:
    """A thread of this process."""

    def __init__(self, board: Board, changed: threading.Condition) -> None:
        self.pending: dict[int, Future[Any]] = {}
        self.busy: set[int] = set()
        """The pending requests, other than those that only wait on storage."""
        self.sole: int | None = None
        """A request that has this worker to itself while it is pending."""
        self.installed: Future[Any] | None = None
        self.ended: str | None = None
        self._numbers = itertools.count()
        self._changed = changed
        self._start(board)

    def _start(self, board: Board) -> None:
        self._desk = Desk(board, self._resolve)
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._desk.serve], daemon=True).start()

    def _send(self, request: Request) -> None:
        self._desk.requests.put(request)

    def send(self, number: int, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            if function is not install and self.installed:
                self.installed.result()
            self._send((number, function, arguments))
        except Exception as error:
            self._resolve(number, None, error)

    def book(self) -> tuple[int, Future[Any]]:
        """The number of a request to `send`, and its reply."""
        future: Future[Any] = Future()
        with self._changed:
            self.pending[number := next(self._numbers)] = future
            self.busy.add(number)
            if self.ended:
                self._resolve(number, None, WorkerDiedError(self.ended))
        return number, future

    def _resolve(self, number: int, value: Any, error: BaseException | None) -> None:
        with self._changed:
            self.busy.discard(number)
            if value is not FREE and (future := self.pending.pop(number, None)):
                future.set_exception(error) if error else future.set_result(value)
            self._changed.notify_all()

    def _end(self, reason: str) -> None:
        with self._changed:
            self.ended, suspects = reason, set(self.busy or self.pending)
            for number in list(self.pending):
                kind = WorkerDiedError if suspects == {number} else BystanderError
                self._resolve(number, None, kind(reason))

    def close(self) -> None:
        self._desk.requests.put(None)
        self._end("the run was stopped")


class _Process(_Worker):
    def _start(self, board: Board) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._process: Future[subprocess.Popen[bytes]] = Future()
        self._watcher = threading.Thread(target=self._watch, args=(theirs, board), daemon=True)
        self._watcher.start()
        self._process.result()

    def _watch(self, theirs: socket.socket, board: Board) -> None:
        # Linux ties a child's life to the thread that started it, so this one starts it and stays.
        descriptors = [theirs.fileno(), board.descriptor]
        command = [sys.executable, "-c", _START, *map(str, descriptors), *map(os.fspath, sys.path)]
        try:
            with theirs:
                process = subprocess.Popen(
                    command,
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    env=_MALLOC | os.environ,
                )
        except OSError as error:
            return self._process.set_exception(error)
        self._process.set_result(process)
        threading.Thread(target=self._receive, daemon=True).start()
        code = process.wait()
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        hint = (
            " (often for want of memory: lower workers or chunk_size)" if how == "SIGKILL" else ""
        )
        self._end(f"its worker process ended with {how}{hint}")

    def _receive(self) -> None:
        self._channel.listen(self._resolve, lambda n, error: self._resolve(n, None, error))

    def _send(self, request: Request) -> None:
        with suppress(OSError):  # The watcher reports a dead process.
            self._channel.send(*request)

    def close(self) -> None:
        self._process.result().kill()
        self._watcher.join()


class Pool:
    """Runs `function(station, *arguments)` on the least busy worker. A dead one is replaced."""

    def __init__(self, processes: bool) -> None:
        """A pool of one process, or else of one thread."""
        self.board = Board()
        self._changed = threading.Condition()
        self._hire = partial(_Process if processes else _Worker, self.board, self._changed)
        self._workers: list[_Worker] = [self._hire()]
        self._installs: Sequence[tuple[Any, ...]] = ()
        self._most = 1
        self._waiting_alone = 0
        self._closed = False

    @property
    def storing(self) -> int:
        """How many requests only wait on storage."""
        with self._changed:
            return sum(len(worker.pending) - len(worker.busy) for worker in self._workers)

    def resize(self, count: int) -> None:
        while len(self._workers) > count:
            self._workers.pop().close()
        self._workers += [self._hire() for _ in range(count - len(self._workers))]

    def install(self, arguments: Sequence[tuple[Any, ...]], side_by_side: bool) -> None:
        """Have a worker for each tuple of arguments, with a station made from them.

        Raises what the first worker does. The others join in once they have started.
        """
        self.resize(len(arguments))
        self._installs, self._most = arguments, sys.maxsize if side_by_side else 1
        self._install(0).result()
        for at in range(1, len(arguments)):
            self._install(at)

    def _install(self, at: int) -> Future[Any]:
        worker = self._workers[at]
        number, worker.installed = worker.book()
        worker.send(number, install, self._installs[at])
        return worker.installed

    def _take(self, alone: bool) -> _Worker | None:
        if self._waiting_alone and not alone:
            return None
        for at, worker in sorted(enumerate(self._workers), key=lambda pair: len(pair[1].busy)):
            if worker.ended and not self._closed:
                self._workers[at] = self._hire()
                if self._installs:
                    self._install(at)
                return self._workers[at]
            has_room = not worker.pending if alone else len(worker.busy) < self._most
            if has_room and worker.sole not in worker.pending:
                return worker
        return None

    def run(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        alone: bool = False,
        placed: Callable[[], None] = lambda: None,
    ) -> Any:
        """With `alone`, the worker holds no other request. `placed` is told once one is chosen."""
        with self._changed:
            self._waiting_alone += alone
            worker = self._changed.wait_for(partial(self._take, alone))
            assert worker
            self._waiting_alone -= alone
            number, future = worker.book()
            worker.sole = number if alone else None
            self._changed.notify_all()
        placed()
        worker.send(number, function, arguments)
        return future.result()

    def close(self, grace: float = 0) -> None:
        """End the workers, once they are idle or after `grace` seconds."""

        def is_idle(worker: _Worker) -> bool:
            return not worker.pending or bool(worker.installed and not worker.installed.done())

        try:
            with self._changed:
                self._closed = True
                self._changed.wait_for(lambda: all(map(is_idle, self._workers)), grace)
        finally:
            for worker in self._workers:
                worker.close()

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
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.worker import Desk, Request, install
from prefect_chunks.storage.errors import ChunksError

T = TypeVar("T")
_START = """
import sys
channel, board, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from prefect_chunks.engine.worker import main
main(int(channel), int(board))
"""


class WorkerDiedError(ChunksError):
    """A worker ended while it had work."""


class _Worker:
    """A thread of this process."""

    def __init__(self, board: Board) -> None:
        self.pending: dict[int, Future[Any]] = {}
        self.load = 0
        self.installed: Future[Any] | None = None
        self.ended: str | None = None
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        self._start(board)

    def _start(self, board: Board) -> None:
        self._desk = Desk(board, self._resolve)
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._desk.serve], daemon=True).start()

    def _send(self, request: Request) -> None:
        self._desk.requests.put(request)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self.ended:
                future.set_exception(WorkerDiedError(self.ended))
                return future
            self.pending[number := next(self._numbers)] = future
        self._send((number, function, arguments))
        return future

    def _resolve(self, number: int, value: Any, error: BaseException | None) -> None:
        if future := self.pending.pop(number, None):
            future.set_exception(error) if error else future.set_result(value)

    def _end(self, reason: str) -> None:
        with self._lock:
            self.ended = reason
        for number in list(self.pending):
            self._resolve(number, None, WorkerDiedError(reason))

    def close(self) -> None:
        self._desk.requests.put(None)
        self._end("the run was stopped")


class _Process(_Worker):
    def _start(self, board: Board) -> None:
        ours, theirs = socket.socketpair()
        self._connection, self._sending = Connection(ours.detach()), threading.Lock()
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
                process = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL)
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
        with suppress(EOFError, OSError):
            while True:
                self._resolve(*self._connection.recv())

    def _send(self, request: Request) -> None:
        with self._sending, suppress(OSError):  # The watcher reports a dead process.
            self._connection.send(request)

    def close(self) -> None:
        self._process.result().kill()
        self._watcher.join()


class Pool:
    """Runs `function(station, *arguments)` on the least busy worker. A dead one is replaced."""

    def __init__(self, processes: bool) -> None:
        """A pool of one process, or else of one thread."""
        self.board = Board()
        self._kind = _Process if processes else _Worker
        self._workers: list[_Worker] = [self._kind(self.board)]
        self._installs: Sequence[tuple[Any, ...]] = ()
        self._most = 1
        self._closed = False
        self._changed = threading.Condition()

    def resize(self, count: int) -> None:
        while len(self._workers) > count:
            self._workers.pop().close()
        self._workers += [self._kind(self.board) for _ in range(count - len(self._workers))]

    def install(self, arguments: Sequence[tuple[Any, ...]], side_by_side: bool) -> None:
        """Have a worker for each tuple of arguments, with a station made from them.

        Raises what the first worker does. The others join in once they have started.
        """
        self.resize(len(arguments))
        self._installs, self._most = arguments, sys.maxsize if side_by_side else 1
        self._workers[0].submit(install, *arguments[0]).result()
        for at in range(1, len(arguments)):
            self._install(at)

    def _install(self, at: int) -> None:
        worker = self._workers[at]
        worker.load += 1
        worker.installed = worker.submit(install, *self._installs[at])
        worker.installed.add_done_callback(lambda _: self._release(worker))

    def _release(self, worker: _Worker) -> None:
        with self._changed:
            worker.load -= 1
            self._changed.notify_all()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        with self._changed:
            self._changed.wait_for(lambda: min(w.load for w in self._workers) < self._most)
            at = min(range(len(self._workers)), key=lambda at: self._workers[at].load)
            if self._workers[at].ended and not self._closed:
                self._workers[at] = self._kind(self.board)
                self._install(at)
            worker = self._workers[at]
            worker.load += 1
        try:
            if worker.installed:
                worker.installed.result()
            result: T = worker.submit(function, *arguments).result()
            return result
        finally:
            self._release(worker)

    def close(self, grace: float = 0) -> None:
        """End the workers, once they are idle or after `grace` seconds."""

        def is_idle(worker: _Worker) -> bool:
            return not worker.load or bool(worker.installed and not worker.installed.done())

        try:
            with self._changed:
                self._closed = True
                self._changed.wait_for(lambda: all(map(is_idle, self._workers)), grace)
        finally:
            for worker in self._workers:
                worker.close()

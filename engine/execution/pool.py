"""Worker processes that never import Prefect or the user's script, and end with their parent.

The standard pools and Pebble import `__main__` again. loky breaks as a whole when one process dies,
and all of them give a process one task at a time, so that it would idle while a chunk is uploaded.
"""

import contextvars
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from prefect_chunks.engine.execution.channel import Channel
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.execution.worker import Message, ReplyKind, Worker
from prefect_chunks.storage.errors import ChunksError

Environment = Mapping[str, str]
_START = """
import gc, sys
gc.disable()
descriptors, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from prefect_chunks.engine.execution.worker import main
main(list(map(int, descriptors.split())))
"""
# Left alone, glibc hands each large buffer back to the system, which then clears new pages for the next.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# Arrow's allocator keeps freed pages for a second, in which a worker frees over 50 MB.
_MALLOC["MIMALLOC_PURGE_DELAY"] = "100"


class WorkerDiedError(ChunksError):
    """A worker ended while it had work."""


class BystanderError(WorkerDiedError):
    """It had other work too, which may be what ended it."""


class _Thread:
    """The pool's end of a worker that is a thread of this process."""

    def __init__(
        self, shared: Shared, changed: threading.Condition, environment: Environment
    ) -> None:
        self.environment = environment
        self.pending: dict[int, Future[Any]] = {}
        self.busy: set[int] = set()
        """The pending messages, other than those that only wait on storage."""
        self.sole: int | None = None
        """A message that has this worker to itself while it is pending."""
        self.started_step: Future[Any] | None = None
        self.ended: str | None = None
        self._numbers = itertools.count()
        self._changed = changed
        self._start(shared)

    def _start(self, shared: Shared) -> None:
        self._worker = Worker(shared, self._resolve)
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=[self._worker.serve], daemon=True).start()

    def _deliver(self, message: Message) -> None:
        self._worker.messages.put(message)

    def reserve(self) -> tuple[int, Future[Any]]:
        """The number of a message to `send`, and its reply."""
        future: Future[Any] = Future()
        with self._changed:
            self.pending[number := next(self._numbers)] = future
            self.busy.add(number)
            if self.ended:
                self._resolve(number, "error", WorkerDiedError(self.ended))
        return number, future

    def send(self, number: int, method: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        try:
            if method is Worker.do_chunk and self.started_step:
                self.started_step.result()
            self._deliver((number, method, arguments))
        except Exception as error:
            self._resolve(number, "error", error)

    def _resolve(self, number: int, kind: ReplyKind, value: Any) -> None:
        with self._changed:
            self.busy.discard(number)
            if kind != "idle" and (future := self.pending.pop(number, None)):
                future.set_exception(value) if kind == "error" else future.set_result(value)
            self._changed.notify_all()

    def _end(self, reason: str) -> None:
        with self._changed:
            self.ended, suspects = reason, set(self.busy or self.pending)
            for number in list(self.pending):
                kind = WorkerDiedError if suspects == {number} else BystanderError
                self._resolve(number, "error", kind(reason))

    def close(self) -> None:
        self._worker.messages.put(None)
        self._end("the run was stopped")


class _Process(_Thread):
    def _start(self, shared: Shared) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._process: Future[subprocess.Popen[bytes]] = Future()
        self._watcher = threading.Thread(target=self._watch, args=(theirs, shared), daemon=True)
        self._watcher.start()
        self._process.result()

    def _watch(self, theirs: socket.socket, shared: Shared) -> None:
        # Linux ties a child's life to the thread that started it, so this one starts it and stays.
        descriptors = [theirs.fileno(), *shared.descriptors]
        arguments = [" ".join(map(str, descriptors)), *map(os.fspath, sys.path)]
        try:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-c", _START, *arguments],
                    pass_fds=descriptors,
                    stdin=subprocess.DEVNULL,
                    env={**_MALLOC, **os.environ, **self.environment},
                )
        except OSError as error:
            return self._process.set_exception(error)
        self._process.set_result(process)
        threading.Thread(target=self._listen, daemon=True).start()
        code = process.wait()
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        if how == "SIGKILL":
            how += " (often for want of memory: lower workers or chunk_size)"
        self._end(f"its worker process ended with {how}")

    def _listen(self) -> None:
        self._channel.listen(self._resolve, lambda n, error: self._resolve(n, "error", error))

    def _deliver(self, message: Message) -> None:
        with suppress(OSError):  # The watcher reports a dead process.
            self._channel.send(*message)

    def close(self) -> None:
        self._process.result().kill()
        self._watcher.join()


class Pool:
    """Runs a method of `Worker` on the least busy worker. A dead one is replaced."""

    def __init__(self, shared: Shared, processes: bool) -> None:
        self._changed = threading.Condition()
        self._new_worker = partial(_Process if processes else _Thread, shared, self._changed)
        self._workers: list[_Thread] = []
        self._step: Sequence[tuple[Any, ...]] = ()
        self._most = 1
        self._waiting_alone = 0
        self._closed = False

    @property
    def storing(self) -> int:
        """How many chunks only wait on storage."""
        with self._changed:
            return sum(len(worker.pending) - len(worker.busy) for worker in self._workers)

    def resize(self, environments: Sequence[Environment]) -> None:
        """Have a worker with each of these environments, keeping those that fit. They have no step."""
        old, self._workers, self._step, self._most = self._workers, [], (), 1
        for worker, environment in itertools.zip_longest(old, environments):
            if worker and worker.environment == environment:
                self._workers.append(worker)
                continue
            if worker:
                worker.close()
            if environment is not None:
                self._workers.append(self._new_worker(environment))

    def start_step(self, arguments: Sequence[tuple[Any, ...]], concurrent: bool) -> None:
        """Give each worker a step, with its own arguments to `Worker.start_step`.

        Raises what the first worker does. The others join in once they have started.
        """
        self._step, self._most = arguments, sys.maxsize if concurrent else 1
        self._start_step(0).result()
        for at in range(1, len(arguments)):
            self._start_step(at)

    def _start_step(self, at: int) -> Future[Any]:
        worker = self._workers[at]
        number, worker.started_step = worker.reserve()
        worker.send(number, Worker.start_step, self._step[at])
        return worker.started_step

    def _choose(self, alone: bool) -> _Thread | None:
        if self._waiting_alone and not alone:
            return None
        for at, worker in sorted(enumerate(self._workers), key=lambda pair: len(pair[1].busy)):
            if worker.ended and not self._closed:
                self._workers[at] = self._new_worker(worker.environment)
                if self._step:
                    self._start_step(at)
                return self._workers[at]
            has_room = not worker.pending if alone else len(worker.busy) < self._most
            if has_room and worker.sole not in worker.pending:
                return worker
        return None

    def run(
        self,
        method: Callable[..., Any],
        *arguments: Any,
        alone: bool = False,
        placed: Callable[[], None] = lambda: None,
    ) -> Any:
        """With `alone`, the worker holds no other message. `placed` is told once one is chosen."""
        with self._changed:
            self._waiting_alone += alone
            worker = self._changed.wait_for(partial(self._choose, alone))
            assert worker
            self._waiting_alone -= alone
            number, future = worker.reserve()
            worker.sole = number if alone else None
            self._changed.notify_all()
        placed()
        worker.send(number, method, arguments)
        return future.result()

    def close(self, grace: float = 0) -> None:
        """End the workers, once they are idle or after `grace` seconds."""

        def is_idle(worker: _Thread) -> bool:
            return not worker.pending or bool(
                worker.started_step and not worker.started_step.done()
            )

        try:
            with self._changed:
                self._closed = True
                self._changed.wait_for(lambda: all(map(is_idle, self._workers)), grace)
        finally:
            for worker in self._workers:
                worker.close()

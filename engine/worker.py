"""A worker: does what the flow's process asks, as a process of its own or as a thread of that one."""

import contextvars
import ctypes
import gc
import importlib
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.channel import Channel
from prefect_chunks.engine.station import Later, Setup, Station, Transform
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.storage.errors import ChunksError

Request = tuple[int, Callable[..., Any], tuple[Any, ...]]
Reply = Callable[[int, Any, BaseException | None], None]
FREE = ...
"""An early reply: the worker can take another request, and the real reply follows."""
_MOST_HELD = 32 << 20
_LARGEST_BESIDE = 80 << 20  # Rows past this are stored before more are read.
_PR_SET_PDEATHSIG = 1


class Desk:
    """Runs requests in order, or side by side once it has a station whose calls are concurrent."""

    def __init__(self, board: Board, reply: Reply) -> None:
        self.board, self.reply = board, reply
        self.station: Station | None = None
        self.requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._finishing: list[tuple[threading.Thread, int]] = []

    @property
    def _side_by_side(self) -> bool:
        return bool(self.station and self.station.caller.policy.concurrency)

    def serve(self) -> None:
        while request := self.requests.get():
            number, function, arguments = request
            work = partial(function, self if function is install else self.station, *arguments)
            if self._side_by_side:
                self._in_thread(number, work)
            else:
                self._answer(number, work)
            del request, arguments, work
        if self.station:
            self.station.caller.close()

    def _in_thread(self, number: int, work: Callable[[], Any]) -> threading.Thread:
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(self._answer, number, work), daemon=True)
        thread.start()
        return thread

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        try:
            result = work()
            if not isinstance(result, Later):
                self.reply(number, result, None)
            elif self._side_by_side or result.size > _LARGEST_BESIDE:
                self.reply(number, result.finish(), None)
            else:
                self._finish_beside(number, result)
        except BaseException as error:
            plain = isinstance(error, ChunksError)  # Others may not survive pickling.
            self.reply(
                number, None, error if plain else RuntimeError(f"{type(error).__name__}: {error}")
            )

    def _finish_beside(self, number: int, later: Later) -> None:
        """Leave it to a thread, once earlier ones have made room in memory."""
        held = [(thread, size) for thread, size in self._finishing if thread.is_alive()]
        while held and later.size + sum(size for _, size in held) > _MOST_HELD:
            held.pop(0)[0].join()
        self.reply(number, FREE, None)
        self._finishing = [*held, (self._in_thread(number, later.finish), later.size)]


def install(
    desk: Desk, setup: Setup, steps: Any, policy: Policy, expected: Mapping[str, str]
) -> None:
    desk.station = Station(setup, Transform(steps, expected), policy, desk.board)


def main(channel: int, board: int) -> None:
    if sys.platform == "linux":  # Ends this process with its parent, even inside a long C call.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    for descriptor in (channel, board):
        os.set_inheritable(descriptor, False)
    parent = Channel(socket.socket(fileno=channel))

    def reply(*message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        parent.send(*message)

    desk = Desk(Board(board), reply)

    def receive() -> None:
        parent.listen(lambda *request: desk.requests.put(request), lambda n, e: reply(n, None, e))
        os._exit(0)

    # While the parent is still planning. Arrow imports pandas with its first array.
    for module in ("prefect_chunks.engine.chunk", "pandas"):
        importlib.import_module(module)

    # Parsing makes many small containers and no cycles, which would set off needless collections.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    threading.Thread(target=receive, daemon=True).start()
    desk.serve()

"""Numbered messages over a socket, between the run's process and a worker.

A `multiprocessing` connection would copy the rows of an in-memory source three times more.
"""

import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any


def _unpassable(error: BaseException) -> RuntimeError:
    return RuntimeError(
        "An object cannot be passed between the flow and a worker process "
        f"({type(error).__name__}: {error}). Pass workers=0."
    )


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # Whatever default the user's program has set.
        self._socket, self._sending = end, threading.Lock()

    def send(self, number: int, *message: Any) -> None:
        """From any thread. Nothing is sent of a message that cannot be pickled."""
        buffers: list[pickle.PickleBuffer] = []
        try:
            rest = pickle.dumps(message, 5, buffer_callback=buffers.append)
        except Exception as error:
            raise _unpassable(error) from None
        with self._sending, self._socket.makefile("wb") as file:
            pickle.dump((number, rest, buffers), file, 5)

    def listen(self, handle: Callable[..., None], fail: Callable[[int, Exception], None]) -> None:
        """Pass on each message until the other end is gone, and then close this one.

        `fail` hears of one that cannot be unpickled, since someone waits for its answer.
        """
        with self._socket, self._socket.makefile("rb") as file:
            while True:
                try:
                    number, rest, buffers = pickle.load(file)
                except EOFError, OSError, pickle.UnpicklingError:  # The last: cut off by a kill.
                    return
                try:
                    handle(number, *pickle.loads(rest, buffers=buffers))
                except BaseException as error:
                    fail(number, _unpassable(error))
                del rest, buffers

"""Objects over a socket, between the flow's process and a worker.

A `multiprocessing` connection would copy the rows of an in-memory source three times more.
"""

import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any


class Channel:
    def __init__(self, end: socket.socket) -> None:
        end.settimeout(None)  # Whatever default the user's program has set.
        self._socket, self._sending = end, threading.Lock()

    def send(self, message: Any) -> None:
        """From any thread. Nothing is sent of a message that cannot be pickled."""
        buffers: list[pickle.PickleBuffer] = []
        rest = pickle.dumps(message, 5, buffer_callback=buffers.append)
        with self._sending, self._socket.makefile("wb") as file:
            pickle.dump((rest, buffers), file, 5)

    def listen(self, handle: Callable[[Any], None]) -> None:
        """Pass on each message until the other end is gone, and then close this one."""
        with self._socket, self._socket.makefile("rb") as file:
            while True:
                try:
                    rest, buffers = pickle.load(file)
                except (EOFError, OSError, pickle.UnpicklingError):  # The last: cut off by a kill.
                    return
                handle(pickle.loads(rest, buffers=buffers))
                del rest, buffers

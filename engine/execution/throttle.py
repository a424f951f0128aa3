"""How many calls one process has in flight while a service is refusing some."""

import math
import threading

from prefect_chunks.engine.execution.shared import Flag


class Throttle:
    """A 429 cuts the limit to 3/4 of the calls that the service is still working on.

    It then grows with the square of the answers since: by 1 after 10, and by 100 after 100.
    """

    def __init__(self) -> None:
        self._running, self._answers, self._floor = 0, 0, math.inf
        self._left: Flag | None = None
        self._lock = threading.Lock()

    def enter(self) -> Flag | None:
        """Count a call as in flight, or return a flag that is set when it pays to ask again."""
        with self._lock:
            if self._running + 1 > self._floor + (self._answers / 10) ** 2:
                self._left = self._left or Flag()
                return self._left
            self._running += 1
            return None

    def leave(self, throttled: bool) -> None:
        with self._lock:
            self._running, self._answers = self._running - 1, self._answers + 1
            if throttled:
                self._floor, self._answers = max(1, 0.75 * self._running), 0
            left, self._left = self._left, None
        if left:
            left.set()

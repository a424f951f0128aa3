"""Doing a chunk wherever a cluster's scheduler puts it.

Such a worker has no line back to the flow. It takes a fixed share of the run's concurrency and rate,
and it watches the job's lease: when the run that sent it no longer holds that, it stops.
"""

import gc
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.chunk import Order, Outcome, do_chunk
from prefect_chunks.engine.station import Setup, Station, Transform
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.lease import holder

_WATCH_SECONDS = 2.0
_loaded: dict["Ticket", tuple[Transform, threading.Lock]] = {}
_loading = threading.Lock()


@dataclass(frozen=True, repr=False)
class Ticket:
    """Says which run some work belongs to."""

    folder: Folder = field(compare=False)
    token: str

    def is_void(self) -> bool:
        """Whether the run is known to have ended."""
        with suppress(StorageError):
            return holder(self.folder) != self.token
        return False

    def check(self) -> None:
        try:
            seen, cause = holder(self.folder), "It is not there, or the run has ended."
        except StorageError as error:
            seen, cause = None, str(error)
        if seen != self.token:
            raise UsageError(
                f"The cluster worker on {socket.gethostname()} cannot see the output {self.folder}, "
                "so it made no call. Use storage that every worker shares, such as S3, with keys "
                f"that they can use. {cause}"
            )

    def apply(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        self.check()
        return list(map(function, items))


@dataclass(frozen=True, repr=False)
class Landing:
    ticket: Ticket
    setup: Setup
    steps: bytes
    expected: Mapping[str, str]
    policy: Policy

    def load(self) -> tuple[Transform, threading.Lock]:
        """The transform as this process holds it, so that a model is built once a worker."""
        with _loading:
            if self.ticket not in _loaded:
                for ended in [ticket for ticket in _loaded if ticket.is_void()]:
                    del _loaded[ended]
                gc.collect()  # An earlier run's model may hold the memory that this one needs.
                _loaded[self.ticket] = Transform(self.steps, self.expected), threading.Lock()
            return _loaded[self.ticket]

    def probe(self, _: object) -> None:
        self.load()

    def do(self, order: Order, errors: int) -> Outcome:
        transform, alone = self.load()
        with nullcontext() if self.policy.concurrency else alone:
            self.ticket.check()
            board, ended = Board(), threading.Event()
            board.add_errors(errors)
            if self.policy.rate:  # The chunk before this one may have just used this share's turn.
                board.wait_for_turn(self.policy.rate)
            threading.Thread(target=self._watch, args=(board, ended), daemon=True).start()
            station = Station(self.setup, transform, self.policy, board)
            try:
                # The scheduler runs a task again, without a word, when its worker has died.
                return do_chunk(station, replace(order, again=True))
            finally:
                ended.set()
                station.caller.close()

    def _watch(self, board: Board, ended: threading.Event) -> None:
        while not ended.wait(_WATCH_SECONDS):
            if self.ticket.is_void():
                board.stop()

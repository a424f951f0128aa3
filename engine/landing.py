"""Doing a chunk wherever a cluster's scheduler puts it.

Such a worker has no line back to the flow. It takes a fixed share of the run's concurrency and rate,
and it watches the job's lease: when the run that sent it no longer holds that, it stops.
"""

import threading
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.chunk import Order, Outcome, do_chunk
from prefect_chunks.engine.station import Setup, Station, Transform
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.lease import holder

_WATCH_SECONDS = 2.0
_loaded: dict[str, tuple[Transform, threading.Lock]] = {}
_loading = threading.Lock()


@dataclass(frozen=True, repr=False)
class Ticket:
    """Says which run some work belongs to."""

    folder: Folder
    token: str

    def check(self) -> None:
        try:
            seen, cause = holder(self.folder), "it is not there, or the run has ended"
        except StorageError as error:
            seen, cause = None, str(error)
        if seen != self.token:
            raise UsageError(
                f"A cluster worker cannot see this run's output at {self.folder}: {cause}. It made "
                "no call. Use storage that every worker shares, such as S3, with keys they can use."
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
            if self.ticket.token not in _loaded:
                for earlier in list(_loaded)[:-1]:  # Two runs may share a cluster.
                    del _loaded[earlier]
                _loaded[self.ticket.token] = Transform(self.steps, self.expected), threading.Lock()
            return _loaded[self.ticket.token]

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
            with suppress(StorageError):
                if holder(self.ticket.folder) != self.ticket.token:
                    board.stop()

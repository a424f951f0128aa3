"""Saving a running chunk's finished calls, so that a kill loses only the last moment."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.ledger import Results
from prefect_chunks.engine.transform.returns import Shape
from prefect_chunks.sources.records import Row
from prefect_chunks.storage.errors import InexactError, SchemaConflictError, StorageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parts import Section, write_checkpoint

FinishedRow = tuple[int, bytes, list[Row], Shape]
_LOCAL_SECONDS, _REMOTE_SECONDS = 0.6, 4.0
_TICK = 0.05
_FILES_A_LEVEL = 32  # Then they are joined, so a chunk that runs for days leaves few files.


def new_name(prefix: str, suffix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}.{suffix}"


class Journal:
    """Collects a chunk's results from any thread, and saves the new ones in the background."""

    def __init__(
        self,
        folder: Folder,
        prefix: str,
        work: str,
        board: Board,
        reject: Callable[[int, Exception], None],
    ) -> None:
        """`reject` hears of each call, by position, whose result cannot be stored."""
        self.rows: deque[FinishedRow] = deque()
        """Append the result of a row call here."""
        self.tables: deque[Results] = deque()
        """Append the result of a batch call here."""
        self.error: Exception | None = None
        """Why saving has stopped. No more calls should be made."""
        self._folder, self._prefix, self._work = folder, prefix, work
        self._board, self._reject = board, reject
        self._unsaved: list[Results] = []
        self._files: list[tuple[int, list[str], list[Results]]] = []
        self._lock = threading.RLock()
        self._ended = threading.Event()

    def keep_saving(self, tick: Callable[[], None]) -> None:
        """Save at intervals until `end`, and at once when the run stops. For a thread of its own."""
        interval = _LOCAL_SECONDS if self._folder.is_local else _REMOTE_SECONDS
        due = time.monotonic() + interval
        while not self._ended.wait(_TICK):
            tick()
            if time.monotonic() >= due or self._board.stopped:
                due = time.monotonic() + interval
                try:
                    with self._lock:
                        if not self._ended.is_set():
                            self.save()
                except Exception as error:
                    self.error = error

    def end(self) -> None:
        """Stop saving in the background."""
        with self._lock:
            self._ended.set()

    def results(self) -> list[Results]:
        with self._lock:
            self.collect()
            return [*(r for _, _, held in self._files for r in held), *self._unsaved]

    def collect(self, wait: bool = True) -> bool:
        """Turn the rows finished so far into columns, which take less memory. Say if it did."""
        if not self._lock.acquire(wait):
            return False
        try:
            self._convert(_drain(self.rows))
            self._unsaved += _drain(self.tables)
            return True
        finally:
            self._lock.release()

    def _convert(self, finished: Sequence[FinishedRow]) -> None:
        try:
            self._unsaved += [Results.of_rows(finished)] if finished else []
        except InexactError as error:
            if len(finished) == 1:
                return self._reject(finished[0][0], error)
            self._convert(finished[: len(finished) // 2])
            self._convert(finished[len(finished) // 2 :])

    def save(self) -> None:
        with self._lock:
            self.collect()
            if not self._unsaved:
                return
            held = self._unsaved
            self._files.append((0, self._write(held), held))
            self._unsaved = []
            while len(last := self._files[-_FILES_A_LEVEL:]) == _FILES_A_LEVEL:
                if last[0][0] != last[-1][0]:
                    break
                held = [results for _, _, some in last for results in some]
                self._files[-_FILES_A_LEVEL:] = [(last[0][0] + 1, self._write(held), held)]
                self._delete(last)

    def _write(self, many: list[Results]) -> list[str]:
        try:
            results = Results.join(many)
        except (SchemaConflictError, InexactError):
            if len(many) == 1:
                raise
            return self._write(many[: len(many) // 2]) + self._write(many[len(many) // 2 :])
        name, section = (
            new_name(self._prefix, "calls"),
            Section("", self._work, 0, len(results.calls)),
        )
        write_checkpoint(self._folder, name, section, results.table, results.ledger())
        return [name]

    def discard(self) -> None:
        """Delete the saved calls, once the chunk's checkpoint holds them."""
        self.end()
        self._delete(self._files)

    def _delete(self, files: Sequence[tuple[int, list[str], Any]]) -> None:
        if self._board.open:
            with suppress(StorageError):  # The clean-up after publishing tries again.
                self._folder.delete([name for _, names, _ in files for name in names])


def _drain(items: deque[Any]) -> list[Any]:
    return [items.popleft() for _ in range(len(items))]

"""Saving a running chunk's finished calls, so that a kill loses only the last moment."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from prefect_chunks.engine.execution.calls import Call, results_of_rows
from prefect_chunks.engine.execution.context import WorkerContext
from prefect_chunks.engine.execution.failures import Failures
from prefect_chunks.storage.errors import InexactError, SchemaConflictError, StorageError
from prefect_chunks.storage.ledger import Results
from prefect_chunks.storage.parts import write_checkpoint

_LOCAL_SECONDS, _REMOTE_SECONDS = 0.6, 4.0
_PROGRESS_SECONDS = 0.1
_FILES_A_LEVEL = 32  # Then they are joined, so a chunk that runs for days leaves few files.


def new_name(prefix: str, suffix: str) -> str:
    return f"{prefix}-{secrets.token_hex(4)}.{suffix}"


class Journal:
    """Collects a chunk's results from any thread, and saves the new ones in the background."""

    def __init__(
        self,
        context: WorkerContext,
        prefix: str,
        failures: Failures,
        preview: Callable[[Sequence[Results], dict[str, str]], list[str]],
    ) -> None:
        self._preview = preview
        self.rows: list[Call] = []
        """Append a row call here once it has its result."""
        self.tables: list[Results] = []
        """Append the results of a batch here."""
        self._built, self._shared = context.built, context.shared
        self._folder = context.built.config.checkpoints
        self._prefix, self._failures = prefix, failures
        self._interval = _LOCAL_SECONDS if self._folder.is_local else _REMOTE_SECONDS
        self._collected: list[Results] = []
        self._files: list[tuple[int, list[str], list[Results]]] = []
        self._saving_since: float | None = None
        # Two locks, so that finished rows do not pile up as Python objects while a save is synced.
        self._collecting, self._saving = threading.Lock(), threading.RLock()
        self._ended = threading.Event()

    def keep_saving(self, report_progress: Callable[[], None]) -> None:
        """Save at intervals until `end`, and at once when the run stops. For a thread of its own."""
        due = time.monotonic() + self._interval
        while not self._ended.wait(_PROGRESS_SECONDS):
            report_progress()
            if time.monotonic() >= due or self._shared.stop.is_set:
                due = time.monotonic() + self._interval
                with self._saving:
                    if not self._ended.is_set():
                        self.save()

    def paced[T](self, calls: Iterable[T]) -> Iterator[T]:
        """Hand out calls to make, but none while a save is taking long, as during an outage.

        The first result is collected at once, so that no more are paid for if it cannot be stored.
        """
        for call in calls:
            since = self._saving_since
            if since is not None and time.monotonic() - since > self._interval:
                with self._saving:  # Waits until that save has ended.
                    pass
            if not self._collected and (self.rows or self.tables):
                self.collect()
            yield call

    def end(self) -> None:
        """Stop saving in the background."""
        with self._saving:
            self._ended.set()

    def results(self) -> list[Results]:
        self.collect()
        return self._collected.copy()

    def collect(self) -> None:
        """Turn the rows finished so far into columns, which take less memory."""
        with self._collecting:
            self._convert(drain(self.rows))
            self._collected += drain(self.tables)

    def _convert(self, calls: Sequence[Call]) -> None:
        make_column = self._built.config.make_column
        try:
            self._collected += [results_of_rows(calls, make_column)] if calls else []
        except InexactError as error:
            if len(calls) == 1:
                return self._failures.reject(calls[0].rows, error)
            self._convert(calls[: len(calls) // 2])
            self._convert(calls[len(calls) // 2 :])

    def save(self) -> None:
        """Write what is not saved yet. If that fails, the chunk does."""
        with self._saving:
            self._saving_since = time.monotonic()
            try:
                self._save()
            except Exception as error:
                self._failures.fail(error)
            finally:
                self._saving_since = None

    def _save(self) -> None:
        saved = sum(len(held) for _, _, held in self._files)
        if not (unsaved := self.results()[saved:]):
            return
        self._files.append((0, self._write(unsaved), unsaved))
        while len(last := self._files[-_FILES_A_LEVEL:]) == _FILES_A_LEVEL:
            if last[0][0] != last[-1][0]:
                break
            held = [results for _, _, some in last for results in some]
            self._files[-_FILES_A_LEVEL:] = [(last[0][0] + 1, self._write(held), held)]
            self._delete(last)

    def _write(self, many: list[Results]) -> list[str]:
        try:
            results = Results.join(many, self._built.config.is_last)
        except SchemaConflictError, InexactError:
            if len(many) == 1:
                raise
            return self._write(many[: len(many) // 2]) + self._write(many[len(many) // 2 :])
        name, ledger = new_name(self._prefix, "calls"), results.ledger
        section = ledger.section("", self._built.config.fingerprint, 0, self._built.reads())
        write_checkpoint(self._folder, name, section, results.table, ledger.encode())
        return [name, *self._preview([results], section.reads)]

    def discard(self) -> None:
        """Delete the saved calls, once the chunk's checkpoint holds them."""
        self.end()
        self._delete(self._files)

    def _delete(self, files: Sequence[tuple[int, list[str], Any]]) -> None:
        if self._shared.may_act:
            with suppress(StorageError):  # The clean-up after publishing tries again.
                self._folder.delete([name for _, names, _ in files for name in names])


def drain[T](items: list[T]) -> list[T]:
    """Take the items out of a list that other threads may be appending to."""
    taken = items.copy()
    del items[: len(taken)]
    return taken

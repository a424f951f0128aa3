"""What a run tells its user, and how it starts a chunk's task. This is the way without Prefect."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.state import RunState, StepState, in_dollars
from prefect_chunks.engine.summary import log, summary
from prefect_chunks.storage.parallel import in_background
from prefect_chunks.storage.parts import StoredChunk

_LOG_SECONDS = 30.0
_LAST_UPDATE_SECONDS = 3.0
_LONG_WAIT_SECONDS = 10.0


class Tasks:
    """Runs each chunk's job in a thread. The flow's kind makes a Prefect task run of it."""

    def submit(self, name: str, key: str, job: Callable[[], Outcome]) -> Future[Outcome]:
        return in_background(job)

    def stored(self, chunks: list[tuple[str, str, StoredChunk]]) -> None:
        """Hears of a step's chunks that need no work, each with its name and key."""


class Progress:
    """How far a step is, for as long as it runs."""

    def __init__(self, step: StepState, label: str) -> None:
        self._step, self._label = step, label
        self.total, self.started, self.ended = step.rows, time.monotonic(), threading.Event()

    @property
    def done(self) -> int:
        return self._step.rows_finished

    def long_waits(self) -> Iterator[str]:
        """A notice whenever a service makes the step wait for long, until the step has ended."""
        told = 0.0
        while not self.ended.wait(0.5):
            until = self._step.resume_at
            if until > max(told, time.time()) + _LONG_WAIT_SECONDS:
                told, length = until, timedelta(seconds=round(until - time.time()))
                yield f"{self._label}Waiting {length}, as the service asked. Finished calls are saved."

    def line(self) -> str:
        step = self._step
        rate = step.rows_done / max(time.monotonic() - self.started, 1e-3)
        parts = [f"{self._label}{self.done:,} of {self.total:,} rows"]
        if rate and not self.ended.is_set():
            parts.append(f"{timedelta(seconds=round((self.total - self.done) / rate))} left")
        parts.append(f"{rate:,.0f} rows/s" if rate >= 10 else f"{rate:.2f} rows/s")
        if step.plan.stored:
            parts.append(f"{len(step.plan.stored):,} chunks reused")
        return ", ".join([*parts, *in_dollars(step)])


class Observer:
    how_to_resume = "run the same job again"

    def __init__(self) -> None:
        self.run_id, self.started = secrets.token_hex(16), time.time()

    def log(self, message: str, level: int = logging.INFO) -> None:
        log(message, level)

    def warn(self, message: str) -> None:
        self.log(message, logging.WARNING)

    def waiting(self, notice: str) -> None:
        """Another run holds the job, and this one is about to wait for it."""
        self.log(notice)

    @contextmanager
    def showing(self, progress: Progress) -> Iterator[None]:
        """Report from threads of their own, so that a slow terminal or server delays no chunk."""

        def tell_of_waits() -> None:
            for notice in progress.long_waits():
                self.warn(notice)

        reporting = [in_background(one) for one in (*self.displays(progress), tell_of_waits)]
        try:
            yield
        finally:
            progress.ended.set()
            wait(reporting, _LAST_UPDATE_SECONDS)

    def displays(self, progress: Progress) -> list[Callable[[], None]]:
        def in_log() -> None:
            while not progress.ended.wait(_LOG_SECONDS):
                self.log(progress.line())

        def in_terminal() -> None:
            from rich import console
            from rich.progress import BarColumn, TextColumn
            from rich.progress import Progress as Bar

            screen = console.Console(stderr=True)
            if not (screen.is_terminal or screen.is_jupyter):
                return in_log()
            columns = BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
            with Bar(*columns, console=screen, auto_refresh=False, expand=True) as bar:
                task = bar.add_task(progress.line(), total=progress.total or 1)
                while not progress.ended.wait(0.2):
                    bar.update(
                        task, completed=progress.done, description=progress.line(), refresh=True
                    )
                bar.update(task, completed=progress.done, description=progress.line())

        return [in_terminal]

    def published(self, state: RunState) -> None:
        """The job has a new version."""

    def finished(self, state: RunState, result: Result) -> None:
        self.log(summary(result, self.started, in_dollars(state)))

    def failed(self, state: RunState | None, error: BaseException) -> None:
        """`state` is None if the run ended before it had a plan."""

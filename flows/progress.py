"""Showing how far a run is: a bar in a terminal, and an artifact in the UI."""

import contextvars
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from prefect_chunks.flows.record import Record

_ARTIFACT_SECONDS = 1.0
_LAST_UPDATE_SECONDS = 3.0
_LOG_SECONDS = 30.0


@contextmanager
def showing_progress(
    record: Record, log: logging.Logger | logging.LoggerAdapter[Any]
) -> Iterator[None]:
    """Report from threads of their own, so that a slow server or terminal delays no chunk."""
    survey = record.survey
    assert survey
    total, todo = survey.plan.rows, sum(chunk.rows for chunk in survey.todo)
    started, ended, console = time.monotonic(), threading.Event(), Console(stderr=True)

    def done() -> int:
        return total - todo + min(record.rows_done, todo)

    def line() -> str:
        rate = record.rows_done / max(time.monotonic() - started, 1e-3)
        left = timedelta(seconds=round((total - done()) / (rate or 1)))
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2f}"
        parts = [f"{done():,} of {total:,} rows"]
        parts += [f"{left} left"] * bool(rate and not ended.is_set()) + [f"{speed} rows/s"]
        return ", ".join(parts + [f"{len(survey.hits):,} chunks reused"] * bool(survey.hits))

    def in_terminal() -> None:
        if not (console.is_terminal or console.is_jupyter):
            while not ended.wait(_LOG_SECONDS):
                log.info(line())
            return
        columns = BarColumn(bar_width=None), TextColumn("{task.description}")
        with Progress(*columns, console=console, auto_refresh=False, expand=True) as bar:
            task = bar.add_task(line(), total=total or 1)
            while not ended.wait(0.2):
                bar.update(task, completed=done(), description=line(), refresh=True)
            bar.update(task, completed=done(), description=line())

    def in_ui() -> None:
        artifact: Any = None
        last = ended.wait(_ARTIFACT_SECONDS)  # A run this short has only its report.
        while not last:
            # Each update is a write to the server's database, so a long run makes fewer.
            pause = min(_ARTIFACT_SECONDS + (time.monotonic() - started) / 100, _LOG_SECONDS)
            last = artifact is not None and ended.wait(pause)
            try:
                percent = 100 * done() // (total or 1)
                if artifact is None:
                    artifact = create_progress_artifact(percent, description=line())
                else:
                    update_progress_artifact(artifact, percent, description=line())
            except Exception:  # The job goes on without its server.
                last = ended.wait(pause)

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=[show], daemon=True)
        for show in ((in_terminal, in_ui) if survey.todo else ())
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join(_LAST_UPDATE_SECONDS)

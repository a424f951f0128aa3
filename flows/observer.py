"""What a flow run tells Prefect: its log, a progress artifact, an event and a report."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas import FlowRun
from prefect.events import emit_event

from prefect_chunks.engine.observer import Observer, Progress
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import RunState
from prefect_chunks.flows.report import full_path, post_report

PUBLISHED_EVENT = "prefect-chunks.version.published"
_FIRST_UPDATE_SECONDS, _LONGEST_PAUSE = 1.0, 30.0


class BusyError(Exception):
    """A scheduled run found another at work, and is skipped so that runs do not pile up."""


class FlowObserver(Observer):
    how_to_resume = "run the same job again, or press Retry in the Prefect UI"

    def __init__(self, spec: JobSpec, run: FlowRun) -> None:
        super().__init__()
        self.run_id, self._run, self._logger = str(run.id), run, get_run_logger()
        self._spec = spec
        self._bar: _Bar | None = None

    def log(self, message: str, level: int = logging.INFO) -> None:
        self._logger.log(level, message)

    def waiting(self, notice: str) -> None:
        if self._run.auto_scheduled and self._run.run_count == 1:  # A retry was asked for.
            raise BusyError
        super().waiting(notice)

    def displays(self, progress: Progress) -> list[Callable[[], None]]:
        self._bar = _Bar(progress)
        return [*super().displays(progress), self._bar.keep_updating]

    def published(self, state: RunState) -> None:
        head, output = state.plan.job.history.head, full_path(state.spec.output)
        assert head
        emit_event(
            PUBLISHED_EVENT,
            resource={
                "prefect.resource.id": f"prefect-chunks.dataset.{output}",
                "prefect.resource.name": output,
            },
            payload={
                "output": output,
                "version": head.version,
                "rows": head.total("rows"),
                "errors": head.total("errors"),
                "added": state.changes.added if state.changes else None,
                "removed": state.changes.removed if state.changes else None,
            },
        )

    def finished(self, state: RunState, result: Result) -> None:
        post_report(self._spec, state, result, None)
        super().finished(state, result)

    def failed(self, state: RunState | None, error: BaseException) -> None:
        if not isinstance(error, BusyError):
            post_report(self._spec, state, None, error)
        if self._bar and self._bar.artifact:
            self._bar.update()  # Calls in flight have finished since the step was stopped.


class _Bar:
    """A step's progress artifact."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.artifact: Any = None

    def keep_updating(self) -> None:
        progress = self._progress
        if progress.ended.wait(_FIRST_UPDATE_SECONDS):  # A step this short has only the report.
            return
        self.update()
        is_last = False
        while not is_last:
            # Each update is a write to the server's database, so a long step makes fewer.
            pause = _FIRST_UPDATE_SECONDS + (time.monotonic() - progress.started) / 100
            is_last = progress.ended.wait(min(pause, _LONGEST_PAUSE))
            self.update()

    def update(self) -> None:
        progress = self._progress
        percent = 100 * progress.done // (progress.total or 1)
        with suppress(Exception):  # The job goes on without its server.
            if self.artifact is None:
                self.artifact = create_progress_artifact(percent, description=progress.line())
            else:
                update_progress_artifact(self.artifact, percent, description=progress.line())

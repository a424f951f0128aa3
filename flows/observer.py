"""What a flow run tells Prefect: its log, a progress artifact, an event and a report."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact
from prefect.client.schemas import FlowRun
from prefect.events import emit_event

from prefect_chunks.engine.observer import Observer, Progress
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.state import RunState
from prefect_chunks.flows.report import full_path, post_report

PUBLISHED_EVENT = "prefect-chunks.version.published"
_FIRST_UPDATE_SECONDS, _LONGEST_PAUSE = 1.0, 30.0


class BusyError(Exception):
    """A scheduled run found another at work, and is skipped so that runs do not pile up."""


class FlowObserver(Observer):
    def __init__(self, run: FlowRun) -> None:
        self.run_id, self._run, self._logger = str(run.id), run, get_run_logger()

    def log(self, message: str, level: int = logging.INFO) -> None:
        self._logger.log(level, message)

    def waiting(self, notice: str) -> None:
        if self._run.auto_scheduled and self._run.run_count == 1:  # A retry was asked for.
            raise BusyError
        super().waiting(notice)

    def displays(self, progress: Progress) -> list[Callable[[], None]]:
        return [*super().displays(progress), partial(_in_ui, progress)]

    def published(self, state: RunState) -> None:
        assert state.plan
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
            },
        )

    def ended(self, state: RunState, result: Result | None, error: BaseException | None) -> None:
        if not isinstance(error, BusyError):
            post_report(state, result, error)
        super().ended(state, result, error)


def _in_ui(progress: Progress) -> None:
    artifact: Any = None
    last = progress.ended.wait(_FIRST_UPDATE_SECONDS)  # A step this short has only the report.
    while not last:
        # Each update is a write to the server's database, so a long step makes fewer.
        pause = min(
            _FIRST_UPDATE_SECONDS + (time.monotonic() - progress.started) / 100, _LONGEST_PAUSE
        )
        last = artifact is not None and progress.ended.wait(pause)
        try:
            percent = 100 * progress.done // (progress.total or 1)
            if artifact is None:
                artifact = create_progress_artifact(percent, description=progress.line())
            else:
                update_progress_artifact(artifact, percent, description=progress.line())
        except Exception:  # The job goes on without its server.
            last = progress.ended.wait(pause)

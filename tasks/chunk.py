"""The task for one chunk of one step. Its checkpoint is its cache record."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.tasks.cache import Checkpoint, cache_options

CHUNK_TASK, HELPER_TASK = "process-chunk", "prepare-chunks"
ONLY_IN_UI = "only_in_ui"
"""The attribute of a log record that the terminal is spared."""


class Work:
    """A call for a task to make. Prefect neither looks inside it nor shows it."""

    def __init__(
        self, name: str, call: Callable[[], Any], key: str = "", saved: StoredChunk | None = None
    ) -> None:
        """`saved` is the checkpoint of `key`, which the plan has found and checked."""
        self.name, self.call, self.key, self.saved = name, call, key, saved

    def __repr__(self) -> str:
        return self.name


class ChunkError(ChunksError):
    """Fails a chunk's task run, and carries its outcome to the flow."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.problem or "The run was stopped. Finished calls are saved."


def _checkpoint_of(parameters: Mapping[str, Any]) -> Checkpoint:
    work = parameters["work"]
    return Checkpoint(work.key, lambda: work.saved and Outcome(work.saved))


_SETTINGS: dict[str, Any] = {
    "task_run_name": "{work.name}",
    "retries": 0,  # Retries are per call, whatever Prefect's default for tasks is set to.
    "refresh_cache": False,  # The job's `refresh` changes the keys.
}


@task(name=CHUNK_TASK, **_SETTINGS, **cache_options(_checkpoint_of))
def process_chunk(work: Work) -> Outcome:
    """Turn one chunk into a checkpoint."""
    outcome: Outcome = work.call()
    if outcome.saved is None:
        error = ChunkError(outcome)
        # A task run's page shows its log, and not the message of its state.
        level = logging.ERROR if outcome.problem else logging.WARNING
        get_run_logger().log(level, str(error), extra={ONLY_IN_UI: True})
        raise error
    return outcome


@task(name=HELPER_TASK, cache_policy=NO_CACHE, persist_result=False, **_SETTINGS)
def prepare_chunks(work: Work) -> Any:
    """Plan, check or publish some files on a cluster, so that no row passes through the flow."""
    return work.call()

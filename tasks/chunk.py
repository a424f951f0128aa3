"""The chunk task. Its checkpoint is its only cache record, so no second record can go stale."""

from collections.abc import Callable
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.transactions import get_transaction

from prefect_chunks.engine.chunk import Outcome
from prefect_chunks.storage.errors import ChunksError

CHUNK_TASK, HELPER_TASK = "process-chunk", "prepare-chunks"


def mark_cached() -> Any:
    """End the running task as `Cached`. In an async task, await the result.

    Prefect gives that name to a task whose transaction was committed before it returned. Its own
    cache is not used to decide, because it takes a storage outage for a miss.
    """
    transaction: Any = get_transaction()
    return transaction.commit() if transaction else None


class Work:
    """A call for a task to make. Prefect neither looks inside it nor shows it."""

    def __init__(self, name: str, call: Callable[[], Any] | None = None) -> None:
        self.name, self.call = name, call

    def __repr__(self) -> str:
        return self.name


class ChunkError(ChunksError):
    """Fails a chunk's task run, and carries its outcome to the flow."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self.outcome = outcome

    def __str__(self) -> str:
        return self.outcome.problem or "The run was stopped. Finished calls are saved."


_SETTINGS: dict[str, Any] = {
    "task_run_name": "{work.name}",
    "cache_policy": NO_CACHE,
    "persist_result": False,
    "retries": 0,  # Retries are per call, whatever Prefect's default for tasks is set to.
}


@task(name=CHUNK_TASK, **_SETTINGS)
def process_chunk(work: Work) -> Outcome | None:
    """Turn one chunk into a checkpoint. A chunk that has one has nothing to call."""
    if work.call is None:
        mark_cached()
        return None
    outcome: Outcome = work.call()
    if outcome.saved is None:
        raise ChunkError(outcome)
    return outcome


@task(name=HELPER_TASK, **_SETTINGS)
def prepare_chunks(work: Work) -> Any:
    """Plan, check or publish some files on a cluster, so that no row passes through the flow."""
    assert work.call
    return work.call()

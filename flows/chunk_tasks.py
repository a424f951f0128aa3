"""A Prefect task run for each chunk and step."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from prefect.futures import PrefectFuture
from prefect.task_runners import TaskRunner

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.engine.observer import Tasks
from prefect_chunks.storage.parallel import in_background
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.tasks.chunk import ChunkError, Work, process_chunk

MOST_CACHED_TASKS = 100  # Each costs the server tens of milliseconds, so the rest are only counted.


class PrefectTasks(Tasks):
    def __init__(self, runner: TaskRunner[Any]) -> None:
        self.runner = runner

    def submit(self, name: str, key: str, job: Callable[[], Outcome]) -> Future[Outcome]:
        future: Future[Outcome] = Future()

        def settle(task: PrefectFuture[Any]) -> None:
            try:
                result = task.result(raise_on_failure=False)
            except Exception as error:
                result = error
            result = result.outcome if isinstance(result, ChunkError) else result
            future.set_result(result) if isinstance(result, Outcome) else future.set_exception(
                result
            )

        task = self.runner.submit(process_chunk, {"work": Work(name, job, key)})
        # A cluster's client calls back from a thread that must not wait for a result.
        task.add_done_callback(lambda _: in_background(partial(settle, task)))
        return future

    def stored(self, chunks: list[tuple[str, str, StoredChunk]]) -> None:
        for name, key, saved in chunks[:MOST_CACHED_TASKS]:
            process_chunk(Work(name, partial(Outcome, saved), key, saved))

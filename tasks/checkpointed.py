"""The chunk task for users' own flows."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE

from prefect_chunks.engine.transform.drift import undrifted, watching_drift
from prefect_chunks.engine.transform.version import recipe_of
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.sealed import digest
from prefect_chunks.storage.store import CheckpointStore
from prefect_chunks.tasks.chunk import mark_cached


class _CodeVersion:
    """A function's version, held still while its calls run and fill their counters and caches."""

    def __init__(self, function: Callable[..., Any], fixed: str | None) -> None:
        self._function, self._fixed = function, fixed
        self._lock, self._watch = threading.Lock(), ExitStack()
        self._running, self._version = 0, ""

    def __reduce__(self) -> Any:
        return _CodeVersion, (self._function, self._fixed)

    @contextmanager
    def held(self) -> Iterator[str]:
        with self._lock:
            if not self._running and not self._fixed:
                recipe = recipe_of([self._function], {})
                self._version = undrifted(recipe, [self._function]).code_version
                self._watch.enter_context(watching_drift(recipe, [self._function], {}))
            self._running += 1
        try:
            yield self._fixed or self._version
        finally:
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._watch.close()


def checkpointed(
    store: CheckpointStore, *, version: str | None = None, **task_options: Any
) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Make `fn(chunk_id, ...) -> Dataset` a Prefect task whose cache is `store`.

    The task is `Cached` exactly when the store has a whole checkpoint that was made for this id by
    the same code and arguments. `version` stands in for the hash of the code. Other options, such
    as `retries`, go to the task.
    """
    if not isinstance(store, CheckpointStore):
        raise UsageError("Write @checkpointed(CheckpointStore(url)), with the store to use.")

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        signature = inspect.signature(function)
        if not signature.parameters:
            raise UsageError(f"{function.__name__} must take the chunk's id as its first argument.")
        first = next(iter(signature.parameters))
        code = _CodeVersion(function, version)

        def identify(work: str, args: Any, kwargs: Any) -> tuple[int, str]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            id = bound.arguments.pop(first)
            return id, digest(work, recipe_of([], bound.arguments).arguments)

        def saved(result: Any, id: int, key: str, work: str) -> Any:
            store.save(result, id, key=key, code=work)
            return result if type(result).__name__ == "Dataset" else store.load(id)

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with code.held() as work:
                id, key = identify(work, args, kwargs)
                if (found := store.load(id, key=key)) is None:
                    return saved(function(*args, **kwargs), id, key, work)
            mark_cached()
            return found

        @functools.wraps(function)
        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with code.held() as work:
                id, key = identify(work, args, kwargs)
                if (found := await asyncio.to_thread(store.load, id, key=key)) is None:
                    result = await function(*args, **kwargs)
                    return await asyncio.to_thread(saved, result, id, key, work)
            await mark_cached()
            return found

        name = function.__name__.strip("<>")
        defaults = {"task_run_name": f"{name} chunk {{{first}}}", "persist_result": False}
        wrapper = run_async if inspect.iscoroutinefunction(function) else run
        return Task(wrapper, **{**defaults, **task_options, "cache_policy": NO_CACHE})

    return decorate

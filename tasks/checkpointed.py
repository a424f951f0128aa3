"""The chunk task for users' own flows."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from prefect import Task
from prefect.context import TaskRunContext

from prefect_chunks.engine.fingerprint.code import calling_here, fingerprint_of
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.store import CheckpointStore
from prefect_chunks.tasks.cache import Checkpoint, cache_options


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
                code = fingerprint_of([self._function], {})
                self._version = code.code_version
                self._watch.enter_context(calling_here(code, [self._function], {}))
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

        def identify(work: str, parameters: Mapping[str, Any]) -> tuple[int, str]:
            others = {name: value for name, value in parameters.items() if name != first}
            return parameters[first], digest(work, fingerprint_of([], others).arguments_version)

        def checkpoint_of(parameters: Mapping[str, Any]) -> Checkpoint:
            with code.held() as work:
                id, key = identify(work, parameters)
            return Checkpoint(f"{id}-{key}", lambda: store.load(id, key=key, code=work))

        @contextmanager
        def attempt(
            args: Any, kwargs: Any
        ) -> Iterator[tuple[Callable[[], Any], Callable[[Any], Any]]]:
            """Yields how to look for the checkpoint once more, and how to save a result as that."""
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()

            def save(result: Any) -> Any:
                store.save(result, id, key=key, code=work)
                return result if type(result).__name__ == "Dataset" else store.load(id)

            with code.held() as work:
                id, key = identify(work, bound.arguments)
                yield lambda: None if _is_refresh() else store.load(id, key=key, code=work), save

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with attempt(args, kwargs) as (load, save):
                found = load()
                return save(function(*args, **kwargs)) if found is None else found

        @functools.wraps(function)
        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with attempt(args, kwargs) as (load, save):
                if (found := await asyncio.to_thread(load)) is not None:
                    return found
                return await asyncio.to_thread(save, await function(*args, **kwargs))

        name = function.__name__.strip("<>")
        defaults = {"task_run_name": f"{name} chunk {{{first}}}", "refresh_cache": False}
        wrapper = run_async if inspect.iscoroutinefunction(function) else run
        return Task(wrapper, **{**defaults, **task_options, **cache_options(checkpoint_of)})

    return decorate


def _is_refresh() -> bool:
    context = TaskRunContext.get()
    return bool(context and context.task.refresh_cache)

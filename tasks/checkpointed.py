"""The chunk task for users' own flows."""

import asyncio
import functools
import inspect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from prefect import Task
from prefect.context import TaskRunContext

from prefect_chunks.engine.fingerprint.code import Fingerprint, calling_here
from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.reads import Reads, Recorder
from prefect_chunks.engine.fingerprint.scope import Scope
from prefect_chunks.engine.fingerprint.walker import Walker
from prefect_chunks.engine.steps.definition import signature_of
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.store import CheckpointStore
from prefect_chunks.tasks.cache import Checkpoint, cache_options


class _CodeVersion:
    """A function's version, held still while its calls run and fill their counters and caches."""

    def __init__(self, function: Callable[..., Any], fixed: str | None, store: str) -> None:
        self._function, self._fixed, self._store = function, fixed, store
        self._lock, self._watch = threading.Lock(), ExitStack()
        self._running, self._version = 0, ""
        self.found: Walker | None = None
        self._digests: Digests | None = None
        self._known: dict[str, tuple[str, str]] = {}
        self._shared_reads: dict[str, set[str]] = defaultdict(set)
        """By version. Behind a cache, only the first call is seen to read a file."""

    def __reduce__(self) -> Any:
        return _CodeVersion, (self._function, self._fixed, self._store)

    @contextmanager
    def held(self) -> Iterator[str]:
        with self._lock:
            if not self._running and not self._fixed:
                code = Fingerprint([self._function], {})
                self._version, self.found = code.code_version, code.found
                self._digests = Digests(Scope(code, [], [self._store], {}), self._known)
                self._watch.enter_context(calling_here(code, [self._function], {}))
            # Pinned code does not count, but it tells which attributes of an argument do.
            self.found = self.found or Fingerprint([self._function], {}).found
            self._running += 1
        try:
            yield self._fixed or self._version
        finally:
            with self._lock:
                self._running -= 1
                if not self._running:
                    self._watch.close()

    def is_current(self, reads: Reads) -> bool:
        digests = self._digests
        return not digests or all(digests.of(name) == held for name, held in reads.items())

    @contextmanager
    def recording(self, call: Fingerprint, arguments: Mapping[str, Any]) -> Iterator[Reads]:
        """Put this around a call, while the version is held. What it yields is filled at the end."""
        reads: Reads = {}
        if not self._digests:
            yield reads
            return
        digests = Digests(scope := Scope(call, [], [self._store], {}), self._known)
        # Only the code's, so that a file which an argument names binds only this call.
        scope.texts = self._digests.scope.texts
        recorder, shared = Recorder(digests), self._shared_reads[self._version]
        reads |= {name: digests.of(name) for name in shared.copy()}
        started = recorder.start(arguments)
        with recorder.listening() as seen:
            yield reads
        own = recorder.stop(started, seen) or {}
        shared |= (whole := recorder.reads()).keys() - scope.named.keys()
        reads |= {name: digests.of(name) for name in shared - reads.keys()} | whole | own
        for name in list(filter(digests.is_written, reads)):
            del reads[name]


class _Attempt(NamedTuple):
    load: Callable[[], Any]
    """Looks for the checkpoint once more."""
    recording: AbstractContextManager[Reads]
    save: Callable[[Any, Reads], Any]


def checkpointed(
    store: CheckpointStore, *, version: str | None = None, **task_options: Any
) -> Callable[[Callable[..., Any]], Task[..., Any]]:
    """Make `fn(chunk_id, ...) -> Dataset` a Prefect task whose cache is `store`.

    The task is `Cached` exactly when the store has a whole checkpoint that was made for this id by
    the same code and arguments, from the same files and variables. `version` stands in for all but
    the arguments. Other options, such as `retries`, go to the task.
    """
    if not isinstance(store, CheckpointStore):
        raise UsageError("Write @checkpointed(CheckpointStore(url)), with the store to use.")

    def decorate(function: Callable[..., Any]) -> Task[..., Any]:
        signature = signature_of(function)
        if not signature.parameters:
            raise UsageError(f"{function.__name__} must take the chunk's id as its first argument.")
        first = next(iter(signature.parameters))
        code = _CodeVersion(function, version, store.folder.url)

        def identify(work: str, parameters: Mapping[str, Any]) -> tuple[int, str, Fingerprint]:
            others = {name: value for name, value in parameters.items() if name != first}
            call = Fingerprint([], others, code.found)
            return parameters[first], digest(work, call.arguments_version), call

        def checkpoint_of(parameters: Mapping[str, Any]) -> Checkpoint:
            with code.held() as work:
                id, key, _ = identify(work, parameters)
            return Checkpoint(f"{id}-{key}", functools.partial(stored, id, key, work))

        def stored(id: int, key: str, work: str) -> Any:
            return store.load(id, key=key, code=work, is_current=code.is_current)

        @contextmanager
        def attempt(args: Any, kwargs: Any) -> Iterator[_Attempt]:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()

            def save(result: Any, reads: Reads) -> Any:
                store.save(result, id, key=key, code=work, reads=reads)
                return result if type(result).__name__ == "Dataset" else store.load(id)

            with code.held() as work:
                id, key, call = identify(work, bound.arguments)
                yield _Attempt(
                    lambda: None if _is_refresh() else stored(id, key, work),
                    code.recording(call, bound.arguments),
                    save,
                )

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with attempt(args, kwargs) as (load, recording, save):
                if (found := load()) is not None:
                    return found
                with recording as reads:
                    result = function(*args, **kwargs)
                return save(result, reads)

        @functools.wraps(function)
        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with attempt(args, kwargs) as (load, recording, save):
                if (found := await asyncio.to_thread(load)) is not None:
                    return found
                with recording as reads:
                    result = await function(*args, **kwargs)
                return await asyncio.to_thread(save, result, reads)

        name = function.__name__.strip("<>")
        defaults = {"task_run_name": f"{name} chunk {{{first}}}", "refresh_cache": False}
        wrapper = run_async if inspect.iscoroutinefunction(function) else run
        return Task(wrapper, **{**defaults, **task_options, **cache_options(checkpoint_of)})

    return decorate


def _is_refresh() -> bool:
    context = TaskRunContext.get()
    return bool(context and context.task.refresh_cache)

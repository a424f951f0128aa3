"""Where chunks are done: the protocol, and the executor for one machine."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from prefect_chunks.engine.execution.calling import Limits
from prefect_chunks.engine.execution.chunk import ChunkTask, Outcome
from prefect_chunks.engine.execution.context import StepConfig
from prefect_chunks.engine.execution.pool import BystanderError, Pool, WorkerDiedError
from prefect_chunks.engine.execution.resources import environments, worker_count
from prefect_chunks.engine.execution.serialization import UnsendableError, send
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.execution.worker import Worker
from prefect_chunks.engine.fingerprint.caches import watching
from prefect_chunks.engine.fingerprint.code import Fingerprint, calling_here
from prefect_chunks.engine.fingerprint.settings import Value
from prefect_chunks.engine.options import parse_rate
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import SourceError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parallel import ahead
from prefect_chunks.storage.redact import redact

_GRACE = 2.0  # How long calls in flight may take to finish and be saved, once a run is stopped.
_WORTH_PROCESSES = 16 << 20  # Fewer bytes are parsed sooner than a process starts.
_TURN_SECONDS = 2.0  # How long a chunk waits for the one before it, whose task may have failed.
_MOST_STORING = 16  # Chunks that may wait for their checkpoints to be written while others run.


@dataclass(frozen=True, repr=False)
class Workload:
    """A step, and how much it has to do."""

    step: Step
    fingerprint: Fingerprint
    config: StepConfig
    chunks: int
    calls: int
    size: int


@dataclass(frozen=True, repr=False)
class Slots:
    """The workers of one step, as the run loop sees them."""

    has_room: Callable[[int, int], bool]
    """Whether to start another chunk, given those that run and their rows that are not finished."""
    job_for: Callable[[ChunkTask, int], Callable[[], Outcome]]
    """What a chunk's task calls, given the run's failed calls so far."""


class Executor(Protocol):
    shared: Shared
    workers: int
    """How many to cut the source for."""
    scratch: Folder
    """For unpacked input, where every worker can read it."""
    cache: str | None
    """A folder for downloads that every worker shares."""

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], parsed: int = 0
    ) -> Sequence[Any]:
        """Apply a picklable function side by side. `parsed` is how many bytes of rows it parses."""

    def running(self, work: Workload) -> AbstractContextManager[Slots]:
        """Workers that are ready for a step's chunks. An error in the block stops them."""

    def close(self) -> None: ...


def share(total: int | None, parts: int, index: int) -> int | None:
    return total and total // parts + (index < total % parts)


class LocalExecutor:
    """Worker processes on this machine, or for a step that wants none, threads of this process."""

    def __init__(
        self,
        spec: JobSpec,
        inputs: Sequence[Input],
        scratch: Folder,
        warn: Callable[[str], None],
    ) -> None:
        self._spec, self._inputs, self._warn = spec, inputs, warn
        self.shared, self.scratch = Shared(), scratch
        self.cache = scratch.url if scratch.is_local else None
        self.workers = max(1, *map(self._processes, spec.steps))
        self._pool = Pool(self.shared, processes=True)

    def _processes(self, step: Step) -> int:
        return 0 if self._spec.is_in_memory_storage else worker_count(step)

    @property
    def _script_class(self) -> str | None:
        """A class of the running script that the source's rows hold. No other process has it."""
        return min((name for source in self._inputs for name in source.script_names), default=None)

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], parsed: int = 0
    ) -> Sequence[Any]:
        every = list(items)
        is_large = self.workers > 1 and parsed > _WORTH_PROCESSES and not self._script_class
        if is_large:  # Also for one item: the chunks will need them, and they are slow to start.
            self._pool.resize(environments(self.workers, None))
        if len(every) < 2:
            return list(map(function, every))
        if is_large:
            try:
                run = partial(self._pool.run, Worker.apply, function)
                return list(ahead(run, every, 4 * self.workers))
            except WorkerDiedError as error:
                raise SourceError(f"Reading the input failed: {error}. No call is lost.") from None
        with ThreadPoolExecutor(4) as threads:  # Reading, hashing and writing release the GIL.
            return list(threads.map(function, every))

    @contextmanager
    def running(self, work: Workload) -> Iterator[Slots]:
        self.shared.step_rate.reset()
        step, wanted = work.step, self._processes(work.step)
        width = min(wanted, work.chunks) if work.calls or work.size > _WORTH_PROCESSES else 0
        if width and self._started_processes(work, width):
            yield _Dispatch(self._pool, self.shared, step, width).slots()
            return
        here = Pool(self.shared, processes=False)
        with (
            watching(work.fingerprint.found.caches, work.config.digests),
            calling_here(work.fingerprint, step.calls, step.kwargs),
        ):
            try:
                here.resize([{}])
                for setting in work.fingerprint.found.options:
                    here.run(Worker.apply, Value.repeat, setting)
                self._start_step(here, work, 1, step)
                yield _Dispatch(here, self.shared, step, 1).slots()
            except BaseException:
                self.shared.stop.set()
                raise
            finally:
                here.close(_GRACE)

    def _start_step(self, pool: Pool, work: Workload, width: int, step: Step | bytes) -> None:
        options, concurrency = work.step.options, work.step.concurrency
        rates = parse_rate(self._spec.options.rate_limit), parse_rate(options.rate_limit)
        shares = (share(concurrency, width, number) for number in range(width))
        limits = (Limits(own, work.step.retries, options.timeout, *rates) for own in shares)
        pool.start_step([(step, work.config, own) for own in limits], bool(concurrency))

    def _started_processes(self, work: Workload, width: int) -> bool:
        """False, after a warning, if the step cannot leave this process and need not."""
        step = work.step
        if name := self._script_class:
            reason = f"The rows hold a {name}, which worker processes cannot import"
            remedy = f"define {name} in a module other than the script"
        else:
            self._pool.resize(environments(width, step.options.gpus))
            deliver = partial(self._start_step, self._pool, work, width)
            try:
                send(step, work.fingerprint, deliver, importable=True)
                return True
            except UnsendableError as error:
                problem = redact(str(error), work.config.secrets)
            reason = f"The step {step.name} cannot be sent to worker processes ({problem})"
            remedy = "use a class that builds such objects in __init__"
        if step.options.workers or step.options.gpus:
            raise UsageError(f"{reason}. Pass workers=0, or {remedy}.")
        self._warn(f"{reason}, so it runs in this one. To use them, {remedy}.")
        return False

    def close(self) -> None:
        self.shared.stop.set()
        self._pool.close(_GRACE)


class _Dispatch:
    """Hands one step's chunks to a pool in their order, and runs them again if a worker dies."""

    def __init__(self, pool: Pool, shared: Shared, step: Step, width: int) -> None:
        self._pool, self._shared, self._step, self._width = pool, shared, step, width
        self._placed: threading.Event | None = None

    def slots(self) -> Slots:
        return Slots(self._has_room, self._job_for)

    def _has_room(self, running: int, unfinished_rows: int) -> bool:
        """With concurrency, as many chunks run as keep every slot full."""
        options, concurrency = self._step.options, self._step.concurrency
        if self._step.in_order:  # No chunk may follow one that has failed.
            return not running
        if running <= self._width or not concurrency:
            return running - min(self._pool.storing, _MOST_STORING) <= self._width
        wanted = 3 * concurrency * (options.batch_size if options.batched else 1)
        return running < 2 * concurrency and unfinished_rows < wanted

    def _job_for(self, task: ChunkTask, errors: int) -> Callable[[], Outcome]:
        before, self._placed = self._placed, (placed := threading.Event())

        def job() -> Outcome:
            if before:  # Tasks start in any order, but chunks should not.
                before.wait(_TURN_SECONDS)
            return self._do(task, placed.set)

        return job

    def _do(self, task: ChunkTask, placed: Callable[[], None]) -> Outcome:
        """Of several chunks on a worker that died, each is tried alone to find the one at fault."""
        started, retries, alone = time.time(), self._step.retries, False
        while True:
            try:
                outcome: Outcome = self._pool.run(Worker.do_chunk, task, alone=alone, placed=placed)
                return outcome
            except WorkerDiedError as error:
                excused = isinstance(error, BystanderError) and not alone
                stopped = self._shared.stop
                if stopped.is_set or self._step.in_order or not (excused or retries):
                    problem = "" if stopped.is_set else f"{task.name} failed: {error}."
                    return Outcome(problem=problem, started=started, ended=time.time())
                task, alone = replace(task, again=True), alone or excused
                retries -= not excused

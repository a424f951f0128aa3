"""What a process holds while it does a step's chunks: the functions, built once, and their caller."""

import threading
from collections.abc import Collection
from dataclasses import dataclass

from prefect_chunks.engine.execution.calling import Caller, Limits
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.reads import Recorder
from prefect_chunks.engine.steps.definition import Function, Step
from prefect_chunks.engine.steps.keys import Keying
from prefect_chunks.engine.steps.returns import MakeColumn
from prefect_chunks.storage.columns.exact import exact_column, restorable_column
from prefect_chunks.storage.folder import Folder


@dataclass(frozen=True, repr=False)
class StepConfig:
    """What is the same for all chunks of a step in one run, other than its functions."""

    fingerprint: str
    keying: Keying
    is_last: bool
    """The last step stores whole output rows. The others store only what they return."""
    job_remove: tuple[str, ...]
    """The job's `remove_columns`, which the last step applies."""
    max_errors: int
    digests: Digests
    reads: dict[str, str]
    """What the step's stored results are known to depend on."""
    checkpoints: Folder
    prefix: str
    """Starts the name of every checkpoint that this run writes for the step."""
    cache: str | None
    """A local folder for remote files that many chunks read."""
    secrets: Collection[str]
    filled: tuple[str, ...] = ()
    """The columns that a batch of independent rows has even if none of its rows does."""
    dry: bool = False
    """For a plan: no call is made, and rows without a stored result are left out."""

    @property
    def make_column(self) -> MakeColumn:
        return restorable_column if self.is_last else exact_column


class BuiltStep:
    """A step in one process, with all that it has read there."""

    def __init__(self, step: Step, config: StepConfig) -> None:
        self.step, self.config = step, config
        self.recorder = Recorder(config.digests)
        self._functions: list[Function] | None = None
        self._known = dict(config.digests.known)
        self._lock = threading.Lock()

    def functions(self) -> list[Function]:
        """Ready to call. A model is loaded once, and only when a call needs it."""
        with self._lock:
            if self._functions is None:
                with self.recorder.listening() as seen:
                    functions = [function.built() for function in self.step.functions]
                self.recorder.stop(self.recorder.start(None), seen)
                self._functions = functions
            return self._functions

    def reads(self) -> dict[str, str]:
        """What all results so far depend on. A cache may hide a read that an earlier run saw."""
        reads = self.config.reads | (self.recorder.reads() if self._functions else {})
        self.config.digests.last_reads = reads
        return reads

    def new_digests(self) -> dict[str, tuple[str, str]]:
        """The files that were hashed here since the last time, so that no later run need hash them."""
        with self._lock:
            known = dict(self.config.digests.known)
            new = {name: entry for name, entry in known.items() if self._known.get(name) != entry}
            self._known = known
            return new


class WorkerContext:
    def __init__(self, built: BuiltStep, limits: Limits, shared: Shared) -> None:
        self.built, self.shared = built, shared
        waits = any(function.is_async for function in built.step.functions)
        self.caller = Caller(limits, shared, on_loop=waits and limits.concurrency is not None)

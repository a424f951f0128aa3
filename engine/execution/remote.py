"""Doing a chunk wherever a cluster's scheduler puts it.

Such a worker has no line back to the flow. It takes a fixed share of the run's concurrency and rate,
and it watches the job's lease: when the run that sent it no longer holds that, it stops.
"""

import gc
import importlib
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from prefect_chunks.engine.execution.calling import Limits
from prefect_chunks.engine.execution.chunk import ChunkTask, Outcome, begin_chunk
from prefect_chunks.engine.execution.context import BuiltStep, StepConfig, WorkerContext
from prefect_chunks.engine.execution.serialization import receive
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.fingerprint.project import Project
from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.lease import holder

_WATCH_SECONDS = 2.0


@dataclass(frozen=True, repr=False)
class LeaseToken:
    """Says which run some work belongs to."""

    folder: Folder
    token: str

    def has_ended(self) -> bool:
        """Whether the run is known to have ended."""
        with suppress(StorageError):
            return holder(self.folder) != self.token
        return False

    def check(self) -> None:
        try:
            seen, cause = holder(self.folder), "It is not there, or the run has ended."
        except StorageError as error:
            seen, cause = None, str(error)
        if seen != self.token:
            raise UsageError(
                f"The cluster worker on {socket.gethostname()} cannot see the output {self.folder}, "
                "so it made no call. Use storage that every worker shares, such as S3, with keys "
                f"that they can use. {cause}"
            )

    def apply(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        self.check()
        return list(map(function, items))


_built: dict[str, tuple[LeaseToken, BuiltStep, threading.Lock]] = {}
"""By the token of each run that has used this process, its latest step."""
_building = threading.Lock()


def _forget_modules(project: Project) -> None:
    """A worker outlives a run, but a module may have been edited since, or hold what a file held."""
    for names in project.namespaces():
        name, file = str(names["__name__"]), str(names.get("__file__"))
        if name != "__main__" and file.endswith(".py") and "-packages/" not in file:
            sys.modules.pop(name, None)
    importlib.invalidate_caches()


@dataclass(frozen=True, repr=False)
class RemoteStep:
    lease: LeaseToken
    step: bytes
    config: StepConfig
    limits: Limits
    variables: dict[str, str]
    """The digests of the environment variables that the step names, in the flow's process."""
    sender: tuple[str, int] = field(default_factory=lambda: (socket.gethostname(), os.getpid()))

    def load(self, _: object = None) -> None:
        """Unpack the step in this process, unless it is there, so that a model is built once."""
        with _building:
            own = _built.get(self.lease.token)
            if own and own[1].config.fingerprint == self.config.fingerprint:
                return
            del own
            for token in [t for t, (lease, *_) in _built.items() if lease.has_ended()]:
                del _built[token]
            is_new_run = _built.pop(self.lease.token, None) is None
            if is_new_run and self.sender != (socket.gethostname(), os.getpid()):
                _forget_modules(self.config.digests.scope.project)
            gc.collect()  # An earlier model may hold the memory that this one needs.
            built = BuiltStep(receive(self.step), self.config)
            _built[self.lease.token] = self.lease, built, threading.Lock()

    def do(self, task: ChunkTask, errors: int) -> Outcome:
        self.load()
        _, built, alone = _built[self.lease.token]
        with nullcontext() if self.limits.concurrency else alone:
            self.lease.check()
            self._require_same_variables(built)
            shared, limits = Shared(), self.limits
            shared.errors.set(errors)
            shared.budget.set(task.dollars_left)
            rates = (shared.job_rate, limits.job_rate), (shared.step_rate, limits.step_rate)
            for limiter, rate in rates:
                if rate:  # The chunk before this one may have just used this share's turn.
                    limiter.take_turn(rate)
            threading.Thread(target=self._watch, args=[shared], daemon=True).start()
            context = WorkerContext(built, limits, shared)
            try:
                # The scheduler runs a task again, without a word, when its worker has died.
                begun = begin_chunk(context, replace(task, again=True))
                return begun if isinstance(begun, Outcome) else begun.finish()
            finally:
                shared.stop.set()
                context.caller.close()

    def _require_same_variables(self, built: BuiltStep) -> None:
        for name, held in built.recorder.variables().items():
            if self.variables.get(name, held) != held:
                raise UsageError(
                    f"The cluster worker on {socket.gethostname()} and the flow differ in "
                    f"{describe(name)}, so it made no call. Start both with the same value, or read "
                    "it at the top of your file, from where it travels with the step."
                )

    def _watch(self, shared: Shared) -> None:
        while not futures.wait([shared.stop.future], _WATCH_SECONDS).done:
            if self.lease.has_ended():
                shared.stop.set()

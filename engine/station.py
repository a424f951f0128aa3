"""What every process that does chunks for a run holds: the transform, built once, and its caller."""

import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from prefect_chunks.engine.board import Board
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.shipping import require_same, unpack
from prefect_chunks.engine.transform.calling import Caller, Policy
from prefect_chunks.engine.transform.steps import Step
from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.redact import environment_secrets, redact

_PLUMBING = ("prefect_chunks.", "asyncio.", "concurrent.futures.")


@dataclass(frozen=True, repr=False)
class Setup:
    """What is the same for all chunks of a run, other than the transform."""

    options: Options
    work: str
    checkpoints: Folder
    prefix: str
    """Starts the name of every checkpoint that this run writes."""
    cache: str | None
    """A local folder for remote files that many chunks borrow from."""
    secrets: Collection[str] = field(default=())


class Later(NamedTuple):
    """The rest of a request, which only waits and so needs no worker to itself."""

    finish: Callable[[], Any]
    size: int
    """The bytes that it holds until then."""


class Transform:
    """A run's steps in one process."""

    def __init__(self, steps: list[Step] | bytes, expected: Mapping[str, str]) -> None:
        """Unpack the steps, and check the parts of their version that are `expected`."""
        self.unbuilt: list[Step] = unpack(steps) if isinstance(steps, bytes) else steps
        require_same(self.unbuilt, expected)
        self._built: list[Step] | None = None
        self._building = threading.Lock()

    def built(self) -> list[Step]:
        """The steps, ready to call. A model is loaded once, and only when a call needs it."""
        with self._building:
            if self._built is None:
                self._built = [step.built() for step in self.unbuilt]
            return self._built


class Station:
    def __init__(self, setup: Setup, transform: Transform, policy: Policy, board: Board) -> None:
        self.setup, self.transform, self.board = setup, transform, board
        waits = any(step.is_async for step in transform.unbuilt)
        self.caller = Caller(policy, on_loop=waits and policy.concurrency is not None)


def explain(error: BaseException, secrets: Collection[str]) -> tuple[str, str]:
    """An error in one line, and its traceback from the user's code on, both without secrets."""
    ours, secrets = isinstance(error, ChunksError), {*secrets, *environment_secrets()}
    line = str(error) if ours else f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frames = frames.tb_next
    trace = (
        ""
        if ours or not frames
        else "".join(traceback.format_exception(type(error), error, frames))
    )
    return redact(line, secrets), redact(trace, secrets)

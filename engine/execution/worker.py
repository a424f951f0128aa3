"""A worker: does what the run's process asks, as a process of its own or as a thread of that one."""

import ctypes
import gc
import importlib
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal

from prefect_chunks.engine.execution.calling import Limits
from prefect_chunks.engine.execution.channel import Channel
from prefect_chunks.engine.execution.chunk import ChunkTask, DeferredWrite, Outcome, begin_chunk
from prefect_chunks.engine.execution.context import BuiltStep, StepConfig, WorkerContext
from prefect_chunks.engine.execution.serialization import receive
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.storage.parallel import in_background

Message = tuple[int, Callable[..., Any], tuple[Any, ...]]
"""A number, and a method of `Worker` with its arguments."""
ReplyKind = Literal["result", "error", "idle"]
"""`idle` comes early: the worker can take another chunk, and the result of this one follows."""
Reply = Callable[[int, ReplyKind, Any], None]
_MOST_HELD = 32 << 20
_LARGEST_BESIDE = 80 << 20  # Rows past this are stored before more are read.
_PR_SET_PDEATHSIG = 1


class Worker:
    """Answers messages in order, or side by side while its step's calls are concurrent."""

    def __init__(self, shared: Shared, reply: Reply) -> None:
        self.shared, self.reply = shared, reply
        self.context: WorkerContext | None = None
        self.messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writing: list[tuple[Future[None], int]] = []

    def serve(self) -> None:
        for number, method, arguments in iter(self.messages.get, None):
            work = partial(method, self, *arguments)
            if method is Worker.do_chunk and self._is_concurrent:
                in_background(partial(self._answer, number, work))
            else:
                self._answer(number, work)
            del arguments, work
        self.end_step()

    def apply(self, function: Callable[[Any], Any], item: Any) -> Any:
        return function(item)

    def start_step(self, step: Step | bytes, config: StepConfig, limits: Limits) -> None:
        self.end_step()
        built = BuiltStep(receive(step) if isinstance(step, bytes) else step, config)
        self.context = WorkerContext(built, limits, self.shared)

    def do_chunk(self, task: ChunkTask) -> DeferredWrite | Outcome:
        assert self.context
        return begin_chunk(self.context, task)

    def end_step(self) -> None:
        if context := self.context:
            self.context = None
            context.caller.close()
            had_model = any(function.is_class for function in context.built.step.functions)
            del context
            if had_model:
                gc.collect()  # The next step's model may need the memory.

    @property
    def _is_concurrent(self) -> bool:
        return bool(self.context and self.context.caller.limits.concurrency)

    def _answer(self, number: int, work: Callable[[], Any]) -> None:
        try:
            result = work()
            if not isinstance(result, DeferredWrite):
                self.reply(number, "result", result)
            elif self._is_concurrent or result.size > _LARGEST_BESIDE:
                self.reply(number, "result", result.finish())
            else:
                self._write_beside(number, result)
        except ChunksError as error:
            self.reply(number, "error", error)
        except BaseException as error:  # It may not survive pickling.
            self.reply(number, "error", RuntimeError(f"{type(error).__name__}: {error}"))

    def _write_beside(self, number: int, write: DeferredWrite) -> None:
        """Leave it to a thread, once earlier ones have made room in memory."""
        held = [(writing, size) for writing, size in self._writing if not writing.done()]
        while held and write.size + sum(size for _, size in held) > _MOST_HELD:
            held.pop(0)[0].result()
        self.reply(number, "idle", None)
        writing = in_background(partial(self._answer, number, write.finish))
        self._writing = [*held, (writing, write.size)]


def _not_in_worker(name: str) -> None:
    raise AttributeError(
        f"Worker processes do not run your script, so they lack its {name}. Define that in a module, "
        "or pass workers=0."
    )


def main(descriptors: Sequence[int]) -> None:
    """`descriptors` are those of the socket to the run's process, and of what is shared with it."""
    if sys.platform == "linux":  # Ends this process with its parent, even inside a long C call.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    parent = Channel(socket.socket(fileno=descriptors[0]))

    def reply(*message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        parent.send(*message)

    vars(sys.modules["__main__"])["__getattr__"] = _not_in_worker  # For a pickle that names it.
    worker = Worker(Shared(descriptors[1:]), reply)

    def listen() -> None:
        parent.listen(
            lambda *message: worker.messages.put(message),
            lambda number, error: reply(number, "error", error),
        )
        os._exit(0)

    # Arrow imports it for its first array. Now, the run's process is still planning.
    importlib.import_module("pandas")
    # The collector is off until here. Importing and parsing make many containers and little garbage.
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    threading.Thread(target=listen, daemon=True).start()
    worker.serve()

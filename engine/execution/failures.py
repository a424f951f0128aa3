"""What went wrong in a chunk: rows that are set aside, or the problem that ends it."""

import json
import traceback
from collections.abc import Collection, Sequence

from prefect_chunks.engine.chunks.blocks import Block
from prefect_chunks.engine.execution.context import WorkerContext
from prefect_chunks.engine.execution.diagnosis import diagnose
from prefect_chunks.engine.execution.shared import Flag
from prefect_chunks.sources.records import Malformed
from prefect_chunks.storage.errors import ChunksError, InexactError
from prefect_chunks.storage.ledger import Failure
from prefect_chunks.storage.redact import environment_secrets, redact

_PLUMBING = ("prefect_chunks.", "asyncio.", "concurrent.futures.")
REFUSED = (
    "The provider would refuse every call. Check the key, the address, the model and the balance."
)
Where = Sequence[tuple[Block, int]]
"""The input rows of one call: each one's block, and its index there."""


class RowCountError(ChunksError):
    """A function that was declared `independent` returned another number of rows."""


def stops_the_run(error: BaseException) -> bool:
    """Whether further calls would be refused, or paid for and lost, whatever `max_errors` says."""
    return isinstance(error, InexactError | RowCountError) or diagnose(error).kind == "fatal"


class Failures:
    def __init__(self, context: WorkerContext, chunk_name: str) -> None:
        self.problem = ""
        """Why the chunk cannot finish."""
        self.abandoned = Flag()
        """Set with `problem`, after which the chunk starts no call."""
        self.stops_the_run = False
        self.count = 0
        """Failed calls and malformed records."""
        self.set_aside: dict[int, Failure] = {}
        """By the row's number in the chunk."""
        self._shared, self._built, self._name = context.shared, context.built, chunk_name

    def reject(self, rows: Where, error: Exception) -> None:
        """Set aside the rows of one failed call, or fail the chunk if the run has had too many."""
        config = self._built.config
        self.count += 1
        if stops_the_run(error) or self._shared.errors.add(1) > config.max_errors:
            return self.fail(error, rows)
        line, trace = explain(error, config.secrets)
        for block, at in rows:
            text = redact(_as_text(block, at), config.secrets)
            failure = Failure(block.rows.place(at), line, text, trace, self._built.step.name)
            self.set_aside[block.first + at] = failure
            trace = ""  # A batch's first row has it.

    def fail(self, error: BaseException, rows: Where = ()) -> None:
        self.abandoned.set()
        if stops_the_run(error):
            self.stops_the_run = True
            self._shared.stop.set()
        where = ""
        if rows:
            batch = f"the batch of {len(rows)} rows from " if len(rows) > 1 else ""
            where = f" at {batch}{rows[0][0].rows.place(rows[0][1])}"
        line, trace = explain(error, self._built.config.secrets)
        if diagnose(error).kind == "fatal":
            line, trace = f"{line}\n{REFUSED}", ""
        self.problem = self.problem or f"{self._name} failed{where}: {line}\n{trace}".strip()


def _as_text(block: Block, at: int) -> str:
    row = block.rows.slice(at, at + 1)
    try:
        (value,) = row.dicts(None)
    except OverflowError, ValueError:  # Python cannot hold a column that the step does not read.
        (value,) = row.dicts(block.keying.columns or ())
    return value.text if isinstance(value, Malformed) else json.dumps(value, default=str)


def explain(error: BaseException, secrets: Collection[str]) -> tuple[str, str]:
    """An error in one line, and its traceback from the user's code on, both without secrets."""
    ours, secrets = isinstance(error, ChunksError), {*secrets, *environment_secrets()}
    line = str(error) if ours else f"{type(error).__name__}: {error}".removesuffix(": ")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frames = frames.tb_next
    trace = [] if ours or not frames else traceback.format_exception(type(error), error, frames)
    return redact(line, secrets), redact("".join(trace), secrets)

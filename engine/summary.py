"""The run's log without Prefect, and its last line."""

import logging
import sys
import time
from collections.abc import Sequence

from prefect_chunks.engine.result import Result
from prefect_chunks.storage.wording import counted

_logger = logging.getLogger("prefect_chunks")
_logger.setLevel(_logger.level or logging.INFO)


def log(message: str, level: int = logging.INFO) -> None:
    """Write to the `prefect_chunks` logger, or to standard error if no handler is set up.

    A warning goes there too if the log is only a file, since it may call for Ctrl-C.
    """
    handlers = _logger.handlers + (_logger.root.handlers if _logger.propagate else [])
    if handlers:
        _logger.log(level, message)
    is_filed = all(isinstance(handler, logging.FileHandler) for handler in handlers)
    if is_filed and _logger.isEnabledFor(level) and (level >= logging.WARNING or not handlers):
        print(message, file=sys.stderr)


def summary(result: Result, started: float, dollars: Sequence[str] = ()) -> str:
    rows = counted(result.rows, "row")
    if result.version is None:
        head = f"Trial: {rows}. Nothing was published"
    elif result.published:
        head = f"Published version {result.version} of {result.output}: {rows}"
    else:
        head = f"Nothing changed: {result.output} stays at version {result.version}, {rows}"
    by_step = ", ".join(f"{name} {step.calls:,}" for name, step in result.steps.items())
    by_step = f" ({by_step})" if len(result.steps) > 1 else ""
    aside = f" Set aside: {counted(result.errors, 'row')}." if result.errors else ""
    money = f" {', '.join(dollars)}." if dollars else ""
    return (
        f"{head}. {counted(result.calls, 'call')} made{by_step}, {result.calls_reused:,} reused; "
        f"{result.chunks_reused:,} of {result.chunks:,} chunks reused; "
        f"{time.time() - started:.1f} s.{money}{aside}"
    )

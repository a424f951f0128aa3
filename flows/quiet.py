"""Keeping Prefect's log to what a user needs. Only records about this package's runs are dropped."""

import logging

from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.tasks.chunk import CHUNK_TASK, HELPER_TASK, ONLY_IN_UI


def _not_a_line_per_chunk(record: logging.LogRecord) -> bool:
    ours = getattr(record, "task_name", None) in (CHUNK_TASK, HELPER_TASK)
    return not (ours and record.module == "task_engine")


def _not_our_traceback(record: logging.LogRecord) -> bool:
    """Our errors say all there is to say. The frames that raised them would bury it, and the
    line about the final state would say it all again.
    """
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, ChunksError):
        record.msg, record.args, record.exc_info = str(error), (), None
    elif record.module == "flow_engine" and getattr(record, "flow_name", "") == "map-chunks":
        record.msg, record.args = record.getMessage().partition("('Flow run encountered")[0], ()
    return True


def _not_a_backlog_notice(record: logging.LogRecord) -> bool:
    return "Still processing items" not in record.getMessage()


def _not_only_in_ui(record: logging.LogRecord) -> bool:
    return not hasattr(record, ONLY_IN_UI)


def install_filters() -> None:
    for handler in logging.getLogger().handlers:  # The server's handler is not among these.
        handler.addFilter(_not_only_in_ui)
    logging.getLogger("prefect.task_runs").addFilter(_not_a_line_per_chunk)
    logging.getLogger("prefect.flow_runs").addFilter(_not_our_traceback)
    logging.getLogger("prefect._internal").addFilter(_not_a_backlog_notice)


def plain_console() -> None:
    """For the command line, which prints errors itself: messages without Prefect's framing."""

    def worth_showing(record: logging.LogRecord) -> bool:
        framing = record.module == "flow_engine" and not record.getMessage().startswith("View at")
        return not framing and "temporary server" not in record.getMessage()

    for handler in logging.getLogger().handlers:
        handler.addFilter(worth_showing)
        handler.setFormatter(logging.Formatter("%(message)s"))

"""`map_chunks` as a Prefect flow.

Prefect copies, walks and stores a flow's parameters. So a direct call hands it summaries, and the
real arguments (rows, functions, keys) reach the flow's body through a context variable.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import httpx
from prefect import Flow, get_run_logger
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.logging import get_logger
from prefect.settings import (
    PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS,
    get_current_settings,
    temporary_settings,
)
from prefect.states import Completed
from pydantic_core import to_jsonable_python

from prefect_chunks.engine.headstart import head_start
from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.result import Result
from prefect_chunks.flows import parameters
from prefect_chunks.flows.credentials import errors_without, with_credentials
from prefect_chunks.flows.quiet import install_filters
from prefect_chunks.flows.run import BusyError, run_job
from prefect_chunks.sources.listing import is_paths
from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.storage.redact import secrets_in


@dataclass
class _Call:
    arguments: Mapping[str, Any]
    result: Result | None = None


_call: ContextVar[_Call | None] = ContextVar("prefect_chunks_call", default=None)
_SIGNATURE = parameters.signature()


def map_chunks(*args: Any, **kwargs: Any) -> Any:
    """Apply a function to every row of a source, and publish the result as one dataset.

    A run calls the function only for rows that have no stored result, so it resumes after a
    failure and processes only what is new.
    """
    install_filters()
    call, context, log = _call.get(), FlowRunContext.get(), get_run_logger()
    arguments = dict(call.arguments if call else _SIGNATURE.bind(*args, **kwargs).arguments)
    if call is None:
        parameters.refuse_literal_secrets(arguments)

    def wait(notice: str) -> None:
        run = context.flow_run if context else None
        if run and run.auto_scheduled and run.run_count == 1:  # A retry was asked for, so it waits.
            raise BusyError  # Or runs would pile up behind a slow one.
        log.info(notice)

    source, transform, output = (arguments.pop(name) for name in ESSENTIALS)
    options = with_credentials(Options(**arguments))
    try:
        with errors_without(secrets_in([vars(options), output, is_paths(source) and source])):
            result = run_job(Request.of(source, transform, output, options), wait)
    except BusyError:
        return Completed(name="Skipped", message="Another run is working on this output.")
    if call:
        call.result = result
    return result


# Prefect builds the form from these.
map_chunks.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
map_chunks.__annotations__ = {name: p.annotation for name, p in _SIGNATURE.parameters.items()}
map_chunks.__doc__ = f"{inspect.getdoc(map_chunks)}\n\n{parameters.describe_parameters()}"


class ChunksFlow(Flow[..., Result]):
    def __call__(  # type: ignore[override]
        self, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any
    ) -> Result:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        futures = [value for value in given.values() if isinstance(value, PrefectFuture)]
        arguments = {k: v.result() if isinstance(v, PrefectFuture) else v for k, v in given.items()}
        if isinstance(arguments["source"], Iterator):  # A retry would find it empty.
            arguments["source"] = parameters.rows_of(arguments["source"])
        # A wrong option is refused here, before Prefect records a run.
        Options(**{name: value for name, value in arguments.items() if name not in ESSENTIALS})
        call = _Call(arguments)
        token = _call.set(call)
        try:
            run: Any = super().__call__
            shown, after = parameters.summarise(arguments), [*futures, *(wait_for or ())]
            with head_start(arguments, scan=not get_current_settings().api.url), _patience():
                result: Result = run(**shown, return_state=return_state, wait_for=after or None)
            return result
        except ChunksError as error:
            raise error.with_traceback(None) from None  # Its message has the frames that matter.
        except httpx.TransportError:
            if call.result is None or return_state:
                raise
            get_logger().warning("The job succeeded, but Prefect's server could not be told.")
            return call.result
        finally:
            _call.reset(token)

    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Prefect would import FastAPI for this, which takes as long as a small job."""
        shown: dict[str, Any] = to_jsonable_python(
            parameters, fallback=lambda value: f"<{type(value).__name__}>"
        )
        return shown

    def with_options(self, **options: Any) -> Self:
        changed: Any = super().with_options(**options)
        changed.__class__ = type(self)  # Prefect returns a plain Flow, which would store secrets.
        return changed  # type: ignore[no-any-return]


def _patience() -> AbstractContextManager[Any]:
    """Prefect gives its temporary server 20 s to start, which a first start can take by itself."""
    if get_current_settings().api.url:
        return nullcontext()
    return temporary_settings(set_defaults={PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: 180})


def flow_settings() -> dict[str, Any]:
    def name() -> str:
        from prefect.runtime import flow_run

        return parameters.run_name(flow_run.parameters)

    description = (map_chunks.__doc__ or "").partition("\n\nArgs:")[0]
    return {
        "fn": map_chunks,
        "flow_run_name": name,
        "description": description,
        "persist_result": False,
    }

"""`map_chunks` as a Prefect flow.

Prefect copies, walks and stores a flow's parameters. So a direct call hands it summaries, and the
real arguments (rows, functions, keys) reach the flow's body through a context variable.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import httpx
from prefect import Flow
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture
from prefect.logging import get_logger
from prefect.settings import (
    PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS,
    PREFECT_SERVER_LOGGING_LEVEL,
    get_current_settings,
    temporary_settings,
)
from prefect.states import Completed
from prefect.task_runners import ThreadPoolTaskRunner
from pydantic_core import to_jsonable_python

from prefect_chunks.engine.direct import run_directly
from prefect_chunks.engine.execution.executor import Executor, LocalExecutor
from prefect_chunks.engine.execution.remote import LeaseToken
from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.engine.porting import require_known
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.run import run_job
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.flows import parameters
from prefect_chunks.flows.chunk_tasks import PrefectTasks
from prefect_chunks.flows.cluster import ClusterExecutor, runner_for
from prefect_chunks.flows.credentials import errors_without, with_credentials
from prefect_chunks.flows.naming import final_state, run_name
from prefect_chunks.flows.observer import BusyError, FlowObserver
from prefect_chunks.flows.quiet import install_filters
from prefect_chunks.sources.listing import paths_of
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import ChunksError
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.names import SCRATCH
from prefect_chunks.storage.redact import secrets_in


@dataclass
class _Call:
    arguments: Mapping[str, Any]
    spec: JobSpec | None = None
    """Of the latest try. A retry takes over the rows that it read from a generator."""
    result: Result | None = None


_call: ContextVar[_Call | None] = ContextVar("prefect_chunks_call", default=None)
_SIGNATURE = parameters.signature()


def map_chunks(*args: Any, **kwargs: Any) -> Any:
    """Apply a function to every row of a source, and publish the result as one dataset.

    A run calls the function only for rows that have no stored result, so it resumes after a
    failure and processes only what is new.
    """
    require_known(name for name in kwargs if name not in ESSENTIALS)
    call, context = _call.get(), FlowRunContext.get()
    # Called as `map_chunks.fn`, this is no flow run, or it is inside one of the user's.
    is_flow_run = bool(context and context.flow and context.flow.fn is map_chunks)
    arguments = dict(call.arguments if call else _SIGNATURE.bind(*args, **kwargs).arguments)
    if is_flow_run and call is None:
        parameters.refuse_literal_secrets(arguments)
    source, transform, output = (arguments.pop(name) for name in ESSENTIALS)
    options = with_credentials(Options(**arguments))
    if not (context and is_flow_run):
        return run_directly(source, transform, output, options)

    install_filters()
    try:
        with errors_without(secrets_in([vars(options), output, paths_of(source)])):
            spec = call.spec if call and isinstance(source, Iterator) else None
            spec = spec or JobSpec.of(source, transform, output, options)
            if call:
                call.spec = spec
            result = _run(spec, context)
    except BusyError:
        return Completed(name="Skipped", message="Another run is working on this output.")
    if call:
        call.result = result
    return final_state(result)


def _run(spec: JobSpec, context: FlowRunContext) -> Result:
    assert context.flow_run
    observer, cluster = FlowObserver(spec, context.flow_run), spec.options.cluster
    with runner_for(cluster) if cluster else nullcontext(context.task_runner) as runner:

        def make_executor(job: Job, lease: Lease, inputs: Sequence[Input]) -> Executor:
            if isinstance(runner, ThreadPoolTaskRunner):
                return LocalExecutor(
                    spec, inputs, spec.local_scratch(job.checkpoints), observer.warn
                )
            token = LeaseToken(job.folder, lease.token)
            return ClusterExecutor(spec, runner, token, job.checkpoints.sub(SCRATCH))

        return run_job(spec, observer, PrefectTasks(runner), make_executor)


# Prefect builds the form from these.
map_chunks.__signature__ = _SIGNATURE  # type: ignore[attr-defined]
map_chunks.__annotations__ = {name: p.annotation for name, p in _SIGNATURE.parameters.items()}
map_chunks.__doc__ = f"{inspect.getdoc(map_chunks)}\n\n{parameters.describe_parameters()}"


class ChunksFlow(Flow[..., Result]):
    def __call__(  # type: ignore[override]
        self, *args: Any, return_state: bool = False, wait_for: Any = None, **kwargs: Any
    ) -> Result:
        require_known(name for name in kwargs if name not in ESSENTIALS)
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        futures = [value for value in given.values() if isinstance(value, PrefectFuture)]
        arguments = {k: v.result() if isinstance(v, PrefectFuture) else v for k, v in given.items()}
        # A wrong option is refused here, before Prefect records a run.
        Options(**{name: value for name, value in arguments.items() if name not in ESSENTIALS})
        call = _Call(arguments)
        try:
            run: Any = super().__call__
            shown, after = parameters.summarise(arguments), [*futures, *(wait_for or ())]
            with _call.set(call), _for_temporary_server():
                result: Result = run(**shown, return_state=return_state, wait_for=after or None)
            return result
        except ChunksError as error:
            raise error.with_traceback(None) from None  # Its message has the frames that matter.
        except httpx.TransportError:
            if call.result is None or return_state:
                raise
            get_logger().warning("The job succeeded, but Prefect's server could not be told.")
            return call.result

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


def _for_temporary_server() -> AbstractContextManager[Any]:
    """Prefect gives that server 20 s to start, which a first start can take by itself.

    If it is busy when it is stopped, it logs a long traceback, which would end a successful run.
    """
    if get_current_settings().api.url:
        return nullcontext()
    if not FlowRunContext.get():
        get_logger("prefect_chunks").info(
            "No Prefect server is set, so a temporary one starts, which takes some seconds. "
            "map_direct, or `prefect-chunks run --direct`, does the same job without Prefect."
        )
    defaults: dict[Any, Any] = {
        PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS: 180,
        PREFECT_SERVER_LOGGING_LEVEL: "CRITICAL",
    }
    return temporary_settings(set_defaults=defaults)


def flow_settings() -> dict[str, Any]:
    def name() -> str:
        context = FlowRunContext.get()
        assert context
        assert context.flow_run
        return run_name(context.flow_run.name, context.parameters or {})

    description = (map_chunks.__doc__ or "").partition("\n\nArgs:")[0]
    return {
        "fn": map_chunks,
        "flow_run_name": name,
        "description": description,
        "persist_result": False,
    }

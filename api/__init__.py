"""`datasets.map` for jobs too long or too costly to run twice.

Names load on first use, so that only a program that uses `map_chunks` or `checkpointed` imports Prefect.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_chunks.deployments.serving import map_chunks as map_chunks
    from prefect_chunks.direct import map_direct as map_direct
    from prefect_chunks.engine.corrections import accept as accept
    from prefect_chunks.engine.corrections import redo as redo
    from prefect_chunks.engine.dry_run import plan as plan
    from prefect_chunks.engine.execution.spending import spend as spend
    from prefect_chunks.engine.result import Result as Result
    from prefect_chunks.engine.steps.definition import step as step
    from prefect_chunks.llm.chat import chat as chat
    from prefect_chunks.loader.loader import Loader as Loader
    from prefect_chunks.storage.diff import diff as diff
    from prefect_chunks.storage.errors import ChunksError as ChunksError
    from prefect_chunks.storage.failures import load_errors as load_errors
    from prefect_chunks.storage.loading import load as load
    from prefect_chunks.storage.status import status as status
    from prefect_chunks.storage.steps import StepCheckpoints as StepCheckpoints
    from prefect_chunks.storage.store import CheckpointStore as CheckpointStore
    from prefect_chunks.tasks.checkpointed import checkpointed as checkpointed

_HOMES = {
    "CheckpointStore": "storage.store",
    "ChunksError": "storage.errors",
    "Loader": "loader.loader",
    "Result": "engine.result",
    "StepCheckpoints": "storage.steps",
    "accept": "engine.corrections",
    "chat": "llm.chat",
    "checkpointed": "tasks.checkpointed",
    "diff": "storage.diff",
    "load": "storage.loading",
    "load_errors": "storage.failures",
    "map_chunks": "deployments.serving",
    "map_direct": "direct",
    "plan": "engine.dry_run",
    "redo": "engine.corrections",
    "spend": "engine.execution.spending",
    "status": "storage.status",
    "step": "engine.steps.definition",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value

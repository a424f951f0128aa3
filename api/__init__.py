"""`datasets.map` for jobs too long or too costly to run twice.

Names load on first use, so that workers, the loader and most commands never import Prefect.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from prefect_chunks.engine.collector import without_collections

if TYPE_CHECKING:
    from prefect_chunks.deployments.serving import map_chunks as map_chunks
    from prefect_chunks.engine.forecast import plan as plan
    from prefect_chunks.engine.result import Result as Result
    from prefect_chunks.engine.result import load_errors as load_errors
    from prefect_chunks.loader.loader import Loader as Loader
    from prefect_chunks.storage.errors import ChunksError as ChunksError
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
    "checkpointed": "tasks.checkpointed",
    "load": "storage.loading",
    "load_errors": "engine.result",
    "map_chunks": "deployments.serving",
    "plan": "engine.forecast",
    "status": "storage.status",
}
__all__ = list(_HOMES)


def _load(name: str) -> Any:
    with without_collections():
        globals()[name] = value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "map_chunks" and "prefect" not in sys.modules:
        from prefect_chunks.standin import StandIn

        return StandIn(lambda: _load(name))
    return _load(name)

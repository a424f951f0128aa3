"""`datasets.map` for jobs too long or too costly to run twice.

Names load on first use, so that workers, the loader and most commands never import Prefect.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefect_chunks.storage.errors import ChunksError as ChunksError
    from prefect_chunks.storage.loading import load as load
    from prefect_chunks.storage.store import CheckpointStore as CheckpointStore

_HOMES = {
    "CheckpointStore": "storage.store",
    "ChunksError": "storage.errors",
    "load": "storage.loading",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

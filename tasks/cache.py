"""Prefect's cache, with a checkpoint as its record. Nothing else is stored, so nothing goes stale.

Prefect asks the policy for a key, and then the task's result storage for the record of that key. It
takes any error there for a miss, so a task that uses this cache looks again before it computes.
"""

import functools
import uuid
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefect.cache_policies import CachePolicy
from prefect.filesystems import WritableFileSystem
from prefect.results import ResultRecord, ResultRecordMetadata  # type: ignore[attr-defined]
from prefect.serializers import Serializer
from pydantic import Field


class Checkpoint(NamedTuple):
    key: str
    """Made of the chunk's id, its content and the fingerprint."""
    load: Callable[[], Any]
    """What the task returns for it, or None if it is not stored whole."""


_checkpoint: ContextVar[Checkpoint] = ContextVar("prefect_chunks_checkpoint")
"""That of the task run that is starting."""


@dataclass
class CheckpointPolicy(CachePolicy):
    checkpoint_of: Callable[[Mapping[str, Any]], Checkpoint] | None = None
    """From a task run's parameters."""

    def compute_key(
        self, task_ctx: Any, inputs: dict[str, Any], flow_parameters: dict[str, Any], **_: Any
    ) -> str:
        assert self.checkpoint_of
        key, load = self.checkpoint_of(inputs)
        _checkpoint.set(Checkpoint(key, functools.cache(load)))
        return key


class CheckpointSerializer(Serializer):
    """A record holds no rows. They come from the checkpoint."""

    type: str = Field(default="prefect-chunks", frozen=True)

    def dumps(self, obj: Any) -> bytes:
        return b"checkpoint"

    def loads(self, blob: bytes) -> Any:
        return _checkpoint.get().load()


class CheckpointRecords(WritableFileSystem):
    """Has a record exactly while the checkpoint is stored. The task itself writes that."""

    def read_path(self, path: str, **_: Any) -> Any:
        key, load = _checkpoint.get()
        if path != key or load() is None:
            return None
        metadata = ResultRecordMetadata(storage_key=key, serializer=CheckpointSerializer())
        return ResultRecord(metadata=metadata, result=None).serialize()

    def write_path(self, path: str, content: bytes, **_: Any) -> Any:
        return None

    async def aread_path(self, path: str) -> Any:
        return self.read_path(path)

    async def awrite_path(self, path: str, content: bytes) -> None:
        return None


def cache_options(checkpoint_of: Callable[[Mapping[str, Any]], Checkpoint]) -> dict[str, Any]:
    """The options that make checkpoints a task's cache."""
    records = CheckpointRecords()
    # A task takes only a block with an id. This one has no settings, and saving it would need a server.
    records._block_document_id = uuid.UUID(int=0)
    return {
        "cache_policy": CheckpointPolicy(checkpoint_of=checkpoint_of),
        "result_storage": records,
        "result_serializer": CheckpointSerializer(),
        "persist_result": True,
        "cache_result_in_memory": False,
    }

"""A loader's saved state. Every later release has to read what this one writes."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from prefect_chunks.storage.errors import NewerFormatError, UsageError

FORMAT = 1
"""Of states alone. It does not follow the format of stored datasets."""
Count = Annotated[int, msgspec.Meta(ge=0)]


class Worker(msgspec.Struct, frozen=True):
    """A worker of a PyTorch `DataLoader`, which takes every `count`-th step of its rank."""

    id: int
    count: int
    rows_a_step: int


class State(msgspec.Struct, frozen=True, omit_defaults=True):
    format: int
    epoch: Count
    position: Count
    """Rows of the epoch delivered by all ranks together. For a worker, where its next step is."""
    data: str
    rows: int
    versions: list[int]
    draws: list[int]
    """Rows an epoch from each source. Empty unless sources are repeated or weighted."""
    shuffle: bool
    seed: int
    worker: Worker | None = None

    def next_epoch(self) -> State:
        return msgspec.structs.replace(self, epoch=self.epoch + 1, position=0, worker=None)


def parse(saved: Mapping[str, Any]) -> State:
    number = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(number, int) and number > FORMAT:
        raise NewerFormatError(
            f"The loader's state is in format {number}, and this release reads up to format "
            f"{FORMAT}. Nothing was changed. Upgrade prefect-chunks to use it."
        )
    try:
        return msgspec.convert(saved, State)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"This is not a loader's state: {error}. Pass what Loader.state_dict() returned."
        ) from None


def require_same(saved: State, own: State, *fields: str, reason: str = "") -> None:
    """Refuse a state under which the position would mean other rows."""
    differences = [
        f"it has {_shown(saved, name)}, but this loader has {_shown(own, name)}"
        for name in fields
        if getattr(saved, name) != getattr(own, name)
    ]
    if differences:
        raise UsageError(
            f"Cannot restore this state: {'; '.join(differences)}. Nothing was changed. Build the "
            f"loader as it was, or begin afresh with set_epoch({saved.epoch + 1}). {reason}".strip()
        )


def _shown(state: State, name: str) -> str:
    if name == "data":
        versions = "".join(f", version {number}" for number in state.versions)
        return f"the data {state.data} ({state.rows} rows{versions})"
    if name == "draws":
        return f"{state.draws} rows an epoch from its sources" if state.draws else "each row once"
    if name == "worker" and (worker := state.worker):
        return (
            f"DataLoader worker {worker.id} of {worker.count} at {worker.rows_a_step} rows a step"
        )
    return "no DataLoader worker" if name == "worker" else f"{name}={getattr(state, name)}"

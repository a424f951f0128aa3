"""What a run gives back. Arrow is imported only to load its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

    from prefect_chunks.storage.parts import StoredChunk


class Access:
    """What a result needs to load its rows. It may hold keys, so it is never pickled or shown."""

    def __init__(
        self,
        url: str | None = None,
        options: Mapping[str, Any] | None = None,
        trial: Sequence[Sequence["StoredChunk"]] = (),
    ) -> None:
        self.url, self.options, self.trial = url, options, trial

    def __reduce__(self) -> Any:
        return Access, ()


@dataclass(frozen=True)
class StepCounts:
    calls: int
    """Made in a run, or left to make in a plan. With `independent`, a call is a row."""
    calls_reused: int
    cost: float | None = None
    """Dollars. None if the step reports no cost."""


@dataclass(frozen=True)
class Result:
    output: str
    version: int | None
    """The current version, which an earlier run published if nothing changed. None for a trial."""
    rows: int
    chunks: int
    """Counted once for each step."""
    chunks_reused: int
    calls: int
    """Calls made in this run. A call counts once however often it is retried."""
    errors: int
    """Input rows that were set aside."""
    calls_reused: int = 0
    published: bool = False
    """Whether this run made a new version."""
    steps: dict[str, StepCounts] = field(default_factory=dict)
    cost: float | None = None
    """The dollars that this run spent. None if no step reports a cost."""
    _access: Access = field(default_factory=Access, repr=False, compare=False)

    def load(self, split: str | None = None) -> "Dataset | DatasetDict":
        """The rows of this version, or of this trial: see `load`."""
        from prefect_chunks.storage.loading import load, load_chunks

        access = self._access
        if self.version is not None:
            url = access.url or self.output
            return load(url, self.version, split=split, storage_options=access.options)
        return load_chunks(access.trial[-1], split)

    def load_errors(self) -> "Dataset":
        """The rows that were set aside: see `load_errors`."""
        from prefect_chunks.storage.failures import failures_as_dataset, failures_in, load_errors

        access = self._access
        if self.version is None:
            return failures_as_dataset(failures_in(chain.from_iterable(access.trial)))
        return load_errors(access.url or self.output, self.version, storage_options=access.options)

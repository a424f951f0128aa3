"""A step's function that is the client of a paid service, such as `chat`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from prefect_chunks.storage.folder import Folder


class Answer(NamedTuple):
    ticket: str
    row: dict[str, Any]
    """The columns that the call adds."""
    cost: float


class Outstanding(Protocol):
    """The calls that a step has yet to make, before its chunks start."""

    notes: Folder
    """For the step's own files, which outlive the run. Another fingerprint has another folder."""
    retries: int
    dollars_left: float
    usual_cost: float | None
    """Of a stored call."""
    log: Callable[[str], None]

    @property
    def count(self) -> int: ...

    def calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each call that has no result now: a ticket of 56 letters and digits, and its row."""

    def save(self, answers: Sequence[Answer]) -> None:
        """Store results, also for an earlier run's tickets. A ticket saved twice counts once."""

    def saved(self, tickets: Sequence[str]) -> set[str]:
        """Those of the tickets that have a stored result."""

    def made(self, calls: int, dollars: float) -> None:
        """Count calls that were made in bulk: those that gave a result, and what all cost."""

    def confirm(self) -> None:
        """Raise unless this run still holds the job. Call it before a write or a purchase."""

    def over_budget(self, estimate: float) -> Exception:
        """For a run whose budget has no room for a call that would cost this much."""


def plain(value: Any) -> Any:
    """Without the nulls and the order of keys that an Arrow column takes from its other rows."""
    if isinstance(value, dict):
        return {key: plain(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


class Service(ABC):
    """Results depend on `__fingerprint__` and the row alone, not on what the client reads.

    Of the row, only its `plain` form counts.
    """

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The columns that every call returns, in order. Results are reused under other names."""

    @abstractmethod
    def __fingerprint__(self) -> Any: ...

    @abstractmethod
    async def __call__(self, value: Any) -> dict[str, Any]: ...

    @abstractmethod
    def require_price(self) -> None:
        """Raise `UsageError` if a call's cost would be unknown."""

    @abstractmethod
    def cost_like(self, results: Sequence[Sequence[Any]]) -> float | None:
        """The mean cost today of calls like these, each given as the values of its `outputs`."""

    @abstractmethod
    def session(self, outstanding: Outstanding) -> AbstractContextManager[Service]:
        """The function for this run. It may first answer calls in bulk; it is called for the rest."""

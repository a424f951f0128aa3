"""Which of some numbered things to keep. These functions decide; they never delete."""

from collections.abc import Callable, Iterable
from typing import Any

from prefect_chunks.storage.errors import UsageError


def require_keep(option: str, count: int) -> None:
    if count < 1:
        raise UsageError(f"{option}={count} would delete what was just saved. Use 1 or more.")


def highest[T](items: Iterable[T], count: int, rank: Callable[[T], Any]) -> list[T]:
    """The `count` items of the highest rank, lowest first."""
    ordered = sorted(items, key=rank)
    return ordered[max(0, len(ordered) - count) :]


def best[T](items: Iterable[T], count: int, score: Callable[[T], Any], mode: str) -> list[T]:
    """The `count` items of the lowest (`"min"`) or highest score. The later wins a tie.

    An item whose score is None or NaN is never among them.
    """
    sign = -1 if mode == "min" else 1
    scored = [item for item in items if (value := score(item)) is not None and value == value]
    return highest(scored, count, lambda item: sign * score(item))

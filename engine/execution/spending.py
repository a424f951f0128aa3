"""Counting what calls cost."""

import math
from collections.abc import Callable
from contextvars import ContextVar

from prefect_chunks.storage.errors import UsageError

payer: ContextVar[Callable[[float], None]] = ContextVar("prefect_chunks_payer")
"""Who hears of what the running call spends."""


def spend(dollars: float) -> None:
    """Add to the cost of the call that is running. Outside a run it does nothing."""
    if not 0 <= dollars < math.inf:
        raise UsageError(f"spend() takes the dollars that a call cost, not {dollars!r}.")
    if pay := payer.get(None):
        pay(float(dollars))

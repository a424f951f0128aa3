"""A run's dollars: whether a budget can be kept, and the record that `status` reads."""

import threading
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import RunState, may_spend
from prefect_chunks.storage.errors import ChunksError, UsageError
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.parallel import in_background
from prefect_chunks.storage.pending import Dollars, read_dollars, write_dollars

_RECORD_SECONDS = 5.0


def require_prices(spec: JobSpec) -> None:
    """Refuse a budget that would limit nothing, before any step has made a call."""
    if spec.options.budget is None:
        return
    for service in filter(None, (step.service for step in spec.steps)):
        service.require_price()
    if not any(map(may_spend, spec.steps, spec.fingerprints, strict=True)):
        raise UsageError(
            "budget would limit nothing, because no step reports a cost. Nothing was run. Use "
            "chat(...), or call spend(dollars) in the function that pays."
        )


@contextmanager
def recording_dollars(state: RunState, lease: Lease) -> Iterator[None]:
    job, ended = state.plan.job, threading.Event()

    def record() -> None:
        written, is_last = None, False
        while not is_last:
            is_last = ended.wait(_RECORD_SECONDS)
            with suppress(ChunksError):  # Only `status` misses it.
                now = Dollars(state.cost, state.projected, state.saved)
                if now != (written or read_dollars(job) or Dollars()):
                    lease.check()
                    write_dollars(job, now)
                written = now

    recording = in_background(record)
    try:
        yield
    finally:
        ended.set()
        wait([recording], _RECORD_SECONDS)

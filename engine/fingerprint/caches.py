"""A cache in a process that lives on, as a notebook's does, must not outlive an edit to its file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.engine.fingerprint.state import filled_by_runs, holds_content
from prefect_chunks.storage.errors import UsageError


@contextmanager
def watching(caches: Mapping[str, Callable[[], Any]], digests: Digests) -> Iterator[None]:
    """Put this around calls in this process. `caches` gives each one's present value by its label."""
    for label in caches.keys() & filled_by_runs.keys():
        cache, reads = filled_by_runs[label]
        if cache is not caches[label]() or not holds_content(cache):
            del filled_by_runs[label]
        elif changed := [name for name, held in reads.items() if digests.of(name) != held]:
            raise UsageError(
                f"Since an earlier run in this process, {describe(changed[0])} changed, and the "
                f"cache {label} may still hold the old content. The step made no call. Empty the "
                "cache or restart the process, and run again."
            )
    try:
        yield
    finally:
        for label, look in caches.items():
            if holds_content(cache := look()):
                _, earlier = filled_by_runs.get(label, (None, {}))
                filled_by_runs[label] = cache, digests.last_reads | earlier

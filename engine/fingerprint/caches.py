"""A cache in a process that lives on, as a notebook's does, must not outlive an edit to its file."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.engine.fingerprint.state import holds_content
from prefect_chunks.storage.errors import UsageError

_filled: dict[str, tuple[Any, dict[str, str]]] = {}
"""By label, a cache that calls in this process have filled, and what they had read by then."""


@contextmanager
def watching(caches: Mapping[str, Callable[[], Any]], digests: Digests) -> Iterator[None]:
    """Put this around calls in this process. `caches` gives each one's present value by its label."""
    for label in caches.keys() & _filled.keys():
        cache, reads = _filled[label]
        if cache is not caches[label]() or not holds_content(cache):
            del _filled[label]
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
                _filled[label] = cache, digests.last_reads | _filled.get(label, (None, {}))[1]

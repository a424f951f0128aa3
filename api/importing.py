"""Importing large libraries without the garbage collector, which would take a fifth of the time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """For a block that makes many objects and keeps them. The collector is left as it was found."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # Move them to the oldest generation without a look at each.
            gc.freeze()
            gc.unfreeze()
        if enabled:
            gc.enable()

"""Sparing the garbage collector from the imported libraries: one look at them takes 0.2 s.

Each block leaves the collector as it found it, and does nothing for a program that freezes objects.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def frozen() -> Iterator[None]:
    """Collections inside the block pass over what exists already, which then counts as old."""
    ours = not gc.get_freeze_count()
    if ours:
        gc.freeze()
    try:
        yield
    finally:
        if ours:
            gc.unfreeze()


@contextmanager
def without_collections() -> Iterator[None]:
    """For an import, which makes many objects and keeps them."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        with frozen():
            if enabled:
                gc.enable()

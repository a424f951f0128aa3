"""Dividing work: into lots, and among threads where it waits on storage or releases the GIL."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ahead(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with only as many results held as there are `threads`. With 0 it is just `map`."""
    if not threads:
        yield from map(function, items)
        return
    started: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for item in items:
            started.append(pool.submit(function, item))
            if len(started) > threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C need not wait for them.


def lots_of(
    items: Iterable[T], size: Callable[[T], int], most_size: int, most_items: int
) -> Iterator[list[T]]:
    """Neighbouring items in lists within both limits. One that is too large stands alone."""
    lot: list[T] = []
    total = 0
    for item in items:
        if lot and (total + size(item) > most_size or len(lot) == most_items):
            yield lot
            lot, total = [], 0
        lot.append(item)
        total += size(item)
    if lot:
        yield lot

"""Dividing work: into lots, and among threads where it waits on storage or releases the GIL."""

import contextvars
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

_IDLE_SECONDS = 1.0
_idle: list[queue.SimpleQueue[Callable[[], None]]] = []
"""The inboxes of the threads that wait for work."""
os.register_at_fork(after_in_child=_idle.clear)


def in_background[R](function: Callable[[], R]) -> Future[R]:
    """Start a function at once, in the caller's context and in a thread that does not delay exit.

    Threads are used again, since starting one takes as long as a small chunk does. Those of
    `ThreadPoolExecutor` would keep a stopped run alive for as long as one of them hangs.
    """
    future: Future[R] = Future()

    def settle() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=[inbox], daemon=True).start()
    inbox.put(partial(contextvars.copy_context().run, settle))
    return future


def _serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS)()
            _idle.append(inbox)
        except queue.Empty:
            with suppress(ValueError):  # It has just been chosen for more work.
                return _idle.remove(inbox)


def ahead[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, with only as many results held as there are `threads`. With 0 it is just `map`."""
    if not threads:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, items, buffersize=threads)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C need not wait for them.


def lots_of[T](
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

"""Using the time that Prefect takes to start: a worker imports its libraries, and scans new input.

All of it is a guess from before the transform is imported. A wrong one costs only a moment, since
the run takes a scan only for a file that still looks the same.
"""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.planning import Memory, choose_cut
from prefect_chunks.engine.pool import Pool
from prefect_chunks.engine.request import worker_count
from prefect_chunks.engine.transform.steps import Step
from prefect_chunks.sources import formats
from prefect_chunks.sources.listing import is_paths, list_inputs
from prefect_chunks.sources.unpacking import needs_copy

LARGE_INPUT = 16 << 20
_SETTINGS = "workers concurrency batched batch_size chunk_size format read_options".split()  # noqa: SIM905
_SCANNED_FORMATS = ("jsonl", "json", "csv", "tsv", "lines")  # The others scan in a moment.
_SECONDS, _LARGEST_FILE = 1.0, 256 << 20  # Past these, sharing the scan among workers is quicker.


@dataclass(eq=False)
class Spare:
    pool: Pool
    scanned: Memory = field(default_factory=Memory)
    ready: threading.Event = field(default_factory=threading.Event)


_spares: list[Spare] = []


def take_spare() -> Spare | None:
    with suppress(IndexError):
        spare = _spares[-1]
        spare.ready.wait()
        return _spares.pop()
    return None


@contextmanager
def head_start(arguments: Mapping[str, Any], scan: bool = False) -> Iterator[None]:
    """Prepare for the run with these arguments. With `scan`, Prefect will take a second or more."""
    options = Options(**{name: arguments[name] for name in _SETTINGS if name in arguments})
    source, transform, output = map(arguments.get, ("source", "transform", "output"))
    workers = worker_count(options, [Step(transform, {})] if callable(transform) else [])
    if not workers or arguments.get("cluster") or _spares:
        yield
        return
    _spares.append(spare := Spare(Pool(processes=True)))
    local = is_paths(source) and is_paths(output) and "://" not in str([source, output])
    if scan and local and not os.path.exists(str(output)):
        job = spare, source, options, workers
        threading.Thread(target=_prepare, args=job, daemon=True).start()
    else:
        spare.ready.set()
    try:
        yield
    finally:
        with suppress(ValueError):  # It was taken.
            _spares.remove(spare)
            spare.pool.close()


def _prepare(spare: Spare, source: Any, options: Options, workers: int) -> None:
    with suppress(Exception):  # The run meets it again, and reports it.
        spare.scanned = spare.pool.run(_scan, source, options, workers)
        if spare.scanned.pieces and spare in _spares:
            spare.pool.resize(min(workers, 2))
    spare.ready.set()


def _scan(_station: None, source: Any, options: Options, workers: int) -> Memory:
    end = time.monotonic() + _SECONDS
    inputs = list_inputs(source, format=options.format or None, read_options=options.read_options)
    if sum(found.size for found in inputs) <= LARGE_INPUT:
        return Memory()
    cut, pieces = choose_cut(inputs, options, workers, None), {}
    for found in inputs:
        if time.monotonic() > end or (found.size > _LARGEST_FILE and inputs[1:]):
            break
        if found.identity and found.format in _SCANNED_FORMATS and not needs_copy(found):
            pieces[found.identity] = formats.scan(found, cut)
    return Memory(cut, pieces) if pieces else Memory()

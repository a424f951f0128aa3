"""What PyTorch needs from a loader, without importing PyTorch before the program does.

A `DataLoader` gives each worker a copy of the loader and never tells the original that a pass has
happened. So workers note their passes in a small file, where later workers and the original find
which epoch is next.
"""

import multiprocessing.context
import os
import secrets
import shutil
import sys
import tempfile
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock

from prefect_chunks.loader.state import State
from prefect_chunks.storage.errors import UsageError


def declare_iterable(kind: type) -> None:
    """Have `DataLoader` take this class for an `IterableDataset`."""
    if data := sys.modules.get("torch.utils.data"):
        data.IterableDataset.register(kind)


def refuse_accelerate() -> None:
    """Raise if the caller is a `DataLoader` that Accelerate has prepared.

    That one reads ahead, sets the epoch, and deals out one rank's batches among all ranks. It tells
    the dataset none of this, so only the call stack shows it.
    """
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if "accelerate.data_loader" in sys.modules and "accelerate.data_loader" in callers:
        raise UsageError(
            "A Loader cannot be read through a DataLoader that went through Accelerate's prepare(): "
            "rows would be lost or repeated, and a saved state would be wrong. No batch was "
            "delivered. The loader already gives each rank its own rows, so prepare only the model "
            "and the optimizer, and move each batch with "
            "accelerate.utils.send_to_device(batch, accelerator.device)."
        )


def worker_info() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def process_group() -> tuple[int, int] | None:
    """The rank and world size of `torch.distributed`, if it has been initialised."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return group.get_rank(), group.get_world_size()
    return None


def launcher() -> tuple[int | None, int]:
    """The rank and world size that a launcher such as `torchrun` left in the environment."""
    if "WORLD_SIZE" not in os.environ:
        return None, 1
    rank = os.environ.get("RANK")
    return None if rank is None else int(rank), int(os.environ["WORLD_SIZE"])


def shard(
    rank: int | None, world_size: int | None, found: tuple[int | None, int]
) -> tuple[int, int]:
    """The rank and the world size: as given, or else as found."""
    world_size = found[1] if world_size is None else world_size
    if rank is None:
        rank = 0 if world_size == 1 else found[0]
    if rank is None or not 0 <= rank < world_size:
        raise UsageError(
            f"rank={rank} does not fit world_size={world_size}. Give both, with ranks counted from "
            "0, or build the loader after torch.distributed.init_process_group()."
        )
    return rank, world_size


class Pass(msgspec.Struct):
    """One `for` loop over a `DataLoader`."""

    token: tuple[int, int]
    """The loop's base seed and number of workers. Two loops may have the same."""
    start: State
    pids: dict[int, int] = {}
    """Of the workers that have begun, by their id."""
    finished: int = 0

    @property
    def is_finished(self) -> bool:
        return self.finished >= self.token[1]


class Log(msgspec.Struct):
    following: State | None = None
    """Where the next pass begins."""
    passes: list[Pass] = []


class Passes:
    """The log of one loader and its copies in workers. No file exists until a worker writes it."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.gettempdir(), f"prefect-chunks-{secrets.token_hex(12)}")
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def __reduce__(self) -> Any:
        """A copy shares the log only if it is on its way to a new process."""
        if multiprocessing.context.get_spawning_popen() is None:
            return Passes, ()
        return object.__new__, (Passes,), vars(self)

    @contextmanager
    def _edit(self, rank: int) -> Iterator[Log]:
        self._folder.mkdir(0o700, exist_ok=True)
        path = self._folder / f"{rank}.json"
        with FileLock(f"{path}.lock"):
            log = msgspec.json.decode(path.read_bytes(), type=Log) if path.exists() else Log()
            yield log
            path.with_suffix(".new").write_bytes(msgspec.json.encode(log))
            path.with_suffix(".new").replace(path)

    def read(self, rank: int) -> Log | None:
        path = self._folder / f"{rank}.json"
        return msgspec.json.decode(path.read_bytes(), type=Log) if path.exists() else None

    def reset(self, rank: int, following: State) -> None:
        with self._edit(rank) as log:
            log.following, log.passes = following, []

    def join(self, rank: int, info: Any, own: State) -> State:
        """Where this worker's pass begins. A worker's own restored state overrules the log."""
        token = (info.seed - info.id, info.num_workers)
        with self._edit(rank) as log:
            log.passes = [p for p in log.passes if len(p.pids) < p.token[1]][-8:] + [
                p for p in log.passes[-1:] if len(p.pids) == p.token[1]
            ]
            current = next(
                (p for p in log.passes if p.token == token and info.id not in p.pids), None
            )
            if current is None:
                current = Pass(token, own if own.worker else log.following or own)
                log.passes.append(current)
                log.following = current.start.next_epoch()
            current.pids[info.id] = os.getpid()
        return own if own.worker else current.start

    def finish(self, rank: int, epoch: int) -> None:
        with self._edit(rank) as log:
            for known in log.passes:
                known.finished += known.start.epoch == epoch and os.getpid() in known.pids.values()


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not a forked child.
        shutil.rmtree(folder, ignore_errors=True)


def require_delivered(last: Pass) -> None:
    """Workers read ahead, so only once they are done and gone is their position the user's."""
    running = {child.pid for child in multiprocessing.active_children()}
    if not last.is_finished or running & set(last.pids.values()):
        raise UsageError(
            "This loader is being read by a DataLoader's workers, so it cannot tell which batches "
            "have reached you. Save the state of torchdata's StatefulDataLoader instead, or "
            "iterate over the loader itself, with prefetch= for background work."
        )

"""`Loader`: batches for training, which continue exactly from any saved position.

The position moves only as a batch is handed over. Whatever was read ahead is never part of it.
"""

import operator
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from numbers import Integral
from typing import Any, Literal, NamedTuple

import msgspec

from prefect_chunks.loader import pytorch
from prefect_chunks.loader.batches import FORMATS, window
from prefect_chunks.loader.cache import Cache
from prefect_chunks.loader.data import Data, Opener, sources_in
from prefect_chunks.loader.order import Order, Steps, draws_of
from prefect_chunks.loader.state import FORMAT, State, Worker, parse, require_same
from prefect_chunks.storage.errors import NotPublishedError, UsageError
from prefect_chunks.storage.folder import Url

_WINDOW_ROWS = 1 << 14
_WINDOW_BYTES = 8 << 20


class _Cursor(NamedTuple):
    epoch: int
    position: int


class Loader:
    """Sharded batches in a reproducible order. One `for` loop yields the rest of an epoch.

    Args:
        source: A published dataset, anything that `map_chunks` reads, or a list of those.
        batch_size: Rows a batch, on each rank.
        shuffle: Permute all the rows anew in each epoch, as fixed by `seed`.
        rank, world_size: By default those of `torch.distributed` or its environment.
        last_batch: "keep" delivers each row once, "drop" only full steps, and "pad" fills the last
            step from the epoch's start and adds the mask `_padding` to every batch.
        split: The one to deliver, of a source that has splits.
        columns: Deliver only these, in this order.
        batch_format: "numpy", "torch", "pandas" or "arrow".
        transform: Applied to each batch. Its result is delivered.
        prefetch: How many batches a background thread keeps ready.
        repeat: For each source, how many times an epoch holds it.
        weights: For each source, its share of an epoch. Needs `shuffle`.
        version: Of the published dataset, or one for each; by default the current one.
        format, read_options, storage_options: As in `map_chunks`.
        cache_dir: Where remote inputs, and those that are not Arrow, are kept as Arrow files.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        last_batch: Literal["keep", "drop", "pad"] = "keep",
        *,
        split: str | None = None,
        columns: Sequence[str] | None = None,
        batch_format: Literal["numpy", "torch", "pandas", "arrow"] = "numpy",
        transform: Callable[[Any], Any] | None = None,
        prefetch: int = 0,
        repeat: Sequence[int] | None = None,
        weights: Sequence[float] | None = None,
        version: int | Sequence[int] | None = None,
        format: str | None = None,
        read_options: Mapping[str, Any] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Url | None = None,
    ) -> None:
        _require_choice("last_batch", last_batch, ("keep", "drop", "pad"))
        _require_choice("batch_format", batch_format, FORMATS)
        if weights is not None and not shuffle:
            raise UsageError("weights mixes sources by shuffling them. Add shuffle=True.")
        self._batch_size = _require_whole("batch_size", batch_size, 1)
        self._prefetch = _require_whole("prefetch", prefetch, 0)
        self._shuffle, self._seed = bool(shuffle), operator.index(seed)
        self._last_batch, self._format, self._transform = last_batch, batch_format, transform
        self._repeat, self._weights = repeat, weights
        self._given = rank, world_size
        self._found = pytorch.process_group() or pytorch.launcher()
        self._shard()
        self._opener = Opener(
            [source] if repeat is None and weights is None else sources_in(source),
            [columns] if isinstance(columns, str) else columns,
            format,
            read_options,
            storage_options,
            Cache(cache_dir),
            split,
            batch_format,
        )
        self._pinned = [version] if isinstance(version, int) else list(version or ())
        self._data = self._opener.open(self._pinned)
        if self._pinned and self._pinned != self._data.versions:
            raise UsageError(
                f"version={version} needs one number for each published dataset, and the source "
                f"has {len(self._data.versions)}."
            )
        self._order = self._order_of(self._data)
        self._cursor = _Cursor(0, 0)
        self._passes = pytorch.Passes()
        self._worker: Worker | None = None
        self._restored = False

    @property
    def epoch(self) -> int:
        """The current epoch, from 0. It goes up when a `for` loop reaches its end."""
        log = None if pytorch.worker_info() else self._passes.read(self.rank)
        if log and log.passes:
            return log.passes[-1].start.epoch + log.passes[-1].is_finished
        return self._cursor.epoch

    @property
    def rank(self) -> int:
        return self._shard()[0]

    @property
    def world_size(self) -> int:
        return self._shard()[1]

    def __len__(self) -> int:
        """The batches in a whole epoch, which is the same number on every rank."""
        return len(self._steps().starts(0))

    def __iter__(self) -> Iterator[Any]:
        pytorch.refuse_accelerate()
        if info := pytorch.worker_info():
            self._join(info)  # At once: StatefulDataLoader asks for a state before any batch.
            return self._in_worker(info.num_workers)
        return self._rest_of_epoch()

    def cycle(self) -> Iterator[Any]:
        """Batches without end, from the current position through every later epoch."""
        while len(self):
            yield from self
        raise UsageError(
            f"An epoch of {self._order.length} rows has no step of {self._steps().width} rows, so "
            "there is nothing to cycle over. Use last_batch='pad' or a smaller batch_size."
        )

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch. The current one is left as it is, so a restore holds."""
        pytorch.refuse_accelerate()  # It calls this on every rank, but may iterate only on one.
        log = self._passes.read(self.rank)
        if _require_whole("epoch", epoch, 0) != self._cursor.epoch or (log and log.passes):
            self._catch_up()
            self._cursor = _Cursor(operator.index(epoch), 0)
            self._tell_workers()

    def state_dict(self) -> dict[str, Any]:
        """A few JSON values that say what has been delivered. They are equal on every rank."""
        if not pytorch.worker_info() and (log := self._passes.read(self.rank)) and log.passes:
            pytorch.require_delivered(log.passes[-1])
            self._catch_up()
        saved: dict[str, Any] = msgspec.to_builtins(self._state(self._data, self._order))
        return saved

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, with any number of ranks and any batch size.

        A state that names an older version of a published dataset takes the loader to that version.

        Raises:
            UsageError: The state is of other data or another order. The loader is unchanged.
            NewerFormatError: A later release saved it.
        """
        saved = parse(state)
        if info := pytorch.worker_info():
            self._worker = Worker(info.id, info.num_workers, self._steps().width)
        require_same(saved, self._state(self._data, self._order), "worker")
        self._restore(saved)
        self._restored = bool(info)
        if not info:
            self._tell_workers()

    def _shard(self) -> tuple[int, int]:
        self._found = pytorch.process_group() or self._found
        return pytorch.shard(*self._given, self._found)

    def _steps(self) -> Steps:
        return Steps(self._order.length, self._batch_size, *self._shard(), self._last_batch)

    def _order_of(self, data: Data) -> Order:
        draws = draws_of(data.sizes, self._repeat, self._weights)
        return Order(data.sizes, draws, self._shuffle, self._seed)

    def _state(self, data: Data, order: Order) -> State:
        return State(
            FORMAT,
            *self._cursor,
            data=data.fingerprint,
            rows=sum(data.sizes),
            versions=list(data.versions),
            draws=[] if order.draws == order.sizes else list(order.draws),
            shuffle=self._shuffle,
            seed=self._seed,
            worker=self._worker,
        )

    def _restore(self, saved: State) -> None:
        data, own = self._data, self._state(self._data, self._order)
        require_same(saved, own, "shuffle", "seed")
        if saved.data != own.data and saved.versions != own.versions and not self._pinned:
            try:
                versions = self._opener.kept_versions(data, saved.versions, saved.data)
                data = self._opener.open(versions) if own.versions else data
            except NotPublishedError as error:
                require_same(saved, own, "data", reason=str(error))
        if saved.data != data.fingerprint:
            require_same(saved, own, "data")
        order = self._order_of(data)
        require_same(saved, self._state(data, order), "draws")
        self._data, self._order, self._cursor = data, order, _Cursor(saved.epoch, saved.position)

    def _rest_of_epoch(self) -> Iterator[Any]:
        shared = self._catch_up()
        for batch in self._deliver(1):
            if shared:
                self._tell_workers()
            yield batch
        self._cursor = _Cursor(self._cursor.epoch + 1, 0)
        self._tell_workers()

    def _deliver(self, every: int) -> Iterator[Any]:
        """Every so many steps from the cursor on. Follows the cursor if something else moves it."""
        while True:
            cursor, steps = self._cursor, self._steps()
            starts = steps.starts(cursor.position, every)
            batches = self._batches(steps, cursor.epoch, starts)
            if self._prefetch:
                batches = _ahead(batches, len(starts), self._prefetch)
            with closing(batches):
                for start, batch in zip(starts, batches, strict=False):
                    end = min(start + starts.step, steps.length)
                    self._cursor = cursor = _Cursor(cursor.epoch, end)
                    yield batch
                    if self._cursor is not cursor:
                        break
                else:
                    return

    def _batches(self, steps: Steps, epoch: int, starts: range) -> Generator[Any]:
        """Gather many batches at a time, but begin with one, so that the first comes at once."""
        self._data.require_unchanged()
        rows = self._data.rows
        order = self._order
        size = steps.batch_size
        transform = self._transform
        most = max(1, min(_WINDOW_ROWS, _WINDOW_BYTES // rows.row_bytes) // size)
        count = 1
        while starts:
            taken, starts = starts[:count], starts[count:]
            positions, padding = steps.positions(taken), None
            if steps.last_batch == "pad":
                positions, padding = positions % steps.length, positions >= steps.length
            cut = window(rows, order.rows(epoch, positions), padding, self._format)
            for start in range(0, len(taken) * size, size):
                batch = cut(start, min(start + size, len(positions)))
                yield transform(batch) if transform else batch
            count = min(most, 4 * count)

    # The rest is for PyTorch's DataLoader. pytorch.py explains the log of passes.

    @property  # type: ignore[misc]
    def __class__(self) -> type[Loader]:
        """`isinstance` asks for this, which is in time even if PyTorch was imported after us."""
        pytorch.declare_iterable(Loader)
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        self._shard()  # A spawned worker has no process group to ask.
        return vars(self)

    def _join(self, info: Any) -> None:
        restored, self._restored, width = self._restored, False, self._steps().width
        self._worker = self._worker if restored else None
        start = self._passes.join(self.rank, info, self._state(self._data, self._order))
        if not restored:
            self._restore(msgspec.structs.replace(start, position=start.position + info.id * width))
        self._worker = Worker(info.id, info.num_workers, width)

    def _in_worker(self, count: int) -> Iterator[Any]:
        yield from self._deliver(count)
        self._passes.finish(self.rank, self._cursor.epoch)

    def _catch_up(self) -> bool:
        """Move past the passes that workers have made. Returns whether there ever were any."""
        log = self._passes.read(self.rank)
        if log and log.passes and log.following:
            self._restore(log.following)
            self._tell_workers()
        return log is not None

    def _tell_workers(self) -> None:
        if self._passes.read(self.rank):
            self._passes.reset(self.rank, self._state(self._data, self._order))


def _require_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(f"{option}={value!r} is unknown. Use one of {', '.join(choices)}.")


def _require_whole(option: str, value: int, lowest: int) -> int:
    if not isinstance(value, Integral) or value < lowest:
        raise UsageError(f"{option}={value!r} must be a whole number from {lowest} up.")
    return int(value)


def _ahead(batches: Iterator[Any], count: int, depth: int) -> Generator[Any]:
    """The `count` batches, made by a thread that stays `depth` ahead."""
    thread = ThreadPoolExecutor(1, "prefect-chunks-prefetch")
    try:
        pending = deque(thread.submit(next, batches) for _ in range(min(depth, count)))
        for index in range(count):
            if index + depth < count:
                pending.append(thread.submit(next, batches))
            yield pending.popleft().result()
    finally:
        thread.shutdown(wait=False, cancel_futures=True)

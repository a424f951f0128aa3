"""Which row stands at each position of an epoch, and which positions make up each batch.

Both are arithmetic on the position alone, so any point is reached without replay and nothing grows
with the number of rows. Stored states rely on these exact numbers: never change them.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from prefect_chunks.storage.errors import UsageError

Indices = NDArray[np.int64]
_ROUNDS = 8
_FEW = 4096  # A Feistel network mixes so few bits unevenly, and sorting this many is cheap.


def permute(positions: Indices, size: int, key: str) -> Indices:
    """Where a random permutation of `range(size)`, fixed by `key`, sends these positions."""
    stream = hashlib.shake_128(key.encode())
    if size <= _FEW:
        return np.argsort(np.frombuffer(stream.digest(8 * size), "<u8"), kind="stable")[positions]
    keys = np.frombuffer(stream.digest(4 * _ROUNDS), "<u4")
    side = math.isqrt(size - 1) + 1
    result = _feistel(positions, side, keys)
    # The square is a little larger than `size`. Following a cycle back inside stays one-to-one.
    while len(outside := np.flatnonzero(result >= size)):
        result[outside] = _feistel(result[outside], side, keys)
    return result


def _feistel(values: Indices, side: int, keys: NDArray[np.uint32]) -> Indices:
    """A permutation of `range(side * side)`."""
    high = values // side
    left, right = high.astype(np.uint32), (values - high * side).astype(np.uint32)
    for key in keys:
        mixed = right ^ key
        mixed *= 0x9E3779B1
        mixed ^= mixed >> 15
        mixed *= 0x85EBCA6B
        mixed >>= 1
        mixed += left
        mixed -= mixed // side * side  # NumPy divides several times faster than it takes `%`.
        left, right = right, mixed
    return left.astype(np.int64) * side + right


def draws_of(
    sizes: Sequence[int], repeat: Sequence[int] | None, weights: Sequence[float] | None
) -> tuple[int, ...]:
    """How many rows an epoch draws from each source."""
    for option, values in (("repeat", repeat), ("weights", weights)):
        if values is not None and np.shape(values) != (len(sizes),):
            raise UsageError(
                f"{option}={values} needs a list with one number for each of the "
                f"{len(sizes)} sources."
            )
    if repeat is not None:
        if weights is not None or not all(isinstance(n, Integral) and n >= 0 for n in repeat):
            raise UsageError(
                f"repeat={repeat} takes whole numbers from 0 up. For other shares, "
                "give weights instead."
            )
        return tuple(size * int(times) for size, times in zip(sizes, repeat, strict=True))
    if weights is None:
        return tuple(sizes)
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UsageError(f"weights={weights} must be finite, not negative and not all 0.")
    exact = [Fraction(str(float(weight))) for weight in weights]
    ends = [round(sum(sizes) * end / sum(exact)) for end in np.cumsum(np.array([0, *exact]))]
    draws = tuple(np.diff(ends).tolist())
    for index, (size, count, weight) in enumerate(zip(sizes, draws, weights, strict=True)):
        if weight and not (size and count):
            raise UsageError(
                f"Source {index} has weight {weight}, but none of its {size} rows would come in an "
                f"epoch of {sum(sizes)}. Give it rows and a larger weight, or weight 0."
            )
    return draws


@dataclass(frozen=True)
class Order:
    """The sequence of rows in each epoch. Rows are numbered through all the sources."""

    sizes: tuple[int, ...]
    draws: tuple[int, ...]
    shuffle: bool
    seed: int

    @cached_property
    def length(self) -> int:
        return sum(self.draws)

    def rows(self, epoch: int, positions: Indices) -> Indices:
        if self.shuffle:
            positions = permute(positions, self.length, f"seed {self.seed} epoch {epoch}")
        if self.draws == self.sizes:
            return positions
        rows = np.empty_like(positions)
        first_draw = first_row = 0
        for source, (size, draws) in enumerate(zip(self.sizes, self.draws, strict=True)):
            own = np.flatnonzero((positions >= first_draw) & (positions < first_draw + draws))
            if len(own):
                # Epochs go round the source in turn, so no row is ever two uses ahead of another.
                drawn = (positions[own] - first_draw + epoch * draws % size) % size
                if draws % size:
                    drawn = permute(drawn, size, f"seed {self.seed} source {source}")
                rows[own] = first_row + drawn
            first_draw, first_row = first_draw + draws, first_row + size
        return rows


@dataclass(frozen=True)
class Steps:
    """A step takes the next `batch_size * world_size` positions and deals them out like cards.

    So what all ranks have been given is always a prefix of the epoch, and one number describes it.
    """

    length: int
    batch_size: int
    rank: int
    world_size: int
    last_batch: str

    @property
    def width(self) -> int:
        return self.batch_size * self.world_size

    def starts(self, position: int, every: int = 1) -> range:
        """The first position of each step from here to the end, or of every so many steps."""
        end = self.length - self.width + 1 if self.last_batch == "drop" else self.length
        return range(position, end, self.width * every)

    def positions(self, starts: range) -> Indices:
        """This rank's positions in these steps. Those from `length` up are padding."""
        own = np.arange(self.rank, self.width, self.world_size)
        positions = (np.arange(starts.start, starts.stop, starts.step)[:, None] + own).ravel()
        return positions if self.last_batch == "pad" else positions[positions < self.length]

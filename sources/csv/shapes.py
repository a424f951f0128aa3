"""Judging a column of numbers by the few ways in which its cells are written.

A cell's shape is its text with a 1 for each digit, except that a leading zero stays: `-0.25e+03` has
the shape `-0.11e+11`. So a pattern that tells digits apart only at the start of a number matches a
shape if and only if it matches the cell.
"""

import re
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

_ZERO, _ONE = np.uint8(ord("0")), np.uint8(ord("1"))
_PARTS = re.compile(r"-?[01]+[.,]?(?P<fraction>1*)(?P<exponent>([eE][-+]?(?P<power>1+))?)")
_LAST_DIGITS = 4
_MOST_PLACES = 280  # With up to so many decimal places, no product below overflows or underflows.


class Shapes:
    """Of cells that are not null. There has to be at least one."""

    def __init__(self, cells: pa.Array) -> None:
        self.cells = cells
        offsets = np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)
        text = np.frombuffer(cells.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        self._offsets, self._text = offsets - offsets[0], text
        shapes = text - (text - _ZERO < 10) * (text - _ONE)
        starts = self._offsets[:-1][self._offsets[:-1] < len(text)].astype(np.intp)
        leading = np.minimum(starts + (text[starts] == ord("-")), len(text) - 1)
        shapes[leading] = np.where(text[leading] == _ZERO, _ZERO, shapes[leading])
        buffers = map(pa.py_buffer, (self._offsets, shapes))
        encoded = pa.StringArray.from_buffers(len(cells), *buffers).dictionary_encode()
        self.distinct: list[str] = encoded.dictionary.to_pylist()
        self._indices = encoded.indices

    def all_match(self, pattern: str) -> bool:
        return all(map(re.compile(pattern).fullmatch, self.distinct))

    def are_rounded_from(self, floats: Any, shorter_than: int) -> Any:
        """For each decimal number, whether its float surely rounds to it at its last digit.

        A number and its nearest float agree in 15 digits. So for one of up to 19 it is enough to
        compare the last four. False where that cannot tell, and for a cell that is too long.
        """
        indices, ends = self._indices.to_numpy().astype(np.intp), self._offsets[1:]
        facts = np.array(list(map(_facts, self.distinct))).T
        lengths, places, tail, sign, powers, modulus = (fact[indices] for fact in facts)
        if facts[2].any():
            places = places - sign * (self._number_before(ends) % powers)
        with np.errstate(all="ignore"):
            scaled, low = _times_power_of_ten(np.abs(floats), places)
            turns = (low - self._number_before(ends - tail)) / modulus
            is_near = np.abs(turns - np.rint(turns)) * modulus < 0.499
            is_covered = (scaled < 1e15 * modulus) & (np.abs(places) <= _MOST_PLACES)
        return is_near & is_covered & (lengths < shorter_than)

    def _number_before(self, ends: Any) -> Any:
        """The four bytes before each offset as a number. Any that is no digit counts as some."""
        ends, number = ends.astype(np.intp), np.zeros(len(ends), np.uint16)
        for back in range(_LAST_DIGITS, 0, -1):
            number = number * 10 + (self._text.take(ends - back, mode="clip") & 15)
        return number


def _facts(shape: str) -> tuple[int, ...]:
    """Its length and decimal places; its exponent's length, sign and range; its last digits' range."""
    parts = _PARTS.fullmatch(shape)
    assert parts
    places, exponent = len(parts["fraction"]), parts["exponent"]
    ranges = 10 ** len(parts["power"] or ""), 10 ** min(places, _LAST_DIGITS)
    return len(shape), places, len(exponent), -1 if "-" in exponent else 1, *ranges


def _upper_half(floats: Any) -> Any:
    """The first 26 bits of each, so that a product of two such halves is exact."""
    return (floats.view(np.int64) >> 27 << 27).view(np.float64)


@cache
def _powers_of_ten() -> tuple[Any, Any]:
    """The upper half of each and its rest, which together hold 79 bits."""
    exact = [Fraction(10) ** power for power in range(-_MOST_PLACES, _MOST_PLACES + 1)]
    upper = _upper_half(np.array(exact, np.float64))
    rests = (power - Fraction(half) for power, half in zip(exact, upper.tolist(), strict=True))
    return upper, np.fromiter(rests, np.float64)


def _times_power_of_ten(floats: Any, powers: Any) -> tuple[Any, Any]:
    """The products roughly; and less a multiple of 10,000, to within 0.001 if they are under 1e19."""
    upper, rest = (part.take(powers + _MOST_PLACES, mode="clip") for part in _powers_of_ten())
    halves = _upper_half(floats)
    product = halves * upper
    multiple = 10.0**_LAST_DIGITS * 2**20  # So large that its multiples below 1e19 are exact.
    low = product - np.floor(product / multiple) * multiple
    return product, low + ((floats - halves) * upper + floats * rest)

"""Where the rows and cells of delimited text begin and end."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefect_chunks.sources import framing
from prefect_chunks.sources.framing import BrokenError, Spans, among

_QUOTE_ADVICE = (
    "Correct the file, or if its quotes are ordinary characters pass read_options={'quote': None}."
)


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes
    quote: bytes
    """Empty if cells are never quoted."""
    spaced: bool = False
    """Whether a space after the delimiter belongs to it, as in `a, b`."""

    def frame(self, data: bytes, final: bool) -> Spans:
        """The rows that hold anything."""
        rows = self.lines(data, final)
        return framing.filled(rows, framing.trim(data, rows, b" \t" + self.delimiter))

    def lines(self, data: bytes, final: bool) -> Spans:
        if not self.quote or self.quote not in data:
            return framing.split_at(data, framing.breaks(data), final)
        quotes = self._quotes(data)
        if final and len(quotes) % 2:
            raise BrokenError(self._opening(quotes, -1), f"a quote never closes. {_QUOTE_ADVICE}")
        ends = framing.breaks(data[: quotes[-1]] if len(quotes) % 2 else data)
        ends = ends[np.searchsorted(quotes, ends) % 2 == 0]
        return framing.split_at(data, ends, final)

    def _quotes(self, data: bytes) -> Any:
        """The quotes that open and close in turn. A doubled one closes and opens again."""
        edges = b"\r\n" + self.delimiter
        array, quotes = framing.octets(data), framing.positions(data, self.quote[0])
        before = array[np.maximum(quotes[::2] - 1, 0)]
        if not among(before, edges + self.quote).all():
            # Inside a bare cell, as in `5" disk`, a quote is just a character.
            kept: list[int] = []
            spaced = self.delimiter + b" " if self.spaced else None
            for at in quotes.tolist():
                opens = not at or data[at - 1] in edges or data[at - 2 : at] == spaced
                if opens or len(kept) % 2 or kept[-1:] == [at - 1]:
                    kept.append(at)
            quotes = np.array(kept, np.int64)
        after = array[np.minimum(quotes[1::2] + 1, len(data) - 1)]
        for index in np.flatnonzero(~among(after, edges + self.quote)):
            raise BrokenError(
                self._opening(quotes, 2 * int(index)),
                f"a quote that opens here does not close at the end of a cell. {_QUOTE_ADVICE}",
            )
        return quotes

    @staticmethod
    def _opening(quotes: Any, index: int) -> int:
        index %= len(quotes)
        while index and quotes[index - 1] == quotes[index] - 1:
            index -= 2
        return int(quotes[index])

    def unspaced(self, data: bytes) -> bytes:
        """Whole rows, without the spaces that belong to delimiters."""
        if not self.spaced:
            return data
        array, spaces = framing.octets(data), framing.positions(data[:-1], self.delimiter[0]) + 1
        spaces = spaces[array[spaces] == ord(" ")]
        if self.quote:
            spaces = spaces[np.searchsorted(self._quotes(data), spaces) % 2 == 0]
        return np.delete(array, spaces).tobytes()

    def cells(self, row: bytes) -> list[bytes]:
        row, quote, delimiter = self.unspaced(row), self.quote, self.delimiter
        if not quote or quote not in row:
            return row.split(delimiter)
        q, d = re.escape(quote), re.escape(delimiter)
        found = re.findall(
            b"%b((?:[^%b]++|%b%b)*+)%b%b|([^%b]*+)%b" % (q, q, q, q, q, d, d, d), row + delimiter
        )
        return [quoted.replace(quote * 2, quote) or bare for quoted, bare in found]

"""A row of units under the header, and a total at the end, in a CSV file or a sheet.

Either could be data, so it is left out only if `drop_rows` asks for that. Otherwise it is read, with
a notice. It is known by its cells and not by its place, so a file that has none loses no row.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from prefect_chunks.sources import framing
from prefect_chunks.sources.csv.dialect import Dialect
from prefect_chunks.sources.csv.header import FIGURE
from prefect_chunks.sources.model import Input

SAMPLE_ROWS = 20
_LONGEST_UNIT = 24
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt(summe)?|totale|totaal|total général|suma|итого|[合总総][计計])"
    r"( ?\(.*\))? ?:?",
    re.IGNORECASE,
)
_NOTHING = re.compile("[-\u2013\u2014]*")
_IN_BRACKETS = re.compile(r"\(.*\)|\[.*\]")
_NO_VALUE = re.compile(r"#?n/?a|null|none|[-+]?(nan|inf|infinity)|\??", re.IGNORECASE)


def is_units(row: Sequence[str], below: Iterable[Sequence[str]]) -> bool:
    """Whether it has short words above columns of figures, and no value in any other column."""
    if any(len(cell) > _LONGEST_UNIT or FIGURE.fullmatch(cell) for cell in row):
        return False
    has_unit = False
    for cell, *others in zip_longest(row, *below, fillvalue=""):
        values = [other for other in others if not _NO_VALUE.fullmatch(other)]
        if values and 2 * sum(bool(FIGURE.fullmatch(value)) for value in values) > len(values):
            has_unit = has_unit or not _NO_VALUE.fullmatch(cell)
        elif not (_NOTHING.fullmatch(cell) or _IN_BRACKETS.fullmatch(cell)):
            return False
    return has_unit


def is_total(row: Sequence[str]) -> bool:
    """Whether it has a word such as "Total", and after that only figures."""
    filled = [cell for cell in row if not _NOTHING.fullmatch(cell)]
    return (
        len(filled) > 1
        and bool(_TOTAL.fullmatch(filled[0]))
        and all(map(FIGURE.fullmatch, filled[1:]))
    )


class ExtraRows:
    """Those that one file has."""

    def __init__(self, source: Input) -> None:
        self._dropped = source.options.get("drop_rows", [])
        self._kept: list[tuple[str, str]] = []

    def drops(self, kind: str, place: str) -> bool:
        """Whether to leave out this row of "units" or "total". If not, it gets a notice."""
        if kind not in self._dropped:
            self._kept.append((kind, place))
        return kind in self._dropped

    @property
    def notices(self) -> list[str]:
        option = {"drop_rows": sorted({*self._dropped, *(kind for kind, _ in self._kept)})}
        return [
            f"{place} looks like a {kind} row, but is read as data. To leave it out, pass "
            f"read_options={option}."
            for kind, place in self._kept
        ]

    def filtered(
        self, blocks: Iterable[framing.RecordBytes], dialect: Dialect
    ) -> Iterator[framing.RecordBytes]:
        """A CSV file's blocks without the rows to drop. Only its first rows and its last are read."""

        def cells(block: framing.RecordBytes, at: int) -> list[str]:
            row = block.data[block.spans.starts[at] : block.spans.stops[at]]
            return [cell.decode(errors="replace").strip() for cell in dialect.cells(row)]

        def without(block: framing.RecordBytes, at: int, kind: str) -> framing.RecordBytes:
            starts, stops, used = block.spans
            line = block.lines + framing.count_lines(block.data, 0, int(starts[at])) + 1
            rest = slice(-1) if at else slice(1, None)
            spans = framing.Spans(starts[rest], stops[rest], used)
            return block._replace(spans=spans) if self.drops(kind, f"line {line}") else block

        held: list[framing.RecordBytes] = []  # The latest block that has rows, and any after it.
        rows = 0
        for block in blocks:
            if count := len(block.spans.starts):
                below = (cells(block, at) for at in range(1, min(count, SAMPLE_ROWS)))
                if not rows and is_units(cells(block, 0), below):
                    block = without(block, 0, "units")
                yield from held
                held, rows = [], rows + count
            held.append(block)
        if rows > 1 and is_total(cells(held[0], -1)):
            held[0] = without(held[0], -1, "total")
        yield from held

"""Finding a file's delimiter and its header. What could be a row of data is never skipped."""

import codecs
import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from prefect_chunks.sources import framing
from prefect_chunks.sources.csv.dialect import Dialect
from prefect_chunks.sources.model import Input
from prefect_chunks.sources.unpacking import wrong_encoding
from prefect_chunks.storage.errors import SourceError

_HEAD = 1 << 16
_SAMPLE_ROWS = 50
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t]*(\r\n|\r|\n)', re.IGNORECASE)
_LINE = re.compile(rb"[^\r\n]*(\r\n|\r|\n|$)")
_NUMBER = re.compile(rb"\s*[-+]?[0-9]+([.,][0-9]*)?\s*")
FIGURE = re.compile(r"[-+$€£]?[0-9][-+0-9.,:/ eETZ]*[%€]?")  # A number, a date or a time.
_PHRASE = re.compile(r"\S+\s+\S+\s+\S.*", re.DOTALL)
_NO_IDENTIFIER = re.compile(r".*[^a-z0-9_].*", re.DOTALL)


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]
    """A name is empty where the header's cell is."""
    end: int
    """The offset at which data begins."""


class _Row(NamedTuple):
    cells: list[bytes]
    start: int
    stop: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class _Sample(NamedTuple):
    dialect: Dialect
    rows: list[_Row]
    broken: framing.BrokenError | None

    @property
    def width(self) -> int:
        """The commonest number of cells."""
        return Counter(len(row.cells) for row in self.rows).most_common(1)[0][0]

    @property
    def fit(self) -> tuple[int, bool, int]:
        """How well the delimiter explains the rows: by the most of them that it splits alike."""
        widths = Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        width, count = max(widths.items(), key=lambda item: item[1], default=(1, 0))
        leads = bool(self.rows) and len(self.rows[0].cells) > 1
        return (count if leads or 2 * count > len(self.rows) else 0), leads, width


def _sample(head: bytes, start: int, dialect: Dialect, final: bool) -> _Sample:
    data, broken = head[start:], None
    try:
        spans = dialect.frame(data, final)
    except framing.BrokenError as error:
        spans, broken = dialect.frame(data[: error.offset], False), error
    bounds = zip(spans.starts[:_SAMPLE_ROWS].tolist(), spans.stops.tolist(), strict=False)
    rows = [_Row(dialect.cells(data[a:b]), start + a, start + b) for a, b in bounds]
    return _Sample(dialect, rows, broken)


def _best_sample(source: Input, head: bytes, final: bool) -> tuple[_Sample, int]:
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    delimiters = [b",", b";", b"\t", b"|"]
    if source.format == "tsv":  # Only a file without any tab can be misnamed.
        first = b"" if b"\t" in head else head.partition(b"\n")[0]
        delimiters = [b"\t", *(delimiter for delimiter in delimiters if delimiter in first)]
    if hint := _EXCEL_HINT.match(head, start):
        delimiters = [hint[1]]
    if source.options.get("delimiter"):
        delimiters = [source.options["delimiter"].encode()]
    for _ in range(source.options.get("skip_rows", bool(hint))):
        start += len(_LINE.match(head, start)[0])  # type: ignore[index]
    quote = (source.options.get("quote", '"') or "").encode()
    present = [d for d in delimiters if d == delimiters[0] or d in head]
    samples = [_sample(head, start, Dialect(d, quote), final) for d in present]
    best = max(samples, key=lambda sample: sample.fit)
    best = best if best.fit[0] else samples[0]
    if best.fit[1] and _is_spaced(best.rows):
        best = _sample(head, start, Dialect(best.dialect.delimiter, quote, spaced=True), final)
    return best, start


def _is_spaced(rows: list[_Row]) -> bool:
    """Whether a space follows each delimiter of the first row, and most of the others."""
    spaced = [[cell.startswith(b" ") for cell in row.cells[1:] if cell] for row in rows]
    below = [flag for flags in spaced[1:] for flag in flags]
    return set(spaced[0]) == {True} and 2 * sum(below) >= len(below)


def read_header(source: Input, start_of_file: bytes | None = None) -> Header:
    size = _HEAD
    while True:
        head = source.read(0, size) if start_of_file is None else start_of_file[:size]
        sample, start = _best_sample(source, head, len(head) < size)
        if (
            len(sample.rows) > 5
            or sample.broken
            or len(head) < size
            or size >= framing.LARGEST_HEAD
        ):
            break
        size *= 16

    def refuse(offset: int, reason: str) -> SourceError:
        line = framing.count_lines(head, 0, offset) + 1
        return SourceError(f"{source.place}, line {line}: {reason}")

    if b"\0" in head[:4]:
        raise refuse(
            0, "not UTF-8 text. Name its encoding, as in read_options={'encoding': 'utf-16-le'}."
        )
    if sample.broken:
        raise refuse(start + sample.broken.offset, sample.broken.reason)
    if "column_names" in source.options:
        names, row = source.options["column_names"], _Row([], start, start)
    elif not sample.rows:
        if len(head) == size:
            raise refuse(start, f"the header is longer than the limit of {size >> 20} MB.")
        return Header(sample.dialect, [], len(head))
    else:
        try:
            row = sample.rows[0] if "skip_rows" in source.options else _header_row(sample, head)
            names = [cell.decode().strip() for cell in row.cells]
        except framing.BrokenError as error:
            raise refuse(error.offset, error.reason) from None
        except UnicodeDecodeError:
            raise refuse(row.start, f"{wrong_encoding('utf-8')}.") from None
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise refuse(
                row.start,
                f"two columns are named {name!r}. Rename one, or pass "
                "read_options={'column_names': [...], 'skip_rows': 1}.",
            )
    return Header(sample.dialect, names, row.stop)


def _header_row(sample: _Sample, head: bytes) -> _Row:
    """The first row that is no title. A title has one cell, or stands apart above an empty row."""
    rows = sample.rows
    width = max(row.filled for row in rows if len(row.cells) == sample.width)
    index = 0
    for at, row in enumerate(rows[:-1]):
        if row.filled >= width or (row.filled > 1 and not _is_above_a_gap(rows[at:], head, width)):
            break
        if row.filled == 1 and not row.cells[0].strip() and len(row.cells) == 2:
            break  # An unnamed index and one column.
        index = at + 1
    header = rows[index]
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in header.cells if cell]
    counted = header.cells == [b"%d" % n for n in range(len(header.cells))]  # As pandas names them.
    doubtful = (
        index
        and not _has_gap(rows[index - 1], header, head)
        and (any(numbers) or any(cell.startswith(b" ") for cell in header.cells))
    )
    doubtful = doubtful or (index and _may_be_one_column(sample, index, head))
    below = rows[min(index + 1, len(rows) - 1)]
    grouped = header.filled < width - 1 == below.filled - 1 and not any(
        map(_NUMBER.fullmatch, below.cells)
    )
    if doubtful or grouped or (numbers and all(numbers) and not counted):
        above = framing.count_lines(head, 0, header.start)
        raise framing.BrokenError(
            header.start,
            "cannot tell whether this row is the header. If it is, pass "
            f"read_options={{'skip_rows': {above}}}. If it is further down, skip more. "
            "If the file has none, pass 'column_names'; "
            "if it has one column, pass a 'delimiter' that it does not contain.",
        )
    return header


def _may_be_one_column(sample: _Sample, index: int, head: bytes) -> bool:
    """Whether the first row could as well name one column, whose values hold the delimiter."""
    rows, (delimiter, quote) = sample.rows, (sample.dialect.delimiter, sample.dialect.quote)
    gaps = [_has_gap(row, following, head) for row, following in pairwise(rows)]
    if len(rows[0].cells) > 1 or delimiter == b"\t" or (gaps[index - 1] and not all(gaps)):
        return False
    lines = [head[row.start : row.stop] for row in rows[index:]]
    if quote and any(line.startswith(quote) and quote + delimiter in line for line in lines):
        return False
    names, *body = (
        [cell.decode(errors="replace").strip() for cell in row.cells] for row in rows[index:]
    )
    full = [cells for cells in body if len(cells) == len(names)]
    columns = [list(filter(None, column)) for column in zip(*full, strict=True)]

    def stand_out(kind: re.Pattern[str], share: float, fewest: int) -> bool:
        """Whether a column's values are of a kind that none of the names is."""
        return not any(map(kind.fullmatch, names)) and any(
            sum(bool(kind.fullmatch(cell)) for cell in column) >= max(fewest, share * len(column))
            for column in columns
        )

    like_values = len(full) < len(body) or any(set(names) & set(column) for column in columns)
    if rows[0].cells[0].startswith(b"#") and not like_values:
        return False
    return not (
        stand_out(FIGURE, 0.6, 1) or stand_out(_PHRASE, 1, 2) or stand_out(_NO_IDENTIFIER, 1, 2)
    )


def _has_gap(row: _Row, following: _Row, head: bytes) -> bool:
    return framing.count_lines(head, row.stop, following.start) > 1


def _is_above_a_gap(rows: list[_Row], head: bytes, width: int) -> bool:
    """Whether these rows start with a few short ones, then an empty row, then a row of names."""
    for row, following in pairwise(rows[:10]):
        if row.filled >= width:
            break
        if _has_gap(row, following, head):
            unnamed = not all(cell.strip() for cell in following.cells[1:])
            return not unnamed and not any(map(_NUMBER.fullmatch, following.cells))
    return False

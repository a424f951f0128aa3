"""Which columns are numbers: only those in which every value of the file survives as one."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

TYPES = {"null": pa.null(), "string": pa.string(), "int64": pa.int64()}
TYPES |= dict.fromkeys(".,", pa.float64())
_WHOLE = "-?(0|[1-9][0-9]*)"
_EXPONENT = "[eE][-+][0-9]{1,3}"  # Without its sign or a fraction, `12E3` is more likely a code.
_DIGITS_IN_FLOAT = 15
_LONG_NUMBER = 28  # One of this many characters must match to as many digits as it has characters.


def _all_match(values: pa.Array, pattern: str) -> bool:
    # Most text columns give themselves away at once.
    samples = (values[:8], values) if len(values) > 8 else (values,)
    return all(
        pc.all(pc.match_substring_regex(v, f"^({pattern})$"), min_count=0).as_py() for v in samples
    )


def _are_integers(values: pa.Array) -> bool:
    """Whether each is written just as its integer would be."""
    try:
        return bool(values.cast(pa.int64()).cast(pa.string()).equals(values))
    except pa.ArrowInvalid:
        return False


def _digits(numbers: pa.Array) -> pa.Array:
    """The significant digits of each, which are none for zero."""
    before_exponent = pc.list_element(pc.split_pattern(pc.ascii_lower(numbers), "e"), 0)
    return pc.ascii_trim(pc.replace_substring(before_exponent, ".", ""), "-0")


def _survive(numbers: pa.Array) -> bool:
    """Whether each one's float gives it back, when printed at its shortest or to as many digits."""
    floats = numbers.cast(pa.float64())
    shortest = floats.cast(pa.string())
    table = pa.table({"text": numbers, "float": floats, "shortest": shortest})
    table = table.filter(pc.not_equal(numbers, shortest))
    table = table.append_column("digits", _digits(table["text"]))
    table = table.filter(pc.not_equal(table["digits"], _digits(table["shortest"])))
    length = pc.binary_length(table["text"])
    count = pc.if_else(pc.less(length, _LONG_NUMBER), pc.binary_length(table["digits"]), length)
    wanted = zip((count.to_numpy() - 1).tolist(), table["float"].to_numpy().tolist(), strict=True)
    printed = pa.chunked_array([list(map("%.*e".__mod__, wanted))], pa.string())
    return bool(_digits(printed).equals(table["digits"]))


def _are_floats(values: pa.Array, mark: str) -> bool:
    fraction = f"{_WHOLE}([{mark}][0-9]+([eE][-+]?[0-9]{{1,3}})?|{_EXPONENT})"
    if not _all_match(values, f"{fraction}|0|-?[1-9][0-9]{{0,{_DIGITS_IN_FLOAT - 1}}}"):
        return False
    long = pc.greater(pc.binary_length(values), _DIGITS_IN_FLOAT)
    unsure = values.filter(pc.or_(long, pc.match_substring_regex(values, "[eE]")))
    return not len(unsure) or _survive(_with_points(unsure, mark))


def _with_points(values: pa.Array, mark: str) -> pa.Array:
    return pc.replace_substring(values, ",", ".") if mark == "," else values


@dataclass
class Evidence:
    """What the cells of one column, seen so far, could all be."""

    marks: set[str]
    """The decimal marks with which they are floats."""
    integers: bool = True
    blank: bool = True
    clear: bool = False
    """Some value cannot be a whole number with a thousands separator, as `1,234` can."""
    example: str = ""

    def add(self, cells: pa.Array) -> None:
        """Take more cells into account. Those that are blank and unquoted are null."""
        values = cells.drop_null() if self.integers or self.marks else cells[:0]
        if not len(values):
            return
        self.blank = False
        if self.integers and _are_integers(values):
            if pc.max(pc.binary_length(values)).as_py() > _DIGITS_IN_FLOAT:
                self.marks = {mark for mark in self.marks if _are_floats(values, mark)}
            return
        self.integers = False
        self.marks = {mark for mark in self.marks if _are_floats(values, mark)}
        if self.marks and not self.clear:
            self.clear = not _all_match(values, f"{_WHOLE}|-?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")
            marked = values.filter(pc.match_substring_regex(values, "[.,]"))
            self.example = self.example or (marked[0].as_py() if len(marked) else "")


def settle(columns: Sequence[Evidence], usual_mark: str) -> list[str | None]:
    """Each column's kind: `null`, `int64`, `string`, a float's decimal mark, or None if unclear."""
    floats = [column for column in columns if not column.integers and len(column.marks) == 1]
    proven = {mark for column in floats if column.clear for mark in column.marks}

    def kind(column: Evidence) -> str | None:
        if column.blank or column.integers:
            return "null" if column.blank else "int64"
        if not column.marks:
            return "string"
        mark = max(column.marks)
        if column.clear or (proven or {usual_mark}) == {mark}:
            return mark
        return "string" if len(proven) == 1 else None

    return list(map(kind, columns))


def converted(cells: pa.Array, kind: str) -> pa.Array:
    """Cells as the kind that `settle` chose."""
    if kind == "string":
        return cells.fill_null("") if cells.null_count else cells
    if kind == "null":
        return pa.nulls(len(cells))
    return _with_points(cells, kind).cast(TYPES[kind])

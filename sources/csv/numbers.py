"""Which columns are numbers: only those in which every value of the file survives as one."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

TYPES = {"null": pa.null(), "string": pa.string(), "int64": pa.int64()}
TYPES |= dict.fromkeys(".,", pa.float64())
_WHOLE = "-?(0|[1-9][0-9]*)"
_EXPONENT = "[eE][-+][0-9]{1,3}"  # Without its sign or a fraction, `12E3` is more likely a code.
_DIGITS_IN_FLOAT = 15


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


def _survives(text: str) -> bool:
    """Whether its float, printed to as many digits, is the same number."""
    exact = Decimal(text)
    digits = len(exact.normalize().as_tuple().digits) if len(text) < 28 else len(text)
    return exact in (Decimal(repr(float(text))), Decimal(f"{float(text):.{digits - 1}e}"))


def _are_floats(values: pa.Array, mark: str) -> bool:
    fraction = f"{_WHOLE}([{mark}][0-9]+([eE][-+]?[0-9]{{1,3}})?|{_EXPONENT})"
    if not _all_match(values, f"{fraction}|0|-?[1-9][0-9]{{0,{_DIGITS_IN_FLOAT - 1}}}"):
        return False
    long = pc.greater(pc.binary_length(values), _DIGITS_IN_FLOAT)
    unsure = values.filter(pc.or_(long, pc.match_substring_regex(values, "[eE]")))
    unsure = pc.replace_substring(unsure, ",", ".") if mark == "," else unsure
    unsure = unsure.filter(pc.not_equal(unsure.cast(pa.float64()).cast(pa.string()), unsure))
    return all(map(_survives, unsure.to_pylist()))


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
    cells = pc.replace_substring(cells, ",", ".") if kind == "," else cells
    return cells.cast(TYPES[kind])

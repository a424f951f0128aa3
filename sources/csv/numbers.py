"""Which columns are numbers: only those in which every value of the file survives as one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.sources.csv.shapes import Shapes
from prefect_chunks.storage.parallel import lots_of

TYPES = {"null": pa.null(), "string": pa.string(), "int64": pa.int64()}
TYPES |= dict.fromkeys(".,", pa.float64())
_WHOLE = "-?(0|[1-9][0-9]*)"
_EXPONENT = "[eE][-+][0-9]{1,3}"  # Without its sign or a fraction, `12E3` is more likely a code.
_NOT_FINITE = [
    sign + word
    for sign in ("", "-", "+")
    for word in ("nan", "NaN", "NAN", "inf", "Inf", "INF", "infinity", "Infinity")
]
_MAY_BE_NUMBER = re.compile("|".join(["[-+.,0-9eE]*", *map(re.escape, _NOT_FINITE)]))
_SEPARATORS = {",": ",", ".": "[.]", " ": "[ \u00a0\u202f]", "'": "['\u2019]"}  # Of thousands.
_CELLS_A_LOOK = 1 << 16
_DIGITS_IN_FLOAT = 15
_ALWAYS_IN_FLOAT = f"[^eE]{{0,{_DIGITS_IN_FLOAT}}}"
_ALWAYS_IN_INTEGER = "-?[0-9]{1,18}"
_LONG_NUMBER = 28  # One of this many characters must match to as many digits as it has characters.


def _are_integers(shapes: Shapes) -> bool:
    """Whether each is written just as its 64-bit integer would be."""
    if not shapes.all_match("0|-?[1-9][0-9]*"):
        return False
    try:
        if not shapes.all_match(_ALWAYS_IN_INTEGER):
            shapes.cells.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True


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


def _are_floats(shapes: Shapes, mark: str) -> bool:
    fraction = f"{_WHOLE}([{mark}][0-9]+([eE][-+]?[0-9]{{1,3}})?|{_EXPONENT})"
    if not shapes.all_match(f"{fraction}|0|-?[1-9][0-9]{{0,{_DIGITS_IN_FLOAT - 1}}}"):
        return False
    if shapes.all_match(_ALWAYS_IN_FLOAT):
        return True
    numbers = _with_points(shapes.cells, mark)
    sure = shapes.are_rounded_from(numbers.cast(pa.float64()).to_numpy(), _LONG_NUMBER)
    return bool(sure.all()) or _survive(numbers.take(np.flatnonzero(~sure)))


def _with_points(values: pa.Array, mark: str) -> pa.Array:
    return pc.replace_substring(values, ",", ".") if mark == "," else values


def _among(cells: pa.Array, texts: Sequence[str]) -> pa.Array:
    return pc.is_in(cells, pa.array(texts, pa.string()))


def _finite(cells: pa.Array) -> pa.Array:
    return cells.filter(pc.invert(_among(cells, _NOT_FINITE)))


def _grouped(separator: str) -> str:
    """The pattern of a number whose thousands are separated."""
    mark = {".": ",", ",": "."}.get(separator, ".,")
    return f"^-?[1-9][0-9]{{0,2}}({_SEPARATORS[separator]}[0-9]{{3}})+([{mark}][0-9]+)?$"


def cleaned(cells: pa.Array, null_values: Sequence[str], thousands: str) -> pa.Array:
    """The cells as a column of numbers takes them, given the read options of these names."""
    if null_values:
        cells = pc.if_else(_among(cells, null_values), None, cells)
    if thousands:
        is_grouped = pc.match_substring_regex(cells, _grouped(thousands))
        joined = pc.replace_substring_regex(cells, _SEPARATORS[thousands], "")
        cells = pc.if_else(is_grouped, joined, cells)
    return cells


def text_notice(name: str, cell: str, can_group: bool = True) -> str:
    """Says that a cell keeps a column from being numbers, and which option would change that."""
    separators = [s for s in _SEPARATORS if can_group and re.match(_grouped(s), cell)]
    if separators:
        advice = f"If {separators[0]!r} separates thousands, pass read_options="
        advice += str({"thousands": separators[0]})
    elif can_group and re.fullmatch(f"{_WHOLE},[0-9]+", cell):
        advice = "If that is a decimal comma, pass read_options={'decimal': ','}"
    else:
        advice = f"Correct it, or if it means no value, pass read_options={ {'null_values': [cell[:40]]} }"
    return f"column {name!r} is read as text, because of the cell {cell[:40]!r}. {advice}."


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
    finite: bool = True
    """No cell is NaN or infinite. Such cells count toward nothing else."""
    odd: str = ""
    """A cell that made the column text, where most of the others look like numbers."""

    def add(self, cells: pa.Array) -> None:
        """Take more cells into account. Those that are blank and unquoted are null."""
        if not self.integers and not self.marks:
            return
        values, marks, had_numbers = cells.drop_null(), self.marks, not self.blank
        if not len(values):
            return
        # Most text columns give themselves away at once.
        shapes = Shapes(values if _MAY_BE_NUMBER.fullmatch(values[0].as_py()) else values[:1])
        if not set(_NOT_FINITE).isdisjoint(shapes.distinct):
            self.finite = False
            return self.add(_finite(values))
        self.blank = False
        self.integers = self.integers and _are_integers(shapes)
        self.marks = {mark for mark in self.marks if _are_floats(shapes, mark)}
        if self.integers:
            return
        if not self.marks:
            values = _finite(values)
            if had_numbers or _are_mostly_numbers(values[:1000]):
                self.odd = _first_odd(values, marks)
        elif not self.clear:
            self.clear = not shapes.all_match(f"{_WHOLE}|-?[1-9][0-9]{{0,2}}[.,][0-9]{{3}}")
            marked = values.filter(pc.match_substring_regex(values, "[.,]"))
            self.example = self.example or (marked[0].as_py() if len(marked) else "")


def with_columns(
    evidence: Mapping[int, Evidence], cells: Mapping[int, pa.Array]
) -> dict[int, Evidence]:
    """New evidence for each of these columns, which takes its cells into account too.

    Each look has a fixed cost. So short columns with like evidence are first looked at as one: if
    that changes nothing, neither would any of them alone.
    """

    def after(seen: Evidence, values: pa.Array) -> Evidence:
        (seen := replace(seen)).add(values)
        return seen

    alike, found = defaultdict(list), dict(evidence)
    for at, seen in evidence.items():
        if seen.integers or seen.marks:
            state = seen.integers, seen.blank, seen.clear, seen.finite, not seen.example
            alike[frozenset(seen.marks), *state].append(at)
    for columns in alike.values():
        for some in lots_of(columns, lambda at: len(cells[at]), _CELLS_A_LOOK, len(columns)):
            seen = evidence[some[0]]
            if (
                not some[1:]
                or seen.blank
                or after(seen, pa.concat_arrays([cells[at] for at in some])) != seen
            ):
                found |= {at: after(evidence[at], cells[at]) for at in some}
    return found


def _are_mostly_numbers(values: pa.Array) -> bool:
    forms = ["^[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?$", *map(_grouped, _SEPARATORS)]
    return bool(
        2 * pc.sum(pc.match_substring_regex(values, "|".join(forms))).as_py() >= len(values)
    )


def _first_odd(values: pa.Array, marks: set[str]) -> str:
    """Codes such as `08123`, and numbers with too many digits, are text on purpose: not odd."""
    mark = "".join(sorted(marks)) or "."
    plain = pc.match_substring_regex(values, f"^[-+]?[0-9]*([{mark}][0-9]*)?([eE][-+]?[0-9]+)?$")
    odd = values.filter(pc.or_(pc.invert(plain), pc.match_substring_regex(values, "^[-+.,]$")))
    return str(odd[0].as_py()) if len(odd) else ""


def settle(columns: Sequence[Evidence], usual_mark: str) -> list[str | None]:
    """Each column's kind: `null`, `int64`, `string`, a float's decimal mark, or None if unclear."""
    floats = [column for column in columns if not column.integers and len(column.marks) == 1]
    proven = {mark for column in floats if column.clear for mark in column.marks}

    def kind(column: Evidence) -> str | None:
        if column.blank:
            return "null" if column.finite else "string"
        if column.integers and column.finite:
            return "int64"
        if not column.marks:
            return "string"
        if column.integers:
            return "."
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

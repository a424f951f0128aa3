"""Excel workbooks. A sheet is read once, into an Arrow copy in which each column has one type."""

import datetime as dt
import json
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any, NamedTuple

import openpyxl
from msgspec.structs import replace
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import is_datetime

from prefect_chunks.sources import arrow
from prefect_chunks.sources.csv.extra_rows import SAMPLE_ROWS, ExtraRows, is_total, is_units
from prefect_chunks.sources.csv.numbers import text_notice
from prefect_chunks.sources.model import LARGEST_DOCUMENT, Cut, Input, Piece
from prefect_chunks.sources.records import Columns
from prefect_chunks.sources.unpacking import stored
from prefect_chunks.storage.columns.arrays import table_of, to_column
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.parts import END_OF_STREAM

_SAMPLE_ROWS = 50
_BATCH_ROWS = 1000
_NOTICES = b"notices"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, SyntaxError, ValueError)


class _Row(NamedTuple):
    number: int
    cells: dict[int, Any]
    """Those that hold anything, by the number of their column."""


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, dt.datetime) and value.time() == dt.time():
        return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    if type(value) is int and set(cell.number_format) == {"0"} and len(cell.number_format) > 1:
        return str(value).zfill(len(cell.number_format))  # A code, shown with its leading zeros.
    return value


def _rows(sheet: Any, blank: set[str]) -> Iterator[_Row]:
    """Those that hold anything. Adds to `blank` the cells that were saved, but with no value."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = {at: _value(cell) for at, cell in enumerate(row, 1) if cell.value not in (None, "")}
        if len(cells) < len(row):
            saved = (cell for cell in row if cell is not EMPTY_CELL and cell.value is None)
            blank.update(cell.coordinate for cell in saved if cell.data_type == "n")
        if any(str(value).strip() for value in cells.values()):
            yield _Row(number, cells)


def _require_results(source: Input, file: Any, sheet: Any, blank: set[str]) -> None:
    """A program that cannot calculate saves a formula without its result, which reads as blank."""
    formulas = openpyxl.load_workbook(file, read_only=True, keep_links=False)[sheet.title]
    formulas.reset_dimensions()
    for row in formulas.iter_rows():
        for cell in row:
            if cell.data_type == "f" and cell.coordinate in blank:
                raise SourceError(
                    f"{source.place}, sheet {sheet.title!r}: the formula in {cell.coordinate} was "
                    "saved without its result. Open the workbook in a spreadsheet and save it."
                )


def _is_note(rows: list[_Row], table: list[_Row]) -> bool:
    """Whether a sheet is a few lines, such as a "Read me", beside a longer one with columns."""
    has_columns = [any(len(row.cells) > 1 for row in sheet) for sheet in (rows, table)]
    return len(rows) < len(table) and has_columns == [False, True]


def _chosen_sheets(source: Input, book: Any, notices: list[str]) -> list[Any]:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if asked := source.options.get("sheet"):
        asked = [asked] if isinstance(asked, str) else asked
        for name in set(asked) - sheets.keys():
            raise SourceError(f"{source.place} has no sheet {name!r}, only {list(sheets)}.")
        return [sheets[name] for name in asked]
    visible = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    samples = {name: list(islice(_rows(sheets[name], set()), _SAMPLE_ROWS)) for name in visible}
    filled = [name for name in visible if samples[name]]
    longest = max(filled, key=lambda name: len(samples[name]), default="")
    notes = [name for name in filled if _is_note(samples[name], samples[longest])]
    if notes and len(filled) == len(notes) + 1:
        notices.append(
            f"only the sheet {longest!r} is read, since {notes} hold no table. To choose, pass "
            f"read_options={ {'sheet': longest} }."
        )
        return [sheets[longest]]
    if len(filled) > 1:
        raise SourceError(
            f"{source.place} has the sheets {filled}. Name one, as in "
            f"read_options={ {'sheet': filled[0]} }, or a list of those to read in turn."
        )
    return [sheets[name] for name in filled]


def _is_text(row: _Row) -> bool:
    return all(isinstance(cell, str) for cell in row.cells.values())


def _header_index(place: str, rows: list[_Row]) -> int:
    """The first row that is no title. A title has one cell, or stands apart above an empty row."""
    sample = rows[:_SAMPLE_ROWS]
    width = max(len(row.cells) for row in sample)
    gaps = [False, *(b.number > a.number + 1 for a, b in pairwise(sample))]  # Above each row.
    index = next(at for at, row in enumerate(sample) if len(row.cells) > 1 or width == 1)
    widest = next(at for at, row in enumerate(sample) if len(row.cells) == width)
    if gaps[widest] and _is_text(sample[widest]):
        index = widest
    header = sample[index]
    doubts = [
        width == 1 and gaps[1:3] == [True, False],  # A title, or a header above a blank cell.
        widest > index and _is_text(sample[widest]),  # The wider row may be the real header.
        index > 0 and not gaps[index] and not _is_text(header),
        not any(isinstance(name, str) for name in header.cells.values()),
    ]
    if any(doubts):
        raise SourceError(
            f"{place}, row {sample[index].number}: cannot tell whether this row is the header. If "
            f"it is, pass read_options={{'skip_rows': {sample[index].number - 1}}}. If it is "
            "another, skip the rows above that. If the sheet has none, pass 'column_names'."
        )
    return index


def _data_rows(source: Input, sheet: Any, rows: list[_Row], notices: list[str]) -> list[_Row]:
    """The rows under the header, without those that `drop_rows` names."""
    extra, sample = ExtraRows(source), rows[:SAMPLE_ROWS] + rows[-1:]
    used = sorted(set[int]().union(*(row.cells for row in sample)))
    texts = [[str(row.cells.get(at, "")).strip() for at in used] for row in sample]

    def drops(kind: str, row: _Row) -> bool:
        return extra.drops(kind, f"row {row.number} of the sheet {sheet.title!r}")

    if len(rows) > 1:
        has_units = is_units(texts[0], texts[1:-1]) and drops("units", rows[0])
        has_total = is_total(texts[-1]) and drops("total", rows[-1])
        rows = rows[1 if has_units else 0 : -1 if has_total else None]
    notices += extra.notices
    return rows


def _records(
    source: Input, file: Any, sheet: Any, notices: list[str]
) -> tuple[list[str], list[dict[str, Any]]]:
    """A sheet's column names, and its rows by those names."""
    place, options = f"{source.place}, sheet {sheet.title!r}", source.options
    blank: set[str] = set()
    rows = [row for row in _rows(sheet, blank) if row.number > options.get("skip_rows", 0)]
    if blank:
        _require_results(source, file, sheet, blank)
    if not rows:
        return [], []
    if "column_names" in options:
        header = dict(enumerate(options["column_names"], min(min(row.cells) for row in rows)))
    else:
        index = 0 if "skip_rows" in options else _header_index(place, rows)
        header, rows = rows[index].cells, rows[index + 1 :]
    rows = _data_rows(source, sheet, rows, notices)
    used = sorted(set(header).union(*(row.cells for row in rows)))
    names = {at: str(header.get(at, "")).strip() or f"column_{at}" for at in used}
    for name, count in Counter(names.values()).items():
        if count > 1:
            raise SourceError(
                f"{place}: two columns are named {name!r}. Rename one, or pass "
                "read_options={'column_names': [...], 'skip_rows': 1}."
            )
    return list(names.values()), [{names[at]: v for at, v in row.cells.items()} for row in rows]


def _settled(source: Input, name: str, cells: list[Any], notices: list[str]) -> list[Any]:
    """The cells of a column in one type, which is text if they have no other in common."""
    nulls = set(source.options.get("null_values", ()))
    values = [None if cell in nulls else cell for cell in cells]
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dt.date, dt.datetime}:
        return [dt.datetime.combine(v, dt.time()) if type(v) is dt.date else v for v in values]
    if str not in kinds and (len(kinds) < 2 or kinds == {int, float}):
        return values
    odd = [value for value in values if isinstance(value, str) and not value.isdigit()]
    if odd and 2 * len(odd) <= len(values) - values.count(None) and len(kinds) > 1:
        notices.append(text_notice(name, odd[0], can_group=False))
    return ["" if cell is None else str(cell) for cell in cells]


def _sheets(
    source: Input, file: Any, notices: list[str]
) -> list[tuple[list[str], list[dict[str, Any]]]]:
    parts = zipfile.ZipFile(file).infolist()
    if sum(part.file_size for part in parts if part.filename.endswith(".xml")) > LARGEST_DOCUMENT:
        raise SourceError(
            f"{source.place} unpacks to more than the limit of {LARGEST_DOCUMENT >> 20} MB for a "
            "workbook. Save the sheet as CSV."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it would not save.
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheets = _chosen_sheets(source, book, notices)
        return [_records(source, file, sheet, notices) for sheet in sheets]


def _as_arrow(source: Input) -> Iterator[Any]:
    notices: list[str] = []
    try:
        with source.open() as file:
            sheets = _sheets(source, file, notices)
    except SourceError:
        raise
    except _DAMAGE as error:
        raise SourceError(
            f"{source.place} is not a whole xlsx file: {error}. Save it again as an Excel "
            "workbook without a password, or name its real format with format=."
        ) from None
    rows = [row for _, own in sheets for row in own]
    columns = [
        to_column(name, _settled(source, name, [row.get(name) for row in rows], notices))
        for name in dict.fromkeys(name for names, _ in sheets for name in names)
    ]
    table = table_of(columns, len(rows))
    yield table.schema.with_metadata({_NOTICES: json.dumps(notices)}).serialize()
    yield from (batch.serialize() for batch in table.to_batches(_BATCH_ROWS))
    yield END_OF_STREAM


def unpack(source: Input, cut: Cut, scratch: Folder) -> Input:
    return stored(source, scratch, "xlsx", _as_arrow(source))


def scan(source: Input, cut: Cut) -> list[Piece]:
    notices = tuple(json.loads(arrow.schema_of(source).metadata[_NOTICES]))
    return [replace(piece, notices=notices) for piece in arrow.scan(source, cut)]


def read(source: Input, piece: Piece) -> Columns:
    """As with CSV, a column's type is not strict: another file may give it another."""
    records = arrow.read(source, piece)
    fields = [field.remove_metadata() for field in records.schema]
    table = table_of(list(zip(fields, records.table.columns, strict=True)), piece.rows)
    return Columns(table, lambda index: f"{source.place}, record {piece.first + index + 1}")

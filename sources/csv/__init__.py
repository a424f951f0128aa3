"""CSV and TSV. `scan` reads every cell, so that a column has one type whatever the cut."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from prefect_chunks.sources import framing
from prefect_chunks.sources.csv.cells import split
from prefect_chunks.sources.csv.dialect import Dialect
from prefect_chunks.sources.csv.extra_rows import ExtraRows
from prefect_chunks.sources.csv.header import Header, read_header
from prefect_chunks.sources.csv.numbers import (
    TYPES,
    Evidence,
    cleaned,
    converted,
    settle,
    text_notice,
    with_columns,
)
from prefect_chunks.sources.model import Cut, Input, Piece
from prefect_chunks.sources.records import Columns, Malformed, Records, Row
from prefect_chunks.sources.unpacking import wrong_encoding
from prefect_chunks.storage.checksums import checksum
from prefect_chunks.storage.columns.arrays import table_of
from prefect_chunks.storage.columns.tables import to_rows
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.parallel import ahead, lots_of

_LOT = 4 << 20  # Each parse and each look at a column has a fixed cost, so it takes several blocks.
_PARSED_WHOLE = 4 * _LOT  # For the same reason, the batches of such a piece share one parse.
_THREADS = 2  # Arrow and NumPy work without the GIL, while the next blocks are framed.
_LARGE_FILE = 16 * _LOT  # In a smaller one, threads would judge much of it twice.


class Layout(msgspec.Struct, array_like=True):
    """A piece's details. Where a name is empty, the column holds nothing and is left out."""

    delimiter: str
    quote: str
    spaced: bool
    pad: bool
    names: list[str]
    kinds: list[str]
    null_values: list[str] = []
    thousands: str = ""

    @property
    def dialect(self) -> Dialect:
        return Dialect(self.delimiter.encode(), self.quote.encode(), self.spaced)

    @property
    def parsed_types(self) -> list[pa.DataType]:
        """Numbers that need no cleaning are converted as they are parsed. Other cells stay text."""
        direct = () if self.null_values or self.thousands else ("int64", ".")
        return [TYPES[kind if kind in direct else "string"] for kind in self.kinds]

    def cleaned(self, cells: pa.Array) -> pa.Array:
        return cleaned(cells, self.null_values, self.thousands)

    def stored(self) -> list[Any]:
        """As JSON values. Options that are not set are left out, so they do not change any key."""
        values = list(msgspec.structs.astuple(self))
        return values if self.null_values or self.thousands else values[:-2]


class Rows(framing.Framed):
    def __init__(self, data: bytes, spans: framing.Spans, place: str, first: int, layout: Layout):
        super().__init__(data, spans, place, first)
        self.layout, self.context = layout, msgspec.json.encode(layout.stored())
        self._within: tuple[Rows, int] | None = None

    def slice(self, start: int, stop: int) -> Self:
        part = super().slice(start, stop)
        part._within = (self, start) if len(self.data) <= _PARSED_WHOLE else None
        return part

    def cells(self) -> tuple[list[pa.Array], dict[int, Malformed]]:
        """The columns of the rows that have the right number of cells, and the others by index."""
        dialect, width = self.layout.dialect, len(self.layout.names)
        try:
            return split(self.text(), self.count, width, dialect, self.layout.parsed_types), {}
        except pa.ArrowInvalid:
            pass
        good, ragged = [], {}
        for index, row in enumerate(map(bytes, self.each())):
            try:
                row.decode()
            except UnicodeDecodeError:
                raise SourceError(f"{self.place(index)}: {wrong_encoding('utf-8')}.") from None
            cells = dialect.cells(row)
            extra = len(cells) - width
            if extra > 0 and row.endswith(dialect.delimiter * extra):
                good.append(row[:-extra])
            elif not extra or (extra < 0 and self.layout.pad):
                good.append(row + dialect.delimiter * -extra)
            else:
                ragged[index] = Malformed.of(_ragged(len(cells), width), row)
        return split(b"\n".join(good), len(good), width, dialect), ragged

    def _table(self, cells: list[pa.Array]) -> pa.Table:
        named = zip(self.layout.names, self.layout.kinds, cells, strict=True)
        arrays = {
            name: _converted(column, kind, self.layout) for name, kind, column in named if name
        }
        columns = [(pa.field(name, array.type), array) for name, array in arrays.items()]
        return table_of(columns, len(cells[0]))

    def _tabulate(self) -> pa.Table | None:
        if self._within and (whole := self._within[0].as_table()) is not None:
            return whole.slice(self._within[1], self.count)
        cells, ragged = self.cells()
        return None if ragged else self._table(cells)

    def rows(self) -> list[Row | Malformed]:
        if (table := self.as_table()) is not None:
            return list(to_rows(table))
        cells, ragged = self.cells()
        good = iter(to_rows(self._table(cells)))
        return [ragged.get(index) or next(good) for index in range(self.count)]


def _ragged(cells: int, width: int) -> str:
    advice = (
        "read_options={'pad': True} fills short rows"
        if cells < width
        else "Quote a cell that holds the delimiter"
    )
    return (
        f"the row has {cells} cell{'s' * (cells > 1)}, but the header has {width}. {advice}; "
        "if the header is wrong, set 'delimiter' or 'skip_rows' in read_options"
    )


def _converted(cells: pa.Array, kind: str, layout: Layout) -> pa.Array:
    """A kind that ends in `!` was asked for, so a quoted blank is no reason to keep text."""
    if kind.endswith("!"):
        cells = pc.utf8_trim_whitespace(cells)
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    return converted(cells if kind == "string" else layout.cleaned(cells), kind.removesuffix("!"))


def _named_mark(source: Input) -> str:
    """The decimal mark, if the options name it or leave only one."""
    other = {".": ",", ",": "."}.get(source.options.get("thousands", ""), "")
    return str(source.options.get("decimal", other))


def _asked_kinds(source: Input, names: list[str]) -> dict[int, str]:
    kinds = {
        "string": "string",
        "int64": "int64!",
        "float64": (_named_mark(source) or ".") + "!",
    }
    asked = source.options.get("column_types", {})
    for name in asked.keys() - set(names):
        raise SourceError(f"column_types names {name!r}, but {source.place} has only {names}.")
    return {names.index(name): kinds[kind] for name, kind in asked.items()}


def _require_kind(rows: Rows, cells: pa.Array, column: int, kind: str) -> None:
    def objection(values: pa.Array) -> str:
        try:
            _converted(values, kind, rows.layout)
        except pa.ArrowInvalid as error:
            return str(error).removesuffix(".")
        return ""

    def is_past(index: int) -> bool:
        return bool(objection(rows.slice(0, index + 1).cells()[0][column]))

    if reason := objection(cells):
        raise SourceError(
            f"{rows.place(bisect_left(range(len(rows)), True, key=is_past))}: column "
            f"{rows.layout.names[column]!r} does not fit its column_types. {reason}."
        )


def _surveyed(
    source: Input, header: Header, layout: Layout, evidence: list[Evidence], extra: ExtraRows
) -> Iterator[framing.RecordBytes]:
    """The file's blocks, whose cells are added to the evidence as they pass.

    Lots are judged side by side, each from the evidence as it stands then. Few lots change that.
    Where an earlier one did meanwhile, the column is judged again.
    """
    asked = _asked_kinds(source, header.names)

    def judge(lot: list[framing.RecordBytes]) -> Any:
        data, spans, _, lines = framing.joined(lot)
        rows = Rows(data, spans, source.place, lines, layout)
        cells = rows.cells()[0]
        for index, kind in sorted(asked.items()):
            _require_kind(rows, cells[index], index, kind)
        before = {at: seen for at, seen in enumerate(evidence) if at not in asked}
        columns = {at: layout.cleaned(cells[at]) for at in before}
        return lot, columns, before, with_columns(before, columns)

    blocks = framing.blocks(source, header.dialect.frame, header.end)
    blocks = extra.filtered(blocks, header.dialect)
    lots = lots_of(blocks, lambda block: len(block.data), _LOT, _LOT)
    threads = _THREADS if source.size > _LARGE_FILE else 0
    for lot, columns, before, after in ahead(judge, lots, threads):
        stale = {at: evidence[at] for at in before if evidence[at] != before[at]}
        for at, seen in (after | with_columns(stale, columns)).items():
            evidence[at] = seen
        yield from lot


def frame_of(source: Input, head: bytes) -> tuple[framing.Frame, int]:
    header = read_header(source, head)
    return header.dialect.frame, header.end


def column_types(piece: Piece) -> dict[str, str]:
    layout = msgspec.convert(piece.details, Layout)
    named = zip(layout.names, layout.kinds, strict=True)
    kinds = {name: kind.removesuffix("!") for name, kind in named if name}
    return {name: "float64" if kind in ".," else kind for name, kind in kinds.items()}


def scan(source: Input, cut: Cut) -> Iterable[Piece]:
    header = read_header(source)
    if not header.names:
        return []
    delimiter, quote = header.dialect.delimiter.decode(), header.dialect.quote.decode()
    layout = Layout(
        delimiter, quote, header.dialect.spaced, source.options.get("pad", False), header.names, []
    )
    layout.null_values = source.options.get("null_values", [])
    layout.thousands = source.options.get("thousands", "")
    marks = _named_mark(source) or ("." if delimiter == "," else ".,")
    evidence = [Evidence(set(marks)) for _ in header.names]
    extra = ExtraRows(source)
    pieces = list(framing.pieces(_surveyed(source, header, layout, evidence, extra), cut))
    usual_mark = _named_mark(source) or ("," if delimiter == ";" else ".")
    asked, names, notices = _asked_kinds(source, header.names), [], extra.notices
    for index, (name, kind) in enumerate(
        zip(header.names, settle(evidence, usual_mark), strict=True)
    ):
        if kind is None:
            raise SourceError(
                f"{source.place}, column {name!r}: {evidence[index].example} could be a decimal or "
                "a whole number with a thousands separator. Name the decimal mark, as in "
                "read_options={'decimal': ','}. Values written another way then stay text."
            )
        layout.kinds.append(asked.get(index, kind))
        if not name and kind != "null":
            name = f"column_{index + 1}"
            while name in header.names:
                name += "_"
        names.append(name)
        seen = evidence[index]
        if kind == "string" and (cell := seen.example if seen.marks else seen.odd):
            notices.append(text_notice(name, cell))
    details = msgspec.structs.replace(layout, names=names).stored()
    pieces = pieces or [Piece(0, 0, 0, 0, 0, checksum(b""))]
    return [msgspec.structs.replace(p, details=details, notices=tuple(notices)) for p in pieces]


def read(source: Input, piece: Piece) -> Records:
    data, layout = source.read_piece(piece), msgspec.convert(piece.details, Layout)
    rows = Rows(data, layout.dialect.frame(data, True), source.place, piece.first, layout)
    named = zip(layout.names, layout.kinds, strict=True)
    rows.schema = pa.schema({name: TYPES[kind.removesuffix("!")] for name, kind in named if name})
    return rows if piece.rows else Columns(rows.schema.empty_table(), rows.place)

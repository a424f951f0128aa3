"""Printing for people and for programs. Data is printed as text, never as markup or control codes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MOST_SIDE_BY_SIDE = 6


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=str))


def _cell(value: Any, most: int) -> Text:
    if not isinstance(value, str):
        value = json.dumps(value, default=str, ensure_ascii=False)
    shown = _CONTROL.sub(lambda match: repr(match[0])[1:-1], value[:most])
    return Text(shown + "…" * (len(value) > most))


def print_table(header: Sequence[str], rows: Iterable[Iterable[Any]], most: int = 300) -> None:
    table = Table(
        box=SIMPLE_HEAD if header else None,
        show_header=bool(header),
        show_edge=False,
        pad_edge=False,
    )
    for name in header or ("", ""):
        table.add_column(_cell(name, most), overflow="fold")
    for row in rows:
        table.add_row(*(_cell(value, most) for value in row))
    console = Console()
    (console if console.is_terminal else Console(width=160)).print(table)


def print_fields(fields: Mapping[str, Any]) -> None:
    def shown(value: Any) -> str:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            return f"{value:,.4f}"
        return (
            f"{value:,}"
            if isinstance(value, int)
            else "; ".join(value)
            if isinstance(value, list)
            else str(value)
        )

    rows = ((k.replace("_", " "), shown(v)) for k, v in fields.items() if v not in (None, []))
    print_table((), rows, 2000)


def print_rows(rows: Sequence[Mapping[str, Any]]) -> None:
    if rows and len(rows[0]) <= _MOST_SIDE_BY_SIDE:
        return print_table(list(rows[0]), (row.values() for row in rows), 160)
    for number, row in enumerate(rows):
        print_table([f"row {number}", ""], row.items(), 160)

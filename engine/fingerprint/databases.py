"""Which tables of a SQLite database a step's SQL writes, and which it only reads."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_WRITTEN = re.compile(
    r"(?i)\b(?:(?:insert|replace|merge)(?: or \w+)?\s+into|update(?=\s+\S+\s+set\s)|delete\s+from"
    r"""|create(?: or replace)? table(?! if))\s+["`]?(?:\w+\.)?([\w*%{}]+)"""
)
_LOCK_SECONDS = 30
files_in_sql = re.compile(r"'([^'\s]+\.\w+)'").findall


class Statements:
    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` are all that the step spells, of which some may be SQL."""
        every = [text.lower() for text in texts]
        self.written = {re.sub("[%{].*", "*", n) for text in every for n in _WRITTEN.findall(text)}
        """Patterns for the names of tables."""
        self._selected = {w for text in every if "select" in text for w in re.findall(r"\w+", text)}

    def writes(self, table: str) -> bool:
        return any(fnmatchcase(table, pattern) for pattern in self.written)

    def only_reads(self, table: str) -> bool:
        return table in self._selected and not self.writes(table)


def tables_of(path: str) -> list[str]:
    """Its tables and views. Empty if it is of another kind, such as DuckDB."""
    query = "select lower(name) from sqlite_master where type in ('table', 'view')"
    return [name.decode() for rows in _fetch(path, query) for (name,) in rows]


def content_of(path: str, table: str) -> Iterator[bytes]:
    return (ascii(rows).encode() for rows in _fetch(path, f'select * from "{table}"'))


def _fetch(path: str, query: str) -> Iterator[list[Any]]:
    """Some rows at a time. What SQLite cannot read without the user's extensions has none."""
    import sqlite3

    try:
        uri = f"{Path(path).as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, timeout=_LOCK_SECONDS, uri=True)) as database:
            database.text_factory = bytes  # A cell need not be valid UTF-8.
            cursor = database.execute(query)
            yield from iter(lambda: cursor.fetchmany(1000), [])
    except sqlite3.Error:
        return

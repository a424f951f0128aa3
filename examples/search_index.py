"""Keep a search index of a folder of notes current: python search_index.py NOTES [QUERY]

Each run splits only the notes that changed, and touches only the passages that differ. A vector
store takes the same two calls: delete what was removed or changed, and insert the rest.
"""

import sqlite3
import sys
from contextlib import closing

from prefect_chunks import diff, map_direct


def passages(note: dict) -> list[dict]:
    paragraphs = filter(None, map(str.strip, note["text"].split("\n\n")))
    return [{"id": f"{note['path']}#{n}", "text": text} for n, text in enumerate(paragraphs)]


def update(index: sqlite3.Connection, output: str, version: int) -> int:
    """Bring the index to this version in one transaction. Returns how many passages differed."""
    index.execute("create virtual table if not exists search using fts5(text)")
    index.execute("create table if not exists passages (number integer primary key, id unique)")
    index.execute("create table if not exists state as select 0 as version")
    (since,) = index.execute("select version from state").fetchone()
    with index:
        try:
            changes = diff(output, since, key="id", version=version)
        except FileNotFoundError:  # The index is older than the kept versions, so it starts anew.
            changes = diff(output, 0, version=version)
            index.execute("delete from search")
            index.execute("delete from passages")
        number = "(select number from passages where id = :id)"
        for row in changes:
            index.execute(f"delete from search where rowid = {number}", row)
            index.execute("delete from passages where id = :id", row)
            if row["change"] != "removed":
                index.execute("insert into passages (id) values (:id)", row)
                index.execute(f"insert into search (rowid, text) values ({number}, :text)", row)
        index.execute("update state set version = ?", [version])
    return len(changes)


def search(index: sqlite3.Connection, words: list[str]) -> list[tuple[str, str]]:
    quoted = " ".join('"' + word.replace('"', '""') + '"' for word in words)
    found = "select id, text from search(?) join passages on number = search.rowid order by rank"
    return index.execute(found, [quoted]).fetchall()


if __name__ == "__main__":
    notes, *query = sys.argv[1:]
    result = map_direct(notes, passages, "passages")
    with closing(sqlite3.connect("index.sqlite")) as index:
        print(f"Updated {update(index, 'passages', result.version)} passages.")
        for id, text in search(index, query) if query else []:
            print(f"{id}: {text}")

"""`diff` gives the rows that differ between versions, and reads no others."""

import json
import logging
import sys
from pathlib import Path

import pytest
from jobs import numbered, run

from prefect_chunks import diff, map_direct
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import NotPublishedError, UsageError
from prefect_chunks.storage.parts import StoredChunk


def publish(rows, output, **options):
    return map_direct(rows, None, output, workers=0, force=True, **options)


def pairs(*values):
    return [{"id": id, "value": value} for id, value in values]


def found(*arguments, **options):
    return [tuple(row.values()) for row in diff(*arguments, **options)]


def test_rows_are_added_removed_and_with_a_key_changed(place):
    publish(pairs((1, "a"), (2, "b"), (3, "c")), place)
    assert found(place) == [(1, "a", "added"), (2, "b", "added"), (3, "c", "added")]
    publish(pairs((4, "d"), (3, "c"), (2, "B")), place)
    assert found(place, key="id") == [(1, "a", "removed"), (2, "B", "changed"), (4, "d", "added")]
    assert diff(place)["change"] == ["removed", "removed", "added", "added"]
    assert (found(place, since=2), len(diff(place, since=0))) == ([], 3)


@pytest.mark.parametrize(
    ("old", "new"),
    [(None, 0), (None, ""), (None, []), ([1, 2], [2, 1]), (None, False), (1, 1.5), (1, "1")],
)
def test_values_that_are_nearly_alike_differ(out, old, new):
    publish(pairs((1, old), (2, new)), out)
    publish(pairs((1, new), (2, new)), out)
    assert found(out, key="id") == [(1, new, "changed")]


def test_equal_rows_are_counted_and_a_wider_type_is_no_change(out):
    publish(pairs((1, 1), (1, 1), (1, 1)), out)
    publish([*pairs((1, 1), (1, 1)), {"id": 2, "value": 0.5, "change": "mine"}], out)
    assert diff(out).select_columns(["id", "_change"]).to_dict() == {
        "id": [1, 2],
        "_change": ["removed", "added"],
    }


def test_a_key_or_version_that_cannot_work_is_named(out):
    publish(pairs((1, "a")), out)
    publish(pairs((7, "b"), (7, "c")), out, keep_versions=1)
    with pytest.raises(NotPublishedError, match="keep_versions"):
        diff(out)
    with pytest.raises(UsageError, match=r"'name'.*\['id', 'value'\]"):
        diff(out, 0, key="name")
    with pytest.raises(UsageError, match=r"Several rows have the key \{'id': 7\}"):
        diff(out, 0, key="id")


def test_counting_reads_only_the_chunk_that_differs_and_nothing_at_first(out, monkeypatch, caplog):
    read, table = [], StoredChunk.table

    def noting(saved, data=None):
        read.append(saved.section.rows)
        return table(saved, data)

    monkeypatch.setattr(StoredChunk, "table", noting)
    publish(numbered(range(100)), out, chunk_size=10)
    assert read == []
    with caplog.at_level(logging.INFO, "prefect_chunks"):
        publish(numbered([*range(99), -1]), out, chunk_size=10)
    assert "1 added, 1 removed" in caplog.text
    assert read == [10, 10]
    assert (found(out), sum(read)) == ([(99, "removed"), (-1, "added")], 60)


def test_the_command(out, capsys):
    publish(pairs((1, "a"), (2, "b")), out)
    publish(pairs((2, "B")), out)
    assert main(["diff", out, "--key", "id", "--rows", "1"]) == 0
    text = capsys.readouterr().out
    assert "1 changed, 1 removed" in text
    assert "and 1 more" in text
    assert main(["diff", out, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["added"], printed["removed"], len(printed["rows"])) == (1, 2, 3)


def test_the_example_keeps_its_index_current(tmp_path):
    example, notes = Path(__file__).parents[2] / "examples/search_index.py", tmp_path / "notes"

    def search(word):
        first, *hits = run([sys.executable, example, notes, word], cwd=tmp_path).stdout.splitlines()
        return first, sorted(hits)

    notes.mkdir()
    (notes / "a.md").write_text("red fox\n\nblue whale")
    (notes / "b.md").write_text("red ant")
    assert search("red") == ("Updated 3 passages.", ["a.md#0: red fox", "b.md#0: red ant"])
    (notes / "a.md").write_text("red fox\n\nred panda")
    (notes / "b.md").unlink()
    assert search("red") == ("Updated 2 passages.", ["a.md#0: red fox", "a.md#1: red panda"])

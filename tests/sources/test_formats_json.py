"""JSON, in each of its layouts, gives what Python's own parser gives."""

import json
import math
import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import JSON_VALUES, KEYS, QUICK, columns_of, json_rows, records_of, rows_of, write

from prefect_chunks.sources import formats, framing, objects
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut
from prefect_chunks.sources.records import Malformed
from prefect_chunks.storage.columns.arrays import table_from_rows
from prefect_chunks.storage.columns.tables import to_rows
from prefect_chunks.storage.errors import SourceError

LAYOUTS = {
    "lines": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    "windows": lambda rows: "\ufeff\r\n" + "".join(json.dumps(row) + "\r\n \r\n" for row in rows),
    "array": json.dumps,
    "indented": lambda rows: "\ufeff" + json.dumps(rows, indent=12, ensure_ascii=False) + "\n",
    "objects": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows if row),
}


def read_text(text, size=None):
    with tempfile.TemporaryDirectory() as folder:
        return records_of(write(Path(folder, "a.json"), text), size)


@QUICK
@given(json_rows(), st.sampled_from(list(LAYOUTS)), st.integers(1, 4), st.integers(4, 40))
def test_any_rows_come_back_in_any_layout_at_any_block_size(rows, layout, size, block):
    with mock.patch.object(framing, "_BLOCK", block):
        found = [row for part in read_text(LAYOUTS[layout](rows), size) for row in part.rows()]
    assert repr(found) == repr([row for row in rows if row or layout != "objects"])


def assert_quick_table_is_exact(text):
    with mock.patch.object(objects, "_FEWEST_FOR_ARROW", 1):
        for records in read_text(text):
            if (table := records.as_table()) is not None:
                expected = table_from_rows(records.rows())
                assert table.schema.equals(expected.schema, check_metadata=True)
                assert repr(to_rows(table)) == repr(to_rows(expected))


@QUICK
@given(json_rows(min_size=1), st.dictionaries(KEYS, JSON_VALUES), st.sampled_from(list(LAYOUTS)))
def test_the_quick_table_is_the_one_that_python_objects_give(rows, last, layout):
    assert_quick_table_is_exact(LAYOUTS[layout](rows))
    assert_quick_table_is_exact(LAYOUTS[layout]([*rows[:1] * 40, *rows, last]))


@pytest.mark.parametrize(
    "first", ['"s"', "1", "0.5", "true", "null", "[1]", "[0.5]", '["s"]', '{"b": 1}', "[[1]]"]
)
def test_the_quick_table_is_not_fooled_by_a_late_row(first):
    late = [
        *("1", "-0", "1.0", "1e2", "01", "+1", "1.", ".5", "1e999", "1e-999", "0x1", "1 2"),
        *("NaN", "-NaN", "Inf", "nul", "truth", "9007199254740993", "9223372036854775808"),
        *('"1"', '"2023-05-06"', r'"\ud800"', r'"\x"', '"\t"', "false", "null", "[null, 1]"),
        *("[null]", "[]", "[[], null]", "{}", '{"b": null}', '{"b": 1, "b": 2}', "[1,]", "1,"),
        *('1, "a": 2', '1, "z": null', '1} {"a": 1', '1}, {"a": 1', "1}}", '[{}\n{"a": 1}]'),
    ]
    for value in late:
        assert_quick_table_is_exact(f'{{"a": {first}}}\n' * 40 + f'{{"a": {value}}}\n')


def test_uniform_lines_do_take_the_quick_way():
    row = {"id": 1, "when": "2023-05-06", "score": 0.5, "tags": ["a"], "meta": {"ok": True}}
    (records,) = read_text(LAYOUTS["lines"]([row] * 100))
    assert to_rows(records.as_table()) == [row] * 100


@pytest.mark.parametrize("size", [None, 1, 64])
def test_values_that_other_readers_alter_stay_as_they_are(tmp_path, size):
    first = {"when": "2023-05-06T07:08:09-03:00", "id": 9007199254740993, "o": {"a": 1}, "m": "x"}
    last = {"when": "a\u2028b", "id": None, "o": {"b": 2}, "m": {"k": 1}, "late": 2**63 + 1}
    path = write(tmp_path / "a.jsonl", LAYOUTS["lines"]([first] * 99 + [last]))
    assert columns_of(path, size) == {
        "when": [first["when"]] * 99 + [last["when"]],
        "id": [9007199254740993] * 99 + [None],
        "o": [{"a": 1, "b": None}] * 99 + [{"a": None, "b": 2}],
        "m": ["x"] * 99 + [{"k": 1}],
        "late": [None] * 99 + [2**63 + 1],
    }


@pytest.mark.parametrize("layout", ["lines", "array"])
def test_a_record_of_five_megabytes_is_read(tmp_path, layout):
    rows = [{"text": "short"}] * 70 + [{"text": "long " * 1_000_000}, {"text": "end"}]
    path = write(tmp_path / "a.jsonl", LAYOUTS[layout](rows))
    assert columns_of(path) == {"text": [row["text"] for row in rows]}


def test_utf16_and_the_constants_that_python_writes_are_read(tmp_path):
    (row,) = rows_of(write(tmp_path / "a.jsonl", '{"é": NaN, "b": -Infinity}'.encode("utf-16")))
    assert math.isnan(row["é"])
    assert row["b"] == -math.inf


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ('{"a": nope}', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        (r'{"a": "\ud800"}', "surrogate"),
        ('{"a": ' + "[" * 200 + "]" * 200 + "}", "limit of 200 levels"),
        ('{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "limit of 200 levels"),
    ],
    ids=["syntax", "list", "surrogate", "deep", "very deep"],
)
@pytest.mark.parametrize("template", ['{"a": 1}\n\n%s\n{"a": 2}', '[\n{"a": 1},\n%s,{"a": 2}]'])
def test_a_malformed_record_stands_alone_with_its_line(template, record, reason, size):
    found = [
        (row, records.place(index))
        for records in read_text(template % record, size)
        for index, row in enumerate(records.rows())
    ]
    assert [found[0][0], found[2][0]] == [{"a": 1}, {"a": 2}]
    assert reason in found[1][0].reason
    assert found[1][1].endswith("a.json, line 3")


@pytest.mark.parametrize("halves", ['{"a":\n1}', '{"a": [{}\n{}]}', '{"a": "}\n{"}', '{"a": {}\n}'])
@pytest.mark.parametrize("doubled", ["", '\n{"a": 1} {"a": 2}'])
def test_lines_that_are_not_one_record_each_never_add_up_to_rows(tmp_path, halves, doubled):
    first, *rest = rows_of(write(tmp_path / "a.jsonl", f'{{"a": 0}}\n{halves}{doubled}'))
    assert first == {"a": 0}
    assert [type(row) for row in rest] == [Malformed] * (2 + bool(doubled))


def test_nesting_up_to_the_limit_is_kept(tmp_path):
    text = '{"a": ' * 200 + '"[[["' + "}" * 200
    assert columns_of(write(tmp_path / "a.jsonl", text)) == {"a": [json.loads(text)["a"]]}


@pytest.mark.parametrize("first", ["[1, 2]", '{"a": ', "{", "junk"])
def test_a_malformed_first_line_does_not_hide_the_others(tmp_path, first):
    bad, *rest = rows_of(write(tmp_path / "a.jsonl", first + '\n{"a": 1}\n{"a": 2}\n'))
    assert isinstance(bad, Malformed)
    assert rest == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2: the file ends before"),
        ('[{"a": 1},\n{"a": "2}, {"a": 3}]', "line 2: the file ends before"),
        ('[{"a": 1},\n{"a": 2}] {"a": 3}', "line 2: the array ends here"),
        ('{\n "a": 1\n}\n{\n "a": 2', "line 4: the file ends before"),
    ],
)
def test_broken_structure_is_an_error_and_never_fewer_rows(text, message):
    with pytest.raises(SourceError, match=message):
        read_text(text)


@pytest.mark.parametrize("seed", range(60))
def test_scanning_a_changed_file_with_its_earlier_pieces_gives_what_a_fresh_scan_does(
    tmp_path, seed
):
    chance, path, cut = random.Random(seed), tmp_path / "a.jsonl", Cut(rows=3)
    end = chance.choice([b"\n", b"\r\n"])
    data = b"".join(b'{"n": %d}%b' % (n, end) for n in range(10, 30))
    path.write_bytes(data)
    earlier = formats.scan(*list_inputs(path), cut)
    at = chance.choice([chance.randrange(len(data)), chance.choice(earlier).end, len(data)])
    new = chance.choice([b"", b" ", b"7", b"\n", b'{"n": 99}\n'])
    path.write_bytes(data[:at] + new + data[at + chance.choice([0, 1, len(new), len(data)]) :])
    (source,) = list_inputs(path)
    assert formats.scan(source, cut, earlier) == formats.scan(source, cut)


def test_lines_before_an_append_are_hashed_but_not_framed_again(tmp_path, monkeypatch):
    path, cut, framed = tmp_path / "a.jsonl", Cut(rows=10), []
    path.write_text('{"n": 1}\n' * 100)
    earlier = formats.scan(*list_inputs(path), cut)
    path.write_text('{"n": 1}\n' * 105)
    breaks = framing.breaks
    monkeypatch.setattr(framing, "breaks", lambda data: framed.append(data) or breaks(data))
    assert sum(piece.rows for piece in formats.scan(*list_inputs(path), cut, earlier)) == 105
    assert framed == [b'{"n": 1}\n' * 15]

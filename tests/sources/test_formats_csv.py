"""CSV as people save it gives the rows of a clean file, or a message that says what to pass."""

import csv
import io
import random
import re
import tempfile
from decimal import Decimal
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import QUICK, TEXT, columns_of, notices_of, planned, records_of, rows_of, write

from prefect_chunks.sources import formats, framing
from prefect_chunks.sources.records import Malformed
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.errors import SourceError

CLEAN = 'zip,price,note\n08123,1.5,"a, b"\n#1,-20.25,NA\n90210,3,null\n'
ROWS = [
    {"zip": "08123", "price": 1.5, "note": "a, b"},
    {"zip": "#1", "price": -20.25, "note": "NA"},
    {"zip": "90210", "price": 3.0, "note": "null"},
]
EUROPEAN = "zip;price;note\n08123;1,5;a, b\n#1;-20,25;NA\n90210;3;null\n"


def read(content, size=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return rows_of(write(Path(folder, "a.csv"), content), size, read_options=options)


@pytest.mark.parametrize("size", [None, 1])
@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace(",", ", ").replace(",  ", ", "),
        CLEAN.replace(",", ", ").replace(",  ", ", ").replace(' "', '"'),
        "\n\nPrices\n" + CLEAN,
        "Prices,,\n,,\n" + CLEAN,
        "Prices, all shops\nExported,today\n\n" + CLEAN,
        EUROPEAN,
        EUROPEAN.replace(";", "\t"),
        "sep=;\n" + EUROPEAN,
        "Prices, in euros\n" + EUROPEAN,
    ],
    ids=lambda content: ascii(content)[:32],
)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(content, size):
    assert repr(read(content, size)) == repr(ROWS)


@QUICK
@given(
    st.lists(st.tuples(TEXT, st.integers(-(2**63), 2**63 - 1), st.floats(-1e300, 1e300), TEXT)),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    st.integers(1, 4),
    st.integers(4, 40),
)
def test_any_rows_come_back_in_any_dialect_at_any_block_size(rows, delimiter, quoting, size, block):
    rows = [("x", 0, 0.5, "x"), *rows]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(["abcd", *rows])
    with mock.patch.object(framing, "_BLOCK", block):
        found = read(file.getvalue(), size)
    assert repr(found) == repr([dict(zip("abcd", row, strict=True)) for row in rows])


@QUICK
@given(st.text('a,,"""\n\r', max_size=25), st.integers(1, 3), st.integers(4, 9))
def test_any_bytes_give_what_a_strict_parser_gives_or_an_error(body, size, block):
    text = "x,y\na,a\n" + body
    try:
        expected = list(csv.reader(io.StringIO(text, newline=""), strict=True))[1:]
    except csv.Error:
        with pytest.raises(SourceError, match="quote"):
            read(text, size, delimiter=",", skip_rows=0)
        return
    with mock.patch.object(framing, "_BLOCK", block):
        found = read(text, size, delimiter=",", skip_rows=0)
    good = [list(row.values()) for row in found if not isinstance(row, Malformed)]
    assert [row for row in good if any(row)] == [
        row[:2] for row in expected if len(row) > 1 and any(row) and not any(row[2:])
    ]
    assert len(found) >= sum(map(any, expected))


@pytest.mark.parametrize(
    "odd",
    ["08123", "+1", "-0", "1_000", "0x1F", "12E3", " 1", "NA", "Nan", '""', "1e-999", "1.",
     "9223372036854775808", "0.12345678901234567891", "9007199254740993.0", "1e+999", "4e-324",
     "1.000000000000000057e-01", "0.100000000000000005551115123126"],
)  # fmt: skip
def test_one_value_that_would_not_survive_keeps_its_whole_column_text(odd):
    with mock.patch.object(framing, "_BLOCK", 16):
        rows = read("k,n\n" + "k,1\n" * 30 + f"k,{odd}\n", 7)
    assert [row["n"] for row in rows] == ["1"] * 30 + [odd.strip('"')]


@QUICK
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=4),
    st.sampled_from(["{!r}", "{:.6e}", "{:.15E}", "{:.16e}", "{:.18e}"]),
    st.sampled_from([None, *"0123456789"]),
    st.sampled_from(".,"),
)
def test_printed_floats_are_numbers_unless_a_digit_is_not_the_floats(floats, form, last, mark):
    def survives(text):
        exact = Decimal(text)
        rounded = f"{float(text):.{len(exact.normalize().as_tuple().digits) - 1}e}"
        return exact in (Decimal(repr(float(text))), Decimal(rounded))

    texts = ["0.5", *map(form.format, floats)]
    if last:
        texts[-1] = re.sub(r"\d(?=[eE])", last, texts[-1])
    cells = [text.replace(".", mark) for text in texts]
    found = [row["n"] for row in read("k;n\n" + "".join(f"k;{cell}\n" for cell in cells))]
    assert found == (list(map(float, texts)) if all(map(survives, texts)) else cells)


def test_numbers_keep_every_digit_and_blank_cells_are_null_only_among_them():
    rows = read(
        "a,b,c,d,e\n9007199254740993,1e-05,x,,9007199254740993\n,1.000000000000000056e-01,,,0.5\n"
    )
    assert rows == [
        {"a": 9007199254740993, "b": 1e-05, "c": "x", "d": None, "e": "9007199254740993"},
        {"a": None, "b": 0.1, "c": "", "d": None, "e": "0.5"},
    ]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a;b\n1,234;x\n", [{"a": 1.234, "b": "x"}]),
        ("a;b\n1.234;0,5\n", [{"a": "1.234", "b": 0.5}]),
        ('a,b\n"1,5",x\n', [{"a": "1,5", "b": "x"}]),
        ('a,b\n5" disk,"two\n""lines"""\n', [{"a": '5" disk', "b": 'two\n"lines"'}]),
        (",a\n0,x\n", [{"column_1": 0, "a": "x"}]),
        ("0,1\n5,6\n", [{"0": 5, "1": 6}]),
        ("text\none; two\nthree\nfour\n", [{"text": t} for t in ("one; two", "three", "four")]),
        ("", []),
    ],
)
def test_a_file_that_allows_one_sensible_reading_gets_it(content, rows):
    assert read(content) == rows


@pytest.mark.parametrize(
    ("content", "message", "options", "last"),
    [
        (
            'a,b\n1,x\n2,"y\n3,z\n',
            "line 3: a quote never closes.*'quote'",
            {"quote": None},
            [3, "z"],
        ),
        ('a,b\n1,"x\n2,"y"\n', "line 2: a quote that opens here", {"quote": None}, [2, '"y"']),
        (b"a,b\n1,x\n2,\xe9\n", "line 3: not UTF-8.*'encoding'", {"encoding": "cp1252"}, [2, "é"]),
        (b"\xe9,b\n1,x\n", "line 1: not UTF-8.*'encoding'", {"encoding": "cp1252"}, [1, "x"]),
        ("a,b\n1,x".encode("utf-16-le"), "'encoding'", {"encoding": "utf-16-le"}, [1, "x"]),
        ("1,2\n3,4\n", "line 1.*'column_names'", {"column_names": ["a", "b"]}, [3, 4]),
        ("text\nhi, you\nbye, now\n", "line 2.*'delimiter'", {"delimiter": "|"}, ["bye, now"]),
        (
            "Staff by city\nName,City\nAnn,Oslo\n",
            "'skip_rows': 1",
            {"skip_rows": 1},
            ["Ann", "Oslo"],
        ),
        ("a,a\n1,2\n", "named 'a'", {"column_names": ["a", "b"], "skip_rows": 1}, [1, 2]),
        ("Who,,What,\na,b,c,d\n1,2,3,4\n", "'skip_rows'", {"skip_rows": 1}, [1, 2, 3, 4]),
        ("a\tb\n1,234\tx\n", "'a': 1,234 could be.*'decimal'", {"decimal": ","}, [1.234, "x"]),
    ],
)
def test_an_unclear_file_names_the_place_and_the_option_that_settles_it(
    content, message, options, last
):
    with pytest.raises(SourceError, match=rf"a\.csv.*{message}"):
        read(content)
    assert list(read(content, **options)[-1].values()) == last


@pytest.mark.parametrize(
    "lines",
    [
        ["genres", "Action|Comedy", "Drama|War", "Crime|Noir"],
        ["genres", "Drama", "Action|Comedy", "Drama|War", "Crime|Noir"],
        ["name", "Smith,John", "Doe,Jane", "Roe,Richard"],
        ["Customer full name", "Smith,John", "Doe,Jane"],
        ["Which genres do you like?", "Action;Comedy", "Drama;War"],
        ["Genres of the film", "Action|Comedy", "Drama|Action"],
        ["tags", "red;blue", "green;pink"],
        ["stay", "2024-01-01|2024-01-05", "2024-02-01|2024-02-03"],
    ],
    ids=ascii,
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\n\n"])
def test_one_column_whose_values_hold_a_delimiter_never_loses_rows(lines, newline):
    with pytest.raises(SourceError, match=r"cannot tell.*one column, pass a 'delimiter'"):
        read(newline.join(lines))
    assert read(newline.join(lines), delimiter="\t") == [{lines[0]: line} for line in lines[1:]]


@pytest.mark.parametrize(
    "content",
    [
        "Staff\nName,Age\nAnn,31\nBo,NA\nCy,40\n",
        "Staff\nName,Joined\nAnn,2024-01-05\n",
        "Staff\nname,city\nAnn,Oslo\nBo,Rome\n",
        "FAQ\nQuestion,Answer\nWhy is that,Because\nHow is that,So\n",
        'Staff\n"Name","City"\n"Ann","Oslo"\n',
        "Staff\nName\tCity\nAnn\tOslo\n",
        "Staff,\nName,City\nAnn,Oslo\n",
        "Staff\n\nName,City\nAnn,Oslo\n",
        "# staff\nName,City\nAnn,Oslo\n",
    ],
    ids=ascii,
)
def test_a_title_is_skipped_where_anything_shows_that_it_is_one(content):
    assert read(content) == read(content.partition("\n")[2]) != []


def test_a_ragged_row_is_malformed_at_its_line_and_its_neighbours_are_kept(tmp_path):
    path = write(tmp_path / "a.csv", 'a,b\n1,"two\nlines"\n2\n3,x,extra\n4,y\n5,z\n')
    (records,) = records_of(path)
    first, short, long, fourth, _ = records.rows()
    assert [first, fourth] == [{"a": 1, "b": "two\nlines"}, {"a": 4, "b": "y"}]
    assert "1 cell, but the header has 2. read_options={'pad': True}" in short.reason
    assert "3 cells" in long.reason
    assert [records.place(1), records.slice(2, 3).place(0)] == [f"{path}, line {n}" for n in (4, 5)]
    assert rows_of(path, read_options={"pad": True})[1] == {"a": 2, "b": ""}


def test_a_header_shorter_than_its_rows_is_not_taken_for_a_title():
    rows = read("a,b\nr1,x,y\nr2,x,y\nr3,x,y\n")
    assert [type(row) for row in rows] == [Malformed] * 3


def test_column_types_override_what_the_values_suggest():
    types = {"a": "string", "b": "int64", "c": "float64"}
    assert read('a,b,c\n1,007,2\n2,"",3\n', column_types=types) == [
        {"a": "1", "b": 7, "c": 2.0},
        {"a": "2", "b": None, "c": 3.0},
    ]
    with pytest.raises(SourceError, match=r"line 3: column 'b'.*'x'"):
        read("a,b,c\n1,1,1\n1,x,1\n", column_types=types)
    with pytest.raises(SourceError, match="names 'c'"):
        read("a,b\n1,2\n", column_types=types)


def test_a_tsv_file_takes_another_delimiter_only_from_its_header(tmp_path):
    assert rows_of(write(tmp_path / "a.tsv", EUROPEAN)) == ROWS
    assert columns_of(write(tmp_path / "a.tsv", "text\na,b\nc,d\n")) == {"text": ["a,b", "c,d"]}


def test_a_file_with_only_a_header_keeps_its_columns(tmp_path):
    assert columns_of(write(tmp_path / "a.csv", "a,b\n")) == {"a": [], "b": []}


def test_files_that_disagree_on_a_type_both_keep_their_values(tmp_path):
    write(tmp_path / "1.csv", "zip\n90210\n")
    write(tmp_path / "2.csv", "zip\n08123\n")
    joiner = Joiner(mixable=())
    for records in records_of(tmp_path):
        joiner.add(records.as_table().schema)
    assert columns_of(tmp_path) == {"zip": [90210, "08123"]}


@pytest.mark.parametrize(("width", "ending"), [(2, "\r\n"), (5, "\n"), (80, "\n")])
def test_megabytes_of_long_cells_come_out_as_written_whole_and_in_batches(tmp_path, width, ending):
    chance, names = random.Random(width), [f"c{n}" for n in range(1, width)]
    texts = [
        "".join(chance.choices('ab,"\n\0é·', [99, 99, *[1] * 6], k=n)) for n in range(200, 300)
    ]
    rows = [
        {"id": number, **{name: chance.choice(texts) for name in names}}
        for number in range(24_000 // len(names))
    ]
    with (path := tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator=ending)
        writer.writeheader()
        writer.writerows(rows)
    (records,) = records_of(path)
    batches = [records.slice(at, at + 70) for at in range(0, len(rows), 70)]
    assert [row for batch in batches for row in batch.rows()] == rows == records.rows()
    assert batches[2].slice(3, 5).rows() == rows[143:145]


def test_each_column_of_many_short_rows_is_typed_by_its_own_last_cell(tmp_path):
    path = write(tmp_path / "a.csv", "a,b,c,d,e\n" + "1,2,3,4,5\n" * 30_000 + "1,2.5,007,,5\n")
    (records,) = records_of(path, read_options={"column_types": {"a": "float64"}})
    assert list(map(str, records.schema.types)) == ["double", "double", "string", "int64", "int64"]
    assert records.rows()[-1] == {"a": 1.0, "b": 2.5, "c": "007", "d": None, "e": 5}


def test_a_bad_cell_or_row_several_megabytes_in_is_named_by_its_line(tmp_path):
    lines = ["id,text", *(f'{n},"{"x" * 999}\n"' for n in range(6000))]
    lines[2500], lines[5500] = "1,2,3", "late,y"
    path = write(tmp_path / "a.csv", "\n".join(lines))
    with pytest.raises(SourceError, match="line 10999: column 'id'"):
        records_of(path, read_options={"column_types": {"id": "int64"}})
    (records,) = records_of(path)
    before, ragged, after = records.slice(2498, 2501).rows()
    assert (before["id"], type(ragged), after["id"]) == ("2498", Malformed, "2500")
    assert records.place(2499) == f"{path}, line 5000"


@pytest.mark.parametrize("size", [None, 1])
def test_nan_and_infinity_are_floats_beside_numbers_and_text_alone(size):
    rows = read("a;b;c\n4,5;1;NaN\nNaN;-inf;inf\n+Inf;;nan\n-Infinity;-nan;NaN\n", size)
    assert [[repr(row[name]) for row in rows] for name in "abc"] == [
        ["4.5", "nan", "inf", "-inf"],
        ["1.0", "-inf", "None", "nan"],
        ["'NaN'", "'inf'", "'nan'", "'NaN'"],
    ]


@pytest.mark.parametrize("above", [2, 40_000])
@pytest.mark.parametrize(
    ("delimiter", "cell", "options", "value"),
    [
        (",", "n/a", {"null_values": ["n/a"]}, None),
        (",", "-", {"null_values": ["-"]}, None),
        (",", "1,250.75", {"thousands": ","}, 1250.75),
        (",", "1,250", {"thousands": ","}, 1250),
        (",", "1,5", {"decimal": ","}, 1.5),
        (";", "1.250,75", {"thousands": "."}, 1250.75),
        (";", "1 250,75", {"thousands": " "}, 1250.75),
        (";", "1\u00a0250,75", {"thousands": " "}, 1250.75),
    ],
)
def test_a_cell_that_makes_numbers_text_is_named_with_the_option_that_reads_it(
    tmp_path, above, delimiter, cell, options, value
):
    lines = ["zip|price|word", *["08123|7|n/a"] * above, f'90210|"{cell}"|x']
    path = write(tmp_path / "a.csv", "\n".join(lines).replace("|", delimiter))
    with (
        mock.patch("prefect_chunks.sources.csv._LOT", 1),
        mock.patch.object(framing, "_BLOCK", 9999),
    ):
        (notice,) = notices_of(path)
    assert f"a.csv: column 'price' is read as text, because of the cell {cell!r}" in notice
    assert f"read_options={options}" in notice
    first, *_, last = rows_of(path, read_options=options)
    assert (first, last["price"]) == ({"zip": "08123", "price": 7, "word": "n/a"}, value)
    assert notices_of(path, read_options=options) == []
    assert notices_of(path, read_options={"column_types": {"price": "string"}}) == []


def test_dates_codes_and_text_get_no_notice(tmp_path):
    content = "day,zip,word\n31.01.2024,08123,a\n01.02.2024,90210,b\n02.02.2024,10001,7\n"
    assert notices_of(write(tmp_path / "a.csv", content)) == []


def test_column_types_are_told_for_csv_alone(tmp_path):
    write(tmp_path / "in/a.csv", "a;b;c;d;\n1;1,5;x;;\n")
    write(tmp_path / "in/b.jsonl", '{"a": 1}')
    found = [formats.column_types(*pair) for pair in planned(tmp_path / "in", tmp_path)]
    assert found == [{"a": "int64", "b": "float64", "c": "string", "d": "null"}, {}]


@pytest.mark.parametrize("seed", range(12))
def test_lots_judged_side_by_side_give_the_types_and_notices_of_one_pass(tmp_path, seed):
    chance = random.Random(seed)
    cells = ["7", "", "1,5", "2.25", "n/a", "007", "NaN", "12345678901234567"]
    weights = [[80 * (usual == cell) or 1 for cell in cells] for usual in cells[:4] * 3]
    rows = [["k", *(chance.choices(cells, own)[0] for own in weights)] for _ in range(20)]
    path = write(tmp_path / "a.csv", "\n".join(map(";".join, ["kabcdefghijlm", *rows])))
    expected = repr(rows_of(path))
    with (
        mock.patch.multiple("prefect_chunks.sources.csv", _LOT=1, _LARGE_FILE=0),
        mock.patch.object(framing, "_BLOCK", 60),
    ):
        threaded = repr(rows_of(path)), notices_of(path)
        with mock.patch("prefect_chunks.sources.csv._THREADS", 0):
            assert threaded == (expected, notices_of(path))

"""A sheet as people save it gives the rows of a clean one, or a message that says what to pass."""

import datetime as dt
import re

import openpyxl
import pandas as pd
import pytest
from reading import columns_of, notices_of, rows_of, write

from prefect_chunks.storage.errors import SourceError

HEADER = ["zip", "price", "day", "sold"]
BODY = [["08123", 1.5, dt.date(2024, 5, 6), True], ["90210", 20, None, False]]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in BODY]


@pytest.fixture
def saved(tmp_path):
    def save(edit=lambda book: None, **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        edit(book)
        book.save(tmp_path / "a.xlsx")
        return tmp_path / "a.xlsx"

    return save


@pytest.mark.parametrize(
    "cells",
    [
        [HEADER, *BODY],
        [["Sales"], HEADER, *BODY],
        [[], ["Sales"], ["Exported", dt.date(2024, 6, 1)], [], HEADER, *BODY],
        [HEADER, [], BODY[0], [" ", None], BODY[1], []],
        [[None, None, *row] for row in [[], HEADER, *BODY]],
    ],
    ids=["clean", "title", "titles", "empty rows", "margin"],
)
def test_a_sheet_as_people_save_it_gives_the_rows_of_a_clean_one(saved, cells):
    assert rows_of(saved(data=cells), 1) == ROWS


@pytest.fixture(params=["csv", "xlsx"])
def either(request, saved, tmp_path):
    def as_csv(data):
        return write(tmp_path / "a.csv", "".join(",".join(map(str, row)) + "\n" for row in data))

    return as_csv if request.param == "csv" else saved


def test_units_and_a_total_are_named_and_dropped_only_on_request(either):
    path = either(data=[["name", "mass"], ["", "kg"], ["a", 1], ["b", 2], ["Total", 3], []])
    options = {"drop_rows": ["total", "units"]}
    assert columns_of(path)["mass"] == ["kg", "1", "2", "3"]
    notices = "\n".join(notices_of(path))
    assert re.search(r"(?s) 2 .*a units row.* 5 .*a total row", notices)
    assert f"read_options={options}" in notices
    assert columns_of(path, 1, read_options=options) == {"name": ["a", "b"], "mass": [1, 2]}
    assert notices_of(path, read_options=options) == []


def test_rows_that_only_resemble_units_or_a_total_stay(either):
    rows = [["Up", "unknown"], ["Total", 2001], ["Heat", 1995], ["Total Recall", 1990]]
    path = either(data=[["title", "year"], *rows])
    assert len(rows_of(path, read_options={"drop_rows": ["total", "units"]})) == len(rows)


def test_a_frame_comes_back_from_pandas(tmp_path):
    frame = pd.DataFrame(
        {"n": [1, 2], "at": pd.to_datetime(["2024-05-06 00:00", "2024-05-06 07:08"])}
    )
    frame.to_excel(tmp_path / "a.xlsx")
    assert columns_of(tmp_path / "a.xlsx") == {"column_1": [0, 1], **frame.to_dict("list")}


def test_several_sheets_need_a_choice_but_hidden_and_empty_ones_do_not(saved):
    path = saved(May=[HEADER, BODY[0]], June=[["Sales"], HEADER, BODY[1]])
    with pytest.raises(SourceError, match=r"sheets \['May', 'June'\].*'sheet': 'May'"):
        rows_of(path)
    with pytest.raises(SourceError, match="no sheet 'July'"):
        rows_of(path, read_options={"sheet": "July"})
    assert rows_of(path, read_options={"sheet": "May"}) == ROWS[:1]
    assert rows_of(path, read_options={"sheet": ["May", "June"]}) == ROWS
    path = saved(
        lambda book: setattr(book["a"], "sheet_state", "hidden"), a=[["x"]], b=[HEADER, *BODY]
    )
    assert rows_of(path) == ROWS


def test_a_short_note_beside_a_table_is_left_out_and_named(saved):
    path = saved(About=[["Exported in May"]], data=[HEADER, *BODY])
    assert rows_of(path) == ROWS
    assert "only the sheet 'data' is read, since ['About']" in notices_of(path)[0]
    with pytest.raises(SourceError, match="has the sheets"):
        rows_of(saved(prompts=[["text"], ["a"], ["b"]], settings=[["model", "small"]]))


def test_a_column_of_unlike_cells_is_text_and_names_the_cell(saved):
    path = saved(data=[["n", "day"], [1, dt.date(2024, 5, 6)], ["n/a", "n/a"], [2.5, None]])
    assert columns_of(path) == {"n": ["1", "n/a", "2.5"], "day": ["2024-05-06", "n/a", ""]}
    assert "column 'n' is read as text, because of the cell 'n/a'" in notices_of(path)[1]
    assert columns_of(path, read_options={"null_values": ["n/a"]}) == {
        "n": [1, None, 2.5],
        "day": [dt.date(2024, 5, 6), None, None],
    }


def test_a_code_that_is_shown_with_leading_zeros_keeps_them(saved):
    path = saved(
        lambda book: setattr(book["a"]["A2"], "number_format", "00000"),
        a=[["zip"], [8123], [90210]],
    )
    assert columns_of(path) == {"zip": ["08123", "90210"]}


@pytest.mark.parametrize(
    ("cells", "options", "last"),
    [
        ([[1, 2], [3, 4]], {"column_names": ["a", "b"]}, {"a": 3, "b": 4}),
        (
            [["Who", None, "What"], list("abcd"), [1, 2, 3, 4]],
            {"skip_rows": 1},
            {"a": 1, "b": 2, "c": 3, "d": 4},
        ),
        ([["By", "Ann"], list("abc"), [1, 2, 3]], {"skip_rows": 1}, {"a": 1, "b": 2, "c": 3}),
        ([["Words"], [], ["word"], ["x"]], {"skip_rows": 2}, {"word": "x"}),
        ([["a", "a"], [1, 2]], {"column_names": ["a", "b"], "skip_rows": 1}, {"a": 1, "b": 2}),
    ],
)
def test_an_unclear_header_names_the_option_that_settles_it(saved, cells, options, last):
    with pytest.raises(SourceError, match=rf"a\.xlsx, sheet 'data'.*{next(iter(options))}"):
        rows_of(saved(data=cells))
    assert rows_of(saved(data=cells), read_options=options)[-1] == last


def test_a_formula_without_a_result_is_not_taken_for_a_blank(saved):
    with pytest.raises(SourceError, match="formula in B2 was saved without its result"):
        rows_of(saved(data=[["a", "b"], [1, "=A2*2"]]))


def test_an_empty_sheet_has_no_rows_and_a_header_alone_keeps_its_columns(saved):
    assert rows_of(saved()) == []
    assert columns_of(saved(data=[["a", "b"]])) == {"a": [], "b": []}

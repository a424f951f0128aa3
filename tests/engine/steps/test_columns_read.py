"""Which columns a function reads, and that its keys cover all that it can tell apart."""

import functools
import uuid

import pyarrow as pa
import pytest
from jobs import write_jsonl

from prefect_chunks import map_direct
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.steps.columns import columns_read
from prefect_chunks.engine.steps.definition import resolve


def assigns(row):
    row["out"] = row["q"]
    row["count"] += 1
    del row["gone"]
    return row


def yields(row):
    for word in row.pop("q"):
        row["word"] = word
        yield row


def hands_out(row):
    def inner():
        return row

    return inner()


def aliases(row):
    other = row
    return {"o": other["q"]}


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)

    return wrapper


class Model:
    def __init__(self, name=""):
        self.name = name

    async def __call__(self, row):
        return {"o": row["q"]}

    def method(self, row):
        return {"o": row["m"]}


NAME = "q"
READS = [
    (lambda row: {"o": row["q"] + row.get("b", "")}, ("b", "q")),
    (lambda row: {"o": [row["q"] for _ in "ab"], "p": f"{row['z']}"}, ("q", "z")),
    (lambda row: {"o": "q" in row}, ("q",)),
    (lambda row: {"o": 1}, ()),
    (lambda row: row, ()),
    (assigns, ("count", "gone", "q")),
    (yields, ("q",)),
    (Model, ("q",)),
    (Model(), ("q",)),
    (functools.partial(Model, "name"), ("q",)),
    (Model().method, ("m",)),
    (functools.partial(lambda first, row: {"o": first["x"] + row["q"]}, {}), ("q",)),
    ([lambda row: {"o": row["q"]}, lambda row: {"p": row["o"]}], ("o", "q")),
    (lambda row: {"o": row[NAME]}, None),
    (lambda row: {"o": row.get(NAME)}, None),
    (lambda row: {**row}, None),
    (lambda row: {"o": "{q}".format(**row)}, None),
    (lambda row: {"o": len(row)}, None),
    (lambda row: {"o": list(row.items())}, None),
    (lambda row: {"o": str(locals())}, None),
    (lambda row: [row], None),
    (lambda *rows: {"o": rows[0]["q"]}, None),
    (hands_out, None),
    (aliases, None),
    (wrapped(assigns), None),
    (eval("lambda row: {'o': row['q']}"), None),
    ([assigns, aliases], None),
]


@pytest.mark.parametrize(("transform", "names"), READS)
def test_only_constant_names_narrow_the_columns(transform, names):
    (step,) = resolve(transform, Options())
    assert columns_read(step) == names


def test_a_key_tells_types_apart_and_an_absent_column_from_a_null(tmp_path, out):
    rows = [
        {"v": 1},
        {"v": 1.0},
        {"v": True},
        {"v": None},
        {},
        {"v": {"a": 1, "b": 2}},
        {"v": {"b": 2, "a": 1}},
    ]
    for order in (rows, rows[::-1]):
        source = write_jsonl(tmp_path / "in.jsonl", [{"id": 0, **row} for row in order])
        result = map_direct(
            source, lambda row: {"seen": repr(row.get("v", "absent"))}, out, workers=0
        )
        assert result.load()["seen"][:] == [repr(row.get("v", "absent")) for row in order]
    assert result.calls == 0


def in_frame(frame):
    frame["o"] = frame["n"] * 2
    return frame


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda row: {"o": 2 * row["n"]}, {}),
        (lambda batch: {"o": [2 * n for n in batch["n"]]}, {"batched": True}),
        (in_frame, {"batched": True, "batch_format": "pandas"}),
        (in_frame, {"batched": True, "batch_format": "pandas", "independent": True}),
        (
            lambda t: {"o": [2 * n for n in t["n"].to_pylist()]},
            {"batched": True, "batch_format": "arrow"},
        ),
    ],
)
@pytest.mark.parametrize("count", [5, 100])  # Arrow parses the longer file, unless its rows differ.
def test_a_column_that_is_never_read_can_be_added_or_edited_for_nothing(
    tmp_path, out, transform, options, count
):
    costs = []
    for extra in (lambda n: {}, lambda n: {"x": "a"}, lambda n: {"x": n if n % 2 else "a"}):
        rows = [{"n": n, **extra(n)} for n in range(count)]
        source = write_jsonl(tmp_path / "in.jsonl", rows)
        result = map_direct(source, transform, out, workers=0, chunk_size=count, **options)
        assert result.load().to_list() == [{**row, "o": 2 * row["n"]} for row in rows]
        costs.append(result.calls > 0)
    assert costs == [True, False, False]


@pytest.mark.parametrize("kind", ["list", "jsonl", "table"])
@pytest.mark.parametrize("chunk_size", [1, 2, None])
def test_among_equal_keys_a_row_that_has_not_changed_keeps_its_own_sample(
    tmp_path, out, kind, chunk_size
):
    def samples(ids):
        rows = [{"id": [id], "q": "same"} for id in ids]
        source = {"list": list, "table": pa.Table.from_pylist}.get(
            kind, functools.partial(write_jsonl, tmp_path / "in.jsonl")
        )(rows)
        draw = lambda row: {"sample": row["q"] + uuid.uuid4().hex}  # noqa: E731
        result = map_direct(source, draw, out, workers=0, chunk_size=chunk_size)
        return result.calls, dict(zip(ids, result.load()["sample"], strict=True))

    _, first = samples("abcde")
    calls, second = samples("xedcby")
    assert calls == 1
    assert ([second[id] for id in "bcde"], second["x"]) == (
        [first[id] for id in "bcde"],
        first["a"],
    )
    assert second["y"] not in first.values()

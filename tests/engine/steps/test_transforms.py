"""Every kind of transform gives what a plain loop gives."""

import asyncio
import dataclasses
import datetime as dt
import functools
import io
import os
import sqlite3
import sys
import threading
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from jobs import note, noted, numbered, run, script, squared, write_jsonl
from PIL import Image

from prefect_chunks import Loader, map_direct, step
from prefect_chunks.storage.errors import RunFailedError, SourceError, UsageError

NUMBERS = range(7)


@dataclasses.dataclass
class Square:
    square: int


def in_place(row):
    row["square"] = row["n"] ** 2
    return row


def batch_in_place(batch):
    batch["square"] = [n**2 for n in batch["n"]]
    return batch


async def waiting(row):
    await asyncio.sleep(0.001 * (7 - row["n"]))
    return {"square": row["n"] ** 2}


async def waiting_batch(batch):
    return {"square": np.array(batch["n"]) ** 2}


async def yielding(row):
    yield {"square": row["n"] ** 2}


def power(row, exponent):
    return {"square": row["n"] ** exponent}


class AsyncModel:
    async def __call__(self, row, exponent):
        return {"square": row["n"] ** exponent}


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


BATCHED = {"batched": True, "batch_size": 2}
SQUARES = {
    "a lambda": (lambda row: {"square": row["n"] ** 2}, {}),
    "a changed row": (in_place, {}),
    "a dataclass": (lambda row: Square(row["n"] ** 2), {}),
    "async": (waiting, {}),
    "an async generator": (yielding, {}),
    "a lambda that gives a coroutine": (lambda row: waiting(row), {}),
    "threads": (in_place, {"concurrency": 4}),
    "threads in processes": (waiting, {"concurrency": 4, "workers": 2}),
    "decorated steps": ([decorated(waiting), decorated(power)], {"fn_kwargs": {"exponent": 2}}),
    "an assignment without a return": (lambda row: in_place(row) and {}, {}),
    "a sorted Series": (
        lambda df: {"square": df.sort_values("n", ascending=False).n ** 2},
        {**BATCHED, "batch_format": "pandas"},
    ),
    "fn_kwargs": (power, {"fn_kwargs": {"exponent": 2}}),
    "a partial": (functools.partial(power, exponent=2), {}),
    "an async class": (AsyncModel, {"fn_kwargs": {"exponent": 2}}),
    "an import string": ("test_transforms:in_place", {}),
    "a list": ([lambda row: {"square": -1}, waiting, power], {"fn_kwargs": {"exponent": 2}}),
    "a batch": (lambda batch: {"square": [n**2 for n in batch["n"]]}, BATCHED),
    "a changed batch": (batch_in_place, BATCHED),
    "a spread batch": (lambda batch: {**batch, "square": pd.DataFrame(batch)["n"] ** 2}, BATCHED),
    "an async batch": (waiting_batch, BATCHED),
    "a list of batch functions": ([batch_in_place, waiting_batch], BATCHED),
    "pandas": (lambda df: df.assign(square=df.n**2), {**BATCHED, "batch_format": "pandas"}),
    "arrow": (
        lambda table: table.append_column("square", pc.multiply(table["n"], table["n"])),
        {**BATCHED, "batch_format": "arrow"},
    ),
}


@pytest.mark.parametrize("kind", SQUARES)
def test_each_kind_of_transform_gives_the_same_rows_and_is_reused(tmp_path, out, kind):
    transform, options = SQUARES[kind]
    options = {"workers": 0, "chunk_size": 4, **options}
    source = write_jsonl(tmp_path / "in.jsonl", numbered(NUMBERS))
    assert map_direct(source, transform, out, **options).load().to_list() == squared(NUMBERS)
    write_jsonl(source, numbered(range(8)))
    result = map_direct(source, transform, out, **options)
    assert (result.calls, result.load().to_list()) == (1, squared(range(8)))


@pytest.mark.parametrize(
    "make", [list, iter, pd.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list]
)
def test_rows_in_memory_reach_worker_processes(out, make):
    result = map_direct(make(numbered(NUMBERS)), in_place, out, chunk_size=4, workers=1)
    assert result.load().to_list() == squared(NUMBERS)


def doubled(batch):
    return {"double": [2 * n for n in batch["n"]]}


def test_a_dataset_gives_what_a_loop_over_it_gives_or_is_refused(tmp_path):
    plain = datasets.Dataset.from_list(squared(NUMBERS))
    hiding = plain.select([2, 0]).with_format("numpy", columns=["n"])
    showing = plain.with_format("numpy", columns=["n"], output_all_columns=True)

    def rows(name, source, transform=None, **options):
        return map_direct(source, transform, tmp_path / name, workers=0, **options).load().to_list()

    assert rows("hiding", hiding) == numbered([2, 0])
    assert rows("showing", showing) == squared(NUMBERS)
    assert rows("returned", range(1), lambda row: hiding) == numbered([2, 0])
    lazy = plain.with_transform(doubled)
    assert rows("applied", range(1), lambda batch: lazy, batched=True) == list(lazy)
    for refusing in (lambda: rows("refused", lazy), lambda: Loader(lazy, 2)):
        with pytest.raises(SourceError, match=r"with_transform.*with_format\(None\)"):
            refusing()


def test_a_loader_leaves_out_hidden_columns_and_takes_a_state_from_before_they_were_hidden():
    plain = datasets.Dataset.from_list(squared(NUMBERS))
    first, hiding = Loader(plain, 4), plain.with_format("numpy", columns=["n"])
    next(iter(first))
    second = Loader(hiding, 4)
    second.load_state_dict(first.state_dict())
    assert [{k: v.tolist() for k, v in batch.items()} for batch in second] == [{"n": [4, 5, 6]}]
    assert list(next(iter(Loader(hiding, 4, columns=["square"])))) == ["square"]


def test_a_row_can_become_many_or_none(out):
    def repeat(row):
        reused = {}
        for copy in range(row["n"] % 3):
            reused["copy"] = copy
            yield reused

    expected = [{"n": n, "copy": copy} for n in NUMBERS for copy in range(n % 3)]
    assert map_direct(numbered(NUMBERS), repeat, out, workers=0).load().to_list() == expected


def test_a_row_that_leaves_a_column_alone_keeps_the_inputs_value(out):
    result = map_direct(
        numbered(NUMBERS), lambda r: {"n": -1} if r["n"] % 2 else {}, out, workers=0, chunk_size=7
    )
    assert result.load()["n"][:] == [-1 if n % 2 else n for n in NUMBERS]


def test_a_batch_of_another_length_asks_for_remove_columns_and_loses_no_call(out):
    def split(batch):
        return {"word": [word for text in batch["text"] for word in text.split()]}

    rows, options = [{"text": "a b"}, {"text": "c"}], {"batched": True, "workers": 0}
    with pytest.raises(RunFailedError, match=r"remove_columns=\['text'\]"):
        map_direct(rows, split, out, **options)
    result = map_direct(rows, split, out, remove_columns="text", **options)
    assert (result.calls, result.load().to_dict()) == (0, {"word": ["a", "b", "c"]})


def test_remove_columns_spares_what_is_returned_and_can_be_undone(out):
    def lower(row):
        row["tags"].append("new")
        row["size"] = len(row.pop("gone"))
        return row

    rows = [{"text": "A", "tags": [], "gone": "xy"}]
    removed = map_direct(rows, lower, out, remove_columns=["text", "tags", "size"], workers=0)
    assert removed.load().to_list() == [{"size": 2}]
    assert map_direct(rows, lower, out, workers=0).load().to_list() == [
        {"text": "A", "tags": ["new"], "size": 2}
    ]


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (lambda row: None, {}, "returned None"),
        (lambda row: "text", {}, "returned a str"),
        (lambda row: {"v": object()}, {}, "row 0: Column 'v'"),
        (lambda row: sys.exit(3), {"max_errors": 9}, "SystemExit"),
        (lambda batch: {"v": "ab"}, BATCHED, "a column is a list"),
        (lambda batch: {"v": [1], "w": [1, 2]}, BATCHED, "different lengths"),
    ],
)
def test_a_wrong_return_says_what_is_wrong(out, transform, options, message):
    with pytest.raises(RunFailedError, match=message):
        map_direct(range(2), transform, out, workers=0, **options)


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        ("no_such_module:f", {}, "Cannot load"),
        (3, {}, "Give a function"),
        (in_place, {"fn_kwargs": {"typo": 1}}, "'typo'"),
        (in_place, {"chunk_size": 0}, "chunk_size"),
        (in_place, {"rate_limit": "fast"}, "600/minute"),
        (in_place, {"keep_versions": 0}, "keep_versions"),
    ],
)
def test_a_wrong_argument_is_refused_before_anything_is_written(out, transform, options, message):
    with pytest.raises(UsageError, match=message):
        map_direct(range(2), transform, out, **options)
    assert not os.path.exists(out)


def test_a_class_is_built_once_a_worker(out, log):
    class Model:
        def __init__(self):
            note(log, os.getpid())

        def __call__(self, row):
            return {"pid": os.getpid()}

    pids = set(map_direct(range(12), Model, out, chunk_size=1, workers=2).load()["pid"])
    assert sorted(noted(log)) == sorted(pids)
    assert os.getpid() not in pids


def test_a_client_that_cannot_travel_keeps_the_run_in_this_process(out):
    database, lock = sqlite3.connect(":memory:", check_same_thread=False), threading.Lock()

    def ask(row):
        with lock:
            return {"square": database.execute("select ? * ?", [row["n"]] * 2).fetchone()[0]}

    with pytest.raises(UsageError, match="workers=0"):
        map_direct(numbered(NUMBERS), ask, out, workers=2)
    assert map_direct(numbered(NUMBERS), ask, out).load().to_list() == squared(NUMBERS)


def test_workers_run_the_code_that_was_hashed_not_what_is_on_disk(tmp_path, out, monkeypatch):
    path = tmp_path / "edited_job.py"
    script(path, "FACTOR = 1\ndef scale(row): return {'v': FACTOR * row['index']}")
    monkeypatch.syspath_prepend(tmp_path)
    import edited_job

    edited_job.FACTOR = 10
    script(path, "FACTOR = 10\ndef scale(row): return {'v': -row['index']}")
    assert map_direct(range(3), edited_job.scale, out, workers=1).load()["v"][:] == [0, 10, 20]


def typed_dataset():
    jpeg = io.BytesIO()
    Image.new("RGB", (4, 3), "red").save(jpeg, "JPEG")
    columns = {
        "small": (datasets.Value("int8"), 3),
        "single": (datasets.Value("float32"), 0.1),
        "price": (datasets.Value("decimal128(10, 2)"), Decimal("1.50")),
        "when": (datasets.Value("timestamp[ms]"), dt.datetime(2020, 1, 2)),
        "label": (datasets.ClassLabel(names=["no", "yes"]), 1),
        "grid": (datasets.Array2D((2, 1), "int32"), [[1], [2]]),
        "nested": ({"ids": datasets.List(datasets.Value("int16"))}, {"ids": [1]}),
        "any": (datasets.Json(), {"a": [1, "b"]}),
        "image": (datasets.Image(), {"bytes": jpeg.getvalue(), "path": None}),
    }
    features = datasets.Features({name: feature for name, (feature, _) in columns.items()})
    return datasets.Dataset.from_dict({name: [v, v] for name, (_, v) in columns.items()}, features)


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (lambda row: {"width": row["image"].width}, {}),
        (lambda row: {**row, "width": row["image"].width}, {}),
        (lambda row: row.update(width=row["image"].width) or row, {}),
        (lambda batch: {**batch, "width": [image.width for image in batch["image"]]}, BATCHED),
        (lambda df: df.assign(width=4), {**BATCHED, "batch_format": "pandas"}),
        ([lambda row: {"width": row["image"].width}, lambda row: row], {}),
    ],
)
def test_columns_that_pass_through_keep_their_features_and_bytes(out, transform, options):
    source = typed_dataset()
    result = map_direct(source, transform, out, workers=0, **options).load()
    assert result["width"][:] == [4, 4]
    assert result.remove_columns("width").features == source.features
    assert result.remove_columns("width").to_list() == source.to_list()


def test_pandas_batches_do_not_round_integers_beside_nulls(out):
    rows = [{"id": 2**53 + 1, "ids": [2**53 + 1, None]}, {"id": None, "ids": []}]
    result = map_direct(rows, lambda df: df, out, batched=True, batch_format="pandas", workers=0)
    assert result.load().to_list() == rows


def test_a_returned_field_without_values_keeps_its_type_beside_one_that_widens(out):
    def measure(table):
        size = table["n"] if table["n"][0].as_py() else pa.array([0.5])
        empty = pa.nulls(1, pa.string()), pa.array([[]], pa.list_(pa.bool_()))
        return pa.table({"s": pc.make_struct(size, *empty, field_names=["size", "note", "flags"])})

    wanted = pa.struct({"size": pa.float64(), "note": pa.string(), "flags": pa.list_(pa.bool_())})
    measured = step(measure, batched=True, batch_size=1, batch_format="arrow")
    for steps in ([measured], [measured, lambda row: {}]):
        result = map_direct(numbered(range(2)), steps, out, workers=0, chunk_size=2)
        assert result.load().data.table["s"].type == wanted


@pytest.mark.parametrize("batched", [False, True])
def test_a_record_is_passed_as_it_was_parsed_whatever_its_neighbours(tmp_path, out, batched):
    rows = [{"v": 0.5, "o": {"a": 1, "b": 2}}] * 100 + [{"v": 1, "o": {"b": 2, "a": 1}}]

    def spell(values):
        both = zip(values["v"], values["o"], strict=True) if batched else None
        return {"text": list(map(repr, both)) if batched else repr((values["v"], values["o"]))}

    source = write_jsonl(tmp_path / "in.jsonl", rows)
    result = map_direct(source, spell, out, batched=batched, workers=0, chunk_size=200)
    assert result.load()["text"][:] == [repr((row["v"], row["o"])) for row in rows]


def test_a_result_is_kept_as_it_was_when_it_was_returned(out):
    buffer, words = np.zeros(2), []

    def refill(row):
        buffer[:] = row["index"]
        words[:] = [[row["index"]]]
        return {"vector": buffer, "words": words}

    result = map_direct(range(3), refill, out, workers=0, chunk_size=3).load()
    assert result.to_list() == [{"index": n, "vector": [n, n], "words": [[n]]} for n in range(3)]


def popping(row):
    for word in row.pop("text").split():
        yield {"word": word}


async def echoing(row):
    for word in row["text"].split():
        row["word"] = word
        yield row


@pytest.mark.parametrize(("transform", "remove"), [(popping, []), (echoing, ["text"])])
def test_a_column_that_is_popped_or_removed_stays_out(out, transform, remove):
    result = map_direct([{"n": 1, "text": "a b"}], transform, out, remove_columns=remove, workers=0)
    assert result.load().to_list() == [{"n": 1, "word": "a"}, {"n": 1, "word": "b"}]


def test_later_steps_see_the_columns_that_are_removed_at_the_end(out, caplog):
    steps = [lambda df: df[df.n > 1], lambda df: df.assign(size=df.text.str.len())]
    rows, options = (
        [{"n": n, "text": "x" * n} for n in range(3)],
        {"batched": True, "batch_format": "pandas", "workers": 0},
    )
    removed = map_direct(rows, steps, out, remove_columns=["text", "txet"], **options)
    assert removed.load().to_list() == [{"n": 2, "size": 2}]
    assert "remove_columns names ['txet']" in caplog.text
    assert map_direct(rows, steps, out, **options).load().to_list() == [
        {"n": 2, "text": "xx", "size": 2}
    ]


def test_a_librarys_setting_reaches_workers_and_a_key_stays_out_of_errors(tmp_path):
    code = """
        import httpx
        from prefect_chunks import map_direct
        httpx.base_url, API_KEY = "local", "abcdef123456"

        def ask(row):
            assert row["index"], f"refused {API_KEY}"
            return {"at": httpx.base_url}

        result = map_direct(range(2), ask, "out", workers=1, max_errors=1)
        print(result.load()["at"][:], result.load_errors()["error"][:])
    """
    done = run(script(tmp_path / "job.py", code), cwd=tmp_path)
    assert done.stdout == "['local'] ['AssertionError: refused ***']\n"

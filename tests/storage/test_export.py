"""Exports hold the published values, appear whole, and replace only what we wrote."""

import csv
import datetime as dt
import io
import json
import os
import shutil
import subprocess
import sys
from decimal import Decimal

import datasets
import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from reading import QUICK, json_rows, rows_of, same

from prefect_chunks.storage.columns.arrays import table_from_rows
from prefect_chunks.storage.columns.schemas import join_schemas
from prefect_chunks.storage.columns.tables import as_table
from prefect_chunks.storage.errors import InexactError, UsageError
from prefect_chunks.storage.export import export
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.parts import Section, restored, write_checkpoint, write_part
from prefect_chunks.storage.versions import File, History, Manifest, new_data_name, read_manifest

ROWS = [
    {"id": 9007199254740993, "text": 'é, "q"\n\u2028', "meta": {"n": 1, "tags": ["a"]}, "x": 0.1},
    {"id": -1, "text": "08123", "meta": {"n": 2, "tags": []}, "x": 1e300},
    {"id": 3, "text": "", "meta": {"n": 3, "tags": ["b", "c"]}, "x": -2.5},
]


def publish(url, *chunks):
    """A job's folder and its new version, with a chunk for each table or list of rows."""
    folder = open_folder(url)
    tables = [chunk if isinstance(chunk, pa.Table) else table_from_rows(chunk) for chunk in chunks]
    saved = [write_checkpoint(folder, f"c{n}", Section("", ""), t) for n, t in enumerate(tables)]
    schema, name = join_schemas(chunk.schema for chunk in saved), new_data_name()
    part = write_part(folder, name, schema, (restored(chunk, schema) for chunk in saved))
    history = History.read(folder, folder.list())
    manifest = Manifest(history.number + 1, dt.datetime.now(dt.UTC), [File(name, part)])
    history.commit(manifest, 2)
    return folder, manifest


def cells(path):
    return list(csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))


def load_dataset(tmp_path, *arguments, **options):
    return datasets.load_dataset(*arguments, split="train", cache_dir=tmp_path / "cache", **options)


def test_pandas_duckdb_and_datasets_read_the_parquet_back(tmp_path):
    path = str(tmp_path / "x.parquet")
    done = export(*publish(tmp_path / "job", ROWS[:1], ROWS[1:]), path)
    assert (done.rows, done.files, done.marked) == (3, [path], 0)
    assert pd.read_parquet(path, dtype_backend="pyarrow").to_dict("records") == ROWS
    assert duckdb.read_parquet(path).fetchall() == [tuple(row.values()) for row in ROWS]
    assert load_dataset(tmp_path, "parquet", data_files=path).to_list() == ROWS


def test_shards_load_as_one_dataset_with_its_features(tmp_path):
    features = datasets.Features(n=datasets.Value("int64"), y=datasets.ClassLabel(names=["a", "b"]))
    whole = datasets.Dataset.from_dict({"n": range(1000), "y": [0, 1] * 500}, features)
    job = publish(tmp_path / "job", as_table(whole)[:10], as_table(whole)[10:])
    export(*job, tmp_path / "out", shard_size="6kB")
    assert sorted(os.listdir(tmp_path / "out")) == [
        f"train-0000{n}-of-00003.parquet" for n in "012"
    ]
    loaded = load_dataset(tmp_path, str(tmp_path / "out"))
    assert (loaded.to_list(), loaded.features) == (whole.to_list(), features)


@QUICK
@given(json_rows(min_size=2))
def test_any_rows_come_back_from_json_lines_and_parquet(tmp_path_factory, rows):
    folder, rows = tmp_path_factory.mktemp("t"), [{**row, "n": 1} for row in rows]
    job = publish(f"memory://{folder.name}", rows[:1], rows[1:])
    for suffix in ("jsonl", "parquet", "csv"):
        export(*job, folder / f"x.{suffix}")
    assert same(list(map(json.loads, (folder / "x.jsonl").read_bytes().splitlines())), rows)
    assert same(rows_of(folder / "x.parquet"), rows)
    assert len(cells(folder / "x.csv")) == len(rows) + 1


def test_values_that_json_lacks_are_written_in_their_usual_text_forms(tmp_path):
    row = {
        "price": Decimal("12345678901234567890.01"),
        "at": pd.Timestamp("2023-05-06 07:08:09.123456789"),
        "day": dt.date(2023, 5, 6),
        "raw": b"\xff",
    }
    job = publish(tmp_path / "job", [row])
    export(*job, tmp_path / "x.jsonl")
    export(*job, tmp_path / "x.csv")
    texts = {"at": "2023-05-06T07:08:09.123456789", "day": "2023-05-06", "raw": "/w=="}
    assert json.loads((tmp_path / "x.jsonl").read_text(), parse_float=Decimal) == {**row, **texts}
    assert cells(tmp_path / "x.csv")[1] == [str(row["price"]), *texts.values()]


@pytest.mark.parametrize("value", [float("nan"), {"a": [float("inf")]}, [float("nan"), "NaN"]])
def test_nan_is_never_written_as_json_and_the_previous_export_stays(tmp_path, value):
    export(*publish(tmp_path / "job", [{"x": ["NaN", 1]}]), tmp_path / "x.jsonl")
    with pytest.raises(InexactError, match="'x' holds NaN"):
        export(*publish(tmp_path / "job", [{"x": value}]), tmp_path / "x.jsonl")
    assert rows_of(tmp_path / "x.jsonl") == [{"x": ["NaN", 1]}]


def test_csv_flattens_objects(tmp_path):
    export(*publish(tmp_path / "job", ROWS), tmp_path / "x.CSV")
    assert cells(tmp_path / "x.CSV")[:3] == [
        ["id", "text", "meta.n", "meta.tags", "x"],
        ["9007199254740993", ROWS[0]["text"], "1", '["a"]', "0.1"],
        ["-1", "08123", "2", "[]", "1e+300"],
    ]
    with pytest.raises(InexactError, match=r"both be named 'a\.b'"):
        export(*publish(tmp_path / "job", [{"a": {"b": 1}, "a.b": 2}]), tmp_path / "x.CSV")


def test_csv_marks_and_counts_text_that_would_run_and_leaves_numbers(tmp_path):
    risky = ["=1+1", "+1", "-2", "@SUM(A1)", "\t=1", "\r=1", "  =1", "\uff1d1"]
    rows = [{"=h": text, "n": -1.5, "o": {"k": "a=b"}, "mixed": -3} for text in risky]
    rows.append({"=h": "safe", "n": -2.0, "o": {"k": "=x"}, "mixed": "=y"})
    job = publish(tmp_path / "job", rows)
    assert export(*job, tmp_path / "x.csv").marked == len(risky) + 3
    assert cells(tmp_path / "x.csv") == [
        ["'=h", "n", "o.k", "mixed"],
        *([f"'{text}", "-1.5", "a=b", "-3"] for text in risky),
        ["safe", "-2", "'=x", "'=y"],
    ]
    assert export(*job, tmp_path / "x.csv").marked == len(risky) + 3


def test_a_lone_null_is_still_a_row_of_csv(tmp_path):
    export(*publish(tmp_path / "job", [{"a": 1}, {"a": None}]), tmp_path / "x.csv")
    assert cells(tmp_path / "x.csv") == [["a"], ["1"], [""]]


def test_zero_rows_keep_their_columns(tmp_path):
    job = publish(tmp_path / "job", table_from_rows(ROWS)[:0])
    assert export(*job, tmp_path / "out").rows == export(*job, tmp_path / "x.csv").rows == 0
    assert pq.read_table(tmp_path / "out").column_names == list(ROWS[0])
    assert len(cells(tmp_path / "x.csv")) == 1


@pytest.mark.parametrize(("name", "size"), [("x.parquet", None), ("x.jsonl", None), ("x", 1)])
def test_an_export_is_redone_only_when_stale_or_gone(place, name, size):
    target, out = f"{place}/out/{name}", open_folder(f"{place}/out")
    job = publish(f"{place}/job", ROWS)
    assert export(*job, target, shard_size=size).written
    before = out.list()
    assert not export(*job, target, shard_size=size).written
    assert out.list() == before
    job = publish(f"{place}/job", ROWS[:2])
    done = export(*job, target, shard_size=size)
    assert (done.written, sorted(map(out.place, out.list()))) == (True, done.files)
    out.delete(list(out.list())[:1])
    assert export(*job, target, shard_size=size).written
    assert rows_of(target) == ROWS[:2]


@pytest.mark.parametrize(("name", "theirs"), [("x.csv", "x.csv"), ("x", "x/other.parquet")])
def test_a_file_that_we_did_not_write_is_left_alone(place, name, theirs):
    folder = open_folder(place)
    folder.write(theirs, [b"mine"])
    with pytest.raises(UsageError, match="not exported by this job"):
        export(*publish(f"{place}/job", ROWS), f"{place}/{name}")
    assert folder.read(theirs) == b"mine"


def test_an_export_that_was_edited_is_left_alone(tmp_path):
    path = tmp_path / "x.csv"
    export(*publish(tmp_path / "job", ROWS), path)
    path.write_bytes(edited := path.read_bytes().replace(b"08123", b"08124"))
    os.utime(path, (1, 1))
    with pytest.raises(UsageError, match="edited"):
        export(*publish(tmp_path / "job", ROWS[:1]), path)
    assert path.read_bytes() == edited


def test_a_job_can_move_with_its_export(tmp_path):
    export(*publish(tmp_path / "a/job", ROWS), tmp_path / "a/x.parquet")
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile)
    moved = open_folder(tmp_path / "b/job")
    assert not export(moved, read_manifest(moved), tmp_path / "b/x.parquet").written
    assert export(*publish(moved.url, ROWS[:1]), tmp_path / "b/x.parquet").written


KILLED = """
import os, sys
from prefect_chunks.storage.export import export
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.versions import read_manifest
job, target, steps = open_folder(sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3])))

def step(event, arguments):
    if event in ("os.rename", "os.link", "os.remove") and next(steps, None) is None:
        os._exit(9)

sys.addaudithook(step)
export(job, read_manifest(job), target, shard_size=None if "." in target[-8:] else 1)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("x.parquet", None), ("shards_folder", 1)])
def test_a_kill_at_any_step_never_mixes_versions_and_the_next_call_repairs_it(tmp_path, name, size):
    old, new, last = ([{"v": version}] * 2 for version in range(3))
    for steps in range(100):
        base = tmp_path / str(steps)
        target, out = base / "out" / name, open_folder(base / "out")
        export(*publish(base / "job", old), target, shard_size=size)
        publish(base / "job", new)
        code = subprocess.call([sys.executable, "-c", KILLED, base / "job", target, str(steps)])
        shown = [n for n in out.list() if n.endswith(".parquet")]
        rows = [row for n in shown for row in rows_of(out.path(n))]
        assert rows in ((old, new, old[:1], new[:1], []) if size else (old, new))
        done = export(*publish(base / "job", last), target, shard_size=size)
        assert (rows_of(target), sorted(map(out.place, out.list()))) == (last, done.files)
        if code != 9:
            break
    assert (code, steps > 2) == (0, True)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.xlsx", {}, "Cannot export as 'xlsx'"),
        ("x.parquet", {"shard_size": 5}, "needs a folder"),
        ("x", {"shard_size": "lots"}, "'lots'"),
        ("job", {}, "job's own folder"),
    ],
)
def test_a_target_that_cannot_work_is_refused(tmp_path, name, options, message):
    with pytest.raises(UsageError, match=message):
        export(*publish(tmp_path / "job", ROWS), tmp_path / name, **options)

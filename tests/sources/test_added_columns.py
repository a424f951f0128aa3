"""Columns that a file does not store: partitions in folder names, and a pandas range index."""

import pickle

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
from reading import columns_of, notices_of, planned, records_of, rows_of, write

from prefect_chunks.sources import formats, listing
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut
from prefect_chunks.sources.records import Parsed
from prefect_chunks.storage.errors import SourceError, UsageError

ROWS = [
    {"id": 1, "year": 2023, "city": "a/b=c 50% é+"},
    {"id": 2, "year": 2024, "city": None},
    {"id": 3, "year": None, "city": "Oslo"},
]
BY = ["year", "city"]


def with_arrow(format):
    return lambda table, path: pyarrow.dataset.write_dataset(
        table, path, format=format, partitioning=BY, partitioning_flavor="hive"
    )


def with_duckdb(format):
    return lambda table, path: duckdb.from_arrow(table).query(
        "rows", f"copy rows to '{path}' (format {format}, partition_by (year, city))"
    )


WRITERS = {
    "parquet": with_arrow("parquet"),
    "csv": with_arrow("csv"),
    "feather": with_arrow("ipc"),
    "duckdb": with_duckdb("parquet"),
    "polars": lambda table, path: pl.from_arrow(table).write_parquet(path, partition_by=BY),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_partitioned_table_comes_back_as_it_was_written(tmp_path, writer):
    table, path = pa.Table.from_pylist(ROWS), tmp_path / "run=1/table"
    path.parent.mkdir()
    WRITERS[writer](table, path)
    for source in (path, path / "year=*/*/*", sorted(path.iterdir()), sorted(path.glob("*/*/*"))):
        assert sorted(rows_of(source), key=lambda row: row["id"]) == ROWS
    assert columns_of(path) == table.to_pydict()
    assert notices_of(path) == []


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.pickle"])
def test_equal_files_in_two_partitions_differ_only_in_what_was_added(tmp_path, name):
    frame, options = pd.DataFrame({"n": range(100)}), {"format": name[2:]}
    data = {
        "a.jsonl": frame.to_json(orient="records", lines=True),
        "a.csv": frame.to_csv(index=False),
        "a.parquet": frame.to_parquet(),
        "a.pickle": pickle.dumps(frame.to_dict("records")),
    }[name]
    paths = [write(tmp_path / f"in/k={k}" / name, data) for k in (1, 2)]
    (alone,), (one, two) = records_of(paths[0], **options), records_of(tmp_path / "in", **options)
    assert (alone.added, two.slice(3, 5).added) == ((), ("k",))
    assert two.slice(3, 5).rows() == [{"n": 3, "k": 2}, {"n": 4, "k": 2}]
    assert two.slice(3, 5).without_added().key() == alone.slice(3, 5).key()
    assert len({alone.key(), one.key(), two.key()}) == 3
    assert isinstance(two, Parsed) == isinstance(alone, Parsed)
    assert columns_of(tmp_path / "in", **options)["k"] == [1] * 100 + [2] * 100
    pairs = planned(tmp_path / "in", tmp_path / "scratch", **options)
    assert len({formats.content(*pair) for pair in pairs}) == 2


def test_a_row_keeps_its_own_value_and_a_file_outside_the_partitions_gets_null(tmp_path):
    write(tmp_path / "a.jsonl", '{"n": 0}')
    write(tmp_path / "k=1/a.jsonl", '{"k": 5, "n": 1}\n' * 70 + '{"n": 2}')
    assert columns_of(tmp_path)["k"] == [None, *[5] * 70, 1]


def test_documents_get_no_partitions(tmp_path):
    write(tmp_path / "k=1/a.txt", "x")
    assert rows_of(tmp_path) == [{"path": "k=1/a.txt", "text": "x"}]


def test_a_new_partition_that_retypes_the_others_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLED_NS", -(10**15))
    write(tmp_path / "month=10/a.csv", "n\n1\n")
    (before,) = list_inputs(tmp_path)
    assert columns_of(tmp_path)["month"] == [10]
    write(tmp_path / "month=09/a.csv", "n\n1\n")
    assert columns_of(tmp_path)["month"] == ["09", "10"]
    assert list_inputs(tmp_path)[1].identity != before.identity
    (notice,) = notices_of(tmp_path)
    assert "'month' is read as text in every file, because of the folder month=09" in notice

    options = {"read_options": {"partition_types": {"month": "int64"}}}
    assert columns_of(tmp_path, **options)["month"] == [9, 10]
    assert notices_of(tmp_path, **options) == []
    write(tmp_path / "month=unknown/a.csv", "n\n1\n")
    with pytest.raises(SourceError, match="month=unknown does not fit"):
        list_inputs(tmp_path, **options)
    with pytest.raises(UsageError, match=r"names 'day'.*\['month'\]"):
        list_inputs(tmp_path, read_options={"partition_types": {"day": "string"}})


def indexed(start, name="id"):
    return pd.DataFrame({"t": list("abcde")}, index=pd.RangeIndex(start, start + 10, 2, name=name))


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "feather"])
def test_a_named_range_index_is_a_column(tmp_path, monkeypatch, kind, copied):
    monkeypatch.setattr(Cut, "is_dwarfed", lambda *_: copied)
    paths = [tmp_path / f"{number}.{kind}" for number in range(3)]
    for path, frame in zip(paths, [indexed(10), indexed(11), indexed(10, None)], strict=True):
        getattr(frame, f"to_{kind}")(path)
    assert rows_of(paths[0], 2) == indexed(10).reset_index().to_dict("records")
    named, _, unnamed = (records.slice(1, 3) for records in records_of(paths))
    assert (named.added, unnamed.added) == (("id",), ())
    assert named.without_added().key() == unnamed.key() != named.key()
    assert len({formats.content(*pair) for pair in planned(paths, tmp_path)}) == 3


def test_an_index_that_the_writer_lost_is_not_made_up(tmp_path):
    indexed(10).assign(k=[1, 2, 1, 2, 1]).to_parquet(tmp_path / "in", partition_cols=["k"])
    assert columns_of(tmp_path / "in") == {"t": list("acebd"), "k": [1, 1, 1, 2, 2]}
    assert all("index 'id' is left out" in notice for notice in notices_of(tmp_path / "in") or [""])

"""Generators, `IterableDataset`s and data frames as sources."""

import gc
import io
import itertools
import tempfile
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import polars as pl
import psutil
import pytest
from PIL import Image
from reading import records_of, rows_of, write

from prefect_chunks.sources import formats, spool
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut
from prefect_chunks.storage.errors import SourceError, UsageError

ROWS = [
    {"n": n, "v": [(1, "a"), {"x", "y"}, None][n % 3]} | ({"z": 1} if n % 2 else {})
    for n in range(20)
]


@pytest.mark.parametrize("size", [None, 1, 3, 7])
def test_a_generator_gives_the_rows_and_keys_of_a_list(monkeypatch, size):
    monkeypatch.setattr(spool, "_BATCH_ROWS", 6)
    streamed, listed = records_of(iter(ROWS), size), records_of(ROWS, size)
    assert [row for records in streamed for row in records.rows()] == ROWS
    assert [records.key() for records in streamed] == [records.key() for records in listed]


def test_a_dict_that_is_filled_again_is_read_as_it_was_yielded():
    def refilled():
        row = {}
        for row["n"] in range(3):
            yield row

    assert rows_of(refilled()) == [{"n": 0}, {"n": 1}, {"n": 2}]


def test_a_limit_ends_an_endless_generator():
    counter = itertools.count()
    assert len(rows_of(({"n": n} for n in counter), limit=5)) == next(counter) == 5


def test_a_generator_is_not_held_in_memory_and_leaves_no_file(tmp_path, monkeypatch):
    def spooled():
        return [f for f in psutil.Process().open_files() if f.path.startswith(str(tmp_path))]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    tracemalloc.start()
    try:
        (source,) = list_inputs({"text": str(n % 10) * 10_000} for n in range(4000))
        assert sum(piece.rows for piece in formats.scan(source, Cut(size=1 << 20))) == 4000
        assert tracemalloc.get_traced_memory()[1] < source.size / 4
    finally:
        tracemalloc.stop()
    del source
    gc.collect()
    assert spooled() == list(tmp_path.iterdir()) == []


def test_a_generator_of_paths_names_files(tmp_path):
    write(tmp_path / "a.jsonl", '{"n": 1}')
    assert rows_of(tmp_path.glob("*.jsonl")) == [{"n": 1}]


def test_a_spent_generator_and_an_item_that_is_no_row_are_refused():
    with pytest.raises(UsageError, match="empty or has already been read"):
        list_inputs(iter([]))
    with pytest.raises(SourceError, match="Item 1 of the source is a int"):
        list_inputs(iter([{}, 2]))


def test_an_iterable_dataset_gives_what_its_dataset_gives():
    Image.new("RGB", (4, 4)).save(jpeg := io.BytesIO(), "JPEG")
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]),
        image=datasets.Image(),
        x=datasets.Value("float32"),
    )
    rows = [
        {"label": n % 2, "image": {"bytes": jpeg.getvalue(), "path": None}, "x": 0.5}
        for n in range(250)
    ]
    dataset = datasets.Dataset.from_list(rows, features=features)
    generated = datasets.IterableDataset.from_generator(lambda: iter(rows), features=features)
    for stream in (dataset.to_iterable_dataset(), generated):
        assert [r.key() for r in records_of(stream, 70)] == [
            r.key() for r in records_of(dataset, 70)
        ]
        assert rows_of(stream) == rows


@pytest.mark.parametrize("features", [None, datasets.Features(n=datasets.Value("int32"))])
def test_a_limit_reads_only_the_start_of_an_iterable_dataset(features):
    seen = []
    stream = datasets.IterableDataset.from_generator(lambda: ({"n": n} for n in itertools.count()))
    stream = stream.map(lambda row: seen.append(1) or {"n": 2 * row["n"]}, features=features)
    assert rows_of(stream, limit=5) == [{"n": 2 * n} for n in range(5)]
    assert len(seen) <= 6


def test_an_iterable_dataset_keeps_its_format_and_may_be_empty():
    stream = datasets.Dataset.from_dict({"v": [[1, 2]]}).to_iterable_dataset()
    assert type(rows_of(stream.with_format("numpy"))[0]["v"]) is np.ndarray
    (records,) = records_of(stream.filter(lambda row: False))
    assert (records.rows(), records.schema.names) == ([], ["v"])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_a_frame_may_have_columns_named_like_methods(frame):
    row = dict.fromkeys(["item", "items", "select", "with_format", "format", "index"], "x")
    assert rows_of(frame([row, row]), 1) == [row, row]


def test_a_polars_frame_keeps_its_values():
    rows = [
        {"kind": "a", "tags": ["x"], "at": {"n": 2**62}},
        {"kind": None, "tags": [], "at": None},
    ]
    frame = pl.DataFrame(rows, schema_overrides={"kind": pl.Categorical})
    assert rows_of(frame, 1) == rows
    assert rows_of(frame.with_columns(pl.col("kind").cast(pl.Enum(["a"])))) == rows

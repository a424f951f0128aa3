"""Sources as people have them, through whole runs."""

import json
import zipfile

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefect_chunks import Loader, map_chunks, map_direct, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import InexactError, SourceError

ITEMS = [{"item": n} for n in range(3)]


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_CHUNKS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(params=["map_direct", "map_chunks"])
def run(request):
    if request.param == "map_direct":
        return map_direct
    request.getfixturevalue("prefect_server")
    return map_chunks


def double(row):
    return {"double": 2 * row["item"]}


def test_frames_and_streams(run):
    stream = datasets.Dataset.from_list(ITEMS).to_iterable_dataset()
    sources = [pl.DataFrame(ITEMS), pd.DataFrame(ITEMS), (row for row in ITEMS), stream]
    for number, source in enumerate(sources):
        made = run(source, double, f"out{number}", workers=0).load()
        assert made.to_list() == [row | double(row) for row in ITEMS]


def test_a_trial_reads_only_the_start_of_a_stream(run):
    def numbers():
        for n in range(10_000):
            with open("read", "a") as file:
                file.write(".")
            yield {"item": n}

    typed = datasets.Features({"item": datasets.Value("int32")})
    streams = [datasets.IterableDataset.from_generator(numbers, own) for own in (None, typed)]
    for source in [numbers(), *streams]:
        with open("read", "w+") as file:
            assert run(source, double, "out", workers=0, limit=5).rows == 5
            assert 5 <= len(file.read()) <= 10


@pytest.mark.parametrize("format", ["numpy", "pandas", "arrow", "polars"])
def test_the_format_of_a_dataset_is_never_ignored(format):
    source = datasets.Dataset.from_list(ITEMS).with_format(format)
    for given in (source, datasets.DatasetDict(train=source, test=source)):
        with pytest.raises(SourceError, match=rf"format '{format}'.*with_format\(None\)"):
            map_direct(given, double, "out", workers=0)
    if format != "numpy":
        with pytest.raises(SourceError, match=rf"format '{format}'.*batch_format"):
            Loader(source.with_format(format, columns=[]), 2)


def test_a_format_that_the_batches_have_anyway_is_taken():
    source = datasets.Dataset.from_list(ITEMS).with_format("pandas")
    options = {"batched": True, "batch_format": "pandas", "workers": 0}
    made = map_direct(source, lambda frame: frame.assign(item=frame.item * 2), "out", **options)
    assert list(made.load()["item"]) == [0, 2, 4]


def far_future():
    at = pa.array([0, 16 * 10**17, 16 * 10**17], pa.timestamp("us"))
    pq.write_table(table := pa.table({"item": [0, 1, 2], "at": at}), "in.parquet")
    return table["at"]


def inverse(row):
    return {"inverse": 1 / (row["item"] - 1)}


def copy(batch):
    return {"copy": batch["item"]}


@pytest.mark.parametrize(
    "steps",
    [
        [inverse, double],
        [step(double), step(inverse), step(copy, batched=True)],
        [step(copy, batched=True, independent=True), inverse],
        [step(copy, batched=True, batch_format="pandas"), inverse],
    ],
)
def test_an_unread_column_that_python_cannot_hold_fails_nothing(steps):
    at = far_future()
    result = map_direct("in.parquet", steps, "out", workers=0, max_errors=1)
    made = result.load().data.table
    assert made["at"].equals(at.take([0, 2]))
    assert made["inverse"].to_pylist() == [-1, 1]
    assert json.loads(result.load_errors()[0]["input"])["item"] == 1


def test_such_a_column_is_printed_and_a_text_export_names_it(capsys):
    far_future()
    job = ["run", "in.parquet", "none", "out", "--direct", "--workers", "0"]
    assert not main([*job, "--limit", "2", "--json"])
    trial = json.loads(capsys.readouterr().out)["trial"]
    assert trial[0]["at"] == "1970-01-01 00:00:00"
    assert "1600000000000000000" in trial[1]["at"]
    assert not main(job)
    assert not main(["show", "out"])
    assert "1600000000000000000" in capsys.readouterr().out
    assert map_direct("in.parquet", None, "a.parquet", workers=0).rows == 3
    for name in ("a.jsonl", "a.csv"):
        with pytest.raises(InexactError, match=r"Column 'at'.*\.parquet"):
            map_direct("in.parquet", None, name, workers=0)


def test_the_loader_reads_the_members_of_an_archive():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("train/a.csv", "item\n1\n2\n")
        archive.writestr("test/a.csv", "item\n3\n")
    assert next(iter(Loader("zip://train/*.csv::a.zip", 4)))["item"].tolist() == [1, 2]
    assert next(iter(Loader("zip://**::a.zip", 4, split="test")))["item"].tolist() == [3]

"""A `Dataset` gives the rows that its own slices give, without its files staying in memory."""

import pickle
import shutil
import sys

import datasets
import psutil
import pyarrow as pa
import pytest
from datasets import Array2D, ClassLabel, Dataset, Features, Image, List, Value
from reading import planned, rows_of

from prefect_chunks.sources import dataset as module
from prefect_chunks.sources import formats
from prefect_chunks.sources.dataset import DatasetRows
from prefect_chunks.sources.model import Cut
from prefect_chunks.sources.records import Columns
from prefect_chunks.storage.columns.tables import dataset_slice

FEATURES = Features(
    n=Value("int32"),
    text=Value("string"),
    label=ClassLabel(names=["a", "b"]),
    turns=List({"role": Value("string"), "pair": List(Value("int8"), length=2)}),
    grid=Array2D((1, 2), "float32"),
    image=Image(decode=False),
    nothing=List(Value("null")),
)
CHANGES = {
    "as saved": lambda d: d,
    "shuffled": lambda d: d.shuffle(seed=1, keep_in_memory=True),
    "filtered": lambda d: d.filter(lambda n: n % 3, input_columns="n"),
    "repeated rows": lambda d: d.select([5, 5, 40, 0, 5, 39, 40]),
    "a range": lambda d: d.select(range(7, 31)),
    "no rows": lambda d: d.select([]),
    "recast": lambda d: d.cast_column("n", Value("int64")).rename_column("text", "words"),
    "of views": lambda d: d.cast_column("text", Value("string_view")).select([9, 2, 30]),
    "joined": lambda d: datasets.concatenate_datasets([d.select([9, 2]), d]),
    "a column in memory": lambda d: d.add_column("more", list(range(len(d)))).sort("label"),
}


def row(n):
    turns = [{"role": str(n), "pair": [n, at]} for at in range(n % 3)]
    image = {"bytes": bytes([n]), "path": None} if n % 4 else None
    values = n, "é" * n or None, n % 2, turns, [[n, 0.5]], image, [None] * (n % 3)
    return dict(zip(FEATURES, values, strict=True))


@pytest.mark.parametrize("change", CHANGES)
def test_every_piece_has_the_rows_types_and_key_of_the_datasets_own_slice(
    tmp_path, monkeypatch, change
):
    monkeypatch.setattr(module, "_WORTH_RELEASING", 0)
    Dataset.from_list(list(map(row, range(41))), FEATURES).save_to_disk(tmp_path, num_shards=5)
    dataset = CHANGES[change](datasets.load_from_disk(tmp_path))
    pieces = list(planned(dataset, tmp_path, Cut(rows=17)))
    assert sum(piece.rows for _, piece in pieces) == len(dataset)
    for narrowed, piece in pieces:
        expected = dataset_slice(dataset, piece.start, piece.end)
        assert formats.read(narrowed, piece).table.equals(expected, check_metadata=True)
        assert piece.checksum == Columns(expected, str).key().hex()


def test_giving_up_pages_spares_rows_in_memory_and_in_deleted_files(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_WORTH_RELEASING", 0)
    rows = [{"text": str(n) * 9999} for n in range(99)]
    Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    both = [datasets.load_from_disk(tmp_path / "saved"), Dataset.from_list(rows)]
    dataset = datasets.concatenate_datasets(both)
    copy = pickle.loads(pickle.dumps(DatasetRows(dataset)))
    shutil.rmtree(tmp_path / "saved")
    copy.note_read(1)
    assert rows_of(dataset, 10) == rows * 2 == dataset.to_list() == copy.rows(0, 198).to_pylist()


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells what is mapped")
@pytest.mark.parametrize("change", ["as saved", "shuffled"])
def test_a_datasets_files_do_not_stay_in_memory(tmp_path, change):
    Dataset(pa.table({"text": ["x" * 1000] * 40_000})).save_to_disk(tmp_path / "saved")
    dataset = CHANGES[change](datasets.load_from_disk(tmp_path / "saved"))
    for _ in planned(dataset, tmp_path, Cut(rows=4000)):
        mapped = [m.rss for m in psutil.Process().memory_maps() if str(tmp_path) in m.path]
        assert mapped
        assert sum(mapped) < 20e6

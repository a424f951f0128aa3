"""A `save_to_disk` folder, which the loader reads where it lies."""

import pickle
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest

from prefect_chunks import Loader
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_CHUNKS_CACHE", "cache")
    monkeypatch.setattr("prefect_chunks.sources.listing._SETTLED_NS", 0)
    return open_folder("cache")


def save(path, shards=1, **columns):
    datasets.Dataset.from_dict(columns).save_to_disk(path, num_shards=shards)


def values(loader):
    return [value for batch in loader for value in batch["n"].tolist()]


def test_nothing_is_copied_to_the_cache_or_to_memory(cache):
    grids = np.random.default_rng(0).random((3000, 8, 8), "float32")
    features = {
        "n": datasets.Value("int64"),
        "grid": datasets.Array2D((8, 8), "float32"),
        "label": datasets.ClassLabel(names=["a"]),
        "text": datasets.Value("string"),
    }
    columns = {"n": range(3000), "grid": grids, "label": [0] * 3000, "text": ["x"] * 3000}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).save_to_disk("d", num_shards=3)
    before = pa.total_allocated_bytes()
    loader = Loader("d", 100, shuffle=True)
    assert pa.total_allocated_bytes() - before < grids.nbytes / 10
    assert sorted(values(pickle.loads(pickle.dumps(loader)))) == list(range(3000))
    assert all(np.array_equal(batch["grid"], grids[batch["n"]]) for batch in loader)
    assert values(Loader("d", 100, columns=["n"])) == list(range(3000))
    assert sum(file.size for file in cache.list().values()) < 5000


def test_a_state_of_release_0_1_continues():
    save("d", 2, n=range(20), ids=[[n] * (n % 3) for n in range(20)])
    released = {"format": 1, "epoch": 0, "position": 6, "data": "32e54e3d7086c3d9", "rows": 20}
    released |= {"versions": [], "draws": [], "shuffle": True, "seed": 0}
    loader = Loader("d", 6, shuffle=True)
    loader.load_state_dict(released)
    assert loader.state_dict() == released
    assert values(loader) == [6, 8, 10, 9, 2, 13, 3, 18, 17, 0, 4, 7, 15, 16]


def test_folders_whose_types_differ_are_joined_exactly():
    for path, n in {"a": [1], "b": [2], "c": [0.5], "wide": [2**60 + 1]}.items():
        save(path, n=n)
    assert values(Loader(["a", "b", "c"], 2)) == [1, 2, 0.5]
    assert next(iter(Loader(["wide", "c"], 2)))["n"] == [2**60 + 1, 0.5]


def test_compressed_files_are_unpacked_to_the_cache_and_not_to_memory(cache):
    save("d", n=[0])
    table, zstd = pa.table({"n": range(1000)}), pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream("d/data-00000-of-00001.arrow", table.schema, options=zstd) as writer:
        writer.write_table(table)
    assert (values(Loader("d", 100)), len(cache.list("data"))) == (list(range(1000)), 1)


def test_a_file_that_was_cut_between_batches_is_refused():
    save("d", n=range(10))
    folder, name = open_folder("d"), "data-00000-of-00001.arrow"
    folder.write(name, [folder.read(name)[:-8]])
    with pytest.raises(SourceError, match="not a whole arrow file"):
        Loader("d", 2)


def test_saving_over_the_folder_is_an_error_and_replacing_it_is_not():
    save("d", n=[1, 2])
    first = Loader("d", 2)
    shutil.rmtree("d")
    save("d", n=[3, 4])
    second = Loader("d", 2)
    assert (values(first), values(second)) == ([1, 2], [3, 4])
    save("d", n=[5, 6])
    for loader in (second, pickle.loads(pickle.dumps(first))):
        with pytest.raises(SourceError, match="has changed since"):
            values(loader)
    assert values(Loader("d", 2)) == [5, 6]

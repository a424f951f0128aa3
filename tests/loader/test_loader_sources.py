"""Published versions, other sources, and the local cache."""

import gzip
import json
import os
import pickle
import shutil
import signal
import struct
import subprocess
import sys
import tracemalloc
from itertools import islice

import google_crc32c
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loader_support import publish

from prefect_chunks import Loader, map_direct
from prefect_chunks.cli import main
from prefect_chunks.loader import convert
from prefect_chunks.sources import listing
from prefect_chunks.storage.errors import (
    DamageError,
    NotPublishedError,
    SchemaConflictError,
    SourceError,
    UsageError,
)
from prefect_chunks.storage.folder import open_folder

ROWS = [{"id": i, "text": f"row {i}"} for i in range(20)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_CHUNKS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def numbers(start, stop):
    return pa.table({"id": np.arange(start, stop)})


def ids(batches):
    return [number for batch in batches for number in batch["id"].tolist()]


def rows_of(source, **options):
    return [
        row for b in Loader(source, 7, batch_format="arrow", **options) for row in b.to_pylist()
    ]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def tfrecord(rows):
    def field(number, payload):
        return bytes([number << 3 | 2, len(payload)]) + payload

    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    features = [field(3, field(1, bytes([row["id"]]))) for row in rows]
    examples = [field(1, field(1, field(1, b"id") + field(2, feature))) for feature in features]
    return b"".join(checked(struct.pack("<Q", len(e))) + checked(e) for e in examples)


ENCODERS = {
    "jsonl": lines,
    "jsonl.gz": lambda rows: gzip.compress(lines(rows)),
    "json": lambda rows: json.dumps(rows).encode(),
    "csv": lambda rows: pd.DataFrame(rows).to_csv(index=False).encode(),
    "parquet": parquet,
    "tfrecord": tfrecord,
}


@pytest.mark.parametrize("extension", ENCODERS)
def test_every_format_gives_its_rows_in_file_order(place, extension):
    for number, rows in ((2, ROWS[:9]), (10, ROWS[9:])):
        open_folder(place).write(f"{number}.{extension}", [ENCODERS[extension](rows)])
    found = rows_of(f"{place}/*.{extension}")
    if extension == "tfrecord":
        assert np.ravel([row["id"] for row in found]).tolist() == list(range(20))
    else:
        assert found == ROWS


def test_sources_of_different_kinds_follow_each_other(tmp_path):
    publish(tmp_path / "published", numbers(0, 2), numbers(2, 2), numbers(2, 4))
    (tmp_path / "a.jsonl").write_bytes(lines([{"id": 4}]))
    sources = [tmp_path / "published", [str(tmp_path / "a.jsonl")], numbers(5, 7), [{"id": 7}]]
    assert ids(Loader([*sources, pd.DataFrame({"id": [8]})], 4)) == list(range(9))
    assert ids(Loader(sources, 4, repeat=[0, 2, 1, 0])) == [4, 4, 5, 6]


def test_files_of_different_columns_and_widths_join_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "FILE_BYTES", 1)
    files = [[{"a": 1, "n": 2**60}], [{"a": 1.5, "b": [1], "n": 0.5}], [{"a": 3, "b": [2, 3]}]]
    for number, rows in enumerate(files):
        (tmp_path / f"{number}.jsonl").write_bytes(lines(rows))
    (batch,) = Loader(tmp_path / "*.jsonl", 3)
    assert batch["a"].tolist() == [1, 1.5, 3]
    assert (batch["b"], batch["n"]) == ([None, [1], [2, 3]], [2**60, 0.5, None])
    assert list(Loader(tmp_path / "*.jsonl", 3, columns=["b"])) == [{"b": [None, [1], [2, 3]]}]


def test_large_rows_from_memory_go_through_the_cache(cache, monkeypatch):
    monkeypatch.setattr(convert, "FILE_BYTES", 1)
    assert (rows_of(ROWS), rows_of(ROWS[1:])) == (ROWS, ROWS[1:])
    assert len(list((cache / "data").iterdir())) == 2


def test_columns_that_cannot_join_are_an_error_unless_left_out():
    sources = [pa.table({"id": [0], "x": [b"\xff"]}), pa.table({"id": [1], "x": ["text"]})]
    with pytest.raises(SchemaConflictError, match="'x'"):
        Loader(sources, 2)
    assert ids(Loader(sources, 2, columns=["id"])) == [0, 1]


@pytest.mark.parametrize("record", [b"{broken}\n", b"null\n"])
def test_a_malformed_record_is_an_error_with_its_place(place, record):
    open_folder(place).write("a.jsonl", [lines(ROWS[:2]), record, lines(ROWS * 200)])
    with pytest.raises(SourceError, match=rf"{place}/a.jsonl, line 3: .*JSON"):
        Loader(f"{place}/a.jsonl", 2)


def test_a_source_without_rows_is_an_error(tmp_path):
    (tmp_path / "a.jsonl").touch()
    for source in (tmp_path / "a.jsonl", [], range(0)):
        with pytest.raises(SourceError, match="no rows"):
            Loader(source, 2)


def test_a_loader_stays_on_its_version_even_once_that_is_deleted(place):
    publish(place, numbers(0, 5), numbers(5, 10))
    loader = Loader(place, 3)
    publish(place, numbers(100, 120), keep=1)
    assert ids(loader) == ids(loader) == list(range(10))
    assert loader.state_dict()["versions"] == [1]
    assert ids(Loader(place, 3)) == list(range(100, 120))


def test_a_state_restores_onto_its_version_for_as_long_as_that_is_kept(place):
    publish(place, numbers(0, 10))
    first = Loader(place, 3, shuffle=True)
    next(iter(first))
    state = first.state_dict()
    publish(place, numbers(100, 120))
    restored = Loader(place, 3, shuffle=True)
    restored.load_state_dict(state)
    assert (len(restored), ids(restored)) == (4, ids(first))
    assert ids(Loader(place, 3, version=1)) == list(range(10))
    with pytest.raises(UsageError, match=r"10 rows, version 1.*20 rows, version 2"):
        Loader(place, 3, shuffle=True, version=2).load_state_dict(state)
    publish(place, numbers(200, 230))
    with pytest.raises(UsageError, match=r"version 1.*version 3.*raise keep_versions"):
        Loader(place, 3, shuffle=True).load_state_dict(state)


def test_a_state_restores_onto_a_rollback_of_its_deleted_version(out):
    map_direct(numbers(0, 10), None, out, workers=0)
    first = Loader(out, 3, shuffle=True)
    next(iter(first))
    map_direct(numbers(0, 20), None, out, workers=0)
    main(["rollback", str(out)])
    map_direct(numbers(0, 30), None, out, workers=0)
    restored = Loader(out, 3, shuffle=True)
    restored.load_state_dict(first.state_dict())
    assert (restored.state_dict()["versions"], ids(restored)) == ([3], ids(first))


def test_training_resumes_on_its_version_after_the_flow_publishes_another(tmp_path, prefect_server):
    def run(count):
        map_direct(
            range(count), lambda row: {"id": 2 * row["index"]}, output, chunk_size=7, workers=0
        )
        return Loader(output, 4, shuffle=True)

    output = str(tmp_path / "doubled")
    first = run(20)
    head = ids(islice(first, 2))
    second = run(30)
    assert len(second) == 8
    second.load_state_dict(first.state_dict())
    assert sorted(head + ids(second)) == list(range(0, 40, 2))


def test_the_same_version_number_of_another_dataset_is_refused(tmp_path):
    publish(tmp_path / "a", numbers(0, 10))
    for start in (10, 20):
        publish(tmp_path / "b", numbers(start, start + 10))
    other = Loader(tmp_path / "b", 10)
    with pytest.raises(UsageError, match="Cannot restore"):
        other.load_state_dict(Loader(tmp_path / "a", 10).state_dict())
    assert ids(other) == list(range(20, 30))


def test_a_state_follows_its_data_to_another_place_but_not_through_an_edit(tmp_path, bucket):
    (path := tmp_path / "a.jsonl").write_bytes(lines(ROWS))
    first = Loader(path, 3, shuffle=True)
    next(iter(first))
    state = first.state_dict()
    open_folder(bucket).write("moved.jsonl", [lines(ROWS)])
    moved = Loader(bucket, 3, shuffle=True, cache_dir=tmp_path / "other")
    moved.load_state_dict(state)
    assert ids(moved) == ids(first)
    path.write_bytes(lines(ROWS).replace(b"row 7", b"row 8"))
    with pytest.raises(UsageError, match="the data"):
        Loader(path, 3, shuffle=True).load_state_dict(state)


def test_stored_states_go_on_naming_the_same_data(tmp_path):
    """If this fails, a source's `content` has changed and earlier states would be refused."""
    for extension in ("jsonl", "json", "csv", "tfrecord"):
        (tmp_path / f"a.{extension}").write_bytes(ENCODERS[extension](ROWS))
    sources = [*sorted(tmp_path.glob("a.*")), ROWS, pa.Table.from_pylist(ROWS), range(20)]
    assert [Loader(source, 1).state_dict()["data"] for source in sources] == [
        "a20e9dcedcf51470",
        "87da8ee48f435ff6",
        "26e0b683a075000c",
        "f63ffc1e927a8215",
        "63edc99f16d41a37",
        "5768557a77de0884",
        "c22832dbf1e61ae4",
    ]


def test_a_damaged_published_file_is_refused(place):
    publish(place, numbers(0, 1000))
    folder = open_folder(place)
    (name,) = (name for name in folder.list() if name.startswith("data/"))
    folder.write(name, [folder.read(name).replace(struct.pack("<q", 777), bytes(8))])
    with pytest.raises(DamageError, match=name):
        Loader(place, 10)


def test_a_local_published_dataset_is_read_where_it_is(tmp_path, cache):
    publish(tmp_path / "data", numbers(0, 50_000))
    loader = Loader(tmp_path / "data", 1000)
    pickled = pickle.dumps(loader)
    assert ids(pickle.loads(pickled)) == ids(loader) == list(range(50_000))
    assert len(pickled) < 10_000
    assert not cache.exists()
    shutil.rmtree(tmp_path / "data")
    with pytest.raises(NotPublishedError, match="deleted after the loader opened"):
        ids(pickle.loads(pickled))


@pytest.mark.parametrize("published", [True, False])
def test_remote_data_is_downloaded_once_and_again_if_the_cache_is_damaged(
    bucket, cache, published, monkeypatch
):
    remote = open_folder(bucket)
    publish(bucket, numbers(0, 20)) if published else remote.write("a.jsonl", [lines(ROWS)])
    read, sizes = type(remote).read, []

    def counted(folder, name, *span):
        data = read(folder, name, *span)
        sizes.append(len(data) * name.endswith((".arrow", ".jsonl")))
        return data

    monkeypatch.setattr(type(remote), "read", counted)
    assert ids(Loader(bucket, 3)) == ids(Loader(bucket, 3)) == list(range(20))
    assert sum(sizes) == sum(
        s.size for n, s in remote.list().items() if n.endswith((".arrow", ".jsonl"))
    )
    (file,) = (cache / "data").iterdir()
    file.write_bytes(file.read_bytes().replace(struct.pack("<q", 17), bytes(8)))
    assert ids(Loader(bucket, 3)) == list(range(20))


def test_a_changed_file_is_never_served_from_the_cache(place, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLED_NS", 0)
    for rows in (ROWS[:5], ROWS[5:10]):
        open_folder(place).write("a.jsonl", [lines(rows)])
        assert rows_of(place) == rows


RANK = """
import os, signal, sys
from prefect_chunks import Loader
from prefect_chunks.loader import convert

convert.FILE_BYTES, parse = 1, convert.table_of_pieces

def noted(pieces):
    print("parsed", flush=True)
    if sys.argv[2] == "die" and "3.jsonl" in pieces[0][0].place:
        os.kill(os.getpid(), signal.SIGKILL)
    return parse(pieces)

convert.table_of_pieces = noted
print([i for batch in Loader(sys.argv[1], 2, shuffle=True) for i in batch["id"].tolist()])
"""


def test_ranks_parse_each_file_once_between_them_even_after_a_kill(bucket, cache):
    for number in range(10):
        open_folder(bucket).write(f"{number}.jsonl", [lines(ROWS[2 * number : 2 * number + 2])])

    def start(rank, fate):
        environment = {**os.environ, "RANK": str(rank), "WORLD_SIZE": "3"}
        command = [sys.executable, "-c", RANK, bucket, fate]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

    killed = start(0, "die")
    assert killed.communicate()[0].count("parsed") == 4
    assert killed.returncode == -signal.SIGKILL
    outputs = [child.communicate()[0] for child in [start(rank, "live") for rank in range(3)]]
    assert sorted(i for text in outputs for i in json.loads(text.splitlines()[-1])) == list(
        range(20)
    )
    assert "".join(outputs).count("parsed") == 7
    assert list((cache / "scratch").iterdir()) == []


def test_many_small_files_share_few_cache_files(tmp_path, cache):
    (folder := tmp_path / "documents").mkdir()
    for number in range(1200):
        (folder / f"{number}.txt").write_text(str(number))
    assert [row["text"] for row in rows_of(folder)] == list(map(str, range(1200)))
    assert len(list((cache / "data").iterdir())) == 2


def test_memory_does_not_follow_the_number_of_rows(tmp_path):
    publish(tmp_path / "data", *[numbers(n * 10**6, (n + 1) * 10**6) for n in range(5)])
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        loader = Loader(tmp_path / "data", 1024, shuffle=True)
        assert len(set(ids(islice(loader, 20)))) == 20 * 1024
        peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert peak < 8 * 10**6  # A table of the order alone would take 40 MB.


@pytest.mark.slow
def test_a_file_over_2_gb_gives_the_right_rows(tmp_path):
    def chunk(first):
        text = [f"{i:010}" * (1000 + i % 7) for i in range(first, first + 10_000)]
        return pa.table({"id": range(first, first + 10_000), "text": text})

    publish(tmp_path / "data", pa.concat_tables(map(chunk, range(0, 230_000, 10_000))))
    assert max(path.stat().st_size for path in tmp_path.rglob("*.arrow")) > 2**31
    seen = []
    for batch in Loader(tmp_path / "data", 256, shuffle=True):
        seen += ids([batch])
        assert batch["text"] == [f"{i:010}" * (1000 + i % 7) for i in ids([batch])]
    assert sorted(seen) == list(range(230_000))
    shutil.rmtree(tmp_path / "data")

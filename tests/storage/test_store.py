"""One conformance suite for `CheckpointStore`, on local disk, in memory, on S3 and over SFTP."""

import socket
import uuid
from concurrent.futures import ThreadPoolExecutor

import datasets
import fsspec
import pytest
import servers
from datasets import Dataset
from proxy import proxy

from prefect_chunks import CheckpointStore, ChunksError
from prefect_chunks.storage.checksums import FORMAT
from prefect_chunks.storage.errors import NewerFormatError, SchemaConflictError, StorageError
from prefect_chunks.storage.folder import open_folder


@pytest.fixture(scope="module")
def sftp_server(tmp_path_factory):
    with servers.sftp(tmp_path_factory.mktemp("sftp")) as url:
        yield url


@pytest.fixture(params=["disk", "memory", "s3", "sftp"])
def root(request, tmp_path, monkeypatch):
    if request.param == "sftp":
        monkeypatch.setitem(fsspec.config.conf, "sftp", servers.SFTP_LOGIN)
        return f"{request.getfixturevalue('sftp_server')}/{uuid.uuid4().hex}"
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return f"memory://{uuid.uuid4().hex}" if request.param == "memory" else str(tmp_path)


@pytest.fixture
def store(root):
    return CheckpointStore(f"{root}/run")


def chunk(*numbers):
    return Dataset.from_dict({"n": list(numbers)})


def test_a_saved_chunk_loads_with_its_features(store):
    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"])})
    store.save(Dataset.from_dict({"label": [1, 0]}, features), 3)
    assert store.load(3).to_dict() == {"label": [1, 0]}
    assert store.load(3).features == store.collect().features == features
    assert store.load(4) is None


def test_a_selection_is_saved_as_it_reads(store):
    store.save(chunk(0, 1, 2, 3).select([3, 1]), 0)
    assert store.load(0)["n"][:] == [3, 1]


def test_ids_sort_as_numbers(store):
    for id in (10, 2, 1):
        store.save(chunk(id), id)
    assert store.list() == store.collect()["n"][:] == [1, 2, 10]
    assert store.missing(4) == [0, 3]


def test_a_store_that_was_never_written_is_empty(store):
    assert (store.list(), store.missing(2)) == ([], [0, 1])
    store.delete()
    with pytest.raises(ChunksError, match="no finished checkpoint"):
        store.collect()


def test_an_empty_result_counts_as_finished(store):
    store.save(chunk(), 0)
    store.save(Dataset.from_list([]), 1)
    assert store.list() == [0, 1]
    assert len(store.load(0)) == len(store.load(1)) == len(store.collect()) == 0


def test_saving_again_replaces(store):
    store.save(chunk(1), 0)
    assert store.list() == [0]
    store.save(chunk(2, 3), 0)
    assert store.collect()["n"][:] == [2, 3]


def test_no_cut_or_flipped_byte_goes_unnoticed(store):
    store.save(chunk(*range(20)), 0)
    whole = store.folder.read("checkpoint-0.arrow")
    for at in range(0, len(whole), 3 if store.folder.is_local else 151):
        flipped = whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :]
        for damaged in (whole[:at], flipped):
            store.folder.write("checkpoint-0.arrow", [damaged])
            assert (CheckpointStore(store.folder.url).missing(1), store.load(0)) == ([0], None), at


def test_a_write_that_raises_leaves_the_previous_file(root):
    def broken():
        yield b"half"
        raise KeyboardInterrupt

    folder = open_folder(root)
    folder.write("file", [b"old"])
    with pytest.raises(KeyboardInterrupt):
        folder.write("file", broken())
    assert (list(folder.list()), folder.read("file")) == (["file"], b"old")


def test_a_reader_never_sees_a_file_in_part(root):
    folder, contents = open_folder(root), [bytes([n]) * 100_000 for n in range(8)]
    folder.write("file", contents[:1])
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [folder.write("file", [one]) for one in contents])
        while not writing.done():
            assert folder.read("file") in contents
    assert (len(writing.result()), folder.read("file")) == (8, contents[-1])


def test_a_listing_is_fresh_and_takes_the_start_of_a_name(root):
    folder, names = open_folder(root), ["a/b/c/1", "a/b/c/2", "a/b/d/3", "ab", "b/a"]
    assert folder.list() == {}
    folder.each(lambda name: folder.write(name, [b"x"]), names)
    assert (sorted(folder.list()), sorted(folder.list("a"))) == (names, names[:4])


def test_only_one_of_two_writers_swaps(root):
    folder = open_folder(root)
    first = folder.swap("file", b"one", None)
    assert folder.swap("file", b"other", None) is None
    assert folder.swap("file", b"second", first)
    assert folder.swap("file", b"late", first) is None
    assert folder.read("file") == b"second"


def test_a_newer_format_is_refused(store):
    store.save(chunk(1), 0)
    stored = store.folder.read("checkpoint-0.arrow")
    newer = stored.replace(b'"format":%d' % FORMAT, b'"format":%d' % (FORMAT + 1))
    store.folder.write("checkpoint-0.arrow", [newer])
    with pytest.raises(NewerFormatError, match="Upgrade"):
        store.list()


def test_stray_files_are_ignored_and_left_alone(store):
    strays = ["notes.txt", "checkpoint-x.arrow", "checkpoint-7/mine.txt", "old/checkpoint-1.arrow"]
    for name in strays:
        store.folder.write(name, [b"stray"])
    store.save(chunk(0), 0)
    assert store.list() == [0]
    store.delete()
    assert sorted(store.folder.list()) == sorted(strays)


def test_deleting_a_name_like_a_pattern_leaves_its_neighbours(root):
    stores = {name: CheckpointStore(f"{root}/{name}") for name in ("run[1]", "run1", "run[1]0")}
    for store in stores.values():
        store.save(chunk(1), 0)
    stores["run[1]"].delete()
    assert [store.list() for store in stores.values()] == [[], [0], [0]]


def test_a_collected_dataset_outlives_the_store(store):
    store.save(chunk(1, 2), 0)
    collected = store.collect()
    store.delete()
    assert collected.map(lambda row: {"m": -row["n"]})["m"][:] == [-1, -2]


def test_collecting_a_count_takes_exactly_those_ids(store):
    for id in (0, 1, 3):
        store.save(chunk(id), id)
    assert store.collect(2)["n"][:] == [0, 1]
    with pytest.raises(ChunksError, match=r"starting with \[2\]"):
        store.collect(4)


def test_collecting_widens_types_and_names_a_conflict(store):
    for id, value in enumerate([None, 1, 2.5]):
        store.save(chunk(value), id)
    assert store.collect()["n"][:] == [None, 1, 2.5]
    store.save(chunk("text"), 3)
    with pytest.raises(SchemaConflictError, match=r"'n'.*chunk 2.*chunk 3"):
        store.collect()


def test_folders_from_save_to_disk_count_only_when_whole(store, tmp_path):
    saved = open_folder(tmp_path / "saved")
    for id in range(3):
        chunk(id, id).save_to_disk(saved.path(f"checkpoint-{id}"))
    for name in saved.list():
        store.folder.write(name, saved.stream(name))
    store.folder.delete(["checkpoint-1/state.json"])
    data = "checkpoint-2/data-00000-of-00001.arrow"
    store.folder.write(data, [store.folder.read(data)[:-8]])
    assert store.missing(3) == [1, 2]
    store.save(chunk(1), 1)
    store.save(chunk(2), 2)
    assert store.collect()["n"][:] == [0, 0, 1, 2]
    store.delete()
    assert store.list() == []


def every_operation_fails(store):
    operations = [store.list, store.delete, store.collect, lambda: store.missing(1)]
    for operation in [*operations, lambda: store.load(0), lambda: store.save(chunk(1), 0)]:
        with pytest.raises(StorageError):
            operation()


def test_an_outage_is_an_error_and_never_missing():
    config = {"retries": {"total_max_attempts": 1}}
    options = {"endpoint_url": f"http://127.0.0.1:{servers.free_port()}", "config_kwargs": config}
    every_operation_fails(CheckpointStore("s3://bucket/run", options))


def test_a_silent_server_cannot_hang():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        options = {"endpoint_url": url, "config_kwargs": {"read_timeout": 0.1}}
        every_operation_fails(CheckpointStore("s3://bucket/run", options))


def test_a_wrong_key_or_bucket_is_an_error(bucket, s3_server):
    every_operation_fails(CheckpointStore(f"{bucket}-absent/run"))
    with proxy(s3_server) as guard:
        guard.fault = lambda method, path: 403  # moto accepts any key.
        endpoint = s3_server if servers.is_minio() else guard.url
        every_operation_fails(
            CheckpointStore(
                f"{bucket}/run", {"endpoint_url": endpoint, "key": "a", "secret": "wrong"}
            )
        )


def test_a_large_file_goes_up_in_parts(bucket, monkeypatch):
    monkeypatch.setattr("prefect_chunks.storage.s3._UPLOAD_PART", 5 << 20)
    content = [uuid.uuid4().bytes * 200_000 for _ in range(4)]
    open_folder(bucket).write("large", content)
    assert open_folder(bucket).read("large") == b"".join(content)

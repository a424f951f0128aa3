"""Keeping workers busy: reading and writing beside their calls."""

import os
import signal
import threading
import time
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jobs import checkpoints, failing, noted, numbered, squared, squarer, write_jsonl
from proxy import proxy
from servers import wait_until

from prefect_chunks import map_direct, plan, status
from prefect_chunks.engine.execution.chunk import DeferredWrite
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.execution.worker import Worker
from prefect_chunks.storage.errors import RunFailedError, SourceError
from prefect_chunks.storage.folder import Folder, open_folder
from prefect_chunks.storage.parts import Section, content_of, write_content


@pytest.fixture
def watched(s3_server):
    with proxy(s3_server) as server:
        yield server


def is_checkpoint(method, path):
    return method == "PUT" and "_checkpoints" in path and path.endswith(".arrow")


def test_one_worker_goes_on_calling_while_its_checkpoints_upload(bucket, watched, log):
    four_at_once = threading.Barrier(4, timeout=20)

    def hold(method, path):
        if is_checkpoint(method, path):
            four_at_once.wait()

    watched.fault, options = hold, {"endpoint_url": watched.url}
    result = map_direct(
        numbered(range(8)), squarer(log), bucket, chunk_size=1, workers=1, storage_options=options
    )
    assert not four_at_once.broken
    assert result.load().to_list() == squared(range(8))


def test_calls_are_saved_while_their_checkpoints_are_stuck(bucket, watched, log):
    saved = []

    def hold(method, path):
        if is_checkpoint(method, path):
            saved.append(wait_until(lambda: status(bucket).unpublished_calls == 4, 20))

    watched.fault, options = hold, {"endpoint_url": watched.url}
    job = {"chunk_size": 4, "workers": 0, "storage_options": options}
    result = map_direct(numbered(range(4)), squarer(log), bucket, **job)
    assert (saved, result.calls, checkpoints(bucket)) == ([True], 4, [])


@pytest.mark.parametrize("workers", [0, 1])
def test_one_worker_calls_in_the_order_of_the_input(out, log, workers):
    map_direct(numbered(range(60)), squarer(log), out, chunk_size=1, workers=workers)
    assert noted(log) == list(range(60))


def test_a_chunk_that_was_being_stored_when_another_killed_the_worker_does_not_fail(
    tmp_path, bucket, watched, log
):
    square, uploading, once = squarer(log), tmp_path / "uploading", threading.Semaphore()

    def stall(method, path):
        if is_checkpoint(method, path) and once.acquire(blocking=False):
            uploading.touch()
            time.sleep(1)
            return "reset"

    def fragile(row):
        if row["n"] == 1:
            while not uploading.exists():
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
        return square(row)

    watched.fault, options = stall, {"endpoint_url": watched.url}
    with pytest.raises(RunFailedError, match=r"(?s)1 of 3 chunks.*chunk 1 failed.*SIGKILL"):
        map_direct(
            numbered(range(3)), fragile, bucket, chunk_size=1, workers=1, storage_options=options
        )


def test_with_concurrency_a_worker_that_dies_fails_only_the_chunk_that_killed_it(out, log):
    square = squarer(log)

    def fragile(row):
        time.sleep(0.2 if row["n"] == 3 else 0.5)
        if row["n"] == 3:
            os.kill(os.getpid(), signal.SIGSEGV)
        return square(row)

    job = {"chunk_size": 2, "workers": 1, "concurrency": 8, "version": "1"}
    with pytest.raises(RunFailedError, match=r"(?s)1 of 4 chunks.*chunk 1 failed.*SIGSEGV"):
        map_direct(numbered(range(8)), fragile, out, **job)
    result = map_direct(numbered(range(8)), square, out, **job)
    assert (result.calls_reused, result.load().to_list()) == (6, squared(range(8)))


def test_workers_scan_many_files_in_order_and_name_one_that_is_broken(tmp_path, out, log):
    source = tmp_path / "in"
    source.mkdir()
    for n in range(650):
        (source / f"{n}.json").write_text(f'[{{"n": {n}}}]')
    assert map_direct(source, squarer(log), out, workers=2).load().to_list() == squared(range(650))
    (source / "500.json").write_text('[{"n": 500')
    with pytest.raises(SourceError, match=r"500\.json, line 1: the file ends"):
        map_direct(source, squarer(log), tmp_path / "other", workers=2)


def test_scanning_a_remote_file_takes_few_requests(bucket, watched, out):
    write_jsonl(f"{bucket}/a.jsonl", [{"text": f"{n:01000}"} for n in range(40_000)])
    options = {"endpoint_url": watched.url}
    assert plan(f"{bucket}/a.jsonl", None, out, storage_options=options).rows == 40_000
    assert sum(method == "GET" for method, _ in watched.requests) < 12
    with open_folder(bucket).open("a.jsonl") as file:
        whole = open_folder(bucket).read("a.jsonl")
        for start, size in [(0, 3 << 20), (3 << 20, 3 << 20), (5 << 20, 9 << 20), (39 << 20, 9**9)]:
            file.seek(start)
            assert file.read(size) == whole[start : start + size]


def test_an_append_to_a_large_file_redoes_one_chunk_and_one_old_batch(tmp_path, out):
    source = tmp_path / "a.jsonl"

    def append(numbers):
        with source.open("a") as file:
            file.writelines(f'{{"n": {n}, "text": "{n:01000}"}}\n' for n in numbers)

    def square(batch):
        return {"square": [n * n for n in batch["n"]]}

    job = {"batched": True, "remove_columns": ["text"], "workers": 2}
    append(range(199_500))
    first = map_direct(source, square, out, **job)
    append(range(199_500, 202_000))
    second = map_direct(source, square, out, **job)
    assert (second.calls, second.chunks_reused) == (3, first.chunks - 1)
    assert second.load()["square"][:] == [n * n for n in range(202_000)]


def test_well_compressed_input_makes_few_chunks_which_an_added_file_leaves_alone(tmp_path, out):
    def add(name, numbers):
        table = pa.table({"n": numbers, "text": ["the same words" * 10] * len(numbers)})
        pq.write_table(table, tmp_path / name, 1000)

    job = (f"{tmp_path}/*.parquet", lambda batch: {"m": batch["n"]}, out)
    add("1.parquet", range(100_000))
    first = map_direct(*job, batched=True, workers=0)
    assert 8 <= first.chunks <= 12
    add("2.parquet", range(100_000, 101_000))
    second = map_direct(*job, batched=True, workers=0)
    assert (second.calls, second.chunks_reused) == (1, first.chunks)
    assert second.load()["m"][:] == list(range(101_000))


def test_short_rows_do_not_make_chunks_of_a_million(tmp_path, out):
    assert plan(range(8 << 20), None, out, workers=2).chunks == 64
    (path := tmp_path / "a.jsonl").write_text('{"n": 1}\n' * (8 << 20))
    assert plan(path, None, out, workers=2).chunks == 64


def test_remote_checkpoints_are_checked_many_at_a_time(log, monkeypatch):
    job = (numbered(range(17)), squarer(log), f"memory://{uuid.uuid4().hex}")
    failing(log, 16)
    with pytest.raises(RunFailedError):
        map_direct(*job, chunk_size=1)
    together, read = threading.Barrier(8, timeout=30), Folder.read

    def read_with_others(folder, name, *span):
        if name.endswith(".arrow") and not span:
            together.wait()
        return read(folder, name, *span)

    monkeypatch.setattr(Folder, "read", read_with_others)
    assert plan(*job, chunk_size=1).calls == 1


def test_rows_are_let_go_as_their_checkpoint_is_written(tmp_path):
    before, held = pa.total_allocated_bytes(), []

    class Watched(Folder):
        def write(self, name, data):
            held.extend((pa.total_allocated_bytes() - before) >> 20 for _ in data)

    tables = (pa.table({"text": ["x" * 1000] * 1000}) for _ in range(30))
    content = content_of(Section("", ""), pa.concat_tables(tables))
    write_content(Watched(str(tmp_path)), "a", content)
    assert held[0] > 25
    assert held[-1] < 3


@pytest.mark.parametrize(("megabytes", "replies"), [(64, ["idle", "result"]), (100, ["result"])])
def test_a_worker_takes_more_beside_a_usual_chunk_but_not_beside_a_huge_one(megabytes, replies):
    heard = []
    worker = Worker(Shared(), lambda number, kind, value: heard.append(kind))
    worker.messages.put((0, lambda _: DeferredWrite(lambda: "stored", megabytes << 20), ()))
    worker.messages.put(None)
    worker.serve()
    wait_until(lambda: "result" in heard)
    assert heard == replies

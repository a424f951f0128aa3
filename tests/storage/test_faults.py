"""Storage and servers that fail while a job runs."""

import random
import shutil
import subprocess
import threading

import pytest
from jobs import (
    checkpoints,
    drain,
    noted,
    numbered,
    run,
    script,
    squared,
    squarer,
)
from proxy import proxy

from prefect_chunks import load, map_direct, status
from prefect_chunks.engine.execution import journal
from prefect_chunks.storage.errors import RunFailedError


@pytest.fixture
def flaky(s3_server):
    with proxy(s3_server) as server:
        yield server


def through(flaky, count, bucket, log, **config):
    options = {"endpoint_url": flaky.url, "config_kwargs": config}
    return map_direct(
        numbered(range(count)),
        squarer(log),
        bucket,
        chunk_size=2,
        workers=0,
        storage_options=options,
    )


def test_passing_errors_and_resets_cost_no_calls(bucket, flaky, log):
    chance, lock, last = random.Random(1), threading.Lock(), {}

    def fault(method, path):
        with lock:  # Never twice in a row for one request, so that each is a passing fault.
            chosen = (
                None
                if last.get(path)
                else chance.choice([None, None, None, 500, 503, "reset", "lose reply"])
            )
            last[path] = chosen
            return chosen

    flaky.fault = fault
    assert through(flaky, 6, bucket, log).version == 1
    assert (load(bucket).to_list(), drain(log), checkpoints(bucket)) == (
        squared(range(6)),
        list(range(6)),
        [],
    )


def test_a_commit_whose_reply_is_lost_counts_once(bucket, flaky, log):
    flaky.fault = lambda method, path: (
        "lose reply" if method == "PUT" and "state.json" in path else None
    )
    assert through(flaky, 4, bucket, log, retries={"total_max_attempts": 1}).published
    assert (status(bucket).version, load(bucket).to_list()) == (1, squared(range(4)))


def test_a_refused_delete_does_not_fail_a_published_run_and_is_made_up_for(
    bucket, flaky, log, caplog
):
    flaky.fault = lambda method, path: "refuse" if "?delete" in path else None
    assert through(flaky, 4, bucket, log).published
    assert "AccessDenied" in caplog.text
    assert checkpoints(bucket)
    flaky.fault = lambda method, path: None
    assert (through(flaky, 4, bucket, log).calls, checkpoints(bucket)) == (0, [])


def test_no_calls_are_made_for_long_while_results_cannot_be_saved(bucket, flaky, log, monkeypatch):
    monkeypatch.setattr(journal, "_REMOTE_SECONDS", 0.1)
    flaky.fault = lambda method, path: 403 if "_checkpoints" in path else None
    options = {"storage_options": {"endpoint_url": flaky.url}, "rate_limit": "20/second"}
    with pytest.raises(RunFailedError, match="Could not write"):
        map_direct(numbered(range(500)), squarer(log), bucket, chunk_size=500, workers=0, **options)
    assert len(noted(log)) < 250


def test_a_full_disk_keeps_the_old_version_and_the_finished_work(tmp_path, log):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private_mounts, "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    command = script(
        tmp_path / "job.py",
        """
        import os, subprocess, pytest
        from prefect_chunks import ChunksError, load, map_direct

        def job(count):
            grow = lambda row: {"text": "x" * 100_000}
            return map_direct(range(count), grow, "disk/out", chunk_size=1, workers=0)

        def disk(options):
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", "disk"], check=True)

        os.mkdir("disk")
        disk("size=800k")
        job(2)
        for size in ("800k", "1600k"):  # Full while writing checkpoints, then while publishing.
            disk(f"remount,size={size}")
            with pytest.raises(ChunksError, match="No space left"):
                job(12)
            assert len(load("disk/out")) == 2
        disk("remount,size=10m")
        result = job(12)
        print(result.calls, result.load()["index"][:] == list(range(12)))
        """,
    )
    assert run([*private_mounts, *command], cwd=tmp_path).stdout == "0 True\n"

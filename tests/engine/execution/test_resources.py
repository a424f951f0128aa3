"""What each worker sees of the machine's GPUs and cores. No GPU is needed to check that."""

import os
import time

import pytest

from prefect_chunks import map_direct, step
from prefect_chunks.engine.execution import resources
from prefect_chunks.storage.errors import UsageError


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in (resources.DEVICES, *resources.THREADS):
        monkeypatch.delenv(name, raising=False)


def looker(folder, workers):
    """Each call waits until all workers have made one."""
    folder.mkdir()

    def look(row):
        (folder / str(os.getpid())).touch()
        while len(os.listdir(folder)) < workers:
            time.sleep(0.01)
        seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")}
        return {"pid": os.getpid(), **seen}

    return look


def by_worker(result, name):
    return sorted({row["pid"]: row[name] for row in result.load()}.values())


@pytest.mark.parametrize(
    ("visible", "options", "seen"),
    [(None, {"gpus": 2}, ["0", "1"]), ("4, 6,7", {"gpus": 2, "workers": 3}, ["4", "4", "6"])],
)
def test_each_worker_sees_one_device_in_turn(tmp_path, out, monkeypatch, visible, options, seen):
    if visible:
        monkeypatch.setenv(resources.DEVICES, visible)
    steps = [lambda row: {}, step(looker(tmp_path / "pids", len(seen)), **options)]
    result = map_direct(range(6), steps, out, chunk_size=1)
    assert by_worker(result, resources.DEVICES) == seen
    assert by_worker(result, "OMP_NUM_THREADS") == [
        str(max(1, resources.cores() // len(seen)))
    ] * len(seen)
    monkeypatch.setenv(resources.DEVICES, "1,2")
    assert map_direct(range(6), steps, out, chunk_size=1).calls == 0


def test_too_few_visible_devices_are_refused(out, monkeypatch):
    monkeypatch.setenv(resources.DEVICES, "3")
    with pytest.raises(UsageError, match="gpus=2, but CUDA_VISIBLE_DEVICES is '3'"):
        map_direct(range(2), lambda row: {}, out, gpus=2)


def test_threads_that_the_user_has_set_stay(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert resources.environments(2, None) == [{}, {}]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    assert resources.cores() == cores

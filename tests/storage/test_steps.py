"""Training checkpoints: atomic saves, order, retention and metrics."""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_chunks import StepCheckpoints
from prefect_chunks.storage import step_folder
from prefect_chunks.storage.errors import StorageError, UsageError
from prefect_chunks.storage.folder import open_folder

shapes = pytest.mark.parametrize("shape", ["file", "folder"])


def save(checkpoints, step, shape="file", text=None, metrics=None):
    with checkpoints.save(step, metrics) as path:
        for file in [path] if shape == "file" else [path / "model", path / "more [1]" / "adam"]:
            file.parent.mkdir(exist_ok=True)
            file.write_text(text or str(step))


def texts(checkpoint):
    with checkpoint.local() as path:
        return [file.read_text() for file in [path, *path.rglob("*")] if file.is_file()]


def steps(checkpoints):
    return [checkpoint.step for checkpoint in checkpoints.list()]


def stored(place):
    return sorted(open_folder(place).list())


@shapes
def test_a_saved_checkpoint_is_found_and_read_back(place, shape):
    assert StepCheckpoints(place).latest() is None
    for step in (9, 100, 10):
        save(StepCheckpoints(place), step, shape)
    latest = StepCheckpoints(place).latest()
    assert steps(StepCheckpoints(place)) == [9, 10, 100]
    assert (latest.step, latest.path) == (100, f"{place}/checkpoint_100.mdl")
    assert texts(latest) == ["100"] * (1 if shape == "file" else 2)


def test_other_programs_files_are_ordered_by_step_then_timestamp_and_never_by_age(place):
    ordered = [
        "checkpoint_0.mdl",
        "checkpoint_002_20300101_000000.mdl",
        "checkpoint_10.mdl",
        "checkpoint_10_20240101_235959.mdl",
        "checkpoint_10_20240102_000000.mdl",
    ]
    ignored = ["checkpoint_.mdl", "checkpoint_x.mdl", "checkpoint_-1.mdl", "checkpoint_99.pt"]
    ignored += ["checkpoint_99.mdl.tmp", "checkpoint_99_20241301_000000.mdl", "checkpoint_99xmdl"]
    ignored += ["old/checkpoint_99.mdl", "my_checkpoint_99.mdl", "checkpoint_99_2024.mdl"]
    for name in [*reversed(ordered), *ignored]:
        open_folder(place).write(name, [b"theirs"])
    found = StepCheckpoints(place).list()
    assert [entry.path for entry in found] == [f"{place}/{name}" for name in ordered]
    assert StepCheckpoints(place).latest().timestamp == datetime(2024, 1, 2, tzinfo=UTC)


@shapes
def test_an_exception_inside_save_leaves_nothing(place, shape):
    checkpoints = StepCheckpoints(place, keep=1)
    save(checkpoints, 1, shape)
    before = stored(place)
    for step in (1, 2):
        with pytest.raises(KeyboardInterrupt), checkpoints.save(step) as path:  # noqa: PT012
            path.write_text("half")
            raise KeyboardInterrupt
    assert stored(place) == before
    assert set(texts(checkpoints.latest())) == {"1"}


KILLED = """
import os, signal, sys
from prefect_chunks import StepCheckpoints
from prefect_chunks.storage.folder import open_folder

place, shape, left = sys.argv[1], sys.argv[2], [int(sys.argv[3])]

def tick():
    left[0] -= 1
    if left[0] < 0:
        os.kill(os.getpid(), signal.SIGKILL)

kind = type(open_folder(place))
write, delete = kind.write, kind.delete
kind.write = lambda *arguments: (tick(), write(*arguments))
kind.delete = lambda folder, names: [(tick(), delete(folder, [name])) for name in names]
kind.each = lambda folder, function, items: [*map(function, items)]

with StepCheckpoints(place, keep=1).save(2) as path:
    for file in [path] if shape == "file" else [path / "a", path / "b"]:
        file.parent.mkdir(exist_ok=True)
        file.write_text("2")
    tick()
"""


@pytest.mark.parametrize(
    ("place", "shape"),
    [
        ("disk", "folder"),
        *(pytest.param("s3", s, marks=pytest.mark.slow) for s in ("file", "folder")),
    ],
    indirect=["place"],
)
def test_a_kill_at_any_point_leaves_whole_checkpoints_and_the_next_save_tidies_up(
    place, shape, tmp_path, monkeypatch
):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    outcomes = []
    for point in range(100):
        checkpoints = StepCheckpoints(url := f"{place}/{point}", keep=1)
        save(checkpoints, 1, shape)
        child = subprocess.run([sys.executable, "-c", KILLED, url, shape, str(point)])
        outcomes.append(steps(checkpoints))
        for entry in checkpoints.list():
            assert texts(entry) == [str(entry.step)] * (1 if shape == "file" else 2)
        save(checkpoints, 3)
        assert stored(url) == [".checkpoints/checkpoint_3.mdl.json", "checkpoint_3.mdl"]
        assert list(scratch.iterdir()) == []
        if child.returncode != -signal.SIGKILL:
            break
    assert child.returncode == 0
    assert outcomes == sorted(outcomes)
    assert {tuple(outcome) for outcome in outcomes} == {(1,), (1, 2), (2,)}


def test_a_failed_upload_leaves_nothing(bucket, monkeypatch):
    kind = type(open_folder(bucket))
    write = kind.write

    def failing(folder, name, data):
        if name.endswith("adam"):
            raise StorageError("full")
        write(folder, name, data)

    monkeypatch.setattr(kind, "write", failing)
    with pytest.raises(StorageError, match="full"):
        save(StepCheckpoints(bucket), 1, "folder")
    assert stored(bucket) == []


@shapes
def test_keep_prunes_across_restarts_and_only_our_own(place, shape):
    theirs = ["checkpoint_1.mdl", "checkpoint_999.mdl/weights", "notes.txt"]
    for name in theirs:
        open_folder(place).write(name, [b"theirs"])
    for step in (10, 20, 30):
        save(StepCheckpoints(place, keep=2), step, shape)
    assert steps(StepCheckpoints(place)) == [1, 20, 30, 999]
    assert set(theirs) <= set(stored(place))
    assert not [name for name in stored(place) if "_10." in name]
    assert not os.path.exists(f"{place}/checkpoint_10.mdl")


def test_the_checkpoint_just_saved_is_never_pruned(place):
    checkpoints = StepCheckpoints(place, keep=2)
    for step in (500, 600, 100):
        save(checkpoints, step)
    assert steps(checkpoints) == [100, 500, 600]


@pytest.mark.parametrize(("shape", "name"), [("file", ""), ("folder", "/notes")])
def test_a_checkpoint_that_someone_else_changed_is_not_pruned(place, shape, name):
    checkpoints = StepCheckpoints(place, keep=1)
    save(checkpoints, 1, shape)
    open_folder(place).write(f"checkpoint_1.mdl{name}", [b"theirs"])
    save(checkpoints, 2, shape)
    assert steps(checkpoints) == [1, 2]


@shapes
def test_saving_a_step_again_replaces_ours_and_outranks_theirs(place, shape):
    open_folder(place).write("checkpoint_5.mdl", [b"theirs"])
    checkpoints = StepCheckpoints(place)
    for text in ("first", "second", "third"):
        save(checkpoints, 5, shape, text)
    assert [set(texts(entry)) for entry in checkpoints.list()] == [{"theirs"}, {"third"}]


def test_saves_of_one_step_at_once_leave_a_whole_checkpoint(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        [*threads.map(lambda t: save(StepCheckpoints(tmp_path, keep=1), 1, "folder", t), "abcd")]
    first, second = texts(StepCheckpoints(tmp_path).latest())
    assert first == second


def test_a_save_on_another_machine_is_left_alone_for_a_day(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, "file", "3"])
    monkeypatch.setattr(step_folder.socket, "gethostname", lambda: "another")
    checkpoints = StepCheckpoints(tmp_path)
    save(checkpoints, 3)
    assert (steps(checkpoints), (tmp_path / "checkpoint_2.mdl").exists()) == ([3], True)
    tomorrow = time.time() + 25 * 3600
    monkeypatch.setattr(step_folder.time, "time", lambda: tomorrow)
    save(checkpoints, 4)
    assert not [name for name in stored(tmp_path) if "_2." in name or "staging" in name]


def test_suffixes_keep_apart_and_timestamps_are_optional(tmp_path):
    models = StepCheckpoints(tmp_path, keep=1, suffix=".pt", timestamp=True)
    save(StepCheckpoints(tmp_path, suffix=""), 1)
    save(models, 2)
    (entry,) = models.list()
    assert entry.path == f"{tmp_path}/checkpoint_2_{entry.timestamp:%Y%m%d_%H%M%S}.pt"
    assert steps(StepCheckpoints(tmp_path, suffix="")) == [1]


@pytest.mark.parametrize("refused", ["checkpoint_1.mdl", ""], ids=["one", "every"])
def test_a_failed_delete_warns_and_is_tried_again(place, refused, monkeypatch):
    checkpoints, kind = StepCheckpoints(place, keep=1), type(open_folder(place))
    save(checkpoints, 1)
    delete = kind.delete

    def refusing(folder, names):
        with folder.attempt("delete", names[0]):
            if refused in ("", names[0]):
                raise PermissionError("denied")
        delete(folder, names)

    with monkeypatch.context() as patch:
        patch.setattr(kind, "delete", refusing)
        with pytest.warns(RuntimeWarning, match="was saved.*checkpoint_.*: denied"):
            save(checkpoints, 2)
    assert steps(checkpoints) == [1, 2]
    save(StepCheckpoints(place, keep=1), 3)
    assert stored(place) == [".checkpoints/checkpoint_3.mdl.json", "checkpoint_3.mdl"]


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.lists(
        st.tuples(st.integers(0, 12), st.sampled_from([1, 2, 3.5, math.nan, None])), max_size=8
    ),
    st.integers(1, 3),
    st.none() | st.integers(1, 2),
    st.sampled_from(["min", "max"]),
    st.none() | st.integers(2, 5),
)
def test_retention_equals_a_plain_loop(saves, keep, keep_best, mode, every):
    with tempfile.TemporaryDirectory() as folder:
        options = {"keep_best": keep_best, "metric": "score", "mode": mode, "keep_every": every}
        checkpoints, alive = StepCheckpoints(folder, keep, **options), {}
        for step, score in saves:
            save(checkpoints, step, metrics={"score": score})
            alive[step] = score
            scored = [s for s, value in alive.items() if value in (1, 2, 3.5)]
            scored.sort(key=lambda s: (alive[s] if mode == "min" else -alive[s], -s))
            kept = {step, *sorted(alive)[-keep:], *scored[: keep_best or 0]}
            alive = {s: v for s, v in alive.items() if s in kept or (every and s % every == 0)}
            assert steps(checkpoints) == sorted(alive)


def test_metrics_outlive_their_checkpoints(place):
    checkpoints = StepCheckpoints(place, keep=1, keep_best=1, metric="loss")
    assert (checkpoints.metrics().empty, checkpoints.best()) == (True, None)
    for step, loss in [(1, math.inf), (2, 9.0), (2, np.float32(0.5)), (3, 0.75), (4, 2)]:
        save(checkpoints, step, metrics={"loss": loss, "phase": "warm"})
    frame = StepCheckpoints(place).metrics()
    assert list(frame.columns) == ["step", "loss", "phase", "path"]
    assert dict(zip(frame.step, frame.loss, strict=True)) == {1: math.inf, 2: 0.5, 3: 0.75, 4: 2}
    assert list(frame.path.dropna()) == [entry.path for entry in checkpoints.list()]
    assert (steps(checkpoints), checkpoints.best().step) == ([2, 4], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep=0"),
        ({"keep": -1}, "keep=-1"),
        ({"keep": 1, "keep_every": 0}, "keep_every=0"),
        ({"keep_every": 5}, "Give keep too"),
        ({"keep": 1, "keep_best": 1}, "metric='loss'"),
        ({"mode": "lowest"}, "'min' or 'max'"),
        ({"suffix": "/x"}, "slash"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        StepCheckpoints(tmp_path, **options)


@pytest.mark.parametrize(
    ("step", "metrics", "write", "message"),
    [
        (-1, None, None, "whole number"),
        (1.5, None, None, "whole number"),
        (1, {"los": 1}, None, "lack 'loss'"),
        (1, {"loss": [1]}, None, "'loss' is a list"),
        (1, {"loss": 1, "step": 1}, None, "other than 'step'"),
        (1, None, lambda path: None, "wrote nothing"),
        (1, None, lambda path: path.mkdir(), "a folder with files"),
        (1, None, lambda path: np.save(path, [1]), "checkpoint_1.mdl.npy"),
        (1, None, lambda path: path.symlink_to(__file__), "is a link"),
    ],
)
def test_a_save_that_would_lose_something_is_refused(tmp_path, step, metrics, write, message):
    checkpoints = StepCheckpoints(tmp_path, keep=1, keep_best=1, metric="loss")
    with pytest.raises(UsageError, match=message), checkpoints.save(step, metrics) as path:
        write(path)
    assert list(tmp_path.iterdir()) == []

"""What the release of format 1 stored opens whole, and is never paid for again without a word."""

import json
import pickle
import runpy
import shutil
import sys
import tarfile
import types
from pathlib import Path

import datasets
import pytest
from jobs import drain, files, numbered, squared, squarer, write_jsonl

from prefect_chunks import CheckpointStore, accept, load, load_errors, map_direct, plan, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import UpgradeError, UsageError

STORED = Path(__file__).parents[1] / "stored" / "format-1"
samples = types.SimpleNamespace(**runpy.run_path(str(STORED / "samples.py")))


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """By job, the rows that the release loaded."""
    with tarfile.open(STORED / "samples.tar.gz") as archive:
        archive.extractall(tmp_path / "jobs", filter="data")
    monkeypatch.chdir(tmp_path / "jobs")
    monkeypatch.setattr(sys, "path", sys.path[:])
    return pickle.loads(Path("rows.pickle").read_bytes())


def run(name, job=None, **more):
    source, transform, options = job or samples.JOBS[name]
    return map_direct(source, transform, name, **{"workers": 0, **options, **more})


@pytest.mark.parametrize("name", samples.JOBS)
def test_a_job_loads_stops_before_any_call_and_keeps_every_call_once_accepted(released, name):
    assert load(name).to_list() == datasets.load_from_disk(name).to_list() == released[name]
    before = files(name)
    with pytest.raises(UpgradeError, match=f"prefect-chunks accept {name}"):
        run(name)
    assert [file for file in files(name) if "/scratch/" not in file] == before
    accept(name)
    result, columns = run(name), list(released[name][0])
    assert result.calls == 0
    assert result.load().select_columns(columns).to_list() == released[name]
    assert (run(name).calls, run(name).published, main(["verify", name])) == (0, False, 0)
    assert load(name, version=1).to_list() == released[name]


@pytest.mark.parametrize("name", ["columns", "list-of-rows", "list-of-batches"])
def test_accepted_results_follow_only_the_columns_that_the_code_reads(released, name):
    accept(name)
    run(name)
    rows = [{**row, "n": -row["n"], "new": 1} for row in samples.ROWS]
    rows[5]["text"] = "other"
    write_jsonl("inputs/rows.jsonl", rows)
    result = run(name)
    found = result.load().to_list()
    assert (result.calls, [row["n"] for row in found]) == (1, [0, -1, -2, -3, -4, -5])
    assert [row["stamp"] for row in found[:4]] == [row["stamp"] for row in released[name][:4]]
    assert found[5]["loud"].startswith("OTHER")


def test_an_unfinished_run_is_continued(tmp_path):
    (tmp_path / "mended").touch()
    source, transform, options = samples.UNFINISHED
    assert "accept" in plan(source, transform, "unfinished", **options).refusal
    with pytest.raises(UpgradeError):
        run("unfinished", samples.UNFINISHED)
    assert main(["accept", "unfinished"]) == 0
    result = run("unfinished", samples.UNFINISHED)
    assert (result.calls, result.calls_reused, result.rows) == (1, 5, 6)


def test_rows_that_are_now_read_differently_stop_the_run_once_more():
    accept("retyped")
    with pytest.raises(UsageError, match=r"Only 6 of the results.*the way it is read.*other 2"):
        run("retyped", samples.RETYPED)
    assert run("retyped", samples.RETYPED).calls == 2


def test_an_accept_that_did_not_fit_leaves_the_job_as_guarded_as_before():
    accept("list-of-batches")
    with pytest.raises(UsageError, match="Only 0 of the results"):
        run("list-of-batches", independent=True)
    with pytest.raises(UpgradeError):
        run("list-of-batches")


def test_a_trial_stops_too_and_a_refresh_computes_anew():
    with pytest.raises(UpgradeError):
        run("columns", limit=2)
    assert (run("columns", refresh=True).calls, run("columns").calls) == (6, 0)


def test_a_job_gets_more_steps_only_once_it_is_upgraded(released):
    steps = [step(samples.shout, fn_kwargs={"mark": "?"}), samples.measure]
    accept("columns", "shout")
    with pytest.raises(UsageError, match="split into other steps"):
        map_direct("inputs/rows.jsonl", steps, "columns", workers=0)
    accept("columns")
    run("columns")
    result = map_direct("inputs/rows.jsonl", steps, "columns", workers=0)
    assert [counts.calls for counts in result.steps.values()] == [0, 6]
    assert result.load().remove_columns("length").to_list() == released["columns"]


def test_a_version_with_errors_and_a_failed_run_after_it(tmp_path, log):
    shutil.copytree(STORED / "job", "old")
    assert load("old").to_list() == squared([0, 1, 3])
    assert json.loads(load_errors("old")[0]["input"]) == {"n": 2}
    accept("old")
    result = map_direct(numbered(range(8)), squarer(log), "old", workers=0, version="sample")
    assert (drain(log), result.load().to_list()) == ([2, 7], squared(range(8)))
    assert CheckpointStore(STORED / "store").collect(2).to_list() == numbered([0, 1])


@pytest.mark.usefixtures("prefect_server")
def test_a_checkpointed_task_stops_until_its_store_is_accepted():
    from prefect_chunks import checkpointed

    store = CheckpointStore("checkpointed")
    task, stored = checkpointed(store)(samples.generate), store.load(0).to_list()
    with pytest.raises(UpgradeError, match=r"accept\(store\)"):
        task(0)
    accept(store)
    assert task(0, return_state=True).name == "Cached"
    task(1)
    assert store.collect(2).to_list()[:1] == stored
    store.delete()
    assert files("checkpointed") == []

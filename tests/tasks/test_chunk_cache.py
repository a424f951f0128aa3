"""Prefect decides a chunk task's hit, by a cache policy whose record is the checkpoint."""

import os
from pathlib import Path

import pytest
from datasets import Dataset
from jobs import drain, files, numbered, run, script, squarer, task_states
from prefect.cache_policies import CachePolicy

from prefect_chunks import CheckpointStore, checkpointed, map_chunks, step
from prefect_chunks.tasks import cache
from prefect_chunks.tasks.chunk import process_chunk

pytestmark = pytest.mark.usefixtures("prefect_server")


def states(count, *job, **options):
    state = map_chunks(*job, workers=0, chunk_size=2, return_state=True, **options)
    return task_states(state.state_details.flow_run_id, count)


def test_each_chunk_and_step_is_a_task_run_and_a_hit_never_enters_the_task(out, log, monkeypatch):
    entered, body = [], process_chunk.fn
    before = files(results := Path(os.environ["PREFECT_HOME"], "storage"))
    monkeypatch.setattr(process_chunk, "fn", lambda work: entered.append(work.name) or body(work))
    map_chunks(
        numbered(range(4)), [step(squarer(log)), lambda row: {"v": 1}], out, workers=0, chunk_size=2
    )
    entered.clear()
    assert states(4, numbered(range(4)), [step(squarer(log)), lambda row: {"v": 2}], out) == {
        "square chunk 0": "Cached",
        "square chunk 1": "Cached",
        "lambda chunk 0": "Completed",
        "lambda chunk 1": "Completed",
    }
    assert sorted(entered) == ["lambda chunk 0", "lambda chunk 1"]
    assert isinstance(process_chunk.cache_policy, CachePolicy)
    assert files(results) == before


def test_a_record_that_cannot_be_read_causes_no_call(out, log, monkeypatch):
    def outage(*_, **__):
        raise OSError("no answer")

    map_chunks(numbered(range(2)), squarer(log), out, workers=0, chunk_size=2)
    monkeypatch.setattr(cache.CheckpointRecords, "read_path", outage)
    assert states(1, numbered(range(2)), squarer(log), out) == {"chunk 0": "Completed"}
    assert drain(log) == [0, 1]


def test_refresh_cache_runs_a_checkpointed_task_again(tmp_path, log):
    @checkpointed(CheckpointStore(tmp_path / "store"))
    def generate(chunk_id):
        return Dataset.from_list([squarer(log)({"n": chunk_id})])

    tasks = generate, generate.with_options(retries=1), generate.with_options(refresh_cache=True)
    assert [task(3, return_state=True).name for task in tasks] == [
        "Completed",
        "Cached",
        "Completed",
    ]
    assert drain(log) == [3, 3]


def test_a_checkpointed_task_runs_again_when_what_it_read_has_changed(tmp_path):
    code = """
        import functools, os, pathlib
        from datasets import Dataset
        from prefect_chunks import CheckpointStore, checkpointed

        @functools.cache
        def prompt():
            return pathlib.Path("prompt.txt").read_text()

        @checkpointed(CheckpointStore("store"))
        def generate(chunk_id, page):
            with open("notes.txt", "a") as notes:
                notes.write("called")
            return Dataset.from_dict({"text": [prompt() + open(page).read() + os.environ["TONE"]]})

        def run(**files):
            prompt.cache_clear()
            for name, text in files.items():
                pathlib.Path(name + ".txt").write_text(text)
            states = [generate(n, page, return_state=True) for n, page in enumerate(pages)]
            print(*(s.name for s in states), *CheckpointStore("store").collect(2)["text"])

        pages, os.environ["TONE"] = [name + ".txt" for name in "ab"], "."
        run(prompt="P", a="1", b="2")
        run()
        run(b="3")
        run(prompt="Q")
        os.environ["TONE"] = "!"
        run()
    """
    assert run(script(tmp_path / "job.py", code), cwd=tmp_path).stdout.splitlines() == [
        "Completed Completed P1. P2.",
        "Cached Cached P1. P2.",
        "Cached Completed P1. P3.",
        "Completed Completed Q1. Q3.",
        "Completed Completed Q1! Q3!",
    ]

"""A direct run that finds the last run's note gives what the run loop would, or leaves it to that."""

import json
import os
import time
from pathlib import Path

import pytest
from jobs import numbered, run, script, squared, write_jsonl

from prefect_chunks import accept, load, map_direct, redo, step
from prefect_chunks.cli import main
from prefect_chunks.engine import direct
from prefect_chunks.sources import listing
from prefect_chunks.storage.names import LAST_RUN


def square(row):
    return {"square": row["n"] ** 2}


def cube(row):
    return {"square": row["n"] ** 3}


def label(batch, unit="m"):
    return {"label": [f"{value} {unit}" for value in batch["square"]]}


@pytest.fixture
def job(tmp_path, monkeypatch):
    """The arguments of a job that has two versions. `job.noted` says if the note ended each run."""
    monkeypatch.setattr(listing, "_SETTLED_NS", -(10**15))
    monkeypatch.chdir(tmp_path)
    real = direct.unchanged_result

    class Job(dict):
        def run(self):
            return map_direct(**self)

    def spied(spec):
        job.noted = (result := real(spec)) is not None
        return result

    monkeypatch.setattr(direct, "unchanged_result", spied)
    steps = [square, step(label, batched=True, batch_size=4)]
    job = Job(source="in", transform=steps, output="out", workers=0, chunk_size=5)
    for count in (9, 12):
        write_jsonl("in/a.jsonl", numbered(range(count)))
        job.run()
    return job


def data_file():
    return Path("out", json.loads(Path("out/state.json").read_text())["_data_files"][0]["filename"])


def test_the_note_gives_the_result_of_the_run_loop(job):
    quick = job.run()
    assert job.noted
    os.remove(f"out/{LAST_RUN}")
    full = job.run()
    assert not job.noted
    assert quick == full
    assert quick.load().to_list() == full.load().to_list()
    assert job.run() == full
    assert job.noted


CHANGES = {
    "a row is edited": lambda job: write_jsonl("in/a.jsonl", numbered([5, *range(1, 12)])),
    "a file is added": lambda job: write_jsonl("in/b.jsonl", numbered([40])),
    "a file is renamed": lambda job: os.rename("in/a.jsonl", "in/c.jsonl"),
    "other code": lambda job: job.update(transform=[cube, job["transform"][1]]),
    "a step's option": lambda job: job.update(transform=[square, step(label, batched=True)]),
    "a step's name": lambda job: job.update(
        transform=[square, step(job["transform"][1], name="x")]
    ),
    "an argument": lambda job: job.update(fn_kwargs={"unit": "km"}),
    "a removed column": lambda job: job.update(remove_columns=["n"]),
    "a trial": lambda job: job.update(limit=2),
    "a refresh": lambda job: job.update(refresh=True),
    "fewer versions": lambda job: job.update(keep_versions=1),
    "redo": lambda job: redo("out", lambda row: row["n"] == 3, step="square"),
    "accept": lambda job: accept("out"),
    "a rollback": lambda job: main(["rollback", "out", "1"]),
    "a stray name that is not UTF-8": lambda job: Path(os.fsdecode(b"out/.\xff")).touch(),
    "a lost file": lambda job: data_file().unlink(),
    "a damaged file": lambda job: data_file().write_bytes(data_file().read_bytes()[::-1]),
    "another job's run": lambda job: map_direct("in", cube, "out", workers=0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_left_to_the_run_loop(job, change):
    CHANGES[change](job)
    result = job.run()
    assert not job.noted
    fresh = map_direct(**job | {"output": "fresh"})
    assert result.load().to_list() == fresh.load().to_list()


def test_kept_results_are_still_dropped_when_their_time_is_up(job, monkeypatch):
    job.update(transform=cube, keep_versions=1, keep_results=1)
    job.run(), job.run()
    assert job.noted
    assert list(Path("out/_results").glob("*-spare-*"))
    later = time.time() + 86401
    monkeypatch.setattr(time, "time", lambda: later)
    job.run()
    assert not list(Path("out/_results").glob("*-spare-*"))


MORE = """
    from pathlib import Path
    def prompt(row): return {"text": Path("prompt.txt").read_text()}
    def page(row): return {"text": Path(f"pages/{row['n']}.txt").read_text()}
    def inverse(row): return {"inverse": 1 / row["n"]}
    def paid(row): return __import__("prefect_chunks").spend(1) or {}
"""


@pytest.mark.parametrize(
    "options",
    [
        {"transform": "more.py:prompt"},
        {"transform": "more.py:page"},
        {"transform": "more.py:inverse", "max_errors": 1},
        {"transform": "more.py:paid"},
        {"version": "1"},
        {"append": True},
        {"refresh": True},
        {"checkpoints": "elsewhere"},
        {"output": "out.parquet"},
        {"source": numbered(range(12)), "force": True},
    ],
    ids=lambda options: str(options)[:30],
)
def test_a_job_that_depends_on_more_always_takes_the_run_loop(job, options):
    script("more.py", MORE)
    Path("pages").mkdir()
    for name in ["prompt", *(f"pages/{n}" for n in range(12))]:
        Path(f"{name}.txt").write_text(name)
    job.update(options)
    job.run(), job.run()
    assert not job.noted


def test_an_unchanged_run_imports_neither_arrow_nor_numpy(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", numbered(range(3)))
    code = """
        import sys
        from prefect_chunks import map_direct
        from prefect_chunks.sources import listing
        listing._SETTLED_NS = -(10**15)
        map_direct("in.jsonl", lambda row: {"square": row["n"] ** 2}, "out", workers=0)
        print(sorted({"pyarrow", "numpy", "asyncio"} & set(sys.modules)))
    """
    command = script(tmp_path / "job.py", code)
    assert "pyarrow" in run(command, cwd=tmp_path).stdout
    again = run(command, cwd=tmp_path)
    assert again.stdout == "[]\n"
    assert "Nothing changed" in again.stderr
    assert load(tmp_path / "out").to_list() == squared(range(3))

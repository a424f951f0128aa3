"""A step is the same however its file is run or named, and naming it runs no job."""

import json
import sys

import pytest
from jobs import run, script, write_jsonl
from operating import COMMAND

IN_PACKAGE = """
    import json
    from pathlib import Path
    from prefect_chunks import map_direct
    HERE = Path(__file__).parent
    def ask(row): return {"said": (HERE / "prompt.txt").read_text()}
    if __name__ == "__main__":
        print(json.dumps({"calls": map_direct(HERE / "../in.jsonl", ask, HERE / "../out").calls}))
    """
UNGUARDED = """
    from prefect_chunks import map_direct
    def ask(row): return {"said": 1}
    map_direct("in.jsonl", ask, "out")
    """


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in.jsonl", [{"n": 1}])


def test_no_way_to_run_a_file_of_a_package_pays_again(tmp_path):
    script("pkg/__init__.py", "")
    script("pkg/prompt.txt", "hello")
    script("pkg/job.py", IN_PACKAGE)
    named = [COMMAND, "run", "--direct", "--json", "in.jsonl"]
    ways = [
        [sys.executable, "pkg/job.py"],
        [sys.executable, "./pkg/../pkg/job.py"],
        [sys.executable, "-m", "pkg.job"],
        [*named, "pkg.job:ask", "out"],
        [*named, "pkg/job.py:ask", "out"],
    ]
    assert [json.loads(run(way).stdout)["calls"] for way in ways] == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["job:ask", "job.py:ask"])
def test_a_plan_does_not_run_the_job_at_the_top_of_the_transforms_file(tmp_path, name):
    script("job.py", UNGUARDED)
    done = run([COMMAND, "plan", "in.jsonl", name, "out"], check=False, timeout=60)
    assert "would start the job at the top level of its file" in done.stderr
    assert not (tmp_path / "out").exists()


def test_a_worker_does_not_run_the_job_at_the_top_of_a_module():
    script("job.py", UNGUARDED)
    code = """
        from job import ask
        from prefect_chunks import map_direct
        print(map_direct("in.jsonl", ask, "out", refresh=True, workers=1).calls)
        """
    assert run(script("other.py", code), timeout=60).stdout == "1\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [("import os\nos.nope", "job.py, line 2)"), ("from . import a", "as package.module:name")],
)
def test_an_error_in_loading_says_where_and_what_to_do(code, message):
    script("job.py", code)
    assert message in run([COMMAND, "plan", "in.jsonl", "job.py:ask", "out"], check=False).stderr

import json
import sys
from pathlib import Path

import pandas as pd
import pytest
from jobs import checkpoints, numbered, run, script, squared, write_jsonl

from prefect_chunks import load
from prefect_chunks.cli import main

pytestmark = pytest.mark.usefixtures("prefect_server")
PROGRAM = Path(sys.executable).with_name("prefect-chunks")
JOB = ["in.jsonl", "cli_job.py:square", "out", "--workers", "0", "--chunk-size", "2"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a small project, checks its exit code, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("prefect_chunks.flows.quiet.plain_console", lambda: None)
    write_jsonl("in.jsonl", numbered(range(6)))
    script(
        "cli_job.py",
        """
        import os

        def square(row, power=2):
            assert not os.path.exists(f"fail{row['n']}"), "asked to fail"
            return {"square": row["n"] ** power}
        """,
    )

    def call(*arguments, code=0):
        capsys.readouterr()
        assert main(arguments) == code
        printed = capsys.readouterr()
        return (
            json.loads(printed.out)
            if "--json" in arguments
            else printed.err
            if code
            else printed.out
        )

    return call


def test_a_job_is_planned_tried_run_and_inspected(cli):
    assert cli("plan", *JOB, "--json")["calls"] == 6
    assert not Path("out").exists()
    assert cli("run", *JOB, "--limit", "3", "--json")["trial"] == squared(range(3))
    assert cli("run", *JOB, "--json")["calls"] == 3
    changed = cli("plan", *JOB, "--fn-kwargs", "power=3", "--json")
    assert (changed["calls"], changed["reasons"]) == (6, ["fn_kwargs['power'] is new"])
    cli(
        "run",
        *JOB,
        "--fn-kwargs",
        '{"power": 3}',
        "--remove-columns",
        "n",
        "--features",
        "square=int16",
    )
    shown = cli("show", "out", "--json", "--rows", "3")
    assert (shown["schema"], shown["first_rows"][2]) == ({"square": "int16"}, {"square": 8})
    assert cli("show", "out", "--version", "1").split()[-2:] == ["4", "16"]
    assert cli("rollback", "out", "--json")["version"] == 3
    assert [v["origin"] for v in cli("versions", "out", "--json")] == [
        "run",
        "run",
        "rollback to 1",
    ]
    assert cli("export", "out", "squares.csv", "--json")["rows"] == 6
    assert (
        pd.read_csv("squares.csv").to_dict("records") == load("out").to_list() == squared(range(6))
    )
    assert "whole" in cli("verify", "out")


def test_status_and_clean_respect_unpublished_work(cli):
    Path("fail3").touch()
    assert "asked to fail" in cli("run", *JOB, code=1)
    found = cli("status", "out", "--json")
    assert [
        found[k] for k in ("running", "version", "chunks", "chunks_done", "unpublished_calls")
    ] == [False, None, 3, 2, 5]
    assert "Keeping 4 files" in cli("clean", "out")
    assert "Would remove 4 files" in cli("clean", "out", "--unpublished", "--dry-run")
    assert sorted(Path(name).suffix for name in checkpoints("out")) == [
        ".arrow",
        ".arrow",
        ".calls",
        ".rows",
    ]
    cli("clean", "out", "--unpublished")
    assert checkpoints("out") == []
    cli("run", *JOB, "--max-errors", "1")
    assert "asked to fail" in cli("show", "out", "--errors")


def test_data_is_shown_as_text(cli):
    write_jsonl("in.jsonl", [{"[b]name": "[red]text[/red]\x1b[2J"}])
    cli("run", "in.jsonl", "none", "out", "--workers", "0")
    shown = cli("show", "out")
    assert "[b]name" in shown
    assert r"[red]text[/red]\x1b[2J" in shown


@pytest.mark.parametrize(
    ("arguments", "code", "said"),
    [
        (["run", "absent.jsonl", "none", "out"], 1, "absent.jsonl"),
        (["run", "in.jsonl", "cli_job.py:typo", "out"], 2, "typo"),
        (["run", *JOB, "--retries", "many"], 2, "--retries"),
        (["run", *JOB, "--fn-kwargs", "3"], 2, "name=value"),
        (["run", "in.jsonl", "broken.py:steps", "out"], 2, "KeyError: 'MY_KEY'"),
        (["show", "nowhere"], 1, "Nothing is published"),
        (["status", "nowhere"], 1, "no job"),
        (["redo", "nowhere", "--where", "nope"], 2, "COLUMN=VALUE"),
        (["clean", "."], 2, "did not write"),
        ([], 2, "--help"),
    ],
)
def test_a_mistake_gets_one_line_and_the_right_exit_code(cli, arguments, code, said):
    script("broken.py", "steps = {}['MY_KEY']")
    line = cli(*arguments, code=code).splitlines()[-1]
    assert line.startswith("error: ")
    assert said in line


def test_the_program_prints_a_failure_once_and_other_commands_never_import_prefect(cli):
    Path("fail3").touch()
    failed = run([PROGRAM, "run", *JOB], check=False)
    assert (failed.returncode, failed.stderr.count("Traceback"), failed.stdout) == (1, 1, "")
    Path("fail3").unlink()
    cli("run", *JOB)
    commands = [
        ["plan", *JOB],
        *([name, "out"] for name in ("status", "show", "versions", "verify", "clean")),
    ]
    code = (
        f"import sys; from prefect_chunks.cli import main; codes = [main(c) for c in {commands}]; "
    )
    code += "sys.exit(any(codes) or 'prefect' in sys.modules or 'datasets' in sys.modules)"
    run([sys.executable, "-c", code])


def test_an_export_among_the_input_is_refused_but_may_be_the_whole_source(cli):
    write_jsonl("data/in.jsonl", numbered(range(3)))
    cli("run", "data", *JOB[1:], "--direct")
    cli("export", "out", "data/done.jsonl")
    assert "done.jsonl, which is an export" in cli("run", "data", *JOB[1:], "--direct", code=2)
    assert "which is an export" in cli("plan", "data", *JOB[1:3], "--json")["refusal"]
    alone = cli("run", "data/done.jsonl", *JOB[1:], "--direct", "--force", "--json")
    assert alone["rows"] == 3


def test_advice_works_as_it_is_spelled(cli):
    Path("in.csv").write_text('n,text\n1,"a\n2,b\n')
    job = ["run", "in.csv", *JOB[1:], "--direct"]
    assert "read_options={'quote': None}" in cli(*job, code=1)
    job += ["--read-options", "{'quote': None}"]
    Path("fail2").touch()
    assert "pass max_errors" in cli(*job, code=1)
    cli(*job, "--max-errors", "1")
    assert "and 1 more" in cli("show", "out", "--errors", "--rows", "0")
    assert cli("redo", "out", "--where", "n==1", "--json") == {"discarded": 1}

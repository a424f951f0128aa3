"""`accept` where a step reads a file: it takes what the last run would have, and never more."""

import uuid
from pathlib import Path

import pytest
from jobs import numbered, script

from prefect_chunks import accept, map_direct, plan
from prefect_chunks.storage.errors import RunFailedError, UsageError

CODE = """
    from pathlib import Path
    def ask(row):
        prompt = Path("prompt.txt").read_text()
        assert (prompt, row["n"]) != {crash!r}, {mark!r}
        return {{"prompt": prompt}}
"""
ROWS = numbered(range(10))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    edit_prompt("old")


def edit_code(crash=None):
    script("asking.py", CODE.format(crash=crash, mark=uuid.uuid4().hex))


def edit_prompt(text):
    Path("prompt.txt").write_text(text)


def job(**options):
    result = map_direct(ROWS, "asking.py:ask", "out", workers=0, chunk_size=10, **options)
    return result.calls, set(result.load()["prompt"])


@pytest.mark.parametrize("before", ["a run", "a trial", "a run and an accepted edit"])
def test_a_fix_after_a_crash_under_a_new_prompt_keeps_only_that_prompts_results(before):
    edit_code(crash=("new", 7))
    job(limit=9 if before == "a trial" else None)
    if "accepted" in before:
        edit_code(crash=("new", 7))
        accept("out")
        assert job() == (0, {"old"})
    edit_prompt("new")
    with pytest.raises(RunFailedError, match="prefect-chunks accept"):
        job()
    edit_code()
    accept("out")
    assert job() == (3, {"new"})


def test_a_crash_at_the_first_row_under_a_new_prompt_leaves_nothing_to_keep():
    edit_code(crash=("new", 0))
    job()
    edit_prompt("new")
    with pytest.raises(RunFailedError):
        job()
    edit_code()
    accept("out")
    with pytest.raises(UsageError, match="Only 0 of the results"):
        job()
    assert job() == (10, {"new"})


@pytest.mark.parametrize(("confirms", "outcome"), [(True, (0, {"old"})), (False, (10, {"new"}))])
def test_edits_of_both_code_and_prompt_are_named_before_they_are_accepted(confirms, outcome):
    edit_code()
    job()
    edit_code()
    accept("out")
    edit_prompt("new")
    with pytest.raises(UsageError, match=r"its code has changed and so has the file prompt\.txt"):
        job()
    if confirms:
        accept("out")
    assert job() == outcome


def test_accepted_edits_of_a_prompt_add_up_and_each_run_names_them(caplog):
    edit_code()
    job()
    for text in ("old.", "old!"):
        edit_prompt(text)
        accept("out")
        assert "as accepted" in plan(ROWS, "asking.py:ask", "out").reasons[-1]
        caplog.clear()
        assert job() == (0, {"old"})
        assert "Keeping 10 earlier results, although the file prompt.txt changed" in caplog.text
    edit_prompt("new")
    assert job() == (10, {"new"})


def test_an_accept_that_applies_to_nothing_says_so(caplog):
    edit_code()
    job(limit=3)
    edit_code()
    accept("out")
    assert job() == (10, {"old"})
    assert "accept has no effect" in caplog.text


def test_going_back_to_a_prompt_costs_nothing_after_its_edit_was_accepted():
    edit_code()
    job(keep_versions=1)
    edit_prompt("new")
    accept("out")
    assert job(keep_versions=1) == (0, {"old"})
    edit_prompt("old")
    assert job(keep_versions=1) == (0, {"old"})


def test_an_accept_outlasts_a_trial_in_which_an_earlier_step_first_reads_a_file():
    code = """
        from pathlib import Path
        from prefect_chunks import step
        def tag(row): return {{"tag": {}}}
        def ask(row): return {{"said": {}}}
        steps = [step(tag), step(ask)]
        """

    def calls(**options):
        return map_direct(ROWS, "two.py:steps", "out", workers=0, **options).steps["ask"].calls

    script("two.py", code.format("None", "f\"old {row['n']}\""))
    assert calls() == 10
    script("two.py", code.format("Path('prompt.txt').read_text()", "f\"{row['tag']} {row['n']}\""))
    accept("out", "ask")
    assert (calls(limit=2), calls()) == (0, 0)

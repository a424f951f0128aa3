"""`accept` keeps results through an edit, `redo` discards some, and a run says what it will repeat."""

import json
import shutil
import uuid
from pathlib import Path

import pytest
from jobs import numbered, run, script

from prefect_chunks import accept, load, map_direct, plan, redo, status, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import RunFailedError, UsageError


def calls(result):
    return [counts.calls for counts in result.steps.values()]


def asker(prompt, crashes_at=None):
    def ask(row):
        assert row["n"] != crashes_at
        return {"reply": f"{prompt} {row['n']} {uuid.uuid4().hex}"}

    return ask


def parser(mark):
    def parse(row):
        return {"parsed": row["reply"] + mark}

    return parse


def job(out, transform, count=10, **options):
    return map_direct(
        numbered(range(count)), transform, out, workers=0, **{"chunk_size": count, **options}
    )


def test_fix_a_crash_accept_and_pay_for_the_rest_and_the_next_edit_is_noticed(place):
    with pytest.raises(RunFailedError, match=f"`prefect-chunks accept {place}` keeps") as failure:
        job(place, asker("a", crashes_at=900), 1000)
    assert "version=" not in str(failure.value)
    accept(place)
    assert plan(numbered(range(1000)), asker("a"), place).calls == 100
    assert [job(place, asker(prompt), 1000).calls for prompt in "aab"] == [100, 0, 1000]


def test_accepting_is_recorded_for_good_also_for_rows_that_are_not_in_that_run(out):
    first = job(out, asker("a")).load().to_list()
    accept(out)
    assert job(out, asker("b"), 6).calls == 0
    accept(out)
    assert job(out, asker("c"), 6).calls == 0
    assert job(out, asker("c")).load().to_list() == first


def test_accept_holds_for_the_next_run_only_and_never_takes_a_trial(out):
    first = job(out, asker("a")).load().to_list()
    accept(out)
    job(out, asker("a"))
    assert job(out, asker("b"), limit=3).calls == 3
    accept(out)
    assert job(out, asker("c")).load().to_list() == first


def test_accepted_code_may_read_other_columns_and_then_follows_those(out):
    def rows(tone, note):
        return [{"n": n, "tone": tone if n else "plain", "note": note} for n in range(3)]

    def old(row):
        return {**row, "reply": uuid.uuid4().hex}

    def new(row):
        return {"reply": f"{row['n']} {row['tone']}"}

    replies = map_direct(rows("plain", "x"), old, out, workers=0).load()["reply"][:]
    accept(out)
    assert map_direct(rows("plain", "x"), new, out, workers=0).load()["reply"][:] == replies
    found = map_direct(rows("loud", "y"), new, out, workers=0).load()
    assert (found["reply"][:], found["note"][:]) == ([replies[0], "1 loud", "2 loud"], ["y"] * 3)


def test_if_several_steps_changed_the_run_stops_and_asks(out):
    job(out, [step(asker("a")), parser("!")])
    edited = [step(asker("b")), parser("?")]
    accept(out)
    with pytest.raises(UsageError, match=r"Several steps have changed \(ask, parse\)"):
        job(out, edited)
    accept(out, "typo")
    with pytest.raises(UsageError, match="'typo', but the job has ask, parse"):
        job(out, edited)
    assert main(["accept", out, "--step", "ask"]) == 0
    assert calls(job(out, edited)) == [0, 10]
    accept(out)
    assert calls(job(out, [step(asker("b")), parser(".")])) == [0, 0]


def test_accepting_another_step_than_the_edited_one_stops_the_run_once(out):
    job(out, [step(asker("a")), parser("!")])
    accept(out, "parse")
    with pytest.raises(UsageError, match="named parse, but what has changed is ask"):
        job(out, [step(asker("b")), parser("!")])
    assert calls(job(out, [step(asker("b")), parser("!")]))[0] == 10


def test_accepted_results_that_cannot_fit_stop_the_run_once(out):
    def batch(given):
        return {"reply": given["n"]}

    job(out, asker("a"))
    accept(out)
    with pytest.raises(UsageError, match="Only 0 of the results"):
        job(out, batch, batched=True)
    assert job(out, batch, batched=True).calls == 1


def test_a_run_says_what_it_is_about_to_repeat_and_ctrl_c_and_accept_keep_it(out, caplog):
    first = job(out, [step(asker("a")), parser("!")]).load().to_list()
    with pytest.raises(RunFailedError):  # Stands for Ctrl-C, after the first call.
        job(out, [step(asker("b", crashes_at=1)), parser("!")])
    assert "ask: About to repeat 10 stored calls, because " in caplog.text
    assert "prompt changed" in caplog.text
    assert f"Ctrl-C and run `prefect-chunks accept {out} --step ask`" in caplog.text
    accept(out, "ask")
    result = job(out, [step(asker("b", crashes_at=1)), parser("!")])
    assert (result.calls, result.load().to_list()[1:]) == (0, first[1:])


def test_an_accept_shows_in_status_until_it_is_cancelled_or_carried_out(out):
    job(out, [step(asker("a")), parser("!")])
    accept(out, "ask")
    accept(out, "parse")
    assert status(out).accepting == ["ask", "parse"]
    accept(out, "parse", cancel=True)
    with pytest.raises(UsageError, match="No accept is waiting for the step 'parse'"):
        accept(out, "parse", cancel=True)
    assert calls(job(out, [step(asker("b")), parser("?")])) == [0, 10]
    assert status(out).accepting == []
    accept(out)
    assert status(out).accepting == ["*"]
    main(["accept", str(out), "--cancel"])
    assert calls(job(out, [step(asker("c")), parser("?")])) == [10, 10]


def test_the_warning_to_press_ctrl_c_is_shown_although_the_log_is_a_file(tmp_path):
    code = """
        import logging
        from prefect_chunks import map_direct
        logging.basicConfig(filename="run.log")
        for mark in "ab":
            map_direct(range(2), lambda row, mark=mark: {"mark": mark}, "out", workers=0)
        """
    shown = run(script(tmp_path / "job.py", code), cwd=tmp_path).stderr
    logged = (tmp_path / "run.log").read_text()
    assert ("About to repeat 2" in shown, "Published" in shown) == (True, False)
    assert ("About to repeat 2" in logged, "Published" in logged) == (True, True)


def test_accept_never_reaches_past_code_that_stored_nothing(out):
    job(out, asker("old"))
    with pytest.raises(RunFailedError) as failure:
        job(out, asker("new", crashes_at=0))
    assert "prefect-chunks accept" not in str(failure.value)
    accept(out)
    with pytest.raises(UsageError, match="nothing to accept"):
        job(out, asker("new"))
    assert {reply.split()[0] for reply in job(out, asker("new")).load()["reply"]} == {"new"}


def test_a_crash_that_takes_two_fixes_keeps_the_first_results(out):
    for prompt in "ab":
        with pytest.raises(RunFailedError, match="prefect-chunks accept"):
            job(out, asker(prompt, crashes_at=7))
        accept(out)
    assert job(out, asker("c")).calls == 3


def test_results_are_not_accepted_once_the_job_is_split_into_other_steps(out, caplog):
    def mark(row):
        return {"reply": row["reply"] + "?"}

    job(out, [asker("a"), mark])
    accept(out, "ask")
    with pytest.raises(UsageError, match="split into other steps"):
        job(out, [step(asker("a")), mark])
    assert [r.count("?") for r in job(out, [step(asker("a")), mark]).load()["reply"]] == [1] * 10
    assert ("About to repeat" in caplog.text, "Ctrl-C" in caplog.text) == (True, False)


def test_accept_stops_once_if_a_step_was_added_after_the_accepted_one(out):
    job(out, [step(asker("a"))])
    longer = [step(asker("b")), parser("!")]
    accept(out, "ask")
    with pytest.raises(UsageError, match=r"the steps after it went from 0 to 1.*accept again"):
        job(out, longer)
    accept(out, "ask")
    assert calls(job(out, longer)) == [0, 10]


@pytest.mark.parametrize(("language", "count"), [("en", 0), ("de", 3)])
def test_accepted_results_do_not_outlive_an_edit_of_a_newly_read_column(out, language, count):
    def run_with(ask, language, **options):
        rows = [{"q": q, "language": language} for q in "abc"]
        return map_direct(rows, step(ask, name="ask"), out, workers=0, **options)

    def by_language(row):
        return {"reply": row["language"] + row["q"]}

    run_with(lambda row: {"reply": "en" + row["q"]}, "en")
    accept(out)
    run_with(by_language, "en", limit=1)
    if count:
        with pytest.raises(UsageError, match="If they are still good, accept again"):
            run_with(by_language, language)
    result = run_with(by_language, language)
    assert (result.calls, result.load()["reply"]) == (count, [language + q for q in "abc"])


@pytest.mark.parametrize("prompt", ["good, reworded", "bad"])
def test_after_a_rollback_accept_takes_the_restored_version(out, prompt):
    first = job(out, asker("good")).load().to_list()
    job(out, asker("bad"))
    assert main(["rollback", out, "1"]) == 0
    accept(out)
    for _ in range(2):
        assert job(out, asker(prompt)).load().to_list() == first


def test_accept_never_takes_the_results_of_a_step_that_stood_beside_this_one(out):
    first = job(out, [step(asker("a")), parser("!")]).load()["reply"][:]
    moved = [lambda row: {}, step(asker("b"))]
    accept(out, "ask")
    with pytest.raises(UsageError, match="the steps after it went from 1 to 0"):
        job(out, moved)
    accept(out, "ask")
    assert job(out, moved).load()["reply"] == first


@pytest.mark.parametrize(("count", "later_calls"), [(8, 2), (9, 0)])
def test_a_finished_step_takes_older_results_only_if_the_accepting_run_needs_some(
    out, count, later_calls
):
    job(out, asker("old"))
    job(out, asker("new"), count=8)
    accept(out, "ask")
    assert job(out, asker("new"), count=count).calls == 0
    assert job(out, asker("new")).calls == later_calls


def test_going_back_costs_nothing_after_an_accept_either(out):
    first = job(out, asker("a"), keep_versions=1).load().to_list()
    accept(out)
    assert job(out, asker("b"), keep_versions=1).calls == 0
    result = job(out, asker("a"), keep_versions=1)
    assert (result.calls, result.load().to_list()) == (0, first)


def test_a_pinned_run_says_when_its_code_has_changed(out, caplog):
    def whole(row):
        return {"reply": str(row)}

    def job_with_note(transform):
        caplog.clear()
        return map_direct([{"n": 1, "note": 2}], transform, out, version="1", workers=0).calls

    job_with_note(asker("a"))
    assert (job_with_note(asker("a")), "was pinned" in caplog.text) == (0, False)
    for _ in range(2):
        assert job_with_note(asker("b")) == 0
        assert "Since version='1' was pinned, prompt changed" in caplog.text
    assert job_with_note(whole) == 0


def test_a_new_release_of_a_library_is_named_and_costs_nothing(tmp_path):
    def release(version):
        script(tmp_path / "site-packages/tiny.py", "def one(): return 1")
        shutil.rmtree(tmp_path / "site-packages/tiny-1.0.dist-info", ignore_errors=True)
        script(tmp_path / f"site-packages/tiny-{version}.dist-info/RECORD", "tiny.py,,\n")
        code = """
            import sys
            sys.path.append("site-packages")
            import tiny
            from prefect_chunks import map_direct
            print(map_direct(range(2), lambda row: {"o": tiny.one()}, "out", workers=0).calls)
        """
        return run(script(tmp_path / "job.py", code), cwd=tmp_path)

    assert release("1.0").stdout == "2\n"
    done = release("2.0")
    assert (done.stdout, "tiny went from 1.0 to 2.0" in done.stderr) == ("0\n", True)


def fan(row):
    return [{"n": row["n"], "copy": copy} for copy in range(2)]


@pytest.mark.parametrize("chunk_size", [1, 3, 10])
def test_redo_repeats_exactly_the_chosen_rows_of_the_chosen_step(place, chunk_size):
    def group(batch):
        return {"size": [len(batch["copy"])] * len(batch["copy"])}

    steps = [fan, step(asker("a")), step(group, batched=True, batch_size=3), parser("!")]
    first = job(place, steps, 5, chunk_size=chunk_size).load().to_list()
    with pytest.raises(UsageError, match="Name the step to redo: fan, ask, group, parse"):
        redo(place, lambda row: True)
    assert redo(place, lambda row: row["n"] % 2 and row["copy"], step="ask") == 2
    assert load(place).to_list() == first
    result = job(place, steps, 5, chunk_size=chunk_size)
    assert calls(result) == [0, 2, 0, 2]
    assert [n for n, row in enumerate(result.load()) if row != first[n]] == [3, 7]
    assert job(place, steps, 5, chunk_size=4).load().to_list() == result.load().to_list()


def test_a_lost_file_of_an_earlier_step_is_written_again_by_redo(tmp_path, out):
    def draw(row):
        Path(path := f"{tmp_path}/{uuid.uuid4().hex}.txt").write_text("drawn")
        return {"path": path}

    def reader(mark):
        return step(lambda row: {"text": Path(row["path"]).read_text() + mark}, name="read")

    Path(job(out, [step(draw), reader("!")], count=2).load()["path"][1]).unlink()
    with pytest.raises(RunFailedError, match="Use `redo` on that step"):
        job(out, [step(draw), reader("?")], count=2)
    assert redo(out, lambda row: not Path(row["path"]).exists(), step="draw") == 1
    result = job(out, [step(draw), reader("?")], count=2)
    assert (calls(result), result.load()["text"]) == ([1, 1], ["drawn?"] * 2)


def test_only_a_rollback_brings_back_what_redo_retired(out):
    first = job(out, asker("a"), keep_versions=9).load()["reply"][:]
    job(out, asker("b"), keep_versions=9)
    assert main(["redo", out, "--where", "n=3"]) == 0
    assert (
        job(out, asker("b"), keep_versions=9).calls,
        job(out, asker("a"), keep_versions=9).calls,
    ) == (1, 1)
    assert first[3] not in load(out)["reply"]
    assert main(["rollback", out, "1"]) == 0
    result = job(out, asker("a"), chunk_size=3)
    assert (result.calls, result.load()["reply"][:]) == (0, first)


def test_redo_asks_again_for_the_rows_that_a_later_step_set_aside(tmp_path, out, capsys):
    def ask(row):
        return {"reply": "{" if row["n"] == 4 and not Path(tmp_path, "sober").exists() else "{}"}

    steps = [step(ask), lambda row: {"keys": len(json.loads(row["reply"]))}]
    assert job(out, steps, max_errors=1, chunk_size=3).errors == 1
    Path(tmp_path, "sober").touch()
    assert main(["redo", out, "--errors", "--step", "ask", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"discarded": 1}
    result = job(out, steps, chunk_size=3)
    assert (calls(result), result.errors, result.rows) == ([1, 1], 0, 10)


def test_redo_through_a_batch_that_regroups_its_rows_repeats_all_of_that_batch(out):
    def pack(batch):
        return {"packed": ["|".join(batch["reply"])]}

    steps = [
        step(asker("a")),
        step(pack, batched=True, batch_size=4, remove_columns=["n", "reply"]),
    ]
    job(out, steps, chunk_size=3)
    assert redo(out, lambda row: "a 5 " in row["packed"], step="ask") == 4
    assert calls(job(out, steps, chunk_size=3)) == [4, 1]


def test_redo_is_the_reason_only_until_it_is_carried_out(out):
    def reasons(rows):
        return plan(numbered(rows), asker("a"), out).reasons

    map_direct(numbered([1, 2]), asker("a"), out, workers=0)
    redo(out, lambda row: row["n"] == 1)
    assert reasons([1, 2]) == ["redo discarded some results"]
    map_direct(numbered([1, 2]), asker("a"), out, workers=0)
    assert "redo" not in reasons([1, 3])[0]

"""A step whose results depend on earlier rows gives what a plain loop does."""

import asyncio
import inspect
import os
import random

import pytest
from carried_cases import CARRIED, HEAD, NOT_CARRIED

from prefect_chunks import ChunksError, accept, map_chunks, map_direct, plan, step
from prefect_chunks.engine.fingerprint.code import Fingerprint

DEDUP = CARRIED["a set of seen texts"]


@pytest.fixture
def load(import_anew):
    return lambda code: import_anew(HEAD + code).f


def rows_of(texts):
    return [{"n": n, "text": text} for n, text in enumerate(texts)]


def plain_loop(f, rows):
    call, made = f() if inspect.isclass(f) else f, []
    for row in rows:
        result = call(dict(row))
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        made += [row | one for one in ([result] if isinstance(result, dict) else result)]
    return made


def job(rows, f, **options):
    result = map_direct(rows, f, "out", **{"workers": 0, "chunk_size": 2, **options})
    return result.calls, result.load().to_list()


@pytest.mark.parametrize("code", CARRIED.values(), ids=CARRIED)
def test_rows_are_those_of_a_plain_loop_after_every_edit_of_the_input(load, code):
    draw = random.Random(code)
    rows = rows_of(draw.choices("abcd", k=7))
    for edited in (rows, rows[1:], [*rows, {"n": 9, "text": "a"}], draw.sample(rows, 7)):
        assert job(edited, load(code)) == (len(edited), plain_loop(load(code), edited))
    assert job(edited, load(code))[0] == 0


@pytest.mark.parametrize("code", NOT_CARRIED.values(), ids=NOT_CARRIED)
def test_state_that_shapes_no_row_costs_only_the_new_rows(load, code):
    rows = rows_of("abcabd")
    job(rows[:-1], load(code))
    assert job(rows, load(code)) == (1, plain_loop(load(code), rows))


def test_one_worker_makes_all_calls_and_a_later_step_pays_only_for_new_rows(load):
    def steps():
        return [load(DEDUP), step(lambda row: {"upper": row["text"].upper()}, name="ask")]

    first = map_direct(rows_of("abab" * 5), steps(), "out", workers=2, chunk_size=2)
    assert first.load()["upper"][:] == ["A", "B"]
    rows = rows_of("c" + "abab" * 5)
    assert plan(rows, steps(), "out", chunk_size=2).steps["f"].calls == 21
    second = map_direct(rows, steps(), "out", chunk_size=2)
    assert (second.steps["ask"].calls, second.load()["upper"][:]) == (1, ["C", "A", "B"])


def test_a_set_that_may_be_carried_in_a_way_that_is_not_noticed_gets_a_warning(load):
    f = load(
        DEDUP.replace('row["text"] in seen', 'not seen.isdisjoint(row["text"])').replace(
            "seen", "met"
        )
    )
    assert "fills the set met and reads it" in Fingerprint([f], {}).warnings[0]


def test_the_run_names_the_variable(load, caplog):
    job(rows_of("ab"), load(DEDUP))
    assert "carries seen from row to row" in caplog.text


def test_a_batch_function_carries_too_unless_it_is_declared_independent(load):
    code = """
seen = set()
def f(batch):
    new = []
    for text in batch["text"]:
        new.append(text not in seen)
        seen.add(text)
    return {"new": new}
"""
    options = {"batched": True, "batch_size": 2}
    job(rows_of("abab"), load(code), **options)
    calls, rows = job(rows_of("ababac"), load(code), **options)
    assert (calls, [row["n"] for row in rows if row["new"]]) == (3, [0, 1, 5])
    job(rows_of("abab"), load(code), independent=True, **options)
    assert job(rows_of("ababac"), load(code), independent=True, **options)[0] == 2


@pytest.mark.parametrize("fault", ["raise ValueError", "os._exit(1)"])
def test_it_starts_over_after_a_failure_and_no_chunk_follows_the_failed_one(
    load, fault, tmp_path_factory
):
    mended = tmp_path_factory.mktemp("outside") / "mended"  # Outside the project, so it is no edit.
    first_lines = f"""
    open("calls.log", "a").write("x")
    if row["n"] == 4 and not os.path.exists({str(mended)!r}):
        {fault}"""
    code = "import os" + DEDUP.replace("def f(row):", "def f(row):" + first_lines)
    rows = rows_of("ababcdcd")
    with pytest.raises(ChunksError, match="f then starts over"):
        job(rows, load(code), workers=1, retries=int("exit" in fault))
    assert os.path.getsize("calls.log") == 5
    mended.touch()
    assert job(rows, load(code)) == (8, plain_loop(load(code), rows))


def test_a_variable_that_an_earlier_run_filled_is_refused_until_it_is_reset(load):
    f = load(DEDUP)
    assert job(rows_of("aba"), f)[0] == 3
    assert job(rows_of("aba"), f) == (0, rows_of("ab"))
    with pytest.raises(ChunksError, match="seen still holds what an earlier run"):
        job(rows_of("abc"), f)
    f.__globals__["seen"].clear()
    assert job(rows_of("abc"), f) == (3, rows_of("abc"))


def test_the_value_that_it_starts_with_counts(load):
    f = load(DEDUP)
    empty = Fingerprint([f], {}).code_version
    f({"text": "a"})
    assert Fingerprint([f], {}).code_version != empty


def test_accept_keeps_its_results_only_for_the_same_rows(load):
    rows, edited = rows_of("abab"), DEDUP.replace("return {}", "return dict()")
    job(rows, load(DEDUP))
    accept("out")
    assert job(rows, load(edited)) == (0, rows[:2])
    assert job(rows[::-1], load(edited)) == (4, rows[:1:-1])

    accept("out")
    again = edited.replace("dict()", "dict({})")
    assert "Only 0 of the results" in plan(rows[:3], load(again), "out").refusal
    with pytest.raises(ChunksError, match="Only 0 of the results"):
        job(rows[:3], load(again))
    assert job(rows[:3], load(again)) == (3, rows[:2])


def test_a_flow_gives_the_same_rows(load, prefect_server):
    for texts in ("abab", "cabab"):
        result = map_chunks(rows_of(texts), load(DEDUP), "out", chunk_size=2)
        assert result.load()["text"][:] == list(dict.fromkeys(texts))

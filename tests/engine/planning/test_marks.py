"""Steps that have equal `version`s, in one job or in turn, never take each other's results."""

import random

import pytest
from jobs import numbered

from prefect_chunks import map_direct, step


def adder(column):
    def add(row):
        return {column: f"{column} {row['n']}"}

    return add


def run(out, *steps):
    result = map_direct(numbered(range(2)), list(steps), out, workers=0)
    return [counts.calls for counts in result.steps.values()], result.load()[1]


def test_each_pinned_step_pays_once_for_each_of_its_own_versions(out):
    chance, paid, columns = random.Random(0), set(), ["a"]
    for _ in range(25):
        # One step stays, since a step that takes the place of a lost one counts as renamed.
        others = [] if columns[1:] and chance.random() < 0.3 else list("bc")
        columns = chance.sample(["a", *others], 1 + len(others))
        pins = [(column, chance.choice("12")) for column in columns]
        calls, row = run(out, *(step(adder(c), name=c, version=v) for c, v in pins))
        assert row == {"n": 1} | {column: f"{column} 1" for column in columns}
        assert calls == [0 if pin in paid else 2 for pin in pins]
        paid.update(pins)


def test_a_pin_follows_its_step_through_an_edit_and_a_new_name(out):
    run(out, step(adder("a"), name="first", version="1"))
    assert run(out, step(adder("b"), name="second", version="1")) == ([0], {"n": 1, "a": "a 1"})
    both = step(adder("b"), name="second", version="1"), step(adder("c"), name="first", version="1")
    assert run(out, *both) == ([0, 2], {"n": 1, "a": "a 1", "c": "c 1"})


@pytest.mark.parametrize("version", "17")
def test_a_trial_of_another_step_leaves_a_pinned_one_its_results(out, version):
    ask, rate = step(adder("a"), name="ask", version="1"), step(adder("b"), version=version)
    run(out, ask)
    map_direct(numbered([5]), rate, out, workers=0, limit=1)
    assert run(out, ask, rate) == ([0, 2], {"n": 1, "a": "a 1", "b": "b 1"})


def test_a_step_of_the_same_name_that_is_put_in_front_is_new(out):
    run(out, step(adder("a"), version="1"))
    both = step(adder("b"), version="1"), step(adder("a"), version="1")
    assert run(out, *both) == ([2, 0], {"n": 1, "b": "b 1", "a": "a 1"})


def test_of_two_like_steps_each_stays_with_the_function_before_it(out):
    def topic(row):
        return {"text": f"topic {row['n']}"}

    def question(row):
        return {"text": f"question {row['n']}"}

    def len_of(row):
        return {"length": len(row["text"])}

    ask = step(lambda row: {"reply": row["text"]}, name="ask")
    assert run(out, question, ask)[0] == [2, 2]
    assert run(out, topic, ask, question, ask)[0] == [2, 2, 0, 0]
    assert run(out, question, ask)[0] == [0, 0]
    run(out, topic, ask, question, step(len_of), ask)
    assert run(out, topic, step(len_of), ask, question, step(len_of), ask)[0][2::3] == [0, 0]

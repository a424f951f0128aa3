"""A reply is paid for once, whatever its columns are called and wherever its step stands."""

import itertools
import json

import pyarrow as pa
import pytest
from provider import Failed, text_of
from pydantic import BaseModel

from prefect_chunks import accept, chat, load, map_direct, plan, redo, status
from prefect_chunks.storage.errors import RunFailedError

USAGE = {"input_tokens": 1000, "output_tokens": 100}


class Word(BaseModel):
    word: str


def count(row):
    return {"columns": len(row)}


@pytest.fixture
def sampling(provider):
    """No two replies are the same."""
    samples = itertools.count()
    provider.answer = lambda body: f"{text_of(body)}{next(samples)}"
    return provider


@pytest.mark.parametrize("after", [[], [count]], ids=["last", "followed"])
@pytest.mark.parametrize("typed", [False, True])
def test_renaming_input_or_output_sends_nothing(provider, out, after, typed):
    provider.answer = lambda body: json.dumps({"word": text_of(body)}) if typed else text_of(body)
    renames = [("messages", "reply"), ("messages", "said"), ("q", "said"), ("reply", "a")]
    for number, (source, output) in enumerate([*renames, renames[0]]):
        rows = [{source: text} for text in "aab"]
        ask = chat("m", input=source, output=output, response_format=Word if typed else None)
        assert plan(rows, [ask, *after], out).steps["chat"].calls == (0 if number else 3)
        found = map_direct(rows, [ask, *after], out, workers=0).load().to_list()
        assert found == [
            {source: text, output: {"word": text} if typed else text, f"{output}_usage": USAGE}
            | ({"columns": 3} if after else {})
            for text in "aab"
        ]
    assert provider.asked() == list("aab")


def test_the_output_may_replace_the_input_or_stop_doing_so(provider, out):
    rows = [{"messages": [{"role": "user", "content": "a"}]}]
    replaced = map_direct(rows, chat("m", output="messages"), out).load()[0]
    assert replaced == {"messages": "A", "messages_usage": USAGE}
    added = map_direct(rows, chat("m"), out).load()[0]
    assert (added, provider.asked()) == (rows[0] | {"reply": "A", "reply_usage": USAGE}, ["a"])


def test_another_column_is_asked_for_as_far_as_its_messages_differ(provider, out):
    rows = [{"first": "a", "second": "b"}, {"first": "c", "second": "a"}]
    map_direct(rows, chat("m", input="first"), out)
    result = map_direct(rows, chat("m", input="second"), out)
    assert (result.load()["reply"][:], provider.asked()) == (["B", "A"], list("abc"))


@pytest.mark.parametrize("limit", [None, 1])
def test_steps_with_one_model_keep_their_own_replies_when_others_come_and_go(sampling, out, limit):
    def replies(*outputs):
        steps = [chat("m", output=name) for name in outputs]
        (row,) = map_direct([{"messages": "a"}], steps, out, limit=limit).load()
        return [row[name] for name in outputs]

    assert replies("x") == ["a0"]
    assert replies("y", "x", "z") == ["a1", "a0", "a2"]
    assert replies("z", "y") == ["a2", "a1"]
    assert replies("z", "renamed") == ["a2", "a1"]
    assert replies("p", "q") == ["a2", "a1"]
    assert replies("x", "q", "p") == ["a0", "a1", "a2"]
    assert len(sampling.asked()) == 3


def test_an_unfinished_runs_replies_and_its_pending_batch_outlast_a_renaming(provider, out):
    ask = chat("m", prices=(1000, 0), concurrency=1)
    with pytest.raises(RunFailedError, match="budget"):
        map_direct([{"messages": text} for text in "abcd"], ask, out, budget=2)

    rows = [{"q": text} for text in "abcd"]
    provider.intercept = lambda event: Failed(401) if event == "before poll" else None
    with pytest.raises(RunFailedError, match="stay pending"):
        map_direct(rows, chat("m", input="q", output="x", batch=True), out)
    provider.intercept = lambda event: None
    map_direct(rows, chat("m", input="q", output="y", batch=True), out)
    assert load(out).to_list() == [{"q": q, "y": q.upper(), "y_usage": USAGE} for q in "abcd"]
    assert (provider.asked(), status(out).pending) == (list("abcd"), [])


def test_accepted_replies_of_another_model_take_todays_names(provider, out):
    map_direct([{"messages": "a"}], chat("m"), out)
    accept(out)
    (row,) = map_direct([{"messages": "a"}], chat("n", output="said"), out).load()
    assert (row, provider.asked()) == ({"messages": "a", "said": "A", "said_usage": USAGE}, ["a"])


def test_the_same_request_in_another_form_is_not_sent_again(provider, out):
    first = {"messages": [{"role": "user", "content": "a"}]}
    named = {"messages": [{"name": "n", "content": "b", "role": "user"}]}
    map_direct([first], chat("m", temperature=0), out)
    table = pa.Table.from_pylist([named, first])  # Which gives the first a name of null.
    result = map_direct(table, chat("m", temperature=0.0), out)
    assert (result.load()["reply"][:], provider.asked()) == (["B", "A"], ["a", "b"])


def test_redo_leaves_the_replies_of_another_step_that_once_had_the_name(provider, out):
    first, second = (chat(model, input="q", output=model) for model in "xy")
    for steps in ([first, second], [second]):
        map_direct([{"q": "a"}], steps, out, workers=0)
    assert redo(out, lambda row: True, step="chat") == 1
    result = map_direct([{"q": "a"}], [first, second], out, workers=0)
    assert [counts.calls for counts in result.steps.values()] == [0, 1]

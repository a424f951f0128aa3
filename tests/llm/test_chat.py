"""`chat` with the real SDKs against the stand-in."""

import enum
import gc
import importlib
import json
import logging
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from jobs import files, run, script, write_jsonl
from provider import Failed, Said, text_of
from pydantic import BaseModel, field_validator

from prefect_chunks import chat, map_direct, plan, redo, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import RunFailedError, UsageError

MODELS = {"openai": "gpt-4o-mini", "anthropic": "claude-haiku-4-5"}
both = pytest.mark.parametrize("kind", MODELS)
either_way = pytest.mark.parametrize("batch", [False, True])


def rows(texts):
    return [{"messages": text} for text in texts]


def graded(least):
    class Grade(BaseModel):
        score: int

        @field_validator("score")
        @classmethod
        def high_enough(cls, score):
            if score < least:
                raise ValueError("too low")
            return score

    return Grade


def scores(body):
    return json.dumps({"score": int(text_of(body))})


@pytest.mark.parametrize(("kind", "price"), [("openai", 0.00021), ("anthropic", 0.0015)])
def test_text_and_turns_get_replies_usage_and_a_cost(provider, out, kind, price):
    turns = [
        {"role": "system", "content": "Shout."},
        {"role": "user", "content": "b", "name": None},
    ]
    ask = chat(MODELS[kind], provider=kind, output="said", temperature=0.5, extra_body={"top_k": 3})
    for source, text in ((rows("a"), "A"), (pa.Table.from_pylist(rows([turns])), "B")):
        result = map_direct(source, ask, f"{out}{text}")
        (row,) = result.load()
        assert (row["said"], row["said_usage"]) == (
            text,
            {"input_tokens": 1000, "output_tokens": 100},
        )
        assert (list(result.steps), result.cost) == (["chat"], pytest.approx(price))
    sent = provider.live[-1]
    assert (sent["model"], sent["temperature"], sent["top_k"]) == (MODELS[kind], 0.5, 3)
    assert "Shout." in str(sent["system"] if kind == "anthropic" else sent["messages"][0])


def test_only_another_request_is_paid_for(provider, out, monkeypatch):
    def sent(ask, suffix=""):
        def prompt(row):
            return {"messages": row["text"], "note": suffix}

        map_direct([{"text": "a"}, {"text": "b"}], [prompt, ask], out, workers=0)
        return len(provider.asked())

    assert sent(chat("m", max_tokens=5)) == 2
    monkeypatch.setenv("OPENAI_API_KEY", "rotated")
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    address = {"base_url": f"{provider.url}/v1/"}
    assert sent(chat("m", max_tokens=5, **address), "edited") == 0
    other = {"api_key": "k", "prices": (1, 1), "retries": 1, "batch": True, "name": "ask"}
    assert sent(chat("m", max_tokens=5, **address, **other)) == 0
    assert sent(chat("m", max_tokens=6, **address)) == sent(chat("n", max_tokens=5, **address)) == 2
    assert sent(chat("m", max_tokens=5, **address)) == 0
    with pytest.raises(RunFailedError, match=r"No reply from .*:1/v1: Cannot connect"):
        sent(chat("m", max_tokens=5, retries=0))


def test_a_run_with_nothing_to_send_does_not_even_import_the_sdk(provider, out, monkeypatch):
    map_direct(rows("ab"), chat("m"), out)
    monkeypatch.setitem(sys.modules, "openai", None)
    assert map_direct(rows("ba"), chat("m"), out).calls == 0
    with pytest.raises(UsageError, match=r"prefect-chunks\[llm\]"):
        map_direct(rows("abc"), chat("m"), out)


@both
def test_response_format_gives_a_typed_column(provider, out, kind):
    class Mood(enum.Enum):
        GLAD = "glad"

    class Review(BaseModel):
        mood: Mood
        stars: float
        tags: list[str]
        note: str | None

    provider.answer = lambda body: '{"mood": "glad", "stars": 4, "tags": ["x"], "note": null}'
    data = map_direct(rows("a"), chat("m", provider=kind, response_format=Review), out).load()
    assert data[0]["reply"] == {"mood": "glad", "stars": 4.0, "tags": ["x"], "note": None}
    assert data.features["reply"]["stars"].dtype == "float64"
    assert '"additionalProperties": false' in json.dumps(provider.live[0])


def test_a_validator_that_is_edited_in_its_file_is_applied_again_for_free(provider, tmp_path):
    code = """
        from pydantic import BaseModel, field_validator
        from prefect_chunks import chat, map_direct

        class Grade(BaseModel):
            score: int

            @field_validator("score")
            @classmethod
            def scaled(cls, score):
                return EXPRESSION

        ask = chat("m", response_format=Grade)
        print(map_direct([{"messages": "3"}], ask, "out.jsonl").rows)
    """
    provider.answer = scores
    broken = run(script(tmp_path / "job.py", code), check=False, cwd=tmp_path)
    assert "NameError" in broken.stderr
    run(script(tmp_path / "job.py", code.replace("EXPRESSION", "score * 10")), cwd=tmp_path)
    assert json.loads((tmp_path / "out.jsonl").read_text())["reply"] == {"score": 30}
    assert provider.asked() == ["3"]


@either_way
def test_an_invalid_reply_is_asked_for_again_and_paid_for(provider, out, batch):
    replies = iter(["not json", '{"score": "many"}', '{"score": 7}'])
    provider.answer = lambda body: next(replies)
    ask = chat("m", response_format=graded(0), retries=2, prices=(1000, 0), batch=batch)
    result = map_direct(rows("a"), ask, out)
    assert (result.load()[0]["reply"], result.cost) == ({"score": 7}, 1.5 if batch else 3)
    assert [name for name in files(out) if name.startswith("_pending")] == []


@either_way
def test_replies_that_a_validator_refused_are_used_once_it_is_loosened(provider, out, batch):
    def grade(least):
        ask = chat("m", response_format=graded(least), retries=1, batch=batch)
        return map_direct(rows("159"), ask, out, max_errors=2)

    provider.answer = scores
    (error,) = grade(3).load_errors()
    assert (provider.asked(), "score: Value error, too low" in error["error"]) == (
        list("1159"),
        True,
    )
    assert [row["reply"]["score"] for row in grade(0).load()] == [1, 5, 9]
    assert (grade(6).errors, provider.asked()) == (2, [])

    provider.answer = lambda body: '{"score": 8}'
    redo(out, errors=True, step="chat")
    assert ([row["reply"]["score"] for row in grade(6).load()], provider.asked()) == (
        [8, 8, 9],
        ["1", "5"],
    )


@both
@either_way
def test_a_refused_cut_off_or_bad_request_is_its_rows_error_and_sent_once(
    provider, out, kind, batch
):
    said = {
        "b": Said("no", "refused"),
        "c": Said("half an ans", "cut"),
        "d": Failed(400, "too long"),
    }
    provider.answer = lambda body: said.get(text_of(body), "line\u2028break")
    ask = chat("m", provider=kind, prices=(1000, 0), batch=batch)
    result = map_direct(rows([*"abcd", None]), ask, out, max_errors=4)
    assert (result.load()["reply"][:], provider.asked()) == (["line\u2028break"], list("abcd"))
    causes = "refused", "cut off", "too long", "must be text"
    assert all(map(str.__contains__, result.load_errors()["error"], causes, strict=True))
    assert (result.errors, result.cost) == (4, 1.5 if batch else 3)


@both
@either_way
def test_a_reply_that_is_no_unicode_costs_only_its_row(provider, out, kind, batch):
    provider.answer = lambda body: "ok" if text_of(body) == "a" else "\ud83d"
    result = map_direct(rows("ab"), chat("m", provider=kind, batch=batch), out, max_errors=1)
    assert (result.rows, provider.asked()) == (1, ["a", "b"])


def test_replies_are_parsed_although_they_used_up_the_budget(provider, out):
    provider.answer = scores
    ask = chat("m", response_format=graded(0), prices=(1000, 0), concurrency=1)
    assert map_direct(rows("12"), ask, out, budget=2).rows == 2
    assert plan(rows("123"), ask, out).cost == 1


def test_its_defaults_outlast_a_busy_api_and_yield_to_the_jobs(provider, out):
    provider.seconds, provider.capacity = 0.01, 5
    assert map_direct(rows(map(str, range(100))), chat("m"), out).rows == 100
    provider.capacity, provider.most_running = None, 0
    map_direct(rows("abcdefgh"), chat("m"), f"{out}2", concurrency=2)
    assert provider.most_running == 2
    provider.answer = lambda body: Failed(500)
    provider.asked()
    with pytest.raises(RunFailedError):
        map_direct(rows("a"), step(chat("m"), retries=1), f"{out}3", retries=3)
    assert provider.asked() == ["a", "a"]


def test_a_budget_needs_a_price_before_any_step_sends_a_request(provider, out):
    steps = [chat("gpt-4o-mini", output="first"), chat("home-made")]
    with pytest.raises(UsageError, match="price of 'home-made' is not known"):
        map_direct(rows("a"), steps, out, budget=1)
    assert provider.asked() == []

    ask, source = chat("home-made", prices=(500, 5000), concurrency=1), rows("abcde")
    with pytest.raises(RunFailedError, match=r"spent \$2.00"):
        map_direct(source, ask, out, budget=2)
    assert plan(source, ask, out).cost == map_direct(source, ask, out, budget=3).cost == 3
    assert provider.asked() == list("abcde")


@either_way
def test_a_refused_key_stops_at_once_and_is_never_shown(provider, out, caplog, batch):
    key, refusals = "sk-only-in-the-call", []
    provider.intercept = lambda event: refusals.append(event) or Failed(401, f"Wrong key {key}")
    ask = chat("m", api_key=key, concurrency=2, batch=batch)
    with caplog.at_level(logging.INFO, "prefect_chunks"), pytest.raises(RunFailedError) as failure:
        map_direct(rows(map(str, range(100))), ask, out, max_errors=100)
    assert (provider.keys, len(refusals) <= 2) == ({f"Bearer {key}"}, True)
    assert "Check the key" in str(failure.value)
    assert key not in str(failure.value) + caplog.text


def test_a_local_server_needs_no_key_and_worker_processes_can_ask(provider, out, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY")
    provider.answer = scores
    ask = chat("gpt-4o-mini", response_format=graded(0), workers=1)
    result = map_direct(rows("12"), ask, out)
    assert (result.load()["reply"][:], result.cost) == (
        [{"score": 1}, {"score": 2}],
        pytest.approx(0.00042),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"provider": "x"},
        {"n": 2},
        {"batched": True},
        {"prices": 3},
        {"response_format": int},
        {"budget": 1},
        {"api_key": b"k"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_argument_that_cannot_work_is_refused_where_it_is_written(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        chat("m", **options)


def test_the_garbage_collector_waits_longer_only_while_requests_are_made(provider, out):
    usual, seen = gc.get_threshold(), []
    provider.answer = lambda body: seen.append(gc.get_threshold()[0]) or Failed(400)
    with pytest.raises(RunFailedError):
        map_direct(rows("a"), chat("m"), out)
    assert (seen, gc.get_threshold()) == ([50_000], usual)


@either_way
@pytest.mark.parametrize(("retries", "attempts"), [(0, 1), (None, 6)])
def test_the_jobs_retries_hold_also_when_they_are_0(provider, out, batch, retries, attempts):
    provider.answer = lambda body: Failed(500)
    with pytest.raises(RunFailedError):
        map_direct(rows("a"), chat("m", batch=batch), out, retries=retries)
    assert len(provider.asked()) == attempts


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.usefixtures("prefect_server")
def test_the_flow_and_the_command_tell_no_retries_from_unset(provider, out, tmp_path):
    provider.answer = lambda body: Failed(500)
    source = write_jsonl(tmp_path / "rows.jsonl", rows("a"))
    script(tmp_path / "asks.py", "from prefect_chunks import chat\nask = chat('m')")
    for flags, attempts in (([], 6), (["--retries", "0"], 1)):
        assert main(["run", source, f"{tmp_path}/asks.py:ask", out, *flags]) == 1
        assert len(provider.asked()) == attempts


@either_way
def test_only_clean_results_removes_invalid_replies_and_it_spares_the_rest(provider, out, batch):
    def grade(least):
        ask = chat("m", response_format=graded(least), retries=0, batch=batch)
        return map_direct(rows("159"), ask, out, max_errors=1)

    def notes():
        return sorted(path.name.partition("-")[0] for path in Path(out).glob("_pending/*/*"))

    provider.answer = scores
    grade(3)
    provider.intercept = lambda event: Failed(401) if event == "before poll" else None
    with pytest.raises(RunFailedError, match="stay pending"):
        map_direct(rows("7"), chat("other", batch=True), out, force=True)
    provider.intercept = lambda event: None
    for flags in ([], ["--unpublished"], ["--results", "--dry-run"]):
        assert (main(["clean", out, *flags]), notes()) == (0, ["unused", "waiting"])
    assert (main(["clean", out, "--results"]), notes()) == (0, ["waiting"])
    assert len(list(Path(out, "_pending").iterdir())) == 1
    provider.asked()
    assert (grade(0).rows, provider.asked()) == (3, ["1"])


def test_a_plan_prices_a_trials_tokens_for_todays_model_and_batch(provider, out):
    source = rows("abcde")
    map_direct(source, chat("gpt-4o-mini"), out, limit=1)
    for ask, cost in (
        (chat("gpt-4o-mini", batch=True), 4 * 0.000105),
        (chat("gpt-4o"), 5 * 0.0035),
    ):
        assert plan(source, ask, out).cost == pytest.approx(cost)
        assert map_direct(source, ask, out).cost == pytest.approx(cost)


def test_a_missing_column_is_named_and_not_retried(provider, out):
    with pytest.raises(RunFailedError, match="takes the column 'messages', which this input lacks"):
        map_direct([{"text": "a"}], chat("m"), out, retries=1000)


@both
def test_a_key_may_end_in_a_line_break_and_is_still_never_shown(provider, out, monkeypatch, kind):
    monkeypatch.setenv(f"{kind.upper()}_API_KEY", "in-a-variable\n")
    for key, given in (("in-a-variable", None), ("in-the-call", "in-the-call\r\n")):
        provider.keys, provider.answer = set(), lambda body, key=key: Failed(401, f"Wrong: {key}")
        with pytest.raises(RunFailedError, match="Wrong: ") as failure:
            map_direct(rows("a"), chat("m", provider=kind, api_key=given), out)
        assert [sent.removeprefix("Bearer ") for sent in provider.keys] == [key]
        assert key not in str(failure.value)


def test_a_wrong_address_is_named_as_a_cause(provider, out):
    with pytest.raises(UsageError, match="does not start with http"):
        map_direct(rows("a"), chat("m", base_url=provider.url.removeprefix("http://")), out)
    with pytest.raises(RunFailedError, match="Check the key, the address"):
        map_direct(rows("a"), chat("m", base_url=provider.url), out)  # Without /v1.


def test_a_dict_that_anthropic_would_leave_empty_is_refused_before_a_request(provider, out):
    class Tally(BaseModel):
        counts: list[dict[str, int]] | None

    with pytest.raises(UsageError, match="Tally has a dict"):
        map_direct(rows("a"), chat("m", provider="anthropic", response_format=Tally), out)
    assert provider.asked() == []


@both
def test_the_steps_timeout_is_the_only_one(provider, out, monkeypatch, kind):
    sdk = importlib.import_module(kind)
    monkeypatch.setattr(sdk.DEFAULT_TIMEOUT, "read", 0.01)
    provider.seconds = 0.2
    with pytest.raises(RunFailedError, match=r"no result within timeout=0\.05"):
        map_direct(rows("a"), chat("m", provider=kind), out, timeout=0.05, retries=0)
    assert map_direct(rows("a"), chat("m", provider=kind), out, timeout=3600, retries=0).rows == 1


def test_chat_without_a_model_or_with_several_inputs_says_what_to_write():
    with pytest.raises(UsageError, match="In the list, write chat"):
        chat({"messages": "a row"})
    with pytest.raises(UsageError, match="each name one column"):
        chat("m", input=["text", "id"])

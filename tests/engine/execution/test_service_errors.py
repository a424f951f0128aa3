"""What the errors of a service mean for a call, a step and a run."""

import asyncio
import logging
import time
import urllib.error

import anthropic
import botocore.exceptions
import httpx
import openai
import pytest
from jobs import note, noted
from provider import Failed

from prefect_chunks import load, map_direct
from prefect_chunks.engine import observer
from prefect_chunks.engine.execution.diagnosis import diagnose
from prefect_chunks.storage.errors import RunFailedError


def http_error(status, **headers):
    request = httpx.Request("GET", "http://127.0.0.1:1")
    return httpx.HTTPStatusError(
        "", request=request, response=httpx.Response(status, headers=headers)
    )


def with_openai():
    client = openai.AsyncOpenAI(max_retries=0)

    async def ask(row):
        turns = [{"role": "user", "content": str(row["index"])}]
        reply = await client.chat.completions.create(model="m", messages=turns)
        return {"reply": reply.choices[0].message.content}

    return ask


def with_anthropic():
    client = anthropic.Anthropic(max_retries=0)

    def ask(row):
        turns = [{"role": "user", "content": str(row["index"])}]
        return {
            "reply": client.messages.create(model="m", max_tokens=9, messages=turns).content[0].text
        }

    return ask


@pytest.mark.parametrize(
    ("status", "attempts"),
    [(400, 1), (401, 1), (404, 1), (422, 1), (408, 3), (409, 3), (429, 3), (503, 3)],
)
@pytest.mark.usefixtures("provider")
def test_a_websites_error_is_one_rows_and_is_retried_only_if_that_can_help(
    out, log, status, attempts
):
    def fetch(row):
        note(log, row["index"])
        if row["index"] == 1:
            raise RuntimeError("wrapped") from http_error(status)
        return {}

    result = map_direct(range(3), fetch, out, retries=2, max_errors=1, workers=0)
    assert (result.rows, result.errors, noted(log).count(1)) == (2, 1, attempts)


def test_the_errors_of_other_clients_are_understood():
    def aws(code):
        about = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": 400}}
        return botocore.exceptions.ClientError(about, "InvokeModel")

    errors = aws("ThrottlingException"), aws("ValidationException"), OSError()
    assert [diagnose(error).kind for error in errors] == ["throttled", "final", "transient"]
    assert diagnose(urllib.error.HTTPError("", 403, "", {}, None)).kind == "final"
    assert diagnose(http_error(429, **{"retry-after-ms": "250", "retry-after": "1"})).wait == 0.25


@pytest.mark.parametrize(
    ("function", "refusal"),
    [
        (with_openai, Failed(401, "invalid_api_key")),
        (with_openai, Failed(429, "insufficient_quota")),
        (with_anthropic, Failed(429, "enforced_spend_limit_reached")),
        (with_anthropic, Failed(400, "Your credit balance is too low")),
    ],
)
def test_a_refused_key_or_spent_quota_stops_the_run_and_keeps_the_version(
    provider, out, function, refusal
):
    options = {"concurrency": 4, "retries": 3, "max_errors": 1000}
    map_direct(range(20), function(), out, **options)
    provider.asked()
    provider.answer = lambda body: "ok" if len(provider.live) <= 10 else refusal
    with pytest.raises(RunFailedError, match="would refuse every call"):
        map_direct(range(200), function(), out, **options)
    assert len(provider.asked()) <= 10 + 4
    assert len(load(out)) == 20


def test_a_step_whose_calls_all_fail_publishes_nothing_unless_it_reuses_some(out):
    def invert(row):
        return {"inverse": 1 / row["n"]}

    with pytest.raises(RunFailedError, match=r"Every call of invert failed.*ZeroDivisionError"):
        map_direct([{"n": 0}] * 3, invert, out, max_errors=100, workers=0)
    map_direct([{"n": 1}], invert, out, workers=0)
    result = map_direct([{"n": 1}, {"n": 0}], invert, out, max_errors=100, workers=0)
    assert (result.rows, result.errors) == (1, 1)


@pytest.mark.usefixtures("provider")
@pytest.mark.parametrize("kind", ["async", "threads"])
def test_a_429_slows_the_step_until_the_service_has_room_again(out, kind):
    running, seen, refused = [], [], []

    def arrive(row):
        if len(seen) < 150 and len(running) >= 4:
            refused.append(row["index"])
            raise http_error(429)
        running.append(1)
        seen.append(len(running))

    async def on_loop(row):
        arrive(row)
        await asyncio.sleep(0.02)
        return {"left": running.pop()}

    def in_thread(row):
        arrive(row)
        time.sleep(0.02)
        return {"left": running.pop()}

    function = on_loop if kind == "async" else in_thread
    result = map_direct(range(500), function, out, concurrency=32, retries=6)
    assert result.rows == 500
    assert len(refused) < 60
    assert max(seen[150:]) > 16


def test_a_wait_that_one_call_is_asked_for_holds_the_others_and_is_logged(out, caplog, monkeypatch):
    monkeypatch.setattr(observer, "_LONG_WAIT_SECONDS", 0)
    starts = []

    async def ask(row):
        starts.append(time.monotonic())
        if len(starts) == 1:
            raise http_error(429, **{"retry-after-ms": "1200"})
        return {}

    with caplog.at_level(logging.INFO, "prefect_chunks"):
        map_direct(range(6), ask, out, concurrency=3, retries=1)
    assert starts[1] - starts[0] >= 1.2
    assert caplog.text.count("as the service asked") == 1


def test_an_async_client_works_in_the_notebooks_own_loop_between_runs(provider, out):
    ask = with_openai()

    async def cells():
        for rows in (8, 16):
            map_direct(range(rows), ask, out, concurrency=4)
            assert await asyncio.wait_for(ask({"index": "by hand"}), 30) == {"reply": "BY HAND"}

    asyncio.run(cells())
    assert provider.asked() == sorted([*map(str, range(16)), "by hand", "by hand"])

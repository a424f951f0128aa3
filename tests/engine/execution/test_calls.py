"""Calls to a service that is slow, flaky or rationed."""

import asyncio
import email.utils
import json
import threading
import time
import urllib.error

import httpx
import pytest
from jobs import drain, failing, note, noted, numbered, squared, squarer

from prefect_chunks import load_errors, map_direct
from prefect_chunks.engine.execution import journal
from prefect_chunks.engine.execution.diagnosis import diagnose
from prefect_chunks.storage.errors import RunFailedError


def too_many_requests(wait):
    response = httpx.Response(429, headers={"Retry-After": wait})
    return httpx.HTTPStatusError(
        "429", request=httpx.Request("GET", "http://127.0.0.1"), response=response
    )


def test_a_retry_repeats_only_its_call_on_a_fresh_row_after_the_wait_asked_for(out, log):
    def flaky(row):
        row["seen"].append(1)
        note(log, [row["n"], time.monotonic()])
        if row["n"] == 1 and len(noted(log)) == 2:
            raise too_many_requests("1")
        return row

    result = map_direct([{"n": n, "seen": []} for n in range(3)], flaky, out, retries=2, workers=0)
    calls = noted(log)
    assert ([n for n, _ in calls], result.load()["seen"][:]) == ([0, 1, 1, 2], [[1]] * 3)
    assert calls[2][1] - calls[1][1] >= 1


def test_retry_after_is_read_as_seconds_or_a_date_from_any_client():
    def retry_after(error):
        return diagnose(error).wait

    date = email.utils.formatdate(time.time() + 100, usegmt=True)
    assert 90 < retry_after(too_many_requests(date)) <= 100
    assert retry_after(urllib.error.HTTPError("", 429, "", {"retry-after": "7"}, None)) == 7
    assert retry_after(too_many_requests("soon")) == retry_after(ValueError()) == 0


def test_a_timeout_interrupts_an_async_call_and_keeps_any_result_that_arrives(out, log):
    async def ask(row):
        note(log, row["n"])
        if row["n"] == 0 and noted(log).count(0) == 1:
            await asyncio.sleep(1000)
        time.sleep(0.3 * row["n"])  # Late, but it arrives.
        return {"square": row["n"] ** 2}

    result = map_direct(numbered(range(2)), ask, out, timeout=0.1, retries=1)
    assert (result.load().to_list(), sorted(noted(log))) == (squared(range(2)), [0, 0, 1])
    with pytest.raises(RunFailedError, match=r"timeout=0.1"):
        map_direct(range(1), lambda row: asyncio.sleep(1000), f"{out}2", timeout=0.1, workers=0)


@pytest.mark.parametrize(
    "options", [{"workers": 2}, {"concurrency": 50}, {"workers": 2, "concurrency": 8}]
)
def test_a_rate_limit_holds_across_workers(out, options):
    result = map_direct(
        range(50), lambda row: {"at": time.monotonic()}, out, rate_limit="20/second", **options
    )
    starts = sorted(result.load()["at"])
    assert min(later - earlier for earlier, later in zip(starts, starts[20:], strict=False)) > 0.95


@pytest.mark.parametrize("chunk_size", [None, 10, 1000])
@pytest.mark.parametrize("kind", ["async", "threads"])
def test_concurrency_is_kept_full_past_one_slow_call(out, kind, chunk_size):
    """The first call ends last, and the others end only in full groups of 199."""
    total, state = 1 + 2 * 199, {"now": 0, "most": 0, "ended": 0}
    barrier = (asyncio.Barrier if kind == "async" else threading.Barrier)(199)
    lock = threading.Lock()

    def count(change):
        with lock:
            state["now"] += change
            state["most"], state["ended"] = (
                max(state["most"], state["now"]),
                state["ended"] + (change < 0),
            )
        return {}

    async def on_loop(row):
        count(1)
        while row["index"] == 0 and state["ended"] < total - 1:
            await asyncio.sleep(0.01)
        if row["index"]:
            await barrier.wait()
        return count(-1)

    def in_thread(row):
        count(1)
        while row["index"] == 0 and state["ended"] < total - 1:
            time.sleep(0.01)
        if row["index"]:
            barrier.wait(100)
        return count(-1)

    transform = on_loop if kind == "async" else in_thread
    map_direct(range(total), transform, out, concurrency=200, chunk_size=chunk_size)
    assert state == {"now": 0, "most": 200, "ended": total}


def test_failed_rows_are_set_aside_and_alone_retried(place, log):
    def run():
        return map_direct(numbered(range(10)), squarer(log), place, max_errors=2, workers=0)

    failing(log, 2, 5, 7)
    with pytest.raises(RunFailedError, match="cannot square 7"):
        run()
    failing(log, 2, 7)
    result = run()
    assert (result.errors, result.load().to_list()) == (2, squared([0, 1, 3, 4, 5, 6, 8, 9]))
    errors = load_errors(place).to_list()
    assert [(json.loads(e["input"]), e["error"]) for e in errors] == [
        ({"n": n}, f"ValueError: cannot square {n}") for n in (2, 7)
    ]
    assert (run().version, run().calls) == (1, 2)
    failing(log), drain(log)
    result = run()
    assert (drain(log), result.errors, result.load().to_list()) == ([2, 7], 0, squared(range(10)))
    assert len(result.load_errors()) == 0


def test_a_failed_batch_is_one_error_and_sets_aside_each_of_its_rows(out):
    def invert(batch):
        return {"inverse": [1 / n for n in batch["index"]]}

    result = map_direct(range(6), invert, out, batched=True, batch_size=3, max_errors=1, workers=0)
    assert (result.errors, len(result.load_errors()), result.load()["index"][:]) == (
        3,
        3,
        [3, 4, 5],
    )


@pytest.mark.parametrize(
    ("transform", "batched"),
    [(None, False), (lambda row: {}, False), (lambda b: {"m": b["n"]}, True)],
)
def test_a_malformed_record_is_named_and_counts_toward_max_errors(
    tmp_path, out, transform, batched
):
    source = tmp_path / "in.jsonl"
    source.write_text('{"n": 1}\n\n{"n": \n{"n": 3}\n')
    options = {"batched": batched, "workers": 0, "chunk_size": 3}
    with pytest.raises(RunFailedError, match=r"in\.jsonl, line 3: not valid JSON"):
        map_direct(source, transform, out, **options)
    result = map_direct(source, transform, out, max_errors=1, **options)
    assert (result.load()["n"][:], result.load_errors()["input"][:]) == ([1, 3], ['{"n":'])


def test_a_chunk_that_runs_for_long_keeps_few_files_and_all_its_calls(out, log, monkeypatch):
    from jobs import checkpoints

    monkeypatch.setattr(journal, "_LOCAL_SECONDS", 0)
    monkeypatch.setattr(journal, "_FILES_A_LEVEL", 3)
    options = {"chunk_size": 30, "workers": 0}
    failing(log, 29)
    with pytest.raises(RunFailedError):
        map_direct(numbered(range(30)), squarer(log), out, rate_limit="15/second", **options)
    for suffix in (".calls", ".rows"):
        assert 0 < sum(name.endswith(suffix) for name in checkpoints(out)) <= 7
    failing(log)
    result = map_direct(numbered(range(30)), squarer(log), out, **options)
    assert (result.calls, result.load().to_list()) == (1, squared(range(30)))


def test_chunks_that_start_together_share_one_event_loop(monkeypatch):
    from concurrent.futures import ThreadPoolExecutor

    from prefect_chunks.engine.execution import loop

    real = loop.Loop
    monkeypatch.setattr(loop, "_loops", {})
    monkeypatch.setattr(loop, "Loop", lambda: time.sleep(0.05) or real())
    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(lambda _: loop.event_loop(), range(4)))) == 1

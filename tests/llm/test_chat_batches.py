"""`chat(batch=True)`: whatever happens, no request is submitted twice and none is forgotten."""

import multiprocessing
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
from jobs import files
from provider import Failed, text_of

from prefect_chunks import chat, load, map_direct, plan, status
from prefect_chunks.llm import batches
from prefect_chunks.llm.anthropic import Anthropic
from prefect_chunks.llm.openai import OpenAI
from prefect_chunks.storage.errors import RunFailedError
from prefect_chunks.storage.local import LocalFolder

both = pytest.mark.parametrize("kind", ["openai", "anthropic"])
SLOW_TO_IMPORT = ["openai.resources", "anthropic.resources", "aiohttp.web", "pandas", "pytest"]
SLOW_TO_IMPORT += [
    "prefect_chunks.engine.run",
    "prefect_chunks.llm.chat",
    "prefect_chunks.storage.status",
]


def ask(texts, out, kind="openai", batch=True, retries=5, model="m", **options):
    """Live, a request costs $1."""
    step = chat(model, provider=kind, batch=batch, prices=(1000, 0), retries=retries)
    return map_direct([{"messages": text} for text in texts], step, out, **options)


def sizes(provider):
    return [len(batch.requests) for batch in provider.batches]


def interrupted(provider, monkeypatch, *arguments, **options):
    """Submit, and press Ctrl-C during the wait."""

    def pauses():
        yield 0
        raise KeyboardInterrupt

    provider.holding = True
    with monkeypatch.context() as patch:
        patch.setattr(batches, "_pauses", pauses)
        with pytest.raises(KeyboardInterrupt):
            ask(*arguments, **options)
    provider.holding = False


@pytest.fixture
def small_batches(provider, monkeypatch):
    provider.most_requests = 3
    for kind in (OpenAI, Anthropic):
        monkeypatch.setattr(kind, "most_requests", 3)


@pytest.mark.parametrize(
    ("kind", "place"), [("openai", "s3"), ("anthropic", "disk")], indirect=["place"]
)
@pytest.mark.usefixtures("small_batches")
def test_only_misses_are_submitted_all_before_any_wait_and_at_half_price(provider, place, kind):
    events = []
    trial = ask("abcdefghi", place, kind, batch=False, limit=2)
    features = trial.load().features
    provider.intercept = lambda event: events.append(event)
    result = ask("abcdefghi", place, kind)
    assert (sizes(provider), provider.asked()) == ([3, 3, 1], list("abcdefghi"))
    assert events[: events.index("before poll")].count("after create") == 3
    assert (trial.cost, result.cost, result.calls, result.calls_reused) == (2, 3.5, 7, 2)
    assert result.load()["reply"][:] == list("ABCDEFGHI")
    assert result.load().features == features
    assert (ask("ihgfedcba", place, kind, batch=False).calls, provider.asked()) == (0, [])
    assert [name for name in files(place) if name.startswith(("_pending", "_checkpoints"))] == []
    assert [name for name in provider.files if name.startswith("file-")] == []


def test_the_table_of_prices_halves_too_and_batches_are_split_by_size(provider, out, monkeypatch):
    monkeypatch.setattr(OpenAI, "most_bytes", 3000)
    rows = [{"messages": letter * 1000} for letter in "abcde"]
    result = map_direct(rows, chat("gpt-4o-mini", batch=True), out)
    assert (sizes(provider), result.cost) == ([2, 2, 1], pytest.approx(5 * 0.000105))


@both
def test_expired_and_failed_requests_alone_are_sent_again(provider, out, kind):
    failures = {"b": [Failed(408)], "c": [Failed(500)] * 2, "d": [Failed(408)] * 9}
    provider.answer = lambda body: (failures.get(text_of(body)) or ["ok"]).pop()
    result = ask("abcd", out, kind, retries=2, max_errors=1)
    assert (provider.asked(), result.rows, result.errors) == (list("abbcccddd"), 3, 1)
    assert "expired" in result.load_errors()[0]["error"]


@both
def test_pending_batches_are_listed_and_found_from_another_machine(
    provider, tmp_path, monkeypatch, kind
):
    here, there = str(tmp_path / "here"), str(tmp_path / "there")
    samples = iter(range(9))
    provider.answer = lambda body: str(next(samples))
    interrupted(provider, monkeypatch, "aab", here, kind)
    (line,) = status(here).pending
    assert line.startswith(f"{kind} batch batch_0: 3 requests to m")
    assert plan([{"messages": "a"}], chat("m", provider=kind), here).pending == [line]

    shutil.move(here, there)
    result = ask("caaa", there, kind, batch=False)
    assert (sizes(provider), provider.asked(), status(there).pending) == ([3], list("aaabc"), [])
    assert len(set(result.load()["reply"])) == 4
    assert (ask("caaab", there, kind).rows, provider.asked()) == (5, [])


def test_a_batch_outlives_another_models_run_a_refresh_and_a_wrong_key(provider, out, monkeypatch):
    ask("ab", out)
    interrupted(provider, monkeypatch, "ab", out, refresh=True)
    provider.intercept = lambda event: Failed(404)
    with pytest.raises(RunFailedError, match="1 batches stay pending"):
        ask("ab", out)
    provider.intercept = lambda event: None
    ask("ab", out, model="other")
    assert len(status(out).pending) == 1
    assert (ask("ab", out).cost, sizes(provider), status(out).pending) == (1, [2, 2, 2], [])


@both
@pytest.mark.parametrize(
    ("event", "failure"),
    [
        ("after", Failed(0)),
        ("after", Failed(500)),
        ("before", Failed(500)),
        ("before", Failed(429)),
    ],
)
def test_a_lost_or_failed_create_is_looked_for_before_it_is_repeated(
    provider, out, kind, event, failure
):
    failures = [failure]

    def intercept(now):
        if now == f"{event} create" and failures:
            for number in range(3):  # Other people's, of the same size.
                body = {
                    "model": "m",
                    "max_tokens": 1,
                    "messages": [{"role": "user", "content": "x"}],
                }
                provider.add(
                    kind, [(f"{number}-{n}", body) for n in range(2)], {"input_file_id": ""}
                )
            return failures.pop()

    provider.intercept = intercept
    assert (ask("ab", out, kind).load()["reply"][:], provider.asked()) == (["A", "B"], ["a", "b"])


@both
def test_a_batch_that_was_long_on_its_way_is_still_given_time_to_be_listed(
    provider, out, monkeypatch, kind
):
    monkeypatch.setattr(batches, "LISTING_SECONDS", 600)
    passed, unlisted = [], []
    clock = SimpleNamespace(time=lambda: time.time() + sum(passed), sleep=time.sleep)
    monkeypatch.setattr(batches, "time", clock)

    def intercept(event):
        if event == "after create" and not passed:
            passed.append(900)
            unlisted.append(provider.batches.pop())
            return Failed(0)
        if event == "after list" and unlisted:
            provider.batches.append(unlisted.pop())

    provider.intercept = intercept
    assert (ask("ab", out, kind).rows, provider.asked()) == (2, ["a", "b"])


def test_a_run_stops_where_anthropic_leaves_it_uncertain_which_batch_is_ours(provider, out):
    def intercept(event):
        if event == "after create":
            provider.add("anthropic", [("theirs", provider.batched[0])], {})
            return Failed(0)

    provider.intercept, provider.holding = intercept, True
    with pytest.raises(RunFailedError, match=r"uncertain.*batch_1, batch_0"):
        ask("a", out, "anthropic")
    assert "not confirmed" in status(out).pending[0]
    provider.holding = False
    assert (ask("a", out, "anthropic").rows, provider.asked()) == (1, ["a"])


@both
def test_a_batch_that_is_cancelled_at_the_provider_stops_the_run(provider, out, monkeypatch, kind):
    interrupted(provider, monkeypatch, "abc", out, kind)
    provider.end(provider.batches[0], cancel_after=1)
    with pytest.raises(RunFailedError, match="batch_0 was cancelled"):
        ask("abc", out, kind)
    assert (ask("abc", out, kind).rows, provider.asked()) == (3, list("abbcc"))


def test_a_spent_quota_inside_a_batch_publishes_nothing(provider, out):
    provider.answer = lambda body: (
        "ok" if text_of(body) == "a" else Failed(429, "insufficient_quota")
    )
    with pytest.raises(RunFailedError, match="would refuse every call"):
        ask("abc", out, max_errors=9)
    assert (sizes(provider), status(out).version, status(out).unpublished_calls) == ([3], None, 1)


def test_a_short_queue_gets_smaller_batches(provider, out):
    provider.queue = 3
    assert (ask("abcdefgh", out, retries=0).rows, provider.asked()) == (8, list("abcdefgh"))
    assert sizes(provider) == [8, 4, 2, 2, 2, 2]


def test_submissions_stay_within_the_budget_by_estimate(provider, out):
    def within(budget):
        step = chat("m", batch=True, prices=(0, 10_000), max_tokens=200)  # $0.50, and at most $1.
        return map_direct([{"messages": t} for t in "abcdefghij"], step, out, budget=budget)

    with pytest.raises(RunFailedError, match=r"One request alone may cost \$1.00"):
        within(0.9)
    with pytest.raises(RunFailedError, match=r"spent \$3.00.* 4 calls left"):
        within(3.2)
    assert sizes(provider) == [3, 3]
    assert (within(10).cost, provider.asked()) == (2, list("abcdefghij"))


def test_a_batch_for_rows_that_have_gone_counts_toward_the_run_that_collects_it(
    provider, out, monkeypatch
):
    interrupted(provider, monkeypatch, "ab", out)
    result = ask("c", out)
    assert (result.calls, result.cost, ask("ab", out).cost) == (1, 1.5, 0)


def test_a_batch_whose_replies_were_saved_before_a_stop_is_not_counted_again(
    provider, out, monkeypatch
):
    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(batches.Batches, "_forget", stop)
        with pytest.raises(KeyboardInterrupt):
            ask("ab", out)
    assert (status(out).cost, ask("abc", out).cost) == (1, 0.5)
    assert (provider.asked(), status(out).pending) == (list("abc"), [])


def victim(out, kind, environment, operations):
    """Dies before and after each write or deletion of a note or a result, at the given count."""
    os.environ.update(environment)
    batches.FIRST_PAUSE, OpenAI.most_requests, Anthropic.most_requests = 0.005, 3, 3
    points = iter(range(operations, -1, -1))

    def dying(method):
        def operate(folder, name, *rest):
            counts = "waiting-" in str(name) or ".calls" in str(name)
            for action in (lambda: method(folder, name, *rest), lambda: None):
                if counts and next(points) == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                action()

        return operate

    LocalFolder.write, LocalFolder.delete = dying(LocalFolder.write), dying(LocalFolder.delete)
    ask("abaa", out, kind)


AT_REQUESTS = ["before create", "after create", "after poll", "after results"]
# Two batches, each with two notes, a file of results and a deletion: before and after each.
EVERY_POINT = [*AT_REQUESTS, *range(16)]


@both
@pytest.mark.parametrize(
    "points",
    [["after create", 9], pytest.param(EVERY_POINT, marks=pytest.mark.slow)],
    ids=["some", "all"],
)
@pytest.mark.usefixtures("small_batches")
def test_a_kill_at_any_point_of_submit_poll_and_collect_loses_and_repeats_nothing(
    provider, tmp_path, kind, points
):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_TO_IMPORT)
    samples = iter(range(10_000))
    provider.answer = lambda body: f"{text_of(body)}{next(samples)}"
    for point in points:
        out, operations = str(tmp_path / f"out {point}"), 99 if point in AT_REQUESTS else point
        child = processes.Process(target=victim, args=(out, kind, provider.environment, operations))

        def intercept(event, point=point, child=child):
            if event == point:
                os.kill(child.pid, signal.SIGKILL)
                return Failed(500)

        provider.intercept = intercept
        child.start()
        child.join()
        provider.intercept = lambda event: None
        assert child.exitcode == -signal.SIGKILL, point
        ask("abaa", out, kind)
        replies = load(out)["reply"][:]
        assert ([reply[0] for reply in replies], len(set(replies))) == (list("abaa"), 4), point
        assert (provider.asked(), status(out).pending) == (list("aaab"), []), point

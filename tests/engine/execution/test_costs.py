"""`spend`, `budget`, and where dollars are shown."""

import asyncio
import logging

import pytest
from jobs import drain, note, noted

from prefect_chunks import map_direct, plan, spend, status, step
from prefect_chunks.cli import main
from prefect_chunks.engine import observer
from prefect_chunks.storage.errors import NotPublishedError, RunFailedError, UsageError


def buyer(log, price=0.25):
    def buy(row):
        note(log, row["index"])
        spend(price)
        return {"bought": row["index"]}

    return buy


def free(row):
    return {"twice": 2 * row["bought"]}


def test_a_run_and_a_plan_know_their_dollars(out, log, caplog, capsys):
    steps = [step(buyer(log)), free]
    assert plan(range(4), steps, out).cost is None
    first = map_direct(range(4), steps, out, workers=0)
    assert (first.cost, first.steps["buy"].cost, first.steps["free"].cost) == (1, 1, None)
    assert (plan(range(4), steps, out).cost, plan(range(10), steps, out).cost) == (0, 1.5)
    assert plan(range(10), [step(buyer(log, 0.5)), free], out).cost == 2.5  # By the earlier code's.

    with caplog.at_level(logging.INFO, "prefect_chunks"):
        assert map_direct(range(10), steps, out, workers=0).cost == 1.5
    assert "$1.50 spent, $1.00 saved by reuse." in caplog.text
    assert (status(out).cost, status(out).cost_projected, status(out).cost_saved) == (1.5, 1.5, 1)
    main(["status", out])
    assert "cost saved 1.0000" in " ".join(capsys.readouterr().out.split())
    assert map_direct(range(10), steps, out, workers=0).cost == 0


def test_a_job_without_costs_shows_none(out):
    assert map_direct(range(2), lambda row: {}, out, workers=0).cost is None
    assert (status(out).cost, plan(range(3), lambda row: {}, out).cost) == (None, None)


def test_failed_attempts_count(out, log):
    def flaky(row):
        note(log, 0)
        spend(1)
        return {"inverse": 1 / (len(noted(log)) - 1)}

    assert map_direct(range(1), flaky, out, retries=1, workers=0).cost == 2


def test_the_progress_line_projects_the_cost(out, log, monkeypatch):
    lines = []

    def displays(self, progress):
        return [lambda: progress.ended.wait() and lines.append(progress.line())]

    monkeypatch.setattr(observer.Observer, "displays", displays)
    with pytest.raises(RunFailedError, match=r"spent \$1.00.* 16 calls left, for about \$4.00"):
        map_direct(range(20), buyer(log), out, budget=1, workers=0)
    assert lines[0].endswith("$1.00 spent, $5.00 projected")
    assert (status(out).cost, status(out).cost_projected) == (1, 5)


@pytest.mark.parametrize(
    ("options", "in_flight"), [({"workers": 0}, 1), ({"workers": 2}, 2), ({"concurrency": 8}, 8)]
)
def test_a_budget_is_passed_only_by_calls_in_flight_and_raising_it_repeats_nothing(
    out, log, options, in_flight
):
    with pytest.raises(RunFailedError, match="budget=5 allows no further call"):
        map_direct(range(100), buyer(log), out, budget=5, max_errors=100, **options)
    assert 20 <= len(noted(log)) < 20 + in_flight
    assert status(out).version is None
    assert map_direct(range(100), buyer(log), out, budget=100, workers=0).rows == 100
    assert drain(log) == list(range(100))


def test_rounding_buys_no_further_call(out, log):
    with pytest.raises(RunFailedError, match="budget"):
        map_direct(range(20), buyer(log, 0.1), out, budget=1, workers=0)
    assert len(noted(log)) == 10


def test_calls_in_flight_at_the_budget_are_awaited_and_kept(out, log):
    async def slow(row):
        note(log, row["index"])
        await asyncio.sleep(0.3 if row["index"] == 0 else 0)
        spend(1)
        return {}

    with pytest.raises(RunFailedError, match="budget"):
        map_direct(range(20), slow, out, budget=3, concurrency=2)
    map_direct(range(20), slow, out, concurrency=2)
    assert drain(log) == list(range(20))


def test_one_budget_covers_all_steps_and_free_ones_still_finish(out, log):
    assert map_direct(range(4), [step(buyer(log)), free], out, budget=1, workers=0).published
    with pytest.raises(RunFailedError, match="buy_2 has 2 calls left"):
        map_direct(range(4), [step(buyer(log))] * 2, f"{out}2", budget=1.5, workers=0)


@step(retries=1)
def decorated(row):
    return {}


@pytest.mark.parametrize("transform", [free, decorated, None])
def test_a_budget_that_would_limit_nothing_is_refused(out, transform):
    with pytest.raises(UsageError, match="no step reports a cost"):
        map_direct(range(4), transform, out, budget=1)
    with pytest.raises(NotPublishedError):
        status(out)
    assert "no step reports a cost" in plan(range(4), transform, out, budget=1).refusal

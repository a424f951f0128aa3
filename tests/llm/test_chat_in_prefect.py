"""`chat` and budgets in a flow: on a real Prefect server, with its runner, and on a Dask cluster."""

import sys

import pytest
import servers
from jobs import drain, noted, script, write_jsonl
from operating import COMMAND, Api, Project
from provider import Failed

from prefect_chunks import ChunksError, chat, load, map_chunks, status

pytestmark = pytest.mark.usefixtures("prefect_server")
TEXTS = [f"text {number:02}" for number in range(60)]


def rows(texts):
    return [{"messages": text} for text in texts]


def test_the_report_shows_dollars_spent_projected_and_saved(provider, prefect_server, out):
    api, ask = Api(prefect_server), chat("m", prices=(1000, 0), concurrency=1)
    map_chunks.fn(rows("ab"), ask, out)
    state = map_chunks(rows("abcdefgh"), ask, out, budget=3, return_state=True)
    report = api.report(str(state.state_details.flow_run_id))
    assert "$3.00 spent, $6.00 projected, $2.00 saved by reuse" in report.text


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_run_that_is_cancelled_while_it_waits_leaves_its_batch_to_the_next(
    provider, prefect_server, tmp_path, kind
):
    api, project, name = Api(prefect_server), Project(tmp_path, rows=5), f"batch-{kind}"
    step = f"chat('m', input='question', output='answer', provider={kind!r}, batch=True)"
    script(tmp_path / "asking.py", f"from prefect_chunks import chat\nask = {step}")
    output, provider.holding = tmp_path / "answers", True
    with project.start(COMMAND, "serve", "questions", "asking:ask", "answers", "--name", name):
        run = api.start(name)
        api.wait(lambda: provider.batches and "batch_0" in str(status(output).pending), "the batch")
        api.ask(f"/flow_runs/{run}/set_state", {"state": {"type": "CANCELLING"}})
        assert api.ended(run)["name"] == "Cancelled"
        report = api.report(run)
        assert (report.title, "batch_0" in report.text) == ("Stopped: nothing was published", True)
        assert (len(status(output).pending), status(output).version) == (1, None)

        provider.holding = False
        assert api.ended(api.start(name))["name"] == "Completed"
    assert (project.is_answered(), status(output).pending) == (True, [])
    assert [len(batch.requests) for batch in provider.batches] == [5]


@pytest.fixture(scope="module")
def dask(prefect_server, tmp_path_factory):
    """The address of a scheduler with two worker processes."""
    distributed = pytest.importorskip("distributed")
    address, folder = f"tcp://127.0.0.1:{servers.free_port()}", tmp_path_factory.mktemp("dask")

    def start(*arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return servers.process([sys.executable, "-m", "dask", *arguments, *local], cwd=folder)

    with (
        start("scheduler", "--port", address.rpartition(":")[2]),
        start("worker", address, "--nthreads", 2, "--no-nanny"),
        start("worker", address, "--nthreads", 2, "--no-nanny"),
    ):
        with distributed.Client(address, timeout=120, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield address


@pytest.mark.slow
@pytest.mark.parametrize("batch", [False, True])
def test_on_a_cluster_only_calls_in_flight_pass_chats_budget(provider, dask, tmp_path, out, batch):
    source, provider.seconds = write_jsonl(tmp_path / "rows.jsonl", rows(TEXTS)), 0.02
    ask = chat("m", prices=(0, 10_000), max_tokens=100, concurrency=4, batch=batch)  # $1 live.
    options = {"cluster": dask, "chunk_size": 10}
    with pytest.raises(ChunksError, match="allows no further call"):
        map_chunks(source, ask, out, budget=7.5 if batch else 15, **options)
    paid = provider.asked()
    assert 15 <= len(paid) < 15 + 4
    assert status(out).cost == len(paid) / (2 if batch else 1)
    map_chunks(source, ask, out, budget=100, **options)
    assert sorted(paid + provider.asked()) == TEXTS
    assert load(out)["reply"][:] == [text.upper() for text in TEXTS]


@pytest.mark.slow
def test_on_a_cluster_a_function_that_spends_keeps_the_budget(dask, tmp_path, out, log):
    code = f"""
        from prefect_chunks import spend

        def buy(row):
            spend(1)
            with open({log!r}, "a") as file:
                print(row["index"], file=file)
            return {{}}
    """
    script(tmp_path / "project/buying.py", code)
    job, options = (range(60), f"{tmp_path}/project/buying.py:buy", out), {"chunk_size": 10}
    with pytest.raises(ChunksError, match=r"spent \$15.00"):
        map_chunks(*job, budget=15, cluster=dask, **options)
    assert len(noted(log)) == 15
    assert map_chunks(*job, budget=45, cluster=dask, **options).cost == 45
    assert drain(log) == list(range(60))


@pytest.mark.slow
def test_on_a_cluster_a_refused_key_stops_the_run_at_once(provider, dask, out):
    provider.answer = lambda body: Failed(401)
    with pytest.raises(ChunksError, match="Check the key"):
        map_chunks(
            rows(TEXTS), chat("m", concurrency=2), out, cluster=dask, chunk_size=5, max_errors=60
        )
    assert len(provider.asked()) <= 2

"""The same job on a Dask scheduler with worker processes and S3, and on Ray."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import jobs
import pytest
import servers
from jobs import checkpoints, script, write_jsonl
from operating import COMMAND, Project

from prefect_chunks import ChunksError, load, map_chunks

pytestmark = pytest.mark.slow
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
STEPS = """
import os
from prefect_chunks import step

@step(batched=True, batch_size=8, independent=True)
def measure(batch):
    return {"length": [len(word) for word in batch["word"]]}

@step(batched=True, batch_size=7)
def locate(batch):
    return {"pid": [os.getpid()] * len(batch["word"])}

steps = [
    lambda row: [{"word": word} for word in row["question"].split()],
    measure,
    locate,
    lambda row: {"marked": f"{row['word']} {row['length']}MARK"},
]
"""


class Dask:
    """Its workers run in an empty folder, so they have none of a project's code."""

    def __init__(self, folder, exits):
        import distributed

        self.folder, self.exits, self.workers = folder, exits, {}
        port = servers.free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self._start("scheduler", "--port", port)
        self.client = exits.enter_context(
            distributed.Client(self.address, timeout=120, set_as_default=False)
        )

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return self.exits.enter_context(servers.process(command, cwd=self.folder, **QUIET))

    def fill(self):
        while len(self.workers) < 2:
            worker = self._start("worker", self.address, "--nthreads", 2, "--no-nanny")
            self.workers[worker.pid] = worker
        self.client.wait_for_workers(2, timeout=120)

    def kill(self, pid):
        self.workers.pop(pid).kill()


@pytest.fixture(scope="module")
def scheduler(prefect_server, s3_server, tmp_path_factory):
    pytest.importorskip("prefect_dask")
    with ExitStack() as exits:
        yield Dask(tmp_path_factory.mktemp("dask"), exits)


@pytest.fixture
def dask(scheduler):
    scheduler.fill()
    return scheduler


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, rows=40)


def run(project, output, transform="ask", flow=map_chunks, **options):
    source, code = project.folder / "questions", project.folder / "llm.py"
    return flow(source, f"{code}:{transform}", output, **{"chunk_size": 5} | options)


def command(project, dask, output):
    return [COMMAND, "run", "questions", "llm:ask", output, "--cluster", dask.address]


def test_a_worker_that_outlives_an_edit_uses_what_a_step_imports_as_it_is_now(dask, bucket):
    code = """
        import pickle
        def ask(row):
            from late_config import TONE
            return {"said": TONE + pickle.loads(b"clate_model\\nModel\\n.")().say()}
        """
    script(dask.folder / "late_job.py", code)
    write_jsonl(dask.folder / "in.jsonl", [{"n": 1}])
    for word in ("old", "newer"):
        script(dask.folder / "late_config.py", f"TONE = {word!r}")
        script(dask.folder / "late_model.py", f"class Model:\n def say(self): return {word!r}")
        arguments = ["run", "in.jsonl", "late_job:ask", bucket, "--cluster", dask.address]
        jobs.run([COMMAND, *arguments], cwd=dask.folder)
        assert load(bucket)["said"] == [2 * word]


def test_a_worker_that_outlives_an_edit_forgets_the_file_in_a_modules_cache(dask, bucket):
    code = """
        import functools, socket
        UNSENDABLE = socket.socket()
        @functools.cache
        def prompt(): return open(__file__ + ".txt").read()
        def ask(row): return {"said": prompt(), "open": UNSENDABLE.fileno() > 0}
        """
    script(dask.folder / "cached_job.py", code)
    write_jsonl(dask.folder / "four.jsonl", [{"n": n} for n in range(4)])
    for word in ("old", "newer"):
        (dask.folder / "cached_job.py.txt").write_text(word)
        arguments = ["four.jsonl", "cached_job:ask", bucket, "--chunk-size", "1"]
        jobs.run([COMMAND, "run", *arguments, "--cluster", dask.address], cwd=dask.folder)
        assert load(bucket)["said"] == [word] * 4


def test_a_worker_with_another_environment_makes_no_call(dask, bucket, tmp_path, monkeypatch):
    def ask(row):
        (tmp_path / "called").touch()
        return {"style": os.environ.get("STYLE")}

    monkeypatch.setenv("STYLE", "formal")
    with pytest.raises(ChunksError, match="and the flow differ in the environment variable STYLE"):
        map_chunks(range(2), ask, bucket, cluster=dask.address)
    assert not (tmp_path / "called").exists()


def test_both_ways_to_name_a_cluster_run_the_same_job_as_one_machine(dask, project, bucket):
    from prefect_dask import DaskTaskRunner

    with project.calls_will("break", 22), pytest.raises(ChunksError, match="line 23: Connection"):
        run(project, bucket, cluster=dask.address)
    on_dask = map_chunks.with_options(task_runner=DaskTaskRunner(address=dask.address))
    result = run(project, bucket, flow=on_dask)
    assert (result.chunks_reused, result.calls) == (4, 18)
    assert project.calls() == list(range(40))
    assert {pid for _, pid, _ in project.log()} <= set(dask.workers)
    assert project.is_answered(bucket)
    assert not run(project, bucket, workers=0).published


def test_steps_run_on_the_cluster_and_an_edit_calls_only_its_step(dask, project, bucket):
    def job(mark):
        (project.folder / "steps.py").write_text(STEPS.replace("MARK", mark))
        steps = f"{project.folder}/steps.py:steps"
        return map_chunks(
            project.folder / "questions", steps, bucket, cluster=dask.address, chunk_size=15
        )

    assert [counts.calls for counts in job("!").steps.values()] == [40, 80, 12, 80]
    result = job("?")
    assert [counts.calls for counts in result.steps.values()] == [0, 0, 0, 80]
    assert result.load()["marked"][:] == [
        w for n in range(40) for w in ("why 3?", f"{n}? {len(str(n)) + 1}?")
    ]
    assert set(result.load()["pid"]) <= set(dask.workers)


def test_a_shuffled_dataset_reaches_the_cluster_in_pieces(dask, tmp_path, bucket):
    import datasets

    datasets.Dataset.from_dict({"n": range(30)}).save_to_disk(tmp_path / "rows")
    rows = datasets.load_from_disk(tmp_path / "rows").shuffle(seed=0)
    result = map_chunks(
        rows, lambda row: {"twice": 2 * row["n"]}, bucket, cluster=dask.address, chunk_size=10
    )
    assert result.load().to_list() == [{"n": n, "twice": 2 * n} for n in rows["n"]]


def test_a_killed_worker_costs_no_saved_call_and_no_row(dask, project, bucket):
    def saved():
        return any(re.search(r"-1-\w+\.calls$", name) for name in checkpoints(bucket))

    with ExitStack() as exits:
        with project.calls_will("hold", 23):
            job = [*command(project, dask, bucket), "--chunk-size", 20]
            driver = exits.enter_context(project.start(*job))
            servers.wait_until(saved, 120, "the saved calls of the second chunk")
            (pid,) = [pid for row, pid, _ in project.log() if row == 20]
            dask.kill(pid)
        assert driver.wait(120) == 0
    assert project.is_answered(bucket)
    assert Counter(project.calls())[20] == 1


def test_workers_stop_calling_when_the_flow_dies(dask, project, bucket):
    project.add(960)  # Minutes of slow calls.
    with project.calls_will("slow", 0):
        with project.start(*command(project, dask, bucket), "--chunk-size", 500) as driver:
            servers.wait_until(project.calls, 120, "a call")
            driver.send_signal(signal.SIGKILL)
        servers.wait_until(lambda: time.time() - project.log()[-1][2] > 5, 60, "the calls to stop")
    run(project, bucket, cluster=dask.address, chunk_size=500)
    assert project.calls() == list(range(1000))


def test_a_model_loads_once_a_worker_and_is_freed_for_the_next_run(dask, project, bucket):
    run(project, f"{bucket}/a", "Model", cluster=dask.address, chunk_size=2)
    first = project.models()
    assert first == {pid: ["load"] for _, pid, _ in project.log()}
    assert project.is_answered(f"{bucket}/a")
    run(project, f"{bucket}/b", "Model", cluster=dask.address, chunk_size=2)
    again = [events for events in project.models().values() if events.count("load") == 2]
    assert again
    assert all(events == ["load", "free", "load"] for events in again)


@pytest.mark.parametrize("concurrency", [None, 8])
def test_the_rate_limit_holds_for_the_whole_cluster(dask, project, bucket, concurrency):
    run(project, bucket, cluster=dask.address, rate_limit="6/second", concurrency=concurrency)
    times = sorted(when for _, _, when in project.log())
    assert len({pid for _, pid, _ in project.log()}) == 2
    # A call is logged a moment after it starts, which on a busy machine can crowd two more in.
    assert min(late - early for early, late in zip(times, times[8:], strict=False)) > 1
    assert project.is_answered(bucket)


def test_rows_do_not_pass_through_the_flows_process(dask, bucket, s3_server, monkeypatch):
    s3, name, size = servers.s3_client(s3_server), bucket.removeprefix("s3://"), 0
    for number in range(20):
        rows = "".join(json.dumps({"text": os.urandom(5000).hex()}) + "\n" for _ in range(100))
        s3.put_object(Bucket=name, Key=f"in/{number}.jsonl", Body=rows.encode())
        size += len(rows)
    moved = []

    def counting(method):
        def counted(*arguments):
            result = method(*arguments)
            moved.append(result if isinstance(result, int) else len(result))
            return result

        return counted

    for method in ("recv", "recv_into", "send"):
        monkeypatch.setattr(socket.socket, method, counting(getattr(socket.socket, method)))

    def traffic(output, **options):
        moved.clear()
        reverse = lambda row: {"text": row["text"][::-1]}  # noqa: E731
        result = map_chunks(f"{bucket}/in", reverse, output, chunk_size=100, **options)
        assert result.rows == 2000
        return sum(moved)

    assert traffic(f"{bucket}/there", cluster=dask.address) < size / 3
    assert traffic(f"{bucket}/here", workers=0) > size


def test_workers_that_cannot_see_the_output_say_so_before_any_call(dask, project, bucket, tmp_path):
    with servers.s3(tmp_path / "other") as other:  # The same bucket name, on another server.
        servers.s3_client(other).create_bucket(Bucket=bucket.removeprefix("s3://"))
        with pytest.raises(
            AssertionError, match=r"cannot see the output s3://.*every worker shares"
        ):
            project.run(*command(project, dask, bucket), AWS_ENDPOINT_URL=other)
    assert project.calls() == []


@pytest.mark.timeout(600)
def test_ray_runs_the_same_job(project):
    """Ray looks for cloud metadata servers as it starts, so it gets a network of only loopback."""
    apart = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    apart += ["--map-root-user"] * (os.geteuid() != 0)
    apart += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not find_spec("prefect_ray") or not shutil.which("unshare"):
        pytest.skip("needs prefect-ray and unshare")
    if subprocess.run([*apart, "true"], **QUIET).returncode:
        pytest.skip("needs `ip`, and the right to make a network namespace")
    (project.folder / "steps.py").write_text(STEPS)
    project.run(*apart, sys.executable, Path(__file__).parents[1] / "ray_runs.py")

    found = json.loads((project.folder / "ray.json").read_text())
    assert "line 23: ConnectionError" in found["failure"]
    assert (found["chunks_reused"], found["calls"]) == (4, 18)
    assert project.calls() == list(range(40))
    assert found["driver"] not in {pid for _, pid, _ in project.log()}
    assert all(events.count("load") <= 2 for events in project.models().values())  # Two runs.
    assert project.is_answered()
    assert found["steps"] == [[40, 80, 12, 80], [0, 0, 0, 80]]
    assert found["devices"]
    assert set(found["devices"]) <= {"0", "1"}


def test_a_step_that_carries_a_value_is_refused_before_any_call(dask, out):
    seen = set()

    def unique(row):
        is_new = row["index"] not in seen
        seen.add(row["index"])
        return {"new": is_new}

    with pytest.raises(ChunksError, match="carries seen from row to row, which a cluster"):
        map_chunks(range(3), unique, out, cluster=dask.address)
    assert not checkpoints(out)

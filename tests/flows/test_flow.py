"""The parent flow from end to end: its tasks, its cache, Ctrl-C and the terminal."""

import asyncio
import os
import pty
import signal
import subprocess

import datasets
import pytest
import servers
from jobs import (
    checkpoints,
    drain,
    environment,
    failing,
    noted,
    numbered,
    run,
    script,
    squared,
    squarer,
    task_states,
    write_jsonl,
)
from prefect import flow, task

from prefect_chunks import load, map_chunks
from prefect_chunks.storage.errors import (
    NotPublishedError,
    RunFailedError,
)

pytestmark = pytest.mark.usefixtures("prefect_server")


def test_a_failed_job_reruns_only_what_is_missing_and_leaves_no_checkpoint(place, log):
    source, output = write_jsonl(f"{place}/in.jsonl", numbered(range(40))), f"{place}/out"
    failing(log, 25)
    with pytest.raises(RunFailedError) as failure:
        map_chunks(source, squarer(log), output, chunk_size=10)
    for said in (
        "chunk 2",
        "in.jsonl, line 26",
        'raise ValueError(f"cannot square',
        "run the same job",
    ):
        assert said in str(failure.value)
    assert sorted(drain(log)) == [*range(25), *range(30, 40)]
    with pytest.raises(NotPublishedError):
        load(output)

    failing(log)
    state = map_chunks(source, squarer(log), output, chunk_size=10, return_state=True)
    result = state.result()
    assert drain(log) == [25, 26, 27, 28, 29]
    assert (result.version, result.rows, result.chunks, result.chunks_reused, result.calls) == (
        1,
        40,
        4,
        3,
        5,
    )
    assert (
        result.load().to_list() == datasets.load_from_disk(output).to_list() == squared(range(40))
    )
    assert checkpoints(output) == []
    assert task_states(state.state_details.flow_run_id, 4) == {
        "chunk 0": "Cached",
        "chunk 1": "Cached",
        "chunk 2": "Completed",
        "chunk 3": "Cached",
    }


def test_a_call_works_inside_a_running_event_loop_and_a_parent_flow(tmp_path):
    async def double(row):
        return {"double": 2 * row["index"]}

    async def notebook_cell():
        return map_chunks(range(3), double, tmp_path / "cell")

    @flow
    def parent():
        return map_chunks(
            task(lambda: range(3), name="source").submit(), double, tmp_path / "child"
        )

    assert (
        asyncio.run(notebook_cell()).load()["double"][:]
        == parent().load()["double"][:]
        == [0, 2, 4]
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_stops_although_a_call_hangs_and_keeps_what_is_finished(tmp_path, out, log, workers):
    command = script(
        tmp_path / "job.py",
        f"""
        import os, signal, time
        from jobs import note
        from prefect_chunks import map_chunks

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        def slow(row):
            note({str(log)!r}, row["index"])
            time.sleep(1000 if row["index"] == 5 and "HANG" in os.environ else 0)
            return {{}}

        map_chunks(range(8), slow, {str(out)!r}, chunk_size=8, workers={workers}, version="1")
        """,
    )
    with servers.process(command, env=environment(HANG="1")) as child:
        servers.wait_until(lambda: 5 in noted(log))
        os.killpg(child.pid, signal.SIGINT)
        assert child.wait(30) != 0
    drain(log)
    run(command)
    assert (drain(log), load(out)["index"][:]) == ([5, 6, 7], list(range(8)))


def test_a_terminal_shows_a_bar_and_a_summary_and_no_line_per_task(tmp_path):
    command = script(
        tmp_path / "job.py",
        """
        import sys, time
        from prefect_chunks import map_chunks

        def slow(row):
            time.sleep(0.02)
            return {"has_prefect": "prefect" in vars(sys)["modules"]}

        print(set(map_chunks(range(40), slow, "out", chunk_size=2).load()["has_prefect"]))
        """,
    )
    screen, terminal = pty.openpty()
    options = {
        "env": environment(TERM="xterm", COLUMNS="160"),
        "cwd": tmp_path,
        "stdout": subprocess.PIPE,
    }
    with servers.process(command, stderr=terminal, **options) as child:
        os.close(terminal)
        shown = b""
        while child.poll() is None:
            try:
                shown += os.read(screen, 65536)
            except OSError:
                child.wait()
        assert child.stdout.read() == b"{False}\n"
    for part in (b"40 of 40 rows", b"rows/s", b"left", b"chunks reused", b"Published version"):
        assert part in shown
    assert b"Task run" not in shown


@pytest.mark.slow
def test_a_job_outlives_its_prefect_server(tmp_path, out, log):
    command = script(
        tmp_path / "job.py",
        f"""
        import os, time
        from jobs import note
        from prefect_chunks import map_chunks

        def wait(row):
            note({log!r}, row["index"])
            while row["index"] == 2 and not os.path.exists({str(tmp_path / "gone")!r}):
                time.sleep(0.05)
            return {{}}

        assert map_chunks(range(8), wait, {out!r}, chunk_size=1, workers=0).rows == 8
        """,
    )
    server = servers.prefect()
    with servers.process(
        command, env=environment(PREFECT_API_URL=server.__enter__(), PREFECT_CLIENT_MAX_RETRIES="1")
    ) as child:
        try:
            servers.wait_until(lambda: 2 in noted(log))
        finally:
            server.__exit__(None, None, None)
        (tmp_path / "gone").touch()
        assert child.wait(240) == 0
    assert drain(log) == load(out)["index"][:] == list(range(8))


def test_the_retry_of_a_refresh_that_published_starts_no_other(out, log, monkeypatch):
    faults = [OSError("after the commit")]

    def emit_event(*_, **__):
        if faults:
            raise faults.pop()

    monkeypatch.setattr("prefect_chunks.flows.observer.emit_event", emit_event)
    retrying = map_chunks.with_options(retries=1)
    result = retrying(iter(numbered(range(3))), squarer(log), out, refresh=True, workers=0)
    assert (faults, result.version, result.published, drain(log)) == ([], 1, False, [0, 1, 2])

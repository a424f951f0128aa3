"""Real processes, killed or paused at the worst moments."""

import itertools
import os
import re
import signal
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import psutil
import pytest
import servers
from jobs import (
    checkpoints,
    drain,
    environment,
    files,
    note,
    noted,
    numbered,
    run,
    script,
    squared,
    squarer,
)
from victims import victims

from prefect_chunks import load, map_direct, plan, status, step
from prefect_chunks.storage.errors import RunFailedError
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.status import find_job, verify

BEFORE, AFTER = [0, 1, 2, 3], [0, 1, 9, 3, 4, 5]


def steps(log):
    def square(row):
        note(log, row["n"])
        return {"square": row["n"] ** 2}

    def pad(row):
        return {"large": "x" * 4_200_000 * (row["square"] == 16)}

    return [step(square, version="1"), pad]


def job(numbers, output, log):
    return map_direct(
        numbered(numbers), steps(log), output, chunk_size=2, workers=0, keep_versions=1
    )


def rows(output):
    return load(output).remove_columns("large").to_list()


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", [False, True])
def test_a_kill_at_every_write_and_delete_ends_like_an_unbroken_run(place, log, first):
    """Two steps write checkpoints. The run joins and adopts them, commits, prunes, keeps the result
    of a row that has left, and cleans up.
    """
    start = open_folder(f"{place}/start")
    if not first:
        job(BEFORE, start.url, log)

    def shape(output):
        names = [re.sub(r"_results/\d+", "kept", name).partition("-")[0] for name in files(output)]
        return sorted(name for name in names if name != "kept"), "kept" in names

    shapes = []
    with victims("test_crashes:job") as run_victim:
        for point in itertools.count():
            output = f"{place}/{point}/out"
            for name in start.list():
                open_folder(output).copy(start, name, name) if "://" in place else open_folder(
                    output
                ).write(name, [start.read(name)])
            drain(log)
            killed = run_victim([AFTER, output, log], at_write=point)
            visible = rows(output) if "state.json" in files(output) else squared(BEFORE)
            assert visible in (squared(BEFORE), squared(AFTER)), point
            committed = visible == squared(AFTER)
            paid, saved = len(drain(log)), plan(numbered(AFTER), steps(log), output).steps["square"]
            result = job(AFTER, output, log)
            assert (rows(output), result.version) == (squared(AFTER), 1 if first else 2), point
            # Every call falls in the run's last moment, so those that were not saved may be lost.
            new = 6 if first else 3
            assert (
                new - paid
                <= result.steps["square"].calls
                == saved.calls
                <= (0 if committed else new)
            ), point
            assert (checkpoints(output), verify(find_job(output))) == ([], []), point
            shapes.append(shape(output))
            assert first or job(BEFORE, output, log).calls == 0, point
            if not killed:
                break
    assert point > 20
    assert shapes == [shapes[-1]] * len(shapes)


def slow_job(tmp_path, output, log, count=100, seconds=0.1, options=""):
    return script(
        tmp_path / "job.py",
        f"""
        import os, time
        from jobs import note
        from prefect_chunks import map_direct

        def slow(row):
            time.sleep(float(os.environ.get("PAUSE", {seconds})))
            note({log!r}, [row["index"], time.time(), os.getpid()])
            return {{"double": 2 * row["index"]}}

        map_direct(range({count}), slow, {output!r}, version="1", {options})
        """,
    )


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    "options", ["workers=1", pytest.param("concurrency=2", marks=pytest.mark.slow)]
)
def test_a_kill_inside_a_chunk_loses_only_its_last_moments_and_no_worker_lives_on(
    tmp_path, place, log, options
):
    window = 5 if "://" in place else 1
    command = slow_job(tmp_path, place, log, 400, options=f"chunk_size=400, {options}")
    with servers.process(command, env=environment()) as child:
        servers.wait_until(
            lambda: (calls := noted(log)) and calls[-1][1] - calls[0][1] > window + 1.5
        )
        assert status(place).running
        child.kill()
        killed_at = time.time()
        servers.wait_until(lambda: not is_alive(noted(log)[0][2]), 10, "the worker to end")
    before = {index: at for index, at, _ in drain(log)}
    done = run(command, env=environment(PAUSE="0"))
    assert "Waiting" not in done.stderr
    repeated = before.keys() & {index for index, _, _ in noted(log)}
    assert len(repeated) < len(before)
    assert all(before[index] > killed_at - window - 0.5 for index in repeated)
    assert load(place)["double"][:] == [2 * n for n in range(400)]


def test_three_runs_started_together_pay_once_and_all_succeed(tmp_path, place, log):
    command = script(
        tmp_path / "job.py",
        f"""
        from pathlib import Path
        from jobs import note
        from servers import wait_until
        from prefect_chunks import map_direct

        def once_the_others_wait(row):
            wait_until(lambda: sum("Waiting for" in p.read_text() for p in Path().glob("*.out")) > 1, 150)
            note({log!r}, row["index"])
            return {{}}

        map_direct(range(20), once_the_others_wait, {place!r}, workers=0, refresh=True, version="1")
        """,
    )
    with ExitStack() as stack:
        outputs = [stack.enter_context(open(tmp_path / f"{n}.out", "w")) for n in range(3)]
        start = partial(servers.process, command, cwd=tmp_path, env=environment())
        children = [stack.enter_context(start(stdout=out, stderr=out)) for out in outputs]
        assert [child.wait(200) for child in children] == [0, 0, 0]
    assert sorted(noted(log)) == list(range(20))
    assert status(place).version == 1


@pytest.mark.parametrize("pause_at", ["a call", "the commit", "the clean-up"])
def test_a_run_paused_past_its_lease_cannot_publish_or_delete(tmp_path, bucket, log, pause_at):
    command = script(
        tmp_path / "job.py",
        f"""
        import os, signal
        from prefect_chunks import map_direct
        from prefect_chunks.storage.s3 import S3Folder

        def pause(place):
            if place == {pause_at!r} and not os.path.exists("paused"):
                open("paused", "w").close()
                os.kill(os.getpid(), signal.SIGSTOP)

        swap, listing = S3Folder.swap, S3Folder.list
        S3Folder.swap = lambda f, n, *r: (n == "state.json" and pause("the commit")) or swap(f, n, *r)
        S3Folder.list = lambda f: (f.stat("state.json") and pause("the clean-up")) or listing(f)
        map_direct(range(4), lambda row: pause("a call") or {{"by": "sleeper"}}, {bucket!r}, workers=0)
        """,
    )

    def wake_the_sleeper(row):
        if child.poll() is None:
            before = files(bucket)
            child.send_signal(signal.SIGCONT)
            assert child.wait(60) != 0 or pause_at == "the clean-up"
            assert set(before) <= set(files(bucket))
            assert (status(bucket).version == 1) == (pause_at == "the clean-up")
        return {"by": "successor"}

    short = environment(PREFECT_CHUNKS_LEASE_SECONDS="2")
    with servers.process(command, env=short, cwd=tmp_path) as child:
        servers.wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
        transform = lambda row: wake_the_sleeper(row) if row["index"] == 2 else {"by": "successor"}  # noqa: E731
        result = map_direct(range(4), transform, bucket, workers=0, chunk_size=1, version="1")
    assert result.load()["by"][:] == ["successor"] * 4


@pytest.mark.parametrize("death", [signal.SIGSEGV, signal.SIGKILL])
def test_a_worker_that_dies_fails_or_retries_only_its_chunk(tmp_path, out, log, death):
    square, fuse = squarer(log), tmp_path / "fuse"

    def fragile(row):
        if row["n"] == 4 and fuse.exists():
            fuse.unlink()
            time.sleep(1.5)  # Long enough for the call before it to be saved.
            os.kill(os.getpid(), death)
        return square(row)

    fuse.touch()
    with pytest.raises(RunFailedError, match=f"(?s)1 of 3 chunks.*chunk 1 failed.*{death.name}"):
        map_direct(numbered(range(9)), fragile, out, chunk_size=3, workers=2)
    assert sorted(drain(log)) == [0, 1, 2, 3, 6, 7, 8]
    fuse.touch()
    result = map_direct(
        numbered(range(9)), fragile, tmp_path / "other", chunk_size=3, workers=1, retries=1
    )
    assert (result.load().to_list(), Counter(drain(log))) == (squared(range(9)), Counter(range(9)))

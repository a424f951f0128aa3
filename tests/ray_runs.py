"""A job that fails on a local Ray and resumes on a Ray cluster, for test_clusters.py."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import servers

assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray needs a network of its own"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
JOB = {"source": "questions", "transform": "llm:Model", "output": "answers", "chunk_size": 5}
MEMORY, PORT = 100_000_000, 10001
found = {"driver": os.getpid()}


def listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


with servers.prefect() as url, tempfile.TemporaryDirectory(prefix="ray") as scratch:
    os.environ.update(PREFECT_API_URL=url, RAY_TMPDIR=scratch)
    from prefect import flow
    from prefect_ray import RayTaskRunner

    from prefect_chunks import ChunksError, map_chunks

    small = {
        "num_cpus": 2,
        "num_gpus": 2,
        "include_dashboard": False,
        "object_store_memory": MEMORY,
    }
    (switch := Path(f"{Path.cwd()}-break")).write_text("22")
    try:
        map_chunks.with_options(task_runner=RayTaskRunner(init_kwargs=small))(**JOB)
    except ChunksError as error:
        found["failure"] = str(error)
    switch.unlink()

    def device(row):
        return {"device": os.environ["CUDA_VISIBLE_DEVICES"]}

    @flow(task_runner=RayTaskRunner(init_kwargs=small))
    def in_one_ray():
        on_ray = map_chunks.with_options(task_runner=RayTaskRunner())
        found["devices"] = on_ray(range(4), device, "devices", gpus=2, chunk_size=2).load()[
            "device"
        ][:]
        for mark in "!?":
            Path("steps.py").write_text(
                Path("steps.py").read_text().replace("}MARK", "}MARK" + mark)
            )
            result = on_ray("questions", "steps.py:steps", "marked", chunk_size=20)
            found.setdefault("steps", []).append([counts.calls for counts in result.steps.values()])

    in_one_ray()

    head = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=2"]
    head += ["--include-dashboard=false", f"--object-store-memory={MEMORY}"]
    with servers.process([*head, f"--ray-client-server-port={PORT}"], cwd=scratch):
        servers.wait_until(listening, 120, "Ray")
        for attempts_left in (3, 2, 1, 0):
            try:
                result = map_chunks(**JOB, cluster=f"ray://127.0.0.1:{PORT}")
                break
            except ConnectionAbortedError:  # Ray's client server at times dies as it starts.
                if not attempts_left:
                    raise
    found |= {"chunks_reused": result.chunks_reused, "calls": result.calls}
Path("ray.json").write_text(json.dumps(found))
os._exit(0)  # Prefect would wait for its server, to hand over the last events.

"""What a run costs when the work itself is small: start-up, each chunk, each request, each call."""

import sys
import uuid
from pathlib import Path

import servers
from harness import EMPTY_FLOW, Contender, as_flow, compare, measure, python, remove, s3_server
from proxy import proxy

from prefect_chunks import load

SQUARE = """
import sys
output, rows = sys.argv[1], int(sys.argv[2])

def square(row):
    return {"square": row["index"] ** 2}
"""
OURS = f"""{SQUARE}
from prefect_chunks import map_direct
map_direct(range(rows), square, output, chunk_size=int(sys.argv[3]) or None)
"""
PLAIN_PREFECT = f"""{SQUARE}
import json
from prefect import flow, task
from prefect.task_runners import ThreadPoolTaskRunner

@task(persist_result=True, cache_key_fn=lambda _, given: str(given["start"]))
def chunk(start):
    return [square({{"index": index}})["square"] for index in range(start, start + 10)]

@flow(task_runner=ThreadPoolTaskRunner(max_workers=2))
def job():
    squares = [value for values in chunk.map(range(0, rows, 10)).result() for value in values]
    with open(output + "/squares.json", "w") as file:
        json.dump(squares, file)

job()
"""
SAVE_TO_DISK = f"""{SQUARE}
from datasets import Dataset, concatenate_datasets, load_from_disk
import fsspec
fs, paths = fsspec.filesystem("s3"), [f"{{output}}-chunks/{{start}}" for start in range(0, rows, 10)]
for start, path in zip(range(0, rows, 10), paths):
    if not fs.exists(path):
        Dataset.from_list([square({{"index": i}}) for i in range(start, start + 10)]).save_to_disk(path)
concatenate_datasets([load_from_disk(path) for path in paths]).save_to_disk(output)
fs.rm(output + "-chunks", recursive=True)
"""
WAITING = """
import asyncio, sys, time
from prefect_chunks import map_direct

async def ask(row):
    started = time.time()
    await asyncio.sleep(0.05)
    return {"square": row["index"] ** 2, "started": started}

map_direct(range(int(sys.argv[2])), ask, sys.argv[1], **eval(sys.argv[3]))
"""


def squares(output, rows: int):
    def check() -> None:
        from datasets import load_from_disk

        assert load_from_disk(str(output)).data["square"].to_pylist() == [n**2 for n in range(rows)]

    return check


def ours(output: Path, rows: int, chunk_size: int = 0, flow: bool = False, **settings) -> Contender:
    name, script = ("as a flow", as_flow(OURS)) if flow else ("prefect-chunks", OURS)
    command = python(script, output, rows, chunk_size)
    return Contender(name, command, squares(output, rows), remove(output), **settings)


def start_up(folder: Path, scale: float, rounds: int) -> None:
    output, program = folder / "output", Path(sys.executable).with_name("prefect-chunks")
    (folder / "job.py").write_text("def square(row): return {'square': row['index'] ** 2}")
    (folder / "in.jsonl").write_text("".join(f'{{"index": {n}}}\n' for n in range(100)))
    job = [folder / "in.jsonl", f"{folder}/job.py:square", output]
    command = Contender(
        "prefect-chunks run",
        [program, "run", *job, "--direct"],
        squares(output, 100),
        remove(output),
    )
    compare(
        "100 rows",
        [ours(output, 100), command, ours(output, 100, flow=True), EMPTY_FLOW],
        2 * rounds + 1,
    )
    others = [
        ["plan", *job],
        *([name, output] for name in ("status", "show", "versions", "verify", "clean")),
    ]
    compare(
        "Commands without a server",
        [Contender(c[0], [program, *c], squares(output, 100)) for c in others],
        rounds,
    )
    alone = {"PREFECT_API_URL": "", "PREFECT_SERVER_ALLOW_EPHEMERAL_MODE": "true"}
    empty = Contender(EMPTY_FLOW.name, EMPTY_FLOW.command, EMPTY_FLOW.check, environment=alone)
    measure(empty)  # The first start also makes the database.
    compare(
        "100 rows, with the temporary server",
        [ours(output, 100, flow=True, environment=alone), empty],
        rounds,
    )


def chunks(folder: Path, scale: float, rounds: int) -> None:
    output, rows = folder / "output", int(20_000 * scale)
    cache = folder / "results"

    def check() -> None:
        assert (cache / "squares.json").read_text() == str([n**2 for n in range(rows)])

    command = python(PLAIN_PREFECT, cache, rows)
    settings = {"PREFECT_LOCAL_STORAGE_PATH": str(cache)}
    plain = Contender("plain Prefect, threads", command, check, remove(cache), settings)
    contenders = [ours(output, rows, 10), plain, ours(output, rows, 10, flow=True)]
    compare(f"{rows // 10:,} chunks of 10 rows", contenders, rounds)


def s3(folder: Path, scale: float, rounds: int) -> None:
    rows = int(3000 * scale)
    with s3_server(folder / "s3") as url:
        for latency in (0, 0.03):
            with proxy(url, latency) as counter:
                requests, contenders = {}, []
                for name, code in (("prefect-chunks", OURS), ("save_to_disk loop", SAVE_TO_DISK)):
                    bucket = uuid.uuid4().hex
                    servers.s3_client(url).create_bucket(Bucket=bucket)
                    output = f"s3://{bucket}/output"

                    def check(name=name, output=output, requests=requests, counter=counter) -> None:
                        requests[name] = len(counter.requests) / (rows / 10)
                        counter.requests.clear()
                        squares(output, rows)()

                    settings = {"AWS_ENDPOINT_URL": counter.url}
                    contenders.append(
                        Contender(name, python(code, output, rows, 10), check, environment=settings)
                    )
                server = "MinIO" if servers.is_minio() else "moto"
                compare(
                    f"{rows // 10} chunks on {server}, with {latency * 1000:g} ms added",
                    contenders,
                    1,
                )
                print("\nRequests a chunk:", ", ".join(f"{k} {v:.2f}" for k, v in requests.items()))


def calls(folder: Path, scale: float, rounds: int) -> None:
    output, rows = folder / "output", int(20_000 * scale)
    for title, count, options, limit in (
        ("concurrency=200", rows, "{'concurrency': 200}", 200 / 0.05),
        (
            "rate_limit=200/second, 2 workers",
            2000,
            "dict(concurrency=50, workers=2, rate_limit='200/s')",
            200,
        ),
    ):
        job = Contender(
            "prefect-chunks",
            python(WAITING, output, count, options),
            squares(output, count),
            remove(output),
        )
        compare(f"{count:,} async calls of 50 ms, {title}", [job], rounds)
        starts = sorted(load(output).data["started"].to_pylist())
        rate = count / (starts[-1] - starts[0] + 0.05)
        print(f"\nFrom the first call to the last: {rate / limit:.0%} of the limit.")
        if "rate" in title:
            shortest = min(b - a for a, b in zip(starts, starts[200:], strict=False))
            print(f"Shortest time for 201 calls: {shortest:.3f} s.")

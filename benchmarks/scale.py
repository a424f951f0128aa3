"""What a run's own process pays for a job of very many chunks: python benchmarks/scale.py [CHUNKS]

The steps follow each other on one job, each in a new process. They are direct runs, but for the
last, which times Prefect's task runs on a small job.
"""

import json
import sys
from pathlib import Path

from harness import Contender, as_flow, measure, python, workplace

ROWS_A_CHUNK, CHUNKS_A_FILE, TASK_RUNS = 10, 1000, 1000
JOB = f"""
import sys
from prefect_chunks import plan
def square(row):
    return {{"square": row["n"] ** 2}}
job = dict(source=sys.argv[1], transform=square, output=sys.argv[2], chunk_size={ROWS_A_CHUNK})
chunks = int(sys.argv[3])
"""
PLAN = JOB + "assert plan(**job).chunks == chunks"
RUN = JOB + "from prefect_chunks import map_direct\n"
COMPUTE = f"{RUN}assert map_direct(**job, limit=chunks * {ROWS_A_CHUNK}).chunks == chunks"


def write_input(folder: Path, start: int, end: int) -> None:
    """The rows of the chunks from `start` to `end`."""
    folder.mkdir(exist_ok=True)
    for first in range(start, end, CHUNKS_A_FILE):
        numbers = range(first * ROWS_A_CHUNK, min(end, first + CHUNKS_A_FILE) * ROWS_A_CHUNK)
        (folder / f"{first}.jsonl").write_text(
            "".join(json.dumps({"n": n}) + "\n" for n in numbers)
        )


def main(count: int) -> None:
    with workplace() as folder:
        from prefect_chunks import load

        def step(name: str, code: str, job: str, chunks: int, publishes: bool = True) -> None:
            output = folder / f"{job}-output"

            def check() -> None:
                if publishes:
                    squares = load(output).data["square"].to_pylist()
                    assert squares == [n**2 for n in range(chunks * ROWS_A_CHUNK)]

            figure = measure(Contender(name, python(code, folder / job, output, chunks), check))
            each = 1000 * figure.seconds / chunks
            print(
                f"| {name} | {figure.seconds:.1f} | {each:.2f} | {figure.megabytes:.0f} |",
                flush=True,
            )

        def run(new_chunks: int) -> str:
            return f"{RUN}assert map_direct(**job).calls == {new_chunks * ROWS_A_CHUNK}"

        print(f"### {count:,} chunks\n\n| | seconds | ms a chunk | peak MB |\n|---|--:|--:|--:|")
        write_input(folder / "large", 0, count)
        step("plan", PLAN, "large", count, publishes=False)
        step("compute", COMPUTE, "large", count, publishes=False)
        step("check every checkpoint, publish, clean up", run(0), "large", count)
        step("run again with nothing new", run(0), "large", count)
        write_input(folder / "large", count, count + 1)
        step("run again with one new chunk", run(1), "large", count + 1)
        few = min(count, TASK_RUNS)
        write_input(folder / "small", 0, few)
        step(f"a whole run of {few:,} chunks, with task runs", as_flow(run(few)), "small", few)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)

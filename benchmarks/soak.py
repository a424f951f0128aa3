"""Kill a job of three steps at random moments, and check that no row is lost, repeated or changed."""

import logging
import random
import time
import uuid
from pathlib import Path

import servers
from harness import s3_server
from jobs import drain, note, numbered, write_jsonl
from victims import victims

from prefect_chunks import load, map_direct, step
from prefect_chunks.storage.errors import NotPublishedError


def job(folder: str, output: str, chunk_size: int, workers: int, pause: float) -> None:
    def square(row):
        time.sleep(pause)
        note(f"{folder}/log", row["n"])
        return {"square": row["n"] ** 2, "call": uuid.uuid4().hex}

    def tag(batch):
        return {"tag": [f"{call}!" for call in batch["call"]]}

    def total(batch):
        return {
            "total": [n + square for n, square in zip(batch["n"], batch["square"], strict=True)]
        }

    logging.disable(logging.WARNING)
    steps = [
        step(square, version="1"),  # Pinned, since the pause changes from run to run.
        step(tag, batched=True, batch_size=8, independent=True),
        step(total, batched=True, batch_size=7),
    ]
    map_direct(f"{folder}/in.jsonl", steps, output, chunk_size=chunk_size, workers=workers)


def published(output: str) -> list[dict]:
    try:
        return load(output).to_list()
    except NotPublishedError:
        return []


def soak(folder: Path, scale: float, rounds: int) -> None:
    for name in ("disk", "s3"):
        (folder / name).mkdir()
    _soak("local disk", folder / "disk", f"{folder}/disk/out", int(500 * scale))
    with s3_server(folder / "server") as url:
        servers.s3_client(url).create_bucket(Bucket="soak")
        _soak("S3", folder / "s3", "s3://soak/out", int(200 * scale))


def _soak(place: str, folder: Path, output: str, wanted: int) -> None:
    """The input grows and is shuffled after each publish. A result, once published, never changes."""
    chance = random.Random(0)
    numbers, calls, before = list(range(30)), {}, []
    kills = versions = made = 0
    write_jsonl(folder / "in.jsonl", numbered(numbers))
    with victims("soak:job") as run:
        while kills < wanted or before != numbers:
            workers = chance.choice([0, 0, 2])
            # By the clock, which can strike inside a write, or just before a chosen write.
            when = (
                {"after": chance.uniform(0.15, 1.0) + (0.8 if workers else 0)}
                if chance.random() < 0.5
                else {"at_write": chance.randrange(30)}
            )
            size, pause = chance.choice([20, 50, 1000]), chance.choice([0, 0.03])
            arguments = [str(folder), output, size, workers, pause]
            kills += run(arguments, **(when if kills < wanted else {}))
            made += len(drain(folder / "log"))
            rows = published(output)
            assert [row["n"] for row in rows] in (before, numbers)
            assert all(row["square"] == row["n"] ** 2 for row in rows)
            assert all(row["tag"] == row["call"] + "!" for row in rows)
            assert all(row["total"] == row["n"] + row["square"] for row in rows)
            assert all(calls.setdefault(row["n"], row["call"]) == row["call"] for row in rows)
            if [row["n"] for row in rows] == numbers:
                before, versions = list(numbers), versions + 1
                if kills < wanted:
                    gone = 20 * (len(numbers) > 60)
                    numbers = [*numbers[gone:], *range(len(calls), len(calls) + 20)]
                    chance.shuffle(numbers)
                    write_jsonl(folder / "in.jsonl", numbered(numbers))
    print(f"\n### Soak on {place}\n")
    print(f"{kills} kills, {versions} versions, {len(calls):,} rows, {made:,} calls.")
    print("No row was lost, repeated or changed.")

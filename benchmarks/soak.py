"""Kill jobs at random moments, again and again, and check that no row is lost, repeated or changed."""

import os
import random
import time
import uuid
from pathlib import Path

from jobs import drain, note, numbered, write_jsonl
from victims import victims

from prefect_chunks import load, map_chunks
from prefect_chunks.storage.errors import NotPublishedError


def job(folder: str, chunk_size: int, pause: float) -> None:
    def square(row):
        time.sleep(float(os.environ["PAUSE"]))
        note(f"{folder}/log", row["n"])
        return {"square": row["n"] ** 2, "call": uuid.uuid4().hex}

    os.environ["PAUSE"] = str(pause)
    map_chunks(f"{folder}/in.jsonl", square, f"{folder}/out", chunk_size=chunk_size, workers=0)


def published(folder: Path) -> list[dict]:
    try:
        return load(folder / "out").to_list()
    except NotPublishedError:
        return []


def soak(folder: Path, scale: float, rounds: int) -> None:
    """The input grows and is shuffled after each publish. A result, once published, never changes."""
    chance, wanted = random.Random(0), int(500 * scale)
    numbers, calls, before = list(range(30)), {}, []
    kills = versions = made = 0
    write_jsonl(folder / "in.jsonl", numbered(numbers))
    with victims("soak:job") as run:
        while kills < wanted or before != numbers:
            # By the clock, which can strike inside a write, or just before a chosen write.
            when = (
                {"after": chance.uniform(0.15, 1.0)}
                if chance.random() < 0.5
                else {"at_write": chance.randrange(14)}
            )
            arguments = [str(folder), chance.choice([20, 50, 1000]), chance.choice([0, 0.03])]
            kills += run(arguments, **(when if kills < wanted else {}))
            made += len(drain(folder / "log"))
            rows = published(folder)
            assert [row["n"] for row in rows] in (before, numbers)
            assert all(row["square"] == row["n"] ** 2 for row in rows)
            assert all(calls.setdefault(row["n"], row["call"]) == row["call"] for row in rows)
            if [row["n"] for row in rows] == numbers:
                before, versions = list(numbers), versions + 1
                if kills < wanted:
                    gone = 20 * (len(numbers) > 60)
                    numbers = [*numbers[gone:], *range(len(calls), len(calls) + 20)]
                    chance.shuffle(numbers)
                    write_jsonl(folder / "in.jsonl", numbered(numbers))
    print(f"\n### Soak\n\n{kills} kills, {versions} versions, {len(calls):,} rows, {made:,} calls.")
    print("No row was lost, repeated or changed.")

"""Seeded inputs for the benchmarks."""

import json
import random
from pathlib import Path

WORDS_A_ROW = 150  # About 1 KB of JSON.


def documents(count: int, words: int = WORDS_A_ROW, start: int = 0):
    """Rows like those of a web text corpus. Each text has between half and 1.5 times `words`."""
    chance = random.Random(start)
    vocabulary = [
        "".join(chance.choices("etaoinshrdlucmfw", k=chance.randint(2, 9))) for _ in range(20_000)
    ]
    pool = chance.choices(vocabulary, k=200_000 + 2 * words)
    for number in range(start, start + count):
        at = chance.randrange(200_000)
        text = " ".join(pool[at : at + word_count(number, words)])
        yield {
            "id": number,
            "url": f"https://example.org/{number}",
            "score": chance.random(),
            "text": text,
        }


def word_count(number, words: int = WORDS_A_ROW):
    """Of the row with this id, or of each in an array of ids."""
    return words // 2 + number * 7919 % words


def write_jsonl(path: Path, rows, mode: str = "w") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def corpus(folder: Path, rows: int, files: int, words: int = WORDS_A_ROW) -> None:
    each = rows // files
    for number in range(files):
        write_jsonl(folder / f"{number:03}.jsonl", documents(each, words, number * each))

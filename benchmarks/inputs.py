"""Seeded inputs for the benchmarks."""

import ast
import json
import random
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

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


def installed_texts() -> Iterator[str]:
    """Real text that every environment has: the installed Python files, in a seeded order."""
    paths = sorted(Path(psutil.__file__).parents[1].rglob("*.py"))
    random.Random(0).shuffle(paths)
    return (path.read_text(errors="replace") for path in paths)


def passages(count: int) -> list[dict]:
    """Distinct docstrings of the installed packages, from a line to pages long."""
    found: dict[str, None] = {}
    for text in installed_texts():
        with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError):
            nodes = [
                n
                for n in ast.walk(ast.parse(text))
                if isinstance(n, ast.FunctionDef | ast.ClassDef)
            ]
            found |= dict.fromkeys(filter(None, map(ast.get_docstring, nodes[:20])))
        if len(found) >= count:
            break
    return [{"id": number, "text": text} for number, text in enumerate(list(found)[:count])]


def pages(size: int) -> Iterator[dict]:
    """About `size` bytes of the installed packages' text, in rows of at most 4,000 characters."""
    cut = (text[at : at + 4000] for text in installed_texts() for at in range(0, len(text), 4000))
    for number, text in enumerate(cut):
        if (size := size - len(text)) < 0:
            return
        yield {"id": number, "text": text}

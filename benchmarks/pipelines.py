"""What steps cost: three against one, and one edited row among millions."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from harness import Contender, afresh, compare, measure, python
from inputs import corpus, word_count
from throughput import FILES, ROWS_A_GIGABYTE, read_output

JOB = """
import sys
from prefect_chunks import map_direct, step
source, output, how = sys.argv[1:]

def count(batch):
    return {"words": [len(text.split()) for text in batch["text"]]}

def double(batch):
    return {"double": [2 * words for words in batch["words"]]}

def label(batch):
    return {"long": [double > 300 for double in batch["double"]]}

def all_three(batch):
    words = count({"text": batch["text"]})
    doubled = double(words)
    return words | doubled | label(doubled)

functions = [all_three] if how == "one" else [count, double, label]
result = map_direct(source, [step(f, batched=True, independent=how == "rows") for f in functions], output)
assert how != "rows" or result.calls <= 3 or not result.calls_reused
"""


def steps(folder: Path, scale: float, rounds: int) -> None:
    source, output = folder / "source", folder / "output"
    corpus(source, rows := int(2 * scale * ROWS_A_GIGABYTE) // FILES * FILES, FILES)

    def check() -> None:
        assert np.array_equal(read_output(output)["long"], word_count(np.arange(rows)) > 150)

    contenders = [
        Contender(f"as {how}", python(JOB, source, output, how), check, afresh(source, output))
        for how in ("one", "three")
    ]
    compare(f"Three cheap steps over {2 * scale:g} GB", contenders, rounds)


def edit(folder: Path, scale: float, rounds: int) -> None:
    source, output, rows = folder / "source", folder / "output", int(10_000_000 * scale)
    source.mkdir()
    each, words = rows // FILES, 3
    for number in range(FILES):
        lines = (
            f'{{"id": {n}, "text": "row number {n}"}}\n'
            for n in range(number * each, (number + 1) * each)
        )
        (source / f"{number:02}.jsonl").write_text("".join(lines))
    edited, row = source / "10.jsonl", 10 * each + each // 2

    def change() -> None:
        nonlocal words
        edited.write_text(edited.read_text().replace(f'number {row}"', f'more number {row}"'))
        words += 1

    def check() -> None:
        doubled = read_output(output)["double"]
        assert doubled[row] == pa.scalar(2 * words)
        assert pc.sum(doubled).as_py() == 6 * (rows - 1) + 2 * words

    job = Contender("prefect-chunks", python(JOB, source, output, "rows"), check)
    first = measure(job)
    print(f"\nThe first run over {rows:,} rows: {first.seconds:.1f} s, {first.megabytes:.0f} MB")
    compare("One row edited, in three steps", [replace(job, prepare=change)], rounds)
    shutil.rmtree(output)

"""What each tool pays again after a kill, and whether it notices an edit to a helper."""

import os
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

import numpy as np
import peers
import servers
from harness import Contender, measure
from inputs import corpus, word_count
from throughput import other_tools, pair, read_output

ROWS, KILLED_AT = 50_000, 0.7
HELPER = """
import os, time

def count_words(text):
    with open(os.environ["PAID"], "ab") as paid:
        paid.write(b".")
    time.sleep(0.0003)
    return len(text.split())
"""


def _with_helper(script: str) -> str:
    functions = peers.FUNCTIONS.replace("len(text.split())", "count_words(text)")
    functions = functions.replace('len(row["text"].split())', 'count_words(row["text"])')
    return script.replace(peers.FUNCTIONS, f"from helper import count_words\n{functions}")


def reruns(folder: Path, scale: float, rounds: int) -> None:
    corpus(source := folder / "one", ROWS, 1)
    print(f"\n### {ROWS:,} rows in one file, killed at {KILLED_AT:.0%}\n")
    print("| | rows paid for twice | after an edit to a helper |\n|---|--:|---|")
    for job in pair(source, ROWS, script=_with_helper) + other_tools(source, ROWS, _with_helper):
        settings = {"PAID": str(folder / "paid"), "PYTHONPATH": str(folder), **job.environment}
        twice, rows = _rerun(replace(job, environment=settings), folder)
        print(f"| {job.name} | {twice:,} | {rows} |", flush=True)


def _rerun(job: Contender, folder: Path) -> tuple[int, str]:
    paid, helper = folder / "paid", folder / "helper.py"
    paid.write_bytes(b"")
    helper.write_text(HELPER)
    job.prepare()
    environment = {**os.environ, **job.environment}
    with servers.process(job.command, env=environment, stdout=DEVNULL, stderr=DEVNULL):
        servers.wait_until(lambda: paid.stat().st_size >= KILLED_AT * ROWS, 120, job.name)
    measure(again := replace(job, prepare=lambda: None))
    twice = paid.stat().st_size - ROWS

    helper.write_text(HELPER.replace("split())", "split()) + 1"))
    measure(replace(again, check=lambda: None))
    table = read_output(folder / "output")
    (added,) = np.unique(table["words"].to_numpy() - word_count(table["id"].to_numpy()))
    return twice, ("stale rows", "right rows")[added]

"""The model call is a step, so it is stored apart from the parser."""

import sys
from pathlib import Path

from helpers import tidy
from model import complete

from prefect_chunks import load, map_direct, step

BATCH_SIZE = 32


def ask(row):
    (reply,) = complete([f"Answer. {Path('style.txt').read_text()} {tidy(row['text'])}"])
    return {"reply": reply}


def ask_batch(batch):
    style = Path("style.txt").read_text()
    return {"reply": complete([f"Answer. {style} {tidy(text)}" for text in batch["text"]])}


def parse(row):
    return {"answer": row["reply"].lower()}


if __name__ == "__main__":
    if "batched" in sys.argv:
        asking = step(ask_batch, batched=True, batch_size=BATCH_SIZE, independent=True)
    else:
        asking = step(ask)
    map_direct("input.jsonl", [asking, parse], "answers")
    load("answers").to_json("rows/all.jsonl")

"""The model call and the parser are two maps, so each has a cache file."""

import sys
from pathlib import Path

from datasets import load_dataset
from helpers import tidy
from model import complete

BATCH_SIZE = 32


def ask(row):
    (reply,) = complete([f"Answer. {Path('style.txt').read_text()} {tidy(row['text'])}"])
    return {"reply": reply}


def ask_batch(batch):
    style = Path("style.txt").read_text()
    return {"reply": complete([f"Answer. {style} {tidy(text)}" for text in batch["text"]])}


def parse(row):
    return {"answer": row["reply"].lower()}


rows = load_dataset("json", data_files="input.jsonl", split="train")
batched = "batched" in sys.argv
replies = rows.map(ask_batch, batched=True, batch_size=BATCH_SIZE) if batched else rows.map(ask)
replies.map(parse).to_json("rows/all.jsonl")

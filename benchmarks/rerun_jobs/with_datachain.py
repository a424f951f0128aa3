"""The replies are a saved dataset, which DataChain checkpoints and the parser reads.

With the argument `delta`, the model is asked only about rows whose text is new or has changed.
"""

import sys
from pathlib import Path

import datachain as dc
from helpers import tidy
from model import complete


def ask(text: str) -> str:
    (reply,) = complete([f"Answer. {Path('style.txt').read_text()} {tidy(text)}"])
    return reply


def parse(reply: str) -> str:
    return reply.lower()


source = dc.read_storage("input.jsonl", update=True)
questions = source.parse_tabular(format="json", source=False).save("questions")
delta = {"delta": True, "delta_on": "id", "delta_compare": "text"} if "delta" in sys.argv else {}
texts = dc.read_dataset("questions", **delta).select("id", "text")
# By default results are written each 10,000 rows or 60 seconds, and a kill loses the rest.
texts.settings(batch_size=10).map(reply=ask).save("replies")
answers = dc.read_dataset("replies").map(answer=parse).select("id", "answer")
questions.merge(answers, on="id").to_jsonl("rows/all.jsonl")

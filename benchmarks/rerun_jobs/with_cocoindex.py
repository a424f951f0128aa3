"""Each row is a component, which commits on its own, and the model call is memoized by its text.

With the argument `declared`, the helper is a `coco.fn` and the prompt's file is given as `deps`.
That is how CocoIndex asks to be told of them.
"""

import json
import sys
from pathlib import Path

import cocoindex as coco
from cocoindex.connectors import localfs
from helpers import tidy
from model import complete

BATCH_SIZE = 32
deps = None
if "declared" in sys.argv:
    tidy, deps = coco.fn(tidy), Path("style.txt").read_text()


@coco.fn.as_async(memo=True, deps=deps)
def ask(text: str) -> str:
    (reply,) = complete([f"Answer. {Path('style.txt').read_text()} {tidy(text)}"])
    return reply


@coco.fn.as_async(memo=True, deps=deps, batching=True, max_batch_size=BATCH_SIZE)
def ask_batch(texts: list[str]) -> list[str]:
    style = Path("style.txt").read_text()
    return complete([f"Answer. {style} {tidy(text)}" for text in texts])


@coco.fn
def parse(reply: str) -> str:
    return reply.lower()


@coco.fn(memo=True)
async def answer(row: dict) -> None:
    reply = await (ask_batch if "batched" in sys.argv else ask)(row["text"])
    line = json.dumps({**row, "answer": parse(reply)})
    localfs.declare_file(Path(f"rows/{row['id']}.jsonl"), line)


@coco.fn
async def main() -> None:
    rows = map(json.loads, Path("input.jsonl").read_text().splitlines())
    await coco.mount_each(answer, [(row["id"], row) for row in rows])


coco.App("answers", main).update_blocking()

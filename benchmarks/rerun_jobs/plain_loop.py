"""The job with no tool and no cache. It prints the rows that every tool should give."""

import json
from pathlib import Path

from helpers import tidy
from model import reply_to

for line in Path("input.jsonl").read_text().splitlines():
    row = json.loads(line)
    reply = reply_to(f"Answer. {Path('style.txt').read_text()} {tidy(row['text'])}")
    print(json.dumps({**row, "answer": reply.lower()}))

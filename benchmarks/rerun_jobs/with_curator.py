"""Curator sends the requests itself, and caches the responses apart from `parse`."""

import json
import os
from pathlib import Path

# Curator would download a tokenizer. This import points it to the copy that LiteLLM ships.
import litellm.litellm_core_utils.default_encoding  # noqa: F401
from bespokelabs import curator
from datasets import Dataset
from helpers import tidy


class Answerer(curator.LLM):
    def prompt(self, row):
        return f"Answer. {Path('style.txt').read_text()} {tidy(row['text'])}"

    def parse(self, row, reply):
        return {**row, "answer": reply.lower()}


settings = {
    "base_url": os.environ["MODEL_URL"],
    "api_key": "unused",
    "max_retries": 1,
    "max_requests_per_minute": 100_000,
    "max_tokens_per_minute": 1_000_000_000,
    "max_concurrent_requests": 8,
}
rows = Dataset.from_list(list(map(json.loads, Path("input.jsonl").read_text().splitlines())))
answerer = Answerer("gpt-4o-mini", backend="openai", backend_params=settings)
answerer(rows).dataset.to_json("rows/all.jsonl")

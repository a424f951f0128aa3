"""Question-and-answer pairs from a folder of documents, through an OpenAI-compatible endpoint.

    export OPENAI_BASE_URL=http://localhost:8000/v1 OPENAI_API_KEY=...
    python examples/questions.py docs/ questions.jsonl MODEL

Each document is paid for once: after a crash, and after documents are added or edited.
"""

import sys
from typing import Any

from openai import AsyncOpenAI
from pydantic import BaseModel

from prefect_chunks import map_chunks

PROMPT = "Write up to five questions that this document answers, each with its answer."


class Pair(BaseModel):
    question: str
    answer: str


class Pairs(BaseModel):
    pairs: list[Pair]


class Ask:
    def __init__(self) -> None:
        self.client = AsyncOpenAI(max_retries=0)

    async def __call__(self, document: dict[str, Any], model: str) -> list[Pair]:
        reply = await self.client.chat.completions.parse(
            model=model,
            messages=[
                {"role": "system", "content": PROMPT},
                {"role": "user", "content": document["text"]},
            ],
            response_format=Pairs,
        )
        message = reply.choices[0].message
        if message.parsed is None:
            raise ValueError(f"The model refused: {message.refusal}")
        return message.parsed.pairs  # A row each, beside the document's path.


if __name__ == "__main__":
    source, output, model = sys.argv[1:]
    map_chunks(
        source,
        Ask,
        output,
        fn_kwargs={"model": model},
        remove_columns=["text"],
        concurrency=16,
        retries=3,
        timeout=120,
    )

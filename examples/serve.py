"""Keep answers/ up to date with questions/, every night and on demand: python serve.py

It needs a Prefect server. Each run imports this file to find the transform.
"""

from typing import Any

from prefect_chunks import map_chunks


def shout(row: dict[str, Any]) -> dict[str, str]:
    return {"answer": row["question"].upper()}


map_chunks.serve(
    "shout",
    cron="0 2 * * *",
    parameters={"source": "questions", "transform": shout, "output": "answers"},
)

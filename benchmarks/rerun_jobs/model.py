"""The client of the mock model, and what the model replies."""

import hashlib
import json
import os
import urllib.request


def reply_to(prompt: str) -> str:
    return "Reply " + hashlib.sha256(prompt.encode()).hexdigest()[:16]


def complete(prompts: list[str]) -> list[str]:
    """The expensive call. Each prompt is paid for."""
    body = json.dumps({"prompt": prompts}).encode()
    with urllib.request.urlopen(os.environ["MODEL_URL"] + "/completions", body) as response:
        return [choice["text"] for choice in json.load(response)["choices"]]

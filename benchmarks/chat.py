"""`chat` beside Curator: whole processes, each asking a stand-in on loopback that takes 50 ms.

Curator needs an environment of its own. CURATOR_PYTHON names its interpreter.
"""

import argparse
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

from harness import Contender, compare, python, remove, workplace  # isort: skip

import servers

CONCURRENCY, SECONDS = 200, 0.05

OURS = """
import sys, prefect_chunks
function, source, output, concurrency = sys.argv[1:]
ask = prefect_chunks.chat("gpt-4o-mini", concurrency=int(concurrency))
getattr(prefect_chunks, function)(source, ask, output + "/replies.jsonl")
"""

CURATOR = """
import json, sys
from bespokelabs import curator
source, output, concurrency = sys.argv[1:]

class Ask(curator.LLM):
    def prompt(self, input):
        return input["messages"]

    def parse(self, input, response):
        return {**input, "reply": response}

unlimited = {"max_requests_per_minute": 10**7, "max_tokens_per_minute": 10**11}
settings = {"max_concurrent_requests": int(concurrency), **unlimited}
ask = Ask(model_name="gpt-4o-mini", backend="openai", backend_params=settings)
rows = list(map(json.loads, open(source)))
ask(rows, working_dir=output).dataset.to_json(output + "/replies.jsonl")
"""


def offline_curator(interpreter: str, home: Path) -> dict[str, str]:
    """No telemetry, and the price table and tokenizer that litellm ships."""
    code = "import importlib.util; print(importlib.util.find_spec('litellm').origin)"
    litellm = Path(subprocess.check_output([interpreter, "-c", code], text=True)).parent
    home.mkdir()
    return {
        "HOME": str(home),
        "TELEMETRY_ENABLED": "false",
        "CURATOR_VIEWER": "false",
        "CURATOR_DISABLE_RICH_DISPLAY": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "TIKTOKEN_CACHE_DIR": str(litellm / "litellm_core_utils/tokenizers"),
    }


def main(folder: Path, requests: int, rounds: int) -> None:
    source, output, port = folder / "prompts.jsonl", folder / "out", servers.free_port()
    texts = [f"Question {number}: what is it that this asks?" for number in range(requests)]
    source.write_text("".join(json.dumps({"messages": text}) + "\n" for text in texts))
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{port}/v1"
    count = f"http://127.0.0.1:{port}/count"

    def check() -> None:
        rows = map(json.loads, (output / "replies.jsonl").read_text().splitlines())
        assert [row["reply"] for row in rows] == [text.upper() for text in texts]
        with urllib.request.urlopen(count) as sent:
            assert json.load(sent) == requests

    arguments = source, output, CONCURRENCY
    contenders = [
        Contender(name, python(OURS, function, *arguments), check, remove(output))
        for name, function in (("chat, direct", "map_direct"), ("chat, as a flow", "map_chunks"))
    ]
    if interpreter := os.environ.get("CURATOR_PYTHON"):
        command = [interpreter, "-c", CURATOR, *arguments]
        environment = offline_curator(interpreter, folder / "home")
        contenders.append(Contender("Curator", command, check, remove(output), environment))
    stand_in = [sys.executable, Path(servers.__file__).with_name("provider.py"), port, SECONDS]
    with servers.http(stand_in, count, {}):
        title = f"{requests:,} requests of {1000 * SECONDS:.0f} ms, {CONCURRENCY} in flight"
        compare(title, contenders, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with workplace() as scratch:
        main(scratch, options.requests, options.rounds)

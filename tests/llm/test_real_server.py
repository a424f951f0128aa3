"""`chat` against a real OpenAI-compatible server, `transformers serve`, with a small real model."""

import sys

import pytest
import servers

from prefect_chunks import chat, map_direct

pytestmark = pytest.mark.slow


@pytest.fixture
def served():
    """The model's folder, which is its name to the server, and the server's address."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    model = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    port, program = servers.free_port(), [sys.executable, "-m", "transformers.cli.transformers"]
    command = [*program, "serve", model, "--host", "127.0.0.1", "--port", port]
    command += ["--device", "cpu", "--dtype", "float32"]
    with servers.http(command, f"http://127.0.0.1:{port}/health", {"HF_HUB_OFFLINE": "1"}):
        yield model, f"http://127.0.0.1:{port}/v1"


def test_a_real_model_answers_once_and_a_cut_off_reply_is_an_error(served, out):
    model, address = served
    questions = [
        f"What is the capital of {name}? Answer in one word." for name in ("France", "Italy")
    ]
    rows = [{"messages": text} for text in (*questions, "Write a long story about a lighthouse.")]
    ask = chat(model, base_url=address, temperature=0, max_tokens=24, prices=(1, 2), concurrency=1)

    first = map_direct(rows, ask, out, max_errors=1, budget=1)
    france, italy = first.load()
    assert ("Paris" in france["reply"], "Rome" in italy["reply"]) == (True, True)
    assert 0 < france["reply_usage"]["output_tokens"] < 24 < france["reply_usage"]["input_tokens"]
    assert "cut off" in first.load_errors()[0]["error"]
    assert 0 < first.cost < 0.001

    again = map_direct(rows[1::-1], ask, out)
    assert (again.calls, again.load().to_list()) == (0, [italy, france])

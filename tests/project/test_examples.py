"""The examples run as their docstrings say."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from reading import write

from prefect_chunks import load

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server")]


def run(name, *arguments, **environment):
    command = [sys.executable, EXAMPLES / name, *arguments]
    subprocess.run(command, env={**os.environ, **environment}, check=True)


class StandIn(http.server.BaseHTTPRequestHandler):
    """Asks about each word of a document, and is overloaded the first time."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(text := request["messages"][-1]["content"])
        pairs = [{"question": f"{word}?", "answer": word} for word in text.split()]
        message = {"role": "assistant", "content": json.dumps({"pairs": pairs})}
        self.send_response(429 if self.server.asked.count(text) == 1 and text == "c" else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


@pytest.fixture
def endpoint():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_questions_are_generated_once_for_each_document(tmp_path, endpoint):
    def generate():
        url, output = f"http://127.0.0.1:{endpoint.server_port}/v1", tmp_path / "qa.jsonl"
        run("questions.py", tmp_path / "docs", output, "m", OPENAI_BASE_URL=url, OPENAI_API_KEY="k")
        return list(map(json.loads, output.read_text().splitlines()))

    write(tmp_path / "docs/1.md", "a b")
    write(tmp_path / "docs/more/2.txt", "c")
    first = generate()
    assert first == [
        {"path": path, "question": f"{word}?", "answer": word}
        for path, word in [("1.md", "a"), ("1.md", "b"), ("more/2.txt", "c")]
    ]
    write(tmp_path / "docs/0.md", "d")
    assert generate() == [{"path": "0.md", "question": "d?", "answer": "d"}, *first]
    assert sorted(endpoint.asked) == ["a b", "c", "c", "d"]


def test_embeddings_put_like_meanings_together(tmp_path):
    texts = ["A cat sat on the mat.", "A kitten is resting on a rug.", "Interest rates rose."]
    source = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))
    run("embeddings.py", source, tmp_path / "out")
    dataset = load(tmp_path / "out")
    cat, kitten, rates = np.array(list(dataset["embedding"]))
    assert list(dataset["text"]) == texts
    assert cat @ cat == pytest.approx(1, abs=1e-5)
    assert cat @ kitten > cat @ rates + 0.3


def test_pairs_become_padded_ids_that_decode_to_their_text(tmp_path):
    from tokenizers import Tokenizer

    rows = "id\ttitle\tpassage\n1\tlima\ta city in peru\n2\tlong\t" + "word " * 500
    run("tokenize_pairs.py", write(tmp_path / "a.tsv", rows), tmp_path / "out")
    short, long = load(tmp_path / "out")
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased").compile()
    used = sum(short["attention_mask"])
    text = tokenizer.decode(short["input_ids"][:used], skip_special_tokens=False)
    assert text == "[CLS] lima [SEP] a city in peru [SEP]"
    assert short["input_ids"][used:] == short["attention_mask"][used:] == [0] * (128 - used)
    assert (long["id"], long["attention_mask"]) == (2, [1] * 128)

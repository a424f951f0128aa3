"""The RAFT example, edited and run again as its user would."""

import json
import random
import runpy
import sys
import zlib
from pathlib import Path

import pytest
from provider import text_of
from reading import write

import prefect_chunks

EXAMPLE = Path(__file__).parents[2] / "examples/raft.py"


def model(body):
    text, mark = text_of(body), zlib.crc32(text_of(body).encode())
    wanted = body.get("response_format", {}).get("json_schema", {}).get("name")
    if wanted == "Questions":
        return json.dumps({"questions": [f"What follows {word}?" for word in text.split()[:2]]})
    if wanted == "Verdict":
        return json.dumps({"reason": "So it seems.", "score": 3 + mark % 3})
    return f"It is in ##begin_quote##{mark}##end_quote##. <ANSWER>:  yes"


def document(seed):
    words = random.Random(seed)
    return "\n\n".join(" ".join(f"w{words.randrange(10**6)}" for _ in range(12)) for _ in range(3))


@pytest.fixture
def generate(provider, tmp_path, monkeypatch):
    """Returns the examples, and how many requests were sent."""

    def run(code, *options):
        script = write(tmp_path / f"raft_{zlib.crc32(code.encode())}.py", code)
        monkeypatch.setattr(sys, "argv", ["raft.py", "docs", "train.jsonl", *options])
        runpy.run_path(str(script), run_name="__main__")
        lines = (tmp_path / "train.jsonl").read_text().splitlines()
        return list(map(json.loads, lines)), len(provider.asked())

    provider.answer = model
    monkeypatch.chdir(tmp_path)
    return run


def test_an_edit_sends_requests_for_few_rows_beyond_its_own(generate, tmp_path, monkeypatch):
    def direct(*arguments, **options):
        return prefect_chunks.map_direct(*arguments, workers=0, chunk_size=1000, **options)

    monkeypatch.setitem(vars(prefect_chunks), "map_chunks", direct)
    for number in range(20):
        write(tmp_path / f"docs/{number}.md", document(number))
    code = EXAMPLE.read_text()
    examples, sent = generate(code, "--budget", "1")
    assert sent == 60 * 5  # For each passage its questions, and two answers and two verdicts.
    assert 50 < len(examples) < 110
    for example in examples:
        (turns,) = example.values()
        assert [turn["role"] for turn in turns] == ["system", "user", "assistant"]
        documents, _, question = turns[1]["content"].rpartition("\n")
        assert (documents.count("<DOCUMENT>"), question.split()[-1][:-1] in documents) == (4, True)

    code = code.replace("{answer.strip()}", "{answer.strip().capitalize()}.")
    fixed, sent = generate(code)
    assert (len(fixed), fixed[0]["messages"][-1]["content"][-14:], sent) == (
        len(examples),
        "<ANSWER>: Yes.",
        0,
    )
    strict, sent = generate(code, "--threshold", "5")
    assert (0 < len(strict) < len(examples), sent) == (True, 0)

    # On average a passage is a distractor in 6 prompts, each of which costs 2 requests.
    write(tmp_path / "docs/7.md", document(7) + " typo")
    assert 5 <= generate(code)[1] <= 5 + 2 * 20
    write(tmp_path / "docs/0 first.md", document("new"))
    assert 15 <= generate(code, "--batch")[1] <= 15 + 2 * 30


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_server")
def test_it_runs_as_a_flow_from_the_command_line(provider, tmp_path):
    from jobs import run

    provider.answer = model
    write(tmp_path / "docs/a.md", document(0))
    command = [sys.executable, EXAMPLE, "docs", "train.jsonl", "--threshold", "1", "--batch"]
    for sent in (15, 0):
        run(command, cwd=tmp_path)
        assert (
            len((tmp_path / "train.jsonl").read_text().splitlines()),
            len(provider.asked()),
        ) == (6, sent)

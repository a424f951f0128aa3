"""The examples run as their docstrings say."""

import json
import os
import subprocess
import sys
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
    tokenizer = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    used = sum(short["attention_mask"])
    text = tokenizer.decode(short["input_ids"][:used], skip_special_tokens=False)
    assert text == "[CLS] lima [SEP] a city in peru [SEP]"
    assert short["input_ids"][used:] == short["attention_mask"][used:] == [0] * (128 - used)
    assert (long["id"], long["attention_mask"]) == (2, [1] * 128)

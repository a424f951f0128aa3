"""Real models on real text: embedding with MiniLM, and tokenizing with GPT-2's tokenizer.

Both are downloaded on first use.
"""

import os
import sys
from pathlib import Path

import numpy as np
import servers
from datasets import load_from_disk
from harness import Contender, afresh, compare, python
from inputs import pages, passages, write_jsonl

_ONLINE = os.environ | servers.hub_timeout()  # As it is before the benchmarks go offline.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

EMBED = """
OPTIONS, OURS = {"batch_size": 32}, {"independent": True}

class Function:
    def __init__(self, path):
        from transformers import AutoModel, AutoTokenizer
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(path), AutoModel.from_pretrained(path)

    def __call__(self, batch):
        import torch
        cut = {"padding": True, "truncation": True, "max_length": 256}
        tokens = self.tokenizer(batch["text"], return_tensors="pt", **cut)
        with torch.inference_mode():
            states, mask = self.model(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return {"vector": ((states * mask).sum(1) / mask.sum(1)).numpy()}
"""
TOKENIZE = """
OPTIONS = OURS = {}

class Function:
    def __init__(self, path):
        from transformers import AutoTokenizer
        self.tokenizer = AutoTokenizer.from_pretrained(path)

    def __call__(self, batch):
        return dict(self.tokenizer(batch["text"]))
"""
START = "import sys\nsource, output, path = sys.argv[1:]\n"
OURS = """
from functools import partial
from prefect_chunks import map_direct
map_direct(source, partial(Function, path), output, batched=True, **OPTIONS, **OURS)
"""
DATASETS = """
from datasets import load_dataset
rows = load_dataset("json", data_files=source + "/0.jsonl", split="train", cache_dir=output + "-cache")
rows.map(Function(path), batched=True, **OPTIONS).save_to_disk(output)
"""
ALONE = """
import json
function, texts = Function(path), [json.loads(line)["text"] for line in open(source + "/0.jsonl")]
size = OPTIONS.get("batch_size", 1000)
for start in range(0, len(texts), size):
    function({"text": texts[start : start + size]})
"""
DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=sys.argv[3:])
"""


def downloaded(name: str, folder: Path) -> Path:
    wanted = [
        "config.json",
        "tokenizer*.json",
        *(["model.safetensors"] if "MiniLM" in name else []),
    ]
    with servers.process(
        [sys.executable, "-c", DOWNLOAD, name, folder, *wanted], env=_ONLINE
    ) as child:
        assert child.wait() == 0, f"{name} could not be downloaded."
    return folder


def _race(
    title: str, code: str, model: str, rows: list[dict], folder: Path, rounds: int, alone: bool
) -> None:
    source = folder / "source"
    output = folder / "output"
    path = downloaded(model, folder / "model")
    write_jsonl(source / "0.jsonl", rows)
    sample, sizes, wanted = list(range(0, len(rows), len(rows) // 50)), {}, {}

    def check(name: str) -> None:
        """Every row's place, and that the contenders agree on some rows' results."""
        made = load_from_disk(output)
        assert made.data["id"].to_pylist() == list(range(len(rows)))
        for column, values in made.remove_columns(["id", "text"])[sample].items():
            pairs = zip(values, wanted.setdefault(column, values), strict=True)
            assert all(np.allclose(own, other, rtol=0, atol=1e-4) for own, other in pairs), name
        sizes[name] = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())

    scripts = {"prefect-chunks": OURS, "datasets.map": DATASETS}
    contenders = [
        Contender(
            name,
            python(START + code + own, source, output, path),
            lambda n=name: check(n),
            afresh(source, output),
        )
        for name, own in scripts.items()
    ]
    if alone:  # It stores nothing that could be checked.
        contenders.append(
            Contender(
                "the function alone",
                python(START + code + ALONE, source, output, path),
                lambda: None,
            )
        )
    compare(title, contenders, rounds)
    print("\nStored:", ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes.items()))


def embedding(folder: Path, scale: float, rounds: int) -> None:
    rows = passages(int(4000 * scale))
    _race(f"Embedding {len(rows):,} passages", EMBED, MINILM, rows, folder, rounds, alone=False)


def tokenizing(folder: Path, scale: float, rounds: int) -> None:
    rows, title = list(pages(int(96e6 * scale))), f"Tokenizing {96 * scale:g} MB"
    _race(title, TOKENIZE, "openai-community/gpt2", rows, folder, rounds, alone=True)

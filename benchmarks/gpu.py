"""Embedding on a GPU, with one worker and with several that share it. It needs an NVIDIA GPU."""

import shutil
import statistics
import sys
from pathlib import Path

import numpy as np
import servers
from datasets import load_from_disk
from harness import Contender, afresh, compare, python
from inputs import passages, write_jsonl
from models import DATASETS, MINILM, OURS, START, downloaded

ON_GPU = """
OPTIONS, OURS = {"batch_size": 256}, {"independent": True, "gpus": 1, "workers": WORKERS}

class Function:
    def __init__(self, path):
        import torch
        from transformers import AutoModel, AutoTokenizer
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.model = AutoModel.from_pretrained(path, dtype=torch.float32).to("cuda")

    def __call__(self, batch):
        import torch
        cut = {"padding": True, "truncation": True, "max_length": 256}
        tokens = self.tokenizer(batch["text"], return_tensors="pt", **cut).to("cuda")
        with torch.inference_mode():
            states, mask = self.model(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return {"vector": ((states * mask).sum(1) / mask.sum(1)).cpu().numpy()}
"""
SAMPLER = ["nvidia-smi", "-i", "0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]


def gpu(folder: Path, scale: float, rounds: int) -> None:
    if not shutil.which(SAMPLER[0]):
        return print("\nThe part gpu needs an NVIDIA GPU, and is left out.", file=sys.stderr)
    source, output, log = folder / "source", folder / "output", folder / "utilization"
    model, count = downloaded(MINILM, folder / "model"), int(400_000 * scale)
    texts = [row["text"] for row in passages(20_000)]
    rows = ({"id": n, "text": f"{n} {texts[n % len(texts)]}"} for n in range(count))
    write_jsonl(source / "0.jsonl", rows)
    vectors, busy = [], {}

    def prepare() -> None:
        afresh(source, output)()
        log.write_text("")

    def check(name: str) -> None:
        """That the contenders agree. Notes the GPU's use from its first batch to its last."""
        samples = np.array(log.read_text().split(), int)
        first, last = np.flatnonzero(samples > 10)[[0, -1]]
        busy.setdefault(name, []).append(samples[first : last + 1].mean())
        made = load_from_disk(output)
        assert made.data["id"].to_pylist() == list(range(count))
        vectors.append(made[:: count // 200]["vector"])
        assert np.allclose(vectors[0], vectors[-1], rtol=0, atol=1e-3), name

    scripts = {f"workers={n}": ON_GPU.replace("WORKERS", str(n)) + OURS for n in (1, 2, 4, 8)}
    scripts["datasets.map"] = ON_GPU.replace("WORKERS", "0") + DATASETS
    contenders = [
        Contender(
            name, python(START + code, source, output, model), lambda n=name: check(n), prepare
        )
        for name, code in scripts.items()
    ]
    with log.open("a") as file, servers.process([*SAMPLER, "-lms", "100"], stdout=file):
        compare(f"Embedding {count:,} passages on a GPU", contenders, rounds)
    print("\nGPU busy:", ", ".join(f"{n} {statistics.median(own):.0f}%" for n, own in busy.items()))

"""A unit-length embedding for each row's `text`, from a small model on the CPU.

    python examples/embeddings.py 'reviews/*.jsonl' embedded

The transform is a class, so the model is loaded once a worker, and not at all if nothing is new.
A text's embedding does not depend on its batch, so results are `independent` and kept by row.
"""

import sys
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from prefect_chunks import map_chunks

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embed:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_pretrained(MODEL)
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(256)
        self.model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, Any]:
        encoded = self.tokenizer.encode_batch(batch["text"])
        ids = np.array([text.ids for text in encoded], np.int64)
        mask = np.array([text.attention_mask for text in encoded], np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self.model.run(None, inputs)[0]
        summed = np.sum(tokens, axis=1, where=mask[:, :, None] == 1)
        return {"embedding": summed / np.linalg.norm(summed, axis=1, keepdims=True)}


if __name__ == "__main__":
    source, output = sys.argv[1:]
    map_chunks(source, Embed, output, batched=True, batch_size=32, independent=True)

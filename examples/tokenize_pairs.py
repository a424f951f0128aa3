"""Each row's `title` and `passage` as padded token ids with an attention mask, ready for training.

python examples/tokenize_pairs.py passages.tsv tokenized
"""

import os
import sys
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from prefect_chunks import map_chunks

MODEL = "google-bert/bert-base-uncased"
LENGTH = 128


class Tokenize:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_pretrained(MODEL)
        self.tokenizer.enable_padding(length=LENGTH)
        self.tokenizer.enable_truncation(LENGTH)

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, Any]:
        pairs = self.tokenizer.encode_batch(
            list(zip(batch["title"], batch["passage"], strict=True))
        )
        return {
            "input_ids": np.array([pair.ids for pair in pairs], np.int32),
            "attention_mask": np.array([pair.attention_mask for pair in pairs], np.int8),
        }


if __name__ == "__main__":
    source, output = sys.argv[1:]
    map_chunks(
        source,
        Tokenize,
        output,
        batched=True,
        remove_columns=["title", "passage"],
        workers=os.cpu_count(),
    )

"""Tokens and masks are stored small, and come back as they were returned."""

import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset

from prefect_chunks import Loader, load, map_direct, step


def tokens(row):
    count = 3 + row["n"] % 2
    return {"input_ids": [50_000 + row["n"]] * count, "attention_mask": [1] * 4, "ids": [1]}


def in_batches(batch):
    rows = [tokens({"n": n}) for n in batch["n"]]
    return {name: [row[name] for row in rows] for name in rows[0]}


ROWS = [{"n": n} for n in range(10)]
JOBS = {
    "row": tokens,
    "batch": step(in_batches, batched=True, batch_size=4),
    "earlier step": [step(tokens), lambda row: {"n": row["n"]}],
}


@pytest.mark.parametrize("job", JOBS)
def test_the_types_are_those_of_datasets_map(tmp_path, job):
    made = map_direct(ROWS, JOBS[job], tmp_path / "out", chunk_size=4, workers=0).load()
    wanted = Dataset.from_list(ROWS).map(tokens)
    assert made.features == wanted.features
    assert made.to_list() == wanted.to_list()
    assert made.data.schema.field("attention_mask").type == pa.list_(pa.int8())


def test_a_value_that_does_not_fit_widens_the_column(tmp_path):
    def mask(row):
        return {"attention_mask": [row["n"] * 20]}

    made = map_direct(ROWS, mask, tmp_path / "out", chunk_size=2, workers=0).load()
    assert made["attention_mask"][:] == [[n * 20] for n in range(10)]


@pytest.mark.parametrize(("name", "opened"), [("out", str), ("out", load), ("out.parquet", str)])
def test_the_loader_gives_the_types_that_were_returned(tmp_path, name, opened):
    def both(row):
        return {**tokens(row), "token_type_ids": np.zeros(2, np.int8)}

    map_direct(ROWS, both, tmp_path / name, chunk_size=4, workers=0)
    batch = next(iter(Loader(opened(tmp_path / name), batch_size=3, shuffle=False)))
    assert batch["attention_mask"].dtype == batch["input_ids"][0].dtype == np.int64
    assert batch["attention_mask"].flags.writeable
    assert batch["token_type_ids"].dtype == np.int8
    assert [ids.tolist() for ids in batch["input_ids"]] == [
        tokens(r)["input_ids"] for r in ROWS[:3]
    ]
    loader = Loader(opened(tmp_path / name), batch_size=3, batch_format="arrow")
    assert next(iter(loader))["input_ids"].type == pa.list_(pa.int64())


def test_later_steps_and_jobs_compute_in_64_bits(tmp_path):
    def scale(batch):
        return {"scaled": [int((np.array(m) * 100 * 100).sum()) for m in batch["attention_mask"]]}

    scaled = step(scale, batched=True, batch_format="pandas")
    first = map_direct(ROWS, [tokens, scaled], tmp_path / "one", workers=0)
    second = map_direct(tmp_path / "one", scaled, tmp_path / "two", workers=0)
    assert first.load()["scaled"][:] == second.load()["scaled"][:] == [40_000] * 10

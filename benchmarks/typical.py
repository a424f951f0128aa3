"""The kinds of rows that real jobs read and return: tokens, vectors, conversations and numbers.

The functions are cheap stand-ins, so what is timed is the handling of those rows.
"""

import random
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from datasets import Dataset, disable_progress_bars, load_from_disk
from harness import Contender, afresh, compare, python
from inputs import documents, write_jsonl

FUNCTIONS = """
import numpy as np
IDS = [n * 7919 % 50_000 for n in range(9999)]

def tokenize_row(row):
    ids = IDS[len(row["text"]) : len(row["text"]) * 5 // 4]
    return {"input_ids": ids, "attention_mask": [1] * len(ids)}

def tokenize(batch):
    ids = [IDS[len(text) : len(text) * 5 // 4] for text in batch["text"]]
    return {"input_ids": ids, "attention_mask": [[1] * len(own) for own in ids]}

def offsets(batch):
    return {"offsets": [[(at, at + 4) for at in range(40)] for _ in batch["id"]]}

def embed(batch):
    return {"vector": np.add.outer(np.float32(batch["id"]), np.arange(384, dtype=np.float32))}

def embed_as_lists(batch):
    return {"vector": embed(batch)["vector"].tolist()}

def answer_row(row):
    return {"messages": [*row["messages"], {"role": "assistant", "content": str(row["id"])}]}

def double(batch):
    return {"double": [2 * number for number in batch["id"]]}
"""
START = f"""{FUNCTIONS}
import glob, sys
source, output, kind, name = sys.argv[1:]
function, batched = globals()[name], not name.endswith("row")
if kind == "dataset":
    from datasets import load_from_disk
    source = load_from_disk(source)
"""
OURS = f"""{START}
from prefect_chunks import map_direct
map_direct(source, function, output, batched=batched)
"""
DATASETS = f"""{START}
from datasets import load_dataset
if kind != "dataset":
    files = glob.glob(source + "/*")
    source = load_dataset(kind, data_files=files, split="train", cache_dir=output + "-cache")
cache = output + "-cache/mapped.arrow"
source.map(function, batched=batched, num_proc=2, cache_file_name=cache).save_to_disk(output)
"""
# The least that a tool can do with a `Dataset`, if its output is to survive a power cut.
BARE_DATASET = f"""{START}
import json, os, pyarrow as pa
table = source.data.table
doubles = [function({{"id": batch["id"].to_pylist()}})["double"] for batch in table.to_batches()]
table = table.append_column("double", pa.chunked_array(doubles)).replace_schema_metadata()
os.mkdir(output)
with open(output + "/0.arrow", "wb") as file:
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)
    file.flush()
    os.fsync(file.fileno())
state = {{"_data_files": [{{"filename": "0.arrow"}}], "_fingerprint": "0", "_format_kwargs": {{}}}}
state |= dict.fromkeys(["_format_columns", "_format_type", "_output_all_columns", "_split"])
for name, content in (("state", state), ("dataset_info", {{}})):
    with open(f"{{output}}/{{name}}.json", "w") as file:
        json.dump(content, file)
"""


def _documents(count: int) -> pa.Table:
    return pa.Table.from_pylist(list(documents(count)))


def _conversations(count: int) -> pa.Table:
    def messages(row: dict) -> list[dict]:
        parts = (row["text"][150 * turn :][:200] for turn in range(2 + row["id"] % 4))
        return [{"role": "user", "content": f"{part}\n“Café?”"} for part in parts]

    rows = [{"id": row["id"], "messages": messages(row)} for row in documents(count)]
    return pa.Table.from_pylist(rows)


def _short(count: int) -> pa.Table:
    return pa.table({"id": range(count), "label": [f"class {n % 977}" for n in range(count)]})


def _numbers(count: int) -> pa.Table:
    chance = np.random.default_rng(0)
    floats = {f"x{n}": chance.random(count) for n in range(6)}
    integers = {f"n{n}": chance.integers(10**6, size=count) for n in range(6)}
    return pa.table({"id": range(count), **floats, **integers})


def _numbers_of_numpy(count: int) -> pa.Table:
    """Floats as `numpy.savetxt` writes them."""
    table = _numbers(count)
    for at, name in enumerate(table.column_names):
        if pa.types.is_floating(table[name].type):
            texts = [f"{value:.18e}" for value in table[name].to_pylist()]
            table = table.set_column(at, name, [texts])
    return table


BARE = pyarrow.csv.WriteOptions(quoting_style="none")
WRITERS = {
    "json": lambda table, folder: write_jsonl(folder / "0.jsonl", table.to_pylist()),
    "parquet": lambda table, folder: pq.write_table(table, folder / "0.parquet"),
    "csv": lambda table, folder: pyarrow.csv.write_csv(table, folder / "0.csv", BARE),
    "dataset": lambda table, folder: Dataset(table).save_to_disk(folder),
}
JOBS = {
    "Tokens and masks, by row": (_documents, 300_000, "json", "tokenize_row"),
    "Tokens and masks, batched": (_documents, 300_000, "json", "tokenize"),
    "40 offsets a row, as tuples": (_documents, 300_000, "json", "offsets"),
    "384 floats a row, as an array": (_documents, 300_000, "json", "embed"),
    "384 floats a row, as lists": (_documents, 300_000, "json", "embed_as_lists"),
    "A turn added to conversations, by row": (_conversations, 300_000, "json", "answer_row"),
    "Short rows from Parquet": (_short, 5_000_000, "parquet", "double"),
    "Numbers from CSV": (_numbers, 1_000_000, "csv", "double"),
    "The same with floats as `%.18e`": (_numbers_of_numpy, 1_000_000, "csv", "double"),
    "A Dataset as the source": (_documents, 300_000, "dataset", "double"),
}


def _check(output: Path, table: pa.Table, name: str) -> None:
    """Every row's place, and the new columns of some rows against a direct call."""
    exec(FUNCTIONS, functions := {})
    made = load_from_disk(output).data.table
    assert made["id"].equals(table["id"])
    for index in random.Random(0).sample(range(len(table)), 200):
        given, found = table.slice(index, 1), made.slice(index, 1)
        if name.endswith("row"):
            wanted = {k: [v] for k, v in functions[name](given.to_pylist()[0]).items()}
        else:
            wanted = functions[name](given.to_pydict())
        assert all(np.array_equal(found[k].to_pylist(), v) for k, v in wanted.items())


def typical(folder: Path, scale: float, rounds: int) -> None:
    disable_progress_bars()
    source, output = folder / "source", folder / "output"
    for title, (make, rows, kind, name) in JOBS.items():
        source.mkdir()
        WRITERS[kind](table := make(int(rows * scale)), source)
        check, prepare = partial(_check, output, table, name), afresh(source, output)
        scripts = {"prefect-chunks": OURS, "datasets.map": DATASETS}
        scripts |= {"bare pyarrow, with fsync": BARE_DATASET} if kind == "dataset" else {}
        contenders = [
            Contender(who, python(script, source, output, kind, name), check, prepare)
            for who, script in scripts.items()
        ]
        compare(f"{title}: {len(table):,} rows", contenders, rounds)
        shutil.rmtree(source)

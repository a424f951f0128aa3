"""The jobs in `samples.tar.gz`. Running this file with commit 69bb67c installed makes that archive."""

import gzip
import json
import os
import pickle
import struct
import tarfile
import tempfile
import uuid
from contextlib import chdir, suppress
from pathlib import Path

import google_crc32c
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq

ROWS = [{"n": n, "text": f"text {n}", "tags": {"a": n} if n % 2 else {"b": 0.5}} for n in range(6)]
FLAT = [{"n": n, "text": f"text {n}"} for n in range(6)]


def stamp(row):
    """Each result is unique, so equal rows show that none was computed again."""
    return {"stamp": uuid.uuid4().hex}


def stamps(batch):
    return {"stamp": [uuid.uuid4().hex for _ in batch[next(iter(batch))]]}


def shout(row, mark="!"):
    return {"loud": row["text"].upper() + mark, "stamp": uuid.uuid4().hex}


def measure(row):
    return {"length": len(row["loud"])}


def shout_all(batch):
    texts = batch["text"]
    return {"loud": [text.upper() for text in texts], "stamp": [uuid.uuid4().hex for _ in texts]}


def measure_all(batch):
    return {"length": list(map(len, batch["loud"]))}


def words(batch):
    found = [word for text in batch["text"] for word in text.split()]
    return {"word": found, "stamp": [uuid.uuid4().hex for _ in found]}


def frame(batch):
    return batch.assign(stamp=[uuid.uuid4().hex for _ in range(len(batch))])


def fragile(row):
    assert row["n"] < 5 or os.path.exists("../mended")
    return shout(row)


BATCHED = {"batched": True, "batch_size": 4}
READERS = {
    **{name: (f"inputs/rows.{name}", {}) for name in ("jsonl", "json", "csv", "tsv", "jsonl.gz")},
    **{name: (f"inputs/rows.{name}", {}) for name in ("parquet", "arrow", "tfrecord")},
    "pickle": ("inputs/rows.pkl", {"format": "pickle"}),
    "lines": ("inputs/rows.tsv", {"format": "lines"}),
    "text": ("inputs/documents", {}),
    "bytes": ("inputs/documents", {"format": "bytes"}),
    "list": (ROWS, {}),
    "table": (pa.Table.from_pylist(FLAT), {}),
    "range": (range(6), {}),
    "partitions": ("inputs/partitioned", {}),
    "index": ("inputs/indexed.parquet", {}),
}
JOBS = {
    **{f"row-{name}": (source, stamp, own) for name, (source, own) in READERS.items()},
    **{f"batch-{name}": (source, stamps, own | BATCHED) for name, (source, own) in READERS.items()},
    "columns": ("inputs/rows.jsonl", shout, {"fn_kwargs": {"mark": "?"}, "chunk_size": 2}),
    "pinned": ("inputs/rows.jsonl", shout, {"version": "1", "features": {"n": "int8"}}),
    "list-of-rows": ("inputs/rows.jsonl", [shout, measure], {}),
    "list-of-batches": ("inputs/rows.jsonl", [shout_all, measure_all], BATCHED),
    "regrouped": ("inputs/rows.csv", words, BATCHED | {"remove_columns": ["n", "text"]}),
    "pandas": ("inputs/rows.parquet", frame, BATCHED | {"batch_format": "pandas"}),
}
UNFINISHED = "inputs/rows.jsonl", fragile, {"chunk_size": 3}
RETYPED = ["inputs/rows.csv", "inputs/scores.csv"], stamp, {}


def tfrecord(n):
    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    example = bytes.fromhex("0a0c0a0a0a016e12051a030a01") + bytes([n])  # {"n": [n]}
    return checked(struct.pack("<Q", len(example))) + checked(example)


def write_inputs():
    Path("inputs/documents").mkdir(parents=True)
    lines = "".join(json.dumps(row) + "\n" for row in ROWS)
    Path("inputs/rows.jsonl").write_text(lines)
    Path("inputs/rows.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("inputs/rows.json").write_text(json.dumps(ROWS, indent=1))
    Path("inputs/rows.pkl").write_bytes(pickle.dumps(ROWS))
    Path("inputs/rows.tfrecord").write_bytes(b"".join(map(tfrecord, range(6))))
    Path("inputs/scores.csv").write_text("n,score\n1,0.5\n2,NaN\n")
    table = pd.DataFrame(FLAT)
    table.to_csv("inputs/rows.csv", index=False)
    table.to_csv("inputs/rows.tsv", index=False, sep="\t")
    table.set_index("n").to_parquet("inputs/indexed.parquet")
    table.assign(part=list("aaabbb")).to_parquet("inputs/partitioned", partition_cols=["part"])
    pq.write_table(pa.Table.from_pylist(FLAT), "inputs/rows.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(FLAT), "inputs/rows.arrow")
    for row in FLAT:
        Path(f"inputs/documents/{row['n']}.txt").write_text(row["text"])


def generate(chunk_id):
    return pa.table({"stamp": [uuid.uuid4().hex]})


def main(archive):
    from prefect_chunks import CheckpointStore, ChunksError, checkpointed, load, map_chunks

    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        jobs = {**JOBS, "unfinished": UNFINISHED, "retyped": RETYPED}
        for name, (source, transform, options) in jobs.items():
            with suppress(ChunksError):
                map_chunks(source, transform, name, workers=0, **options)
        checkpointed(CheckpointStore("checkpointed"))(generate)(0)
        Path("rows.pickle").write_bytes(pickle.dumps({name: load(name).to_list() for name in JOBS}))

        def anonymous(entry):
            return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

        with tarfile.open(archive, "w:gz") as file:
            file.add(".", filter=anonymous)


if __name__ == "__main__":
    main(Path(__file__).with_name("samples.tar.gz").resolve())

"""Every format against `load_dataset`: read, count words in batches, and save.

    python benchmarks/formats.py --megabytes 1 50 500 --files 20000

Sizes are those of the text. The first table shows what Prefect costs before anything is read.
Chunks reach their full size at 500 MB, so `--megabytes 500 5000 --alone` shows whether memory is flat.
"""

import argparse
import csv
import gzip
import json
import pickle
import random
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Contender, afresh, compare, python, workplace

from prefect_chunks.sources.tfrecord import example_class, masked_crc

Rows = Iterable[dict[str, Any]]
WORDS = 150
ROWS_A_MEGABYTE = 1000
SCHEMA = pa.schema({"id": pa.int64(), "score": pa.float64(), "text": pa.string()})
COUNT = """
import sys
def count(batch):
    texts = [text[0] if isinstance(text, list) else text for text in batch["text"]]
    return {"words": [len(text.split()) for text in texts]}
source, output, kind = sys.argv[1:]
"""
OURS = f"""{COUNT}
from prefect_chunks import map_direct
map_direct(source, count, output, batched=True, workers=2, format=kind)
"""
THEIRS = f"""{COUNT}
from datasets import load_dataset
options = {{"sample_by": "document"}} if source.endswith("*.txt") else {{}}
rows = load_dataset(kind, data_files=source, split="train", cache_dir=output + "-cache", **options)
rows.map(count, batched=True, num_proc=2).save_to_disk(output)
"""


def rows(count: int) -> Iterator[dict[str, Any]]:
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghij", k=chance.randint(2, 9))) for _ in range(20_000)]
    pool = chance.choices(words, k=200_000 + WORDS)
    for number in range(count):
        at = chance.randrange(200_000)
        text = " ".join(pool[at : at + WORDS]).replace(" ", ", ", 1)
        yield {"id": number, "score": round(chance.random(), 4), "text": text}


def write_jsonl(path: Path, rows: Rows) -> None:
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_json(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.writelines(("," if n else "[") + json.dumps(row) for n, row in enumerate(rows))
        file.write("]")


def write_csv(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, SCHEMA.names)
        writer.writeheader()
        writer.writerows(rows)


def write_tables(path: Path, rows: Rows) -> None:
    is_parquet, rest = path.suffix == ".parquet", iter(rows)
    with (pq.ParquetWriter if is_parquet else pa.ipc.new_stream)(path, SCHEMA) as writer:
        while batch := list(islice(rest, 10_000 if is_parquet else 1000)):
            writer.write_table(pa.Table.from_pylist(batch, SCHEMA))


def write_lines(path: Path, rows: Rows) -> None:
    with path.open("w") as file:
        file.writelines(row["text"] + "\n" for row in rows)


def write_tfrecord(path: Path, rows: Rows) -> None:
    with path.open("wb") as file:
        for row in rows:
            entry = {"key": "text", "value": {"bytes_list": {"value": [row["text"].encode()]}}}
            data = example_class()(context={"entries": [entry]}).SerializeToString()
            for part in (struct.pack("<Q", len(data)), data):
                file.write(part + struct.pack("<I", masked_crc(part)))


def write_pickle(path: Path, rows: Rows) -> None:
    path.write_bytes(pickle.dumps(list(rows)))


# By extension: the writer, our format, and the builder that `load_dataset` has for it.
FORMATS: dict[str, tuple[Callable[[Path, Rows], None], str, str | None]] = {
    "jsonl": (write_jsonl, "jsonl", "json"),
    "jsonl.gz": (write_jsonl, "jsonl", "json"),
    "json": (write_json, "json", "json"),
    "csv": (write_csv, "csv", "csv"),
    "parquet": (write_tables, "parquet", "parquet"),
    "arrow": (write_tables, "arrow", "arrow"),
    "log": (write_lines, "lines", "text"),
    "txt": (write_lines, "text", "text"),
    "tfrecord": (write_tfrecord, "tfrecord", None),
    "pkl": (write_pickle, "pickle", None),
}
SMALL_FILES = ("txt", "jsonl")


def race(
    title: str, folder: Path, extension: str, files: int, each: int, options: argparse.Namespace
) -> None:
    write, ours, theirs = FORMATS[extension]
    inputs, output, made = folder / "inputs", folder / "output", rows(files * each)
    inputs.mkdir()
    for number in range(files):
        write(inputs / f"{number}.{extension}", islice(made, each))

    def check() -> None:
        words = datasets.load_from_disk(output).data["words"]
        assert (len(words), pc.sum(words).as_py()) == (files * each, files * each * WORDS)

    def contender(name: str, code: str, kind: str) -> Contender:
        command = python(code, inputs / f"*.{extension}", output, kind)
        return Contender(name, command, check, afresh(inputs, output))

    rivals = [contender("load_dataset", THEIRS, theirs)] if theirs and not options.alone else []
    compare(title, [contender("prefect-chunks", OURS, ours), *rivals], options.rounds)
    shutil.rmtree(inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[1, 50, 500])
    parser.add_argument("--files", type=int, default=20_000, help="small files; 0 for none")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without load_dataset")
    options = parser.parse_args()
    with workplace() as folder:
        for extension in options.formats:
            name = f"{FORMATS[extension][1]} (.{extension})"
            for size in options.megabytes if extension != "txt" else []:
                title = f"{name}, {size} MB"
                race(title, folder, extension, 1, size * ROWS_A_MEGABYTE, options)
            if options.files and extension in SMALL_FILES:
                title = f"{name}, {options.files:,} files of 1 KB"
                race(title, folder, extension, options.files, 1, options)


if __name__ == "__main__":
    main()

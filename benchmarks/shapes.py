"""Inputs of awkward shapes, through the function, the command line and a deployment."""

import json
import os
import sys
from pathlib import Path
from subprocess import DEVNULL

import pyarrow.compute as pc
import servers
from datasets import load_from_disk
from harness import Contender, afresh, as_flow, compare, python
from inputs import documents, write_jsonl

JOB = """
import time

def size(batch):
    return {"size": [len(text) for text in batch["text"]]}

def hundredfold(row):
    return [{"size": len(row["text"]), "copy": copy} for copy in range(100)]

def hundredfold_batch(batch):
    many = {name: [value for value in values for _ in range(100)] for name, values in batch.items()}
    return {**many, **size(many), "copy": list(range(100)) * len(batch["text"])}

def slow_at_the_end(batch):
    time.sleep(0.5 * sum(id >= 96_000 for id in batch["id"]) / 1000)
    return size(batch)
"""
OURS = """
import sys
from prefect_chunks import map_direct
map_direct(*sys.argv[1:4], batched=len(sys.argv) > 4)
"""
DATASETS = """
import glob, json, sys
from datasets import Dataset, load_dataset
source, script, name, output = sys.argv[1:]
sys.path.insert(0, script)
import shaped
files = sorted(glob.glob(source + "/*"))
if "MB-rows" in source:  # load_dataset fails on records above 1 MB.
    rows = Dataset.from_generator(lambda: map(json.loads, open(files[0])), cache_dir=output + "-cache")
else:
    rows = load_dataset("json", data_files=files, split="train", cache_dir=output + "-cache")
rows.map(getattr(shaped, name), batched=True, num_proc=2).save_to_disk(output)
"""
# Through the API alone, so that this process adds little to what the deployment takes.
TRIGGER = """
import json, os, sys, time, urllib.request

def call(path, body=None):
    data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["PREFECT_API_URL"] + path, data, kind)
    for left in range(20, -1, -1):
        try:
            return json.load(urllib.request.urlopen(request))
        except urllib.error.HTTPError as error:
            if error.code != 503 or not left:  # SQLite is busy. Prefect's client tries again too.
                raise
            time.sleep(0.2)

deployment = call("/deployments/name/map-chunks/shapes")["id"]
run = call(f"/deployments/{deployment}/create_flow_run", {"parameters": json.loads(sys.argv[1])})
while (state := call(f"/flow_runs/{run['id']}")["state_type"]) in ("SCHEDULED", "PENDING", "RUNNING"):
    time.sleep(0.2)
assert state == "COMPLETED"
"""


def _wide(source: Path) -> int:
    rows = (
        {**row, **{f"c{n}": row["id"] + n for n in range(496)}} for row in documents(20_000, 10)
    )
    write_jsonl(source / "0.jsonl", rows)
    return 20_000


def _long(source: Path) -> int:
    write_jsonl(source / "0.jsonl", documents(300, 160_000))
    return 300


def _tiny(source: Path) -> int:
    for row in documents(50_000, 10):
        write_jsonl(source / f"{row['id']:05}.jsonl", [row])
    return 50_000


def _uneven(source: Path) -> int:
    write_jsonl(source / "000.jsonl", documents(300_000))
    for number in range(200):
        write_jsonl(source / f"{number + 1:03}.jsonl", documents(5, start=300_000 + 5 * number))
    return 301_000


def _plain(rows: int, words: int):
    return lambda source: write_jsonl(source / "0.jsonl", documents(rows, words)) or rows


SHAPES = {
    "500 columns": (_wide, "size"),
    "1 MB rows": (_long, "size"),
    "50,000 tiny files": (_tiny, "size"),
    "one-to-many by 100": (_plain(30_000, 10), "hundredfold"),
    "very uneven files": (_uneven, "size"),
    "a slow last chunk": (_plain(100_000, 150), "slow_at_the_end"),
}


def shapes(folder: Path, scale: float, rounds: int) -> None:
    (folder / "shaped.py").write_text(JOB)
    program, output = Path(sys.executable).with_name("prefect-chunks"), folder / "output"
    serve = [program, "serve", folder / "none.jsonl", "none", output, "--name", "shapes"]
    with servers.process(
        serve,
        env={**os.environ, "PREFECT_RUNNER_POLL_FREQUENCY": "1"},
        stdout=DEVNULL,
        stderr=DEVNULL,
    ):
        for title, (write, name) in SHAPES.items():
            source = folder / title.replace(" ", "-")
            _race(title, source, write(source), name, program, output)


def _race(title: str, source: Path, rows: int, name: str, program: Path, output: Path) -> None:
    batched, transform = name != "hundredfold", f"{source.parent}/shaped.py:{name}"

    def check() -> None:
        table = load_from_disk(output).data
        assert table["id"].to_pylist() == [
            n for n in range(rows) for _ in range(1 if batched else 100)
        ]
        assert pc.all(pc.equal(table["size"], pc.utf8_length(table["text"]))).as_py()

    parameters = {"source": str(source), "transform": transform, "batched": batched}
    flag = ["--batched"] * batched
    commands = {
        "function": python(OURS, source, transform, output, *flag),
        "command line": [program, "run", source, transform, output, *flag, "--direct"],
        "function, as a flow": python(as_flow(OURS), source, transform, output, *flag),
        "deployment": python(TRIGGER, json.dumps(parameters)),
        "datasets.map": python(
            DATASETS, source, source.parent, name if batched else f"{name}_batch", output
        ),
    }
    prepare = afresh(source, output)
    compare(
        title, [Contender(who, command, check, prepare) for who, command in commands.items()], 1
    )

"""The word count as each tool's users would write it, on two cores.

Each script takes a folder of inputs, the output, and the kind of input.
"""

FUNCTIONS = """
def count(batch):
    return {"words": [len(text.split()) for text in batch["text"]]}

def count_row(row):
    return {"words": len(row["text"].split())}
"""
START = f"""
import glob, os, sys
source, output, kind = sys.argv[1:]
files = sorted(glob.glob(source + "/*"))
{FUNCTIONS}"""

OURS = f"""{START}
from prefect_chunks import map_direct
map_direct(source, count, output, batched=True)
"""

DATASETS = f"""{START}
from datasets import load_dataset
loaders = min(2, len(files))
rows = load_dataset(kind, data_files=files, split="train", cache_dir=output + "-cache", num_proc=loaders)
rows.map(count, batched=True, num_proc=2).save_to_disk(output)
"""

# No checksum, no fsync, nothing to resume from: the floor.
BARE = f"""{START}
import multiprocessing
import pyarrow as pa, pyarrow.json
STEP = 32 << 20

def work(job):
    number, (name, start) = job
    with open(name, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        data = file.read(max(0, start + STEP - file.tell()))
        data += b"" if data.endswith(b"\\n") else file.readline()
    table = pyarrow.json.read_json(pa.BufferReader(data), pyarrow.json.ReadOptions(use_threads=False))
    words = [count({{"text": batch["text"].to_pylist()}})["words"] for batch in table.to_batches()]
    table = table.append_column("words", pa.chunked_array(words))
    with pa.ipc.new_stream(f"{{output}}/{{number:05}}.arrow", table.schema) as writer:
        writer.write_table(table)

os.makedirs(output)
ranges = [(name, start) for name in files for start in range(0, os.path.getsize(name), STEP)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(work, enumerate(ranges), chunksize=1)
"""

PLAIN_PREFECT = f"""{START}
from datasets import Dataset, concatenate_datasets, load_from_disk
from prefect import flow, task
from prefect.task_runners import ProcessPoolTaskRunner

@task(persist_result=True)
def process(name):
    path = f"{{output}}-cache/{{os.path.basename(name)}}"
    Dataset.from_json(name, cache_dir=output + "-cache").map(count, batched=True).save_to_disk(path)
    return path

@flow(task_runner=ProcessPoolTaskRunner(max_workers=2))
def job():
    concatenate_datasets([load_from_disk(path) for path in process.map(files).result()]).save_to_disk(output)

job()
"""

DAFT = f"""{START}
import daft

@daft.func.batch(return_dtype=daft.DataType.int64())
def words(texts):
    return count({{"text": texts.to_pylist()}})["words"]

rows = daft.read_json(files).with_column("words", words(daft.col("text")))
rows.write_parquet(output, write_mode="overwrite")
"""

DATATROVE = f"""{START}
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

def add_words(documents, rank=0, world_size=1):
    for document in documents:
        document.metadata.update(count_row({{"text": document.text}}))
        yield document

steps = [
    JsonlReader(source, id_key="url", add_file_path=False),
    add_words,
    JsonlWriter(output, compression=None, expand_metadata=True),
]
LocalPipelineExecutor(steps, tasks=2, workers=2, logging_dir=output + "-cache", start_method="fork").run()
"""

NO_TELEMETRY = {
    "COCOINDEX_DISABLE_USAGE_TRACKING": "1",
    "DATACHAIN_NO_ANALYTICS": "1",
    "ITERATIVE_DO_NOT_TRACK": "1",
    "TELEMETRY_ENABLED": "false",  # Curator's.
    "CURATOR_VIEWER": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
}

# By row. Each file is a memoized component, so an unchanged file costs one `stat`. Rows are not
# memoized too: looking one up costs more than counting its words.
COCOINDEX = f"""{START}
import json, pathlib
os.environ["COCOINDEX_DISABLE_USAGE_TRACKING"] = "1"
os.environ["COCOINDEX_DB"] = output + "-cache"
import cocoindex as coco
from cocoindex.connectors import localfs

@coco.fn(memo=True)
async def count_file(file: localfs.File, folder: pathlib.Path) -> None:
    rows = map(json.loads, (await file.read()).splitlines())
    lines = "".join(json.dumps(row | count_row(row)) + "\\n" for row in rows)
    localfs.declare_file(folder / file.file_path.path.name, lines, create_parent_dirs=True)

@coco.fn
async def main(source: pathlib.Path, folder: pathlib.Path) -> None:
    await coco.mount_each(count_file, localfs.walk_dir(source).items(), folder)

coco.App("words", main, pathlib.Path(source), pathlib.Path(output)).update_blocking()
"""

# Ray asks cloud metadata addresses as it starts, so it runs where there is only loopback.
LOOPBACK_ONLY = [
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
LOOPBACK_ONLY += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
RAY = f"""{START}
import ray
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
ray.data.read_json(files).map_batches(lambda batch: batch | count(batch)).write_parquet(output)
"""


def by_row(script: str) -> str:
    changed = script.replace("count, output, batched=True", "count_row, output")
    return changed.replace("count, batched=True", "count_row")

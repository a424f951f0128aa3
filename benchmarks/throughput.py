"""A word count over a large corpus, against each peer; and what running it again costs."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import peers
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.json
import pyarrow.parquet as pq
from harness import EMPTY_FLOW, Contender, Figure, compare, measure, python, remove
from inputs import corpus, documents, word_count, write_jsonl

ROWS_A_GIGABYTE = 975_000
FILES = 20


def read_output(output: Path) -> pa.Table:
    if (output / "state.json").exists():
        from datasets import load_from_disk

        return load_from_disk(output).data.table
    paths = sorted(output.iterdir())
    if paths[0].suffix == ".arrow":
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(p))).read_all() for p in paths)
    kind = "parquet" if paths[0].suffix == ".parquet" else "json"
    return pyarrow.dataset.dataset(paths, format=kind).to_table(["id", "words"])


def contender(
    name: str, script: str, source: Path, rows: int, kind: str = "json", **settings
) -> Contender:
    """Peers that do not keep the order of rows are not held to it."""
    output = source.parent / "output"

    def check() -> None:
        table = read_output(output)
        ids, words = (table[column].to_numpy() for column in ("id", "words"))
        in_order = ids if name.startswith(("prefect-chunks", "datasets", "bare")) else np.sort(ids)
        assert np.array_equal(in_order, np.arange(rows)), name
        assert np.array_equal(words, word_count(ids)), name

    def prepare() -> None:
        remove(output, source.parent / "output-cache")()
        for path in source.iterdir():  # Each contender finds the input in the OS's cache.
            with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
                shutil.copyfileobj(file, nowhere, 1 << 22)

    return Contender(name, python(script, source, output, kind), check, prepare, **settings)


def slower_peers(source: Path, rows: int) -> list[Contender]:
    ray = contender("Ray Data", peers.RAY, source, rows, rounds=1)
    ray.command, ray.environment = (
        [*peers.LOOPBACK_ONLY, *ray.command],
        {"RAY_USAGE_STATS_ENABLED": "0"},
    )
    found = [contender("plain Prefect tasks", peers.PLAIN_PREFECT, source, rows, rounds=1), ray]
    for name, script in (("Daft", peers.DAFT), ("datatrove", peers.DATATROVE)):
        quiet = {"DAFT_ANALYTICS_ENABLED": "0", "SCARF_NO_ANALYTICS": "true"}
        found.append(contender(name, script, source, rows, rounds=1, environment=quiet))
        found[-1].command = [os.environ.get("PEERS_PYTHON", sys.executable), *found[-1].command[1:]]
    return found


def convert(source: Path, target: Path, kind: str) -> Path:
    target.mkdir()
    write = pq.write_table if kind == "parquet" else pyarrow.csv.write_csv
    for path in sorted(source.iterdir()):
        write(pyarrow.json.read_json(path), target / f"{path.stem}.{kind}")
    return target


def throughput(folder: Path, scale: float, rounds: int, all_peers: bool) -> dict[str, Figure]:
    rows = int(2 * scale * ROWS_A_GIGABYTE) // FILES * FILES
    many, one, tenth, size = folder / "many", folder / "one", folder / "tenth", f"{2 * scale:g} GB"
    corpus(many, rows, FILES)

    def pair(source: Path, kind: str = "json", shape=str, count: int = rows) -> list[Contender]:
        scripts = {"prefect-chunks": peers.OURS, "datasets.map": peers.DATASETS}
        return [contender(name, shape(code), source, count, kind) for name, code in scripts.items()]

    def bare(source: Path) -> Contender:
        return contender("bare pyarrow pool", peers.BARE, source, rows)

    others = slower_peers(many, rows) if all_peers else []
    headline = compare(
        f"{size} of JSON Lines in {FILES} files, batched",
        [*pair(many), bare(many), *others],
        rounds,
    )
    compare(f"{size} of JSON Lines, a row function", pair(many, shape=peers.by_row), 1)
    for kind in ("parquet", "csv"):
        compare(
            f"The same rows as {kind}, batched",
            pair(convert(many, folder / kind, kind), kind),
            1,
        )
        shutil.rmtree(folder / kind)
    corpus(tenth, rows // 10, 2)
    compare("A tenth of the JSON Lines, batched", pair(tenth, count=rows // 10), 1)

    one.mkdir()
    with (one / "all.jsonl").open("wb") as whole:
        whole.writelines(path.read_bytes() for path in sorted(many.iterdir()))
    compare(f"{size} of JSON Lines in one file, batched", [*pair(one), bare(one)], 1)
    for source in (many, one):
        _again(source, rows, rounds)
        shutil.rmtree(source)
    return headline


def _again(source: Path, rows: int, rounds: int) -> None:
    """Rerun with nothing new, and with 1% more rows at the end of the last file."""
    first, last = contender("prefect-chunks", peers.OURS, source, rows), max(source.iterdir())
    measure(first)
    output, kept, size = source.parent / "output", source.parent / "kept", last.stat().st_size
    unchanged = Contender("prefect-chunks, nothing new", first.command, first.check)
    compare(f"Again ({source.name})", [unchanged, EMPTY_FLOW], rounds)
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(output, kept, copy_function=os.link)

    def append() -> None:
        shutil.rmtree(output)
        shutil.copytree(kept, output, copy_function=os.link)
        os.truncate(last, size)
        write_jsonl(last, documents(rows // 100, start=rows), "a")

    grown = contender("prefect-chunks", peers.OURS, source, rows + rows // 100)
    grown.prepare = append
    redone = contender("datasets.map", peers.DATASETS, source, rows + rows // 100, rounds=1)
    compare(f"1% appended ({source.name})", [grown, redone, EMPTY_FLOW], rounds)

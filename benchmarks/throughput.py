"""A word count over a large corpus, against each peer; and what running it again costs."""

import os
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import peers
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from harness import EMPTY_FLOW, Contender, afresh, as_flow, cache, compare, measure, python
from inputs import WORDS_A_ROW, corpus, documents, word_count, write_jsonl

ROWS_A_GIGABYTE = 975_000
FILES = 20


def read_output(output: Path) -> pa.Table:
    if (output / "state.json").exists():
        from datasets import load_from_disk

        return load_from_disk(output).data.table
    paths = sorted(output.iterdir())
    if paths[0].suffix == ".arrow":
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(p))).read_all() for p in paths)
    read = pq.read_table if paths[0].suffix == ".parquet" else pyarrow.json.read_json
    return pa.concat_tables(read(path).select(["id", "words"]) for path in paths)


def contender(
    name: str,
    script: str,
    source: Path,
    rows: int,
    kind: str = "json",
    copies: int = 1,
    length: int = WORDS_A_ROW,
    **settings,
) -> Contender:
    """Peers that do not keep the order of rows are not held to it."""
    output = source.parent / "output"

    def check() -> None:
        table = read_output(output)
        ids, words = (table[column].to_numpy() for column in ("id", "words"))
        in_order = ids if name.startswith(("prefect-chunks", "datasets", "bare")) else np.sort(ids)
        assert np.array_equal(in_order, np.tile(np.arange(rows), copies)), name
        assert np.array_equal(words, word_count(ids, length)), name

    prepare = afresh(source, output)
    return Contender(name, python(script, source, output, kind), check, prepare, **settings)


def other_tools(source: Path, rows: int, script=str) -> list[Contender]:
    """The peers that have an environment of their own."""
    found, quiet = [], {"DAFT_ANALYTICS_ENABLED": "0", "SCARF_NO_ANALYTICS": "true"}
    for name, code in (("Daft", peers.DAFT), ("datatrove", peers.DATATROVE)):
        found.append(contender(name, script(code), source, rows, rounds=1, environment=quiet))
        found[-1].command = [os.environ.get("PEERS_PYTHON", sys.executable), *found[-1].command[1:]]
    return found


def slower_peers(source: Path, rows: int) -> list[Contender]:
    ray = contender("Ray Data", peers.RAY, source, rows, rounds=1)
    ray.command = [*peers.LOOPBACK_ONLY, *ray.command]
    ray.environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    plain = contender("plain Prefect tasks", peers.PLAIN_PREFECT, source, rows, rounds=1)
    return [plain, ray, *other_tools(source, rows)]


def convert(source: Path, target: Path, kind: str) -> Path:
    target.mkdir()
    write = pq.write_table if kind == "parquet" else pyarrow.csv.write_csv
    for path in sorted(source.iterdir()):
        write(pyarrow.json.read_json(path), target / f"{path.stem}.{kind}")
    return target


def _corpus(folder: Path, scale: float) -> tuple[Path, int, str]:
    """The input in many files, its rows, and its size in words."""
    rows = int(2 * scale * ROWS_A_GIGABYTE) // FILES * FILES
    corpus(folder / "many", rows, FILES)
    return folder / "many", rows, f"{2 * scale:g} GB"


def _as_one_file(many: Path) -> Path:
    (one := many.with_name("one")).mkdir()
    with (one / "all.jsonl").open("wb") as whole:
        whole.writelines(path.read_bytes() for path in sorted(many.iterdir()))
    return one


def pair(source: Path, rows: int, kind: str = "json", script=str) -> list[Contender]:
    scripts = {"prefect-chunks": peers.OURS, "datasets.map": peers.DATASETS}
    return [contender(name, script(code), source, rows, kind) for name, code in scripts.items()]


def throughput(folder: Path, scale: float, rounds: int, all_peers: bool) -> None:
    many, rows, size = _corpus(folder, scale)
    bare = contender("bare pyarrow pool", peers.BARE, many, rows)
    flow = contender("prefect-chunks, as a flow", as_flow(peers.OURS), many, rows)
    others = slower_peers(many, rows) if all_peers else []
    title = f"{size} of JSON Lines in {FILES} files, batched"
    compare(title, [*pair(many, rows), bare, flow, EMPTY_FLOW, *others], rounds)


def by_row(folder: Path, scale: float, rounds: int) -> None:
    many, rows, size = _corpus(folder, scale)
    compare(f"{size} of JSON Lines, a row function", pair(many, rows, script=peers.by_row), rounds)


def short(folder: Path, scale: float, rounds: int) -> None:
    """A row function over short rows, and then the same job with nothing new."""
    rows, source = int(200_000 * scale), folder / "source"
    corpus(source, rows, 1, words=10)
    scripts = {
        "prefect-chunks": peers.by_row(peers.OURS),
        "prefect-chunks, as a flow": as_flow(peers.by_row(peers.OURS)),
        "datasets.map": peers.by_row(peers.DATASETS),
        "CocoIndex": peers.COCOINDEX,
    }
    first = [contender(name, code, source, rows, length=10) for name, code in scripts.items()]
    first[-1].command = [os.environ.get("COCOINDEX_PYTHON", sys.executable), *first[-1].command[1:]]
    compare(f"{rows:,} short rows, a row function", [*first, EMPTY_FLOW], rounds)
    print("\nThe same again, unchanged:")
    for job in first:
        measure(job)
        seconds = [measure(replace(job, prepare=lambda: None)).seconds for _ in range(rounds)]
        print(f"- {job.name}: {statistics.median(seconds):.2f} s", flush=True)


def variations(folder: Path, scale: float, rounds: int) -> None:
    many, rows, size = _corpus(folder, scale)
    compare(f"{size} of JSON Lines in one file", pair(_as_one_file(many), rows), rounds)
    for kind in ("parquet", "csv"):
        source = convert(many, folder / kind, kind)
        compare(f"The same rows as {kind}, batched", pair(source, rows, kind), rounds)
        shutil.rmtree(source)


def tenfold(folder: Path, scale: float, rounds: int) -> None:
    """For memory. The larger input is ten links to each file."""
    many, rows, size = _corpus(folder, scale)
    (linked := folder / "linked").mkdir()
    for number, path in enumerate(10 * sorted(many.iterdir())):
        os.link(path, linked / f"{number:03}.jsonl")
    once = contender("prefect-chunks", peers.OURS, many, rows)
    ten = contender("prefect-chunks, 10 times the input", peers.OURS, linked, rows, copies=10)
    compare(f"{size} of JSON Lines, batched", [once, ten], 1)


def again(folder: Path, scale: float, rounds: int) -> None:
    many, rows, _ = _corpus(folder, scale)
    for source in (many, _as_one_file(many)):
        _again(source, rows, rounds)


def _again(source: Path, rows: int, rounds: int) -> None:
    """Rerun with nothing new, and with 1% more rows at the end of the last file."""
    output, kept, job = (source.parent / name for name in ("output", "kept", "job.py"))
    job.write_text(peers.FUNCTIONS)
    script = peers.OURS.replace("source, count,", f"source, '{job}:count',")
    program = Path(sys.executable).with_name("prefect-chunks")
    command = [program, "run", source, f"{job}:count", output, "--batched", "--direct"]

    def both_ways(count: int, prepare) -> list[Contender]:
        function = contender("prefect-chunks", script, source, count)
        function.prepare = prepare
        return [function, replace(function, name="prefect-chunks run", command=command)]

    first = measure(contender("prefect-chunks", script, source, rows))
    print(f"\nThe first run ({source.name}): {first.seconds:.2f} s")
    compare(f"Nothing new ({source.name})", both_ways(rows, lambda: None), 2 * rounds - 1)
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(output, kept, copy_function=os.link)
    size = (last := max(source.iterdir())).stat().st_size

    def append() -> None:
        shutil.rmtree(output)
        shutil.copytree(kept, output, copy_function=os.link)
        os.truncate(last, size)
        write_jsonl(last, documents(rows // 100, start=rows), "a")
        cache(source)

    redone = contender("datasets.map", peers.DATASETS, source, rows + rows // 100, rounds=1)
    contenders = [*both_ways(rows + rows // 100, append), redone]
    compare(f"1% appended ({source.name})", contenders, 2 * rounds - 1)

"""The loader's speed against exactly resumable peers, its time to resume, and its memory.

    python benchmarks/loader.py [--scale 0.1]

Needs torch, torchdata and grain, Linux for the memory figure, and 4 GB of temporary disk. Every
contender reads the same published dataset and yields the same shuffled batches of NumPy arrays.
"""

import argparse
import multiprocessing
import re
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa

from prefect_chunks import Loader, load
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.parts import Content, Section, write_part
from prefect_chunks.storage.versions import File, History, Manifest, new_data_name

BATCH = 256
ROUNDS = 5
SECONDS = 1.5  # A run ends after this long, or with its epoch.
Batch = dict[str, Any]


def tokens(ids: Any, lengths: Any) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    values = np.repeat(ids - offsets[:-1], lengths) + np.arange(offsets[-1])
    return pa.ListArray.from_arrays(offsets, values.astype(np.int32))


def fixed(ids: Any, length: int = 128) -> pa.Table:
    return pa.table({"id": ids, "tokens": tokens(ids, np.full(len(ids), length))})


def ragged(ids: Any) -> pa.Table:
    """16 to 240 tokens, and about 40 to 400 characters."""
    text = [f"{i} " + "word " * (7 + i % 72) for i in ids.tolist()]
    return pa.table({"id": ids, "tokens": tokens(ids, 16 + ids * 7919 % 225), "text": text})


def publish(
    path: Path, make: Callable[[Any], pa.Table], rows: int, files: int, batch_rows: int = 10_000
) -> None:
    """Store a version directly, to control its files and record batches."""
    folder, stored = open_folder(path), []
    for start, stop in pairwise(np.linspace(0, rows, files + 1, dtype=np.int64)):
        table, name = make(np.arange(start, stop)), new_data_name()
        data = (batch.serialize() for batch in table.to_batches(batch_rows))
        section = Section(name, "", rows=len(table))
        content = Content(section, table.schema.serialize().to_pybytes(), data, b"")
        stored.append(File(name, write_part(folder, name, table.schema, [content])))
    History(folder, None).commit(Manifest(1, datetime.now(UTC), stored), keep=1)


def to_numpy(table: pa.Table) -> Batch:
    """The quickest plain way from a peer's Arrow rows to the batch that `Loader` gives."""
    lists = table["tokens"].combine_chunks()
    values, ids = lists.values.to_numpy(), table["id"].to_numpy()
    if "text" not in table.column_names:
        return {"id": ids, "tokens": values.reshape(len(ids), -1)}
    rows = [values[a:b] for a, b in pairwise(lists.offsets.to_numpy().tolist())]
    return {"id": ids, "tokens": rows, "text": table["text"].to_pylist()}


class Fetch:
    """A map-style dataset that makes one Arrow fetch a batch."""

    def __init__(self, fetch: Callable[[Any], pa.Table], rows: int) -> None:
        self.fetch, self.rows = fetch, rows

    def __len__(self) -> int:
        return self.rows

    def __getitems__(self, indices: Any) -> Batch:
        return to_numpy(self.fetch(indices))


def contenders(path: Path) -> dict[str, Callable[[], Iterable[Batch]]]:
    import grain
    from torchdata.stateful_dataloader import StatefulDataLoader

    dataset = load(path).with_format("arrow")
    mapped = Fetch(dataset.__getitem__, len(dataset))
    copied = Fetch(dataset.data.table.combine_chunks().take, len(dataset))
    stateful = partial(StatefulDataLoader, batch_size=BATCH, shuffle=True, collate_fn=lambda b: b)
    batches = grain.MapDataset.range(len(dataset)).shuffle(seed=0).batch(BATCH, batch_fn=list)
    inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    return {
        "`Loader`": lambda: Loader(path, BATCH, shuffle=True),
        "`Loader`, `prefetch=4`": lambda: Loader(path, BATCH, shuffle=True, prefetch=4),
        "`StatefulDataLoader`, one Arrow fetch a batch": lambda: stateful(mapped),
        "The same with 2 workers": lambda: stateful(mapped, num_workers=2),
        "Grain, one Arrow fetch a batch": lambda: batches.map(mapped.__getitems__).to_iter_dataset(
            inline
        ),
        "`StatefulDataLoader` over a whole copy in RAM": lambda: stateful(copied),
    }


def check(batch: Batch, make: Callable[[Any], pa.Table]) -> None:
    expected = make(np.asarray(batch["id"])).to_pydict()
    assert [row.tolist() for row in batch["tokens"]] == expected["tokens"]
    assert batch.get("text") == expected.get("text")


def rate(source: Iterable[Batch], make: Callable[[Any], pa.Table], rows: int) -> float:
    """Rows a second after the first batch, so that no contender pays for starting."""
    batches: Iterator[Batch] = iter(source)
    batch = next(batches)
    check(batch, make)
    ids, start, whole = [batch["id"]], time.perf_counter(), True
    for batch in batches:
        ids.append(batch["id"])
        if time.perf_counter() - start > SECONDS:
            whole = False
            break
    seconds, seen = time.perf_counter() - start, np.concatenate(ids)
    check(batch, make)
    assert np.bincount(seen).max() == 1, "a row came twice"
    assert len(seen) == rows or not whole, "a row was lost"
    assert np.ptp(ids[0]) > rows / 2, "the rows were not shuffled"
    return (len(seen) - BATCH) / seconds


def resume(path: Path, make: Callable[[Any], pa.Table]) -> tuple[float, float]:
    """Seconds to open, and from `load_state_dict` at 90% to the first batch."""
    start = time.perf_counter()
    loader = Loader(path, BATCH, shuffle=True)
    opened, state = time.perf_counter() - start, loader.state_dict()
    start = time.perf_counter()
    loader.load_state_dict({**state, "position": state["rows"] * 9 // 10})
    batch = next(iter(loader))
    resumed = time.perf_counter() - start
    check(batch, make)
    return opened, resumed


def own_memory(path: Path) -> float:
    """The most MB that opening and reading add to a process, apart from the OS's file cache."""

    def used() -> float:
        status = Path("/proc/self/status").read_text()
        return sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s+(\d+)", status))) / 1000

    before = used()
    loader = Loader(path, BATCH, shuffle=True)
    return max(used() for _ in islice(loader, 0, 20_000, 7)) - before


def compare(folder: Path, rows: int) -> None:
    columns = []
    for make in (fixed, ragged):
        publish(path := folder / make.__name__, make, rows, 16)
        builders = contenders(path)
        rounds = [[rate(build(), make, rows) for build in builders.values()] for _ in range(ROUNDS)]
        columns.append(list(map(median, zip(*rounds, strict=True))))
    print(f"{rows:,} shuffled rows in batches of {BATCH}; rows a second, median of {ROUNDS}.\n")
    print(
        "| | 128 tokens | `Loader` is | Ragged tokens and text | `Loader` is |\n|---|--:|--:|--:|--:|"
    )
    for index, name in enumerate(builders):
        cells = (f"{c[index]:,.0f} | {c[0] / c[index]:.1f}x" for c in columns)
        print(f"| {name} | {' | '.join(cells)} |")


def layouts(folder: Path, rows: int) -> None:
    short = partial(fixed, length=2)
    cases = [
        ("128 tokens, 16 files", fixed, rows, 16, 10_000),
        ("Ragged tokens and text, 16 files", ragged, rows, 16, 10_000),
        ("128 tokens, 2,000 files", fixed, rows, 2000, 10_000),
        ("128 tokens, record batches of 20 rows", fixed, rows, 16, 20),
        ("2 tokens, 100 files", short, 100 * rows, 100, 10_000),
    ]
    print(
        "\n| Dataset | Rows | Rows a second | Open | First batch after a restore at 90% | Own memory |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, make, count, files, batch_rows in cases:
        publish(path := folder / "layout", make, count, files, batch_rows)
        speed = median(rate(Loader(path, BATCH, shuffle=True), make, count) for _ in range(3))
        opened, resumed = map(median, zip(*(resume(path, make) for _ in range(3)), strict=True))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            memory = fresh.submit(own_memory, path).result()
        print(
            f"| {name} | {count:,} | {speed:,.0f} | {opened:.2f} s | {resumed * 1000:.1f} ms "
            f"| {memory:.0f} MB |"
        )
        shutil.rmtree(path)
    print("\nFiles are in the OS's cache. Opening includes a checksum of every file.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", type=float, default=1, help="1 is a million rows")
    size = int(1_000_000 * parser.parse_args().scale)
    warnings.filterwarnings("ignore", module="torch")
    for part in (compare, layouts):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch), size)

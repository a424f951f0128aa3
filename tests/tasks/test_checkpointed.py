import asyncio
import datetime as dt
import functools
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from jobs import task_states
from prefect import flow, unmapped
from prefect.runtime import flow_run

from prefect_chunks import CheckpointStore, ChunksError, checkpointed

pytestmark = pytest.mark.usefixtures("prefect_server")


def make_task(store, calls, offset=0):
    @checkpointed(store)
    def generate(chunk_id, size=2):
        calls.append(chunk_id)
        return Dataset.from_dict({"n": [offset + chunk_id] * size})

    return generate


@flow
def fan(task, ids, size=2):
    rows = [len(dataset) for dataset in task.map(ids, size=unmapped(size)).result()]
    return rows, flow_run.id


def test_a_rerun_is_cached_and_a_deleted_checkpoint_reruns_alone(place):
    store, calls = CheckpointStore(place), []
    task = make_task(store, calls)
    fan(task, [0, 1, 2])
    store.folder.delete(["checkpoint-1.arrow"])
    rows, run = fan(task, [0, 1, 2])
    assert (rows, sorted(calls[:3]), calls[3:]) == ([2, 2, 2], [0, 1, 2], [1])
    states = task_states(run, 3)
    assert [states[f"generate chunk {id}"] for id in range(3)] == ["Cached", "Completed", "Cached"]
    assert store.collect(3)["n"][:] == [0, 0, 1, 1, 2, 2]


def test_a_direct_call_returns_the_dataset_and_an_empty_one_is_done(tmp_path):
    calls = []
    task = make_task(CheckpointStore(tmp_path), calls)
    assert [task(4)["n"][:], task(4)["n"][:], len(task(5, 0)), len(task(5, size=0))] == [
        [4, 4],
        [4, 4],
        0,
        0,
    ]
    assert calls == [4, 5]


def test_other_arguments_or_code_are_no_hit_and_are_not_mixed(tmp_path):
    store, calls = CheckpointStore(tmp_path), []
    fan(make_task(store, calls), [0, 1])
    assert fan(make_task(store, calls), [0], size=3)[0] == [3]
    assert make_task(store, calls, offset=10)(0, 3)["n"][:] == [10, 10, 10]
    with pytest.raises(ChunksError, match="different versions"):
        store.collect()


def test_a_dataset_argument_counts_by_its_rows(tmp_path):
    @checkpointed(CheckpointStore(tmp_path))
    def copy(chunk_id, rows):
        return rows

    states = [copy(0, Dataset.from_dict({"n": [n]}), return_state=True).name for n in (1, 1, 2)]
    assert states == ["Completed", "Cached", "Completed"]


def test_async_functions_are_cached(tmp_path):
    @checkpointed(CheckpointStore(tmp_path))
    async def generate(chunk_id):
        await asyncio.sleep(0)
        return Dataset.from_dict({"n": [chunk_id]})

    @flow
    async def twice():
        states = [(await generate(0, return_state=True)).name for _ in range(2)]
        return states, [dataset["n"][:] for dataset in generate.map([0, 1]).result()]

    assert asyncio.run(twice()) == (["Completed", "Cached"], [[0], [1]])


def test_an_outage_is_not_a_miss(bucket):
    calls = []
    with pytest.raises(OSError, match="Could not read"):
        make_task(CheckpointStore(f"{bucket}-absent"), calls)(0)
    assert calls == []


def read(chunk_id, path):
    return pq.read_table(path)


def read_in(chunk_id, folder):
    return pq.read_table(f"{folder}/{chunk_id}.parquet")


@pytest.mark.parametrize(
    ("function", "argument", "after"),
    [
        (read, "data/{}.parquet".format, ["Cached", "Completed", "Cached"]),
        (read, lambda n: Path(f"data/{n}.parquet"), ["Cached", "Completed", "Cached"]),
        (read_in, lambda n: "data", ["Completed"] * 3),
    ],
)
def test_what_an_argument_names_counts(tmp_path, monkeypatch, function, argument, after):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    task = checkpointed(CheckpointStore("store"))(function)

    def states(**files):
        for name, value in files.items():
            pq.write_table(pa.table({"v": [value]}), f"data/{name[1]}.parquet")
        return [task(n, argument(n), return_state=True).name for n in range(3)]

    assert states(f0=0, f1=1, f2=2) == ["Completed"] * 3
    assert states() == ["Cached"] * 3
    assert (states(f1=7), task(1, argument(1))["v"][:]) == (after, [7])


def test_a_prompt_that_an_argument_names_counts_behind_a_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    @functools.cache
    def prompt(name):
        return Path(f"{name}_prompt.txt").read_text()

    @checkpointed(CheckpointStore("store"))
    def ask(chunk_id, name):
        return pa.table({"v": [prompt(name)]})

    for text in ("old", "new"):
        Path("ask_prompt.txt").write_text(text)
        prompt.cache_clear()
        prompt("ask")
        assert ask(0, "ask")["v"][:] == [text]


class Client:
    def __init__(self):
        self.requests_sent = 0

    def ask(self, n):
        self.requests_sent += 1
        return n


def test_a_counter_in_an_argument_is_no_edit(tmp_path):
    @checkpointed(CheckpointStore(tmp_path))
    def ask(chunk_id, client):
        return pa.table({"v": [client.ask(chunk_id)]})

    for state in ("Completed", "Cached"):
        client = Client()
        assert [ask(n, client, return_state=True).name for n in range(3)] == [state] * 3


def test_a_pinned_task_may_come_to_name_the_class_of_its_argument(tmp_path):
    def before(chunk_id, client):
        return pa.table({"v": [1]})

    def after(chunk_id, client):
        return pa.table({"v": [isinstance(client, Client)]})

    pinned = checkpointed(CheckpointStore(tmp_path), version="1")
    states = [pinned(f)(0, Client(), return_state=True).name for f in (before, after)]
    assert states == ["Completed", "Cached"]


class Window:
    def __init__(self, days):
        self.since = dt.date.today() - dt.timedelta(days)


def test_a_pinned_task_counts_an_attribute_that_only_it_reads(tmp_path):
    @checkpointed(CheckpointStore(tmp_path), version="1")
    def recent(chunk_id, window):
        return pa.table({"since": [window.since]})

    for window in (Window(7), Window(30)):
        assert recent(0, window)["since"][:] == [window.since]

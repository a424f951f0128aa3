"""A source's splits stay apart, from its listing to every reader of the output."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pytest

from prefect_chunks import Loader, load, map_chunks, map_direct, plan, redo, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import RunFailedError, SourceError, UsageError

NUMBERS = {"train": [0, 1, 2, 3, 4], "validation": [5, 6], "test": [7, 8, 9]}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_CHUNKS_CACHE", str(tmp_path / "cache"))


def run(source, transform=None, output="out", **options):
    return map_direct(source, transform, output, workers=0, **options)


def dataset_dict(numbers=NUMBERS):
    return datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"n": own}) for name, own in numbers.items()}
    )


def write(name, numbers):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    frame = pd.DataFrame({"n": numbers})
    if name.endswith(".parquet"):
        frame.to_parquet(name)
    elif name.endswith(".csv"):
        frame.to_csv(name, index=False)
    else:
        Path(name).write_text("".join(json.dumps({"n": n}) + "\n" for n in numbers))
    return name


def column(splits, name="n"):
    return {split: list(rows[name]) for split, rows in splits.items()}


def rows(splits):
    return {split: own.to_list() for split, own in splits.items()}


def delivered(source, **options):
    batches = list(Loader(source, 4, **options))
    assert all(list(batch) == ["n"] for batch in batches)
    return [n for batch in batches for n in batch["n"].tolist()]


def double(row):
    return {"double": 2 * row["n"]}


def total(batch):
    return {"total": [sum(batch["n"])]}


def saved():
    dataset_dict().save_to_disk("saved")
    return "saved"


def folder():
    for split, numbers in NUMBERS.items():
        write(f"in/{split}.jsonl", numbers)
    return "in"


SOURCES = {
    "DatasetDict": dataset_dict,
    "streams": lambda: datasets.IterableDatasetDict(
        {name: own.to_iterable_dataset() for name, own in dataset_dict().items()}
    ),
    "saved": saved,
    "folder": folder,
    "pattern": lambda: f"{folder()}/*.jsonl",
    "paths": lambda: {name: write(f"{own[0]}.csv", own) for name, own in NUMBERS.items()},
    "job": lambda: run(dataset_dict(), output="upstream").output,
    "job by name": lambda: dict.fromkeys(NUMBERS, run(dataset_dict(), output="upstream").output),
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_a_job_and_a_loader_keep_the_splits_of_a_source(make):
    source = make()
    result = run(source, double)
    assert list(result.load()) == list(NUMBERS)
    assert rows(result.load()) == rows(load("out")) == rows(dataset_dict().map(double))
    assert list(result.load(split="test")["n"]) == list(load("out", split="test")["n"]) == [7, 8, 9]
    assert not run(source, double).published
    assert delivered(source, split="validation") == [5, 6]
    with pytest.raises(UsageError, match=r"splits train, validation, test.*split='train'"):
        Loader(source, 4)


@pytest.mark.parametrize(
    "names",
    [
        ["train/a.jsonl", "val/a.jsonl", "test/deep/a.jsonl"],
        ["train.jsonl", "dev.csv", "test.jsonl"],
        ["my_training_set.csv", "valid-2024.csv", "eval1.csv"],
        [f"data/{name}-00000-of-00001.parquet" for name in NUMBERS],
        [f"{name}-00000-of-00001.parquet" for name in NUMBERS],
    ],
    ids=lambda names: names[1],
)
def test_the_layouts_that_datasets_recognises(names):
    for name, numbers in zip(names, NUMBERS.values(), strict=True):
        write(f"in/{name}", numbers)
    Path("in/README.md").write_text("About the data.")
    patterns = datasets.data_files.get_data_patterns(str(Path("in").resolve()))
    assert list(map(str, patterns)) == list(NUMBERS)
    assert column(run("in").load()) == NUMBERS


def test_one_split_or_listed_files_make_a_plain_dataset(caplog):
    lone = [write("a/test.jsonl", [1]), "a", dataset_dict({"train": [1]}), {"train": "a"}]
    for number, source in enumerate(lone):
        assert run(source, output=f"out{number}").load().to_list() == [{"n": 1}]
        assert datasets.load_from_disk(f"out{number}").column_names == ["n"]
    assert "look like the splits" not in caplog.text
    assert list(run(["a/test.jsonl", write("a/train.jsonl", [2])]).load()["n"]) == [1, 2]
    assert "look like the splits test, train" in caplog.text
    with pytest.raises(UsageError, match="has no splits"):
        load("out", split="test")


def test_a_file_outside_the_splits_is_refused_unless_they_are_turned_off():
    write(f"{folder()}/extra.jsonl", [10])
    with pytest.raises(SourceError, match=r"extra\.jsonl does not belong.*'splits': False"):
        run("in")
    assert sorted(run("in", read_options={"splits": False}).load()["n"]) == list(range(11))
    assert len(delivered("in", read_options={"splits": False})) == 11


def test_partitions_are_columns_whatever_their_values():
    write("in/host=web-dev/a.csv", [1])
    write("in/host=web-test/a.csv", [2])
    assert list(run("in").load()["host"]) == ["web-dev", "web-test"]


def test_documents_have_splits_only_if_all_of_them_do():
    for name in ("train/a.txt", "train/b.txt", "test/c.txt"):
        write(f"docs/{name}", [1])
    sizes = run("docs", lambda b: {"size": [len(b["text"])] * len(b["text"])}, batched=True).load()
    assert column(sizes, "size") == {"train": [2, 2], "test": [1]}
    write("docs/notes/d.txt", [1])
    assert len(run("docs", output="project").load()["path"]) == 4


def test_a_dict_of_columns_and_an_odd_or_unknown_split_are_refused():
    with pytest.raises(SourceError, match="For columns, pass a DataFrame"):
        run({"text": ["a", "b"]})
    with pytest.raises(SourceError, match=r"cannot be named '\.\./up'"):
        run(dataset_dict({"train": [1], "../up": [2]}))
    with pytest.raises(UsageError, match="but no 'dev'"):
        run(dataset_dict()).load(split="dev")


def test_a_column_with_the_name_of_the_mark_is_not_overwritten():
    with pytest.raises(RunFailedError, match=r"column '_split'.*Rename it"):
        run(dataset_dict(), lambda row: {"_split": "mine"})


@pytest.mark.parametrize("chunk_size", [None, 1, 3, 100])
@pytest.mark.parametrize("upstream", [False, True])
def test_no_batch_spans_two_splits_and_new_rows_keep_theirs(chunk_size, upstream):
    def twice(row):
        return [{"n": row["n"]}, {"n": row["n"]}]

    source = run(dataset_dict(), output="up").output if upstream else dataset_dict()
    summed = step(total, batched=True, batch_size=4, remove_columns="n")
    first = run(source, summed, "first", chunk_size=chunk_size).load()
    assert column(first, "total") == {"train": [6, 4], "validation": [11], "test": [24]}
    later = run(source, [twice, summed, lambda row: row], chunk_size=chunk_size).load()
    assert column(later, "total") == {"train": [2, 10, 8], "validation": [22], "test": [30, 18]}


def test_indices_start_anew_in_each_split():
    def index(row, at):
        return {"at": at}

    wanted = dataset_dict().map(index, with_indices=True)
    assert rows(run(dataset_dict(), index, with_indices=True, chunk_size=2).load()) == rows(wanted)


@pytest.mark.parametrize("upstream", [False, True])
def test_moving_rows_between_splits_costs_no_call(upstream):
    steps = [step(double), step(lambda row: {**row, "copied": True})]
    moved = {"train": [0, 1, 2, 3], "validation": [7, 8, 9], "test": [5, 6, 4]}
    for numbers, calls in [(NUMBERS, 20), (moved, 0)]:
        source = dataset_dict(numbers)
        source = run(source, output="up").output if upstream else source
        assert plan(source, steps, "out").calls == calls
        result = run(source, steps)
        assert (result.calls, column(result.load())) == (calls, numbers)
    assert column(load("out", 1)) == NUMBERS


def test_readers_of_one_table_get_each_row_with_its_split():
    marked = [{"n": n, "_split": name} for name, own in NUMBERS.items() for n in own]
    run(dataset_dict(), features={"n": "int8"})
    assert datasets.load_from_disk("out").to_list() == marked
    assert load("out", split="test").features == {"n": datasets.Value("int8")}
    for name, read in [("a.parquet", pd.read_parquet), ("a.csv", pd.read_csv)]:
        run(dataset_dict(), output=name)
        assert read(name).to_dict("records") == marked


@pytest.mark.parametrize("numbers", [NUMBERS, {"train": [1], "test_hard": [2], "extra": [3]}])
def test_load_dataset_finds_the_splits_of_the_shards(numbers):
    run(dataset_dict({"train": [1, 2], "test": [3]}))
    assert not main(["export", "out", "shards"])
    run(dataset_dict(numbers))
    assert not main(["export", "out", "shards", "--shard-size", "200"])
    found = datasets.load_dataset("shards", cache_dir="cache")
    assert rows(found) == rows(dataset_dict(numbers))
    assert column(run("shards", output="again").load()) == numbers


def test_a_split_may_end_up_empty():
    write(f"{folder()}/validation.jsonl", [])
    result = run("in", lambda row: [row] if row["n"] < 5 else [])
    assert column(result.load()) == {"train": NUMBERS["train"], "validation": [], "test": []}
    assert column(run("out", double, "next").load()) == column(result.load())
    assert not main(["export", "out", "shards"])
    assert list(datasets.load_dataset("shards", cache_dir="cache")) == ["train"]


def test_a_trial_and_redo_know_the_splits():
    trial = run(dataset_dict(), double, limit=6)
    assert column(trial.load()) == {"train": NUMBERS["train"], "validation": [5]}
    assert trial.load(split="validation").to_list() == [{"n": 5, "double": 10}]
    assert run(dataset_dict(), double).calls == 4
    assert redo("out", lambda row: row["_split"] == "test") == 3
    assert run(dataset_dict(), double).calls == 3


def test_a_loader_resumes_within_its_split_and_refuses_the_state_of_another(place):
    run(dataset_dict(), output=place)
    first = Loader(place, 2, split="train")
    next(iter(first))
    second = Loader(place, 4, split="train")
    second.load_state_dict(first.state_dict())
    assert [batch["n"].tolist() for batch in second] == [[2, 3, 4]]
    with pytest.raises(UsageError):
        Loader(place, 2, split="test").load_state_dict(first.state_dict())
    assert list(load(place, split="test")["n"]) == [7, 8, 9]


@pytest.mark.usefixtures("prefect_server")
def test_the_flow_keeps_splits_in_worker_processes():
    result = map_chunks(SOURCES["paths"](), lambda row: {"m": -row["n"]}, "out", workers=2)
    assert column(result.load(), "m") == {s: [-n for n in own] for s, own in NUMBERS.items()}

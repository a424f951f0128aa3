"""Results that no kept version uses stay for a time, so that no run throws finished work away."""

import secrets
import time
import uuid

import datasets
import pytest
from jobs import checkpoints, drain, failing, files, numbered, squared, squarer

from prefect_chunks import map_direct, spend, status
from prefect_chunks.cli import main
from prefect_chunks.storage import kept
from prefect_chunks.storage.errors import RunFailedError
from prefect_chunks.storage.folder import open_folder


def ask(row, prompt, price=0):
    spend(price)
    return {"reply": f"{prompt} {row['n']} {uuid.uuid4().hex}"}


def prompted(out, prompt, numbers=range(10), price=0, **options):
    rows = [{"n": n, "secret": "of the input"} for n in numbers]
    arguments = {"prompt": prompt, "price": price}
    return map_direct(rows, ask, out, fn_kwargs=arguments, workers=0, keep_versions=1, **options)


def test_going_back_two_prompts_costs_nothing(place):
    first = prompted(place, "a").load().to_list()
    prompted(place, "b"), prompted(place, "c")
    result = prompted(place, "a")
    assert (result.calls, result.load().to_list(), checkpoints(place)) == (0, first, [])


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_small_run_keeps_the_work_of_a_large_one_that_failed(tmp_path, place, log, elsewhere):
    def run(count):
        options = {"checkpoints": tmp_path / "elsewhere"} if elsewhere else {}
        return map_direct(
            numbered(range(count)), squarer(log), place, workers=0, chunk_size=20, **options
        )

    failing(log, 90)
    with pytest.raises(RunFailedError):
        run(100)
    assert (run(3).calls, checkpoints(place), files(tmp_path / "elsewhere")) == (0, [], [])
    failing(log), drain(log)
    assert (run(100).load().to_list(), drain(log)) == (squared(range(100)), list(range(90, 100)))


def test_rows_that_left_the_input_are_kept_alone_and_without_their_input(out):
    first = prompted(out, "a").load().to_list()
    prompted(out, "a", range(2, 10))
    (name,) = files(f"{out}/_results")
    content = open_folder(out).read(f"_results/{name}")
    assert [row["reply"].encode() in content for row in first] == [True] * 2 + [False] * 8
    assert b"of the input" not in content
    assert status(out).kept_bytes == len(content)
    assert prompted(out, "a").load().to_list() == first


def test_results_expire_and_the_run_says_so(out, monkeypatch, caplog):
    prompted(out, "a"), prompted(out, "b")
    now = time.time()
    for days, dropped in [(29, False), (31, True)]:
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        prompted(out, "b")
        assert ("Dropped 10 results" in caplog.text) == dropped == (status(out).kept_bytes == 0)
    assert prompted(out, "a", keep_results=0).calls == prompted(out, "b").calls == 10


def test_past_the_limit_the_oldest_go_but_never_paid_or_unfinished_work(out, monkeypatch):
    clock = iter(range(int(time.time()), 1 << 40, 2))
    monkeypatch.setattr(kept, "time", type("Clock", (), {"time": lambda: next(clock)}))
    prompted(out, "paid", price=0.01), prompted(out, "trial", limit=5)
    prompted(out, "old"), prompted(out, "new"), prompted(out, "now")
    monkeypatch.setattr(kept, "MOST_BYTES", status(out).kept_bytes - 1)
    prompted(out, "now")
    monkeypatch.setattr(kept, "MOST_BYTES", 1 << 30)
    assert [prompted(out, prompt).calls for prompt in ("new", "old")] == [0, 10]
    monkeypatch.setattr(kept, "MOST_BYTES", 0)
    assert prompted(out, "now").calls == 0
    assert (prompted(out, "paid", price=0.01).calls, prompted(out, "trial").calls) == (0, 5)
    assert prompted(out, "old").calls == 10


def test_clean_purges_them_only_when_asked(out):
    prompted(out, "a"), prompted(out, "b")
    assert (main(["clean", out]), status(out).kept_bytes > 0) == (0, True)
    assert (main(["clean", out, "--results"]), status(out).kept_bytes) == (0, 0)
    assert prompted(out, "a").calls == 10


def test_a_refresh_retires_kept_results_and_a_damaged_one_is_called_again(out):
    old = prompted(out, "a").load()["reply"][:]
    prompted(out, "a", range(6), refresh=True)
    assert set(old).isdisjoint(prompted(out, "a").load()["reply"])
    prompted(out, "b")
    folder = open_folder(f"{out}/_results")
    for name in folder.list():
        folder.write(name, [folder.read(name).replace(b"a 7 ", b"a 8 ")])
    assert [reply[:3] for reply in prompted(out, "a").load()["reply"]] == [
        f"a {n}" for n in range(10)
    ]


def test_chunks_of_two_versions_never_bring_one_result_twice(out):
    def samples(*ids):
        draw = lambda row: {"sample": uuid.uuid4().hex}  # noqa: E731
        return map_direct([{"id": id} for id in ids], draw, out, workers=0, chunk_size=1).load()[
            "sample"
        ][:]

    assert samples("a") == samples("b")  # No column is read, so the second row takes the result.
    assert len(set(samples("a", "b"))) == 2


@pytest.mark.parametrize("splits", [["train"], ["train", "validation", "test"]])
def test_equal_rows_get_their_own_samples_back(out, splits):
    rows = datasets.Dataset.from_list([{"n": 1}] * (24 // len(splits)))
    source = datasets.DatasetDict(dict.fromkeys(splits, rows))

    def draw(row, bits):  # Chunks with and without wide integers are kept in different files.
        return {"sample": secrets.randbits(secrets.choice(bits))}

    def samples(*bits):
        options = {"fn_kwargs": {"bits": bits}, "chunk_size": 1, "keep_versions": 1, "workers": 0}
        result = map_direct(source, draw, out, **options)
        return [result.load(split).to_list() for split in splits]

    first = samples(40, 63)
    assert samples(40) != first
    assert samples(40, 63) == first

"""A rerun pays only for what is new, with default settings and after clean-up."""

import os
import random
import shutil
import sqlite3
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jobs import checkpoints, drain, failing, files, note, numbered, squared, squarer, write_jsonl

from prefect_chunks import map_direct, plan, step
from prefect_chunks.sources import formats
from prefect_chunks.storage.errors import RunFailedError, SourceError, UsageError


def test_a_row_function_pays_for_exactly_the_rows_that_are_new(place, log):
    numbers, out = list(range(200)), f"{place}/out"

    def cost(source=f"{place}/in.jsonl", **options):
        write_jsonl(source, numbered(numbers))
        options = {"workers": 0, **options}
        forecast = plan(source, squarer(log), out, **options)
        result = map_direct(source, squarer(log), out, **options)
        assert result.load().to_list() == squared(numbers)
        assert result.calls == forecast.calls
        return sorted(drain(log))

    assert cost() == numbers
    assert cost() == []
    numbers += [200, 201]
    assert cost() == [200, 201]
    numbers.insert(3, 300)
    numbers[100] = 301
    assert cost() == [300, 301]
    del numbers[10:60]
    assert cost() == []
    random.Random(0).shuffle(numbers)
    assert cost() == []
    assert cost(f"{place}/moved/other.jsonl") == []
    assert cost(chunk_size=37, workers=2) == []


def test_a_moved_job_and_a_touched_source_cost_nothing_and_publish_nothing(tmp_path, out, log):
    source = write_jsonl(tmp_path / "in.jsonl", numbered(range(20)))
    map_direct(source, squarer(log), out, workers=0)
    os.utime(source)
    shutil.copytree(out, tmp_path / "copy")
    shutil.rmtree(out)
    result = map_direct(source, squarer(log), tmp_path / "copy", workers=0)
    assert (result.calls, result.version, result.chunks_reused) == (0, 1, result.chunks)


def test_a_hundred_documents_among_ten_thousand_cost_a_hundred(tmp_path, out):
    def add(names):
        for name in names:
            (tmp_path / "docs" / f"{name}.txt").write_text(f"text {name}")

    def size(row):
        return {"size": len(row["text"])}

    (tmp_path / "docs").mkdir()
    add(range(0, 20_000, 2))
    assert map_direct(tmp_path / "docs", size, out).calls == 10_000
    add(range(1, 20_000, 200))
    (tmp_path / "docs").rename(tmp_path / "moved")
    result = map_direct(tmp_path / "moved", size, out)
    names = sorted([*range(0, 20_000, 2), *range(1, 20_000, 200)])
    assert result.calls == 100
    assert result.load().to_list() == [
        {"path": f"{n}.txt", "text": f"text {n}", "size": len(f"text {n}")} for n in names
    ]


@pytest.mark.parametrize("chunk_size", [1, 3, None])
def test_equal_rows_are_separate_calls_and_each_result_is_used_once(out, chunk_size):
    def sample(row):
        return {"sample": uuid.uuid4().hex}

    def samples(count, size):
        result = map_direct(numbered([0] * count), sample, out, chunk_size=size, workers=0)
        return result.calls, set(result.load()["sample"])

    calls, four = samples(4, chunk_size)
    assert (calls, len(four)) == (4, 4)
    calls, six = samples(6, 2)
    assert (calls, len(six), four < six) == (2, 6, True)
    calls, seven = samples(7, chunk_size)
    assert (calls, len(seven), six < seven) == (1, 7, True)


def test_a_filter_that_is_put_in_front_leaves_each_row_its_own_sample(out):
    def sample(row):
        return {"sample": row["prompt"] + uuid.uuid4().hex}

    rows = [{"id": n, "prompt": "same"} for n in range(4)]
    first = map_direct(rows, step(sample), out, workers=0).load().to_list()
    steps = [lambda row: [{}] * bool(row["id"]), step(sample)]
    assert map_direct(rows, steps, out, workers=0).load().to_list() == first[1:]


def test_rows_that_are_equal_only_to_python_are_not_confused(out):
    def kind(row):
        return {"kind": type(row["v"]).__name__}

    values = [1, 1.0, True, "1"]
    for order in (values, values[::-1]):
        result = map_direct([{"v": v} for v in order], kind, out, workers=0, chunk_size=4)
        assert result.load()["kind"][:] == [type(v).__name__ for v in order]


def batch_squarer(log):
    def square(batch):
        note(log, len(batch["n"]))
        return {"square": [n**2 for n in batch["n"]]}

    return square


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_batch_function_pays_for_new_rows_and_at_most_one_batch(tmp_path, out, log, suffix):
    content = {}

    def cost(**changed):
        content.update(changed)
        for name, numbers in changed.items():
            path = tmp_path / f"{name}.{suffix}"
            if suffix == "jsonl":
                write_jsonl(path, numbered(numbers))
            else:
                pq.write_table(pa.table({"n": numbers}), path)
        options = {"batched": True, "batch_size": 10, "workers": 0}
        result = map_direct(tmp_path / f"*.{suffix}", batch_squarer(log), out, **options)
        assert result.load().to_list() == squared(
            n for name in sorted(content) for n in content[name]
        )
        return sum(drain(log))

    assert cost(b=range(255), d=range(300, 333)) == 288
    assert cost(a=range(400, 407), c=range(500, 503)) == 10
    assert cost(b=range(270)) == 15 + 5


def test_batches_of_documents_keep_their_bounds_when_one_is_added(tmp_path, out, log):
    def sizes(batch):
        note(log, len(batch["text"]))
        return {"size": list(map(len, batch["text"]))}

    for names in (range(10, 110, 2), [0, 51]):
        for name in names:
            (tmp_path / f"{name}.txt").write_text("x" * name)
        drain(log)
        result = map_direct(tmp_path / "*.txt", sizes, out, batched=True, batch_size=10, workers=0)
    assert sum(drain(log)) <= 2 + 10
    assert result.load()["size"][:] == sorted([0, 51, *range(10, 110, 2)])


def test_a_file_replaced_with_the_same_size_and_time_is_noticed(tmp_path, out, log, monkeypatch):
    monkeypatch.setattr("prefect_chunks.sources.listing._SETTLED_NS", 0)
    source = write_jsonl(tmp_path / "in.jsonl", numbered([1, 2, 3]))
    map_direct(source, squarer(log), out, workers=0)
    before = os.stat(source)
    write_jsonl(source, numbered([1, 7, 3]))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert map_direct(source, squarer(log), out, workers=0).load().to_list() == squared([1, 7, 3])


def test_a_file_that_changes_during_a_run_fails_it_and_poisons_nothing(tmp_path, out):
    source = write_jsonl(tmp_path / "in.jsonl", numbered(range(6)))

    def meddle(row):
        if row["n"] == 0:
            write_jsonl(source, numbered([0, 1, 2, 3, 4, 9]))
        return {"square": row["n"] ** 2}

    with pytest.raises(RunFailedError, match=r"in\.jsonl changed during the run"):
        map_direct(source, meddle, out, chunk_size=2, workers=0)
    result = map_direct(source, meddle, out, chunk_size=2, workers=0)
    assert (result.calls, result.load().to_list()) == (2, squared([0, 1, 2, 3, 4, 9]))


def test_unchanged_chunks_are_neither_read_nor_rewritten(tmp_path, out, log, monkeypatch):
    monkeypatch.setattr("prefect_chunks.sources.listing._SETTLED_NS", 0)
    write_jsonl(tmp_path / "a.jsonl", numbered(range(100)))
    map_direct(tmp_path / "*.jsonl", squarer(log), out, workers=0)
    before, touched = set(files(f"{out}/data")), set()
    for name in ("scan", "read"):
        real = getattr(formats, name)
        monkeypatch.setattr(
            formats, name, lambda s, *rest, real=real: touched.add(s.name) or real(s, *rest)
        )
    write_jsonl(tmp_path / "b.jsonl", numbered([100]))
    result = map_direct(tmp_path / "*.jsonl", squarer(log), out, workers=0, keep_versions=1)
    assert (touched, result.chunks - result.chunks_reused) == ({"b.jsonl"}, 1)
    assert before < set(files(f"{out}/data"))


@pytest.mark.parametrize(("cell", "kind"), [("1.5", "float64"), ("NA", "string")])
def test_a_run_says_that_a_new_value_retyped_a_csv_column(tmp_path, out, log, cell, kind):
    path, pinned = tmp_path / "in.csv", {"read_options": {"column_types": {"score": kind}}}
    path.write_text("n,score\n0,7\n1,8\n")
    map_direct(path, lambda row: {**row}, out, workers=0)
    map_direct(path, lambda row: {**row}, tmp_path / "pinned", workers=0, **pinned)
    path.write_text(f"n,score\n0,7\n1,8\n2,{cell}\n")
    grown = "the input went from 2 to 3 rows"
    forecast = plan(path, lambda row: {**row}, out)
    assert (forecast.calls, forecast.reasons[1:]) == (3, [grown])
    assert f"column 'score' of in.csv went from int64 to {kind}" in forecast.reasons[0]
    assert "column_types" in forecast.reasons[0]
    forecast = plan(path, lambda row: {**row}, tmp_path / "pinned", **pinned)
    assert (forecast.calls, forecast.reasons) == (1, [grown])


def test_an_older_kept_version_is_a_cache_too(out, log):
    for numbers in (range(10), range(4, 10), range(10)):
        drain(log)
        result = map_direct(numbered(numbers), squarer(log), out, workers=0)
    assert (drain(log), result.version, result.load().to_list()) == ([], 3, squared(range(10)))


def test_a_trial_publishes_nothing_and_the_full_run_reuses_it(out, log):
    trial = map_direct(numbered(range(20)), squarer(log), out, limit=3, workers=0)
    assert (trial.version, trial.load().to_list(), drain(log)) == (
        None,
        squared(range(3)),
        [0, 1, 2],
    )
    assert "state.json" not in files(out)
    assert map_direct(numbered(range(20)), squarer(log), out, workers=0).calls == 17


def test_the_version_that_a_plan_gives_stands_for_the_code(out, log):
    def broken(row):
        return {"square": row["n"] ** 2 // (row["n"] != 8)}

    with pytest.raises(RunFailedError):
        map_direct(numbered(range(10)), broken, out, chunk_size=5, workers=0)
    version = plan(numbered(range(10)), broken, out).code_version
    failing(log, 0, 5)
    with pytest.raises(RunFailedError):  # Other code that fails too leaves that work alone.
        map_direct(numbered(range(10)), squarer(log), out, chunk_size=5, workers=0)
    failing(log)
    result = map_direct(numbered(range(10)), squarer(log), out, version=version, workers=0)
    assert (drain(log), result.load().to_list()) == ([8, 9], squared(range(10)))


def test_a_run_that_changes_nothing_leaves_unpublished_work(out, log):
    map_direct(numbered(range(4)), squarer(log), out, workers=0)
    map_direct(numbered(range(9, -1, -1)), squarer(log), out, workers=0, limit=3)
    assert not map_direct(numbered(range(4)), squarer(log), out, workers=0).published
    assert map_direct(numbered(range(10)), squarer(log), out, workers=0).calls == 3


def test_refresh_pays_once_however_it_is_resumed(out, log):
    def run(**options):
        return map_direct(numbered(range(6)), squarer(log), out, chunk_size=1, workers=0, **options)

    run()
    for resumed in ({}, {"refresh": True}):
        failing(log, 4)
        with pytest.raises(RunFailedError):
            run(refresh=True)
        failing(log)
        assert run(**resumed).calls == 1
    assert (run().calls, run(refresh=True).calls, run().version) == (0, 6, 4)


def test_a_refresh_that_is_refused_costs_the_next_run_nothing(tmp_path, out, log):
    rows, database = numbered(range(6)), sqlite3.connect(":memory:")
    (tmp_path / "bad.csv").write_text('n\n"1\n')
    map_direct(rows, squarer(log), out, workers=0)
    before = files(out)
    for source, transform, message in [
        (rows[:2], squarer(log), "Nothing was changed"),
        (tmp_path / "bad.csv", squarer(log), "never closes"),
        (rows, lambda row: {"open": bool(database)}, "cannot be sent"),
    ]:
        with pytest.raises((SourceError, UsageError), match=message):
            map_direct(source, transform, out, workers=1, refresh=True)
        forecast = plan(rows, squarer(log), out, workers=0)
        assert (forecast.calls, forecast.reasons, files(out)) == (0, [], before)
    database.close()


def test_a_trial_of_a_refresh_is_continued_only_by_a_refresh(out, log):
    def run(**options):
        return map_direct(numbered(range(6)), squarer(log), out, workers=0, **options)

    assert (run().calls, run(refresh=True, limit=2).calls) == (6, 2)
    assert plan(numbered(range(6)), squarer(log), out, workers=0).reasons == []
    assert (run().calls, run(refresh=True, limit=2).calls, run(refresh=True).calls) == (0, 2, 4)
    assert (run().calls, checkpoints(out)) == (0, [])

"""A run from end to end: failure, schemas, publishing and clean-up."""

import os
import uuid

import datasets
import pytest
from jobs import (
    checkpoints,
    drain,
    failing,
    files,
    numbered,
    squared,
    squarer,
    write_jsonl,
)
from proxy import proxy

from prefect_chunks import load, map_direct
from prefect_chunks.engine.fanout import MOST_FAILURES_IN_A_ROW
from prefect_chunks.storage.errors import (
    InexactError,
    RunFailedError,
    SchemaConflictError,
    SourceError,
    UsageError,
)
from prefect_chunks.storage.folder import open_folder


def test_a_deleted_or_damaged_checkpoint_reruns_that_chunk_alone(place, log):
    failing(log, 30)
    with pytest.raises(RunFailedError):
        map_direct(numbered(range(40)), squarer(log), place, chunk_size=10, workers=0)
    by_chunk = {int(name.split("-")[3]): name for name in checkpoints(place)}
    folder = open_folder(place)
    folder.delete([by_chunk[0]])
    folder.write(by_chunk[2], [folder.read(by_chunk[2])[:-40]])
    failing(log), drain(log)
    result = map_direct(numbered(range(40)), squarer(log), place, chunk_size=10, workers=0)
    assert sorted(drain(log)) == [*range(10), *range(20, 40)]
    assert result.load().to_list() == squared(range(40))


def test_a_direct_run_speaks_of_one_row_and_of_no_ui(out, log, caplog):
    failing(log, 0)
    with pytest.raises(RunFailedError, match=r"To resume, run the same job again\.$"):
        map_direct(numbered([0]), squarer(log), out, workers=0)
    failing(log)
    map_direct(numbered([0]), squarer(log), out, workers=0)
    assert "with 1 call to make" in caplog.text
    assert ": 1 row. 1 call made" in caplog.text


def test_many_failures_in_a_row_stop_the_run_early(out, log):
    failing(log, *range(100))
    with pytest.raises(RunFailedError, match=r"(\d+) of 100 chunks failed.*not started") as failure:
        map_direct(numbered(range(100)), squarer(log), out, chunk_size=1, workers=0)
    assert int(str(failure.value).split()[0]) <= MOST_FAILURES_IN_A_ROW + 2


VALUES = {
    "null then text": [{"v": None}, {"v": "a"}],
    "empty then a list": [{"v": []}, {"v": [1]}],
    "int then float": [{"v": 1}, {"v": 1.5}],
    "a late column": [{}, {"v": 1}],
    "a late field": [{"v": {"a": 1}}, {"v": {"a": 2, "b": "x"}}],
    "past int64": [{"v": 1}, {"v": 2**63 + 1}],
}


@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.parametrize("case", VALUES)
def test_chunks_whose_schemas_differ_join_without_loss(out, case, chunk_size):
    values = VALUES[case]
    map_direct(range(2), lambda row: values[row["index"]], out, chunk_size=chunk_size, workers=0)
    expected = (
        [{"a": 1, "b": None}, values[1]["v"]] if "field" in case else [v.get("v") for v in values]
    )
    assert datasets.load_from_disk(out)["v"][:] == load(out)["v"][:] == expected


@pytest.mark.parametrize(("chunk_size", "chunks"), [(1, "chunk 0.*chunk 1"), (50, "chunk 0")])
def test_a_conflict_is_named_early_and_keeps_the_work(out, chunk_size, chunks):
    def mixed(row):
        return {"v": "text" if row["index"] == 1 else row["index"]}

    options = {"chunk_size": chunk_size, "workers": 0}
    with pytest.raises(SchemaConflictError, match=f"'v'.*{chunks}"):
        map_direct(range(50), mixed, out, **options)
    assert 0 < len(checkpoints(out)) < 10
    result = map_direct(range(50), mixed, out, features={"v": datasets.Json()}, **options)
    assert result.calls_reused >= 2
    assert result.load()["v"][:] == [0, "text", *range(2, 50)]


def test_values_that_no_column_holds_together_lose_no_call(out, log):
    def clashing(row):
        return {"v": b"bytes" if row["index"] == 2 else "text"}

    with pytest.raises(RunFailedError, match="'v'"):
        map_direct(range(4), clashing, out, chunk_size=4, workers=0)
    assert map_direct(range(2), clashing, out, workers=0).calls == 0


def test_mixed_input_stays_json_and_leaves_no_trace_once_corrected(tmp_path, out, log):
    rows = [{"n": 0, "x": 1}, {"n": 1, "x": {"a": 0.1 + 0.2}, "typo": 1}, {"n": 2, "x": 3}]
    source = write_jsonl(tmp_path / "in.jsonl", rows)
    assert map_direct(source, squarer(log), out, workers=0).load()["x"][:] == [r["x"] for r in rows]
    write_jsonl(source, [{"n": n, "x": n + 1} for n in range(3)])
    result = map_direct(source, squarer(log), out, workers=0)
    assert result.calls == 0
    assert result.load().features == dict.fromkeys(["n", "x", "square"], datasets.Value("int64"))


@pytest.mark.parametrize("source", [range(5), range(0), []])
def test_zero_rows_give_a_dataset_that_loads(out, source):
    assert map_direct(source, lambda row: [], out, workers=0).rows == 0
    assert len(datasets.load_from_disk(out)) == len(load(out)) == 0


def test_a_source_that_matches_nothing_is_an_error_and_leaves_no_folder(tmp_path, out):
    with pytest.raises(SourceError, match=r"\*\.jsonl"):
        map_direct(tmp_path / "*.jsonl", None, out)
    assert not os.path.exists(out)


def test_small_checkpoints_are_joined_and_large_ones_are_not_rewritten(out):
    def grow(row):
        return {"text": "x" * (5_000_000 if row["index"] == 60 else 5)}

    map_direct(range(120), grow, out, chunk_size=1, workers=0, keep_checkpoints=True)
    inodes = [
        {os.stat(f"{out}/{n}").st_ino for n in files(out) if n.startswith(k)}
        for k in ("data/", "_check")
    ]
    assert (len(inodes[0]), len(inodes[1]), len(inodes[0] & inodes[1])) == (3, 120, 1)
    assert datasets.load_from_disk(out)["index"][:] == list(range(120))


@pytest.mark.parametrize("foreign", ["notes.txt", "a saved dataset"])
def test_an_output_that_we_did_not_write_is_refused_untouched(place, foreign):
    if foreign == "notes.txt":
        open_folder(place).write(foreign, [b"mine"])
    else:
        datasets.Dataset.from_dict({"n": [1]}).save_to_disk(place)
    before = open_folder(place).list()
    with pytest.raises(UsageError, match="did not write"):
        map_direct(range(2), None, place)
    assert open_folder(place).list() == before


def test_a_job_inside_its_source_does_not_read_itself_or_delete_strays(tmp_path):
    source, out = tmp_path / "data", tmp_path / "data" / "out"
    write_jsonl(source / "a.jsonl", numbered([1]))
    map_direct(source, None, out, workers=0)
    strays = ["data/cache-1.arrow", "_checkpoints/mine.arrow", "_versions/mine.json", "README.md"]
    for name in strays:
        open_folder(out).write(name, [b"mine"])
    write_jsonl(source / "a.jsonl", numbered([2]))
    assert map_direct(source, None, out, workers=0, keep_versions=1).load().to_list() == numbered(
        [2]
    )
    assert set(strays) <= set(files(out))


def test_checkpoints_can_live_elsewhere_beside_those_of_other_jobs(tmp_path, place, log):
    failing(log, 3)
    for name in ("a", "b"):
        with pytest.raises(RunFailedError):
            map_direct(
                numbered(range(4)), squarer(log), tmp_path / name, checkpoints=place, workers=0
            )
    failing(log)
    for name in ("a", "b"):
        assert files(place)
        result = map_direct(
            numbered(range(4)), squarer(log), tmp_path / name, checkpoints=place, workers=0
        )
        assert (result.calls, result.load().to_list()) == (1, squared(range(4)))
    assert files(place) == []


def test_a_job_runs_in_memory_storage(log):
    url = f"memory://{uuid.uuid4().hex}"
    assert map_direct(numbered(range(4)), squarer(log), url).load().to_list() == squared(range(4))
    assert map_direct(numbered(range(5)), squarer(log), url).calls == 1


def test_correcting_features_costs_no_calls_and_loses_no_precision(out):
    def score(row):
        return {"score": row["index"] + 0.1, "label": "ab"[row["index"] % 2]}

    with pytest.raises(InexactError, match="'score'"):
        map_direct(range(4), score, out, workers=0, features={"score": "int32"})
    features = {"score": datasets.Value("float32"), "label": datasets.ClassLabel(names=["a", "b"])}
    assert map_direct(range(4), score, out, workers=0, features=features).calls == 0
    assert datasets.load_from_disk(out).features == {"index": datasets.Value("int64"), **features}
    assert load(out)["label"][:] == [0, 1, 0, 1]
    assert not map_direct(range(4), score, out, workers=0, features=features).published
    result = map_direct(range(4), score, out, workers=0)
    assert (result.calls, result.load()["score"][:]) == (0, [n + 0.1 for n in range(4)])


def test_an_export_is_the_output_and_is_redone_when_it_has_gone(tmp_path, log):
    import pandas as pd

    target = tmp_path / "squares.parquet"
    map_direct(numbered(range(4)), squarer(log), target, workers=0)
    target.unlink()
    result = map_direct(numbered(range(4)), squarer(log), target, workers=0)
    assert result.calls == 0
    assert (
        pd.read_parquet(target).to_dict("records") == result.load().to_list() == squared(range(4))
    )


def test_a_file_that_we_did_not_export_is_refused_before_any_call(tmp_path, log):
    (tmp_path / "mine.csv").write_text("mine")
    with pytest.raises(UsageError, match="did not write"):
        map_direct(numbered([1]), squarer(log), tmp_path / "mine.csv", workers=0)
    assert (files(tmp_path), (tmp_path / "mine.csv").read_text()) == (["mine.csv"], "mine")


def test_a_whole_run_makes_at_most_three_s3_requests_a_chunk(bucket, s3_server):
    with proxy(s3_server) as counter:
        options = {"storage_options": {"endpoint_url": counter.url}, "chunk_size": 1, "workers": 0}
        assert map_direct(range(40), lambda row: {}, f"{bucket}/out", **options).rows == 40
    assert 40 < len(counter.requests) <= 3 * 40

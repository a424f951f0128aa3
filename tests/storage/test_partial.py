"""`load(partial=True)` gives what an unfinished run has saved, with the input columns."""

import json
import threading
from pathlib import Path

import pytest
import servers
from jobs import checkpoints, failing, numbered, squared, squarer, write_jsonl

from prefect_chunks import load, map_direct, status, step
from prefect_chunks.cli import main
from prefect_chunks.storage.errors import NotPublishedError, RunFailedError


def fail(source, transform, output, **options):
    with pytest.raises(RunFailedError):
        map_direct(source, transform, output, workers=0, **options)


def test_a_failed_run_shows_every_saved_row_until_it_is_published(place, log, capsys):
    failing(log, 99)
    for _ in range(2):
        fail(numbered(range(100)), squarer(log), place, chunk_size=30)
        assert load(place, partial=True).to_list() == squared(range(99))
    with pytest.raises(NotPublishedError, match=r"saved rows.*partial=True"):
        load(place)
    assert main(["show", place, "--partial", "--json", "--rows", "2"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["rows"], shown["first_rows"]) == (99, squared([0, 1]))
    failing(log)
    map_direct(numbered(range(100)), squarer(log), place, chunk_size=30, workers=0)
    assert (load(place, partial=True).to_list(), checkpoints(place)) == (squared(range(100)), [])


def test_rows_can_be_read_while_the_run_holds_the_job(tmp_path, out):
    go_on = str(tmp_path / "go-on")

    def slow(row):
        if row["n"] == 3:
            servers.wait_until(Path(go_on).exists, 60, "the reader")
        return {"square": row["n"] ** 2}

    def saved():
        try:
            return len(rows := load(out, partial=True)) == 3 and rows.to_list()
        except NotPublishedError:
            return None

    options = {"workers": 0, "chunk_size": 5, "version": "1"}
    job = threading.Thread(target=map_direct, args=[numbered(range(5)), slow, out], kwargs=options)
    job.start()
    try:
        assert servers.wait_until(saved, 60, "three saved rows") == squared(range(3))
        assert status(out).running
    finally:
        Path(go_on).touch()
        job.join()
    assert len(load(out)) == 5


@pytest.mark.parametrize("failing_step", [1, 2])
def test_several_steps_give_the_output_of_the_furthest(tmp_path, out, log, failing_step):
    def twice(row):
        return [{"copy": 0}, {"copy": 1}]

    steps = [step(twice), step(lambda row: {"late": True})]
    steps.insert(failing_step, step(squarer(log)))
    failing(log, 6)
    source = write_jsonl(tmp_path / "in.jsonl", numbered(range(7)))
    fail(source, steps, out, chunk_size=4)
    Path(source).unlink()
    late = {"late": True} if failing_step == 2 else {}
    expected = [{**row, "copy": copy, **late} for row in squared(range(6)) for copy in (0, 1)]
    assert load(out, partial=True).to_list() == expected


def test_batches_with_other_checkpoints_and_a_removed_column(tmp_path, out):
    def invert(batch):
        return {"inverse": [1 / n for n in batch["n"]]}

    rows = [{"n": n, "name": str(n), "junk": 0} for n in (1, 2, 4, 5, 0)]
    place = {"checkpoints": tmp_path / "elsewhere"}
    fail(
        rows, invert, out, batched=True, batch_size=2, chunk_size=6, remove_columns="junk", **place
    )
    with pytest.raises(NotPublishedError, match="checkpoints="):
        load(out, partial=True)
    expected = [{"n": n, "name": str(n), "inverse": 1 / n} for n in (1, 2, 4, 5)]
    assert load(out, partial=True, **place).to_list() == expected


def test_a_rerun_shows_the_published_rows_that_it_reuses_and_no_others(out, log):
    map_direct(numbered(range(6)), squarer(log), out, chunk_size=4, workers=0)
    failing(log, 8)
    fail(numbered([0, 1, 2, 3, 5, 7, 8]), squarer(log), out, chunk_size=4)
    assert load(out, partial=True).to_list() == squared([0, 1, 2, 3, 5, 7])
    assert load(out).to_list() == squared(range(6))


def test_an_earlier_step_shows_what_it_reused_when_the_next_saves_nothing(out, log):
    steps = [step(lambda row: {"early": True}), step(squarer(log))]
    failing(log, 0, 1, 2)
    for count in (2, 3):
        fail(numbered(range(count)), steps, out, chunk_size=5)
        assert load(out, partial=True).to_list() == [{"n": n, "early": True} for n in range(count)]

"""`append` keeps the rows whose input has gone, and without it a source may not lose most of them."""

import json
import logging
import random
import secrets
import shutil
from collections import Counter
from pathlib import Path

import pytest
from jobs import drain, failing, numbered, squared, squarer, write_jsonl

from prefect_chunks import diff, load, map_direct, plan, redo, step
from prefect_chunks.cli import main
from prefect_chunks.engine.planning.lineage import CLAIM
from prefect_chunks.storage.checksums import read_cache
from prefect_chunks.storage.errors import DamageError, SchemaConflictError, SourceError
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.versions import CLAIMS, read_manifest


@pytest.fixture
def night(tmp_path, out, log):
    """Replaces the inbox's files by these, and runs the job."""
    inbox = tmp_path / "inbox"

    def run(files, transform=None, output=out, **options):
        shutil.rmtree(inbox, ignore_errors=True)
        inbox.mkdir()
        for name, numbers in files.items():
            write_jsonl(inbox / f"{name}.jsonl", numbered(numbers))
        return map_direct(inbox, transform or squarer(log), output, workers=0, **options)

    return run


def in_batches(batch):
    return {"square": [n**2 for n in batch["n"]]}


def cube(row):
    return {"square": row["n"] ** 3}


def test_nights_add_up_and_outlive_old_versions_and_cleaning(night, place, log):
    for n in range(4):
        options = {"append": True, "keep_versions": 1, "keep_results": 0}
        result = night({f"day{n}": [2 * n, 2 * n + 1]}, output=place, **options)
        assert main(["clean", place, "--results", "--unpublished"]) == 0
    assert (result.rows, load(place).to_list()) == (8, squared(range(8)))
    assert (drain(log), main(["verify", place])) == (list(range(8)), 0)
    assert not night({"day3": [6, 7]}, output=place, append=True).published


def test_an_overwritten_csv_loses_nothing_however_it_is_saved(tmp_path, out, log):
    export = tmp_path / "export.csv"
    for text in (b"n\n1\n2\n", b"\xef\xbb\xbfn\r\n2\r\n3\r\n", b"n\n3\n4"):
        export.write_bytes(text)
        map_direct(export, squarer(log), out, append=True, workers=0)
    assert (load(out).to_list(), drain(log)) == (squared([1, 2, 3, 4]), [1, 2, 3, 4])


def test_an_empty_inbox_is_nothing_new_once_there_is_a_version(night, out):
    with pytest.raises(SourceError, match="matches no file"):
        night({}, append=True)
    night({"a": [1, 2]}, append=True)
    for files in ({}, {"b": []}):
        result = night(files)
        assert (result.published, result.version, result.rows, result.calls) == (False, 1, 2, 0)
    assert night({"c": [3]}).load().to_list() == squared([1, 2, 3])


def test_the_job_remembers_and_only_force_drops_the_rows(night, out):
    night({"a": [1, 2]}, append=True)
    assert night({"b": [3]}).rows == 3
    assert night({"b": [3]}, refresh=True).load().to_list() == squared([1, 2, 3])
    assert night({"b": [3]}, append=True, force=True).rows == 3
    assert night({"b": [3]}, force=True).load().to_list() == squared([3])


def test_a_code_change_names_the_rows_that_it_cannot_redo(night, out, caplog):
    night({"a": [1, 2]}, append=True)
    with caplog.at_level(logging.WARNING, "prefect_chunks"):
        night({"b": [3]})
        assert "older code" not in caplog.text
        night({"b": [3]}, cube)
    assert "2 rows are from older code" in caplog.text
    assert load(out)["square"] == [1, 4, 27]
    assert night({"a": [1, 2]}, cube).load()["square"] == [27, 1, 8]


def test_bad_input_and_a_new_type_lose_nothing(night, out, log):
    night({"a": [1]}, append=True)
    failing(log, 3)
    with pytest.raises(Exception, match="cannot square 3"):
        night({"b": [2, 3]})
    with pytest.raises(SchemaConflictError, match="rows whose input has gone"):
        night({"b": [2]}, lambda row: {"square": "four"})
    assert night({"b": [2]}).load().to_list() == squared([1, 2])


def test_damaged_appended_rows_are_dropped_only_by_force(night, out):
    for name, n in zip("abc", (1, 2, 3), strict=True):
        night({name: [n]}, append=True)
    Path(out, read_manifest(open_folder(out)).files[0].name).unlink()
    with pytest.raises(DamageError, match="cannot be computed again"):
        night({"d": [4]})
    assert night({"d": [4]}, append=True, force=True).load().to_list() == squared([2, 3, 4])


def test_redo_and_plan_pass_over_appended_rows(night, tmp_path, out, log):
    night({"a": [1, 2]}, append=True)
    night({"b": [3, 4]})
    drain(log)
    assert redo(out, lambda row: row["n"] in (1, 4)) == 1
    assert plan(tmp_path / "inbox", squarer(log), out).calls == 1
    assert (night({"b": [3, 4]}).rows, drain(log)) == (4, [4])


def test_appended_rows_keep_their_features_and_the_media_that_left(tmp_path, out):
    from datasets import ClassLabel, Image

    features = {"image": Image(decode=False), "kind": ClassLabel(names=["cat", "dog"])}
    for kind in ("cat", "dog", "cat"):
        (image := tmp_path / f"{kind}.png").write_bytes(kind.encode())
        rows = [{"image": str(image), "kind": kind, "at": len(list(tmp_path.rglob("*.arrow")))}]
        map_direct(rows, None, out, append=True, features=features, workers=0)
        image.unlink()
    found = [(row["image"]["bytes"], row["kind"]) for row in load(out)]
    assert found == [(b"cat", 0), (b"dog", 1), (b"cat", 0)]


def test_splits_are_appended_each_on_its_own(out, log):
    for n in (0, 10):
        source = {"train": numbered([n, n + 1]), "test": numbered([n + 2])}
        map_direct(source, squarer(log), out, append=True, workers=0)
    assert {name: own["n"][:] for name, own in load(out).items()} == {
        "train": [0, 1, 10, 11],
        "test": [2, 12],
    }


def test_the_guard_counts_the_rows_that_went_and_its_advice_works(night, out):
    night({"a": range(4), "export": [10, 11]})
    files = {"b": range(4, 10), "export": [11, 12]}
    with pytest.raises(SourceError, match=r"4 of the 6.*append=True.*force=True"):
        night(files)
    assert night(files, append=True).load()["n"] == [0, 1, 2, 3, 10, *range(4, 10), 11, 12]
    assert sorted(night({"a": range(4), **files}).load()["n"]) == list(range(13))


def test_append_does_not_guess_at_a_changed_file_of_batches(night):
    night({"a": [1, 2]}, in_batches, batched=True)
    with pytest.raises(SourceError, match=r"a\.jsonl has changed since version 1"):
        night({"a": [2, 3]}, in_batches, batched=True, append=True)
    assert night({"b": [3]}, in_batches, batched=True, append=True).load()["n"] == [1, 2, 3]


@pytest.mark.parametrize("batched", [False, True])
def test_edited_and_moved_rows_have_not_gone(night, batched):
    options = {"transform": in_batches, "batched": True, "batch_size": 3} if batched else {}
    night({"a": range(20)}, **options)
    assert night({"a": range(20, 40)}, **options).rows == 20
    assert night({"b": range(20, 40)}, **options).rows == 20
    assert night({"c": range(33, 41), "d": range(20, 33)}, **options).rows == 21


def pipeline(power):
    def copies(row):
        return [{"copy": copy} for copy in range(row["n"] % 3)]

    def raised(batch):
        return {"value": [n**power for n in batch["n"]]}

    return [step(copies), step(raised, batched=True, batch_size=3), lambda row: {"done": True}]


@pytest.mark.parametrize("seed", range(6))
def test_any_nights_give_what_a_plain_loop_gives(night, out, seed):
    chance, files, power = random.Random(seed), {}, 2
    known, before = {}, Counter()  # By file, number and occurrence: the rows that were made of it.
    for _ in range(9):
        for _ in range(chance.randint(1, 3)):
            name, rows = chance.choice("abc"), chance.choices(range(9), k=chance.randint(1, 6))
            match chance.choice(["overwrite", "grow", "remove", "edit", "code"]) if files else "":
                case "remove":
                    files.pop(name, None)
                case "grow":
                    files[name] = [*files.get(name, []), *rows]
                case "edit" if name in files:
                    files[name][chance.randrange(len(files[name]))] = rows[0]
                case "code":
                    power += 1
                case _:
                    files[name] = rows
        if not (files or known):
            continue
        for name, numbers in sorted(files.items()):
            for at, n in enumerate(numbers):
                known.pop(key := (name, n, numbers[:at].count(n)), None)
                known[key] = [
                    {"n": n, "copy": copy, "value": n**power, "done": True} for copy in range(n % 3)
                ]
        size = chance.choice([None, 2, 5])
        result = night(files, pipeline(power), append=True, chunk_size=size)
        expected = [row for rows in known.values() for row in rows]
        assert load(out).to_list() == expected
        now = Counter(json.dumps(row, sort_keys=True) for row in expected)
        if result.published:
            changes = {"added": Counter(), "removed": Counter()}
            for row in diff(out):
                changes[row.pop("change")][json.dumps(row, sort_keys=True)] += 1
            assert changes == {"added": now - before, "removed": before - now}
        before = now


def draw(row):
    return {"sample": secrets.randbits(60), "topic": row["n"]}


def draw_many(batch):
    return {"second": [secrets.randbits(60) for _ in batch["topic"]]}


def keep_half(row):
    return [{}] if row["sample"] % 2 else []


@pytest.mark.parametrize("first_appends", [False, True])
def test_the_same_rows_each_night_are_new_samples_and_a_file_put_back_is_free(
    night, out, first_appends
):
    steps = [step(draw), step(keep_half), step(draw_many, batched=True, independent=True)]
    for day in range(4):
        result = night({day: [1] * 20}, steps, append=first_appends or day > 0, keep_versions=1)
        assert result.steps["draw"].calls == 20  # Nor does it get the samples that were dropped.
    rows = load(out).to_list()
    assert len({row["sample"] for row in rows}) == len({row["second"] for row in rows}) == len(rows)
    assert night({0: [1] * 20}, steps).calls == 0
    assert sorted(load(out).to_list(), key=str) == sorted(rows, key=str)


@pytest.mark.parametrize("seed", range(8))
def test_over_any_nights_each_source_row_is_called_once_and_keeps_its_sample(night, out, seed):
    chance, files, seen, samples = random.Random(seed), {"a": [0]}, set(), set()
    for _ in range(10):
        today = {name: files[name] for name in files if chance.random() < 0.5}
        today[chance.choice("abcd")] = chance.choices(range(2), k=chance.randint(1, 4))
        files |= today
        rows = {(f, n, own[:at].count(n)) for f, own in today.items() for at, n in enumerate(own)}
        size = chance.choice([None, 2])
        result = night(today, draw, append=True, chunk_size=size, keep_versions=1)
        assert result.calls == len(rows - seen)
        seen |= rows
        assert samples <= (samples := set(load(out)["sample"]))
        assert len(samples) == len(seen) == result.rows


def test_rows_that_stay_in_the_input_keep_their_results_behind_a_batch_that_regroups(night):
    def odd(batch):
        return {"n": [n for n in batch["n"] if n % 2]}

    steps = [step(odd, batched=True), step(draw)]
    night({"export": range(10)}, steps, append=True)
    assert night({"export": range(1, 10)}, steps).steps["draw"].calls == 0


def test_redo_leaves_the_results_of_equal_rows_that_have_gone(night, out):
    night({"a": [1]}, draw, append=True)
    night({"b": [1]}, draw)
    assert (redo(out, lambda row: True), night({"b": [1]}, draw).calls) == (1, 1)
    assert night({"a": [1]}, draw).calls == 0


def test_claims_go_with_their_results(night, out):
    for day in range(4):
        night({day: range(5)}, draw, append=True, keep_versions=1, keep_results=0)
    (claims,) = read_cache(open_folder(out), CLAIMS, dict[str, bytes]).values()
    assert len(claims) == 5 * CLAIM.itemsize


@pytest.mark.parametrize("name", ["rows.jsonl", "note.txt"])
def test_a_list_of_files_that_comes_to_span_more_folders_repeats_no_row(tmp_path, out, name):
    def months():
        files = sorted(tmp_path.glob("inbox/*/*"))
        result = map_direct(files, lambda row: {}, out, append=True, workers=0)
        return [text.count("feb") for text in result.load()["text"]]

    for number, month in enumerate(["jan", "feb"]):
        write_jsonl(tmp_path / f"inbox/{number}/{name}", [{"text": month}])
        assert months() == [0, 1][: number + 1]
    shutil.rmtree(tmp_path / "inbox/0")
    assert months() == [0, 1]


def test_renamed_documents_have_not_gone(tmp_path, out):
    (folder := tmp_path / "docs").mkdir()
    for n in range(4):
        (folder / f"{n}.txt").write_text(f"text {n}")

    def job():
        return map_direct(folder, lambda row: {"size": len(row["text"])}, out, workers=0)

    job()
    for n in range(4):
        (folder / f"{n}.txt").rename(folder / f"note-{n}.txt")
    assert (job().calls, load(out)["path"][0]) == (0, "note-0.txt")
    for n in range(3):
        (folder / f"note-{n}.txt").unlink()
    with pytest.raises(SourceError, match="3 of the 4"):
        job()


def test_remove_columns_reaches_the_rows_whose_input_has_gone(night, out):
    night({"a": [1]}, append=True)
    night({"b": [2]})
    night({"c": [3]}, remove_columns=["n"])
    assert load(out).to_list() == [{"square": 1}, {"square": 4}, {"square": 9}]


def test_a_night_without_results_takes_no_column_from_earlier_rows(night, out):
    def rewrite(row):
        return [{"n": -row["n"], "kept": True}] if row["n"] != 2 else []

    for name, number in zip("abc", (1, 2, 3), strict=True):
        night({name: [number]}, rewrite, append=True, remove_columns=["n"])
    assert load(out)["n"] == [-1, -3]


def test_listed_files_of_one_name_in_several_folders_are_several_files(tmp_path, out):
    def job(*folders):
        for folder in folders:
            write_jsonl(tmp_path / folder / "sales.jsonl", [{"item": "tea"}])
        files = [tmp_path / folder / "sales.jsonl" for folder in folders]
        return map_direct(files, lambda row: {}, out, append=True, workers=0).rows

    assert [job("north", "south"), job("south", "east"), job("east")] == [2, 3, 3]

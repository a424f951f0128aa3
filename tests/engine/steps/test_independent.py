"""A batch function whose rows do not depend on each other is stored, and fails, by row."""

import io
import random

import pytest
from jobs import drain, note, noted, numbered, squared
from PIL import Image

from prefect_chunks import load_errors, map_direct
from prefect_chunks.storage.errors import RunFailedError

INDEPENDENT = {"batched": True, "independent": True, "workers": 0}


def squarer(log):
    def square(batch):
        note(log, batch["n"])
        return {"square": [n**2 for n in batch["n"]]}

    return square


def test_deleting_a_row_or_changing_the_batch_size_costs_nothing(out, log):
    numbers = list(range(100))

    def cost(size):
        result = map_direct(numbered(numbers), squarer(log), out, batch_size=size, **INDEPENDENT)
        batches = drain(log)
        assert result.load().to_list() == squared(numbers)
        assert max(map(len, batches), default=0) <= size
        assert result.calls == sum(map(len, batches))
        return result.calls

    assert cost(8) == 100
    del numbers[3]
    assert (cost(8), cost(5)) == (0, 0)
    numbers += [100, 101]
    random.Random(0).shuffle(numbers)
    assert cost(16) == 2


def test_misses_of_similar_size_are_batched_together(out, log):
    def lengths(batch):
        note(log, sorted(map(len, batch["text"])))
        return {"length": list(map(len, batch["text"]))}

    sizes = random.Random(0).sample(range(50, 2050, 50), 40)
    rows = [{"text": "x" * size} for size in sizes]
    result = map_direct(rows, lengths, out, batch_size=10, chunk_size=40, **INDEPENDENT)
    assert result.load()["length"][:] == sizes
    assert drain(log) == [list(range(start, start + 500, 50)) for start in (50, 550, 1050, 1550)]


@pytest.mark.parametrize("concurrency", [None, 3])
def test_one_corrupt_image_fails_one_row_and_is_the_one_named(tmp_path, out, concurrency):
    for n in range(12):
        Image.new("L", (n + 1, 1)).save(tmp_path / f"{n}.png")
    (tmp_path / "7.png").write_bytes(b"no image")

    def widths(batch):
        return {"width": [Image.open(io.BytesIO(data)).width for data in batch["bytes"]]}

    options = {"batch_size": 6, "chunk_size": 12, "format": "bytes", "concurrency": concurrency}
    job = tmp_path / "*.png", widths, out
    with pytest.raises(
        RunFailedError, match=r"chunk 0 failed at \S*/7\.png: UnidentifiedImageError"
    ):
        map_direct(*job, **options, **INDEPENDENT)
    result = map_direct(*job, max_errors=1, **options, **INDEPENDENT)
    assert result.load()["width"][:] == [n + 1 for n in range(12) if n != 7]
    assert [place.rpartition("/")[2] for place in load_errors(out)["place"]] == ["7.png"]
    assert map_direct(*job, max_errors=1, **options, **INDEPENDENT).calls == 1


@pytest.mark.parametrize("change", [lambda n: n[1:], lambda n: n * 2])
def test_another_number_of_rows_is_an_error_whatever_max_errors_says(out, log, change):
    def wrong(batch):
        note(log, 0)
        return {"n": change(batch["n"])}

    with pytest.raises(RunFailedError, match=r"returned \d rows for 4, but independent=True"):
        map_direct(numbered(range(40)), wrong, out, batch_size=4, max_errors=99, **INDEPENDENT)
    assert len(noted(log)) == 1


def test_a_batch_job_that_is_about_to_repeat_rows_names_independent(out, log, caplog):
    def says_so(numbers, size=4):
        caplog.clear()
        map_direct(numbered(numbers), squarer(log), out, batched=True, batch_size=size, workers=0)
        return "independent=True" in caplog.text

    assert not says_so(range(20))
    assert not says_so(range(24))
    assert says_so(range(1, 24))
    assert says_so(range(1, 24), size=5)
    assert not says_so(range(100, 124), size=5)


def titled(batch):
    return {"label": [title if isinstance(title, str) else "none" for title in batch["title"]]}


@pytest.mark.parametrize("batch_format", ["dict", "pandas"])
@pytest.mark.parametrize("chunk_size", [1, 3, 100])
def test_a_row_that_lacks_a_key_gets_none_in_whatever_batch_it_is(out, chunk_size, batch_format):
    rows = [{"n": n, "title": "T"} if n == 5 else {"n": n} for n in range(8)]
    options = {"chunk_size": chunk_size, "batch_format": batch_format, **INDEPENDENT}
    for count in (7, 8):
        labels = map_direct(rows[:count], titled, out, **options).load()["label"]
        assert labels == [row.get("title", "none") for row in rows[:count]]


def test_a_column_that_no_row_has_stays_an_error(out):
    with pytest.raises(RunFailedError, match="KeyError: 'title'"):
        map_direct(numbered(range(8)), titled, out, chunk_size=3, **INDEPENDENT)

"""Features follow the values, and an output holds its media's bytes."""

import os
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from PIL import Image

from prefect_chunks import load, map_direct, step
from prefect_chunks.cli import main
from prefect_chunks.storage import embedding
from prefect_chunks.storage.errors import SourceError

LABELS = datasets.ClassLabel(names=["a", "b", "c"])


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(source, transform=None, output="out", **options):
    return map_direct(source, transform, output, workers=0, **options)


def grey(shade):
    return Image.new("L", (2, 2), shade)


def shade_of(image):
    return image.getpixel((0, 0))


def draw(row):
    n = row["index"]
    inside = {"picture": grey(n), "note": "odd" if n % 2 else None}
    return {"one": grey(n) if n else None, "many": [grey(n)] * n, "inside": inside}


def draw_batch(batch):
    return [draw({"index": n}) for n in batch["index"]]


def look(row):
    return {"seen": [shade_of(i) for i in [*row["many"], row["inside"]["picture"]]]}


@pytest.mark.parametrize("chunk_size", [1, 3])
@pytest.mark.parametrize(
    "steps",
    [
        [draw, look],
        [step(draw), step(look)],
        [step(draw_batch, batched=True, batch_size=2), look],
        [step(draw_batch, batched=True, independent=True), look],
    ],
    ids=["chain", "rows", "batches", "independent"],
)
def test_returned_images_are_images_in_later_steps_and_in_the_output(steps, chunk_size):
    for limit in (3, None):
        made = run(range(3), steps, chunk_size=chunk_size, limit=limit).load()
        assert made.features["one"] == datasets.Image()
        assert made.features["many"] == datasets.List(datasets.Image())
        assert list(made["seen"]) == [[0], [1, 1], [2, 2, 2]]
        assert (made[0]["one"], shade_of(made[2]["one"])) == (None, 2)
        assert shade_of(made[1]["inside"]["picture"]) == 1
    assert datasets.load_from_disk("out").features == made.features


def typed(feature, values):
    return datasets.Dataset.from_dict({"x": values}, datasets.Features({"x": feature}))


INT, LIST = datasets.Value("int64"), datasets.List
GRID = datasets.Array2D((1, 2), "int64")


@pytest.mark.parametrize("chunk_size", [1, 2])
@pytest.mark.parametrize("later", [[], [step(lambda row: {"more": 1})]], ids=["last", "earlier"])
@pytest.mark.parametrize(
    ("feature", "before", "after", "wanted"),
    [
        (LABELS, [0, 1], [2, -1], LABELS),
        (LABELS, [0, 1], [2, 3], INT),
        (LABELS, [0, 1], [2, 0.5], datasets.Value("float64")),
        (LIST(LABELS), [[0], [1]], [[1], [0, 9]], LIST(INT)),
        ({"tag": LABELS}, [{"tag": 0}, {"tag": 1}], [{"tag": -2}, {"tag": 1}], {"tag": INT}),
        (GRID, [[[0, 0]], [[1, 1]]], [[[5, 6]], [[7, 8]]], GRID),
        (GRID, [[[0, 0]], [[1, 1]]], [[[5, 6]], [[7], [8]]], LIST(LIST(INT))),
    ],
)
def test_a_replaced_column_keeps_its_feature_only_if_every_value_fits(
    feature, before, after, wanted, later, chunk_size
):
    replace = step(lambda row, at: {"x": after[at]}, with_indices=True)
    made = run(typed(feature, before), [replace, *later], chunk_size=chunk_size).load()
    assert (made.features["x"], list(made["x"])) == (wanted, after)


def test_reused_labels_follow_the_classes_that_the_input_has_now():
    renamed, fewer = (datasets.ClassLabel(names=list(names)) for names in ("xyz", "xy"))
    calls = 0
    for feature, wanted in [
        (LABELS, LABELS),
        (renamed, renamed),
        (INT, INT),
        (LABELS, LABELS),
        (fewer, INT),
    ]:
        result = run(typed(feature, [0, 1]), lambda row: {"x": row["x"] + 1})
        assert result.load().features["x"] == wanted
        calls += result.calls
    assert calls == 2


def test_an_image_replaces_a_column_of_other_media_and_passes_through_a_frame():
    sound = datasets.Dataset(
        pa.table({"x": [{"bytes": b"RIFF", "path": "a.wav"}]}),
        datasets.DatasetInfo(features=datasets.Features({"x": datasets.Audio(decode=False)})),
    )
    assert run(sound, lambda row: {"x": grey(3)}).load().features["x"] == datasets.Image()
    framed = step(lambda frame: frame.assign(y=[grey(4)]), batched=True, batch_format="pandas")
    made = run(range(1), [framed, lambda row: {"z": shade_of(row["y"])}], "framed").load()
    assert (made.features["y"], made[0]["z"]) == (datasets.Image(), 4)


def test_an_arrow_batch_does_not_carry_classes_over_to_other_numbers():
    def shift(table):
        return table.set_column(0, table.field("x"), pa.array([7, 8]))

    made = run(typed(LABELS, [0, 1]), shift, batched=True, batch_format="arrow").load()
    assert made.features["x"] == INT


def pictures(*shades):
    for number, shade in enumerate(shades):
        grey(shade).save(f"{number}.png")
    return [os.path.abspath(f"{number}.png") for number in range(len(shades))]


def by_path(paths):
    features = {"n": INT, "x": datasets.Image(), "deep": {"all": LIST(datasets.Image())}}
    columns = {"n": range(len(paths)), "x": paths, "deep": [{"all": [path]} for path in paths]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize("section_bytes", [1, 1 << 20])
def test_an_output_and_its_export_hold_what_save_to_disk_would_embed(monkeypatch, section_bytes):
    monkeypatch.setattr(embedding, "_SECTION_BYTES", section_bytes)
    source = by_path(paths := pictures(10, 20, 30))
    source.save_to_disk("theirs")
    run(source, chunk_size=3)
    assert not main(["export", "out", "a.parquet"])
    for path in paths:
        os.remove(path)
    exported = datasets.Dataset.from_parquet("a.parquet", cache_dir="cache")
    for ours in (load("out"), datasets.load_from_disk("out"), exported):
        assert ours.data.to_pylist() == datasets.load_from_disk("theirs").data.to_pylist()
        assert [shade_of(row["x"]) for row in ours] == [10, 20, 30]
    assert not main(["verify", "out"])


@pytest.mark.parametrize("settled", [0, 10**12], ids=["by stamp", "by content"])
@pytest.mark.parametrize("kind", ["Dataset", "Parquet", "features"])
def test_a_replaced_picture_is_published_without_a_call(monkeypatch, kind, settled):
    monkeypatch.setattr(embedding, "_SETTLED_NS", settled)
    source, options = by_path(paths := pictures(10, 20)), {}
    if kind == "Parquet":
        pa.parquet.write_table(source.data.table, source := "in.parquet")
    elif kind == "features":
        source = [{"n": n, "x": path} for n, path in enumerate(paths)]
        options = {"features": {"x": datasets.Image()}}

    def again():
        result = run(source, lambda row: {"m": row["n"]}, **options)
        return result.calls, result.published, [shade_of(row["x"]) for row in result.load()]

    assert again() == (2, True, [10, 20])
    assert again() == (0, False, [10, 20])
    Image.new("L", (40, 40), 99).save(paths[1])
    assert again() == (0, True, [10, 99])
    assert shade_of(load("out", 1)[1]["x"]) == 20


def test_a_missing_picture_is_named_and_costs_no_call():
    source = by_path(paths := pictures(10, 20))
    Path(paths[1]).rename("away")
    steps = [lambda row: {"m": row["n"]}]
    with pytest.raises(SourceError, match=r"Column 'x' names the file .*1\.png"):
        run(source, steps)
    Path("away").rename(paths[1])
    assert run(source, steps).calls == 0

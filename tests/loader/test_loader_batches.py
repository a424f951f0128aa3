"""The values and the form of batches."""

import datetime as dt
import json
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefect_chunks import Loader
from prefect_chunks.loader.gather import Rows
from prefect_chunks.storage.errors import UsageError

LEAVES = [
    (pa.bool_(), st.booleans()),
    (pa.int8(), st.integers(-128, 127)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float32(), st.floats(width=32, allow_nan=False)),
    (pa.string(), st.text(max_size=5)),
    (pa.large_binary(), st.binary(max_size=5)),
    (pa.date32(), st.dates()),
    (pa.decimal128(9, 0), st.integers(-99, 99).map(Decimal)),
    (pa.null(), st.none()),
]


@st.composite
def kinds(draw, depth=3):
    """An Arrow type and a strategy for its values."""
    form = draw(st.sampled_from(["leaf", "list", "large", "equal", "fixed", "struct"]))
    if form == "leaf" or not depth:
        kind, values = draw(st.sampled_from(LEAVES))
    elif form == "struct":
        (a, first), (b, second) = draw(kinds(depth - 1)), draw(kinds(depth - 1))
        kind, values = pa.struct({"a": a, "b": b}), st.fixed_dictionaries({"a": first, "b": second})
    else:
        item, items = draw(kinds(depth - 1))
        size = draw(st.integers(int(form == "fixed"), 3))
        kind = {"large": pa.large_list(item), "fixed": pa.list_(item, size)}.get(
            form, pa.list_(item)
        )
        values = st.lists(items, min_size=size * (form in ("equal", "fixed")), max_size=size)
    return kind, values | st.none() if draw(st.integers(0, 3)) == 0 else values


def plain(value):
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(kinds(), st.data())
def test_rows_of_any_type_in_any_chunks_equal_a_plain_loop(typed, data):
    kind, values = typed
    chunks = [
        pa.array(chunk, kind)[data.draw(st.integers(0, len(chunk) - 1)) :]
        for chunk in data.draw(
            st.lists(st.lists(values, min_size=1, max_size=10), min_size=1, max_size=3)
        )
    ]
    table = pa.table({"x": pa.chunked_array(chunks)})
    expected = table["x"].to_pylist()
    wanted = data.draw(st.lists(st.integers(0, len(table) - 1)))
    (taken,) = Rows([table], table.schema).take(np.array(wanted, np.int64))
    taken.validate(full=True)
    assert (taken.type, taken.to_pylist()) == (kind, [expected[row] for row in wanted])
    assert [row for batch in Loader(table, 3) for row in plain(batch["x"])] == expected


def test_rows_are_found_among_very_many_chunks_of_unequal_size():
    ends = np.cumsum([400_000, *np.random.default_rng(0).integers(0, 4, 3000), 100_000])
    table = pa.table({"x": pa.chunked_array(np.split(np.arange(ends[-1]), ends[:-1]))})
    wanted = np.random.default_rng(1).permutation(len(table))
    assert np.array_equal(Rows([table], table.schema).take(wanted)[0], wanted)


SHAPES = [
    [(2, 1), (2, 3), (2, 0), (2, 3)],
    [(1, 2), (3, 2), (2, 2)],
    [(1, 4), (3, 2), (2, 2)],
    [(2, 5, 3), (4, 1, 3), (1, 1, 3)],
    [(3, 2, 5), (3, 4, 1), (3, 1, 1)],
    [(1, 2, 3, 4), (4, 3, 2, 1), (2, 2, 2, 2)],
]


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("kind", ["float32", "bool"])
@pytest.mark.parametrize("form", ["numpy", "pandas", pytest.param("torch", marks=pytest.mark.slow)])
def test_arrays_of_unequal_shapes_come_as_arrays(shapes, kind, form):
    arrays = [np.random.default_rng(0).integers(0, 3, shape).astype(kind) for shape in shapes * 5]
    rows = [{"id": id, "x": array} for id, array in enumerate(arrays)]
    batches = list(Loader(rows, 2, shuffle=True, batch_format=form))
    assert sum(len(batch["x"]) for batch in batches) == len(rows)
    for batch in batches:
        for id, row in zip(batch["id"], batch["x"], strict=True):
            assert type(row).__name__ == ("Tensor" if form == "torch" else "ndarray")
            np.testing.assert_array_equal(row, arrays[id], strict=True)


@pytest.mark.parametrize("odd", [[[[1], [2, 3]]], [[[1]], [[2, 3]]], [[[1]], [[2], [3]]], [[None]]])
def test_one_row_that_no_array_can_hold_keeps_the_whole_column_as_lists(odd):
    values = [[[[1, 2]]], [[[3], [4]]], odd]
    assert [batch["x"] for batch in Loader(pa.table({"x": values}), 1)] == [[v] for v in values]


def test_long_rows_come_whole():
    values = np.random.default_rng(0).random((5, 10_000))
    table = pa.table({"id": range(5), "x": list(values)})
    for batch in Loader(table, 2, shuffle=True):
        assert np.array_equal(batch["x"], values[batch["id"]])


ROWS = [
    {
        "id": i,
        "flag": i % 2 == 0,
        "pair": [i, i + 0.5],
        "grid": [[i, 1, 2], [3, 4, 5]],
        "tokens": [7] * (2 if i < 4 else 3),
        "text": f"é{i}",
        "gap": None if i == 4 else 2**60 + i,
        "when": dt.datetime(2020, 1, 1 + i),
        "meta": {"k": i},
        "mixed": "x" if i == 4 else i,
    }
    for i in range(5)
]


def test_a_column_has_the_same_form_in_every_batch_even_an_empty_one():
    loaders = [Loader(ROWS, 2, rank=rank, world_size=2) for rank in range(2)]
    batches = [batch for loader in loaders for batch in loader]
    assert [len(batch["id"]) for batch in batches] == [2, 1, 2, 0]
    for batch in batches:
        count = len(batch["id"])
        assert {k: (str(v.dtype), v.shape) for k, v in batch.items() if type(v) is not list} == {
            "id": ("int64", (count,)),
            "flag": ("bool", (count,)),
            "pair": ("float64", (count, 2)),
            "grid": ("int64", (count, 2, 3)),
        }
        assert all(isinstance(row, np.ndarray) for row in batch["tokens"])
        assert {name: plain(values) for name, values in batch.items()} == {
            name: [ROWS[i][name] for i in batch["id"]] for name in ROWS[0]
        }


@pytest.mark.parametrize("last_batch", ["keep", "pad"])
def test_pandas_and_arrow_batches_hold_the_same_rows_and_types(last_batch):
    def batches(batch_format):
        options = {"last_batch": last_batch, "batch_format": batch_format, "world_size": 2}
        return [b for rank in range(2) for b in Loader(ROWS, 2, True, rank=rank, **options)]

    frames, tables = batches("pandas"), batches("arrow")
    for batch, frame, table in zip(batches("numpy"), frames, tables, strict=True):
        expected = {name: plain(values) for name, values in batch.items()}
        assert {
            name: plain(frame[name].to_numpy(object, na_value=None).tolist()) for name in frame
        } == expected
        assert table.to_pydict() == expected | {"mixed": list(map(json.dumps, batch["mixed"]))}
        assert list(frame.index) == list(range(len(table)))
        assert (list(frame.dtypes), table.schema) == (list(frames[0].dtypes), tables[0].schema)


def test_changing_a_batch_changes_no_later_one():
    loader = Loader(ROWS, 1, columns=["pair", "tokens", "id"])
    for _ in range(2):
        for batch, row in zip(loader, ROWS, strict=True):
            assert [
                plain(values[0]) for values in batch.values() if type(values[0]) is np.ndarray
            ] == [
                row["pair"],
                row["tokens"],
            ]
            for values in (batch["pair"], batch["tokens"][0], batch["id"]):
                values *= 0


def test_columns_chooses_and_orders_and_transform_has_the_last_word():
    assert list(next(iter(Loader(ROWS, 5, columns=["text", "id"])))) == ["text", "id"]
    assert list(Loader(ROWS, 3, columns="id", transform=lambda b: int(b["id"].sum()))) == [3, 7]


def test_the_padding_mask_never_replaces_a_column():
    with pytest.raises(UsageError, match="_padding"):
        list(Loader([{"_padding": 1}], 2, last_batch="pad"))


def test_an_arrow_batch_is_pickled_without_its_neighbours():
    batches = list(Loader(range(10_000), 10, batch_format="arrow"))
    assert len(pickle.dumps(batches[-1])) == len(pickle.dumps(batches[0]))


def test_a_dataset_keeps_its_features_and_its_selected_order():
    import datasets

    features = datasets.Features(
        {"image": datasets.Array2D((2, 2), "uint8"), "label": datasets.ClassLabel(names=["a", "b"])}
    )
    images = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    dataset = datasets.Dataset.from_dict({"image": images, "label": [0, 1, 1, 0]}, features)
    for source, order in ((dataset, [0, 1, 2, 3]), (dataset.select([3, 0, 2, 1]), [3, 0, 2, 1])):
        (batch,) = pickle.loads(pickle.dumps(Loader(source, 4)))
        assert (batch["image"].dtype, batch["image"].tolist()) == ("uint8", images[order].tolist())
        (table,) = Loader(source, 4, batch_format="arrow")
        assert datasets.Dataset(table).features == features

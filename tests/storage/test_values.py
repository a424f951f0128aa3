"""Python values and Arrow tables come out as they went in, or the column is named in an error."""

import dataclasses
import datetime as dt
import enum
import math
import socket
from collections import UserString
from decimal import Decimal
from types import SimpleNamespace

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import QUICK, json_rows, same

from prefect_chunks.sources.records import Columns
from prefect_chunks.storage.columns.arrays import JSON, table_from_rows, to_column
from prefect_chunks.storage.columns.plain import plain
from prefect_chunks.storage.columns.tables import as_table, concat, take, to_python, to_rows, typed
from prefect_chunks.storage.errors import InexactError

UTC, LIMA = dt.UTC, dt.timezone(dt.timedelta(hours=-5))


def stored(values):
    _, array = to_column("x", values)
    array.validate(full=True)
    return to_python(array)


@QUICK
@given(json_rows())
def test_any_json_rows_survive_a_table(rows):
    assert same(to_rows(table_from_rows(rows)), rows)


@pytest.mark.parametrize(
    "values",
    [
        [9007199254740993, None],
        [2**63 + 1, 0],
        [2**63 + 1, -1],
        [10**40, 1],
        [9007199254740993, 0.5],
        [1.5, True],
        [1, True],
        ["a", {"b": 1}, [2]],
        [{}, None, {}],
        [[], None, [[]]],
        [b"\xff\x00", None],
        [Decimal("1.10"), Decimal("-123456789.000000001")],
        [Decimal("1.5"), 2**70],
        [Decimal("1E+30"), Decimal("1E-30")],
        [dt.date(1, 1, 1), dt.date(9999, 12, 31)],
        [dt.datetime(1, 1, 1, 0, 0, 0, 1), dt.datetime.max],
        [dt.datetime(2023, 5, 6, 7, tzinfo=LIMA), dt.datetime(2023, 5, 6, 7, tzinfo=UTC)],
        [pd.Timestamp("2023-05-06 07:08:09.123456789"), dt.datetime(2023, 1, 1), None],
        [pd.Timedelta(nanoseconds=1), dt.timedelta(days=3)],
        [dt.time(1, 2, 3, 4)],
        [math.inf, -math.inf, 5e-324],
        [{str(key): key for key in range(1500)}],
    ],
    ids=lambda values: repr(values)[:50],
)
def test_awkward_values_stay_exact(values):
    back = stored(values)
    assert back == values
    assert [type(v) is bool for v in back] == [type(v) is bool for v in values]


@pytest.mark.parametrize("count", [1, 14, 15, 16, 2**16 - 2, 2**16 - 1])
@pytest.mark.parametrize("number", [0, -32, 127, 203, 50_000, -0.0, 0.1])
def test_many_numbers_keep_their_type_and_hide_no_last_value_of_another(number, count):
    _, array = to_column("x", [number] * (count + 1))
    assert array.type == (pa.int64() if type(number) is int else pa.float64())
    assert repr(set(array.to_pylist())) == repr({number})
    late = [None, True, "", [], {}, "12345678", 2**31, 2**62, 2**63, -33, 1.5, math.inf]
    for value in late if count < 100 else late[:2]:
        back = stored([number] * count + [value])
        assert back == [number] * count + [value]
        assert (back[-1] is True) == (value is True)


def test_tuples_are_stored_as_lists():
    offsets = [[(0, 3), (4, 9)], [], None, [(1,), None, ()]]
    assert stored(offsets) == [[[0, 3], [4, 9]], [], None, [[1], None, []]]
    assert stored([(1, "a"), (2, "b")]) == [[1, "a"], [2, "b"]]


@pytest.mark.parametrize("kind", [bytearray, memoryview])
def test_a_column_given_as_a_buffer_holds_its_bytes(kind):
    assert to_column("x", kind(bytes([0, 255] * 200)))[1].to_pylist() == [0, 255] * 200


@pytest.mark.parametrize("first", [0, 50_000])
def test_an_enum_after_integers_is_stored_as_its_value(first):
    class Level(int, enum.Enum):
        HIGH = 6

    Level.HIGH._value_ = 600
    assert stored([first, Level.HIGH]) == [first, 600]


@pytest.mark.parametrize(
    "values",
    [
        ["text", b"bytes"],
        [dt.date(2023, 5, 6), dt.datetime(2023, 5, 6, 7)],
        [dt.datetime(2023, 5, 6), dt.datetime(2023, 5, 6, tzinfo=UTC)],
        [pd.Timestamp("2023-05-06"), "yesterday"],
        [dt.time(1, tzinfo=UTC)],
        [dt.timedelta.max],
        [Decimal("0.1"), 0.1],
        [Decimal("NaN"), Decimal(1)],
        [Decimal("1E+100"), Decimal("1E-100")],
        [{1: "a"}],
        [{1, 2}],
        [1j],
        [np.array([1j])],
        [np.longdouble(1) / 3],
        ["\ud800"],
        [object()],
    ],
    ids=lambda values: ascii(values).partition(" at 0x")[0][:24],
)
def test_a_value_that_cannot_be_kept_names_its_column(values):
    with pytest.raises(InexactError, match="Column 'x'") as caught:
        to_column("x", values)
    assert "recursion" not in str(caught.value)


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(InexactError, match="Column 'x'"):
        to_column("x", [loop])


def test_arrays_may_differ_in_shape_and_type_by_row():
    arrays = [
        np.ones((2, 3), np.float32) / 3,
        np.zeros((0, 3), np.float32),
        np.full((1, 5), 0.1),
        np.arange(4).reshape(2, 2),
        np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
    ]
    assert stored([*arrays, None]) == [*(array.tolist() for array in arrays), None]
    assert to_column("x", arrays[:2])[1].type == pa.list_(pa.list_(pa.float32()))


def test_arrays_of_every_rank_may_share_a_column():
    arrays = [np.array(1.5), np.array([2.5]), np.array([[3.5]])]
    assert stored(arrays) == stored(arrays[::-1])[::-1] == [1.5, [2.5], [[3.5]]]
    assert stored([[1.5], np.array(2.5)]) == [[1.5], 2.5]


def test_numpy_scalars_keep_their_values():
    assert stored([np.uint64(2**64 - 1), np.int8(-1)]) == [2**64 - 1, -1]
    assert stored([np.float32(0.1), 0.1]) == [float(np.float32(0.1)), 0.1]
    assert stored([np.float16(0.5), None]) == [0.5, None]
    assert stored([np.bool_(True), np.str_("a")]) == [True, "a"]
    assert stored([np.timedelta64(5, "s")]) == [dt.timedelta(seconds=5)]
    assert stored([np.datetime64("2023-05-06T07:08")]) == [dt.datetime(2023, 5, 6, 7, 8)]
    assert stored([np.datetime64("2023-05-06")]) == [dt.date(2023, 5, 6)]


def test_masked_values_become_nulls():
    masked = np.ma.masked_array([1, 2], [False, True])
    assert stored(masked) == stored([masked])[0] == [1, None]


def test_a_reused_buffer_does_not_change_what_was_stored():
    buffer = np.zeros((2, 2))
    _, array = to_column("x", buffer)
    buffer += 1
    assert array.to_pylist() == [[0, 0], [0, 0]]


@pytest.mark.slow
def test_tensors_keep_their_values():
    import torch

    tensors = [torch.ones(2, 2, requires_grad=True) / 3, torch.ones(1, 3, dtype=torch.bfloat16) / 3]
    assert stored(tensors) == [tensor.tolist() for tensor in tensors]
    assert stored(tensors[0]) == tensors[0].tolist()
    assert stored([torch.tensor(7)]) == [7]


def test_dataclasses_and_models_become_objects_with_the_keys_of_every_row():
    class Kind(enum.Enum):
        A = "a"

    @dataclasses.dataclass
    class Span:
        start: int
        kind: Kind

    class Answer(pydantic.BaseModel):
        text: str
        scores: tuple[float, ...]

    values = [Span(1, Kind.A), Answer(text="t", scores=(0.5,)), {"inner": Span(2, Kind.A)}]
    expected = [
        {"start": 1, "kind": "a"},
        {"text": "t", "scores": [0.5]},
        {"inner": {"start": 2, "kind": "a"}},
    ]
    assert same(stored(values), expected)


def test_nesting_beyond_what_arrow_files_hold_is_kept():
    value = 1
    for _ in range(100):
        value = {"a": [value]}
    table = table_from_rows([{"x": value}])
    assert pa.ipc.read_schema(table.schema.serialize()) == table.schema
    assert to_rows(table) == [{"x": value}]


def test_a_data_frame_keeps_its_values_and_its_named_index():
    frame = pd.DataFrame(
        {
            "big": pd.array([9007199254740993, None], "Int64"),
            "mixed": ["a", {"b": 1}],
            "label": pd.Categorical(["u", None]),
        },
        index=pd.Index([5, 6], name="id"),
    )
    assert to_rows(as_table(frame)) == [
        {"id": 5, "big": 9007199254740993, "mixed": "a", "label": "u"},
        {"id": 6, "big": None, "mixed": {"b": 1}, "label": None},
    ]


def nullable(values):
    return st.none() | values


NUMBER = nullable(st.integers(0, 9))
WORD = nullable(st.text("ab", max_size=2))
ARROW_COLUMNS = {
    "flag": (pa.bool_(), st.booleans()),
    "view": (pa.string_view(), WORD),
    "coded": (pa.dictionary(pa.int8(), pa.string()), WORD),
    "pair": (pa.list_(pa.int32(), 2), st.lists(NUMBER, min_size=2, max_size=2)),
    "coded_pair": (pa.list_(pa.string_view(), 2), st.lists(WORD, min_size=2, max_size=2)),
    "window": (pa.list_view(pa.int64()), st.lists(NUMBER, max_size=3)),
    "nothing": (pa.list_(pa.null()), st.lists(st.none(), max_size=2)),
    "fixed": (pa.binary(2), st.binary(min_size=2, max_size=2)),
    "map": (
        pa.map_(pa.string(), pa.list_(pa.int8())),
        st.dictionaries(st.text("ab"), nullable(st.lists(NUMBER, max_size=2)), max_size=2),
    ),
    "nested": (
        pa.struct({"a": pa.string_view(), "b": pa.large_list(pa.struct({"c": pa.int64()}))}),
        st.fixed_dictionaries(
            {"a": WORD, "b": nullable(st.lists(nullable(st.fixed_dictionaries({"c": NUMBER}))))}
        ),
    ),
}
ARROW_SCHEMA = pa.schema({name: kind for name, (kind, _) in ARROW_COLUMNS.items()})
ARROW_ROWS = st.lists(
    st.fixed_dictionaries({name: nullable(values) for name, (_, values) in ARROW_COLUMNS.items()}),
    max_size=12,
)


@QUICK
@given(ARROW_ROWS, st.integers(0, 9))
def test_any_slice_of_a_typed_table_keeps_its_values(rows, start):
    table = typed(pa.Table.from_pylist(rows, ARROW_SCHEMA).slice(start))
    table.validate(full=True)
    for row in rows:
        row["map"] = (
            None if row["map"] is None else [{"key": k, "value": v} for k, v in row["map"].items()]
        )
    assert to_rows(table) == rows[start:]


@QUICK
@given(ARROW_ROWS, st.integers(0, 12), st.integers(0, 12), st.integers(0, 12))
def test_the_key_of_typed_rows_ignores_their_neighbours(rows, start, cut, stop):
    def table(part):
        return typed(pa.Table.from_pylist(part, ARROW_SCHEMA))

    start, stop = min(start, len(rows)), min(max(start, stop), len(rows))
    whole = Columns(concat([table(rows[:cut]), table(rows[cut:])]), str)
    assert whole.slice(start, stop).key() == Columns(table(rows[start:stop]), str).key()


@QUICK
@given(st.lists(st.integers(0, 19), max_size=40))
def test_take_gives_the_rows_asked_for_in_order(indices):
    table = pa.concat_tables(pa.table({"n": range(at, at + 5)}) for at in range(0, 20, 5))
    assert take(table, np.array(indices, int))["n"].to_pylist() == indices


def test_values_of_unlike_types_are_stored_as_json():
    assert to_column("x", ["a", {"b": 1}])[1].type == JSON


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(InexactError, match="same name"):
        typed(pa.table([[1], [2]], ["a", "a"]))


class Day(dt.date):
    pass


class Point(msgspec.Struct):
    x: int


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (pydantic.HttpUrl, "http://localhost/a"),
        (pydantic.PostgresDsn, "postgres://a:1,b:2/db"),
        (pydantic.RootModel[pydantic.AnyUrl], "s3://bucket/key"),
        (pydantic.IPvAnyAddress, "::1"),
        (pydantic.IPvAnyInterface, "10.0.0.1/8"),
        (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
    ],
)
def test_a_pydantic_type_that_stands_for_text_is_stored_as_that(kind, text):
    model = pydantic.create_model("Model", field=(kind, ...))(field=text)
    row = {"model": model, "alone": model.field}
    assert to_rows(table_from_rows([row])) == [{"model": {"field": text}, "alone": text}]


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (SimpleNamespace(a=1), {"a": 1}),
        (Point(1), {"x": 1}),
        ({"a": 1}.keys(), ["a"]),
        (UserString("ab"), "ab"),
        (Day(2024, 5, 6), dt.date(2024, 5, 6)),
    ],
)
def test_a_standard_type_is_stored_in_its_plain_form(value, stored):
    assert to_rows(table_from_rows([{"x": value}])) == [{"x": stored}]


def test_a_pydantic_secret_is_not_stored():
    with pytest.raises(InexactError, match="SecretStr"):
        table_from_rows([{"x": pydantic.SecretStr("hunter2")}])


@pytest.mark.parametrize("method", ["detach", "model_dump", "_asdict", "save", "item"])
def test_no_method_is_called_for_its_name_alone(method):
    calls = []
    with pytest.raises(TypeError, match="it holds a Live"):
        plain(type("Live", (), {method: lambda self: calls.append(method)})())
    assert calls == []


def test_a_socket_stays_open():
    with socket.socket() as unconnected:
        with pytest.raises(TypeError):
            plain(unconnected)
        assert unconnected.fileno() >= 0

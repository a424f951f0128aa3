"""Chunks join into one schema without loss, wherever they were cut."""

import datetime as dt
from decimal import Decimal

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import QUICK, json_rows, same

from prefect_chunks.storage.columns.arrays import JSON, table_from_rows
from prefect_chunks.storage.columns.schemas import Joiner, join_schemas
from prefect_chunks.storage.columns.tables import (
    as_table,
    concat,
    conform,
    to_rows,
    typed,
    with_ranges,
)
from prefect_chunks.storage.errors import SchemaConflictError


def column(values, kind=None):
    return with_ranges(typed(pa.table({"x": pa.array(values, kind)})))


def chunks(rows, size):
    return [with_ranges(table_from_rows(rows[at : at + size])) for at in range(0, len(rows), size)]


@QUICK
@given(json_rows(min_size=1), st.integers(1, 4))
def test_joined_chunks_equal_one_pass_over_all_rows(rows, size):
    joined, whole = concat(chunks(rows, size)), table_from_rows(rows)
    joined.validate(full=True)
    assert joined.schema.equals(whole.schema)
    assert same(to_rows(joined), rows)


@QUICK
@given(json_rows(min_size=1), st.integers(1, 4))
def test_a_widened_chunk_can_be_had_back_as_it_was(rows, size):
    tables = chunks(rows, size)
    schema = join_schemas(table.schema for table in tables)
    for table in tables:
        back = conform(conform(table, schema), table.schema)
        assert back.schema.equals(table.schema)
        assert same(to_rows(back), to_rows(table))


MOMENT = dt.datetime(2023, 5, 6, 7, 8, 9, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (column([None]), column(["a"]), pa.string()),
        (column([[]]), column([[1]]), pa.list_(pa.int64())),
        (column([1]), column([0.5]), pa.float64()),
        (column([2**24 + 1], pa.int32()), column([0.5], pa.float32()), pa.float64()),
        (column([0.5], pa.float16()), column([0.25], pa.float32()), pa.float32()),
        (column([-1], pa.int8()), column([255], pa.uint8()), pa.int16()),
        (column([1]), column([2**63], pa.uint64()), pa.uint64()),
        (column([-1]), column([2**63], pa.uint64()), pa.decimal128(38, 0)),
        (column([2**53 + 1]), column([0.5]), JSON),
        (column([2**62]), column([Decimal("0.25")]), pa.decimal128(22, 2)),
        (column([Decimal(10**37)]), column([Decimal("0.25")]), pa.decimal256(40, 2)),
        (column(["a"]), column(["b"], pa.large_string()), pa.large_string()),
        (column([[1, 2]], pa.list_(pa.int8(), 2)), column([[1]]), pa.list_(pa.int64())),
        (
            column([MOMENT], pa.timestamp("s", "+02:00")),
            column([MOMENT], pa.timestamp("us", "-03:00")),
            pa.timestamp("us", "UTC"),
        ),
    ],
)
def test_unlike_types_widen_without_loss_in_either_order(first, second, kind):
    for tables in ([first, second], [second, first]):
        joined = concat(tables)
        assert joined["x"].type == kind
        assert to_rows(joined) == to_rows(tables[0]) + to_rows(tables[1])
        assert conform(joined.slice(0, 1), tables[0].schema).equals(tables[0])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (column(["a"]), column([b"a"])),
        (column([MOMENT.date()]), column([MOMENT])),
        (column([MOMENT]), column([MOMENT.replace(tzinfo=None)])),
        (column([Decimal("0.1")]), column([0.1])),
        (column([1]), column(["a"])),
        (column([{"a": [1]}]), column([{"a": [True]}])),
    ],
)
def test_a_conflict_names_the_column_and_both_chunks(first, second):
    joiner = Joiner(mixable=())
    joiner.add(first.schema, "chunk 3")
    with pytest.raises(SchemaConflictError, match=r"'x'.*chunk 3.*chunk 7"):
        joiner.add(second.schema, "chunk 7")


def test_untyped_files_that_disagree_join_as_json():
    joiner = Joiner(mixable=())
    for value in (1, "a"):
        joiner.add(table_from_rows([{"x": value}]).schema)
    assert joiner.schema.field("x").type == JSON


def test_labels_with_other_names_conflict():
    def labelled(names):
        features = datasets.Features({"x": datasets.ClassLabel(names=names)})
        return as_table(datasets.Dataset.from_dict({"x": [0]}, features)).schema

    joined = join_schemas([labelled(["a", "b"]), labelled(["a", "b"])])
    assert datasets.Features.from_arrow_schema(joined)["x"].names == ["a", "b"]
    with pytest.raises(SchemaConflictError, match="'x'"):
        join_schemas([labelled(["a", "b"]), labelled(["b", "a"])])


def test_an_object_that_turns_into_json_gains_no_keys():
    rows = [{"x": {"a": 1}}, {"x": {"b": 2}}, {"x": "text"}]
    assert to_rows(concat(chunks(rows, 2))) == rows

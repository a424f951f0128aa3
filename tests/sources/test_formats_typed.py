"""Parquet, Arrow and TFRecord: formats with types of their own."""

import datetime as dt
import gzip
import io
import pickle
import random
import struct
import subprocess
import sys
import zlib
from decimal import Decimal
from functools import partial

import datasets
import google_crc32c
import PIL.Image
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import QUICK, columns_of, json_rows, planned, records_of, rows_of, write, write_stream

from prefect_chunks.sources import formats
from prefect_chunks.sources.model import Cut
from prefect_chunks.sources.records import Malformed
from prefect_chunks.sources.tfrecord import example_class
from prefect_chunks.storage.columns.arrays import table_from_rows
from prefect_chunks.storage.columns.schemas import join_schemas
from prefect_chunks.storage.columns.tables import to_rows
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.parts import Section, write_checkpoint

WRITERS = {
    "parquet": pq.write_table,
    "arrow": write_stream,
    "feather": pyarrow.feather.write_feather,
}
every_writer = pytest.mark.parametrize("kind", WRITERS)


@every_writer
@pytest.mark.parametrize("size", [None, 1, 2])
def test_maps_decimals_dictionaries_and_nested_nulls_keep_their_values(tmp_path, kind, size):
    columns = {
        "price": [Decimal("12345678901234567890.01"), None, Decimal("-0.10")],
        "nested": [{"a": [None, [1, None]]}, None, {"a": None}],
        "empty": [[], None, []],
    }
    table = pa.table(
        {
            **columns,
            "map": pa.array([{"k": None}, None, {}], pa.map_(pa.string(), pa.int8())),
            "coded": pa.array(["u", None, "u"]).dictionary_encode(),
        }
    )
    WRITERS[kind](table, tmp_path / f"a.{kind}")
    assert columns_of(tmp_path, size) == {
        **columns,
        "map": [[{"key": "k", "value": None}], None, []],
        "coded": ["u", None, "u"],
    }


@QUICK
@given(json_rows(min_size=1), st.integers(1, 4), st.integers(1, 4))
def test_any_table_comes_back_whatever_its_batches(tmp_path_factory, rows, batch, size):
    table, folder = table_from_rows([{**row, "n": 1} for row in rows]), tmp_path_factory.mktemp("t")
    write_stream(table, folder / "a.arrow", batch)
    copies = 1
    if "struct<>" not in str([field.type for field in table.schema]):  # Parquet has no such type.
        pq.write_table(table, folder / "b.parquet", row_group_size=batch)
        copies = 2
    assert repr(rows_of(folder, size)) == repr(to_rows(table) * copies)


@every_writer
def test_an_empty_file_keeps_its_columns(tmp_path, kind):
    WRITERS[kind](pa.table({"a": pa.array([], pa.int8())}), tmp_path / f"a.{kind}")
    (records,) = records_of(tmp_path)
    assert (len(records), records.schema.types) == (0, [pa.int8()])


WORKER = """
import pickle, sys
from prefect_chunks.sources import formats
print(formats.read(*pickle.load(sys.stdin.buffer)).key().hex())
"""


@pytest.mark.parametrize("save", ["save_to_disk", "to_parquet"])
def test_labels_images_audio_and_arrays_keep_their_features(tmp_path, save):
    png = io.BytesIO()
    PIL.Image.new("L", (2, 2), 7).save(png, "PNG")
    row = {
        "label": 1,
        "image": {"bytes": png.getvalue(), "path": None},
        "audio": {"bytes": b"RIFF", "path": "a.wav"},
        "grid": [[1, 2], [3, 4]],
    }
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]),
        image=datasets.Image(),
        audio=datasets.Audio(sampling_rate=8000),
        grid=datasets.Array2D((2, 2), "int32"),
    )
    table = pa.Table.from_pylist([row]).cast(features.arrow_schema)
    getattr(datasets.Dataset(table), save)(tmp_path / "a.parquet")
    (records,) = records_of(tmp_path / "a.parquet")
    assert records.rows() == [row]
    assert datasets.Features.from_arrow_schema(join_schemas([records.schema])) == features
    # A worker has not imported `datasets`, which changes how Arrow sees these types.
    order = pickle.dumps(next(planned(tmp_path / "a.parquet", tmp_path / "scratch")))
    key = subprocess.check_output([sys.executable, "-c", WORKER], input=order)
    assert key.decode().strip() == records.key().hex()


def test_a_file_with_our_own_trailer_is_read(tmp_path):
    table = pa.table({"n": range(5)})
    write_checkpoint(open_folder(tmp_path), "a.arrow", Section("key", "work"), table, b"ledger")
    assert rows_of(tmp_path, 2) == table.to_pylist()


def test_a_stream_cut_off_between_batches_is_refused(tmp_path):
    write_stream(pa.table({"n": range(4)}), path := tmp_path / "a.arrow", 2)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(SourceError, match=r"a\.arrow is not a whole arrow file"):
        rows_of(path)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_one_huge_block_is_decoded_once_and_not_for_each_piece(tmp_path, kind):
    table = pa.table({"text": [f"{n:0100}" for n in range(80_000)]})
    WRITERS[kind](table, tmp_path / f"a.{kind}", compression="zstd")
    pieces = list(planned(tmp_path / f"a.{kind}", tmp_path / "scratch", Cut(rows=10_000)))
    assert all(source.layout == "arrow" for source, _ in pieces)
    assert sum(piece.end - piece.start for _, piece in pieces) < 3 * table.nbytes
    assert pa.concat_tables(formats.read(*pair).table for pair in pieces).equals(table)


@pytest.mark.slow
def test_a_column_of_over_two_gigabytes_is_read_in_small_pieces(tmp_path):
    batch = pa.table({"text": [letter * 1_000_000 for letter in "abcdefghij"] * 10})
    pq.write_table(
        pa.concat_tables([batch] * 23),
        tmp_path / "a.parquet",
        write_batch_size=10,
        dictionary_pagesize_limit=1 << 30,
    )
    sizes = [
        formats.read(*pair).table.nbytes for pair in planned(tmp_path / "a.parquet", tmp_path / "s")
    ]
    assert sum(sizes) > 2_300_000_000
    assert max(sizes) < 70_000_000


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def feature(values):
    if not values:
        return b"" if values is None else field(3, b"")
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def entries(encoded):
    return b"".join(field(1, field(1, k.encode()) + field(2, v)) for k, v in encoded.items())


def example(context, lists=None):
    """The wire format, written without the code under test."""
    steps = {k: b"".join(field(1, feature(v)) for v in vs) for k, vs in (lists or {}).items()}
    features = field(1, entries({key: feature(values) for key, values in context.items()}))
    return features + (field(2, entries(steps)) if steps else b"")


def framed(data):
    def checked(part):
        crc = google_crc32c.value(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(data))) + checked(data)


FEATURE = st.one_of(
    st.none(),
    st.lists(st.binary(max_size=5)),
    st.lists(st.floats(width=32, allow_nan=False)),
    st.lists(st.integers(-(2**63), 2**63 - 1)),
)
CONTEXT = st.dictionaries(st.sampled_from("abé"), FEATURE)
LISTS = st.dictionaries(st.sampled_from("xy"), st.lists(FEATURE, max_size=3))


@QUICK
@given(st.lists(st.tuples(CONTEXT, LISTS), max_size=5), st.integers(1, 3))
def test_any_examples_and_sequence_examples_come_back(tmp_path_factory, pairs, size):
    data = b"".join(framed(example(*pair)) for pair in pairs)
    path = write(tmp_path_factory.mktemp("t") / "a.tfrecord", data)
    assert rows_of(path, size) == [{**context, **lists} for context, lists in pairs]


def test_no_flipped_bit_or_cut_in_a_tfrecord_file_goes_unnoticed(tmp_path):
    record, chance = framed(example({"a": [1, 2]})), random.Random(1)
    for at in range(len(record)):
        damaged = bytearray(record)
        damaged[at] ^= 1 << chance.randrange(8)
        path = write(tmp_path / "a.tfrecord", record + damaged + record)
        if at < 12:
            with pytest.raises(SourceError, match=f"byte {len(record)}: a record's length"):
                rows_of(path)
        else:
            (records,) = records_of(path)
            assert [type(row) for row in records.rows()] == [dict, Malformed, dict]
            assert records.place(1) == f"{path}, record 2"
        with pytest.raises(SourceError, match="ends inside a record"):
            rows_of(write(path, record + record[: at or 1]))


def test_a_record_that_is_no_example_is_malformed(tmp_path):
    path = write(tmp_path / "a.tfrecord", framed(b"plain text") + framed(b"\x18\x01"))
    assert ["not an Example" in row.reason for row in rows_of(path)] == [True, True]


def test_reading_tfrecord_registers_nothing_that_tensorflow_could_clash_with(tmp_path):
    from google.protobuf import descriptor_pool

    assert rows_of(write(tmp_path / "a.tfrecord", framed(example({"a": [1]})))) == [{"a": [1]}]
    for name in ("SequenceExample", "tensorflow.Example"):
        with pytest.raises(KeyError):
            descriptor_pool.Default().FindMessageTypeByName(name)


@pytest.mark.parametrize(
    "compress", [gzip.compress, zlib.compress, partial(zlib.compress, level=1)]
)
def test_a_tfrecord_file_may_be_compressed_without_saying_so(tmp_path, compress):
    example = example_class()()
    example.context.entries.add(key="n").value.int64_list.value.append(7)
    path = write(tmp_path / "a.tfrecord", compress(framed(example.SerializeToString()) * 3))
    assert rows_of(path, 2) == [{"n": [7]}] * 3


def write_int96(path, values, kind=None):
    table = pa.table({"at": pa.array(values, kind)})
    path.parent.mkdir(exist_ok=True)
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=False)
    return path


FAR = [dt.datetime(9999, 12, 31, 23, 59, 59, 999999), None, dt.datetime(1, 1, 1)]


@pytest.mark.parametrize("values", [FAR, [FAR], [{"until": FAR[0]}]])
@pytest.mark.parametrize("copied", [False, True])
def test_int96_timestamps_keep_far_years(tmp_path, monkeypatch, values, copied):
    monkeypatch.setattr(Cut, "is_dwarfed", lambda *_: copied)
    assert rows_of(write_int96(tmp_path / "a.parquet", values), 1) == [{"at": v} for v in values]


def test_int96_files_with_and_without_far_years_join(tmp_path):
    near = write_int96(tmp_path / "1.parquet", [dt.datetime(2024, 5, 6)])
    write_int96(tmp_path / "2.parquet", FAR)
    assert records_of(near)[0].schema.types == [pa.timestamp("ns")]
    assert columns_of(tmp_path) == {"at": [dt.datetime(2024, 5, 6), *FAR]}


def test_int96_nanoseconds_are_kept_or_refused(tmp_path):
    (records,) = records_of(write_int96(tmp_path / "a.parquet", [1001], pa.timestamp("ns")))
    assert records.as_table()["at"].cast(pa.int64()).to_pylist() == [1001]
    both = pa.table({"far": FAR, "fine": pa.array([1, 2, 3], pa.timestamp("ns"))})
    pq.write_table(both, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(SourceError, match="both nanoseconds and years outside"):
        rows_of(tmp_path / "a.parquet")

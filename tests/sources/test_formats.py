"""The promises that every format keeps."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import re
import subprocess
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import planned, records_of, rows_of, write

from prefect_chunks.sources import formats, framing, listing, text, unpacking, watching
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.sources.model import Cut
from prefect_chunks.sources.records import Malformed
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder

ROWS = [{"n": n, "word": f"w{n}é"} for n in range(100)]


def as_csv(rows, delimiter=","):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    return file.getvalue().encode()


def as_arrow(rows, writer):
    table, file = pa.Table.from_pylist(rows), io.BytesIO()
    with writer(file, table.schema) as out:
        out.write_table(table, 10)
    return file.getvalue()


WRITERS = {
    "jsonl": lambda rows: "".join(json.dumps(row) + "\n" for row in rows).encode(),
    "json": lambda rows: json.dumps(rows, indent=2).encode(),
    "csv": as_csv,
    "tsv": lambda rows: as_csv(rows, "\t"),
    "parquet": lambda rows: as_arrow(rows, pq.ParquetWriter),
    "arrow": lambda rows: as_arrow(rows, pa.ipc.new_stream),
    "feather": lambda rows: as_arrow(rows, pa.ipc.new_file),
    "pickle": pickle.dumps,
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zz": zlib.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
every_format = pytest.mark.parametrize("kind", WRITERS)


def saved(folder, kind, rows=ROWS):
    return write(folder / f"rows.{kind}", WRITERS[kind](rows))


def named(kind):
    return {"format": "pickle"} if kind == "pickle" else {}


def contents(path, kind, scratch):
    found = planned(path, scratch, Cut(rows=10), **named(kind))
    return [formats.content(source, piece) for source, piece in found]


@every_format
def test_rows_are_the_same_on_any_storage_and_pieces_are_as_long_as_asked(place, kind):
    open_folder(place).write(f"rows.{kind}", [WRITERS[kind](ROWS)])
    found = planned(f"{place}/rows.{kind}", f"{place}/scratch", Cut(rows=33), **named(kind))
    pieces = [formats.read(*pair).rows() for pair in found]
    assert pieces == [ROWS[at : at + 33] for at in range(0, 100, 33)]


@every_format
def test_pieces_cut_by_size_hold_whole_batches(tmp_path, kind):
    found = planned(saved(tmp_path, kind), tmp_path, Cut(size=1000, align=3), **named(kind))
    *counts, last = (piece.rows for _, piece in found)
    assert {count % 3 for count in counts} == {0}
    assert sum(counts) + last == 100


@every_format
def test_the_same_records_have_the_same_key_whatever_the_cut(tmp_path, kind):
    path = saved(tmp_path, kind)
    (whole,) = records_of(path, **named(kind))
    keys = [records.key() for records in records_of(path, 7, **named(kind))]
    assert keys == [whole.slice(at, at + 7).key() for at in range(0, 100, 7)]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_a_long_run_of_records_gives_the_table_and_key_of_its_rows(tmp_path, kind):
    (records,) = records_of(saved(tmp_path / "a", kind, ROWS * 5))
    assert records.as_table().to_pylist() == records.rows() == ROWS * 5
    assert records.slice(0, 300).key() == records.slice(100, 400).key() != records.key()


@every_format
def test_editing_and_appending_change_only_their_own_pieces(tmp_path, kind):
    before = contents(saved(tmp_path / "a", kind), kind, tmp_path)
    edited = [*ROWS[:15], {"n": 15, "word": "much longer now"}, *ROWS[16:], *ROWS[:3]]
    after = contents(saved(tmp_path / "b", kind, edited), kind, tmp_path)
    assert [index for index, content in enumerate(after) if content not in before] == [1, 10]


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow"])
@pytest.mark.parametrize("change", ["edit", "truncate", "delete"])
def test_a_file_that_changes_after_its_scan_is_noticed(tmp_path, kind, change):
    path = saved(tmp_path, kind)
    *_, last = planned(path, tmp_path, Cut(rows=50))
    if change == "edit":
        saved(tmp_path, kind, [*ROWS[:-1], {"n": 99, "word": "x99é"}])
    elif change == "truncate":
        path.write_bytes(path.read_bytes()[:300])
    else:
        path.unlink()
    with pytest.raises(SourceError, match="changed during the run"):
        formats.read(*last)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("kind", ["jsonl", "csv", "feather"])
def test_a_compressed_file_of_several_members_is_split_like_a_plain_one(tmp_path, kind, suffix):
    data, compress = WRITERS[kind](ROWS), COMPRESSORS[suffix]
    path = write(tmp_path / f"a.{kind}.{suffix}".upper(), compress(data[:99]) + compress(data[99:]))
    assert [records.rows() for records in records_of(path, 50)] == [ROWS[:50], ROWS[50:]]


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_compressed_file_that_is_cut_off_is_refused(tmp_path, suffix):
    path = write(tmp_path / f"a.jsonl.{suffix}", COMPRESSORS[suffix](WRITERS["jsonl"](ROWS))[:-9])
    with pytest.raises(SourceError, match=rf"a\.jsonl\.{suffix} is not a whole"):
        rows_of(path)


def test_zstd_with_the_longest_window_is_read(tmp_path):
    packer = unpacking.zstd.ZstdCompressor(
        options={unpacking.zstd.CompressionParameter.window_log: 28}
    )
    data = packer.compress(WRITERS["jsonl"](ROWS)) + packer.flush()
    assert rows_of(write(tmp_path / "a.jsonl.zst", data)) == ROWS


@pytest.mark.parametrize("suffix", ["gzip", "gz", "zstd", "snappy", "br", "lz4"])
def test_a_parquet_files_name_may_end_in_the_codec_inside_it(tmp_path, suffix):
    assert rows_of(write(tmp_path / f"df.parquet.{suffix}", WRITERS["parquet"](ROWS))) == ROWS


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", b'a,b\n1,"x'),
        ("a.json", b"[{},"),
        ("a.parquet", b"none"),
        ("a.arrow", WRITERS["arrow"](ROWS)[:-8]),
        ("a.xlsx", b"none"),
        ("a.tar", b"none"),
        ("a.txt", bytes(3 << 20)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_compressed_file_leaves_no_copy(tmp_path, monkeypatch, name, data):
    monkeypatch.setattr(unpacking, "LARGEST_DOCUMENT", 1 << 20)
    with pytest.raises(SourceError, match=name):
        list(planned(write(tmp_path / f"{name}.gz", gzip.compress(data)), tmp_path / "scratch"))
    assert open_folder(tmp_path / "scratch").list() == {}


@pytest.fixture
def small_limits(monkeypatch):
    for module, name in [(framing, "_BLOCK"), (unpacking, "_BLOCK")]:
        monkeypatch.setattr(module, name, 100)
    for module in (framing, watching):
        monkeypatch.setattr(module, "LARGEST_HEAD", 1 << 16)
    monkeypatch.setattr(framing, "LARGEST_RECORD", 1 << 17)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize(
    ("format", "start", "filler"),
    [
        ("jsonl", b'{}\n{"a": "', b"x"),
        ("json", b'[{},\n{"a": "', b"x,"),
        ("csv", b'a,b\n1,"', b"x\n"),
        ("lines", b"a\n", b"x"),
    ],
)
def test_unpacking_stops_at_a_record_past_the_limit(tmp_path, format, start, filler):
    """The file's end is damaged, so reading on would give another error."""
    path = write(tmp_path / "a.gz", gzip.compress(start + filler * (1 << 19))[:-9])
    with pytest.raises(SourceError, match="line 2: a record is longer than the limit"):
        list(planned(path, tmp_path / "scratch", format=format))
    assert open_folder(tmp_path / "scratch").list() == {}


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv"])
def test_a_compressed_file_of_small_records_may_be_larger_than_that_limit(tmp_path, kind):
    rows = [{"n": n, "text": 'a "b",\n' * 20} for n in range(1200)]
    path = write(tmp_path / f"a.{kind}.gz", gzip.compress(b"\xef\xbb\xbf" + WRITERS[kind](rows)))
    assert rows_of(path) == rows


def test_a_second_unpack_finds_the_first_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLED_NS", -(10**15))
    path = write(tmp_path / "a.feather.gz", gzip.compress(WRITERS["feather"](ROWS)))
    (source,), scratch = list_inputs(path), open_folder(tmp_path / "scratch")
    first, files = formats.unpack(source, Cut(), scratch), scratch.list()
    path.unlink()
    assert formats.unpack(source, Cut(), scratch).name == first.name
    assert scratch.list() == files
    assert all(re.fullmatch(r"[0-9a-f]{32}\.\w+", name) for name in files)
    assert first.place == source.place


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "arrow", "feather"])
def test_damage_anywhere_gives_rows_or_an_error_that_names_the_file(tmp_path, kind):
    chance, data, refused = random.Random(4), WRITERS[kind](ROWS[:12]), []
    for _ in range(80):
        at, length = chance.randrange(len(data)), chance.choice([1, 1, 3, len(data)])
        junk = bytes(chance.choices(b'"\\,[]{}\n\r\0\xff7', k=min(length, 3)))
        path = write(tmp_path / f"damaged.{kind}", data[:at] + junk + data[at + length :])
        try:
            rows = rows_of(path, 5)
        except SourceError as error:
            refused.append(str(error))
        else:
            assert all(isinstance(row, dict | Malformed) for row in rows)
    assert all("damaged." in message and "changed" not in message for message in refused)


def test_lines_are_rows_with_blank_ones_kept(tmp_path):
    path = write(tmp_path / "a.txt", "\ufeffone\r\n\r\n\ntwo\u2028more \n\nold\r\rlast")
    for size in (None, 1, 2):
        texts = [row["text"] for row in rows_of(path, size, format="lines")]
        assert texts == ["one", "", "", "two\u2028more ", "", "old", "", "last"]


def test_documents_are_a_row_a_file(tmp_path):
    write(tmp_path / "a.md", "\ufeffé\r\n")
    write(tmp_path / "b/c.PDF", b"%PDF\xff")
    write(tmp_path / "d.txt", "é".encode("utf-16"))
    write(tmp_path / "e.txt.gz", gzip.compress(b""))
    assert rows_of(tmp_path) == [
        {"path": "a.md", "text": "é\r\n"},
        {"path": "b/c.PDF", "bytes": b"%PDF\xff"},
        {"path": "d.txt", "text": "é"},
        {"path": "e.txt.gz", "text": ""},
    ]


@pytest.mark.parametrize("format", ["text", "lines", "jsonl"])
def test_text_in_another_encoding_is_malformed_until_that_is_named(tmp_path, format):
    path = write(tmp_path / "a.txt", '{"text": "é"}'.encode("cp1252"))
    assert "'encoding'" in rows_of(path, format=format)[0].reason
    assert "é" in rows_of(path, format=format, read_options={"encoding": "cp1252"})[0]["text"]


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    for module in (text, unpacking):
        monkeypatch.setattr(module, "LARGEST_DOCUMENT", 1 << 20)
    data = bytes(3 << 20)
    with pytest.raises(SourceError, match="limit of 1 MB"):
        rows_of(write(tmp_path / name, gzip.compress(data) if name.endswith("gz") else data))


@pytest.mark.parametrize(
    ("content", "message"),
    [({"a": 1}, "holds a dict"), ([{"a": 1}, 2], "Item 1 of"), (None, "cannot be unpickled")],
)
def test_a_pickle_must_hold_a_list_of_rows(tmp_path, content, message):
    path = write(tmp_path / "a.pkl", pickle.dumps(content) if content else b"no pickle")
    with pytest.raises(SourceError, match=message):
        rows_of(path, format="pickle")


CAPPED = """
import resource, sys, tempfile
from prefect_chunks.sources import formats, listing, model
from prefect_chunks.storage.folder import open_folder
resource.setrlimit(resource.RLIMIT_DATA, (1000 << 20, 1000 << 20))
source, cut = listing.list_inputs(sys.argv[1])[0], model.Cut()
formats.scan(formats.unpack(source, cut, open_folder(sys.argv[2])), cut)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "start", "filler"),
    [
        ("jsonl", b'{}\n{"a": "', b"x"),
        ("json", b'[{},\n{"a": "', b"x"),
        ("json", b"[{},\n", b"["),
        ("csv", b'a,b\n1,"', b"x\n"),
    ],
)
def test_a_record_past_the_limit_is_refused_within_a_memory_cap(tmp_path, kind, start, filler):
    packer = zlib.compressobj(1, wbits=31)
    blocks = [packer.compress(block) for block in [start, *[filler * (1 << 20)] * 150]]
    path = write(tmp_path / f"a.{kind}.gz", b"".join([*blocks, packer.flush()]))
    # The default allocator reserves a gigabyte of addresses, which the cap would count.
    env = {**os.environ, "ARROW_DEFAULT_MEMORY_POOL": "system"}
    command = [sys.executable, "-c", CAPPED, path, tmp_path]
    run = subprocess.run(command, capture_output=True, env=env)
    assert b"line 2: a record is longer than the limit of 64 MB" in run.stderr


def test_reading_imports_neither_datasets_nor_pandas():
    modules = [
        "sources.csv",
        "sources.json",
        "sources.listing",
        "sources.parquet",
        "storage.export",
    ]
    code = "".join(f"import prefect_chunks.{name}\n" for name in modules)
    code += "import sys; print(*{'datasets', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""

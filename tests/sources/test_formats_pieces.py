"""Reading Parquet and Arrow in small pieces, and only as they were when they were planned."""

import random
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reading import planned, write_stream

from prefect_chunks.sources import formats
from prefect_chunks.sources.checked import Checked
from prefect_chunks.sources.model import Cut, Input
from prefect_chunks.storage.checksums import checksum
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder

MB = 1 << 20
FINE = Cut(size=8 * MB, align=100, fine=MB // 4)


def texts(count):
    chance = random.Random(0)
    return pa.table({"text": [chance.randbytes(500).hex() for _ in range(count)]})


def pieces_of(table, path, cut=FINE):
    pairs = list(planned(path, path.with_name("scratch"), cut))
    assert pa.concat_tables(formats.read(*pair).table for pair in pairs).equals(table)
    return [piece for _, piece in pairs]


@pytest.mark.parametrize("rows", [500, 3000])
def test_a_parquet_piece_is_one_whole_row_group_where_batches_fit_it(tmp_path, rows):
    pq.write_table(
        table := texts(9000), path := tmp_path / "a.parquet", rows, write_statistics=False
    )
    assert [piece.rows for piece in pieces_of(table, path)] == [rows] * (9000 // rows)


def test_narrow_rows_do_not_split_a_row_group_or_a_batch(tmp_path):
    table = pa.table({"n": range(100_000)})
    pq.write_table(table, path := tmp_path / "a.parquet", 50_000)
    assert [piece.rows for piece in pieces_of(table, path)] == [50_000] * 2
    write_stream(table, path := tmp_path / "a.arrow", 10_000)
    assert len(pieces_of(table, path)) == 2


def test_row_groups_that_batches_do_not_fit_are_seldom_decoded_twice(tmp_path):
    pq.write_table(table := texts(20_480), path := tmp_path / "a.parquet", 512)
    pieces = pieces_of(table, path)
    assert all(piece.rows % FINE.align == 0 for piece in pieces[:-1])
    assert sum(piece.end - piece.start for piece in pieces) <= 1.25 * 40


def test_a_large_footer_is_not_fetched_for_many_small_pieces(tmp_path):
    pq.write_table(table := texts(9000), path := tmp_path / "a.parquet", 100)
    assert pq.read_metadata(path).serialized_size > 150_000
    assert len(pieces_of(table, path)) <= 2


def test_the_footer_of_one_file_never_serves_for_another_in_its_place(tmp_path):
    for column in "ab":
        pq.write_table(table := pa.table({column: range(900)}), path := tmp_path / "a.parquet", 1)
        assert len(pieces_of(table, path, Cut(rows=300))) == 3


@pytest.mark.parametrize("legacy", [False, True])
def test_an_arrow_piece_is_a_few_batches_unless_the_plan_has_no_fine_size(tmp_path, legacy):
    write_stream(table := texts(9000), path := tmp_path / "a.arrow", 100, use_legacy_format=legacy)
    assert {piece.rows for piece in pieces_of(table, path)[:-1]} == {800}
    assert pieces_of(table, path, Cut(FINE.size, align=100))[0].rows == 6400


@pytest.mark.parametrize("local", [True, False])
def test_any_admitted_range_reads_as_the_file_does(tmp_path, local):
    chance = random.Random(0)
    folder = open_folder(tmp_path if local else f"memory://{uuid.uuid4().hex}")
    folder.write("a", [data := chance.randbytes(7 * MB)])
    for _ in range(10):
        checked = Checked(Input("parquet", "a", len(data), folder=folder, name="a"))
        edges = sorted(chance.sample(range(len(data)), 4))
        spans = chance.sample([edges[:2], edges[2:], [0, 0]], 3)
        assert [checked.admit(*s) for s in spans] == [checksum(data[a:b]) for a, b in spans]
        for start, end in [edges[:2], edges[2:]] * 5:
            at, size = chance.randrange(start, end), chance.randrange(3 * MB)
            checked.seek(at)
            assert checked.read(size) == data[at : min(end, at + size)]


def test_a_row_group_that_changes_between_its_checksum_and_its_decoding_is_refused(
    tmp_path, monkeypatch
):
    pq.write_table(texts(3000), path := tmp_path / "a.parquet", compression="none")
    (pair,) = planned(path, tmp_path / "scratch")
    admit = Checked.admit

    def admit_then_change(*arguments):
        found = admit(*arguments)
        with path.open("r+b") as file:
            file.seek(2 * MB)
            file.write(b"xyz")
        return found

    monkeypatch.setattr(Checked, "admit", admit_then_change)
    with pytest.raises(SourceError, match=r"^\S+a\.parquet changed during the run"):
        formats.read(*pair)

"""Zip archives, which stand for their members, and tar shards in WebDataset's layout."""

import gzip
import io
import random
import tarfile
import zipfile

import pandas as pd
import pytest
from reading import planned, records_of, rows_of, write

from prefect_chunks.sources import archives, formats, unpacking, webdataset
from prefect_chunks.sources.model import Cut
from prefect_chunks.storage.errors import SourceError
from prefect_chunks.storage.folder import open_folder

IMAGE = random.Random(1).randbytes(3000)
TABLES = {
    "d/2.csv": b"n\n1\n",
    "d/10.jsonl.gz": gzip.compress(b'{"n": 2}'),
    "./e.parquet": pd.DataFrame({"n": [3]}).to_parquet(),
    "README.md": b"About",
    "__MACOSX/d/._2.csv": b"\0",
    "empty/": b"",
}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(files, mode="w", mtime=0):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode) as archive:
        for name, content in files:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), mtime
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def numbers(source):
    return [row["n"] for row in rows_of(source)]


def test_a_zip_archive_is_read_like_a_folder(place):
    open_folder(place).write("in/a.zip", [zipped(TABLES)])
    url = f"{place}/in/a.zip"
    assert numbers(url) == numbers(f"{place}/in") == numbers(f"zip://::{url}") == [1, 2, 3]
    assert numbers(f"zip://d::{url}") == [1, 2]
    assert numbers(f"zip://d/2.csv::{url}") == numbers(f"zip://**/*.csv::{place}/in/*.zip") == [1]
    with pytest.raises(SourceError, match=r"a\.zip has no file that matches \*\.tsv"):
        numbers(f"zip://*.tsv::{url}")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("whole", [0, 1 << 20])
def test_media_in_a_zip_archive_keep_their_bytes(tmp_path, monkeypatch, method, whole):
    monkeypatch.setattr(archives, "_FETCHED_WHOLE", whole)
    path = write(tmp_path / "a.zip", zipped({"é/1.jpg": IMAGE, "é/2.txt": b"hi"}, method))
    assert rows_of(path) == [{"path": "é/1.jpg", "bytes": IMAGE}, {"path": "é/2.txt", "text": "hi"}]
    assert rows_of(tmp_path)[0]["path"] == "a.zip/é/1.jpg"
    assert rows_of(path, format="bytes") == [{"path": "a.zip", "bytes": path.read_bytes()}]


@pytest.mark.parametrize("name", ["a.jpg", "a.jsonl"])
def test_a_damaged_zip_archive_is_named(tmp_path, name):
    data = zipped({name: IMAGE}, zipfile.ZIP_STORED)
    for damaged in (data[:-30], data.replace(IMAGE[50:60], bytes(10))):
        with pytest.raises(SourceError, match=r"a\.zip.* cannot be unzipped"):
            rows_of(write(tmp_path / "a.zip", damaged))


def samples(count):
    for n in range(count):
        key = f"{'long/' * 30}{n}"
        yield from [(f"./{key}.JPG", IMAGE), (f"./{key}.cls", b"%d\n" % n)]
        yield from [(f"./{key}.a.txt", "é".encode()), (f"./{key}.json", b'{"w": [1]}')]


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.xz", "w:xz"), ("a.tgz", "w:gz")]
)
def test_a_tar_shard_gives_a_row_for_each_sample(tmp_path, name, mode):
    path = write(tmp_path / name, tarred([("README", b""), ("._0.jpg", b""), *samples(5)], mode))
    rows = [
        {"__key__": f"{'long/' * 30}{n}", "jpg": IMAGE, "cls": n, "a.txt": "é", "json": {"w": [1]}}
        for n in range(5)
    ]
    assert [records.rows() for records in records_of(path, 2)] == [rows[:2], rows[2:4], rows[4:]]


def test_a_shard_that_is_packed_again_keeps_its_pieces_and_an_edit_is_noticed(tmp_path):
    def pieces(files, mtime):
        path = write(tmp_path / "a.tar", tarred(files, mtime=mtime))
        return list(planned(path, tmp_path, Cut(rows=2)))

    before, after = pieces(samples(4), 1), pieces(samples(5), 2)
    assert [formats.content(*p) for p in before] == [formats.content(*p) for p in after[:2]]
    pieces([(name, data.replace(b"3\n", b"9\n")) for name, data in samples(5)], 2)
    with pytest.raises(SourceError, match="changed during the run"):
        formats.read(*after[1])


def test_a_sample_that_cannot_be_decoded_is_malformed(tmp_path):
    (records,) = records_of(write(tmp_path / "a.tar", tarred([("1.json", b"{"), ("2.cls", b"7")])))
    bad, good = records.rows()
    assert "its json file cannot be read" in bad.reason
    assert (records.place(0)[-15:], good) == ("a.tar, sample 1", {"__key__": "2", "cls": 7})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tarred([("1.jpg", b""), ("2.jpg", b""), ("1.txt", b"")]), "files of 1 lie apart"),
        (tarred([("train.jsonl", b"{}")]), "train.jsonl, which is a file of many rows"),
        (tarred([("1.jpg", b"x"), ("2.jpg", b"x")])[:1024], "cut off at byte 1024"),
        (tarred([("1.jpg", IMAGE)])[:2000], "not a whole tar file"),
        (tarred([("1.jpg", IMAGE * 2)]), "1.jpg is larger than the limit"),
    ],
    ids=["apart", "table", "cut between files", "cut inside one", "large"],
)
def test_a_tar_file_that_is_no_whole_shard_is_refused(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(webdataset, "LARGEST_DOCUMENT", len(IMAGE))
    with pytest.raises(SourceError, match=message):
        rows_of(write(tmp_path / "a.tar", data))


@pytest.mark.parametrize("block", [100, 512, 1 << 14])
def test_unpacking_a_shard_stops_at_a_file_past_the_limit(tmp_path, monkeypatch, block):
    """The archive's end is damaged, so reading on would give another error."""
    monkeypatch.setattr(webdataset, "LARGEST_DOCUMENT", len(IMAGE))
    monkeypatch.setattr(unpacking, "_BLOCK", block)
    assert len(rows_of(write(tmp_path / "a.tgz", tarred(samples(3), "w:gz")))) == 3
    data = tarred([*samples(3), ("large.mp4", IMAGE * 99)], "w:gz")
    with pytest.raises(SourceError, match=r"large\.mp4 is larger than the limit"):
        rows_of(write(tmp_path / "a.tgz", data[:-9]))

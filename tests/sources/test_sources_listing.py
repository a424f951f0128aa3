"""What a path, a folder, a pattern or a URL stands for."""

import functools
import http.server
import os
import subprocess
import sys
import threading
import uuid

import datasets
import pytest
from reading import rows_of, write

from prefect_chunks.sources import listing
from prefect_chunks.sources.listing import list_inputs
from prefect_chunks.storage.errors import ChunksError, SourceError, UsageError
from prefect_chunks.storage.folder import open_folder


@pytest.fixture(params=["disk", "s3", "memory"])
def root(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return str(tmp_path) if request.param == "disk" else f"memory://{uuid.uuid4().hex}"


def fill(root, *names):
    for name in names:
        open_folder(root).write(name, [b"{}"])


def labels(source, **options):
    return [found.label for found in list_inputs(source, **options)]


def test_a_folder_gives_its_files_in_natural_order_without_hidden_ones_and_markers(root):
    kept = ["__init__.py", "_private.py", "a/2.txt", "a/10.TXT", "a-b.txt", "b2/x.md", "b10/x.md"]
    fill(root, *kept, ".hidden.txt", ".git/x.txt", "_SUCCESS", "a/_metadata", "__pycache__/x.pyc")
    assert labels(root) == labels(f"{root}/") == labels(f"{root}/**") == kept


def test_patterns_match_as_in_a_shell_and_label_from_their_fixed_start(root):
    fill(root, "d/1.txt", "d/2.md", "d/.3.txt", "d/x/4.txt", "d/x/y/5.txt", "d/z.txt")
    assert labels(f"{root}/d/*.txt") == ["1.txt", "z.txt"]
    assert labels(f"{root}/d/**/*.txt") == ["1.txt", "x/4.txt", "x/y/5.txt", "z.txt"]
    assert labels(f"{root}/*/x/?.txt") == ["d/x/4.txt"]
    assert labels(f"{root}/d/[12].*") == ["1.txt", "2.md"]
    assert labels(f"{root}/d/.*.txt") == [".3.txt"]


def test_a_name_with_brackets_that_exists_is_no_pattern(root):
    fill(root, "run[1]/a[1].txt", "run[1]/a1.txt", "run1/other.txt")
    assert labels(f"{root}/run[1]/a[1].txt") == ["a[1].txt"]
    assert labels(f"{root}/run[1]") == labels(f"{root}/run[1]/*.txt") == ["a1.txt", "a[1].txt"]


def test_listed_files_keep_their_order_and_may_repeat(root):
    fill(root, "p/a/x.txt", "p/b/x.txt")
    entries = [f"{root}/p/{name}/x.txt" for name in "bab"]
    assert labels(entries) == ["b/x.txt", "a/x.txt", "b/x.txt"]


@pytest.mark.parametrize("absent", ["nothing.jsonl", "nothing", "*.csv", "no/**/*.txt", "a.txt/*"])
def test_any_entry_that_matches_nothing_is_an_error(root, absent):
    fill(root, "a.txt")
    with pytest.raises(SourceError, match="matches no file"):
        list_inputs([f"{root}/a.txt", f"{root}/{absent}"])


def test_a_job_never_reads_its_own_files(root):
    fill(root, "a.jsonl", "out/b.jsonl", "out.jsonl", "outer.jsonl", "old.csv.chunks/c.jsonl")
    own = [f"{root}/out", f"{root}/out.jsonl"]
    for source in (root, f"{root}/**/*.jsonl", f"{root}/*"):
        assert labels(source, exclude=own) == ["a.jsonl", "outer.jsonl"]
    with pytest.raises(SourceError, match="own output"):
        list_inputs(f"{root}/out/b.jsonl", exclude=own)


def fill_job(folder, published=True):
    fill(folder, "_versions/job.json", "_results/a.arrow", "data/part-0.arrow", "data/old.arrow")
    if published:
        open_folder(folder).write(
            "state.json", [b'{"_data_files": [{"filename": "data/part-0.arrow"}]}']
        )


def test_another_jobs_output_is_input_only_where_it_is_named(root):
    fill(root, "in/a.arrow", "in/_results/b.arrow")
    fill_job(f"{root}/in/job-1")
    fill_job(f"{root}/in/deep/failed", published=False)
    for pattern in ("", "/*", "/**", "/**/*.arrow"):
        assert labels(f"{root}/in{pattern}") == ["_results/b.arrow", "a.arrow"]
    assert labels(f"{root}/in/job-1") == ["data/part-0.arrow"]
    assert labels(f"{root}/in/job-*") == ["job-1/data/part-0.arrow"]
    with pytest.raises(
        SourceError, match="failed is the folder of a job that has published nothing"
    ):
        list_inputs(f"{root}/in/deep/failed")


def test_a_star_that_matches_only_jobs_reads_them(root):
    fill_job(f"{root}/a")
    fill_job(f"{root}/b")
    assert labels(f"{root}/*") == ["a/data/part-0.arrow", "b/data/part-0.arrow"]
    with pytest.raises(SourceError, match="nor does a job's output"):
        list_inputs(root)


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/00.json", "a Delta"),
        ("metadata/00001-ab.metadata.json", "an Iceberg"),
        (".hoodie/hoodie.properties", "a Hudi"),
    ],
)
def test_a_table_with_a_log_is_refused_by_name(root, log, name):
    fill(f"{root}/lake/t", log, "data/k=1/0.parquet")
    for source in ("", "/t", "/**/*.parquet", "/t/*/*/*.parquet", "/t/data", "/t/data/k=1/*"):
        with pytest.raises(SourceError, match=f"lake/t is {name} table"):
            list_inputs(f"{root}/lake{source}")
    assert labels(f"{root}/lake/t/data/k=1/0.parquet") == ["0.parquet"]


def test_a_subfolder_that_cannot_be_listed_is_not_taken_for_empty(tmp_path):
    fill(tmp_path, "a.txt")
    (tmp_path / "mounted").symlink_to(tmp_path / "../not-there")
    for source in (tmp_path, tmp_path / "**/*.txt"):
        with pytest.raises(SourceError, match="mounted is part of the source, but cannot be found"):
            list_inputs(source)
    assert labels(tmp_path / "*.txt") == ["a.txt"]


def test_a_saved_dataset_gives_only_the_files_that_it_lists(place, tmp_path):
    saved = datasets.Dataset.from_dict({"n": range(12)})
    saved.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"n": 0})  # Leaves a cache file.
    origin, copy = open_folder(tmp_path / "saved"), open_folder(f"{place}/parts/a")
    for name in origin.list():
        copy.copy(origin, name, name)
    for source in ("parts/a", "parts", "parts/*"):
        assert rows_of(f"{place}/{source}", 5) == saved.to_list()
    copy.delete(["data-00001-of-00003.arrow"])
    with pytest.raises(SourceError, match=r"00001-of-00003\.arrow is missing"):
        list_inputs(f"{place}/parts/a")


def test_a_saved_dataset_dict_is_read_whole_or_by_the_folder_of_one_split(tmp_path):
    split = datasets.Dataset.from_dict({"n": [1]})
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path)
    assert [source.split for source in list_inputs(tmp_path)] == ["train", "test"]
    assert rows_of(tmp_path / "train") == [{"n": 1}]


def test_a_readme_is_skipped_beside_data_and_read_among_documents(tmp_path):
    fill(tmp_path, "data/README.md", "data/LICENSE", "data/a.jsonl", "docs/README.md", "docs/a.pdf")
    assert labels(tmp_path / "data") == labels(tmp_path / "data", format="lines") == ["a.jsonl"]
    assert labels(tmp_path / "docs") == ["README.md", "a.pdf"]


def test_records_beside_documents_need_a_choice(tmp_path):
    fill(tmp_path, "index.js", "package.json")
    with pytest.raises(SourceError, match=r"package\.json.*index\.js.*format='text'"):
        list_inputs(tmp_path)
    assert labels(tmp_path, format="text") == ["index.js", "package.json"]


@pytest.mark.parametrize(
    ("name", "format", "compression"),
    [
        ("A.JSONL.GZ", "jsonl", "gzip"),
        ("part-0.snappy.parquet", "parquet", ""),
        ("train.tfrecord-00000-of-00012", "tfrecord", ""),
        ("data_tfrecord-00000-of-00012.gz", "tfrecord", "gzip"),
        ("x.Tsv.zst", "tsv", "zstd"),
        ("Makefile", "text", ""),
    ],
)
def test_a_name_tells_format_and_compression(tmp_path, name, format, compression):
    (found,) = list_inputs(write(tmp_path / name, ""))
    assert (found.format, found.compression) == (format, compression)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.pkl", {}, r"a\.pkl does not tell its format.*pickle"),
        ("a.csv", {"format": "xls"}, "no format 'xls'"),
        ("a.csv", {"read_options": {"sep": ";"}}, "'sep'.*delimiter"),
        ("a.csv", {"read_options": {"delimiter": "::"}}, "one ASCII character"),
        ("a.csv", {"read_options": {"encoding": "klingon"}}, "klingon"),
        ("a.parquet", {"read_options": {"encoding": "utf-8"}}, "does not apply to parquet"),
    ],
)
def test_an_unknown_format_or_option_is_named(tmp_path, name, options, message):
    with pytest.raises((SourceError, UsageError), match=message):
        list_inputs(write(tmp_path / name, ""), **options)


def test_a_pattern_enters_only_folders_that_can_match(tmp_path, monkeypatch):
    fill(tmp_path, "2023/a.txt", "2023/deep/b.txt", "other/c.txt", ".venv/d.txt")
    entered, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: entered.append(path) or scandir(path))
    assert labels(tmp_path / "20*/*.txt") == ["2023/a.txt"]
    assert [os.path.relpath(path, tmp_path) for path in entered] == [".", "2023"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    fill(tmp_path, "docs/a.txt", "elsewhere/b.txt")
    (tmp_path / "docs/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "docs")
    assert labels(tmp_path / "docs") == ["a.txt", "more/b.txt"]


def test_a_file_name_that_is_not_utf8_is_still_read(tmp_path):
    write(tmp_path / os.fsdecode(b"caf\xe9.txt"), "hello")
    assert rows_of(tmp_path) == [{"path": "caf\\xe9.txt", "text": "hello"}]


def test_identity_follows_content_and_options_and_distrusts_a_fresh_file(tmp_path, monkeypatch):
    def identity(**options):
        return list_inputs(tmp_path / "a.csv", **options)[0].identity

    write(tmp_path / "a.csv", "a\n1\n")
    monkeypatch.setattr(listing, "_SETTLED_NS", 10**15)
    assert identity() == ""
    monkeypatch.setattr(listing, "_SETTLED_NS", -(10**15))
    first = identity()
    assert first == identity() != identity(read_options={"pad": True})
    write(tmp_path / "a.csv", "a\n12\n")
    assert identity() not in (first, "")


def test_a_signed_url_is_read_without_ranges_and_never_shown(tmp_path):
    write(tmp_path / "a.jsonl", "".join(f'{{"n": {n}}}\n' for n in range(5)))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/%s.jsonl?Signature=hunter2/hunter2"
            assert rows_of(url % "a", 2) == [{"n": n} for n in range(5)]
            assert "hunter2" not in repr(list_inputs(url % "a"))
            with pytest.raises(ChunksError, match=r"absent\.jsonl") as caught:
                list_inputs(url % "absent")
            assert "hunter2" not in str(caught.value)
        finally:
            server.shutdown()


def test_listing_local_files_loads_no_large_library(tmp_path):
    for name in ("train/lang=de/a.csv", "train/lang=en/b.parquet", "test/lang=de/c.jsonl.gz"):
        write(tmp_path / name, "")
    script = (
        "import sys; from prefect_chunks.sources.listing import list_inputs\n"
        "print(len(list_inputs(sys.argv[1])), *sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    assert found[0] == "3"
    assert not {"pyarrow", "numpy", "fsspec", "datasets", "pandas"} & set(found)

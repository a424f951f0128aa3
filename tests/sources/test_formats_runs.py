"""Formats in whole runs, with worker processes."""

import gzip
import json

import pyarrow.parquet as pq
import pytest
from reading import write

from prefect_chunks import map_direct
from prefect_chunks.storage.errors import RunFailedError


@pytest.mark.parametrize("batched", [False, True])
def test_a_malformed_record_names_its_line_and_counts_toward_max_errors(tmp_path, batched):
    source = write(tmp_path / "a.csv", "zip,n\n08123,1\nragged\n90210,3\n")
    options = {"batched": batched, "workers": 0}
    with pytest.raises(RunFailedError, match=r"a\.csv, line 3.*has 1 cell"):
        map_direct(source, lambda row: {"copy": row["n"]}, tmp_path / "out", **options)
    result = map_direct(
        source, lambda row: {"copy": row["n"]}, tmp_path / "out", max_errors=1, **options
    )
    assert result.errors == 1
    assert result.load().to_list() == [
        {"zip": "08123", "n": 1, "copy": 1},
        {"zip": "90210", "n": 3, "copy": 3},
    ]


def test_a_compressed_file_becomes_several_chunks_and_leaves_no_copy(tmp_path):
    rows = [{"n": 2**53 + n, "when": "2023-05-06T07:08:09-03:00"} for n in range(3000)]
    source = write(tmp_path / "a.json.gz", gzip.compress(json.dumps(rows).encode()))
    result = map_direct(source, None, tmp_path / "out.parquet", chunk_size=1000, workers=2)
    assert result.chunks == 3
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == rows
    assert not list(tmp_path.glob("**/scratch/*"))

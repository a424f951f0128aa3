"""Rows in a list or a pickle that hold Python objects: each reaches its call, and is paid for once."""

import pickle

import pytest
from jobs import environment, run, script

from prefect_chunks import map_chunks
from prefect_chunks.sources.blobs import pickled_rows
from prefect_chunks.storage.errors import RunFailedError

pytestmark = pytest.mark.usefixtures("prefect_server")
JOB = """
import dataclasses, pickle, sys
import numpy as np, pydantic
from prefect_chunks import map_chunks

class Question(pydantic.BaseModel):
    text: str
    topic: str
    level: str

@dataclasses.dataclass
class Note:
    tags: frozenset

count, workers, source = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
{values}
rows = [dict(n=n, value=value) for n, value in enumerate(map(make, range(count)))]

def look(row):
    assert type(row["value"]) is type(make(row["n"]))
    return dict(right=same(row["value"], make(row["n"])))

options = dict(workers=workers, remove_columns=["value"])
if source == "pickle":
    with open("rows", "wb") as file:
        pickle.dump(rows, file)
    rows, options["format"] = "rows", "pickle"
result = map_chunks(rows, look, "out", **options)
assert result.load()["right"][:] == [True] * count
print("calls:", result.calls)
"""
OBJECTS = """
def make(n):
    tags = [f"tag {n} {k}" for k in range(9)]
    question = Question(text=str(n), topic="a", level="b")
    arrays = [np.ma.array([n, 1], mask=[0, 1]), np.array([n], ">i4")]
    return [question, Note(frozenset(tags)), set(tags), *arrays][n % 5]

def same(a, b):
    return a.tolist() == b.tolist() if isinstance(a, np.ndarray) else a == b
"""
SETS = """
def make(n): return {f"tag {n} {k}" for k in range(9)}
def same(a, b): return a == b
"""
TENSORS = """
import torch
def make(n): return torch.arange(99.0).to([torch.float32, torch.bfloat16][n % 2])[n : n + 3]
def same(a, b): return a.dtype == b.dtype and torch.equal(a, b)
"""


@pytest.mark.parametrize(
    ("values", "source"),
    [(OBJECTS, "list"), (SETS, "pickle"), pytest.param(TENSORS, "list", marks=pytest.mark.slow)],
    ids=["objects", "sets", "tensors"],
)
def test_another_process_pays_only_for_new_rows(tmp_path, values, source):
    command = script(tmp_path / "job.py", JOB.format(values=values))
    for seed, (count, workers, calls) in enumerate([(20, 1, 20), (25, 0, 5)]):
        settings = environment(PYTHONHASHSEED=str(seed))
        done = run([*command, count, workers, source], cwd=tmp_path, env=settings, timeout=120)
        assert f"calls: {calls}\n" in done.stdout


class Document:
    def __init__(self, path):
        self.path, self.text = path, path.read_text()

    def __reduce__(self):
        return Document, (self.path,)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_row_that_cannot_be_unpickled_is_named(tmp_path, out, workers):
    (path := tmp_path / "text").write_text("a")
    rows = [{"value": None}, {"value": Document(path)}]
    path.unlink()
    with pytest.raises(RunFailedError, match=r"row 1 holds an object .*FileNotFoundError"):
        map_chunks(rows, lambda row: {"n": 1}, out, workers=workers, remove_columns=["value"])


def test_a_row_has_the_same_blob_beside_any_other():
    row = {"text": "a" * 99_999, "numbers": [1, 2.5, None], "ids": {3, 1, 2}, "one": {"a"}}
    for own in (row, {"text": "a", "numbers": [1, 2.5, None]}):
        (alone,), _ = pickled_rows([own])
        assert pickled_rows([own, {"tags": {"a", "b"}}])[0][0] == alone
        assert pickle.loads(alone) == own

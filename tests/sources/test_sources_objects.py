"""Rows in a list or a pickle that hold Python objects: each reaches its call, and is paid for once."""

import dataclasses

import pytest
from jobs import environment, run, script

from prefect_chunks import map_direct
from prefect_chunks.sources.blobs import pickled, pickled_rows
from prefect_chunks.storage.errors import RunFailedError, SourceError

JOB = """
import dataclasses, pickle, sys
import numpy as np, pydantic
from prefect_chunks import map_direct

class Question(pydantic.BaseModel):
    text: str
    topic: str
    level: str

@dataclasses.dataclass
class Note:
    tags: frozenset

count, source = int(sys.argv[1]), sys.argv[2]
{values}
rows = [dict(n=n, value=value) for n, value in enumerate(map(make, range(count)))]

def look(row):
    assert type(row["value"]) is type(make(row["n"]))
    return dict(right=same(row["value"], make(row["n"])))

options = dict(remove_columns=["value"])
if source == "pickle":
    with open("rows", "wb") as file:
        pickle.dump(rows, file)
    rows, options["format"] = "rows", "pickle"
result = map_direct(rows, look, "out", **options)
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
def make(n):
    view = torch.arange(99.0)[n : n + 3]
    learnt = torch.nn.Parameter(view)
    return [view, view.bfloat16(), view.to_sparse(), learnt, view.clone().requires_grad_()][n % 5]

def same(a, b): return repr(a) == repr(b)
"""


@pytest.mark.parametrize(
    ("values", "source"),
    [(OBJECTS, "list"), (SETS, "pickle"), pytest.param(TENSORS, "list", marks=pytest.mark.slow)],
    ids=["objects", "sets", "tensors"],
)
def test_another_process_pays_only_for_new_rows(tmp_path, values, source):
    command = script(tmp_path / "job.py", JOB.format(values=values))
    for seed, (count, calls) in enumerate([(20, 20), (25, 5)]):
        settings = environment(PYTHONHASHSEED=str(seed))
        done = run([*command, count, source], cwd=tmp_path, env=settings, timeout=120)
        assert f"calls: {calls}\n" in done.stdout


def test_a_rows_methods_see_what_the_transform_set_up(tmp_path):
    code = """
        import dataclasses, pytest
        from prefect_chunks import ChunksError, map_direct
        STATE = {}

        @dataclasses.dataclass
        class Item:
            n: int
            def look(self): return STATE.get("model")

        class Step:
            def __init__(self): STATE["model"] = "loaded"
            def __call__(self, row): return {"saw": row["item"] and row["item"].look()}

        rows = [{"item": None}] * 200 + [{"item": Item(n)} for n in range(99)]
        with pytest.raises(ChunksError, match="define Item in a module"):
            map_direct(rows, Step, "out", workers=2)
        assert map_direct(rows, Step, "out").load()["saw"][200:] == ["loaded"] * 99
    """
    done = run(script(tmp_path / "job.py", code), cwd=tmp_path, timeout=120)
    assert "so it runs in this one" in done.stderr


def test_a_row_that_cannot_be_pickled_is_refused(out):
    @dataclasses.dataclass
    class Local:
        n: int

    with pytest.raises(SourceError, match=r"rows 0 to 0 cannot be pickled.*Local"):
        map_direct([{"value": Local(1)}], lambda row: {}, out)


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
        map_direct(rows, lambda row: {"n": 1}, out, workers=workers, remove_columns=["value"])


def test_a_row_has_the_same_blob_beside_any_other():
    row = {
        "text": "a" * 99_999,
        "numbers": [1, 2.5, None],
        "ids": {3, 1, 2},
        "pairs": {(1, 2), (3, 4)},
    }
    for own in (row, {"text": "a", "numbers": [1, 2.5, None]}):
        assert (
            pickled_rows([own, {"tags": {"a", "b"}}])[:1] == pickled_rows([own]) == pickled([own])
        )

"""Steps that use deferred annotations, template strings, lazy imports and frozen dicts."""

import sys

import pytest
from jobs import run, script

RUN = """
from prefect_chunks import map_direct
result = map_direct(range(2), f, "out", workers=int(sys.argv[1]))
print(result.calls, result.load()["v"][0])
"""
FROM_3_15 = pytest.mark.skipif(sys.version_info < (3, 15), reason="The syntax is Python 3.15's.")
HELPERS = "def word(): return 'WORD'"
JOBS = [
    pytest.param(
        """
import dataclasses, typing, helpers
if typing.TYPE_CHECKING:
    from absent import Row

@dataclasses.dataclass
class Note:
    row: Row
    def text(self, other: Row = None) -> Row: return helpers.word()

def f(row: Row) -> Row: return {"v": Note(row).text()}
""",
        id="names for type checkers",
    ),
    pytest.param(
        """
import pydantic
class Reply(pydantic.BaseModel):
    inner: Inner
class Inner(pydantic.BaseModel):
    WORD: int
def f(row): return {"v": Reply.model_json_schema()["$defs"]["Inner"]["required"][0]}
""",
        id="an unquoted forward reference",
    ),
    pytest.param(
        """
import dataclasses, typing, pydantic
class Typed(typing.TypedDict):
    WORD: int
@dataclasses.dataclass
class Data:
    typed: Typed
class Plain:
    data: Data
def f(row):
    schema = pydantic.TypeAdapter(typing.get_type_hints(Plain)["data"]).json_schema()
    return {"v": schema["$defs"]["Typed"]["required"][0]}
""",
        id="annotations of the script's classes",
    ),
    pytest.param(
        """
PROMPT = t"Say {'WORD'}"
def f(row): return {"v": t"{PROMPT.values[0]}".values[0]}
""",
        id="template strings",
    ),
    pytest.param(
        "lazy from helpers import word\ndef f(row): return {'v': word()}",
        id="a lazy name",
        marks=FROM_3_15,
    ),
    pytest.param(
        "lazy import helpers\nlazy import absent\ndef f(row): return {'v': helpers.word()}",
        id="a lazy module",
        marks=FROM_3_15,
    ),
    pytest.param(
        "WORDS = frozendict(a='WORD')\ndef f(row): return frozendict(v=WORDS['a'])",
        id="frozen dicts",
        marks=FROM_3_15,
    ),
]


@pytest.mark.parametrize("code", JOBS)
def test_an_edit_is_paid_for_and_a_rerun_is_not(tmp_path, code):
    def job(word, workers):
        script(tmp_path / "helpers.py", HELPERS.replace("WORD", word))
        command = script(tmp_path / "job.py", f"import sys\n{code}{RUN}".replace("WORD", word))
        return run([*command, workers], cwd=tmp_path).stdout

    assert [job("old", 1), job("old", 0), job("new", 1)] == ["2 old\n", "0 old\n", "2 new\n"]

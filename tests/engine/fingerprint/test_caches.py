"""An edited file behind a cache, in a process that runs a job twice."""

import pytest
from jobs import run, script

CACHES = {
    "functools": ("@functools.cache\ndef prompt(): return read()", "prompt.cache_clear()"),
    "dict": (
        "SEEN = {}\ndef prompt():\n    if 'p' not in SEEN: SEEN['p'] = read()\n    return SEEN['p']",
        "getattr(globals()['SE' + 'EN'], 'clear')()",
    ),
    "global": (
        "TEXT = None\ndef prompt():\n    global TEXT\n    TEXT = TEXT or read()\n    return TEXT",
        "globals()['TE' + 'XT'] = None",
    ),
}
JOB = """
import functools, pathlib
from prefect_chunks import ChunksError, map_direct

def read():
    return pathlib.Path("prompt.txt").read_text()
{}
async def ask(row):
    return {{"said": prompt()}}

def job():
    return map_direct(range(2), ask, "out").load()["said"][:]

pathlib.Path("prompt.txt").write_text("old")
assert job() == ["old", "old"]
pathlib.Path("prompt.txt").write_text("new")
try:
    print(job())
except ChunksError as error:
    print(error)
{}
assert job() == ["new", "new"]
"""


@pytest.mark.parametrize("kind", CACHES)
def test_the_run_stops_until_the_cache_is_emptied(tmp_path, kind):
    done = run(script(tmp_path / "job.py", JOB.format(*CACHES[kind])), cwd=tmp_path)
    assert "the file prompt.txt changed, and the cache" in done.stdout

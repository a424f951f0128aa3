"""Files that rows name, edits during a run, `depends_on`, and what checking costs."""

import functools
import importlib.metadata
import json
import logging
import os
import shutil
import socket
import sqlite3
import sys
import threading
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from jobs import run, script
from PIL import Image

from prefect_chunks import ChunksError, map_direct, plan, step
from prefect_chunks.engine.fingerprint import digests
from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.versions import read_manifest

HEAD = """
import functools, io, os, socket, sqlite3, subprocess, time, PIL.Image, pyarrow.csv
from pathlib import Path
def v_in(path): return pyarrow.csv.read_csv(path)["v"][0].as_py()
def put(path): Path(path).write_text(str(time.time()))
"""
WORKERS = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def load(import_anew):
    return lambda code: import_anew(HEAD + code).f


def table(n, value):
    os.makedirs("tables", exist_ok=True)
    with open(f"tables/{n}.csv", "w") as file:
        file.write(f"v\n{value}\n")
    return {"id": n, "name": f"{n}.csv", "path": f"tables/{n}.csv"}


def outcome(rows, f, **options):
    result = map_direct(rows, f, "out", **{"workers": 0, **options})
    return result.calls, result.load()["v"][:]


BY_ROW = {
    "a path": "def f(row): return {'v': int(open(row['path']).read()[2:])}",
    "a native reader": "def f(row): return {'v': v_in(row['path'])}",
    "a name in a folder": "TABLES = Path(__file__).parent / 'tables'\n"
    "def f(row): return {'v': v_in(TABLES / row['name'])}",
    "a folder in an attribute": "class f:\n"
    " def __init__(self, folder='tables'): self.folder = folder\n"
    " def __call__(self, row): return {'v': v_in(os.path.join(self.folder, row['name']))}",
    "an id": "def f(row): return {'v': int(Path(f\"tables/{row['id']}.csv\").read_text()[2:])}",
}


@pytest.mark.parametrize(
    ("way", "workers"), [*((way, 0) for way in BY_ROW), ("a name in a folder", 2)]
)
def test_one_replaced_or_new_file_costs_one_call(load, way, workers):
    f, rows = load(BY_ROW[way]), [table(n, n) for n in range(4)]
    options = {"workers": workers, "chunk_size": 2}
    assert outcome(rows, f, **options) == (4, [0, 1, 2, 3])
    table(2, 7)
    assert outcome(rows, f, **options) == (1, [0, 1, 7, 3])
    assert outcome([*rows, table(4, 4)], f, **options) == (1, [0, 1, 7, 3, 4])


def test_a_file_beside_the_one_that_a_row_names_costs_that_row(load):
    f = load("def f(row): return {'v': v_in(Path(row['picture']).with_suffix('.csv'))}")
    rows = [{"picture": table(n, n)["path"].replace(".csv", ".jpg")} for n in range(3)]
    assert outcome(rows, f) == (3, [0, 1, 2])
    table(1, 7)
    assert outcome(rows, f) == (1, [0, 7, 2])


def test_a_file_behind_a_cache_binds_every_row_that_names_it(load):
    f = load(
        "@functools.cache\ndef read(n): return int(open(f'tables/{n}.csv').read()[2:])\n"
        "def f(row): return {'v': read(row['id'])}"
    )
    rows = [table(n, n) | {"at": at} for at, n in enumerate([5, 6, 5, 6, 6])]
    assert outcome(rows, f, workers=1) == (5, [5, 6, 5, 6, 6])
    table(5, 1)
    assert outcome(rows, f, workers=1) == (5, [1, 6, 1, 6, 6])
    assert outcome([*rows, table(7, 7) | {"at": 5}], f) == (1, [1, 6, 1, 6, 6, 7])


@pytest.mark.parametrize(
    "cache",
    [
        "@functools.cache\ndef read(n): return v(n)",
        "read = functools.cache(lambda n: v(n))",
        "HELD = {}\ndef read(n):\n if n not in HELD: HELD[n] = v(n)\n return HELD[n]",
    ],
)
def test_a_file_behind_a_cache_binds_the_rows_that_get_it_by_another_value(load, cache):
    f = load(
        "def v(n): return int(open(f'tables/{n}.csv').read()[2:])\n"
        f"{cache}\ndef f(row): return {{'v': read(row['lang'][:2])}}"
    )
    table("en", 1)
    rows = [{"lang": "en"}, {"lang": "en-GB"}]
    assert outcome(rows, f, workers=1) == (2, [1, 1])
    table("en", 2)
    assert outcome(rows, f, workers=1) == (2, [2, 2])


SECOND_FILE = {
    "a decorator": "read = functools.cache(v)",
    "a dict": "def read(n):\n if n not in HELD: HELD[n] = v(n)\n return HELD[n]",
    "an alias": "def read(n):\n held = HELD\n if n not in held: held[n] = v(n)\n return held[n]",
    "a setter": "def keep(n, value): HELD[n] = value\n"
    "def read(n):\n if n not in HELD: keep(n, v(n))\n return HELD[n]",
    "a thread": "async def get(n):\n if n not in HELD: HELD[n] = await asyncio.to_thread(v, n)\n"
    " return HELD[n]\ndef read(n): return asyncio.run(get(n))",
    "templates": "import jinja2\nENV = jinja2.Environment(loader=jinja2.FileSystemLoader('tables'))\n"
    "def read(n): return int(ENV.get_template(f'{n}.csv').render()[2:])",
}


@pytest.mark.parametrize("cache", SECOND_FILE)
def test_a_row_that_names_one_cached_file_is_bound_by_a_second(load, cache):
    f = load(
        "import asyncio\nHELD = {}\ndef v(n): return int(open(f'tables/{n}.csv').read()[2:])\n"
        f"{SECOND_FILE[cache]}\n"
        "def f(row): return {'v': read(row['lang']) + read(row['region'][:2])}"
    )
    rows = [{"lang": "en", "region": "en-GB"}, {"lang": "de", "region": "en-US"}]
    table("en", 1), table("de", 10)
    assert outcome(rows, f) == (2, [2, 11])
    table("en", 2)
    assert plan(rows, f, "out").calls == 2


def test_a_file_that_was_cached_before_the_run_counts_beside_those_that_rows_name(load):
    table("en", 1), table("de", 10)
    f = load(
        "@functools.cache\ndef read(n): return int(open(f'tables/{n}.csv').read()[2:])\nread('en')\n"
        "def f(row): return {'v': read(row['lang']) + read(row['region'][:2])}"
    )
    rows = [{"lang": "de", "region": "en-US"}]
    assert outcome(rows, f) == (1, [11])
    table("en", 2)
    assert plan(rows, f, "out").calls == 1


def test_each_new_file_behind_a_cache_that_earlier_runs_filled_costs_one_call(load):
    f = load(
        "@functools.cache\ndef text(n): return open(f'tables/{n}.csv').read()\n"
        "def f(row): return {'v': text(row['id'])}"
    )
    rows = []
    for n in (5, 6, 7):
        rows.append(table(n, n))
        assert outcome(rows, f)[0] == 1


def test_a_cache_of_something_else_leaves_a_file_to_its_row(load):
    f = load(
        "@functools.cache\ndef scale(n): return n\ndef f(row, column='v'):\n"
        " row[column] = int(open(f\"tables/{row['id']}.csv\").read()[2:] if row['id'] else 0) * scale(1)\n"
        " return row"
    )
    rows = [table(n, n) for n in (0, 5, 6)]
    outcome(rows, f)
    table(6, 7)
    assert plan(rows, f, "out").calls == 1


def test_a_file_behind_a_cache_binds_the_calls_that_end_before_the_one_that_opened_it(load):
    f = load(
        "import asyncio\n@functools.cache\n"
        "def read(n): return int(open(f'tables/{n}.csv').read()[2:])\n"
        "async def f(row):\n v = read(row['lang'][:2])\n await asyncio.sleep(row['wait'])\n"
        " return {'v': v}"
    )
    rows = [{"lang": lang, "wait": 0.0} for lang in ("en", "en", "en-GB")]
    rows[0]["wait"] = 0.3
    for value in (1, 2):
        table("en", value)
        assert outcome(rows, f, workers=1, chunk_size=3) == (3, [value] * 3)


def test_a_dict_that_a_call_makes_for_itself_is_no_cache(load):
    f = load(
        "def f(row):\n found = {}\n"
        " if n := row['id']: found[n] = int(open(f'tables/{n}.csv').read()[2:])\n"
        " return {'v': found.get(n)}"
    )
    rows = [table(5, 5), table(6, 6), {"id": None}]
    outcome(rows, f)
    table(6, 7)
    assert outcome(rows, f) == (1, [5, 7, None])


@pytest.mark.parametrize("way", ["a handler", "an open file", "redirected output"])
def test_the_jobs_own_log_is_not_among_those_that_the_step_lists(load, way):
    f = load("def f(row): return {'v': sum('BAD' in p.read_text() for p in Path().glob('*.log'))}")
    with ExitStack() as stack:
        log = stack.enter_context(open("job.log", "a" if way == "an open file" else "w"))
        if way == "a handler":
            logging.root.addHandler(handler := logging.FileHandler("job.log", "w", delay=True))
            stack.callback(handler.close)
            stack.callback(logging.root.removeHandler, handler)
        elif way == "redirected output":
            stack.callback(os.close, before := os.dup(2))
            stack.callback(os.dup2, before, 2)
            os.dup2(log.fileno(), 2)
        assert outcome(range(1), f) == (1, [0])
        print("done", file=log, flush=True)
        assert plan(range(1), f, "out").calls == 0
        Path("server.log").write_text("BAD")
        assert outcome(range(1), f) == (1, [1])


def test_a_secret_that_counts_is_still_not_shown(load):
    f = load("HASH_SECRET = 'pepper-2025!'\ndef f(row): raise ValueError(HASH_SECRET)")
    with pytest.raises(ChunksError, match=r"ValueError: \*\*\*") as raised:
        outcome(range(1), f)
    assert "pepper" not in str(raised.value)


def test_a_librarys_function_as_a_step_does_not_make_the_library_the_project(out):
    import pandas

    assign = functools.partial(pandas.DataFrame.assign, v=1)
    assert Fingerprint([assign], {}).code.keys() == {"the assign that is given"}
    result = map_direct(range(1), assign, out, batched=True, batch_format="pandas", workers=0)
    assert result.load()[0] == {"index": 0, "v": 1}


@pytest.mark.slow
def test_a_tokenizer_is_a_transform(out):
    import tokenizers
    import transformers

    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"p": 0, "x": 1}, unk_token="p"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    for calls in (1, 0):
        result = map_direct([{"text": "x"}], tokenizer, out, batched=True, input_columns="text")
        assert (result.calls, result.load()["input_ids"][:]) == (calls, [[1]])


def test_a_file_that_was_missing_costs_its_row_when_it_appears(load):
    f = load("def f(row): return {'v': os.path.exists(row['path'])}")
    rows = [table(0, 0), {"path": "tables/1.csv"}]
    assert outcome(rows, f) == (2, [True, False])
    table(1, 1)
    assert outcome(rows, f) == (1, [True, True])


@pytest.mark.parametrize("independent", [False, True])
def test_a_file_costs_the_batch_that_names_it(load, independent):
    f = load("def f(batch): return {'v': [v_in(p) for p in batch['path']]}")
    rows = [table(n, n) for n in range(4)]
    options = {"batched": True, "batch_size": 2, "independent": independent}
    outcome(rows, f, **options)
    table(3, 7)
    calls, values = outcome(rows, f, **options)
    assert (calls, values) == (1, [0, 1, 2, 7])


def test_one_replaced_picture_that_is_stored_by_path_costs_one_call(load, tmp_path):
    import datasets

    f, paths = load("def f(row): return {'v': row['image'].width}"), []
    for n in (1, 2, 3):
        paths.append(str(tmp_path / f"{n}.png"))
        Image.new("L", (n, 1)).save(paths[-1])
    rows = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    assert outcome(rows, f) == (3, [1, 2, 3])
    Image.new("L", (9, 1)).save(paths[1])
    assert outcome(rows, f) == (1, [1, 9, 3])


@WORKERS
@pytest.mark.parametrize("read", ["int(open('tables/0.csv').read()[2:])", "v_in('tables/0.csv')"])
def test_a_file_that_is_edited_during_a_run_leaves_no_stale_row(load, read, workers):
    f = load(
        "def f(row):\n"
        f" value = {read}\n"
        " if row['index'] == 1 and value == 1: os.system('printf \"v\\\\n2\\\\n\" > tables/0.csv')\n"
        " return {'v': value}"
    )
    table(0, 1)
    with pytest.raises(ChunksError, match=r"the file tables/0\.csv changed"):
        outcome(range(4), f, workers=workers, chunk_size=1)
    assert outcome(range(4), f, workers=workers, chunk_size=1)[1] == [2, 2, 2, 2]


WRITERS = {
    "text": "open('tables/0.csv').read()\n if row['index'] > 1: open('tables/0.csv', 'a').write('1')",
    "sqlite": "db = sqlite3.connect('cache.db')\n"
    " if row['index'] > 1: db.execute(f'create table t{row[\"index\"]} (n)')\n"
    " db.commit()",
    "native": "if row['index'] > 1: pyarrow.csv.write_csv(pyarrow.table({'v': [time.time()]}), "
    "f\"tables/{row['index']}.csv\")",
}


@pytest.mark.parametrize(("way", "workers"), [*((way, 0) for way in WRITERS), ("sqlite", 2)])
def test_a_file_that_only_later_rows_write_fails_no_run_and_costs_nothing(load, way, workers):
    f = load(f"def f(row):\n {WRITERS[way]}\n return {{'v': 1}}")
    table(0, 0)
    calls = [outcome(range(n), f, workers=workers, chunk_size=1)[0] for n in (2, 4, 5, 5)]
    assert calls == [2, 2, 1, 0]


DATABASES = {
    "a connection for each call": ("", "db = sqlite3.connect('names.db')"),
    "a connection that stays open": (
        "db = sqlite3.connect('names.db', check_same_thread=False)",
        "",
    ),
    "a connection that the script set up": (
        "db = sqlite3.connect('names.db', check_same_thread=False)\n"
        "db.executescript('create table if not exists t (v); insert into t select 0 where 0')",
        "",
    ),
    "beside one that the step writes": (
        "own = sqlite3.connect('seen.db', check_same_thread=False, isolation_level=None)\n"
        "own.execute('create table if not exists seen (n)')",
        "db = sqlite3.connect('names.db'); own.execute('insert into seen values (1)')",
    ),
}


def editing(edit):
    """Makes an edit from outside of the step, between two of its calls. Returns the step's part."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        with listener, listener.accept()[0]:
            edit()

    threading.Thread(target=serve, daemon=True).start()
    return (
        "if row['index'] == 1 and value == 1:\n"
        f"  with socket.create_connection({listener.getsockname()}) as editor: editor.recv(1)"
    )


@pytest.mark.parametrize("mode", ["delete", "wal"])
@pytest.mark.parametrize("way", DATABASES)
def test_a_database_that_another_changes_during_a_run_leaves_no_stale_row(load, way, mode):
    with closing(sqlite3.connect("names.db", check_same_thread=False)) as db:
        db.executescript(f"pragma journal_mode={mode}; create table t as select 1 as v")
        wait = editing(lambda: db.executescript("update t set v = 2"))
        f = load(
            "{}\ndef f(row):\n {}\n".format(*DATABASES[way])
            + f" [(value,)] = db.execute('select v from t')\n {wait}\n return {{'v': value}}"
        )
        with pytest.raises(ChunksError, match=r"the file names\.db changed"):
            outcome(range(4), f)
        assert [outcome(range(4), f) for _ in range(2)] == [(4, [2] * 4), (0, [2] * 4)]


LOGGING = """
from contextlib import closing
def f(row):
    with closing(sqlite3.connect("app.db", timeout=60)) as db, db:
        db.execute("create table if not exists log(n)")
        db.execute("insert into log values (?)", [row["index"]])
        db.execute("select count(*) from log")
        [(value,)] = db.execute("SELECT v FROM Prompts")
    {}
    return {{"v": value}}
"""


def database(mode):
    db = sqlite3.connect("app.db", check_same_thread=False)
    db.executescript(
        f"pragma journal_mode={mode}; create table prompts as select 1 as v; create table other(n)"
    )
    return closing(db)


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_the_tables_that_a_step_only_reads_count_in_a_database_that_it_writes(load, mode):
    f = load(LOGGING.format(""))
    with database(mode) as db:
        assert [outcome(range(4), f) for _ in range(2)] == [(4, [1] * 4), (0, [1] * 4)]
        db.executescript("delete from log; insert into other values (1); vacuum")
        assert outcome(range(5), f) == (1, [1] * 5)
        db.executescript("update prompts set v = 2")
        assert outcome(range(5), f) == (5, [2] * 5)
        db.executescript("update prompts set v = 1")
        assert outcome(range(5), f) == (0, [1] * 5)


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_such_a_table_that_another_changes_during_a_run_leaves_no_stale_row(load, mode):
    with database(mode) as db:
        wait = editing(lambda: db.executescript("update prompts set v = 2"))
        f = load(LOGGING.format(wait.replace("\n", "\n    ")))
        with pytest.raises(ChunksError, match=r"the table prompts of app\.db changed"):
            outcome(range(4), f)
        assert [outcome(range(4), f) for _ in range(2)] == [(4, [2] * 4), (0, [2] * 4)]


ONE = "pyarrow.table({'v': [time.time()]})"
WRITES = {
    "a program": "subprocess.run(['echo', str(row['index'])])",
    "a program's output": "subprocess.run(['touch', f\"tables/made_{row['index']}.csv\"])",
    "a save to memory": "buffer = io.BytesIO(); PIL.Image.new('L', (1, 1)).save(buffer, 'png')",
    "a native save": f"pyarrow.csv.write_csv({ONE}, f\"tables/made_{{row['index']}}.csv\")",
    "a native save by a variable": "path = Path('tables') / f\"{row['index']}.out\"\n"
    f" pyarrow.csv.write_csv({ONE}, path)",
    "a log": "with open('tables/calls.txt', 'a') as log: log.write('x')",
    "a helper's write": "put(os.path.join('tables', 'N%d.CSV'.lower() % row['index']))",
}
COMPUTED = "v_in(f\"tables/{row['index'] // 9}.csv\")"


@pytest.mark.parametrize("read", ["v_in('tables/0.csv')", COMPUTED], ids=["named", "computed"])
@pytest.mark.parametrize("way", WRITES)
def test_a_step_that_writes_leaves_no_stale_row_after_an_edit_during_a_run(load, way, read):
    table(0, 1)
    wait = editing(lambda: table(0, 2))
    f = load(f"def f(row):\n value = {read}\n {WRITES[way]}\n {wait}\n return {{'v': value}}")
    with pytest.raises(ChunksError, match=r"tables/[0*]\.csv changed"):
        outcome(range(4), f)
    assert [outcome(range(4), f) for _ in range(2)] == [(4, [2] * 4), (0, [2] * 4)]


ALIKE = {"files named alike": f"pyarrow.csv.write_csv({ONE}, f\"tables/{{row['index'] + 1}}.csv\")"}


@pytest.mark.parametrize(
    ("way", "workers"),
    [*((way, 0) for way in WRITES | ALIKE), ("a helper's write", 2), ("a native save", 2)],
)
def test_the_other_files_count_in_a_folder_that_the_step_writes_in(load, way, workers):
    f = load(f"def f(row):\n {(WRITES | ALIKE)[way]}\n return {{'v': {COMPUTED}}}")
    options = {"workers": workers, "chunk_size": 1}
    table(0, 1)
    assert [outcome(range(n), f, **options)[0] for n in (2, 3, 3)] == [2, 1, 0]
    os.remove("out/_versions/digests.json")  # A kill loses what the run has learned of its writes.
    assert outcome(range(3), f, **options)[0] == 0
    table(0, 2)
    assert outcome(range(3), f, **options) == (3, [2, 2, 2])
    assert outcome(range(3), f, **options)[0] == 0


def test_a_new_file_counts_beside_the_steps_outputs_which_may_be_deleted(load):
    f = load(
        f"def f(row):\n {WRITES['a native save']}\n path = f\"tables/{{row['index'] // 9}}.csv\"\n"
        " return {'v': v_in(path) if os.path.exists(path) else 0}"
    )
    table(7, 7)
    assert outcome(range(2), f) == (2, [0, 0])
    os.remove("tables/made_0.csv")
    assert outcome(range(2), f) == (0, [0, 0])
    table(0, 5)
    assert outcome(range(2), f) == (2, [5, 5])


@pytest.mark.parametrize("way", WRITES | ALIKE)
def test_outputs_that_another_job_left_are_written_over_at_no_cost(load, way):
    f = load(f"def f(row):\n {(WRITES | ALIKE)[way]}\n return {{'v': {COMPUTED}}}")
    table(0, 1)
    map_direct(range(3), f, "earlier", workers=0)
    assert [outcome(range(3), f, chunk_size=1)[0] for _ in range(2)] == [3, 0]


UNSPELLED = {
    "a path from a function": "def where(n): return Path('tables', f'{n}.out')\n"
    f"def f(row):\n pyarrow.csv.write_csv({ONE}, where(row['index']))\n return {{'v': V}}",
    "a command in a variable": "def f(row):\n"
    " command = ['touch', 'tables/%d.out' % row['index']]\n subprocess.run(command)\n return {'v': V}",
    "a program's scratch file": "def f(row):\n subprocess.run(['touch', 'tmp.wav'])\n return {'v': V}",
    "a file in an attribute": "class f:\n def __init__(self, path='state.csv'): self.path = path\n"
    f" def __call__(self, row):\n  pyarrow.csv.write_csv({ONE}, self.path)\n  return {{'v': V}}",
    "a table whose name is filled in": "db = sqlite3.connect('log.db', check_same_thread=False)\n"
    "db.execute('create table if not exists calls (n)')\n"
    "def f(row):\n with db: db.execute('insert into %s values (1)' % 'calls')\n return {'v': V}",
}


@pytest.mark.parametrize("way", UNSPELLED)
def test_a_write_to_a_path_that_the_code_does_not_spell_fails_no_run(load, way):
    f = load(f"V = 1\n{UNSPELLED[way]}")
    table(0, 1)
    map_direct(range(3), f, "earlier", workers=0)
    assert [outcome(range(3), f)[0] for _ in range(2)] == [3, 0]
    sys.modules[f.__module__].V = 2
    assert [outcome(range(3), f) for _ in range(2)] == [(3, [2] * 3), (0, [2] * 3)]


def test_depends_on_counts_what_cannot_be_seen_even_under_a_pinned_version(load, place):
    f, folder = load("def f(row): return {'v': 1}"), open_folder(place)
    options = {"depends_on": [place, f"{place}/a.txt"], "version": "1"}
    with pytest.raises(ChunksError, match=r"depends_on names .*, which holds no file"):
        outcome(range(2), f, **options)
    calls = []
    for name, content in [("a.txt", b"1"), ("a.txt", b"1"), ("a.txt", b"2"), ("more/b", b"")]:
        folder.write(name, [content])
        calls.append(outcome(range(2), f, **options)[0])
    assert calls == [2, 0, 2, 2]


def test_unchanged_files_are_not_read_again_and_a_copy_of_them_costs_no_call(load, monkeypatch):
    f, rows = load(BY_ROW["a name in a folder"]), [table(n, n) for n in range(3)]
    time.sleep(0.05)  # A file that was written this instant is never trusted by its time.
    outcome(rows, f, workers=1)
    hashed, blocks = [], digests._blocks

    def counted(*file):
        hashed.append(file)
        yield from blocks(*file)

    monkeypatch.setattr(digests, "_blocks", counted)
    assert (outcome(rows, f)[0], hashed) == (0, [])
    os.rename("tables", "old")
    shutil.copytree("old", "tables")
    assert (outcome(rows, f)[0], len(hashed)) == (0, 3)


def test_a_jobs_files_hold_no_variables_value(load, monkeypatch, tmp_path):
    f = load("def f(row): return {'v': len(os.environ['TONE'] + os.environ['MY_API_KEY'])}")
    monkeypatch.setenv("TONE", "very-private-tone")
    monkeypatch.setenv("MY_API_KEY", "very-private-key")
    outcome(range(1), f)
    stored = b"".join(p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file())
    assert b"env:TONE" in stored
    assert b"very-private" not in stored


def test_a_plan_leaves_an_open_socket_usable(out):
    near, far = socket.socketpair()
    with near, far:
        plan(range(1), lambda row: {"v": near.fileno()}, out)
        near.send(b"x")
        assert far.recv(1) == b"x"


@pytest.mark.parametrize("value", ["list(set('abc'))", "time.time()", "', '.join({'a', 'b'})"])
def test_a_value_that_differs_in_every_process_is_named(load, value):
    f = load(f"LABELS = {value}\nFIXED = sorted(set('abc'))\ndef f(row): return LABELS, FIXED")
    [warning] = Fingerprint([f], {}).warnings
    assert warning.startswith("LABELS differs in every process")


def test_an_attribute_that_differs_in_every_process_is_named(load):
    f = load(
        "class Job:\n def __init__(self): self.day, self.n = time.time(), 1\n"
        " def __call__(self, row): return self.day, self.n\nf = Job()"
    )
    [warning] = Fingerprint([f], {}).warnings
    assert warning.startswith("The attribute day differs in every process")


def test_a_field_whose_default_is_a_time_is_named(load):
    f = load(
        "import dataclasses\n@dataclasses.dataclass\nclass Example:\n text: str\n"
        " at: float = dataclasses.field(default_factory=time.time)\n"
        "ONE = [Example('a')]\ndef f(row): return ONE[0].text"
    )
    [warning] = Fingerprint([f], {}).warnings
    assert warning.startswith("The attribute at differs in every process")


def test_libraries_are_listed_by_the_names_that_install_them(load):
    found = Fingerprint([load("def f(row): return PIL.Image.open(os.devnull)")], {}).libraries
    assert found == {"pillow": importlib.metadata.version("pillow")}


def test_an_object_may_say_what_counts_of_it():
    class Ask:
        def __init__(self, model, retries):
            self.model, self.retries = model, retries

        def __fingerprint__(self):
            return self.model

    a, b, c = (Fingerprint([Ask(*given)], {}).code_version for given in ["a1", "a2", "b1"])
    assert a == b != c


def test_a_step_that_a_function_calls_counts_by_its_function_and_not_by_its_options():
    def version(inner, **options):
        called = step(inner, **options)
        return Fingerprint([lambda row: called(row)], {}).code_version

    one, two = lambda row: 1, lambda row: 2
    assert version(one) == version(one, name="other", workers=3) != version(two)


SCRIPT = """
    from __future__ import annotations
    import asyncio, functools, json, os, openai, pydantic
    from prefect_chunks import map_direct

    class Reply(pydantic.BaseModel):
        steps: list[Step]
    class Step(pydantic.BaseModel):
        n: int

    client = openai.AsyncOpenAI(api_key="none", base_url="http://127.0.0.1:1")
    async def first(row): return {"a": bool(client.chat.completions)}
    async def second(row): return {"b": bool(client.embeddings)}
    @functools.cache
    def one(): return 1
    def parse(row): return {"n": Reply(steps=[{"n": one()}]).steps[0].n, "pid": os.getpid()}

    calls = [map_direct(range(2), f, f.__name__, workers=0).calls for f in (first, second)]
    result = map_direct(range(2), parse, "parsed", workers=1)
    print(json.dumps([*calls, result.calls, result.load()[0]["pid"] != os.getpid()]))
"""


def test_an_unchanged_script_with_a_shared_client_and_later_models_pays_once(tmp_path):
    command = script(tmp_path / "job.py", SCRIPT)
    printed = [json.loads(run(command, cwd=tmp_path).stdout) for _ in range(2)]
    assert printed == [[2, 2, 2, True], [0, 0, 0, True]]


def shout(row):
    with open("prompt.txt") as file:
        return {"v": file.read()}


def test_a_file_counts_in_a_temporary_current_folder_away_from_the_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("first", "second"):
        (tmp_path / "prompt.txt").write_text(text)
        assert outcome([{"id": 0}], shout) == (1, [text])


@WORKERS
def test_a_rows_file_that_is_opened_for_update_counts_unless_the_step_changes_it(load, workers):
    f = load(
        "def f(row):\n with open(row['path'], 'r+') as file:\n  value = int(file.read().split()[1])\n"
        "  if row['id'] == 0: file.write(' seen')\n return {'v': value}"
    )
    rows = [{"id": n, "path": f"tables/{n}.csv"} for n in range(3)]
    for n in range(3):
        table(n, 1)
    assert [outcome(rows, f, workers=workers) for _ in range(2)] == [(3, [1] * 3), (0, [1] * 3)]
    table(2, 5)
    assert outcome(rows, f, workers=workers) == (1, [1, 1, 5])


@WORKERS
def test_a_caption_that_appears_beside_one_rows_file_costs_one_call(load, workers):
    f = load(
        "def f(row):\n caption = Path(row['path']).with_suffix('.txt')\n"
        " return {'v': int(caption.read_text()) if caption.exists() else 0}"
    )
    rows = [{"path": f"tables/{n}.csv"} for n in range(3)]
    for n in range(3):
        table(n, 1)
    assert [outcome(rows, f, workers=workers) for _ in range(2)] == [(3, [0] * 3), (0, [0] * 3)]
    for value in (7, 8):
        with open("tables/1.txt", "w") as file:
            file.write(str(value))
        assert outcome(rows, f, workers=workers) == (1, [0, value, 0])


@WORKERS
@pytest.mark.parametrize("fills", [False, True], ids=["only read", "filled by the step"])
def test_many_missing_files_that_no_row_names_count_as_their_folder(load, fills, workers):
    f = load(
        "def f(row):\n known = Path('known', '%x.txt' % (row['index'] * 7919 + 10**6))\n"
        " value = int(known.read_text()) if known.exists() else 0\n"
        + " known.write_text('0')\n" * fills
        + " return {'v': value}"
    )
    os.mkdir("known")
    assert [outcome(range(600), f, workers=workers)[0] for _ in range(2)] == [600, 0]
    assert max(len(section.reads) for section in read_manifest(open_folder("out")).sections) < 250
    if not fills:
        with open(f"known/{599 * 7919 + 10**6:x}.txt", "w") as file:
            file.write("5")
        assert outcome(range(600), f, workers=workers)[1] == [0] * 599 + [5]


def test_a_log_line_that_reads_another_column_costs_nothing_and_leaves_no_stale_row(load):
    code = "import logging\ndef f(row):\n %s\n return {'v': row['n']}"
    rows = [{"n": n, "id": n} for n in range(3)]
    assert outcome(rows, load(code % "pass")) == (3, [0, 1, 2])
    assert outcome(rows, load(code % "logging.debug(row['id'])")) == (0, [0, 1, 2])
    assert outcome([{"n": 7, "id": 0}, *rows[1:]], load(code % "pass")) == (1, [7, 1, 2])

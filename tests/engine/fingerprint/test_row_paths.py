"""Folders that rows name, and files that one step writes for the next."""

import os
import shutil
from pathlib import Path

import polars
import pytest

from prefect_chunks import ChunksError, map_direct, step

HEAD = """
import glob, os, subprocess, polars
from pathlib import Path
"""


@pytest.fixture
def load(import_anew):
    return lambda code: import_anew(HEAD + code)


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def case(n):
    put(f"cases/{n}/signal.csv", f"v\n{n}\n")
    put(f"cases/{n}/meta.json", "{}")
    return {"id": n, "folder": f"cases/{n}", "file": "signal.csv", "stem": "signal"}


def outcome(rows, steps, **options):
    result = map_direct(rows, steps, "out", workers=0, **options)
    return result.calls, result.load()["v"][:]


def returning(expression):
    here = "Path('cases') / str(row['id'])" if "here" in expression else None
    return f"def f(row):\n here = {here}\n return {{'v': {expression}}}"


READS = {
    "a spelled name": "polars.read_csv(f\"{row['folder']}/signal.csv\")",
    "two columns": "polars.read_csv(os.path.join(row['folder'], row['file']))",
    "a column and an extension": "polars.read_csv(f\"{row['folder']}/{row['stem']}.csv\")",
    "beside a file that Python reads": "(here / 'meta.json').read_text() "
    "and polars.read_csv(here / 'signal.csv')",
}
LISTINGS = {
    "iterdir": "len(list(Path(row['folder']).iterdir()))",
    "iterdir by an id": "len(list(here.iterdir()))",
    "walk": "sum(len(files) for _, _, files in Path(row['folder']).walk())",
    "glob in a root_dir": "len(glob.glob('*.*', root_dir=row['folder']))",
    "a test for one file": "1 + os.path.exists(os.path.join(row['folder'], 'META.JSON'.lower()))",
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_native_read_in_a_rows_folder_is_noticed(load, read):
    f, rows = load(returning(f"({read})['v'][0]")).f, [case(n) for n in range(3)]
    assert outcome(rows, f) == (3, [0, 1, 2])
    assert outcome(rows, f) == (0, [0, 1, 2])
    put("cases/1/signal.csv", "v\n7\n")
    assert outcome(rows, f) == (3 if "here" in read else 1, [0, 7, 2])


def test_a_rows_folder_that_is_given_to_a_reader_counts_whole(load):
    f = load(returning("polars.read_parquet(row['folder'])['v'].sum()")).f
    rows = [{"folder": f"parts/{n}"} for n in range(2)]
    for row in rows:
        os.makedirs(row["folder"])
        polars.DataFrame({"v": [1]}).write_parquet(f"{row['folder']}/a.parquet")
    assert outcome(rows, f) == (2, [1, 1])
    shutil.copy("parts/1/a.parquet", "parts/1/b.parquet")
    assert outcome(rows, f) == (1, [1, 2])


def test_a_file_that_a_later_step_writes_in_a_rows_folder_costs_nothing(load):
    module = load(
        returning("len(subprocess.check_output(['cat', f\"{row['folder']}/signal.csv\"]))")
        + "\ndef note(row):\n Path(row['folder'], 'note.md').write_text('a')\n return {}"
    )
    rows, steps = [case(0), case(1)], [module.f, step(module.note)]
    assert [outcome(rows, steps) for _ in range(2)] == [(4, [4, 4]), (0, [4, 4])]
    put("cases/1/signal.csv", "v\n77\n")
    assert outcome(rows, steps) == (1, [4, 5])


@pytest.mark.parametrize("listing", LISTINGS.values(), ids=LISTINGS)
def test_a_file_that_leaves_a_rows_folder_or_comes_back_is_noticed(load, listing):
    f, rows = load(returning(listing)).f, [case(n) for n in range(3)]
    assert outcome(rows, f) == (3, [2, 2, 2])
    os.remove("cases/1/meta.json")
    assert outcome(rows, f)[1] == [2, 1, 2]
    put("cases/1/meta.json", "{}")
    assert outcome(rows, f) == (0, [2, 2, 2])


def test_a_new_file_in_a_folder_that_rows_share_costs_one_call(load):
    f = load("def f(row): return {'v': os.path.getsize(f\"{row['in']}/part-{row['id']}.txt\")}").f
    rows = [{"in": "data/texts", "id": n} for n in range(3)]
    for count in (2, 3):
        put(f"data/texts/part-{count - 2}.txt", "a")
        put(f"data/texts/part-{count - 1}.txt", "a")
        assert outcome(rows[:count], f) == (4 - count, [1] * count)


def test_a_value_that_many_rows_paths_share_binds_none_to_the_others_files(load):
    f = load("def f(row): return {'v': open(f\"data/{row['split']}/{row['id']}.txt\").read()}").f
    rows = [{"split": "train", "id": n} for n in range(4)]
    for n in range(4):
        put(f"data/train/{n}.txt", "a")
    assert outcome(rows, f) == (4, [*"aaaa"])
    put("data/train/0.txt", "b")
    assert outcome(rows, f) == (1, [*"baaa"])


def test_a_test_for_one_file_does_not_hide_a_native_read_of_another(load):
    f = load(
        "FOLDER = 'cases'\ndef at(*parts): return '/'.join(map(str, parts))\n"
        "def f(row):\n assert os.path.exists(at(FOLDER, row['id'], 'meta.json'))\n"
        " return {'v': polars.read_csv(at(FOLDER, row['id'], 'signal.csv'))['v'][0]}"
    ).f
    assert outcome([case(0)], f) == (1, [0])
    put("cases/0/signal.csv", "v\n7\n")
    assert outcome([{"id": 0}], f) == (1, [7])


def test_a_program_that_writes_in_the_rows_folder_is_not_called_again(load):
    f = load(returning("subprocess.check_call(['mktemp', '-p', row['folder']])")).f
    rows = [case(0), case(0), case(1)]
    assert [outcome(rows, f)[0] for _ in range(2)] == [3, 0]


def test_a_link_that_is_pointed_at_a_file_of_the_same_size_and_time_is_noticed(load):
    f = load("def f(row): return {'v': open('latest.txt').read()}").f
    for attempt in range(100):  # Until both are written within one tick of the filesystem's clock.
        put("a.txt", "a"), put("b.txt", "b")
        if attempt and os.stat("a.txt").st_ctime_ns == os.stat("b.txt").st_ctime_ns:
            break
    for name in "ab":
        Path("latest.txt").unlink(missing_ok=True)
        os.symlink(f"{name}.txt", "latest.txt")
        assert outcome(range(1), f) == (1, [name])


RENDER = """
def render(row):
    path = f"work/{row['id']}.txt"
    Path(path).write_text(row["text"].upper())
    return {"path": path}
def render_all(batch):
    return {"path": [render({"id": n, "text": t})["path"] for n, t in zip(batch["id"], batch["text"])]}
def read(row):
    return {"v": Path(row["path"]).read_text()}
def read_and_shorten(row):
    text = Path(row["path"]).read_text()
    Path(row["path"]).write_text("")
    return {"v": text, "path": row["path"]}
"""
TEXTS = [{"id": 0, "text": "Ab"}, {"id": 1, "text": "Cd"}]


@pytest.fixture(params=["rows", "batches", "independent"])
def rendering(request, load):
    """Makes steps of which the first writes a file for each row, and the second reads it."""
    os.mkdir("work")

    def rendering(method="upper", second="read"):
        module = load(RENDER.replace("upper", method))
        if request.param == "rows":
            return [step(module.render), getattr(module, second)]
        first = step(module.render_all, batched=True, independent=request.param == "independent")
        return [first, getattr(module, second)]

    return rendering


def test_going_back_writes_a_file_again_that_other_code_or_input_has_replaced(rendering):
    for method, texts in ("upper", ["AB", "CD"]), ("lower", ["ab", "cd"]), ("upper", ["AB", "CD"]):
        assert outcome(TEXTS, rendering(method))[1] == texts
    assert outcome([TEXTS[0], {"id": 1, "text": "x"}], rendering())[1] == ["AB", "X"]
    assert outcome(TEXTS, rendering())[1] == ["AB", "CD"]
    assert outcome(TEXTS, rendering())[0] == 0


def test_so_does_going_back_after_a_trial(rendering):
    outcome(TEXTS, rendering())
    outcome(TEXTS, rendering("lower"), limit=1)
    assert outcome(TEXTS, rendering())[1] == ["AB", "CD"]


def test_a_file_that_a_later_step_or_the_user_changes_is_not_paid_for_again(rendering):
    with pytest.raises(ChunksError):
        outcome(TEXTS, [*rendering(second="read_and_shorten"), step(lambda row: 1 / 0)])
    for _ in range(2):
        assert outcome(TEXTS, rendering(second="read_and_shorten")) == (0, ["AB", "CD"])
    shutil.rmtree("work")
    assert outcome(TEXTS, rendering(second="read_and_shorten")) == (0, ["AB", "CD"])


def test_the_imports_of_a_program_in_a_folder_with_brackets_count(load):
    put("tools [old]/show.py", "from limits import K\nprint(K)")
    f = load(
        "import sys\nPROGRAM = 'tools [old]/show.py'\n"
        "def f(row): return {'v': int(subprocess.check_output([sys.executable, '-B', PROGRAM]))}"
    ).f
    for value in (1, 22):
        put("tools [old]/limits.py", f"K = {value}")
        assert outcome(range(1), f) == (1, [value])

"""Live objects that are replaced, and counters and caches that live in another module."""

import json
import sys

import pytest
from jobs import environment, run, script

FILES = {
    "site-packages/models.py": """
        import threading, time, uuid

        class Model:
            def __init__(self, name, base_url="", api_key=""):
                self.name, self.base_url, self.api_key = name, base_url, api_key
                self.lock, self.calls = threading.Lock(), 0
                self.session, self.started = str(uuid.uuid4()), time.time()

            def ask(self):
                self.calls += 1
                return self.name

        class Opaque:
            def __init__(self, name):
                self.lock, self.ask = threading.Lock(), lambda: name
        """,
    "site-packages/driver.py": """
        import json, linecache, os, runpy, sys, traceback
        from prefect_chunks.engine.fingerprint.code import calling_here, Fingerprint
        from prefect_chunks.engine.fingerprint.digests import Digests
        from prefect_chunks.engine.fingerprint.reads import Recorder
        from prefect_chunks.engine.fingerprint.scope import Scope

        def run(function, calls=1, **arguments):
            found = Fingerprint([function], arguments)
            reads = Recorder(Digests(Scope(found, [], [], {}), {})).reads()
            print(found.code_version + found.arguments_version + "".join(reads.values()), end=" ")
            with calling_here(found, [function], arguments):
                for n in range(calls):
                    function({"n": n}, **arguments)

        def cells(*texts, notebook=True):
            # As IPython does, which keeps each cell in `In` and in linecache. A REPL does neither.
            sys.modules["__main__"] = type(sys)("__main__")
            namespace = vars(sys.modules["__main__"])
            for n, text in enumerate([os.environ["HEAD"], *texts]):
                name, text = f"<cell {n}>", text + "\\n"
                if notebook:
                    namespace["In"] = namespace["_ih"] = [*namespace.get("In", [""]), text]
                    linecache.cache[name] = len(text), None, text.splitlines(True), name
                exec(compile(text, name, "exec"), namespace)

        def main(folder, names):
            sys.path.insert(0, folder)
            for name in names:
                if not os.fork():
                    sys.argv[1:], os.environ["CHOICE"] = [name], name
                    try:
                        runpy.run_path(folder + "/main.py", run_name="__main__")
                    except BaseException:
                        traceback.print_exc()
                        os._exit(1)
                    sys.stdout.flush()
                    os._exit(0)
                assert os.wait()[1] == 0
        """,
    "helpers.py": """
        from models import Model
        model = Model("a")
        CACHE, MEMO = {}, {}
        LOG = []
        TOTALS = {"rows": 0}
        calls = 0

        def ask(row):
            return model.ask()

        def remember(n):
            return MEMO.setdefault(n, n * 2)
        """,
}
HEAD = """import argparse, os, sys, helpers
from driver import cells, run
from models import Model, Opaque
"""
F = "def f(row): return model.ask()\n"
A, B = "model = Opaque('a')\n", "model = Opaque('b')\n"
GO = "run(f)\n"
CACHING = "def f(row): return helpers.CACHE.setdefault(row['n'], 1)\n"
REMEMBERING = "def f(row): return helpers.remember(row['n'])\n"


def cells(*texts, notebook=True):
    return f"cells(*[t.replace('?', sys.argv[1]) for t in {texts!r}], notebook={notebook})"


def two_jobs(statement):
    """The first job makes calls in the first process only, as when its rows are then reused."""
    return (
        f"def f(row): {statement}\ndef g(row): {statement}; return 1\n"
        "run(f, calls=3 * (sys.argv[1] == 'a'))\nrun(g)"
    )


def sharing_an_object(first, second):
    """As `two_jobs`, where each calls some methods of one object."""
    return (
        "class Client:\n def __init__(self): self.used, self.seen, self.words = 0, {}, []\n"
        " def ask(self, n): self.used += n + 1; return self.seen.setdefault(n, n)\n"
        " def learn(self, n): self.words.append(n)\n"
        " def known(self): return self.words\n"
        f"client = Client()\ndef f(row): {first}\ndef g(row): return {second}\n"
        "run(f, calls=3 * (sys.argv[1] == 'a'))\nrun(g)"
    )


# A script, its argument in each of several processes, and which of the versions are equal.
CASES = {
    "a later cell": (cells(A + F, GO, B, GO, A, GO), "a", "010"),
    "cells of their own": (cells(A, F, GO, B, GO, B, GO), "a", "011"),
    "a new kernel": (cells(A + F, "model = Opaque('?')", GO), "aba", "010"),
    "a timed cell": (
        cells(
            "def run_cell_magic(*a): exec(a[2], globals())",
            A + F,
            "run_cell_magic('time', '', 'model = Opaque(\"?\")')",
            GO,
        ),
        "aba",
        "010",
    ),
    "a cell that wraps it": (cells("model = Opaque('?')", "model = model", F, GO), "aba", "010"),
    "a cell that sets an attribute": (cells(A + F, GO, "model.ask = str", GO), "a", "01"),
    "a cell that tries it": (cells(A + F, GO, "model.ask()", GO), "a", "00"),
    "a cell that is run again": (
        cells("model = Model('a')", "model.ask()", F, GO, "model = Model('a')", GO),
        "a",
        "00",
    ),
    "a name that was set before the object was built again": (
        cells("n = 'a'", "model = Model(n)", "n = 'b'", F, GO, "model = Model(n)", GO),
        "a",
        "01",
    ),
    "a REPL": (
        cells(F, *(f"model = Model({n!r}); run(f)" for n in "abab"), notebook=False),
        "a",
        "0101",
    ),
    "a REPL and an opaque object": (cells(A, F, GO, B, GO, GO, notebook=False), "a", "011"),
    "a script that rebinds": (A + F + GO + B + GO + GO, "aa", "011011"),
    "a loop over objects": (F + "for model in map(Opaque, 'ab'): run(f)", "aa", "0101"),
    "a loop in a function": (
        "def main():\n for name in 'aba':\n  model = Opaque(name)\n  run(lambda row: model.ask())\n"
        "main()",
        "aa",
        "010010",
    ),
    "a loop over arguments": (
        "for n in 'aba': run(lambda row, model: model.ask(), model=Model(n))",
        "aa",
        "010010",
    ),
    "a function that rebinds": (
        f"{F}def use(name):\n global model\n model = Model(name)\nfor n in 'aba': use(n); run(f)",
        "a",
        "010",
    ),
    "another module's variable": (
        "helpers.model = Opaque(sys.argv[1])\nrun(helpers.ask)",
        "aba",
        "010",
    ),
    "sys.argv": ("model = Opaque(sys.argv[1])\n" + F + GO, "aba", "010"),
    "a parameter": (
        "def main(name):\n model = Opaque(name)\n run(lambda row: model.ask())\nmain(sys.argv[1])",
        "aba",
        "010",
    ),
    "a factory": (
        "def make(name):\n model = Model(name)\n return lambda row: model.ask()\n"
        "run(make(sys.argv[1]))",
        "aba",
        "010",
    ),
    "a parser": (
        "p = argparse.ArgumentParser()\np.add_argument('name')\n"
        "def build(): return Model(p.parse_args().name)\nmodel = build()\n" + F + GO,
        "aba",
        "010",
    ),
    "the environment": ("model = Opaque(os.environ['CHOICE'])\n" + F + GO, "aba", "010"),
    "the environment in a helper": (
        "def build(): return Opaque(os.getenv('CHOICE'))\nmodel = build()\n" + F + GO,
        "aba",
        "010",
    ),
    "the environment in a constructor": (
        "class Job:\n def __init__(self): self.model = Model(os.environ.get('CHOICE'))\n"
        " def __call__(self, row): return self.model.ask()\nrun(Job())",
        "aba",
        "010",
    ),
    "a key from the environment": (
        "model = Model('a', api_key='q8Zr2mXv7Lp4Tn9W' + os.environ['CHOICE'])\n" + F + GO,
        "ab",
        "00",
    ),
    "a key in a header": (
        "import httpx\nmodel = httpx.Client(headers={'X-Api-Key': 'q8Zr2mXv7Lp4Tn9W' + sys.argv[1]},"
        " base_url='http://a')\nrun(lambda row: model.base_url)",
        "ab",
        "00",
    ),
    "a loop whose function counts": (
        "n = [0]\ndef f(row): n[0] += 1; return n[0], model.ask()\n"
        "for model in map(Opaque, 'abc'): run(f, calls=sys.argv[1] == 'a')",
        "ab",
        "012012",
    ),
    "real clients that are built again": (
        "import httpx\nfor n in (5, 5, 6):\n run(lambda row, c: 1, c=httpx.Client(params={'n': n}))",
        "a",
        "001",
    ),
    "a shared counter": (two_jobs("helpers.calls += 1"), "ab", "0101"),
    "a shared log": (two_jobs("helpers.LOG.append(row)"), "ab", "0101"),
    "shared totals": (two_jobs("helpers.TOTALS['rows'] += 1"), "ab", "0101"),
    "a shared object's counter and cache": (
        sharing_an_object("client.ask(row['n'])", "client.ask(-1)"),
        "ab",
        "0101",
    ),
    "a shared object that one job fills for the other": (
        sharing_an_object("client.learn(client.ask(row['n']))", "client.ask(-1), client.known()"),
        "ab",
        "0102",
    ),
    "a counter that is read": (
        "def f(row): helpers.calls += 1; return helpers.calls\n"
        "helpers.calls = ord(sys.argv[1])\n" + GO,
        "aba",
        "010",
    ),
    "a log in a module that is passed on": (
        "def f(row): helpers.LOG.append(1); return str(vars(helpers))\n"
        "helpers.LOG.append(sys.argv[1])\n" + GO,
        "aba",
        "010",
    ),
    "a cache that runs fill": (CACHING + GO + "run(f, calls=2)\n" + GO, "ab", "000000"),
    "a helper's warm cache": (REMEMBERING + "f({'n': sys.argv[1]})\n" + GO + GO, "ab", "0000"),
    "a cache that is loaded": (
        CACHING + "def load(into): into[0] = sys.argv[1]\nload(helpers.CACHE)\n" + GO,
        "aba",
        "010",
    ),
    "a helper's cache that is set": (
        REMEMBERING + "helpers.MEMO[0] = sys.argv[1]\n" + GO,
        "aba",
        "010",
    ),
    "a helper's cache that is set between runs": (
        REMEMBERING + GO + GO + "from helpers import MEMO as M\nM.update({0: 7})\n" + GO,
        "a",
        "001",
    ),
    "a cache that a later cell sets": (
        cells("C = {}\ndef f(row): return C.setdefault(0, 1)", GO, GO, "C[0] = 2", GO),
        "a",
        "001",
    ),
}
EACH = """
    import json, sys, driver
    for folder, names in json.loads(sys.argv[1]):
        driver.main(folder, names)
        print(flush=True)
"""


def write_project(folder, main):
    script(folder / "helpers.py", FILES["helpers.py"])
    script(folder / "main.py", HEAD + main + "\n")
    return str(folder)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("state")
    for name, text in FILES.items():
        script(root / name, text)
    return root


@pytest.fixture(scope="module")
def versions(root):
    """For each case, the version of every run that it makes."""
    cases = {name: case[:2] for name, case in CASES.items()}
    jobs = [
        [write_project(root / f"case{n}", main), names]
        for n, (main, names) in enumerate(cases.values())
    ]
    command = script(root / "site-packages/each.py", EACH)
    lines = run([*command, json.dumps(jobs)], env=environment(HEAD=HEAD)).stdout.splitlines()
    return dict(zip(cases, map(str.split, lines), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_the_version_changes_exactly_when_the_rows_can(versions, case):
    distinct = list(dict.fromkeys(versions[case]))
    assert "".join(str(distinct.index(found)) for found in versions[case]) == CASES[case][2]


def test_workers_use_the_model_that_replaced_a_modules_own(root, tmp_path):
    main = """from prefect_chunks import map_direct
def answer():
    print(map_direct(range(1), lambda row: {"v": helpers.ask(row)}, "out").load()[0]["v"])
answer()
helpers.model = Model("b")
answer()"""
    write_project(tmp_path, main)
    env = environment(PYTHONPATH=str(root / "site-packages"))
    assert run([sys.executable, "-B", "main.py"], cwd=tmp_path, env=env).stdout == "a\nb\n"

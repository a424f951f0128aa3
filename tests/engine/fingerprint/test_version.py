"""What makes a transform another transform, and what does not."""

import json
import logging
import re
import shutil

import httpx
import pytest
from jobs import environment, numbered, run, script

from prefect_chunks import map_direct

PROJECT = {
    "helpers.py": """
        LIMIT = 10
        UNUSED = 1

        def clean(text):
            return text.strip()[:LIMIT]

        def unrelated():
            return "one"
        """,
    "lazy.py": "def late(text): return text.lower()\ndef other(): return 'a'",
    "prompt.j2": "Hello {{ name }}",
    "clients.py": "import sqlite3\nSHARED = sqlite3.connect(':memory:', detect_types=0)",
    "pkg/__init__.py": "",
    "pkg/deep.py": "DEPTH = 3",
    "job.py": """
        import argparse, dataclasses, enum, functools, logging, os, random, re, sqlite3, threading, typing
        from random import uniform
        from clients import SHARED
        from pathlib import Path
        import httpx, jinja2, numpy as np, pandas as pd, pydantic
        import helpers

        API_KEY = "a1b2c3d4e5f6a1b2c3d4"
        HERE = Path(__file__).parent / "data"
        PATTERN = re.compile("[a-z]+")
        WEIGHTS = np.arange(5000) * 2
        TABLE = pd.DataFrame({"word": ["x", "y"]})
        STOP = {"the", "a", "an", "of"}
        SPECIAL = {"pad_token": "<pad>", "max_tokens": 64}
        MODEL = "small"
        CACHE, CALLS = {}, []
        REGISTRY = {}
        LOCK, LOG = threading.Lock(), logging.getLogger("job")
        CLIENT = httpx.Client(base_url="http://localhost/" + MODEL, headers={"Authorization": "Bearer abc"})
        args = argparse.Namespace(prompt="Say", workers=2)

        TEXT_KEY, LOCAL = "answer_gpt4_turbo_2024", True
        DEVICE = None
        SEEDED = np.random.default_rng(5)
        DEEP = functools.reduce(lambda inner, _: {"next": inner}, range(600), {})
        TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE.parent))
        TEMPLATE = TEMPLATES.get_template("prompt.j2")
        httpx.limit_for_all = 11
        if LOCAL:
            STORE = sqlite3.connect(":memory:")
        STORE.execute("create table words (word)")

        def device():
            global DEVICE
            DEVICE = DEVICE or "cpu"
            return DEVICE
        vars().update(DEVICE="gpu")

        class Reply(typing.TypedDict):
            score: int

        def register(name):
            REGISTRY[name] = len(name)
        register("early")

        class Mode(enum.Enum):
            FAST = "quick"

        @dataclasses.dataclass
        class Config:
            temperature: float = 0.5

        class Answer(pydantic.BaseModel):
            text: str = pydantic.Field(description="The answer")

        class Base:
            def prefix(self):
                return "base"

        class Scorer(Base):
            def __init__(self, scale):
                self.scale, self.lock = scale, threading.Lock()
                self.database = sqlite3.connect(":memory:")

            def score(self, text):
                return self.prefix() + text * self.scale

        SCORER, CONFIG = Scorer(7), Config()

        @functools.lru_cache
        def cached(text):
            return text + "!"

        def remember(text):
            if text not in CACHE:
                CACHE[text] = text.upper()
            return CACHE[text]

        def make(suffix):
            pick, skip = lambda text: text[0], lambda text: text[1]

            def transform(row, repeat, width=80):
                # Tidy the text.
                from lazy import late
                import pkg.deep
                CALLS.append(row)
                with LOCK:
                    LOG.info("row")
                text = helpers.clean(late(cached(remember(pick(row["text"])))))
                used = API_KEY, HERE, PATTERN, WEIGHTS, TABLE, STOP, SPECIAL, CLIENT, CONFIG, REGISTRY
                extra = Answer, Mode.FAST, args.prompt, pkg.deep.DEPTH, os.environ.get("HOME")
                more = TEXT_KEY, device(), SEEDED, uniform, DEEP, TEMPLATE, httpx, STORE, SHARED

                class Verdict(pydantic.BaseModel):
                    label: typing.Literal["yes", "no"]

                extra = extra, more, Reply, Verdict, {"password": "[PW]"}
                return {"text": SCORER.score(text) + suffix, "used": [used, extra]}

            return transform

        transform = functools.partial(make("?"), repeat=2)
        fn_kwargs = {"style": "plain", "api_key": "q8Zr2mXv7Lp4Tn9W"}
        """,
}
CHANGES = {
    "a helper in another module": ("strip()", "lstrip()", "clean"),
    "a constant in another module": ("LIMIT = 10", "LIMIT = 11", "LIMIT"),
    "a module imported in the call": ("lower()", "title()", "late"),
    "a submodule's constant": ("DEPTH = 3", "DEPTH = 4", "DEPTH"),
    "a closure value": ('make("?")', 'make("!")', "suffix"),
    "a lambda that shares its line": ("text[0]", "text[-1]", "<lambda>"),
    "a partial's argument": ("repeat=2", "repeat=3", "the transform that is given"),
    "a default": ("width=80", "width=81", "transform"),
    "a method": ("text * self", "text + self", "Scorer.score"),
    "an inherited method": ('"base"', '"root"', "Base.prefix"),
    "an instance's state": ("Scorer(7)", "Scorer(8)", "SCORER"),
    "a cached helper": ('+ "!"', '+ "."', "cached"),
    "a pattern": ("[a-z]+", "[a-z]*", "PATTERN"),
    "an array": ("* 2\n", "* 3\n", "WEIGHTS"),
    "a DataFrame": ('"y"]', '"z"]', "TABLE"),
    "a set": ('"of"', '"or"', "STOP"),
    "a token that is no secret": ("<pad>", "[PAD]", "SPECIAL"),
    "the model that a client names": ('"small"', '"large"', "CLIENT"),
    "a configuration object": ("= 0.5", "= 0.7", "CONFIG"),
    "a schema's description": ("The answer", "A reply", "Answer"),
    "an enum's value": ('"quick"', '"rapid"', "Mode"),
    "a parsed argument": ('"Say"', '"Ask"', "args.prompt"),
    "a registry filled at import": ('"early"', '"earlier"', "REGISTRY"),
    "a setting that is named like a key": ("gpt4_turbo_2024", "gpt5_turbo_2026", "TEXT_KEY"),
    "a placeholder under a secret's name": ("[PW]", "***", "transform"),
    "a variable that starts as None": ('"gpu"', '"tpu"', "DEVICE"),
    "a seed": ("default_rng(5)", "default_rng(6)", "SEEDED"),
    "a value too deep to walk": ("range(600)", "range(601)", "DEEP"),
    "a template": ("Hello {{", "Goodbye {{", "TEMPLATE"),
    "a setting of a library": ("all = 11", "all = 12", "httpx.limit_for_all"),
    "the condition that chose a client": (", True", ", 1", "LOCAL"),
    "a call that set up a client": ("(word)", "(word, size)", "STORE"),
    "a client imported from another module": ("detect_types=0", "detect_types=1", "SHARED"),
    "a schema's type": ("score: int", "score: float", "Reply"),
    "a schema inside the function": ('"yes", "no"', '"yes"', "transform"),
    "fn_kwargs": ('"plain"', '"fancy"', "fn_kwargs['style']"),
}
NO_CHANGES = {
    "another checkout and hash seed": ("", ""),
    "a comment": ("# Tidy the text.", "# Other words.\n\n"),
    "reformatting": ("text.strip()[:LIMIT]", "(text\n            .strip( ))[ :LIMIT ]"),
    "quotes": ('"base"', "'base'"),
    "an annotation": ("def clean(text)", "def clean(text: str) -> str"),
    "an unrelated function": ('"one"', '"two"'),
    "an unrelated function imported in the call": ("'a'", "'b'"),
    "an unrelated lambda": ("text[1]", "text[2]"),
    "an unread constant": ("UNUSED = 1", "UNUSED = 2"),
    "an unread argument": ("workers=2", "workers=8"),
    "a rotated key": ("a1b2c3d4e5f6a1b2c3d4", "f6e5d4c3b2a1f6e5d4c3"),
    "a rotated header": ("Bearer abc", "Bearer xyz"),
    "a rotated argument": ("q8Zr2mXv7Lp4Tn9W", "k5Jf9sQa2Ue7Rg4V"),
    "a filled cache and log": (
        "fn_kwargs =",
        "CALLS.append(remember('warm'))\n        fn_kwargs =",
    ),
}
HASH_EACH = """
    import json, os, sys
    import httpx, jinja2, pandas, pydantic
    from prefect_chunks.engine.fingerprint.code import Fingerprint

    for folder in sys.argv[1:]:
        if not os.fork():
            sys.path.insert(0, folder)
            import job
            found = Fingerprint([job.transform], job.fn_kwargs)
            print(json.dumps(found.code | found.arguments), flush=True)
            os._exit(0)
        assert os.wait()[1] == 0
"""


def write_project(folder, old="", new=""):
    assert not old or sum(text.count(old) for text in PROJECT.values()) == 1, old
    for name, text in PROJECT.items():
        script(folder / name, text.replace(old, new))
    return folder


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """The parts of the version of the project, and of each edit of it, each in its own process."""
    root = tmp_path_factory.mktemp("projects")
    command = script(root / "hash.py", HASH_EACH)
    edits = {name: edit[:2] for name, edit in (CHANGES | NO_CHANGES).items()}
    folders = [write_project(root / f"edit{n}", *edit) for n, edit in enumerate(edits.values())]
    lines = run([*command, *folders], env=environment(PYTHONHASHSEED="1")).stdout.splitlines()
    first = run(
        [*command, write_project(root / "first")], env=environment(PYTHONHASHSEED="2")
    ).stdout
    return json.loads(first), dict(zip(edits, map(json.loads, lines), strict=True))


@pytest.mark.parametrize("edit", CHANGES)
def test_a_change_that_can_alter_rows_is_a_new_version_and_is_named(versions, edit):
    first, edited = versions
    assert CHANGES[edit][2] in [part for part in first if first[part] != edited[edit].get(part)]


@pytest.mark.parametrize("edit", NO_CHANGES)
def test_a_change_that_cannot_alter_rows_is_the_same_version(versions, edit):
    assert versions[1][edit] == versions[0]


def test_the_version_of_plain_code_is_the_same_in_every_python(tmp_path):
    code = """
        from prefect_chunks.engine.fingerprint.code import Fingerprint
        PROMPT = "Say"
        async def ask(row, *, n=2):
            words = [w.upper() for w in row["text"].split() if w]
            return {"prompt": f"{PROMPT} {words!r:>{n}}"}
        print(Fingerprint([ask], {}).code_version)
    """
    # Stored results are found by this hash, so a release that changes it makes users pay again.
    assert run(script(tmp_path / "job.py", code)).stdout.strip() == "bb78f28d37ad17c1"


def test_the_version_of_classes_and_imports_is_the_same_in_every_python(tmp_path):
    code = """
        import dataclasses, enum, typing
        from prefect_chunks.engine.fingerprint.code import Fingerprint
        class Tone(enum.Enum):
            DRY = "dry"
        class Turn(typing.TypedDict):
            text: str | None
        @dataclasses.dataclass(frozen=True)
        class Ask:
            tone: Tone = Tone.DRY
            turns: list[Turn] = dataclasses.field(default_factory=list)
            def __call__(self, row):
                import json
                return {"text": json.dumps(self.turns)}
        print(Fingerprint([Ask()], {}).code_version)
    """
    assert run(script(tmp_path / "job.py", code)).stdout.strip() == "7a9cf0400bc9f609"


def test_a_run_says_what_changed_before_it_recomputes(tmp_path):
    job = """
        import helpers
        from prefect_chunks import map_direct
        result = map_direct([{"text": " a "}], lambda row: {"text": helpers.clean(row["text"])}, "out")
        print(result.calls, result.load()["text"][:])
    """
    first = write_project(tmp_path / "first")
    assert run(script(first / "main.py", job), cwd=first).stdout == "1 ['a']\n"
    second = write_project(tmp_path / "second", "strip()", "lstrip()")
    shutil.copytree(first / "out", second / "out")
    done = run(script(second / "main.py", job), cwd=second)
    assert done.stdout == "1 ['a ']\n"
    assert re.search(r"1 call to make.*: clean changed\.", done.stderr)


class Counting:
    def __init__(self):
        self.calls, self.seen, self.factor = 0, {}, 2

    def __call__(self, row):
        self.calls += 1
        logging.getLogger(__name__).debug("call %d", self.calls)
        return {"v": self.seen.setdefault(row["n"], row["n"] * self.factor)}


def test_state_that_the_function_fills_is_no_change_but_the_users_edit_is(out):
    model = Counting()
    assert [map_direct(numbered(range(n)), model, out, workers=0).calls for n in (3, 4, 5)] == [
        3,
        1,
        1,
    ]
    assert map_direct(numbered(range(5)), Counting(), out, workers=0).calls == 0
    model.factor, model.seen = 3, {}
    assert map_direct(numbered(range(5)), model, out, workers=0).load()["v"][:] == [0, 3, 6, 9, 12]


def test_code_without_a_file_is_hashed_by_what_runs():
    from prefect_chunks.engine.fingerprint.code import Fingerprint

    def version(code):
        namespace = {"__name__": "__main__"}
        exec(code, namespace)
        return Fingerprint([namespace["f"]], {}).code_version

    first = version("K = 1\ndef f(row): return {'v': K + 1}")
    assert version("K = 1\n\ndef f(row):  # Moved.\n    return {'v': K + 1}") == first
    assert first not in (
        version("K = 2\ndef f(row): return {'v': K + 1}"),
        version("K = 1\ndef f(row): return {'v': K + 2}"),
    )


def test_what_one_job_fills_is_a_change_to_another_and_so_is_a_clients_address(tmp_path):
    vocabulary = {"<pad>": 0}

    def ids(words, url):
        client, options = httpx.Client(base_url=url), {"workers": 0, "refresh": True}
        rows = [{"word": word} for word in words]
        map_direct(
            rows,
            lambda row: {"id": vocabulary.setdefault(row["word"], 7)},
            tmp_path / "a",
            **options,
        )
        look_up = lambda row: {"id": vocabulary.get(row["word"]), "at": str(client.base_url)}  # noqa: E731
        return map_direct([{"word": "b"}], look_up, tmp_path / "b", workers=0).load()[0]

    assert ids("a", "http://localhost")["id"] is None
    assert ids("ab", "http://localhost")["id"] == 7
    assert ids("ab", "http://127.0.0.1")["at"] == "http://127.0.0.1"

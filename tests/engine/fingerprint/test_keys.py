"""Which values under a name such as `api_key` count, wherever the step gets them from."""

import pytest
from jobs import script

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.digests import Digests
from prefect_chunks.engine.fingerprint.scope import Scope
from prefect_chunks.storage.redact import is_hidden, is_left_out

HEX, MIXED = "9f86d081884c7d659a2feaa0c55ad01", "q8Zr2mXv7Lp4Tn9Wc3Yb6Hd"
PLACES = [
    "{0} = '{1}'\ndef f(row): return {0}",
    "def f(row):\n {0} = '{1}'\n return {0}",
    "C = dict({0}='{1}')\ndef f(row): return C['{0}']",
    "class f:\n {0} = '{1}'\n def __call__(self, row): return self.{0}",
]


@pytest.fixture
def versions(tmp_path):
    """How many versions some scripts have among them."""

    def version(number, code):
        names = {"__name__": "__main__", "__file__": str(tmp_path / f"{number}.py")}
        script(tmp_path / f"{number}.py", code)
        exec(compile(code, names["__file__"], "exec"), names)
        return Fingerprint([names["f"]], {}).code_version

    return lambda codes: len({version(*pair) for pair in enumerate(codes)})


@pytest.mark.parametrize(
    ("name", "start", "counts"),
    [
        ("api_key", "tier", True),
        ("api_key", "9f86d08", True),
        ("api_key", "name_of_the_column_v", True),
        ("PROMPT_KEY", HEX, True),
        ("sort_key", HEX.upper(), True),
        ("HASH_SECRET", MIXED, True),
        ("voice", "sk-SK-LukasNeural", True),
        ("api_key", HEX, False),
        ("AZURE_OPENAI_KEY", HEX, False),
        ("ACME_TOKEN", HEX, False),
        ("COHERE_KEY", MIXED, False),
        ("password", "hunter", False),
        ("anything", f"sk-{MIXED}", False),
    ],
)
def test_only_what_looks_like_a_real_key_is_left_out(name, start, counts):
    assert is_left_out(name, f"{start}1") != counts


@pytest.mark.parametrize(
    ("name", "start", "counts"),
    [("api_key", "tier", True), ("CACHE_KEY", HEX, True), ("api_key", HEX, False)],
)
def test_code_variables_and_files_follow_one_rule(
    versions, tmp_path, monkeypatch, name, start, counts
):
    values = [f"{start}1", f"{start}2"]
    for place in PLACES:
        assert versions(place.format(name, value) for value in values) == 1 + counts, place
    scope = Scope(Fingerprint([len], {}), [], [], {})
    variables, files = set(), set()
    for value in values:
        monkeypatch.setenv(name, value)
        (tmp_path / "settings.yaml").write_text(f"{name}: {value}")
        variables.add(Digests(scope, {}).of(f"env:{name}"))
        files.add(Digests(scope, {}).of(f"file:{tmp_path}/settings.yaml"))
    assert len(variables) == len(files) == 1 + counts


@pytest.mark.parametrize(
    ("code", "start", "counts"),
    [
        ("V = '{}'\ndef f(row): return dict(api_key=V)", "tier", True),
        ("V = '{}'\ndef f(row): return dict(api_key=V)", HEX, False),
        ("def f(row): return 'https://host/?cache_key={}'", HEX, True),
        ("def f(row): return 'https://host/?key={}'", MIXED, False),
    ],
)
def test_the_same_holds_for_an_argument_of_a_call_or_a_url(versions, code, start, counts):
    assert versions(code.format(f"{start}{end}") for end in "12") == 1 + counts


def test_a_doubtful_key_that_counts_is_still_hidden():
    assert is_hidden("api_key", "tier1")
    assert is_hidden("MAPS_KEY", HEX)

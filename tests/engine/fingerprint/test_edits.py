"""An edit between two runs is paid for exactly when it changes the rows.

The second run has a fresh process, another hash seed and another folder, as on another machine.
"""

import ast
import json
import re
import shutil
import textwrap

import edit_cases as cases
import hidden_cases
import library_cases
import pytest
import setup_cases
from jobs import environment, run, script

RUN = """
if __name__ == "__main__":
    import runner
    runner.report(f)
"""
RUNNER = """
    import asyncio, gc, importlib, inspect, json, os, runpy, sys, traceback
    import prefect_chunks

    def report(f):
        result = prefect_chunks.map_direct(range(2), f, "out", workers=json.loads(os.environ["TEST_WORKERS"]))
        row = (f() if isinstance(f, type) else f)({"index": 0})
        row = asyncio.run(row) if inspect.iscoroutine(row) else row
        with open("../" + os.path.basename(os.getcwd()) + ".json", "w") as file:
            json.dump([result.calls, row["o"], result.load()[0]["o"]], file)

    def main(side, libraries, projects):
        for library in libraries:
            importlib.import_module(library)
        gc.freeze()  # Or each child's collector would copy the libraries' memory.
        for folder, variables in projects:
            if not os.fork():
                os.chdir(folder)
                os.environ.update(variables)
                sys.path.insert(0, folder)
                sys.argv[1:] = [side]
                try:
                    runpy.run_path(folder + "/job.py", run_name="__main__")
                except BaseException:
                    with open(folder + ".json", "w") as file:
                        json.dump([None, traceback.format_exc(), None], file)
                os._exit(0)
            os.wait()
"""
LIBRARIES = ["datasets", "prefect_chunks.engine.run"]
LIBRARIES += ["anthropic", "boto3", "openai", "pydantic_settings", "sklearn.linear_model"]
# The first test waits for all runs.
pytestmark = pytest.mark.timeout(900)
CHANGES_ROWS = cases.CHANGES_ROWS | hidden_cases.CHANGES_ROWS | setup_cases.CHANGES_ROWS
LEAVES_ROWS = cases.LEAVES_ROWS | hidden_cases.LEAVES_ROWS | setup_cases.LEAVES_ROWS
SET_UP = setup_cases.CHANGES_ROWS | setup_cases.LEAVES_ROWS
IN_WORKERS = [
    "a file that is copied to a temporary folder",
    "an option that a call sets",
    "a function in globals()",
    "an enum in a schema",
    ".env loaded by the class",
]


def with_rows(code):
    """Make each function of a row return a row, which holds what it returned as text."""
    tree = ast.parse(code)
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            last = function.body[-1]
            last = last.body[-1] if isinstance(last, ast.With) else last
            if "row" in [argument.arg for argument in function.args.args]:
                last.value = ast.parse(f"{{'o': repr({ast.unparse(last.value)})}}").body[0].value
    return ast.unparse(tree)


def write(folder, case, side):
    """Write a project as it is on one side of its edit, and return its environment variables."""
    variables = {}
    for name, text in ({"job.py": case} if isinstance(case, str) else case).items():
        name, text = (re.sub("«(.*?)¦(.*?)»", rf"\{side}", t, flags=re.S) for t in (name, text))
        if name == "job.py":
            future, code = re.match(r"(?s)(from __future.*?\n)?(.*)", textwrap.dedent(text)).groups(
                ""
            )
            text = with_rows(future + cases.HEAD + code + RUN)
        if name.startswith("$"):
            variables[name[1:]] = text
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return variables


def run_twice(root, projects, libraries, workers=0):
    """For each project, the calls, the plain row and the stored row, before its edit and after."""
    script(root / "site-packages/runner.py", RUNNER)
    main = "import json, sys, runner\nrunner.main(*json.loads(sys.argv[1]))"
    command = script(root / "site-packages/main.py", main)
    found = {name: [] for name in projects}
    for side, word in enumerate(["before", "after"], 1):
        folders = {name: root / f"{word}{n}" for n, name in enumerate(projects)}
        for n, folder in enumerate(folders.values() if word == "after" else []):
            shutil.copytree(root / f"before{n}", folder)
        jobs = [[str(folders[n]), write(folders[n], case, side)] for n, case in projects.items()]
        run(
            [*command, json.dumps([word, libraries, jobs])],
            env=environment(PYTHONHASHSEED=str(side), TEST_WORKERS=json.dumps(workers)),
        )
        for name, folder in folders.items():
            found[name].append(json.loads(folder.with_suffix(".json").read_text()))
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    projects = CHANGES_ROWS | LEAVES_ROWS
    return run_twice(tmp_path_factory.mktemp("edits"), projects, LIBRARIES)


@pytest.fixture(scope="module")
def worker_runs(tmp_path_factory):
    return run_twice(tmp_path_factory.mktemp("workers"), SET_UP, LIBRARIES[:2], workers=None)


@pytest.fixture(scope="module")
def model_runs(tmp_path_factory):
    projects = cases.MODELS_CHANGE_ROWS | cases.MODELS_LEAVE_ROWS
    libraries = [*LIBRARIES[:2], "transformers.models.bert.modeling_bert"]
    return run_twice(tmp_path_factory.mktemp("models"), projects, libraries)


@pytest.fixture(scope="module")
def library_runs(tmp_path_factory):
    projects = library_cases.CHANGES_ROWS | library_cases.LEAVES_ROWS
    return run_twice(tmp_path_factory.mktemp("libraries"), projects, LIBRARIES[:2], workers=None)


def check(both, changes_rows):
    (first_calls, first_row, _), (calls, row, stored) = both
    assert first_calls == 2, first_row
    assert calls is not None, row
    assert (row != first_row, calls > 0) == (changes_rows, changes_rows)
    assert stored == row


@pytest.mark.parametrize("case", CHANGES_ROWS)
def test_an_edit_that_changes_rows_is_noticed(runs, case):
    check(runs[case], changes_rows=True)


@pytest.mark.parametrize("case", LEAVES_ROWS)
def test_what_leaves_the_rows_alone_costs_nothing(runs, case):
    check(runs[case], changes_rows=False)


@pytest.mark.parametrize("case", IN_WORKERS)
def test_an_edit_is_noticed_in_a_worker_process(tmp_path, case):
    projects = {case: CHANGES_ROWS[case]}
    check(run_twice(tmp_path, projects, [], workers=1)[case], changes_rows=True)


def test_a_worker_says_why_it_cannot_unpickle_a_class_of_the_script(tmp_path):
    projects = {"": CHANGES_ROWS["the script's class in a pickle"]}
    (_, problem, _), _ = run_twice(tmp_path, projects, [], workers=1)[""]
    assert "so they lack its M. Define that in a module, or pass workers=0" in problem


@pytest.mark.slow
@pytest.mark.parametrize("case", SET_UP)
def test_workers_give_the_rows_of_a_plain_loop_after_what_the_script_has_set_up(worker_runs, case):
    check(worker_runs[case], changes_rows=case in CHANGES_ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("case", cases.MODELS_CHANGE_ROWS | cases.MODELS_LEAVE_ROWS)
def test_a_model_counts_by_its_weights_and_not_by_its_use(model_runs, case):
    check(model_runs[case], changes_rows=case in cases.MODELS_CHANGE_ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("case", library_cases.CHANGES_ROWS | library_cases.LEAVES_ROWS)
def test_a_librarys_object_counts_by_what_shapes_rows(library_runs, case):
    check(library_runs[case], changes_rows=case in library_cases.CHANGES_ROWS)

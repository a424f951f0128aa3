"""Turn the installed Python standard library into a dataset of documented functions, in three steps.

Then change the last step and run the job again: only that step is called.
"""

import ast
import sysconfig
from pathlib import Path

from prefect_chunks import map_chunks, step

NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


@step(remove_columns=["text"])
def functions(document):
    for node in ast.walk(ast.parse(document["text"])):
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
            signature = f"{node.name}({ast.unparse(node.args)})"
            yield {"signature": signature, "docstring": docstring, "code": ast.unparse(node)}


@step
def branches(function):
    nodes = ast.walk(ast.parse(function["code"]))
    return {"branches": sum(isinstance(node, ast.If | ast.For | ast.While) for node in nodes)}


def summary(function):
    return {"summary": function["docstring"].splitlines()[0]}


def graded_summary(function):
    grade = "simple" if function["branches"] < 3 else "involved"
    return {"summary": f"[{grade}] {function['docstring'].splitlines()[0]}"}


library = Path(sysconfig.get_path("stdlib"))
files = sorted(
    path
    for path in library.rglob("*.py")
    if NOT_THE_LIBRARY.isdisjoint(path.relative_to(library).parts)
)

for title, last in [("The job", summary), ("With another last step", graded_summary)]:
    steps = [functions, branches, step(last, name="summary")]
    result = map_chunks(files, steps, "demo-output", max_errors=10, keep_versions=1, keep_results=0)
    print(f"\n{title}:")
    for name, counts in result.steps.items():
        print(f"  {name:10} {counts.calls:7,} calls made, {counts.calls_reused:7,} reused")
    for row in result.load().shuffle(seed=0).take(2):
        print(f"  {row['path']}: {row['signature']}\n      {row['summary']}")
    print()

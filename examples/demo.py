"""Turn the installed Python standard library into a dataset of signatures and docstrings.

Run it twice: the second run finds nothing to do.
"""

import ast
import sysconfig
from pathlib import Path

from prefect_chunks import map_chunks

NOT_THE_LIBRARY = {"test", "tests", "idle_test", "site-packages", "dist-packages"}


def documented_functions(document):
    for node in ast.walk(ast.parse(document["text"])):
        if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
            yield {"signature": f"{node.name}({ast.unparse(node.args)})", "docstring": docstring}


library = Path(sysconfig.get_path("stdlib"))
files = [
    path
    for path in library.rglob("*.py")
    if NOT_THE_LIBRARY.isdisjoint(path.relative_to(library).parts)
]

result = map_chunks(
    sorted(files), documented_functions, "demo-output", remove_columns=["text"], max_errors=10
)
for row in result.load().shuffle(seed=0).take(4):
    print(f"\n{row['path']}: {row['signature']}\n    {row['docstring'].splitlines()[0]}")

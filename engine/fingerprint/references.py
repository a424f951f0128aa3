"""The files that a step's other files name, which it may use without being seen to open them.

Native code opens the weights that settings name, and the tables of a query. A template that was
loaded before the run does not open its includes again.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from prefect_chunks.engine.fingerprint.databases import files_in_sql
from prefect_chunks.engine.fingerprint.digests import SETTINGS
from prefect_chunks.engine.fingerprint.scope import variables_in
from prefect_chunks.engine.fingerprint.values import OF_OUTPUT

is_template = re.compile(r".*\.(j2|jinja2?|tmpl|html|md|txt)").fullmatch
_INCLUDED = re.compile(r"""\{%-?\s*(?:include|import|from|extends)\s+["']([^"']+)""").findall
_ASSIGNED = re.compile(r"""(?:\b(\w{1,64})["']? *)?[:=] *["']?([\w./~-]+)""").findall
_MOST_READ = 1 << 16


def named_by(path: str, local: Callable[[str], str]) -> Iterator[str]:
    """Paths that may not exist. `local` makes one absolute."""
    if path.endswith(".sql"):
        yield from files_in_sql(_head(path))
    elif SETTINGS(path):
        pairs = [pair for pair in _ASSIGNED(_head(path)) if pair[1].strip("0123456789.-/")]
        paths = {value for _, value in pairs if re.search(r"[./][\w-]+$", value)}
        inputs = {value for key, value in pairs if paths and not OF_OUTPUT(key)}
        folders = [value for value in inputs if os.path.isdir(local(value))]
        yield from paths
        yield from (os.path.join(folder, name) for folder in folders for name in paths)
    elif is_template(path):
        for name in _INCLUDED(_head(path)):
            yield from (name, os.path.join(os.path.dirname(path), name))


def placeholders(path: str) -> list[str]:
    """The environment variables that a template or some settings may be filled in with."""
    return variables_in(_head(path)) if is_template(path) or SETTINGS(path) else []


def _head(path: str) -> str:
    if os.path.isfile(path):  # Opening a pipe would wait for its writer.
        with suppress(OSError), open(path, errors="replace") as file:
            return file.read(_MOST_READ)
    return ""

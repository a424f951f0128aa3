"""Checking that a deployment's runs, which import their transform, get the one that was served."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Collection
from typing import Any

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.steps.definition import resolve
from prefect_chunks.storage.errors import UsageError


def require_same_when_imported(transform: Any, name: str) -> None:
    """Raise if the script has set something that importing `name` would not, as under its guard."""
    there = _imported_parts(name, here := _parts(transform))
    differing = [label for label in here | there if here.get(label) != there.get(label)]
    if there and differing:
        again = _imported_parts(name, here)  # A value may differ in every process.
        if steady := [label for label in differing if again.get(label) == there.get(label)]:
            raise UsageError(
                f"Each run imports {name}, and there {steady[0]} is not what it is in this script. "
                "Nothing was served. Set it at the top level of the transform's file, or pass it in "
                f"fn_kwargs. To serve what the import gives, pass the transform as {name!r}."
            )


def _parts(transform: Any, expected: Collection[str] = ()) -> dict[str, str]:
    """An object like `get_settings()` is a part only once it exists, so `expected` ones are made."""
    steps = resolve(transform, Options())
    for step in steps if expected else ():
        for cache in (look() for look in Fingerprint(step.calls, {}).found.caches.values()):
            if f"{getattr(cache, '__name__', '')}() of {step.name}" in expected:
                cache()
    return {
        f"{label} of {step.name}": held
        for step in steps
        for label, held in Fingerprint(step.calls, {}).code.items()
    }


def _imported_parts(name: str, expected: Collection[str]) -> dict[str, str]:
    """As a new process finds them. Empty if it fails, which a run will then explain."""
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", __name__, name, file.name]
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        labels = json.dumps(list(expected)).encode()
        subprocess.run(command, env=os.environ | paths, input=labels, capture_output=True)
        return dict(json.loads(file.read() or "{}"))


if __name__ == "__main__":
    transform, path = sys.argv[1:]
    del sys.argv[1:]
    found = _parts(transform, json.load(sys.stdin))
    with open(path, "w") as output:
        json.dump(found, output)

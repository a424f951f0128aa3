"""What a step reads beside its rows: files, folders and environment variables.

Native code opens files unseen, and a cache that was filled before the run opens none, so what the
step's code and values name counts as well as what it is seen to read.
"""

import copy
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.digests import (
    Digests,
    Scope,
    environment,
    files,
    listing,
)
from prefect_chunks.engine.fingerprint.recorder import Reads, Recorder, is_file_name, is_machines
from prefect_chunks.storage.access import options_for
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.redact import redact

__all__ = ["Digests", "Reads", "Recorder", "Scope", "describe", "is_declared", "scope_of"]


def describe(name: str) -> str:
    kind, _, subject = name.replace("<project>/", "").partition(":")
    is_file = is_file_name(subject) or os.path.isfile(subject)
    noun = "environment variable" if kind == "env" else "file" if is_file else "folder"
    return f"the content of {subject}" if "*" in subject else f"the {noun} {subject}"


def is_declared(name: str) -> bool:
    """Whether a read comes from `depends_on`."""
    return name.startswith("declared:")


def scope_of(
    fingerprint: Fingerprint,
    depends_on: Sequence[str],
    ignored: Sequence[str],
    storage_options: Mapping[str, Any],
) -> Scope:
    """`ignored` are the absolute paths of the job's source, output and checkpoints."""
    found, project, declared = fingerprint.found, fingerprint.found.project, {}
    for url in map(os.fspath, depends_on):
        shown, options = redact(url.removeprefix("file://")), options_for(url, storage_options)
        if not listing(url, options)[1]:
            raise UsageError(f"depends_on names {shown}, which holds no file. Nothing was run.")
        declared[f"declared:{project.portable(shown)}"] = url, options
    mentions, variables = copy.deepcopy(found.mentions), environment(project)
    spelled, mentions.texts = mentions.texts - found.secrets, mentions.texts | found.texts
    mentions.variables |= mentions.keys & (variables.keys() - os.environ.keys())
    mentions.variables |= {text for text in spelled if re.fullmatch("[A-Z_]+_", text)}
    mentions.functions = {getattr(node, "name", "<lambda>") for node in found.reached}
    texts = mentions.texts | {variables.get(name, "") for name in mentions.variables}
    texts |= {path for sql in spelled for path in re.findall(r"'([^'\s]+\.\w+)'", sql)}
    paths = _paths(texts, ["", project.root])
    names = (text.removeprefix("*/") for text in texts if is_file_name(text))
    paths |= _paths(names, sorted(filter(os.path.isdir, paths)))
    paths |= {text for text in spelled if re.fullmatch(r"[\w./~-]+", text) and is_file_name(text)}
    named = {f"env:{name}": True for name in mentions.variables if "*" not in name}
    for path in (os.path.normpath(path) for path in paths if not path.endswith((".log", ".py"))):
        holds = is_machines(path, project) or any(files(project.local(path), frozenset(ignored)))
        named[f"file:{project.portable(path)}"] = holds
    return Scope(
        project,
        fingerprint.code_version,
        mentions,
        named,
        declared,
        frozenset(ignored),
        time.time_ns(),
    )


def _paths(texts: Iterable[str], folders: Sequence[str]) -> set[str]:
    """The texts that name a file, a folder or some files in a folder, in one of these folders."""
    found = set()
    for text in texts:
        text = os.path.expanduser(re.sub(r"^(sqlite:///|file:(//)?)|\?.*", "", text))
        text = re.sub(r"(/\*)+$", "", re.sub(r"(\{\w*\}|%[sd]|\*)+", "*", text))
        known = os.path.dirname(text.partition("*")[0]) if "*" in text else text
        there = [folder for folder in folders if os.path.exists(os.path.join(folder, known))]
        if there and known.strip("./"):
            found.add(os.path.join(there[0], text))
    return found

"""What a step reads beside its rows: files, folders and environment variables."""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from prefect_chunks.engine.fingerprint.code import Fingerprint
from prefect_chunks.engine.fingerprint.digests import DATABASE, variables_in
from prefect_chunks.engine.fingerprint.digests import Digests as Digests
from prefect_chunks.engine.fingerprint.digests import Scope as Scope
from prefect_chunks.engine.fingerprint.recorder import FILE_NAME, is_env_file, is_machines
from prefect_chunks.engine.fingerprint.recorder import Reads as Reads
from prefect_chunks.engine.fingerprint.recorder import Recorder as Recorder
from prefect_chunks.storage.access import options_for
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import open_folder, open_parent
from prefect_chunks.storage.redact import redact


def describe(name: str) -> str:
    """A read in words, for messages."""
    kind, _, subject = name.replace("<project>/", "").partition(":")
    if kind in ("env", "dotenv"):
        return "the environment variable " + subject.replace(":", " in ", 1)
    if "*" in subject:
        return f"the {'list' if kind == 'list' else 'content'} of {subject}"
    return f"the {'file' if FILE_NAME(subject) else 'folder'} {subject}"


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
    project, found = fingerprint.walkers[0].project, [w.mentions for w in fingerprint.walkers]
    declared = {}
    for url in map(os.fspath, depends_on):
        options = options_for(url, storage_options)
        folder, name = open_parent(url, options)
        if not folder.stat(name) and not open_folder(url, options).list():
            raise UsageError(
                f"depends_on names {redact(url)}, where there is no file. Nothing was run."
            )
        declared["declared:" + project.portable(redact(url.removeprefix("file://")))] = url, options
    variables = {name for mentions in found for name in mentions.variables if "*" not in name}
    spelled = {text for mentions in found for text in mentions.spelled}
    words = {text for mentions in found for text in mentions.texts} | spelled | variables
    settings = variables_in(".env") | dict(os.environ)
    texts = words | {
        value for name, value in settings.items() if name.upper() in map(str.upper, variables)
    }
    texts |= {
        quoted for text in spelled for quoted in re.findall(r"'([^'\s]+\.\w+)'", text)
    }  # In SQL.
    written = {project.local(text) for mentions in found for text in mentions.written}
    paths = _paths(texts, ["", project.root + "/"])
    paths |= _paths(
        (t.removeprefix("*/") for t in texts if FILE_NAME(t)),
        [p + "/" for p in paths if os.path.isdir(p)],
    )
    absent = {
        t
        for t in spelled
        if re.fullmatch(r"[\w./~-]+", t) and FILE_NAME(t) and not _paths([t], [""])
    }
    databases = [path for path in paths | absent if DATABASE.fullmatch(path)]
    if len(databases) == 1 and any(
        re.match(r"(?i)\s*(insert|replace|update) ", t) for t in spelled
    ):
        written.add(project.local(databases[0]))
    named = {f"env:{name}" for name in variables}
    for path in paths | absent:
        subject = project.portable(os.path.normpath(path))
        if is_env_file(path):
            named |= {
                f"dotenv:{v}:{subject}"
                for v in variables_in(path)
                if v.upper() in map(str.upper, variables)
            }
        elif not path.endswith((".log", ".py")):
            named.add(f"file:{subject}")
    scope = Scope(
        project=project,
        named=frozenset(named),
        written=frozenset(written),
        absent=frozenset(),
        words=frozenset(words),
        functions=frozenset(
            getattr(n, "name", "<lambda>") for w in fingerprint.walkers for n in w.reached
        ),
        modules=frozenset(home for w in fingerprint.walkers for home in w.homes.values()),
        imports_by_name=any("*" in name for mentions in found for name in mentions.imports),
        writes_unseen=any(mentions.writes_unseen for mentions in found),
        declared=declared,
        ignored=frozenset(ignored),
        began_ns=time.time_ns(),
    )
    files = (name for name in named if name.startswith("file:"))
    empty = [
        n
        for n in files
        if not is_machines(p := project.local(n[5:]), project) and not any(scope.files(p))
    ]
    return replace(scope, absent=frozenset(empty))


def _paths(texts: Iterable[str], starts: Sequence[str]) -> set[str]:
    """The texts that name a file, a folder or files in a folder, after any of these starts."""
    found = set()
    for text in texts:
        text = os.path.expanduser(
            re.sub(r"\{\w*\}|%[sd]", "*", re.sub(r"^(sqlite:///|file:(//)?)|\?.*", "", text))
        )
        text = re.sub(r"\*[*/]*\*", "*", text).removesuffix("/*")
        known = os.path.dirname(text.partition("*")[0]) if "*" in text else text
        for start in ([""] if text.startswith("/") else starts) if known.strip("./") else []:
            if os.path.exists(start + known):
                found.add(start + text)
                break
    return found

"""Ending a direct run at once, before Arrow is imported, where nothing differs from the last run.

A run leaves a note of its request, its input and the job's files. If anything differs, or there is no
note, the run loop decides. Only a job whose rows depend on nothing else gets one: see `publishing`.
"""

import time
from collections.abc import Sequence

import msgspec

from prefect_chunks.engine.result import Access, Result, StepCounts
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.checksums import digest, read_cache, to_checked_json
from prefect_chunks.storage.names import LAST_RUN, LEASE
from prefect_chunks.storage.redact import redact

_NOT_IN_NOTE = ("fn_kwargs", "storage_options", "source_storage_options")
"""The first is in the fingerprints, and the others may hold keys."""


class _Note(msgspec.Struct):
    request: str
    files: str
    inputs: str
    until: float | None
    """When a kept result is due to be dropped."""
    version: int
    rows: int
    chunks: int
    calls: dict[str, int]


def _request(spec: JobSpec) -> str:
    options = [vars(spec.options), *(vars(step.options) for step in spec.steps)]
    return digest(
        [[(k, repr(v)) for k, v in own.items() if k not in _NOT_IN_NOTE] for own in options],
        [step.name for step in spec.steps],
        [(own.code_version, own.arguments_version, own.libraries) for own in spec.fingerprints],
    )


def _files(spec: JobSpec) -> str:
    files = spec.folder.list().items()
    return digest({ascii(name): stat for name, stat in files if name not in (LAST_RUN, LEASE)})


def _inputs(inputs: Sequence[Input]) -> str:
    return digest([(found.identity, found.split, found.is_marked) for found in inputs])


def _read(spec: JobSpec) -> _Note | None:
    folder = spec.folder
    return (
        read_cache(folder, LAST_RUN, _Note) if folder.is_local and folder.stat(LAST_RUN) else None
    )


def leave_note(spec: JobSpec, inputs: Sequence[Input], result: Result, until: float | None) -> None:
    """For a run that has published and cleaned up, and still holds the job."""
    if result.version and spec.folder.is_local and all(found.identity for found in inputs):
        calls = {name: step.calls + step.calls_reused for name, step in result.steps.items()}
        state = _request(spec), _files(spec), _inputs(inputs), until
        note = _Note(*state, result.version, result.rows, result.chunks, calls)
        if note != _read(spec):
            spec.folder.write(LAST_RUN, [to_checked_json(note)])


def unchanged_result(spec: JobSpec) -> Result | None:
    """What the run loop would return, if the note shows that it would have nothing to do."""
    note = _read(spec)
    if not note or (note.until is not None and note.until <= time.time()):
        return None
    if (note.request, note.files) != (_request(spec), _files(spec)):
        return None
    if note.inputs != _inputs(spec.inputs):
        return None
    return Result(
        output=redact(spec.output),
        version=note.version,
        rows=note.rows,
        chunks=note.chunks,
        chunks_reused=note.chunks,
        calls=0,
        errors=0,
        calls_reused=sum(note.calls.values()),
        steps={name: StepCounts(0, calls) for name, calls in note.calls.items()},
        _access=Access(spec.folder.url, spec.folder.options),
    )

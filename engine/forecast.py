"""A dry run, which needs no Prefect server."""

import tempfile
from dataclasses import dataclass
from typing import Any

from prefect_chunks.engine.blocks import call_keys
from prefect_chunks.engine.crew import in_threads
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.planning import Memory
from prefect_chunks.engine.request import Request
from prefect_chunks.engine.survey import take_survey
from prefect_chunks.storage.errors import SourceError, UsageError
from prefect_chunks.storage.folder import Url, open_folder
from prefect_chunks.storage.job import Job


@dataclass(frozen=True)
class Forecast:
    rows: int
    """Input rows."""
    chunks: int
    chunks_reused: int
    calls: int
    calls_reused: int
    reasons: list[str]
    """Why there is work."""
    code_version: str
    """The value of `version` that stands for the transform's code as it is now."""
    refusal: str | None = None
    """Why the run would not start."""


def plan(source: Any, transform: Any, output: Url, **options: Any) -> Forecast:
    """What `map_chunks` would reuse and compute with these arguments. Nothing is called or stored."""
    request = Request.of(source, transform, output, Options(**options))
    settings = request.options
    if settings.credentials or settings.source_credentials:
        raise UsageError("plan() needs no Prefect server, so it takes storage_options, not blocks.")
    inputs = request.list_inputs()
    job = Job.read(request.folder, settings.checkpoints, settings.storage_options)
    generation = job.refreshed_generation("plan") if settings.refresh else job.generation()
    with tempfile.TemporaryDirectory() as scratch:
        width = max(1, request.workers())
        survey = take_survey(
            request,
            job,
            inputs,
            generation,
            open_folder(scratch),
            width,
            in_threads,
            in_threads,
            Memory(),
        )
        survey.lend(lambda chunks: [call_keys(chunk, settings) for chunk in chunks], 1)
    try:
        survey.refuse_shrinking()
        refusal = None
    except SourceError as error:
        refusal = str(error)
    return Forecast(
        rows=survey.plan.rows,
        chunks=len(survey.plan.chunks),
        chunks_reused=len(survey.hits),
        calls=survey.calls_needed,
        calls_reused=survey.calls_saved,
        reasons=survey.reasons(),
        code_version=request.code_version,
        refusal=refusal,
    )

"""What a run says at its end: a line in the log, and a report in the UI."""

import json
import re
import textwrap
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from prefect_chunks.engine.result import Result, failures_in
from prefect_chunks.engine.station import explain
from prefect_chunks.flows.record import Record
from prefect_chunks.flows.timeline import timeline
from prefect_chunks.storage.columns.tables import to_rows
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.sealed import digest
from prefect_chunks.storage.versions import Manifest

_SAMPLE_ROWS, _MOST_COLUMNS, _MOST_ERRORS, _CELL = 3, 30, 5, 120
_BLOCK_WIDTH, _BLOCK_END = 66, 40
_PROSE = re.compile(r"[a-z0-9 ,]+")  # Nothing in it means anything to Markdown.
Text = Callable[..., str]


def summary(record: Record, result: Result) -> str:
    if result.version is None:
        head = f"Tried {result.rows:,} rows and published nothing"
    elif result.published:
        head = f"Published version {result.version} of {result.output}: {result.rows:,} rows"
    else:
        head = f"Nothing changed: {result.output} stays at version {result.version}, {result.rows:,} rows"
    aside = f" {result.errors:,} rows were set aside." if result.errors else ""
    return (
        f"{head}. {result.calls:,} calls made, {result.calls_reused:,} reused; "
        f"{result.chunks_reused:,} of {result.chunks:,} chunks reused; "
        f"{time.time() - record.started:.1f} s.{aside}"
    )


def post_report(record: Record, result: Result | None, error: BaseException | None) -> None:
    """Attach the report to the flow run. A failure to do so never changes how the run ends."""
    with suppress(Exception):
        folder = str(record.request.folder)
        name = re.sub(r"[^a-z0-9]+", "-", folder.rpartition("/")[2].lower()).strip("-")[:40]
        key = f"report-{name}-{digest(folder)[:6]}"
        title = _title(record, result, error)
        create_markdown_artifact(markdown(record, result, error), key=key, description=title)


def markdown(record: Record, result: Result | None, error: BaseException | None) -> str:
    secrets = record.request.secrets
    text = partial(_text, secrets)
    parts = [f"## {_title(record, result, error)}", f"Output: {text(record.request.output, 300)}"]
    if survey := record.survey:
        computed = sum(outcome.saved is not None for outcome in record.outcomes.values())
        chunks = len(survey.hits), computed, len(record.problems())
        counts = *chunks, len(survey.plan.chunks) - sum(chunks), record.calls, record.calls_reused
        header = ["Chunks reused", "Computed", "Failed", "Not done", "Calls made", "Calls saved"]
        parts.append(_table(header, [[f"{count:,}" for count in counts]]))
    if record.reasons:
        lines = (r.capitalize() if _PROSE.fullmatch(r) else text(r, 300) for r in record.reasons)
        parts += ["### What changed", "\n".join(f"- {line}" for line in lines)]
    if isinstance(error, Exception):
        parts += ["### Error", _block("\n".join(explain(error, secrets)).strip())]
    elif error:
        parts.append(
            "Finished calls are kept, also those of chunks that were cut short, which are not "
            "counted above. Retry, or run the same job again, to resume."
        )
    if record.outcomes:
        parts += ["### Chunks over time", f"![Chunks over time]({timeline(record.outcomes)})"]

    head = survey.job.history.head if survey and result and result.version else None
    for section in (_set_aside, _sample):
        with suppress(Exception):  # The chunks may be what could not be read.
            parts += section(record, head, text)
    return "\n\n".join(parts)


def _title(record: Record, result: Result | None, error: BaseException | None) -> str:
    if result and result.published:
        return f"Published version {result.version}: {result.rows:,} rows"
    if result:
        return f"{'Nothing changed' if result.version else 'Trial'}: {result.rows:,} rows"
    ending = "Failed" if isinstance(error, Exception) else "Stopped"
    head = record.survey.job.history.head if record.survey else None
    if head and head.run == flow_run.id:  # As when an export fails.
        return f"{ending} after publishing version {head.version}"
    return f"{ending}: nothing was published"


def _set_aside(record: Record, head: Manifest | None, text: Text) -> list[str]:
    # Checkpoints are gone once they are published.
    chunks = head.uncast(record.request.folder) if head else record.finished()
    count = sum(saved.section.errors for saved in chunks)
    failures = islice(failures_in(chunks), _MOST_ERRORS)
    rows = ([text(f.place.rpartition("/")[2]), text(f.error)] for f in failures)
    return [f"### Rows set aside: {count:,}", _table(["Row", "Error"], rows)] if count else []


def _sample(record: Record, head: Manifest | None, text: Text) -> list[str]:
    request = record.request
    chunks = head.saved(request.folder) if head else record.finished()
    first = next((saved for saved in chunks if saved.section.rows), None)
    schema = head.schema if head else (first or chunks[0]).schema
    # Rows from memory are the caller's own, and stay out of Prefect.
    public = request.names_files or isinstance(request.source, range)
    sample = to_rows(first.head().slice(0, _SAMPLE_ROWS)) if first and public else []
    rows = (
        [text(f.name), text(str(f.type)), *(text(row.get(f.name), 60) for row in sample)]
        for f in islice(schema, _MOST_COLUMNS)
    )
    header = ["Column", "Type", *(f"Row {number}" for number in range(len(sample)))]
    more = len(schema) - _MOST_COLUMNS
    title = "### Schema and sample rows" if sample else "### Schema"
    return [title, _table(header, rows), *[f"And {more:,} more columns."] * (more > 0)]


def _text(secrets: Collection[str], value: Any, most: int = _CELL) -> str:
    """Any value as inert text: the UI would render HTML, follow images and split on pipes."""
    shown = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
    shown = " ".join(redact(shown, secrets).split())
    shown = shown if len(shown) <= most else shown[:most] + "…"
    return "`" + shown.replace("`", "'").replace("|", "¦") + "`" if shown else ""


def _block(message: str) -> str:
    """Lines as inert text, narrow enough for the UI, which does not wrap them."""
    wrap = partial(textwrap.wrap, width=_BLOCK_WIDTH, break_on_hyphens=False)
    lines = [part for line in message.splitlines() for part in wrap(line[:1000]) or [""]]
    if len(lines) > 2 * _BLOCK_END:  # The cause comes first, and what to do last.
        lines[_BLOCK_END:-_BLOCK_END] = ["…"]
    return "\n".join(f"    {line}" for line in lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *rows])

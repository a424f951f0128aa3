"""What a run says at its end: a line in the log, and a report in the UI."""

import base64
import json
import re
import textwrap
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from prefect.artifacts import create_markdown_artifact

from prefect_chunks.engine.result import Result, failures_in
from prefect_chunks.engine.station import explain
from prefect_chunks.flows.record import Record
from prefect_chunks.storage.parts import Saved
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.sealed import digest
from prefect_chunks.storage.tables import to_rows

_SAMPLE_ROWS, _MOST_COLUMNS, _MOST_ERRORS, _CELL = 3, 30, 5, 120
_MOST_BARS = 200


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
        create_markdown_artifact(markdown(record, result, error), key=key)


def markdown(record: Record, result: Result | None, error: BaseException | None) -> str:
    secrets, survey = record.request.secrets, record.survey

    def text(value: Any, most: int = _CELL) -> str:
        """Any value as inert text: the UI would render HTML, follow images and split on pipes."""
        shown = (
            value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
        )
        shown = " ".join(redact(shown, secrets).split())
        shown = shown if len(shown) <= most else shown[:most] + "…"
        return "`" + shown.replace("`", "'").replace("|", "¦") + "`" if shown else ""

    def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
        lines = [header, ["---"] * len(header), *rows]
        return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)

    if result is None:
        title = "Failed" if isinstance(error, Exception) else "Stopped"
        parts = [f"## {title}: nothing was published"]
    elif result.published:
        parts = [f"## Published version {result.version}: {result.rows:,} rows"]
    else:
        parts = [f"## {'Nothing changed' if result.version else 'Trial'}: {result.rows:,} rows"]
    parts.append(f"Output: {text(record.request.output, 300)}")
    if survey:
        computed = sum(outcome.saved is not None for outcome in record.outcomes.values())
        chunks = len(survey.hits), computed, len(record.problems())
        counts = *chunks, len(survey.plan.chunks) - sum(chunks), record.calls, record.calls_reused
        header = ["Chunks reused", "Computed", "Failed", "Not done", "Calls made", "Calls saved"]
        parts.append(table(header, [[f"{count:,}" for count in counts]]))
    if record.reasons:
        parts += ["### What changed", "\n".join(f"- {text(r, 300)}" for r in record.reasons)]
    if isinstance(error, Exception):
        message = "\n".join(explain(error, secrets)).strip()
        parts += ["### Error", "\n".join(f"    {line}" for line in _wrapped(message))]
    if record.outcomes:
        parts += ["### Chunks over time", f"![Chunks over time]({_picture(record)})"]

    with suppress(Exception):  # The chunks may be what could not be read.
        finished = _readable(record, result)
        if failures := list(islice(failures_in(finished), _MOST_ERRORS)):
            rows = ([text(f.place.rpartition("/")[2]), text(f.error)] for f in failures)
            count = sum(saved.section.errors for saved in finished)
            parts += [f"### {count:,} rows set aside", table(["Row", "Error"], rows)]
        head = survey.job.history.head if survey and result and result.version else None
        shown = head.saved(record.request.folder) if head else finished
        schema = head.schema if head else shown[0].schema
        # Rows from memory are the caller's own, and stay out of Prefect.
        public = record.request.names_files or isinstance(record.request.source, range)
        sample = _sample(shown) if public else []
        rows = (
            [text(f.name), text(str(f.type)), *(text(row.get(f.name), 60) for row in sample)]
            for f in islice(schema, _MOST_COLUMNS)
        )
        header = ["Column", "Type", *(f"Row {number}" for number in range(len(sample)))]
        parts += ["### Schema and sample rows", table(header, rows)]
    return "\n\n".join(parts)


def _wrapped(message: str) -> list[str]:
    lines = message.splitlines()[:60]
    return [part for line in lines for part in textwrap.wrap(line, 100) or [""]][:120]


def _readable(record: Record, result: Result | None) -> list[Saved]:
    """The finished chunks: checkpoints are gone once they are published."""
    head = record.survey.job.history.head if record.survey and result and result.version else None
    folder = record.request.folder
    return (
        [s for f in head.files for s in f.part.saved(folder, f.name)] if head else record.finished()
    )


def _sample(chunks: Sequence[Saved]) -> list[dict[str, Any]]:
    first = next((saved for saved in chunks if saved.section.rows), None)
    return to_rows(first.head().slice(0, _SAMPLE_ROWS)) if first else []


def _picture(record: Record) -> str:
    """An SVG with a bar for each chunk that ran, from its start to its end."""
    ran = sorted(record.outcomes.items())
    failed = [pair for pair in ran if pair[1].problem][:_MOST_BARS]
    shown = [*ran[:: -(-len(ran) // _MOST_BARS)], *failed]
    start = min(outcome.started for _, outcome in ran)
    seconds = max(max(outcome.ended for _, outcome in ran) - start, 1e-3)
    lanes = {number: lane for lane, (number, _) in enumerate(ran)}
    height = min(120, 12 * len(ran))
    bars = "".join(
        f'<rect x="{70 + 480 * (o.started - start) / seconds:.1f}" '
        f'y="{4 + height * lanes[number] / len(ran):.1f}" '
        f'width="{max(2, 480 * (o.ended - o.started) / seconds):.1f}" '
        f'height="{max(1.5, 0.8 * height / len(ran)):.1f}" '
        f'fill="{"#2e9e5b" if o.saved else "#d9453d" if o.problem else "#8a8f98"}"/>'
        for number, o in shown
    )
    labels = [(0, 13, "start", f"chunk {ran[0][0]}"), (70, height + 20, "start", "0 s")]
    labels += [(550, height + 20, "end", f"{seconds:.1f} s")]
    labels += [(310, height + 20, "middle", "green: computed, red: failed")]
    labels += [(0, height + 3, "start", f"chunk {ran[-1][0]}")] * (height > 20)
    words = "".join(f'<text x="{x}" y="{y}" text-anchor="{a}">{t}</text>' for x, y, a, t in labels)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="560" height="{height + 26}" '
        f'font-family="sans-serif" font-size="11" fill="#8a8f98">{bars}{words}</svg>'
    )
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()

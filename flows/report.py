"""The report that a run leaves in the UI."""

import json
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from prefect_chunks.engine.execution.failures import explain
from prefect_chunks.engine.result import Result, failures_in
from prefect_chunks.engine.state import RunState, StepState
from prefect_chunks.flows.timeline import timeline
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.columns.showing import rows_to_show
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.versions import Manifest

_SAMPLE_ROWS, _MOST_COLUMNS, _MOST_ERRORS, _CELL = 3, 30, 5, 120
_BLOCK_WIDTH, _BLOCK_END = 66, 40
_PROSE = re.compile(r"[a-z0-9 ,]+")  # Nothing in it means anything to Markdown.
Text = Callable[..., str]


def post_report(state: RunState, result: Result | None, error: BaseException | None) -> None:
    """Attach the report to the flow run. A failure to do so never changes how the run ends."""
    with suppress(Exception):
        folder = str(state.spec.folder)
        name = re.sub(r"[^a-z0-9]+", "-", folder.rpartition("/")[2].lower()).strip("-")[:40]
        key = f"report-{name}-{digest(folder)[:6]}"
        title = _title(state, result, error)
        create_markdown_artifact(markdown(state, result, error), key=key, description=title)


def markdown(state: RunState, result: Result | None, error: BaseException | None) -> str:
    secrets = state.spec.secrets
    text = partial(_text, secrets)
    parts = [f"## {_title(state, result, error)}", f"Output: {text(state.spec.output, 300)}"]
    if state.steps:
        parts.append(_counts(state, text))
    if state.reasons:
        lines = (r.capitalize() if _PROSE.fullmatch(r) else text(r, 300) for r in state.reasons)
        parts += ["### What changed", "\n".join(f"- {line}" for line in lines)]
    if isinstance(error, Exception):
        parts += ["### Error", _block("\n".join(explain(error, secrets)).strip())]
    elif error:
        parts.append(
            "Finished calls are kept, also those of chunks that were cut short. "
            "Retry, or run the same job again, to resume."
        )
    for step in (step for step in state.steps if step.outcomes):
        name = f" in {text(step.name)}" if len(state.spec.steps) > 1 else ""
        parts += [f"### Chunks over time{name}", f"![Chunks over time]({timeline(step.outcomes)})"]

    head = state.plan.job.history.head if state.plan and result and result.version else None
    for section in (_set_aside, _sample):
        with suppress(Exception):  # The chunks may be what could not be read.
            parts += section(state, head, text)
    return "\n\n".join(parts)


def _counts(state: RunState, text: Text) -> str:
    def of_step(step: StepState) -> list[str]:
        computed = sum(outcome.saved is not None for outcome in step.outcomes.values())
        chunks = len(step.plan.stored), computed, len(step.problems())
        counts = *chunks, len(step.plan.chunks) - sum(chunks), step.calls, step.calls_reused
        return [f"{count:,}" for count in counts]

    header = ["Chunks reused", "Computed", "Failed", "Not done", "Calls made", "Calls reused"]
    if len(state.spec.steps) == 1:
        return _table(header, map(of_step, state.steps))
    rows = [[text(step.name), *of_step(step)] for step in state.steps]
    rows += [[text(step.name), *"-" * len(header)] for step in state.spec.steps[len(rows) :]]
    return _table(["Step", *header], rows)


def _title(state: RunState, result: Result | None, error: BaseException | None) -> str:
    if result and result.published:
        return f"Published version {result.version}: {result.rows:,} rows"
    if result:
        return f"{'Nothing changed' if result.version else 'Trial'}: {result.rows:,} rows"
    ending = "Failed" if isinstance(error, Exception) else "Stopped"
    head = state.plan.job.history.head if state.plan else None
    if head and head.run == flow_run.id:  # As when an export fails.
        return f"{ending} after publishing version {head.version}"
    return f"{ending}: nothing was published"


def _set_aside(state: RunState, head: Manifest | None, text: Text) -> list[str]:
    # Checkpoints are gone once they are published.
    chunks = (
        head.results(state.spec.folder)
        if head
        else [s for step in state.steps for s in step.finished()]
    )
    count = sum(saved.section.errors for saved in chunks)
    failures = islice(failures_in(chunks), _MOST_ERRORS)
    rows = ([text(f.place.rpartition("/")[2]), text(f.error)] for f in failures)
    return [f"### Rows set aside: {count:,}", _table(["Row", "Error"], rows)] if count else []


def _sample(state: RunState, head: Manifest | None, text: Text) -> list[str]:
    spec = state.spec
    chunks = head.saved(spec.folder) if head else state.steps[len(spec.steps) - 1].finished()
    first = next((saved for saved in chunks if saved.section.rows), None)
    schema = head.schema if head else (first or chunks[0]).schema
    # Rows from memory are the caller's own, and stay out of Prefect.
    public = spec.paths or isinstance(spec.source, range)
    sample = rows_to_show(first.head().slice(0, _SAMPLE_ROWS)) if first and public else []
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

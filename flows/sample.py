"""A report's sample rows and schema. Rows reach Prefect nowhere else, so here is the rule for them."""

import json
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
from prefect.settings import get_current_settings

from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.flows.markdown import Quoting, table
from prefect_chunks.storage.columns.showing import rows_to_show
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.wording import counted

_ROWS, _VALUE = 3, 200
_TRIAL_ROWS, _TRIAL_VALUE = 20, 5000
_MOST_COLUMNS = 30
_MOST_CHARACTERS = (
    100_000  # No further row is added past this, so that the server takes the report.
)


def is_cloud() -> bool:
    """Whether runs are recorded in Prefect Cloud: by Prefect's setting, its domain or its paths."""
    settings = get_current_settings()
    url = settings.api.url or ""
    address = urlsplit(url)
    return (
        url.startswith(settings.cloud.api_url)
        or f".{address.hostname}".endswith(".prefect.cloud")
        or ("/accounts/" in address.path and "/workspaces/" in address.path)
    )


def sample_section(spec: JobSpec, chunks: Sequence[StoredChunk], quote: Quoting) -> list[str]:
    total, is_trial = sum(saved.section.rows for saved in chunks), bool(spec.options.limit)
    if not total:
        return []
    heading = "### Rows of the trial" if is_trial else "### Sample rows"
    if not (spec.paths or isinstance(spec.source, range)):
        return [heading, "Rows from a source in memory are not sent to Prefect."]
    if is_cloud() and not is_trial:
        return [heading, "Rows are sent to Prefect Cloud only in a trial."]

    most_rows, longest = (_TRIAL_ROWS, _TRIAL_VALUE) if is_trial else (_ROWS, _VALUE)
    parts, shown = [heading], 0
    for row in islice(_rows(chunks, most_rows, whole=is_trial), most_rows):
        shown += 1
        parts += [f"Row {shown} of {total:,}", _row(row, longest, quote)]
        if sum(map(len, parts)) > _MOST_CHARACTERS:
            break
    if is_trial and shown < total:
        parts.append(
            f"And {counted(total - shown, 'more row')}. In Python, a finished trial's "
            "`Result.load()` gives every one."
        )
    return parts


def _rows(chunks: Sequence[StoredChunk], most: int, whole: bool) -> Iterator[dict[str, Any]]:
    """The first rows. Unless `whole`, only of one record batch, so that little is downloaded."""
    with_rows = (saved for saved in chunks if saved.section.rows)
    for saved in with_rows:
        rows = saved.table() if whole else saved.head()
        yield from rows_to_show(rows.slice(0, most))
        if rows.num_rows < saved.section.rows:
            return


def _row(row: Mapping[str, Any], longest: int, quote: Quoting) -> str:
    lines = []
    for name, value in islice(row.items(), _MOST_COLUMNS):
        is_vector = isinstance(value, list) and value and isinstance(value[0], int | float)
        text = quote.cut(_as_text(value), _VALUE if is_vector else longest)
        first, *rest = text.splitlines() or [""]
        lines.append(f"{quote.cut(name, _VALUE)}: {first}")
        lines += [textwrap.indent(line, "  ") for line in rest]
    return quote.block("\n".join(lines), indent="  ")


def _as_text(value: Any) -> str:
    def other(item: Any) -> str:
        return f"<{counted(len(item), 'byte')}>" if isinstance(item, bytes) else str(item)

    if value is None or isinstance(value, list | dict | bool):
        return json.dumps(value, default=other, ensure_ascii=False)
    return other(value)


def schema_section(schema: pa.Schema, quote: Quoting) -> list[str]:
    fields = islice(schema, _MOST_COLUMNS)
    rows = ([quote.inline(field.name), quote.inline(str(field.type))] for field in fields)
    parts = ["### Schema", table(["Column", "Type"], rows)]
    if (more := len(schema) - _MOST_COLUMNS) > 0:
        parts.append(f"And {counted(more, 'more column')}: see `prefect-chunks show OUTPUT`.")
    return parts

"""The report that a run leaves in the UI: its title, and its sections in order."""

import re
from collections.abc import Callable
from contextlib import suppress

from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run

from prefect_chunks.engine import appended
from prefect_chunks.engine.execution.failures import explain
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import RunState
from prefect_chunks.flows.counts import counts_section
from prefect_chunks.flows.markdown import BLOCK_WIDTH, Quoting
from prefect_chunks.flows.sample import sample_section, schema_section
from prefect_chunks.flows.set_aside import set_aside_section
from prefect_chunks.flows.timeline import timeline
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.pending import waiting_for
from prefect_chunks.storage.wording import counted

_MOST_CHANGES = 30
_ERROR_END, _LONGEST_LINE = 40, 10_000
_PROSE = re.compile(r"[a-z][a-z0-9 ,]*")  # Nothing in it means anything to Markdown.
_UNDERLINE = re.compile(r" +[~^]+")  # Of a traceback. It points at nothing once lines are wrapped.
_LINE = BLOCK_WIDTH - 14  # Characters of inline code that fit after a label or a bullet.


def post_report(
    spec: JobSpec, state: RunState | None, result: Result | None, error: BaseException | None
) -> None:
    """Attach the report to the flow run. A failure to do so never changes how the run ends."""
    with suppress(Exception):
        folder = str(spec.folder)
        name = re.sub(r"[^a-z0-9]+", "-", folder.rpartition("/")[2].lower()).strip("-")[:40]
        report = _Report(spec, state, result, error)
        key = f"report-{name}-{digest(folder)[:6]}"
        create_markdown_artifact(report.markdown(), key=key, description=report.title())


def full_path(output: str) -> str:
    """The output's absolute path or its URL, without secrets."""
    return str(open_folder(output))


def title_of(result: Result) -> str:
    rows = counted(result.rows, "row")
    if result.errors:
        rows += f", {result.errors:,} set aside"
    if result.version is None:
        return f"Trial: {rows}. Nothing was published"
    if result.published:
        return f"Published version {result.version}: {rows}"
    return f"Nothing changed: {rows}"


class _Report:
    def __init__(
        self,
        spec: JobSpec,
        state: RunState | None,
        result: Result | None,
        error: BaseException | None,
    ) -> None:
        self.spec, self.state, self.result, self.error = spec, state, result, error
        self.steps, self.quote = state.steps if state else [], Quoting(spec.secrets)
        head = state.plan.job.history.head if state else None
        # A run can fail after it has published, as when an export cannot be written.
        is_own = result.version is not None if result else head and head.run == flow_run.id
        self.version = head if is_own else None
        """The version that has the run's rows. Its checkpoints are gone then."""

    def title(self) -> str:
        if self.result:
            return title_of(self.result)
        ending = "failed" if isinstance(self.error, Exception) else "stopped"
        if self.spec.options.limit:
            return f"Trial {ending}: nothing was published"
        if self.version:
            return f"{ending.capitalize()} after publishing version {self.version.version}"
        return f"{ending.capitalize()}: nothing was published"

    def markdown(self) -> str:
        sections: list[Callable[[], list[str]]] = [self._output, self._rows, self._counts]
        sections += [self._changes, self._error, self._pending, self._set_aside]
        if self.spec.options.limit:  # Its rows are what a trial is run for.
            sections += [self._sample, self._schema, self._timelines]
        else:
            sections += [self._timelines, self._sample, self._schema]
        parts = [f"## {self.title()}"]
        for section in sections:
            with suppress(Exception):  # What it reads may be the cause of the run's failure.
                parts += section()
        return "\n\n".join(parts)

    def _output(self) -> list[str]:
        path = full_path(self.spec.output)
        if len(path) > _LINE:
            return ["Output:", self.quote.block(path)]
        return [f"Output: {self.quote.inline(path, longest_word=_LINE)}"]

    def _rows(self) -> list[str]:
        if not self.state:
            return []
        parts, changes = list(appended.notices(self.state.plan)), self.state.changes
        if changes and self.version and self.version.version > 1:
            added, removed = counted(changes.added, "row"), f"{changes.removed:,}"
            parts.insert(0, f"Since the version before: {added} added, {removed} removed.")
        return parts

    def _counts(self) -> list[str]:
        return counts_section(self.state, self.quote) if self.state and self.steps else []

    def _changes(self) -> list[str]:
        def shown(reason: str) -> str:
            is_plain = _PROSE.fullmatch(reason) and max(map(len, reason.split())) <= _LINE
            return reason if is_plain else self.quote.inline(reason, 500, _LINE)

        if not self.state:
            return []
        changes, guess = self.state.reasons, self.state.likely_reason
        if not changes:
            return [f"There was work to do because {guess}."] if guess else []
        lines = [f"- {shown(change)}" for change in changes[:_MOST_CHANGES]]
        if (more := len(changes) - _MOST_CHANGES) > 0:
            lines.append(f"- and {more:,} more")
        return ["### What changed", "\n".join(lines)]

    def _error(self) -> list[str]:
        if self.error is None:
            return []
        if not isinstance(self.error, Exception):
            return [
                "Finished calls are kept, also those of chunks that were cut short. "
                "Retry, or run the same job again, to resume."
            ]
        message = "\n".join(explain(self.error, self.spec.secrets)).strip()
        lines = [
            self.quote.cut(line, _LONGEST_LINE)
            for line in message.splitlines()
            if not _UNDERLINE.fullmatch(line)
        ]
        if len(lines) > 2 * _ERROR_END:  # The cause comes first, and what to do last.
            lines[_ERROR_END:-_ERROR_END] = ["… (the run's log has the lines between)"]
        parts = ["### Error", self.quote.block("\n".join(lines))]
        if any(step.problems() for step in self.steps):
            parts.append("Each failed chunk has its own error in the log of its task run.")
        return parts

    def _pending(self) -> list[str]:
        if not (self.error and self.state and any(s.service for s in self.spec.steps)):
            return []
        self.state.plan.job.list_again()
        if not (waiting := waiting_for(self.state.plan.job)):
            return []
        advice = "These go on at the provider, which charges for them. The next run collects them."
        return ["### Pending batches", advice, self.quote.block("\n".join(waiting))]

    def _timelines(self) -> list[str]:
        parts = []
        for step in (step for step in self.steps if step.outcomes):
            if len(self.spec.steps) > 1:
                parts.append(self.quote.inline(step.name))
            parts.append(f"![Chunks over time]({timeline(step.outcomes)})")
        return ["### Chunks over time", *parts] if parts else []

    def _set_aside(self) -> list[str]:
        if not self.state:
            return []
        if self.version:
            chunks = self.version.results(self.spec.folder)
        else:
            chunks = [saved for step in self.steps for saved in step.finished()]
        return set_aside_section(self.state, chunks, bool(self.version), self.quote)

    def _output_chunks(self) -> list[StoredChunk]:
        if self.version:
            return self.version.saved(self.spec.folder)
        reached_last = len(self.steps) == len(self.spec.steps)
        return self.steps[-1].finished() if reached_last else []

    def _sample(self) -> list[str]:
        return sample_section(self.spec, self._output_chunks(), self.quote)

    def _schema(self) -> list[str]:
        if self.version:
            return schema_section(self.version.schema, self.quote)
        first = next((saved for saved in self._output_chunks() if saved.section.rows), None)
        return schema_section(first.schema, self.quote) if first else []

"""A report's account of the rows that `max_errors` set aside, grouped by kind of error."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from prefect_chunks.engine.state import RunState
from prefect_chunks.flows.markdown import Quoting
from prefect_chunks.storage.failures import failures_in
from prefect_chunks.storage.parts import StoredChunk
from prefect_chunks.storage.wording import counted

_MOST_KINDS, _MOST_MESSAGES, _LONGEST_MESSAGE = 10, 3, 10_000
_EXCEPTION_NAME = re.compile(r"\w+(?=: |$)")


def set_aside_section(
    state: RunState, chunks: Sequence[StoredChunk], is_published: bool, quote: Quoting
) -> list[str]:
    kinds: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    first_place: dict[tuple[str, str], str] = {}
    for failure in failures_in(chunks):
        name = _EXCEPTION_NAME.match(failure.error)
        kinds[failure.step, name[0] if name else ""][failure.error] += 1
        first_place.setdefault((failure.step, failure.error), failure.place)
    if not kinds:
        return []

    total = sum(messages.total() for messages in kinds.values())
    parts = [f"### {counted(total, 'row')} set aside"]
    commonest = sorted(kinds.items(), key=lambda pair: -pair[1].total())[:_MOST_KINDS]
    for (step, kind), messages in commonest:
        where = f" in {quote.inline(step)}" if len(state.spec.steps) > 1 else ""
        what = quote.inline(kind, longest_word=40) or "bad input or result"
        parts.append(f"**{counted(messages.total(), 'row')}**{where}: {what}")
        shown = messages.most_common(_MOST_MESSAGES)
        examples = [
            f"{quote.cut(message, _LONGEST_MESSAGE)}\n"
            f"{counted(count, 'row')}{', the first' if count > 1 else ''} at "
            f"{first_place[step, message]}"
            for message, count in shown
        ]
        if others := messages.total() - sum(count for _, count in shown):
            examples.append(f"And {counted(others, 'row')} with other messages.")
        parts.append(quote.block("\n\n".join(examples)))
    if others := total - sum(messages.total() for _, messages in commonest):
        parts.append(f"And {counted(others, 'row')} with other kinds of error.")
    return [*parts, _how_to_list(state, is_published)]


def _how_to_list(state: RunState, is_published: bool) -> str:
    if state.spec.options.limit:
        return "In Python, a finished trial's `Result.load_errors()` gives every one."
    command = "`prefect-chunks show OUTPUT --errors --json` lists every one, with its input"
    if is_published:
        return f"{command}. The next run tries them again."
    return f"These are of the finished chunks. Once a run has published, {command}."

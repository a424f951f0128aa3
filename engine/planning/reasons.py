"""Why there is work, and what the user may want to do about it, in words."""

import re
import shlex
from collections.abc import Iterator, Mapping

import numpy as np

from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.engine.planning.history import StepRecord, is_todays
from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.planning.step_plan import StepPlan
from prefect_chunks.storage.ledger import readable_ledgers
from prefect_chunks.storage.redact import redact
from prefect_chunks.storage.wording import counted

_MOST_NAMED = 8
NOTHING_TO_ACCEPT = (
    "accept has no effect, because no step that it could mean has changed since its last run. "
    "Code that has only run as a trial does not count."
)


def shortened(reasons: list[str]) -> list[str]:
    more = len(reasons) - _MOST_NAMED
    return [*reasons[:_MOST_NAMED], f"and {more} more"] if more > 0 else reasons


def of_input(plan: Plan) -> list[str]:
    """What has changed other than the steps."""
    head, rows = plan.job.history.head, plan.source.rows
    reasons = [f"{place} is damaged" for place in plan.store.inventory.damage]
    if plan.generation != plan.job.history.generation:
        reasons.append("a refresh was asked for")
    for label, types in plan.source.cache.column_types.items():
        before = plan.last.column_types.get(label, {})
        reasons += [
            f"column {name!r} of {label} went from {before[name]} to {kind}, which changes the rows "
            "of a step that reads it (column_types in read_options fixes a column's type)"
            for name, kind in types.items()
            if before.get(name, kind) != kind
        ]
    if head and not plan.spec.options.limit and (count := head.total("inputs")) != rows:
        reasons.append(f"the input went from {count:,} to {rows:,} rows")
    return reasons


def unexplained(plan: Plan, step: StepPlan) -> str:
    """The likeliest reason for work, where nothing is known to have changed."""
    if plan.generation != plan.job.history.generation:
        return "a refresh was asked for"
    if plan.job.unfinished:
        return "the last run did not finish, or was a trial"
    if not (head := plan.job.history.head):
        return "this is the first run"
    if step.identity.step.in_order and not _is_redone(plan, step):
        return "its input changed, or some of its rows failed"
    if _is_redone(plan, step):
        return "redo discarded some results"
    if 0 < step.calls <= head.total("errors"):
        return "the rows that were set aside are tried again"
    if plan.spec.options.limit and not step.calls:
        return "this is a trial"
    if step.calls and not step.calls_reused and step.identity.keying.columns is None:
        return (
            "its input changed, and it counts as reading every column (input_columns names fewer)"
        )
    if not step.calls and len(head.steps) != len(plan.steps):
        return "steps were added or removed, so its results are stored in another form"
    if step.identity.position:
        return "its input changed" if step.calls else "the step before it was stored anew"
    return (
        "the input, a file that a row names or a call wrote, or the way it is cut or stored changed"
    )


def _is_redone(plan: Plan, step: StepPlan) -> bool:
    """Whether `redo` has discarded some of the step's published results."""
    retired, fingerprint = plan.history.retired_ids, step.identity.fingerprint
    own = [s for s in plan.store.published if len(retired) and s.section.fingerprint == fingerprint]
    return any(np.isin(ledger.calls["id"], retired).any() for ledger in readable_ledgers(own))


def _previous(plan: Plan, step: Identity) -> StepRecord | None:
    return next((r for r in plan.history.of(step) if r.keying.format > 1), None)


def _differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    edited = [f"{label} changed" for label, now in after.items() if before.get(label, now) != now]
    added = [f"{label} is new" for label in after if label not in before]
    return edited + added + [f"{label} is gone" for label in before if label not in after]


def _edits(record: StepRecord, step: Identity) -> list[str]:
    files = dict.fromkeys(f"{describe(name)} changed" for name in step.changed(record.reads))
    code = _differences(record.code, step.code.code)
    # A function that is new or gone is also named by its own part.
    named = [text for text in code if not re.search(r"that is given.* is (new|gone)$", text)]
    return [*(named or code), *files]


def of_step(plan: Plan, step: Identity) -> list[str]:
    """How a step differs from the one that ran last."""
    record = _previous(plan, step) or next(iter(plan.history.of(step, trials=True)), None)
    if record is None:
        has_run = any(other.keying.format > 1 and other.finished for other in plan.history.records)
        return ["the step is new"] if has_run and plan.job.history.head else []
    if is_todays(record, step):
        return []
    reasons = _differences(record.settings, step.code.arguments | step.settings)
    if "batched changed" not in reasons and bool(record.keying.batch_size) != bool(
        step.keying.batch_size
    ):
        reasons[reasons.index("batch_size changed")] = "independent changed"
    if not (record.pinned or step.pinned):
        return _edits(record, step) + reasons
    files = [f"{describe(name)} changed" for name in step.changed(step.counted(record.reads))]
    return (["version changed"] if record.pinned != step.pinned else []) + files + reasons


def accept_command(plan: Plan, step: Identity) -> str:
    command = f"prefect-chunks accept {shlex.quote(redact(plan.spec.output))}"
    return f"{command} --step {shlex.quote(step.step.name)}" if len(plan.steps) > 1 else command


def notices(plan: Plan, step_plan: StepPlan, reasons: list[str]) -> Iterator[str]:
    """What to know before the step's first call. `reasons` are from `of_step`."""
    step, calls, repeats_rows = step_plan.identity, step_plan.calls, step_plan.repeats_rows
    record, options = _previous(plan, step), step.step.options
    if (
        record
        and reasons
        and calls
        and not step.step.in_order
        and record.generation == plan.generation
    ):
        stored = [s.section for s in plan.store.recent(record.fingerprint)]
        repeated = min(calls, sum(section.calls for section in stored) - step_plan.calls_reused)
        if record.keying.batch_size != step.keying.batch_size:
            repeats_rows = bool(step.keying.batch_size and record.keying.batch_size)
        elif repeated > 0 and not step_plan.accepted:
            because = "; ".join(shortened(reasons))
            why = f"About to repeat {counted(repeated, 'stored call')}, because {because}."
            advice = (
                f" If their results are still good, press Ctrl-C and run `{accept_command(plan, step)}` "
                "to keep them."
            )
            yield why + advice if record.is_laid_out_as(step) else why
    if step_plan.accepted:
        earlier = (r for r in plan.history.of(step) if not is_todays(r, step))
        edits = next((_edits(r, step) for r in earlier if r.keying.format > 1), [])
        since = f", although {'; '.join(shortened(edits))}" if edits else ""
        yield f"Keeping {counted(step_plan.accepted, 'earlier result')}{since}, as accepted."
    if calls and repeats_rows:
        yield (
            "Rows that were computed before are computed again, because results are stored by batch "
            "and their batches differ now. If each row's result does not depend on the others in its "
            "batch, pass independent=True: after one full run, only new rows are called for."
        )
    if record and step.pinned and is_todays(record, step) and (edits := _edits(record, step)):
        yield (
            f"Since version={step.pinned!r} was pinned, {'; '.join(shortened(edits))}. Its stored "
            "results are reused all the same. Change or remove version to compute them again."
        )
    for name, now in step.code.libraries.items() if record and step_plan.calls_reused else ():
        if record and record.libraries.get(name, now) != now:
            yield (
                f"{name} went from {record.libraries[name]} to {now}. Stored results are reused: "
                "pass refresh=True if the new release changes the rows."
            )
    if calls and step.step.in_order:
        yield (
            f"The step carries {step.code.carried[0]} from row to row, so it runs in order in one "
            "process, and starts over after a failure or any change to its input. If it also does "
            "costly work, put that in a step(...) of its own."
        )
    if calls:
        yield from () if step.pinned else step.code.warnings
        waits = any(function.waits for other in plan.steps for function in other.step.functions)
        if options.timeout and not waits:
            yield "timeout interrupts only async calls. Others are awaited and their results kept."

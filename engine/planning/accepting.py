"""Carrying out `accept`: which results of other code a step takes as its own from now on."""

from collections.abc import Sequence

from msgspec.structs import replace

from prefect_chunks.engine.chunks import format_1
from prefect_chunks.engine.fingerprint.reads import describe
from prefect_chunks.engine.planning.history import Acceptance, StepHistory, StepRecord, is_todays
from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.planning.plan import Plan
from prefect_chunks.engine.planning.step_plan import StepPlan
from prefect_chunks.engine.planning.store import ResultStore
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.redact import redact


def accept_pending(plan: Plan) -> list[Identity]:
    """Record what was accepted for this run, and return the steps that it applies to.

    Raises:
        UsageError: It is not clear which step was meant, or its results are not to be had.
            The request is used up all the same.
    """
    chosen = _accept(plan.history, plan.steps, plan.store, plan.generation)
    outdated = [identity for identity in plan.steps if not _tie_to_input(plan, identity)]
    for identity in outdated:
        if identity not in chosen and not _has_finished(plan.history, identity):
            raise UsageError(
                f"The results that were accepted for {identity.step.name} do not depend on all the "
                "columns that it now reads, and its input, or the way that is cut, has changed since. "
                "No call was made. If they are still good, accept again. If not, run again."
            )
    return chosen


def _tie_to_input(plan: Plan, identity: Identity) -> bool:
    """Results whose keys lack a column that the step now reads hold only for the accepted input.

    Returns whether all still hold.
    """
    now, kept = identity.keying.columns, []
    every = plan.history.accepted.get(identity.fingerprint, [])
    for found in every:
        keyed = found.keying.columns
        if keyed is None or identity.step.service or (now is not None and {*now} <= {*keyed}):
            kept.append(found)
        elif found.input in ("", todays := plan.input_digest(identity)):
            kept.append(replace(found, input=todays))
    if every:
        plan.history.accepted[identity.fingerprint] = kept
    return len(kept) == len(every)


def _accept(
    history: StepHistory, steps: Sequence[Identity], store: ResultStore, generation: str
) -> list[Identity]:
    asked, history.accepting = set(history.accepting), []
    for identity in steps:
        if not identity.step.service:  # Another column of messages is another request.
            _follow_columns(history, identity)
    if not asked:
        return []
    names = [identity.step.name for identity in steps]
    if unknown := sorted(asked - {"", *names}):
        raise UsageError(
            f"accept named the step {unknown[0]!r}, but the job has {', '.join(names)}. No call was "
            "made. Accept again with one of those."
        )
    earlier = {id(i): _earlier(history, i, generation) for i in steps}
    chosen = [i for i in steps if earlier[id(i)]]
    if asked != {""}:
        edited = [i.step.name for i in chosen if not _has_finished(history, i)]
        if not (chosen := [i for i in chosen if i.step.name in asked]) and edited:
            raise UsageError(
                f"accept named {', '.join(sorted(asked - {''}))}, but what has changed is "
                f"{', '.join(edited)}. No call was made. Accept that, or run again to compute it."
            )
    elif len(chosen := [i for i in chosen if not _has_finished(history, i)]) > 1:
        raise UsageError(
            f"Several steps have changed ({', '.join(i.step.name for i in chosen)}), and accept "
            "named none. No call was made. Accept each one whose results should stay, as in "
            f"accept(output, step={chosen[0].step.name!r}) or with --step, and run again."
        )
    pairs = [(identity, record) for identity in chosen if (record := earlier[id(identity)])]
    for identity, record in pairs:
        _require_acceptable(history, record, identity, store)
        _require_confirmed(history, record, identity)
    for identity, record in pairs:
        own = history.accepted.setdefault(identity.fingerprint, [])
        found = [
            Acceptance(record.fingerprint, record.keying),
            *history.accepted.get(record.fingerprint, []),
        ]
        new = [now for old in found if (now := _as_of_now(old, record, identity)) not in own]
        own += [replace(one, is_tentative=_has_finished(history, identity)) for one in new]
    return chosen


def confirm_if_used(history: StepHistory, plan: StepPlan) -> None:
    """A step that has run to its end with today's code may have been named by mistake.

    So its older results are accepted only if this run has a use for some.
    """
    if own := history.accepted.get(plan.identity.fingerprint):
        own[:] = [
            replace(a, is_tentative=False) for a in own if plan.accepted or not a.is_tentative
        ]


def _follow_columns(history: StepHistory, identity: Identity) -> None:
    """A pinned step keeps its results also when its code comes to read other columns."""
    for record in history.of(identity)[:1]:
        if record.fingerprint == identity.fingerprint and record.keying != identity.keying:
            found = Acceptance(record.fingerprint, record.keying)
            history.accepted.setdefault(identity.fingerprint, []).append(found)


def _todays_record(history: StepHistory, identity: Identity) -> StepRecord | None:
    """The step's latest record, if that is of today's code and files."""
    return next((r for r in history.of(identity)[:1] if is_todays(r, identity)), None)


def _has_finished(history: StepHistory, identity: Identity) -> bool:
    return bool((record := _todays_record(history, identity)) and record.finished)


def _earlier(history: StepHistory, identity: Identity, generation: str) -> StepRecord | None:
    """The step's latest version, other than today's."""
    records = history.of(identity)
    records += [r for r in history.records if r.keying.format == 1 and r not in records]
    others = (r for r in records if r.generation == generation and not is_todays(r, identity))
    return next(others, None)


def _require_acceptable(
    history: StepHistory, record: StepRecord, identity: Identity, store: ResultStore
) -> None:
    name = identity.step.name
    if not (store.has_results(record.fingerprint) or history.accepted.get(record.fingerprint)):
        raise UsageError(
            f"The code that last ran as {name} stored no result, so there is nothing to accept. No "
            "call was made. Run again to compute the step. To keep the results of still earlier "
            "code, restore that code and run it, then make the edit and accept."
        )
    is_unknown = record.functions is None and record.following != identity.following
    if is_unknown or not record.has_functions_of(identity):
        raise UsageError(
            f"The job is split into other steps than when the results of {name} were stored, so "
            "they may hold another function's work. No call was made. Accept and run with the steps "
            "as they were, or run again (for a job from an earlier release, with refresh=True) to "
            "compute the step."
        )


def _require_confirmed(history: StepHistory, record: StepRecord, identity: Identity) -> None:
    """Stop once if more has changed than the user may have had in mind."""
    latest = _todays_record(history, identity)
    changed = identity.changed(identity.counted(record.reads))
    files = [describe(name) for name in changed if not name.endswith(".py")]
    doubts = []
    has_both = files and record.fingerprint != identity.fingerprint
    if has_both and not latest:  # A run of today's code has named both.
        doubts.append(f"its code has changed and so has {files[0]}")
    if record.following != identity.following and not (latest and latest.was_stopped):
        doubts.append(
            f"the steps after it went from {record.following} to {identity.following}, so some of "
            "its work may have moved"
        )
    if doubts:
        reads = {name: identity.digest_of(name) for name in record.reads}
        history.note(identity, record.generation, "", reads, finished=False)
        raise UsageError(
            f"Since the results of {identity.step.name} were made, {', and '.join(doubts)}. No call "
            "was made. If they are still what it returns, accept again. If not, run again to compute "
            "the step."
        )


def _as_of_now(old: Acceptance, record: StepRecord, identity: Identity) -> Acceptance:
    """The results that `record` had through `old`, with what it read taken as that is now."""
    now = identity.digest_of
    reads = {name: (record.reads[name], now(name)) for name in identity.changed(record.reads)}
    for name, (made, accepted) in old.reads.items():
        if name not in record.reads:
            reads[name] = made, accepted
        elif record.reads[name] == accepted:
            reads[name] = made, now(name)
    return replace(old, reads=reads)


def settle(history: StepHistory, identity: Identity) -> None:
    """Once a step is published, forget accepted results whose keys are of other columns.

    Those that it uses have today's keys by now. The others could outlive an edit of a column that
    only today's code reads, or for a step that runs in order, an edit of an earlier row.
    """
    own = history.accepted.pop(identity.fingerprint, [])
    alike = [acceptance for acceptance in own if acceptance.keying == identity.keying]
    if alike and not identity.step.in_order:
        history.accepted[identity.fingerprint] = alike


def refuse_paying_again(plan: Plan, step: StepPlan, was_accepted: bool) -> None:
    """Stop before the first call where the user expects stored results to be used, and they are not."""
    if step.calls and plan.needs_upgrade:
        raise format_1.stop(redact(plan.spec.output))
    head, name = plan.job.history.head, step.identity.step.name
    is_whole = head and not plan.spec.options.limit
    expected = sum(s.calls for s in head.sections if s.format == 1) if head and is_whole else 0
    if step.calls and was_accepted and step.calls_reused < max(1, expected):
        raise UsageError(
            f"Only {step.calls_reused:,} of the results that were accepted for {name} fit today's rows, "
            "because the input, the way it is read or the batch options differ too. The step made no "
            f"call. Run again to make the other {step.calls:,}, or restore those and accept again."
        )

"""One task for each chunk of a step, submitted through a bounded window."""

import math
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial

from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.engine.execution.executor import Slots
from prefect_chunks.engine.execution.failures import explain
from prefect_chunks.engine.execution.loop import end_idle_connections
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.observer import Tasks
from prefect_chunks.engine.planning.reasons import accept_command
from prefect_chunks.engine.state import RunState, StepState, may_spend
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.errors import RunFailedError, SchemaConflictError
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.wording import counted, dollars

MOST_FAILURES_IN_A_ROW = 8
_ROUNDING = 1e-9  # Ten calls of $0.10 add up to a little less than $1.
_WRITTEN_EARLIER = (
    "If an earlier step wrote that file, its stored result still names it. Use `redo` on that step, "
    "or refresh=True, to have it written again."
)
_PROGRESS_SECONDS = 0.05  # Rows that finish inside a chunk make room for more, so it is looked for.


def fan_out(
    state: RunState, slots: Slots, tasks: Tasks, shared: Shared, check_lease: Callable[[], None]
) -> None:
    """Finish every chunk of the run's current step, noting each outcome.

    Raises:
        RunFailedError: Some chunks failed. The others have finished, unless many failed in a row.
        SchemaConflictError: Two chunks of the output disagree. No further chunk was started.
    """
    step, plan, options = state.steps[-1], state.plan, state.spec.options
    assert plan
    is_last = step.plan.identity is plan.steps[-1]
    joiner = joined(state) if is_last else None
    waiting, running, conflict = deque(step.plan.todo), 0, None
    ended: queue.SimpleQueue[tuple[int, Future[Outcome]]] = queue.SimpleQueue()
    rows_started = failures_in_a_row = 0
    failed_calls, limit = state.failed_calls, _dollar_limit(state)
    shared.budget.set(limit)
    shared.resume_at.set(0)
    if any(function.waits for function in step.plan.identity.step.functions):
        end_idle_connections()

    while waiting or running:
        check_lease()
        while waiting and slots.has_room(running, rows_started - step.rows_done) and ended.empty():
            task = plan.task(step.plan, waiting.popleft())
            job = slots.job_for(replace(task, dollars_left=limit - state.cost), failed_calls)
            future = tasks.submit(task.name, step.plan.key(task.id), job)
            future.add_done_callback(partial(lambda n, done: ended.put((n, done)), task.id))
            running, rows_started = running + 1, rows_started + task.chunk.rows
            del task, job  # They may hold the rows of a source in memory.
        with suppress(queue.Empty):
            number, future = ended.get(timeout=_PROGRESS_SECONDS)
            name, running = plan.chunk_name(step.plan, number), running - 1
            step.add(number, outcome := _outcome(future, name, state))
            plan.known.update(outcome.digests)
            failed_calls += outcome.failed_calls
            failures_in_a_row = failures_in_a_row + 1 if outcome.problem else 0
            try:
                if joiner and outcome.saved and outcome.saved.section.rows:
                    joiner.add(outcome.saved.schema, name)
            except SchemaConflictError as error:
                conflict = error
            is_spent = state.cost >= limit and not (outcome.saved or outcome.problem)
            if conflict or outcome.stops_the_run or is_spent:
                shared.stop.set()
            if shared.stop.is_set or failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
                waiting.clear()

    if conflict:
        joined(state)  # Names the same chunks, whichever finished first.
        raise _kept(conflict, state)
    if len(step.by_chunk()) < len(step.plan.chunks):
        raise (
            RunFailedError(_failure(step, state))
            if step.problems() or state.cost < limit
            else over_budget(state)
        )
    if step.calls and not any(saved.section.calls for saved in step.finished()):
        first = next(f for saved in step.finished() for f in Ledger.read(saved).failures)
        raise RunFailedError(
            f"Every call of {step.name} failed, so nothing was published, whatever max_errors allows. "
            f"The first, at {first.place}: {first.error}\n{first.traceback}".strip()
        )
    if failed_calls > options.max_errors:  # On a cluster, chunks cannot count together.
        raise RunFailedError(
            f"{failed_calls} calls failed, more than max_errors={options.max_errors}, so nothing "
            f"was published.\n{_how_to_resume(state)}"
        )


def _dollar_limit(state: RunState) -> float:
    """A step that seems to cost nothing may run on a spent budget, until it does spend."""
    budget, identity = state.spec.options.budget, state.steps[-1].plan.identity
    if budget is None:
        return math.inf
    is_paid = may_spend(identity.step, identity.code)
    return budget - _ROUNDING if is_paid else max(budget, state.cost + _ROUNDING)


def over_budget(state: RunState, estimate: float = 0) -> RunFailedError:
    """`estimate` is of the next call, where that is what did not fit."""
    step = state.steps[-1]
    rest = step.projected - step.cost
    left = counted(step.calls_left, "call")
    need = f", for about {dollars(rest)}" if rest else ""
    advice = (
        f"Run again with {'the same budget or a larger one' if state.cost else 'a larger budget'}."
    )
    if estimate > (state.spec.options.budget or 0):
        advice = (
            f"One request alone may cost {dollars(estimate)}: run again with a larger budget, or with "
            "max_tokens, which limits that."
        )
    return RunFailedError(
        f"The run has spent {dollars(state.cost)}, and budget={state.spec.options.budget:g} allows no "
        f"further call, so nothing was published. {step.name} has {left} left{need}. "
        f"Finished work is saved. {advice}"
    )


def joined(state: RunState) -> Joiner:
    """The schemas of the last step's finished chunks, in order.

    One without rows counts only if all are so: a call might have changed or dropped its columns.
    """
    assert state.plan
    joiner, step = Joiner(mixable=state.spec.options.features), state.steps[-1]
    with_rows = {n: saved for n, saved in step.by_chunk().items() if saved.section.rows}
    try:
        for number, saved in (with_rows or step.by_chunk()).items():
            joiner.add(saved.schema, state.plan.chunk_name(step.plan, number))
    except SchemaConflictError as error:
        raise _kept(error, state) from None
    return joiner


def _outcome(future: Future[Outcome], name: str, state: RunState) -> Outcome:
    if (error := future.exception()) is None:
        return future.result()
    line, trace = explain(error, state.spec.secrets)
    return Outcome(problem=f"{name} failed: {line}\n{trace}".strip(), ended=time.time())


def _kept(error: SchemaConflictError, state: RunState) -> SchemaConflictError:
    return SchemaConflictError(f"{error} Nothing was published.\n{_how_to_resume(state)}")


def _failure(step: StepState, state: RunState) -> str:
    problems, unstarted = step.problems(), len(step.plan.todo) - len(step.outcomes)
    lines = [f"{len(problems)} of {len(step.plan.chunks)} chunks failed, so nothing was published."]
    if 0 < (most := state.spec.options.max_errors) < state.failed_calls:
        lines[0] += f" The cause: more calls failed than max_errors={most} allows."
    if unstarted:
        lines[0] += f" The run stopped early, and {unstarted} were not started."
    by_cause: dict[str, list[str]] = {}
    for line in (problem.partition("\n")[0] for problem in problems):
        by_cause.setdefault(line.partition(": ")[2], []).append(line)
    lines += ["", *problems[:1]]
    for at, (line, *alike) in enumerate(list(by_cause.values())[:6]):
        lines += ["", line] if at else []
        lines += [f"{len(alike)} more failed with the same error."] if alike else []
    if others := sum(map(len, list(by_cause.values())[6:])):
        lines += ["", f"And {others} more, with other errors."]
    if step.plan.identity.position and "FileNotFoundError" in "".join(problems[:1]):
        lines += ["", _WRITTEN_EARLIER]
    if state.failed_calls and not most and not any(o.stops_the_run for o in step.outcomes.values()):
        lines += ["", "To set such rows aside and publish the others, pass max_errors."]
    lines.append("")
    return "\n".join([*lines, _how_to_resume(state)])


def _how_to_resume(state: RunState) -> str:
    assert state.plan
    identity = (step := state.steps[-1]).plan.identity
    advice = (
        f"Finished work is saved in {state.plan.job.checkpoints}. To resume, {state.how_to_resume}."
    )
    has_results = step.plan.calls_reused or step.calls > sum(
        o.failed_calls for o in step.outcomes.values()
    )
    if identity.pinned or not has_results or state.spec.options.limit:
        return advice
    command = accept_command(state.plan, identity)
    return f"{advice} If you fix the code first, `{command}` keeps that work."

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
from prefect_chunks.engine.failing import require_finished, with_advice
from prefect_chunks.engine.observer import Tasks
from prefect_chunks.engine.state import RunState, may_spend
from prefect_chunks.storage.columns.schemas import Joiner
from prefect_chunks.storage.errors import SchemaConflictError

MOST_FAILURES_IN_A_ROW = 8
_ROUNDING = 1e-9  # Ten calls of $0.10 add up to a little less than $1.
_PROGRESS_SECONDS = 0.05  # Rows that finish inside a chunk make room for more, so it is looked for.


def fan_out(state: RunState, slots: Slots, tasks: Tasks, check_lease: Callable[[], None]) -> None:
    """Finish every chunk of the run's current step, noting each outcome.

    Raises:
        RunFailedError: Some chunks failed. The others have finished, unless many failed in a row.
        SchemaConflictError: Two chunks of the output disagree. No further chunk was started.
    """
    step, plan, shared = state.steps[-1], state.plan, state.plan.executor.shared
    is_last = step.plan.identity is plan.steps[-1]
    joiner = joined(state) if is_last else None
    waiting, running, conflict = deque(step.plan.todo), 0, None
    ended: queue.SimpleQueue[tuple[int, Future[Outcome]]] = queue.SimpleQueue()
    rows_started = failures_in_a_row = 0
    most_failures = 1 if step.plan.identity.step.in_order else MOST_FAILURES_IN_A_ROW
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
            if shared.stop.is_set or failures_in_a_row >= most_failures:
                waiting.clear()

    if conflict:
        joined(state)  # Names the same chunks, whichever finished first.
        raise with_advice(conflict, state)
    require_finished(state, is_spent=state.cost >= limit)


def _dollar_limit(state: RunState) -> float:
    """A step that seems to cost nothing may run on a spent budget, until it does spend."""
    budget, identity = state.spec.options.budget, state.steps[-1].plan.identity
    if budget is None:
        return math.inf
    is_paid = may_spend(identity.step, identity.code)
    return budget - _ROUNDING if is_paid else max(budget, state.cost + _ROUNDING)


def joined(state: RunState) -> Joiner:
    """The schemas of the last step's finished chunks, in order.

    One without rows counts only if all are so: a call might have changed or dropped its columns.
    """
    joiner, step = Joiner(mixable=state.spec.options.features), state.steps[-1]
    with_rows = {n: saved for n, saved in step.by_chunk().items() if saved.section.rows}
    try:
        for number, saved in (with_rows or step.by_chunk()).items():
            joiner.add(saved.schema, state.plan.chunk_name(step.plan, number))
    except SchemaConflictError as error:
        raise with_advice(error, state) from None
    return joiner


def _outcome(future: Future[Outcome], name: str, state: RunState) -> Outcome:
    if (error := future.exception()) is None:
        return future.result()
    line, trace = explain(error, state.spec.secrets)
    return Outcome(problem=f"{name} failed: {line}\n{trace}".strip(), ended=time.time())

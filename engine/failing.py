"""The errors that end a step: what went wrong, what is saved, and how to go on."""

from prefect_chunks.engine.planning.reasons import accept_command
from prefect_chunks.engine.state import RunState, StepState
from prefect_chunks.storage.errors import RunFailedError, SchemaConflictError
from prefect_chunks.storage.ledger import Ledger
from prefect_chunks.storage.wording import counted, dollars

_WRITTEN_EARLIER = (
    "If an earlier step wrote that file, its stored result still names it. Use `redo` on that step, "
    "or refresh=True, to have it written again."
)


def require_finished(state: RunState, is_spent: bool) -> None:
    """Raise unless the current step's chunks are all stored. `is_spent` is of the budget."""
    step, options, failed_calls = state.steps[-1], state.spec.options, state.failed_calls
    if len(step.by_chunk()) < len(step.plan.chunks):
        if is_spent and not step.problems():
            raise over_budget(state)
        raise RunFailedError(_failure(step, state))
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


def with_advice(error: SchemaConflictError, state: RunState) -> SchemaConflictError:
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
    identity = (step := state.steps[-1]).plan.identity
    advice = (
        f"Finished work is saved in {state.plan.job.checkpoints}. To resume, {state.how_to_resume}."
    )
    has_results = step.plan.calls_reused or step.calls > sum(
        o.failed_calls for o in step.outcomes.values()
    )
    if identity.step.in_order:
        return f"{advice} {step.name} then starts over, since it carries a value from row to row."
    if identity.pinned or not has_results or state.spec.options.limit:
        return advice
    command = accept_command(state.plan, identity)
    return f"{advice} If you fix the code first, `{command}` keeps that work."

"""What a run lends to a `Service`: its step's missing calls, and a way to store their results."""

import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from prefect_chunks.engine.chunks.blocks import blocks, call_count
from prefect_chunks.engine.execution.calls import calls_of
from prefect_chunks.engine.execution.context import StepConfig
from prefect_chunks.engine.execution.journal import new_name
from prefect_chunks.engine.execution.reusing import Reused
from prefect_chunks.engine.failing import over_budget
from prefect_chunks.engine.state import RunState
from prefect_chunks.engine.steps.definition import Function, Step
from prefect_chunks.engine.steps.returns import table_of_returned
from prefect_chunks.engine.steps.service import Answer
from prefect_chunks.storage.columns.exact import exact_column
from prefect_chunks.storage.lease import Lease
from prefect_chunks.storage.ledger import CALL, Ledger, Shape, new_ids, readable_ledgers
from prefect_chunks.storage.parts import write_checkpoint
from prefect_chunks.storage.pending import notes_folder

_TICKET = np.dtype([(name, CALL[name]) for name in ("key", "id", "origin")])


@contextmanager
def serving(
    state: RunState, config: StepConfig, lease: Lease, log: Callable[[str], None]
) -> Iterator[Step]:
    """The current step, ready for its chunks: its service, if it has one, is in session."""
    identity = state.steps[-1].plan.identity
    if not (service := identity.step.service):
        yield identity.step
        return
    outstanding = _Outstanding(state, config, lease, log)
    with service.session(outstanding) as ready:
        outstanding.look_up_saved()
        yield replace(identity.step, functions=(Function(ready, {}),))


class _Outstanding:
    def __init__(
        self, state: RunState, config: StepConfig, lease: Lease, log: Callable[[str], None]
    ) -> None:
        self._state, self._plan, self._step = state, state.plan, state.steps[-1]
        self._config, self._lease, self.log = config, lease, log
        self._identity, self._has_saved = self._step.plan.identity, False
        self.retries = self._identity.step.retries
        self.notes = notes_folder(self._plan.job.folder, config.fingerprint)
        self._count_dollars()

    @property
    def count(self) -> int:
        self.look_up_saved()
        return self._step.plan.calls

    def _count_dollars(self) -> None:
        budget = self._state.spec.options.budget
        self.dollars_left = math.inf if budget is None else budget - self._state.cost
        self.usual_cost = self._plan.usual_cost(self._identity) if self.count else None

    def look_up_saved(self) -> None:
        if self._has_saved:
            step = self._step
            step.plan, self._has_saved = self._plan.of_step(self._identity, step.plan.chunks), False
            self._count_dollars()

    def calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        self.look_up_saved()
        config, plan = self._config, self._step.plan
        for task in (self._plan.task(plan, number) for number in plan.todo):
            count = call_count(task.chunk, config.keying)
            reused, ids = Reused(task.hits, count, config, ()), new_ids(count)
            for block in blocks(task.chunk, config.keying, task.index, config.cache):
                for call in calls_of(block, reused.missing(block), ids):
                    ticket = block.entries[["key", "id", "origin"]][call.number : call.number + 1]
                    yield ticket.astype(_TICKET).tobytes().hex(), call.values()

    def save(self, answers: Sequence[Answer]) -> None:
        if not answers:
            return
        self.confirm()
        tickets, rows, costs = zip(*answers, strict=True)
        calls, fingerprint = np.zeros(len(rows), CALL), self._config.fingerprint
        calls[["key", "id", "origin"]] = np.frombuffer(bytes.fromhex("".join(tickets)), _TICKET)
        calls["inputs"], calls["rows"], calls["cost"] = 1, 1, costs
        table, job = table_of_returned(list(rows), exact_column), self._plan.job
        ledger = Ledger(calls, [Shape(tuple(table.column_names))], np.zeros(len(rows), np.uint32))
        # Named as another run's, so that the clean-up keeps those that today's rows do not use.
        name = new_name(f"{job.checkpoint_prefix(fingerprint, secrets.token_hex(4))}-0", "calls")
        section = ledger.section("", fingerprint, 0, {})
        saved = write_checkpoint(job.checkpoints, name, section, table, ledger.encode())
        self._plan.store.add(saved)
        self._has_saved = True

    def saved(self, tickets: Sequence[str]) -> set[str]:
        ids = np.frombuffer(bytes.fromhex("".join(tickets)), _TICKET)["id"]
        ledgers = readable_ledgers(self._plan.store.everything(self._config.fingerprint))
        stored = np.concatenate([ids[:0], *(ledger.calls["id"] for ledger in ledgers)])
        return set(compress(tickets, np.isin(ids, stored)))

    def made(self, calls: int, dollars: float) -> None:
        self._step.add_bulk(calls, dollars)
        self.dollars_left -= dollars

    def confirm(self) -> None:
        self._lease.confirm()
        self._plan.write()  # A later run must continue a refresh that has bought something.

    def over_budget(self, estimate: float) -> Exception:
        self.look_up_saved()
        return over_budget(self._state, estimate)

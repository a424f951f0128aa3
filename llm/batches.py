"""Answering a step's missing calls through a provider's batch API.

A batch's note is stored before the batch is created, and deleted only once its replies are saved. So
after a kill at any moment the next run finds the batch, and submits none of its requests again.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from prefect_chunks.engine.execution.diagnosis import diagnose, kind_of
from prefect_chunks.engine.execution.failures import REFUSED
from prefect_chunks.engine.steps.service import Answer, Outstanding
from prefect_chunks.llm.provider import Batch, BatchState, Refusal
from prefect_chunks.llm.request import Request, digest_of
from prefect_chunks.llm.unused import Unused
from prefect_chunks.storage.checksums import from_checked_json, to_checked_json
from prefect_chunks.storage.errors import FinalError, RunFailedError
from prefect_chunks.storage.redact import redact

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0
LISTING_SECONDS = 60.0  # How long a provider may take to list a batch whose request was on its way.
_SENDING_SECONDS = 3600.0
_SAVED_AT_ONCE = 5000
_PREFIX = "waiting-"


class Batches:
    def __init__(self, request: Request, outstanding: Outstanding, unused: Unused) -> None:
        self._request, self._run, self._unused = request, outstanding, unused
        notes = self._notes = outstanding.notes
        self.pending = [
            from_checked_json(notes.read(name), Batch, notes.place(name))
            for name in notes.list(_PREFIX)
            if name.endswith(".json")
        ]
        tickets = [ticket for batch in self.pending for ticket in batch.requests]
        self._counted = outstanding.saved(tickets) if tickets else set()
        """The tickets whose replies are saved, also by a run that did not live to delete their note."""
        self.errors: dict[str, str] = {}
        """By the digest of its messages, the latest error of each request that has failed."""
        self._attempts: Counter[str] = Counter()
        self._failed_now: set[str] = set()
        self._most_requests = request.kind.most_requests
        self._too_large: list[int] = []
        """The sizes of the batches for which the provider's queue had no room in this round."""
        self._stop, self._next_estimate = "", 0.0
        self._sent: dict[str, float] = {}
        """By token, a time after which no more was sent of a batch that is not confirmed."""

    def run(self, submit: bool) -> None:
        """Return once every missing call has a result or an error. Without `submit`, buy nothing."""
        while submit or self.pending:
            before, adopted = self._run.count, bool(self.pending)
            with self._explaining():
                wanted, is_short = self._submit_missing(submit)
                self._wait_for(wanted)
            if self._stop:
                raise RunFailedError(
                    f"{self._redacted(self._stop)} Its finished requests are saved, and "
                    "nothing was published. The next run submits the rest."
                )
            if is_short and not wanted:
                raise self._run.over_budget(self._next_estimate)
            if not wanted:
                return
            if self._run.count >= before and not (self._failed_now or self._too_large or adopted):
                raise RunFailedError(
                    "A batch's replies were saved, but fit no row, so no more were bought. Has the "
                    "input changed during the run? Run again."
                )
            self._attempts.update(self._failed_now)
            self._failed_now = set()

    def _redacted(self, text: str) -> str:
        return redact(text, [self._request.provider.client.api_key or ""])

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except self._request.provider.sdk.APIError as error:
            advice = REFUSED if diagnose(error).kind == "fatal" else "Run again to go on."
            if self.pending:
                advice += (
                    f" {len(self.pending):,} batches stay pending, for a run with a key of the same "
                    f"account. To give one up and pay for it again, delete its file in {self._notes}."
                )
            text = f"The batch API at {self._request.address} failed: {error}\n{advice}"
            raise RunFailedError(self._redacted(text)) from None

    def _submit_missing(self, submit: bool) -> tuple[set[str], bool]:
        """Returns the requests to wait for, and whether the budget has left some out."""
        request, provider = self._request, self._request.provider
        on_its_way = Counter(one for batch in self.pending for one in batch.requests.values())
        committed = sum(
            b.estimate for b in self.pending if not self._counted.issuperset(b.requests)
        )
        wanted, is_short = set[str](), False
        batch, lines, size = _new_batch(), list[bytes](), 0
        for ticket, row in self._run.calls():
            try:
                value = row.get(request.input)
                messages, body = digest_of(value), request.body(value)
            except FinalError:
                continue  # The row's own call reports it, with its place.
            if on_its_way[messages]:
                on_its_way[messages] -= 1
                wanted.add(messages)
                continue
            if not submit or is_short or self._attempts[messages] > self._run.retries:
                continue
            line = provider.line(ticket, body)
            estimate = request.estimate(len(line), self._run.usual_cost)
            if is_short := committed + estimate > self._run.dollars_left:
                self._next_estimate = estimate
                continue
            if lines and (
                len(lines) == self._most_requests or size + len(line) > provider.most_bytes
            ):
                if self._most_requests < provider.most_requests:
                    continue  # The provider's queue is short, so these wait for the next round.
                self._create(batch, lines)
                batch, lines, size = _new_batch(), [], 0
            lines.append(line)
            wanted.add(messages)
            batch.requests[ticket], batch.estimate = messages, batch.estimate + estimate
            size, committed = size + len(line), committed + estimate
        if lines:
            self._create(batch, lines)
        return wanted, is_short

    def _create(self, batch: Batch, lines: list[bytes]) -> None:
        provider = self._request.provider
        provider.prepare(batch, lines)
        for pause, attempt in zip(_pauses(), range(self._run.retries + 1), strict=False):
            batch.begun = time.time()
            self._note(batch)
            self.pending.append(batch)
            try:
                batch.id = provider.create(batch, lines)
            except provider.sdk.APIError as error:
                verdict = diagnose(error)
                if verdict.kind == "transient":  # It may have been created all the same.
                    self._run.log(
                        f"The provider did not confirm a batch of {len(lines):,} requests."
                    )
                    return
                self._forget(batch)
                if verdict.kind != "throttled" or attempt == self._run.retries:
                    provider.discard(batch)
                    raise
                self._run.log(f"Waiting {verdict.wait + pause:,.0f} s, as the provider asked.")
                time.sleep(verdict.wait + pause)
            else:
                self._note(batch)
                self._run.log(f"Submitted {batch.summary}.")
                return

    def _note(self, batch: Batch) -> None:
        begun = datetime.fromtimestamp(batch.begun, UTC)
        batch.summary = (
            f"{self._request.kind.name} batch {batch.id or '(not confirmed)'}: "
            f"{len(batch.requests):,} requests to {self._request.parameters['model']}, "
            f"at {begun:%Y-%m-%d %H:%M} UTC"
        )
        self._run.confirm()
        self._notes.write(_name(batch), [to_checked_json(batch)])

    def _forget(self, batch: Batch) -> None:
        self._run.confirm()
        self._notes.delete([_name(batch)])
        self._notes.remove_empty()
        self.pending.remove(batch)

    def _wait_for(self, wanted: set[str]) -> None:
        """Collect the batches that end, until none is left that has a wanted request."""
        needed = {b.token for b in self.pending if not wanted.isdisjoint(b.requests.values())}
        self._too_large = []
        if needed:
            self._run.log(
                f"Waiting for {len(needed):,} batches, for up to 24 hours. It is safe to stop this "
                "run: the next one finds them."
            )
        for pause in _pauses():
            for batch in list(self.pending):
                self._poll(batch, batch.token in needed)
            if needed.isdisjoint(batch.token for batch in self.pending):
                break
            time.sleep(pause)
            self._run.confirm()
        if self._too_large and len(self._too_large) >= len(needed):  # Not even one had room.
            self._most_requests = max(self._too_large) // 2

    def _poll(self, batch: Batch, is_needed: bool) -> None:
        provider = self._request.provider
        try:
            if not batch.id:
                self._identify(batch, is_needed)
            if batch.id and (state := provider.state(batch)).kind != "running":
                self._collect(batch, state, is_needed)
        except provider.sdk.APIError as error:
            if is_needed and diagnose(error).kind in ("final", "fatal"):
                raise
            self._run.log(self._redacted(f"Could not check on {batch.summary}: {error}"))

    def _identify(self, batch: Batch, is_needed: bool) -> None:
        """Find a batch whose creation was not confirmed, or find out that it was never created."""
        # A large request can be on its way for long after the note was written.
        sent = self._sent.setdefault(batch.token, min(time.time(), batch.begun + _SENDING_SECONDS))
        is_late = time.time() > sent + LISTING_SECONDS
        known = [other.id for other in self.pending]
        batch.id, possible = self._request.provider.find(batch, known)
        if batch.id:
            self._note(batch)
        elif len(possible) > 1 and is_needed:
            raise RunFailedError(
                f"It is uncertain whether a batch of {len(batch.requests):,} requests was submitted: "
                f"the provider's answer was lost, and it could be any of {', '.join(possible)}. It was "
                "not sent again. Run again once these have ended: their results then tell."
            )
        elif is_late and not possible:
            self._fail(batch, set(batch.requests), "The provider did not take the batch.")
            self._forget(batch)
            self._request.provider.discard(batch)

    def _collect(self, batch: Batch, state: BatchState, is_needed: bool) -> None:
        request, left, answers = self._request, set(batch.requests), list[Answer]()
        wasted = 0.0
        for ticket, reply in request.provider.results(batch, state):
            if ticket not in left:
                continue
            left.remove(ticket)
            messages = batch.requests[ticket]
            if isinstance(reply, Refusal):
                kind = kind_of(reply.status, reply.message)
                text = f"The request failed in batch {batch.id}: {reply.message}"
                self._fail(batch, {ticket}, text, is_final=kind == "final")
                if kind == "fatal" and is_needed:
                    self._stop = f"{text}\n{REFUSED}"
                continue
            paid = request.cost(reply, 0, batch=True)
            if reply.problem:
                wasted += paid
                self._fail(batch, {ticket}, reply.problem, is_final=True)
            elif fault := request.fault(reply):
                wasted += paid
                self._unused.keep(messages, reply, paid)
                self._fail(batch, {ticket}, str(fault))
            else:
                answers.append(Answer(ticket, request.row(reply), paid))
            if len(answers) == _SAVED_AT_ONCE:
                self._save(batch, answers, wasted, is_needed)
                answers, wasted = [], 0.0
        self._save(batch, answers, wasted, is_needed)
        self._ended(batch, state, left, is_needed)
        self._forget(batch)
        request.provider.discard(batch)

    def _save(self, batch: Batch, answers: list[Answer], wasted: float, is_needed: bool) -> None:
        """Store answers and, the first time, count them and the dollars `wasted` on replies between."""
        self._run.save(answers)
        new = [answer for answer in answers if answer.ticket not in self._counted]
        self._counted.update(answer.ticket for answer in new)
        if new or not answers:  # A batch that is not needed is for rows that have gone.
            self._run.made(len(new) if is_needed else 0, wasted + sum(one.cost for one in new))
        for answer in answers:
            self._unused.drop(batch.requests[answer.ticket])

    def _ended(
        self, batch: Batch, state: BatchState, unanswered: set[str], is_needed: bool
    ) -> None:
        if state.kind == "queue full" and len(batch.requests) > 1:
            self._too_large.append(len(batch.requests))  # It counts as no attempt.
            return self._run.log(f"The provider's queue had no room for {batch.summary}.")
        self._fail(batch, unanswered, f"Batch {batch.id} has no result for the request.")
        if state.kind != "ended" and is_needed:
            what = "was cancelled" if state.kind == "cancelled" else f"failed: {state.message}"
            self._stop = f"Batch {batch.id} {what}".removesuffix(".") + "."

    def _fail(self, batch: Batch, tickets: set[str], error: str, is_final: bool = False) -> None:
        for messages in map(batch.requests.__getitem__, tickets):
            self.errors[messages] = error
            self._failed_now.add(messages)
            if is_final:
                self._attempts[messages] += self._run.retries


def _new_batch() -> Batch:
    return Batch(secrets.token_hex(8), {}, 0)


def _name(batch: Batch) -> str:
    return f"{_PREFIX}{batch.token}.json"


def _pauses() -> Iterator[float]:
    pause = FIRST_PAUSE
    while True:
        yield pause
        pause = min(1.5 * pause, LONGEST_PAUSE)

"""Replies that were paid for and failed validation. They are kept, in case the validator is at fault."""

from collections import defaultdict
from contextlib import suppress

from prefect_chunks.engine.steps.service import Answer, Outstanding
from prefect_chunks.llm.provider import Reply
from prefect_chunks.llm.request import Request, digest_of
from prefect_chunks.storage.checksums import read_cache, to_checked_json
from prefect_chunks.storage.errors import FinalError
from prefect_chunks.storage.folder import Folder

_Paid = tuple[Reply, float]
_PREFIX = "unused-"


class Unused:
    """A file for each request, named by the digest of its messages, with the latest run's replies."""

    def __init__(self, notes: Folder) -> None:
        self._notes = notes
        self._replies: dict[str, list[_Paid]] = defaultdict(list)
        self.stored = {name[len(_PREFIX) :].partition(".")[0] for name in notes.list(_PREFIX)}

    def keep(self, messages: str, reply: Reply, cost: float) -> None:
        self._replies[messages].append((reply, cost))
        self._notes.write(_name(messages), [to_checked_json(self._replies[messages])])
        self.stored.add(messages)

    def drop(self, messages: str) -> None:
        """The request has a valid reply now."""
        if messages in self.stored:
            self.stored.discard(messages)
            self._replies.pop(messages, None)
            self._notes.delete([_name(messages)])

    def revive(self, request: Request, outstanding: Outstanding) -> None:
        """Answer the missing calls for which today's validator accepts a kept reply."""

        def valid(messages: str) -> tuple[str, list[_Paid]]:
            kept = read_cache(self._notes, _name(messages), list[_Paid]) or []
            return messages, [paid for paid in kept if not request.fault(paid[0])]

        found = {key: paid for key, paid in self._notes.each(valid, self.stored) if paid}
        answers, used = [], set()
        for ticket, row in outstanding.calls() if found else ():
            with suppress(FinalError):
                if found.get(messages := digest_of(row.get(request.input))):
                    reply, cost = found[messages].pop(0)
                    answers.append(Answer(ticket, request.row(reply), cost))
                    used.add(messages)
        outstanding.save(answers)
        for messages in used:
            self.drop(messages)


def _name(messages: str) -> str:
    return f"{_PREFIX}{messages}.json"

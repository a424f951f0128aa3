"""Telling apart steps whose fingerprints are equal, or may come to be, so that they share no result.

One function may be two steps. A service's fingerprint has no column names, so that renaming one costs
nothing. And `version="1"` takes the place of a step's code, though another step may have it too. So each
step has a mark, which it keeps through edits, moves and a change of name.
"""

import re
from collections.abc import Callable, Sequence
from itertools import count

import msgspec

from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.engine.steps.definition import name_of
from prefect_chunks.storage.checksums import digest

_IS_CODE_VERSION = re.compile("[0-9a-f]{16}").fullmatch
_PINNED = "pinned"
_MOST_MARKS = 500


class Marked(msgspec.Struct):
    """A step as it was when it last ran."""

    group: str
    """Shared by the steps that it could be taken for."""
    name: str
    version: str | None
    trait: str
    """A service's columns, or a pinned step's code as it was when it got this version."""
    after: str
    """The name of the function before it."""
    position: int | None
    """None once it has left the job."""
    mark: str | int = 0


def mark_steps(steps: Sequence[Identity], known: list[Marked]) -> None:
    """Add its mark to the fingerprint of each step, and bring `known` up to date."""
    names = ["", *(name_of(call) for step in steps for call in step.step.calls[-1:])]
    todays = [_described(step, names[step.position]) for step in steps]
    earlier, others = _match(todays, known)
    taken = {(old.group, old.mark) for old in known}
    for step, now in zip(steps, todays, strict=True):
        if old := earlier.get(step.position):
            now.mark = old.mark
            if now.group == _PINNED and old.version == now.version:
                now.trait = old.trait
        else:  # A name is what tells pinned steps apart should this record be lost.
            marks = (now.name + "'" * n if now.group == _PINNED else n for n in count())
            now.mark = next(mark for mark in marks if (now.group, mark) not in taken)
        taken.add((now.group, now.mark))
        if now.mark or step.step.service:
            step.fingerprint = digest(step.fingerprint, now.mark)
    others.sort(key=lambda old: old.group != _PINNED)  # Those are the last to be forgotten.
    known[:] = [*todays, *(msgspec.structs.replace(o, position=None) for o in others)][:_MOST_MARKS]


def _unnumbered(name: str) -> str:
    """Without the suffix that steps of one name get by their order."""
    return re.sub(r"_\d+$", "", name)


def _described(step: Identity, after: str) -> Marked:
    group, trait = step.fingerprint, ""
    if step.step.service:
        trait = digest(step.keying.columns, step.keying.outputs)
    # The `code_version` of a plan stands for the first step's code, and so for its results.
    elif step.pinned and (step.position or not _IS_CODE_VERSION(step.pinned)):
        group, trait = _PINNED, digest(step.code.code_version, step.code.arguments_version)
    return Marked(group, step.step.name, step.pinned, trait, after, step.position)


def _match(
    todays: Sequence[Marked], known: Sequence[Marked]
) -> tuple[dict[int, Marked], list[Marked]]:
    """By position, what is known of each step that has run before. Also the records that are left."""
    names = {now.name for now in todays}
    surest_first: list[Callable[[Marked, Marked], bool]] = [
        lambda old, now: (old.trait, old.after, old.name) == (now.trait, now.after, now.name),
        lambda old, now: (
            (old.trait, old.after) == (now.trait, now.after)
            and _unnumbered(old.name) == _unnumbered(now.name)
        ),
        lambda old, now: (old.trait, old.name) == (now.trait, now.name),
        lambda old, now: old.trait == now.trait,
        lambda old, now: old.name == now.name,
        lambda old, now: (
            now.group != _PINNED
            or (
                (old.position, old.version) == (now.position, now.version) and old.name not in names
            )
        ),
    ]
    found, left = dict[int, Marked](), list(known)
    for fits in surest_first:
        for at, now in enumerate(todays):
            alike = (old for old in left if old.group == now.group and fits(old, now))
            if at not in found and (old := next(alike, None)):
                found[at] = old
                left.remove(old)
    return found, left

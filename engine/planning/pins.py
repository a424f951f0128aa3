"""Telling pinned steps apart.

`version="1"` takes the place of a step's code, and another step may have that version too, now or
later. So each pinned step has a mark, which it keeps through edits, moves and a change of name.
"""

import re
from collections.abc import Callable, Sequence

import msgspec

from prefect_chunks.engine.planning.identity import Identity
from prefect_chunks.storage.checksums import digest

_IS_CODE_VERSION = re.compile("[0-9a-f]{16}").fullmatch


class Pin(msgspec.Struct):
    """A pinned step as it was when it last ran."""

    mark: str
    name: str
    version: str
    code: str
    """As it was when it got this version."""
    position: int | None
    """None once it has left the job."""


def mark_pinned(steps: Sequence[Identity], pins: list[Pin]) -> None:
    """Add its mark to the fingerprint of each pinned step, and bring `pins` up to date."""
    own = [step for step in steps if not step.step.service]
    # The `code_version` of a plan stands for the first step's code, and so for its results.
    pinned = [s for s in own if s.pinned and (s.position or not _IS_CODE_VERSION(s.pinned))]
    earlier, others = _match(pinned, pins, {step.step.name for step in steps})
    marks = {pin.mark for pin in pins}
    pins[:] = [msgspec.structs.replace(pin, position=None) for pin in others]
    for step in pinned:
        mark = earlier[step].mark if step in earlier else step.step.name
        while step not in earlier and mark in marks:
            mark += "'"
        marks.add(mark)
        is_same = step in earlier and earlier[step].version == step.pinned
        code = earlier[step].code if is_same else _code(step)
        pins.append(Pin(mark, step.step.name, str(step.pinned), code, step.position))
        step.fingerprint = digest(step.fingerprint, mark)


def _code(step: Identity) -> str:
    return digest(step.code.code_version, step.code.arguments_version)


def _match(
    steps: Sequence[Identity], pins: Sequence[Pin], names: set[str]
) -> tuple[dict[Identity, Pin], list[Pin]]:
    """The pin of each step that has run before, and the pins that are left."""
    surest_first: list[Callable[[Pin, Identity], bool]] = [
        lambda pin, step: (pin.code, pin.name) == (_code(step), step.step.name),
        lambda pin, step: pin.code == _code(step),
        lambda pin, step: pin.name == step.step.name,
        lambda pin, step: (
            (pin.position, pin.version) == (step.position, step.pinned) and pin.name not in names
        ),
    ]
    found, left = dict[Identity, Pin](), list(pins)
    for fits in surest_first:
        for step in (step for step in steps if step not in found):
            if pin := next((pin for pin in left if fits(pin, step)), None):
                found[step] = pin
                left.remove(pin)
    return found, left

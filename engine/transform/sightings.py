"""Telling a live object from others that had its place earlier in this process."""

import functools
import os
import re
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from prefect_chunks.engine.transform.values import INERT, SCALARS, ValueHasher
from prefect_chunks.storage.redact import is_secret, without_secrets
from prefect_chunks.storage.sealed import digest

# What differs between two objects that were built alike.
_PASSING_NAME = re.compile(r"(^|_)(time|timestamp|start|started|created|last|at|pid|ident|fd)(_|$)")
_UUID = re.compile(r"\b[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}\b")


def traits_of(value: Any) -> dict[str, Any]:
    """The plain values near the surface of a live object, without secrets, times and random ids."""
    found: dict[str, Any] = {}
    queued = [("", "", value, 0)]
    for path, name, item, depth in islice(queued, 5000):
        if type(item) in SCALARS:
            passing = _UUID.search(item) if type(item) is str else type(item) is bytes
            if not (passing or _PASSING_NAME.search(name) or is_secret(name, item)):
                found[path] = without_secrets(item) if type(item) is str else item
        elif isinstance(item, os.PathLike):
            found[path] = os.fspath(item)
        elif depth < 4 and not isinstance(item, (*INERT, type, types.ModuleType)):
            parts = dict(enumerate(item[:100])) if type(item) in (list, tuple) else item
            parts = parts if type(parts) is dict else getattr(item, "__dict__", {})
            for key, part in list(islice(parts.items(), 100)):
                if type(key) is str or type(item) in (list, tuple):
                    queued.append((f"{path}.{key}", str(key), part, depth + 1))
    return found


@dataclass(eq=False)
class _Sighting:
    """A live object as it was when this process first hashed it."""

    get: Callable[[], Any]
    traits: dict[str, Any]
    mark: str = ""


_sightings: dict[int, _Sighting] = {}
_rivals: dict[str, list[_Sighting]] = {}


def mark_of(value: Any, place: str, explained: bool, take_turns: bool, hasher: ValueHasher) -> str:
    """What tells a live object from others that had its `place` in the same version before it.

    It is empty for the first one, and for any that looks like the first. Objects that are known
    to `take_turns` never look alike. Of an `explained` one only text is compared, since the
    numbers that built it are hashed already and the rest are its counters.
    """
    new = _sightings.get(id(value))
    if new is None or new.get() is not value:
        new = _Sighting(lambda: value, traits_of(value))
        try:
            new.get = weakref.ref(value, functools.partial(_sightings.pop, id(value)))
        except TypeError:  # It would be kept alive, which is worth it only if it may be replaced.
            if not take_turns:
                return ""
        _sightings[id(value)] = new
    rivals = _rivals.setdefault(place, [])
    if new not in rivals:
        compared = {k: v for k, v in new.traits.items() if type(v) is str or not explained}
        alike = (
            old for old in rivals if all(old.traits.get(k, v) == v for k, v in compared.items())
        )
        twin = None if take_turns else next(alike, None)
        if rivals and not new.mark:
            turn = rivals[-1].mark if take_turns else None
            new.mark = twin.mark if twin else digest(hasher.items(compared), turn)
        if not twin or twin.mark != new.mark:
            rivals.append(new)
    return new.mark

"""Telling what a function changes as it runs in this process (counters, caches) from a user's edit."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect_chunks.engine.transform.steps import innermost
from prefect_chunks.engine.transform.version import Recipe, recipe_of

# By transform and part: from the digest that a run left behind to the one that it started with.
_drift: dict[tuple[Any, str, str], str | None] = {}


def _owner(functions: Sequence[Any]) -> tuple[Any, ...]:
    """To any other transform, what this one changed is a real change."""
    return tuple(getattr(f, "__code__", type(f)) for f in map(innermost, functions))


def undrifted(recipe: Recipe, functions: Sequence[Any]) -> Recipe:
    """The recipe of these functions, as if their earlier runs had changed nothing."""
    owner = _owner(functions)

    def original(parts: dict[str, str]) -> dict[str, str]:
        found = {label: _drift.get((owner, label, now), now) for label, now in parts.items()}
        return {label: value for label, value in found.items() if value is not None}

    return dataclasses.replace(
        recipe, code=original(recipe.code), arguments=original(recipe.arguments)
    )


@contextmanager
def watching_drift(
    start: Recipe, functions: Sequence[Any], arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Put this around calls of the functions, whose recipe was `start` before them."""
    try:
        yield
    finally:
        end, first = recipe_of(functions, arguments), undrifted(start, functions)
        before, original = start.code | start.arguments, first.code | first.arguments
        for label, now in (end.code | end.arguments).items():
            if now != before.get(label):
                _drift[_owner(functions), label, now] = original.get(label)

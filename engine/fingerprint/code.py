"""The fingerprint of a step's code: a hash of the project code it reaches and the values it reads.

The hash is made of labelled parts, so that a run can say what changed; the labels enter no hash. In
doubt a thing counts, because reusing a stale row is worse than computing a row again.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.project import distribution_of, project_of
from prefect_chunks.engine.fingerprint.state import State
from prefect_chunks.engine.fingerprint.walker import Walker
from prefect_chunks.storage.checksums import digest

# From the digest of a part as some calls in this process left it, to the one that they began with.
_changed_by_calls: dict[tuple[Any, str, str], str | None] = {}


@dataclass(repr=False)
class Fingerprint:
    code: dict[str, str]
    """By label, digests of the code and of the values that it reaches."""
    arguments: dict[str, str]
    """Likewise for the keyword arguments."""
    libraries: dict[str, str]
    """The versions of the installed distributions that the code uses. They are in no hash."""
    warnings: list[str]
    secrets: set[str]
    walkers: tuple[Walker, Walker]
    """All that was found in the code and in the arguments."""

    @property
    def code_version(self) -> str:
        return digest(sorted(self.code.values()))[:16]

    @property
    def arguments_version(self) -> str:
        return digest(sorted(self.arguments.values()))[:16]


def fingerprint_of(functions: Sequence[Any], arguments: Mapping[str, Any]) -> Fingerprint:
    """The fingerprint of some functions and their keyword arguments, which it leaves unchanged."""
    code, given = walkers = walk(functions, arguments)
    packages = sorted(code.packages | given.packages)
    return Fingerprint(
        _before_calls(code, functions),
        _before_calls(given, functions),
        {name: version for p in packages for name, version in distribution_of(p).items()},
        sorted(code.warnings | given.warnings),
        code.secrets | given.secrets,
        walkers,
    )


def walk(functions: Sequence[Any], arguments: Mapping[str, Any]) -> tuple[Walker, Walker]:
    """Hash the functions and the arguments as they are now."""
    targets = [_innermost(function) for function in functions]
    project = project_of(str(getattr(target, "__module__", "")) for target in targets)

    def both(state: State | None) -> tuple[Walker, Walker]:
        code, given = Walker(project, state), Walker(project, state)
        for position, (function, target) in enumerate(zip(functions, targets, strict=True)):
            code.root(position, getattr(target, "__name__", type(target).__name__), function)
        for name in sorted(arguments):
            given.root(name, f"fn_kwargs[{name!r}]", arguments[name])
        return code, given

    # Which variables are the step's own state is known only once all of its code has been found.
    code, given = both(None)
    roots = [source.node for c in _codes(functions) if c and (source := syntax.find_source(c))]
    state = State(project, code.reached + given.reached, roots, code.unseen | given.unseen)
    code.state = given.state = state
    has_state = any(state.stand_in(*variable) for variable in code.variables | given.variables)
    return both(state) if has_state else (code, given)


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function) if "__wrapped__" in dir(function) else function


def _codes(functions: Sequence[Any]) -> tuple[Any, ...]:
    """The code that each function runs for a row."""
    targets = [_innermost(function) for function in functions]
    calls = [
        t if inspect.isroutine(t) else inspect.getattr_static(t, "__call__", t) for t in targets
    ]
    return tuple(getattr(call, "__code__", None) for call in calls)


def _before_calls(walker: Walker, functions: Sequence[Any]) -> dict[str, str]:
    """The parts, without what calls in this process did to them.

    What another step did is undone only in variables that this one writes too, as to a shared cache.
    """
    parts, written = {}, walker.state.written if walker.state else set()
    for label, now in walker.parts.items():
        first = _changed_by_calls.get((None, label, now), now) if label in written else now
        if first := _changed_by_calls.get((_codes(functions), label, now), first):
            parts[label] = first
    return parts


@contextmanager
def calling_here(
    fingerprint: Fingerprint, functions: Sequence[Any], arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Put this around calls in this process, so that what they change is not taken for an edit."""
    try:
        yield
    finally:
        firsts, ends = (fingerprint.code, fingerprint.arguments), walk(functions, arguments)
        for first, start, end in zip(firsts, fingerprint.walkers, ends, strict=True):
            for label, now in end.parts.items():
                for owner in (None, _codes(functions)) if now != start.parts.get(label) else ():
                    _changed_by_calls[owner, label, now] = first.get(label)

"""The fingerprint of a step's code: a hash of the project code it reaches and the values it reads.

The hash is made of labelled parts, so that a run can say what changed. In doubt a thing counts,
because reusing a stale row is worse than computing a row again.
"""

import ast
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from prefect_chunks.engine.fingerprint.project import Project, distribution_of
from prefect_chunks.engine.fingerprint.state import State
from prefect_chunks.engine.fingerprint.walker import VARIES, Walker
from prefect_chunks.storage.checksums import digest

# By step and label: from the digest that calls in this process left, to the one that they began with.
_changed_by_calls: dict[tuple[Any, str, str], str | None] = {}


class Fingerprint:
    """Of some functions and their keyword arguments, which it leaves unchanged."""

    def __init__(self, functions: Sequence[Any], arguments: Mapping[str, Any]) -> None:
        self.found = found = walk(functions, arguments)
        self.code, self.arguments = dict[str, str](), dict[str, str]()
        """By label, digests of the code and the values that it reaches, and of the arguments."""
        for label, now in found.parts.items():
            # What another step's calls did is undone only where this one writes too, as to a cache.
            owner = None if found.state and label in found.state.written else _codes(functions)
            if first := _changed_by_calls.get((owner, label, now), now):
                (self.code if label in found.code_labels else self.arguments)[label] = first
        self.code_version = digest(sorted(self.code.values()))[:16]
        self.arguments_version = digest(sorted(self.arguments.values()))[:16]
        self.libraries = dict(filter(None, map(distribution_of, sorted(found.packages))))
        """The versions of the installed distributions that the code uses. They are in no hash."""
        self.warnings, self.secrets = sorted(found.warnings), found.secrets


@contextmanager
def calling_here(
    fingerprint: Fingerprint, functions: Sequence[Any], arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Put this around calls in this process, so that what they change is not taken for an edit."""
    try:
        yield
    finally:
        first, last = fingerprint.code | fingerprint.arguments, walk(functions, arguments).parts
        for label, now in last.items() - fingerprint.found.parts.items():
            for owner in (None, _codes(functions)):
                _changed_by_calls[owner, label, now] = first.get(label)


def walk(
    functions: Sequence[Any], arguments: Mapping[str, Any], state: State | None = None
) -> Walker:
    """Hash the functions and the arguments as they are now."""
    targets = [_innermost(function) for function in functions]
    found = Walker(Project(str(getattr(t, "__module__", "")) for t in targets), state)
    for position, (function, target) in enumerate(zip(functions, targets, strict=True)):
        label = f"the {getattr(target, '__name__', type(target).__name__)} that is given"
        label += f" ({position + 1})" if label in found.parts else ""
        found.parts[label] = digest(position, found.called(function))
    found.finish()
    of_code = set(found.parts)
    for name, value in sorted(arguments.items()):
        found.parts[f"fn_kwargs[{name!r}]"] = digest(name, found.value(value, name))
    found.finish()
    of_arguments = found.parts.keys() - of_code
    found.find_settings()
    found.finish()
    found.code_labels = found.parts.keys() - of_arguments
    # A field such as `output_dir` comes along in a config. It names no input unless the code uses it.
    spelled = (
        str([*map(ast.dump, found.reached), *found.unseen, *arguments]) if found.outputs else ""
    )
    found.texts.update(*(texts for name, texts in found.outputs.items() if name in spelled))
    if state is None:  # Which variables are the step's own is known once all its code is found.
        roots = {code.co_name.replace("<lambda>", "") for code in _codes(functions) if code}
        found.state = state = State(found.project, found.reached, roots, found.unseen)
        if any(state.stand_in(*variable) for variable in found.variables):
            return walk(functions, arguments, state)
    for name, is_data, is_attribute in found.variables:
        if is_attribute and name in state.varying and not state.stand_in(name, is_data, True):
            found.warnings.add(VARIES.format(f"The attribute {name}"))
    return found


def _innermost(function: Any) -> Any:
    is_partial = isinstance(function, functools.partial)
    return _innermost(function.func) if is_partial else inspect.unwrap(function)


def _codes(functions: Sequence[Any]) -> tuple[Any, ...]:
    """The code that each function runs for a row."""
    targets = map(_innermost, functions)
    calls = (
        t if inspect.isroutine(t) else inspect.getattr_static(t, "__call__", t) for t in targets
    )
    return tuple(getattr(call, "__code__", None) for call in calls)

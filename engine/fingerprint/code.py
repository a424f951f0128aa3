"""The fingerprint of a step's code: a hash of the project code it reaches and the values it reads.

The hash is made of labelled parts, so that a run can say what changed. In doubt a thing counts,
because reusing a stale row is worse than computing a row again.
"""

import ast
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefect_chunks.engine.fingerprint.carried import carried
from prefect_chunks.engine.fingerprint.project import Project, distribution_of
from prefect_chunks.engine.fingerprint.state import State
from prefect_chunks.engine.fingerprint.values import set_by_methods
from prefect_chunks.engine.fingerprint.walker import VARIES, Walker
from prefect_chunks.storage.checksums import digest


class _Change(NamedTuple):
    """What a step's calls in this process did to a part of a fingerprint."""

    first: str | None
    """The digest that they began with."""
    codes: tuple[Any, ...]
    written: set[str]
    """Its attributes that they write."""


_changes: dict[tuple[str, str], list[_Change]] = {}
"""By a part's label and the digest that calls left."""


class Fingerprint:
    """Of some functions and their keyword arguments, which it leaves unchanged."""

    def __init__(
        self, functions: Sequence[Any], arguments: Mapping[str, Any], code: Walker | None = None
    ) -> None:
        """`code` is what was found of functions that take the arguments and are not hashed again."""
        self.found = found = walk(functions, arguments, code=code)
        self.code, self.arguments = dict[str, str](), dict[str, str]()
        """By label, digests of the code and the values that it reaches, and of the arguments."""
        for label, now in found.parts.items():
            if first := _before_calls(found, _codes(functions), label, now):
                (self.code if label in found.code_labels else self.arguments)[label] = first
        self.code_version = digest(sorted(self.code.values()))[:16]
        self.arguments_version = digest(sorted(self.arguments.values()))[:16]
        self.libraries = dict(filter(None, map(distribution_of, sorted(found.packages))))
        """The versions of the installed distributions that the code uses. They are in no hash."""
        self.warnings, self.secrets = sorted(found.warnings), found.secrets
        self.carried = found.state.carried if found.state else []
        """The variables by which a result depends on the rows before it."""
        changed = {label for label, _ in found.parts.items() - (self.code | self.arguments).items()}
        used = " ".join(
            [*changed, *(name for label in changed for name in found.attributes[label])]
        )
        self.left_over = [name for name in self.carried if name in re.findall(r"\w+", used)]
        """Those of them that still hold what an earlier run in this process put there."""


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
            written = fingerprint.found.written_by_calls(label)
            change = _Change(first.get(label), _codes(functions), written)
            _changes.setdefault((label, now), []).append(change)


def _before_calls(found: Walker, codes: tuple[Any, ...], label: str, now: str) -> str | None:
    """A part's digest without what calls have changed.

    What another step's calls did is undone only if this one's write the same, as to a shared cache
    or counter. Otherwise it may be this one's input.
    """
    for change in _changes.get((label, now), [])[::-1]:
        is_cache = found.state and label in found.state.written
        is_shared = change.written and change.written <= found.written_by_calls(label)
        if change.codes == codes or is_cache or is_shared:
            return change.first
    return now


def walk(
    functions: Sequence[Any],
    arguments: Mapping[str, Any],
    state: State | None = None,
    code: Walker | None = None,
) -> Walker:
    """Hash the functions and the arguments as they are now."""
    targets = [inspect.unwrap(innermost(function)) for function in functions]
    project = code.project if code else Project(str(getattr(t, "__module__", "")) for t in targets)
    found = Walker(project, state)
    found.roots = {own.co_name.replace("<lambda>", "") for own in _codes(functions) if own}
    if code:
        found.include(code)
    for position, (function, target) in enumerate(zip(functions, targets, strict=True)):
        label = f"the {getattr(target, '__name__', type(target).__name__)} that is given"
        label += f" ({position + 1})" if label in found.parts else ""
        found.add_part(label, functools.partial(found.called, function), position)
    found.finish()
    of_code = set(found.parts)
    for name, value in sorted(arguments.items()):
        found.add_part(f"fn_kwargs[{name!r}]", functools.partial(found.value, value, name), name)
    found.finish()
    of_arguments = found.parts.keys() - of_code
    found.find_settings()
    found.finish()
    spelled = str([*map(ast.dump, found.reached)])
    if "getsource" in spelled:
        sources = [_source(code) for code in found.definitions()]
        found.parts["the source that getsource reads"] = digest(sources)
    found.code_labels = found.parts.keys() - of_arguments
    # A field such as `output_dir` comes along in a config. It names no input unless the code uses it.
    spelled += str([*found.unseen, *arguments])
    found.texts.update(*(texts for name, texts in found.outputs.items() if name in spelled))
    if state is None:  # Which variables are the step's own is known once all its code is found.
        found.state = state = State(project, found.reached, found.roots, found.unseen)
        state.carried = carried(state, _lasting(found, functions, arguments))
        if any(state.stand_in(*variable) for variable in found.variables):
            return walk(functions, arguments, state, code)
    for name, is_data, is_attribute in found.variables:
        varies = is_attribute and (name in state.varying or name in found.varying_fields)
        if varies and not state.stand_in(name, is_data, True):
            found.warnings.add(VARIES.format(f"The attribute {name}"))
    return found


def _lasting(found: Walker, functions: Sequence[Any], arguments: Mapping[str, Any]) -> set[str]:
    """The names of the variables and attributes that outlive a call."""
    names = {*arguments, *(name for name, _, _ in found.variables)}
    names.update(*(getattr(function, "keywords", ()) for function in functions))
    classes: list[Any] = [*filter(inspect.isclass, map(innermost, functions))]
    for kind in classes:  # A worker builds each once, with the objects that its `__init__` makes.
        built = getattr(getattr(kind.__init__, "__code__", None), "co_names", ())
        parts: list[Any] = [
            own for own in found.definitions() if inspect.isclass(own) and own.__name__ in built
        ]
        names.update(*map(set_by_methods, [kind, *parts]))
    return names


def innermost(function: Any) -> Any:
    """The function behind any `functools.partial`."""
    return innermost(function.func) if isinstance(function, functools.partial) else function


def _source(code: Any) -> str:
    """With its comments, which a prompt may then hold."""
    try:
        return inspect.getsource(code)
    except OSError, TypeError:
        return ""


def _codes(functions: Sequence[Any]) -> tuple[Any, ...]:
    """The code that each function runs for a row."""
    targets = map(inspect.unwrap, map(innermost, functions))
    calls = (
        t if inspect.isroutine(t) else inspect.getattr_static(t, "__call__", t) for t in targets
    )
    return tuple(getattr(call, "__code__", None) for call in calls)

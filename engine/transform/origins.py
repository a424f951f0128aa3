"""What built a live object, such as a client or a model, which has no stable hash of its own."""

import ast
import builtins
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefect_chunks.engine.transform import syntax, writes
from prefect_chunks.engine.transform.project import Project
from prefect_chunks.engine.transform.sightings import traits_of
from prefect_chunks.engine.transform.values import ValueHasher, settings_of
from prefect_chunks.engine.transform.variables import (
    CODE,
    Variable,
    is_record,
    names_for,
    running,
    sites,
    trees_of,
)
from prefect_chunks.storage.redact import is_secret

Read = Callable[[Any, Variable, Sequence[str]], str]
"""Counts a variable of a scope, or a chain of its attributes, and returns what stands for it."""


@dataclasses.dataclass
class Origin:
    content: Any
    """The code that built some live objects, and what that code reads."""
    explained: bool
    """Whether all of that code was found."""
    turns: list[bool]
    """For each object, whether others may take turns with it under its name."""


def origin_of(
    variable: Variable, live: list[Any], hasher: ValueHasher, read: Read, reached: set[ast.AST]
) -> Origin:
    """Of the `live` objects in a variable. `reached` is the code counted so far, which `read` adds to."""
    project = hasher.project
    found, others = sites(variable, project), names_for([variable.value, *live], project)
    while not found and (other := next(others, None)):
        found = sites(other, project)
    is_news = functools.partial(_is_news, project, _hashed_texts(variable, live, project))

    used: list[Any] = []
    nodes, bindings, explained, before = [], [], bool(found), set(reached)
    for site in found:
        assert site.scope
        nodes += (own := writes.builders(site.scope, site.name))
        bindings += writes.bindings(site.scope, site.name)
        for source, attributes in _uses(site, own, project, is_news):
            if source:
                used.append(read(site.scope, source, attributes))
            else:
                explained = False
    traits = [traits_of(value) for value in live]
    inputs = _inputs([*nodes, *reached - before], reached, variable, traits, explained)
    used += sorted([name, hasher.value(text)] for name, text in inputs if is_news(name, text))
    unseen = not found and not trees_of(vars(sys.modules["__main__"])) and bool(variable.name)
    turns = [writes.take_turns(bindings) or (unseen and not any(own.values())) for own in traits]
    return Origin([syntax.normal(nodes), used], explained, turns)


def _hashed_texts(variable: Variable, live: list[Any], project: Project) -> set[str]:
    shown = [setting for value in live for setting in settings_of(value, 3).values()]
    shown += vars(variable.value).values() if is_record(variable.value, project) else []
    return {text.rstrip("/") for text in shown if isinstance(text, str)}


def _is_news(project: Project, hashed: set[str], name: str, value: Any) -> bool:
    """Whether it is neither a secret, nor a library, nor among the hashed attributes."""
    if isinstance(value, CODE):
        return project.owns(getattr(value, "__module__", None) or value.__name__)
    return not (is_secret(name, value) or (type(value) is str and value.rstrip("/") in hashed))


def _uses(
    site: Variable, builders: list[ast.AST], project: Project, is_news: Callable[[str, Any], bool]
) -> Iterator[tuple[Variable | None, list[str]]]:
    """Each variable that the builders read, with the attributes that they take from it.

    None stands for one that is gone, such as a parameter of a function that has returned.
    """
    local = running(site, project)
    for head, *attributes in dict.fromkeys(c for node in builders for c in syntax.chains(node)):
        if head == site.name:
            continue
        names = site.namespace
        if head in local and (head not in names or names[head] is not local[head]):
            value = functools.reduce(_attribute, attributes, local[head])
            names = local if is_news([head, *attributes][-1], value) else names
        if head in names:
            used = dataclasses.replace(site, name=head, value=names[head], namespace=names)
            yield used, attributes
        elif head not in local and not hasattr(builtins, head):
            yield None, attributes


def _attribute(value: Any, name: str) -> Any:
    return getattr(value, "__dict__", {}).get(name, value)


def _inputs(
    builders: list[ast.AST],
    reached: set[ast.AST],
    variable: Variable,
    traits: list[dict[str, Any]],
    explained: bool,
) -> set[tuple[str, str]]:
    """The environment variables and program arguments that live objects were built from.

    Those are what the builders read, and what other code reads if an object holds its text.
    """
    around = [*builders, *reached]
    if not explained:
        around += [*trees_of(variable.namespace), *trees_of(vars(sys.modules["__main__"]))]
    held = {text for found in traits for text in found.values() if type(text) is str} - {""}
    inputs = {*syntax.environment_reads(builders, variable.namespace)}
    inputs |= {e for e in syntax.environment_reads(around, variable.namespace) if e[1] in held}
    parses = (getattr(n, "attr", "") for node in around for n in ast.walk(node))
    if not explained or not {"parse_args", "parse_known_args"}.isdisjoint(parses):
        words = {text for word in sys.argv[1:] for text in (word, word.partition("=")[2])}
        inputs |= {("", text) for text in words & held}
    return inputs

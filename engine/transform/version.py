"""The version of a transform: a hash of the project code that it reaches and the values it reads.

The hash is made of named parts, so that a run can say what changed. In doubt a thing is counted,
because reusing a stale row is worse than computing a row again.
"""

import ast
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from prefect_chunks.engine.transform import syntax, writes
from prefect_chunks.engine.transform.origins import origin_of
from prefect_chunks.engine.transform.project import Project
from prefect_chunks.engine.transform.sightings import mark_of
from prefect_chunks.engine.transform.steps import innermost
from prefect_chunks.engine.transform.values import ValueHasher
from prefect_chunks.engine.transform.variables import (
    CODE,
    Variable,
    closure_of,
    definition,
    elsewhere,
    global_variable,
    is_record,
    late_imports,
)
from prefect_chunks.storage.sealed import digest

_CONTAINERS = (list, dict, set, int, float, type(None))
_HOLDERS = ("__wrapped__", "registry")


@dataclass(repr=False)
class Recipe:
    code: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)
    """The parts of `code` that another process would get by importing a module."""
    modules: set[str] = field(default_factory=set)
    """The project modules that those parts come from."""
    library_settings: dict[tuple[str, str], Any] = field(default_factory=dict)
    """By module and name, what the project assigns in the libraries that the transform uses."""
    unexplained: list[str] = field(default_factory=list)
    """Types of live objects for which not all the code that built them was found."""
    secrets: set[str] = field(default_factory=set)

    @property
    def code_version(self) -> str:
        return digest(self.code)[:16]


class _Walker(ValueHasher):
    def __init__(self, project: Project, recipe: Recipe, parts: dict[str, str]) -> None:
        super().__init__(project, recipe.secrets)
        self.recipe, self.parts = recipe, parts
        self._labels: dict[Any, str] = {}
        self._reached: set[ast.AST] = set()
        self._maybe_filled: list[tuple[Any, str, Variable, set[ast.AST]]] = []
        self._globals: dict[str, Variable] = {}
        self._all_source = True
        self._live: list[tuple[str, Any, bool, bool]] = []
        """Each live object: its part, itself, and whether it is explained and takes turns."""

    def _add(self, key: Any, label: str, describe: Callable[[], Any], owner: Variable) -> str:
        """Hash one named part of `owner`, once, and return its label."""
        if key in self._labels:
            return self._labels[key]
        unique, count = label, 1
        while unique in self.parts:
            unique = f"{label} ({(count := count + 1)})"
        self._labels[key], self.parts[unique] = unique, ""
        outer, self.live = self.live, []
        try:
            content = describe()
        except RecursionError:  # Too deep to walk, so it counts like a live object.
            content, self.live = type(owner.value).__name__, [owner.value]
        live, self.live = self.live, outer
        self.parts[unique] = digest(content, self._builder(unique, owner, live) if live else None)
        if owner.module in sys.modules and owner.module != "__main__":
            self.recipe.imported[unique] = self.parts[unique]
            self.recipe.modules.add(owner.module)
        return unique

    def code(self, value: Any, in_library: bool) -> Any:
        if isinstance(value, ModuleType):
            if self.project.owns(value.__name__):
                self._namespace(vars(value))
            return value.__name__
        code = value.__code__ if isinstance(value, FunctionType) else None
        module = value.__globals__.get("__name__") if code else value.__module__
        if self.project.owns(module, code.co_filename if code else None):
            name = (code.co_qualname if code else value.__qualname__).rpartition("<locals>.")[2]
            describe = functools.partial(self._function if code else self._class, value)
            return self._add(value, name, describe, Variable(name, value, None, {}, module))
        # A library's decorator or factory may hold the user's code and settings.
        held = {**closure_of(value), **vars(value)} if code else {}
        settings = () if in_library else (str, int, float, bool)
        held = {
            k: v for k, v in held.items() if type(v) in (FunctionType, *settings) or k in _HOLDERS
        }
        return [str(module).partition(".")[0], value.__qualname__, self.items(held)]

    def _class(self, kind: type) -> Any:
        outline, members = definition(kind)
        return [self.value(outline), sorted(self.items(members))]

    def _function(self, function: FunctionType) -> Any:
        code = function.__code__
        source = syntax.find_source(code)
        labels = self._variables(function, source or syntax.find_source(code, exact=False))
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values = {**defaults, **(function.__kwdefaults__ or {}), **vars(function)}
        values.pop("__signature__", None)
        if source is None:
            return [syntax.bytecode(code), labels, self.items(values)]
        settings, arguments = self.items(values), source.node.args
        written = [*arguments.defaults, *arguments.kw_defaults] if self.live else []
        tree = [syntax.normal([source.node, *written]), syntax.inner_defaults(source.node)]
        return [tree, labels, settings]

    def _variables(self, function: FunctionType, source: syntax.Source | None) -> list[str]:
        """Count all that a function reads from outside itself."""
        code, closure, namespace = function.__code__, closure_of(function), function.__globals__
        found, labels = syntax.reads(code), set()
        if source:
            self._reached.add(source.node)
        self._all_source &= source is not None
        for head, *attributes in [*found.outer, *(c for c in found.local if c[0] in closure)]:
            if head in closure and (head, *attributes) in found.local:
                scopes = source.scopes[:-1] if source else []
                scope = next((s for s in scopes if writes.to(s, head)), None)
                variable, key = (
                    Variable(head, closure[head], scope, namespace | closure),
                    id(function),
                )
            elif head in namespace and not head.startswith("__"):
                variable, key = global_variable(namespace, head, code), id(namespace)
            else:
                continue
            logged = source and writes.only_writes(source.node, head)
            if not (logged and isinstance(variable.value, _CONTAINERS)):
                labels.add(self._read(key, variable, attributes))
        if {("globals",), ("eval",)} & found.outer.keys():
            self._namespace(namespace)
        for module, chain in late_imports(function, found, self.project):
            labels.add(self._read(module, Variable(module.__name__, module, None, {}), chain))
        return sorted(labels)

    def _read(self, key: Any, variable: Variable, attributes: Sequence[str]) -> str:
        """Count a variable, or only the attribute of it that is read."""
        label = variable.name
        for attribute in attributes:
            value = variable.value
            if isinstance(value, ModuleType):
                counted = self.project.owns(value.__name__) or (value, attribute) == (sys, "argv")
                if not counted or attribute not in vars(value):
                    break
                variable, key, label = (
                    global_variable(vars(value), attribute),
                    id(vars(value)),
                    attribute,
                )
                variable.module = None if value is sys else variable.module
            elif is_record(value, self.project) and attribute in vars(value):
                label = f"{label}.{attribute}"
                variable = dataclasses.replace(variable, value=vars(value)[attribute])
            else:
                if attribute == "__subclasses__" and isinstance(value, type):
                    self.value(value.__subclasses__())
                break
        if isinstance(variable.value, ModuleType):
            self._library_settings(variable)
        if variable.scope and (
            fillers := writes.fillers(variable.scope, variable.name, variable.value)
        ):
            self._maybe_filled.append((key, label, variable, fillers))
            return label
        if isinstance(variable.value, CODE):
            return digest(label, self.value(variable.value))
        return self._count(key, label, variable)

    def _library_settings(self, variable: Variable) -> None:
        """Count assignments such as `openai.base_url = ...` beside the code that uses the library."""
        name = variable.value.__name__
        if not variable.scope or self.project.owns(name) or name in sys.stdlib_module_names:
            return
        for attribute in writes.attributes(variable.scope, variable.name):
            value = self.recipe.library_settings[name, attribute] = getattr(
                variable.value, attribute, None
            )
            self._count(name, f"{name}.{attribute}", Variable(attribute, value, None, {}))

    def _count(self, key: Any, label: str, variable: Variable) -> str:
        name = variable.name if key == "root" else label
        part = self._add((key, label), label, lambda: self.value(variable.value, name), variable)
        if isinstance(variable.scope, ast.Module) and label == variable.name:
            self._globals[part] = variable
        return part

    def _builder(self, part: str, variable: Variable, live: list[Any]) -> Any:
        origin = origin_of(variable, live, self, self._read, self._reached)
        if not origin.explained:
            self.recipe.unexplained += [type(value).__name__ for value in live]
        for value, turns in zip(live, origin.turns, strict=True):
            self._live.append((part, value, origin.explained, turns))
        return origin.content

    def _namespace(self, namespace: dict[str, Any]) -> None:
        """Count all of a module, because which of its names are used cannot be told."""
        if ("all", id(namespace)) not in self._labels:
            self._labels["all", id(namespace)] = ""
            for name in [n for n in namespace if n == "__getattr__" or not n.startswith("__")]:
                self._read(id(namespace), global_variable(namespace, name), ())

    def walk(self, roots: Mapping[str, Variable]) -> None:
        for label, variable in roots.items():
            self._count("root", label, variable)
        # A variable that starts empty counts, unless only the code that was reached fills it.
        while late := [n for n, e in enumerate(self._maybe_filled) if self._others_fill(*e[2:])]:
            entries = self._maybe_filled
            self._maybe_filled = [entry for n, entry in enumerate(entries) if n not in late]
            for n in late:
                self._count(*entries[n][:3])
        if self._all_source:
            self._reset_tallies()

    def _reset_tallies(self) -> None:
        """Count another module's log or counter that is never read as it started."""
        attributes = {getattr(n, "attr", "") for node in self._reached for n in ast.walk(node)}
        for part, variable in list(self._globals.items()):
            scope, name, value = variable.scope, variable.name, variable.value
            plain = name in attributes and isinstance(value, _CONTAINERS)
            if scope and plain and writes.only_tallied(self._reached, name):
                first = writes.first_value(scope, name, value)
                if first is not value:
                    self._replace(part, digest(self.value(first, name), None))

    def _others_fill(self, variable: Variable, fillers: set[ast.AST]) -> bool:
        if not fillers <= self._reached:
            return True
        # A notebook's history has its own copies of the functions that were reached.
        reached = {getattr(node, "name", "<lambda>") for node in self._reached}
        return isinstance(variable.value, _CONTAINERS) and any(
            not writes.empties(write.node, variable.value)
            for other in (elsewhere(variable, self.project) if variable.value else ())
            for write in (writes.to(other.scope, other.name) if other.scope else ())
            if write.owner is other.scope or getattr(write.owner, "name", "<lambda>") not in reached
        )

    def _replace(self, part: str, known: str) -> None:
        if self.recipe.imported.get(part) == self.parts[part]:
            self.recipe.imported[part] = known
        self.parts[part] = known

    def mark_replaced(self, version: str) -> None:
        """Tell each live object from a different one that had this version in this process."""
        for n, (part, value, explained, turns) in enumerate(self._live):
            if mark := mark_of(value, digest(version, part, n), explained, turns, self):
                self._replace(part, digest(self.parts[part], mark))


def recipe_of(functions: Sequence[Any], arguments: Mapping[str, Any]) -> Recipe:
    """The parts of the version of some functions and their keyword arguments, as they are now."""
    recipe, project = Recipe(), Project(inspect.unwrap(innermost(f)) for f in functions)
    names = (
        [f"step {n + 1}" for n in range(len(functions))]
        if len(functions) != 1
        else ["the transform"]
    )
    steps = {name: Variable("", f, None, {}) for name, f in zip(names, functions, strict=True)}
    given = {f"fn_kwargs[{n!r}]": Variable(n, arguments[n], None, {}) for n in sorted(arguments)}
    code, keywords = (_Walker(project, recipe, parts) for parts in (recipe.code, recipe.arguments))
    code.walk(steps)
    imported = dict(recipe.imported)
    keywords.walk(given)
    version = digest(recipe.code, recipe.arguments)
    keywords.mark_replaced(version)
    recipe.imported = imported
    code.mark_replaced(version)
    return recipe


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """What differs between the parts of two versions, in words."""
    edited = [f"{k} changed" for k, value in after.items() if before.get(k, value) != value]
    added = [f"{label} is new" for label in after if label not in before]
    return edited + added + [f"{label} is gone" for label in before if label not in after]

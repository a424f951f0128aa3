"""The version of a transform: a hash of the project code that it reaches and the values it reads.

The hash is made of named parts, so that a run can say what changed. In doubt a thing is counted,
because reusing a stale row is worse than computing a row again.
"""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from prefect_chunks.engine.transform import syntax
from prefect_chunks.engine.transform.project import Project
from prefect_chunks.engine.transform.values import ValueHasher
from prefect_chunks.storage.sealed import digest

_CODE = (FunctionType, type, ModuleType, type(functools.cache(int)))
_CONTAINERS = (list, dict, set, int, float, type(None))


@dataclass
class Recipe:
    code: dict[str, str] = field(default_factory=dict)
    arguments: dict[str, str] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)
    """The parts of `code` that another process would get by importing a module."""
    modules: set[str] = field(default_factory=set)
    """The project modules that those parts come from."""
    unexplained: list[str] = field(default_factory=list)
    """Types of live objects for which the code that built them was not found."""

    @property
    def code_version(self) -> str:
        return digest(self.code)[:16]


@dataclass
class _Variable:
    name: str
    value: Any
    scope: ast.AST | None
    namespace: Mapping[str, Any]
    """Where the names in the code that sets it are looked up."""
    module: str | None = None


class _Walker(ValueHasher):
    def __init__(self, project: Project) -> None:
        super().__init__(project)
        self.recipe = Recipe()
        self.parts = self.recipe.code
        self._labels: dict[Any, str] = {}
        self._reached: set[ast.AST] = set()
        self._maybe_filled: list[tuple[Any, str, _Variable, set[ast.AST]]] = []

    def _add(self, key: Any, label: str, module: str | None, describe: Any) -> str:
        """Hash one named part, once, and return its label."""
        if key not in self._labels:
            unique, count = label, 1
            while unique in self.parts:
                unique = f"{label} ({(count := count + 1)})"
            self._labels[key] = unique
            self.parts[unique] = ""
            outer, self.live = self.live, []
            self.parts[unique] = digest(describe())
            self.live = outer
            if module in sys.modules and module != "__main__":
                self.recipe.imported[unique] = self.parts[unique]
                self.recipe.modules.add(module)
        return self._labels[key]

    def code(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            if self.project.owns(value.__name__):
                self._namespace(vars(value))
            return value.__name__
        is_function = isinstance(value, FunctionType)
        module = value.__globals__.get("__name__") if is_function else value.__module__
        if self.project.owns(module, value.__code__.co_filename if is_function else None):
            name = (value.__code__.co_qualname if is_function else value.__qualname__).split(
                "<locals>."
            )[-1]
            describe = self._function if is_function else self._class
            return self._add(value, name, module, lambda: describe(value, name))
        wrapped = {}
        if is_function:  # A library's decorator or factory may hold the user's code and settings.
            held = {**_closure(value), **vars(value)}
            wrapped = {k: v for k, v in held.items() if inspect.isfunction(v) or k in _HOLDERS}
            wrapped |= {k: v for k, v in held.items() if type(v) in (str, int, float, bool)}
        return [str(module).partition(".")[0], value.__qualname__, self.items(wrapped)]

    def _class(self, kind: type, name: str) -> Any:
        generated = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
        members = {
            key: member
            for key, member in vars(kind).items()
            if not (key.startswith("_") and key.endswith("_")) or _is_written(member, generated)
            if key not in ("_abc_impl", "_is_protocol", "_make", "_replace", "_asdict")
            and not inspect.ismemberdescriptor(member)
        }
        fields = {**vars(kind).get("__dataclass_fields__", {}), **getattr(kind, "model_fields", {})}
        aspects = ("default", "default_factory", "annotation", "description", "alias", "metadata")
        declared = {
            key: [getattr(f, aspect, None) for aspect in aspects] for key, f in fields.items()
        }
        text = "" if generated else vars(kind).get("__doc__") or ""
        shape = [kind.__bases__, declared, list(inspect.get_annotations(kind)), text.split()]
        return [self.value(shape), sorted(self.items(members))]

    def _function(self, function: FunctionType, name: str) -> Any:
        code, closure = function.__code__, _closure(function)
        source = syntax.find_source(code)
        outline = source or syntax.find_source(code, exact=False)
        if outline:
            self._reached.add(outline.node)
        found = syntax.reads(code)
        labels = []
        for head, *attributes in [*found.outer, *(c for c in found.local if c[0] in closure)]:
            if head in closure and (head, *attributes) in found.local:
                scopes = outline.scopes[:-1] if outline else []
                scope = next((s for s in scopes if any(syntax.writes(s, head))), None)
                variable = _Variable(
                    head, closure[head], scope, {**function.__globals__, **closure}
                )
                key: Any = function
            elif head in function.__globals__ and not head.startswith("__"):
                variable, key = _global(function.__globals__, head, code), id(function.__globals__)
            else:
                continue
            logged = outline and syntax.only_writes(outline.node, head)
            if not (logged and isinstance(variable.value, _CONTAINERS)):
                labels.append(self._read(key, variable, attributes))
        if {("globals",), ("eval",)} & found.outer.keys():
            self._namespace(function.__globals__)
        for module, chains in self._imports(function, found):
            for chain in chains:
                labels.append(
                    self._read(module, _Variable(module.__name__, module, None, {}), chain)
                )
        names = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values = {**defaults, **(function.__kwdefaults__ or {}), **vars(function)}
        values.pop("__signature__", None)
        before = len(self.live)
        settings = self.items(values)
        if source is None:
            return [syntax.bytecode(code), labels, settings]
        arguments = source.node.args
        written = [*arguments.defaults, *arguments.kw_defaults] if len(self.live) > before else []
        tree = [syntax.normal([source.node, *written]), syntax.inner_defaults(source.node)]
        return [tree, sorted(set(labels)), settings]

    def _read(self, key: Any, variable: _Variable, attributes: Sequence[str]) -> str:
        """Count a variable, or only the attribute of it that is read."""
        label = variable.name
        for attribute in attributes:
            value = variable.value
            if isinstance(value, ModuleType):
                if not self.project.owns(value.__name__) or attribute not in vars(value):
                    break
                variable, key, label = _global(vars(value), attribute), id(vars(value)), attribute
            elif self._is_record(value) and attribute in vars(value):
                label = f"{label}.{attribute}"
                variable = dataclasses.replace(variable, value=vars(value)[attribute])
            else:
                break
        if isinstance(variable.value, _CONTAINERS) or variable.scope is not None:
            fillers = syntax.fillers(variable.scope, variable.name) if variable.scope else set()
            if fillers:
                self._maybe_filled.append((key, label, variable, fillers))
                return ""
        if isinstance(variable.value, _CODE):
            return digest(label, self.value(variable.value))
        return self._count(key, label, variable)

    def _is_record(self, value: Any) -> bool:
        ours = self.project.owns(type(value).__module__) and not isinstance(value, type)
        return hasattr(value, "__dict__") and (
            ours or isinstance(value, Namespace | SimpleNamespace)
        )

    def _count(self, key: Any, label: str, variable: _Variable) -> str:
        def describe() -> Any:
            hashed = self.value(variable.value, label)
            return [hashed, self._builder(key, variable) if self.live else None]

        return self._add((key, label), label, variable.module, describe)

    def _builder(self, key: Any, variable: _Variable) -> Any:
        """The statements that set a variable which holds a live object, and what they read."""
        live = self.live[:]
        nodes = (
            [n for n, _ in syntax.writes(variable.scope, variable.name)] if variable.scope else []
        )
        nodes = [getattr(node, "context_expr", getattr(node, "iter", node)) for node in nodes]
        if not nodes:
            return self.find_builders(variable.value, live, skip=variable.scope)
        read = []
        for chain in dict.fromkeys(c for node in nodes for c in syntax.chains(node)):
            if chain[0] != variable.name and chain[0] in variable.namespace:
                value = variable.namespace[chain[0]]
                other = dataclasses.replace(variable, name=chain[0], value=value)
                read.append(self._read(key, other, chain[1:]))
        return [syntax.normal(nodes), read]

    def find_builders(self, holder: Any, live: list[Any], skip: ast.AST | None = None) -> Any:
        """The code that built a live object that has no name here: look for one that it has."""
        for variable in self._variables_in_sight():
            named = any(variable.value is candidate for candidate in (holder, *live))
            if named and variable.scope not in (None, skip):
                assert variable.scope
                if any(syntax.writes(variable.scope, variable.name)):
                    return self._builder(variable.scope, variable)
        self.recipe.unexplained += [type(value).__name__ for value in live]
        return None

    def _variables_in_sight(self) -> Iterator[_Variable]:
        """The variables of the project's modules that were reached, and of its running functions."""
        for name in sorted(self.recipe.modules):
            namespace = vars(sys.modules[name])
            tree = syntax.module_tree(namespace.get("__file__") or "")
            yield from (_Variable(k, v, tree, namespace, name) for k, v in list(namespace.items()))
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            code = frame.f_code
            if self.project.owns(frame.f_globals.get("__name__"), code.co_filename):
                source = syntax.find_source(code, exact=False)
                scope = source.node if source else syntax.module_tree(code.co_filename)
                namespace = {**frame.f_globals, **frame.f_locals}
                yield from (
                    _Variable(k, v, scope, namespace) for k, v in list(frame.f_locals.items())
                )

    def _namespace(self, namespace: dict[str, Any]) -> None:
        """Count all of a module, because which of its names are used cannot be told."""
        if ("all", id(namespace)) not in self._labels:
            self._labels["all", id(namespace)] = ""
            for name in [name for name in namespace if not name.startswith("__")]:
                self._read(id(namespace), _global(namespace, name), ())

    def _imports(
        self, function: FunctionType, found: syntax.Reads
    ) -> Iterator[tuple[ModuleType, list[tuple[str, ...]]]]:
        """The project modules that a function imports as it runs, with what it takes from each."""
        statements = list(found.imports)
        if "import_module" in function.__code__.co_names:
            texts = [c for c in function.__code__.co_consts if isinstance(c, str)]
            statements += [(text, 0, ("*",), "") for text in texts if text.isprintable()]
        for name, level, taken, bound in statements:
            with suppress(ImportError, ValueError):
                package = function.__globals__.get("__package__")
                name = importlib.util.resolve_name("." * level + name, package)
                top = name.partition(".")[0]
                if not self.project.owns_unloaded(top):
                    continue
                module = importlib.__import__(name, fromlist=taken)
                if not taken and bound != top:
                    module = sys.modules[name]
                uses = [chain[1:] for chain in (*found.local, *found.outer) if chain[0] == bound]
                if len(taken) == 1 and taken != ("*",):
                    yield module, [(*taken, *chain) for chain in uses]
                else:
                    yield module, [(item,) for item in taken] or uses

    def finish(self) -> None:
        """Count the variables that start empty, unless only the code that was reached fills them."""
        while late := [entry for entry in self._maybe_filled if not entry[3] <= self._reached]:
            self._maybe_filled = [e for e in self._maybe_filled if e[3] <= self._reached]
            for key, label, variable, _ in late:
                self._count(key, label, variable)

    def loose(self, label: str, value: Any, name: str = "") -> None:
        """Count a value that was passed in, so has no variable of its own."""

        def describe() -> Any:
            hashed = self.value(value, name)
            return [hashed, self.find_builders(value, self.live[:]) if self.live else None]

        self._add(("loose", label), label, None, describe)


_HOLDERS = ("__wrapped__", "registry")


def _is_written(member: Any, generated: bool) -> bool:
    """Whether a special attribute of a class is a method that someone typed."""
    function = inspect.unwrap(member) if isinstance(member, FunctionType | staticmethod) else None
    code = getattr(function, "__code__", None)
    typed = code and not (
        generated and (code.co_filename == "<string>" or "dataclass" in code.co_filename)
    )
    return bool(typed) and not getattr(function, "__name__", "").startswith("__annotate")


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _global(namespace: dict[str, Any], name: str, code: CodeType | None = None) -> _Variable:
    filename = code.co_filename if code else namespace.get("__file__") or ""
    tree = syntax.module_tree(filename)
    return _Variable(name, namespace[name], tree, namespace, namespace.get("__name__"))


def recipe_of(functions: Sequence[Any], arguments: Mapping[str, Any]) -> Recipe:
    """The parts of the version of some functions and their keyword arguments, as they are now."""
    walker = _Walker(Project(_homes(functions)))
    for number, function in enumerate(functions):
        walker.loose(f"step {number + 1}" if len(functions) > 1 else "the transform", function)
    walker.finish()
    recipe = walker.recipe
    walker = _Walker(walker.project)
    for name in sorted(arguments):
        walker.loose(f"fn_kwargs[{name!r}]", arguments[name], name)
    walker.finish()
    recipe.arguments = walker.recipe.code
    recipe.modules |= walker.recipe.modules
    recipe.unexplained += walker.recipe.unexplained
    return recipe


def _homes(functions: Iterable[Any]) -> Iterator[Any]:
    for function in functions:
        while hasattr(function, "func"):
            function = function.func
        yield inspect.unwrap(function)


# By transform and part: from a digest that a run left behind to the one that it started with.
_drift: dict[tuple[str, str, str], str | None] = {}


def undrifted(recipe: Recipe) -> Recipe:
    """The recipe as if earlier runs in this process had not changed what their functions hold."""
    owner = str(list(recipe.code)[:2])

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
    """Around calls in this process: what they change (counters, caches) is not the user's edit."""
    try:
        yield
    finally:
        end, first = recipe_of(functions, arguments), undrifted(start)
        before = start.code | start.arguments
        for label, now in (end.code | end.arguments).items():
            if now != before.get(label):
                _drift[str(list(end.code)[:2]), label, now] = (first.code | first.arguments).get(
                    label
                )


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """What differs between the parts of two versions, in words."""
    edited = [f"{k} changed" for k, value in after.items() if before.get(k, value) != value]
    added = [f"{label} is new" for label in after if label not in before]
    return edited + added + [f"{label} is gone" for label in before if label not in after]

"""Finding the variables behind the names that code uses, and the members that define a class."""

import ast
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from prefect_chunks.engine.transform import syntax, writes
from prefect_chunks.engine.transform.project import Project

CODE = (FunctionType, type, ModuleType, type(functools.cache(int)))
_MACHINERY = ("_abc_impl", "_is_protocol", "_make", "_replace", "_asdict")
_FIELD_ASPECTS = ["default", "default_factory", "annotation", "description", "alias", "metadata"]
_FIELD_ASPECTS += ["title", "examples", "json_schema_extra"]


@dataclass
class Variable:
    name: str
    value: Any
    scope: ast.AST | None
    namespace: Mapping[str, Any]
    """Where the names in the code that sets it are looked up."""
    module: str | None = None


def global_variable(namespace: dict[str, Any], name: str, code: CodeType | None = None) -> Variable:
    tree = syntax.module_tree(code.co_filename if code else namespace.get("__file__") or "")
    return Variable(name, namespace[name], tree, namespace, namespace.get("__name__"))


def is_record(value: Any, project: Project) -> bool:
    """Whether each of its attributes counts on its own."""
    ours = project.owns(type(value).__module__) and not isinstance(value, type)
    return hasattr(value, "__dict__") and (ours or isinstance(value, Namespace | SimpleNamespace))


def closure_of(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _modules(project: Project) -> Iterator[dict[str, Any]]:
    for name, module in sorted(sys.modules.copy().items()):
        if isinstance(module, ModuleType) and project.owns(name):
            yield vars(module)


def trees_of(namespace: Mapping[str, Any]) -> list[ast.Module]:
    """A module's source, or the cells that a notebook has run, in order."""
    if isinstance(cells := namespace.get("_ih"), list):
        return list(map(syntax.cell_tree, cells))
    tree = syntax.module_tree(namespace.get("__file__") or "")
    return [tree] if tree and tree.body else []


def elsewhere(variable: Variable, project: Project) -> Iterator[Variable]:
    """A module's variable under each name that other modules and notebook cells have for it."""
    home, main = variable.namespace, vars(sys.modules["__main__"])
    if not isinstance(variable.scope, ast.Module) or variable.name not in home:
        return
    value, module = home[variable.name], str(home.get("__name__"))
    for namespace in _modules(project):
        if namespace is home and "_ih" not in home:
            continue
        items = namespace.copy().items()
        names = {k for k, v in items if v is value and not isinstance(v, int | float)}
        holders = {k for k, v in items if type(v) is ModuleType and vars(v) is home}
        if namespace is main or module.partition(".")[0] in namespace:
            holders.add(module)
        names |= {variable.name} if namespace is home else {f"{k}.{variable.name}" for k in holders}
        for tree in trees_of(namespace) if names else []:
            yield from (Variable(name, value, tree, namespace) for name in sorted(names))


def sites(variable: Variable, project: Project) -> list[Variable]:
    """The variable in each scope that may have set it up: its own, cells, and other modules."""
    main, name = vars(sys.modules["__main__"]), variable.name
    found = [variable] if variable.scope and writes.to(variable.scope, name) else []
    is_global = name in main and main[name] is variable.namespace.get(name)
    if "_ih" in main and is_global and not isinstance(variable.scope, syntax.Function):
        cells = [tree for tree in trees_of(main) if writes.to(tree, name)]
        found = [v for v in found if v.scope and ast.dump(v.scope) not in map(ast.dump, cells)]
        for tree in reversed(cells):
            found.append(dataclasses.replace(variable, scope=tree))
            if any(w.owner is tree and not w.conditions for w in writes.bindings(tree, name)):
                break
    others = (other for other in elsewhere(variable, project) if "." in other.name)
    return found + [v for v in others if v.scope and writes.bindings(v.scope, v.name)]


def running(variable: Variable, project: Project) -> Mapping[str, Any]:
    """The names in the call that set a closure's variable, if that call is still running."""
    if isinstance(variable.scope, syntax.Function):
        for other in names_for([variable.namespace.get(variable.name)], project):
            if other.scope is variable.scope:
                return other.namespace
    return {}


def names_for(values: list[Any], project: Project) -> Iterator[Variable]:
    """The variables that hold one of these objects: in the project's modules, then its frames."""
    wanted = set(map(id, values))
    for namespace in _modules(project):
        if "__file__" in namespace:
            yield from (
                global_variable(namespace, k)
                for k, v in namespace.copy().items()
                if id(v) in wanted
            )
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if project.owns(frame.f_globals.get("__name__"), code.co_filename):
            source = syntax.find_source(code, exact=False)
            scope = source.node if source else syntax.module_tree(code.co_filename)
            local = dict(frame.f_locals)
            yield from (
                Variable(k, v, scope, frame.f_globals | local)
                for k, v in local.items()
                if id(v) in wanted
            )


def late_imports(
    function: FunctionType, found: syntax.Reads, project: Project
) -> Iterator[tuple[ModuleType, tuple[str, ...]]]:
    """The project modules that a function imports as it runs, with each thing that it takes."""
    statements = list(found.imports)
    if "import_module" in function.__code__.co_names:
        texts = [c for c in function.__code__.co_consts if isinstance(c, str)]
        statements += [(text, 0, ("*",), "") for text in texts if text.isprintable()]
    for name, level, taken, bound in statements:
        with suppress(ImportError, ValueError):
            name = importlib.util.resolve_name(
                "." * level + name, function.__globals__.get("__package__")
            )
            top = name.partition(".")[0]
            if not project.owns_unloaded(top):
                continue
            module = importlib.__import__(name, fromlist=taken)
            if not taken and bound != top:
                module = sys.modules[name]
            uses = [chain[1:] for chain in (*found.local, *found.outer) if chain[0] == bound]
            if len(taken) == 1 and taken != ("*",):
                uses = [(*taken, *chain) for chain in uses]
            elif taken:
                uses = [(item,) for item in taken]
            yield from ((module, chain) for chain in uses)


def definition(kind: type) -> tuple[list[Any], dict[str, Any]]:
    """What was typed to make a class: its bases, fields and docstring, and its members.

    What a library generates from those is left out, since it differs between releases.
    """
    own, generated = vars(kind), dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")

    def is_typed(name: str, member: Any) -> bool:
        if (
            name in _MACHINERY
            or name.startswith("__annotate")
            or inspect.ismemberdescriptor(member)
        ):
            return False
        if not (name.startswith("_") and name.endswith("_")):
            return True
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        made = (
            code
            and generated
            and (code.co_filename == "<string>" or "dataclass" in code.co_filename)
        )
        return bool(code and not made)

    fields = {**own.get("__dataclass_fields__", {}), **getattr(kind, "model_fields", {})}
    declared = {
        name: [getattr(f, aspect, None) for aspect in _FIELD_ASPECTS] for name, f in fields.items()
    }
    docstring = "" if generated else own.get("__doc__") or ""
    outline = [kind.__bases__, declared, inspect.get_annotations(kind), docstring.split()]
    outline.append(getattr(kind, "__struct_defaults__", ()))
    return outline, {name: member for name, member in own.items() if is_typed(name, member)}

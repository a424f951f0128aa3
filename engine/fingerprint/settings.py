"""What the project sets outside a step's own variables: in its libraries, and in cached objects.

A statement such as `openai.base_url = ...` shapes rows although no function reads it, and a worker,
which does not run the script, would lack it.
"""

import ast
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import PurePath
from types import FunctionType
from typing import Any, NamedTuple

from prefect_chunks.engine.fingerprint import options, syntax
from prefect_chunks.engine.fingerprint.origins import Place
from prefect_chunks.engine.fingerprint.syntax import Names
from prefect_chunks.engine.fingerprint.values import CACHED_FUNCTION, attributes, is_plain, look_up

_SETTER = r"set_?\w+|(?:add|register|use|enable|disable)_\w+|configure|use|field_size_limit"
_ADDER = "add|append|extend|update"
SETTER = rf"{_SETTER}|{_ADDER}|fit|load_\w+|eval|half"
_CALLED = rf"(?:\w+\.)*(?:{_SETTER})|(?:\w+\.)+(?:{_ADDER})"
_TARGET = r"""\w+(?:\.\w+|\.get\w*\(\)|\[['"][^'"]*['"]\])+"""
_SUBJECTS = re.compile(rf"\b(?:(?:{_CALLED})(?=\()|{_TARGET}(?=[^\n=(]*=[^=]))").findall
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+").findall
# These only report, or share out the machine. `set_seed` would give every worker the same numbers.
_OF_PROCESS = re.compile(
    r"\b(\w*threads|\w*threading|num thread|thread (count|pool)|set (device|(\w+ )?seed))\b"
    r"|\b(verbos\w+|debug\w*|\w*warnings?|warn|progress\w*)\b|^(log\w*|structlog|coloredlogs)\b"
    r"|\blog(ging|ger| ?(level|file|dir|path|format\w*|handler))\b|\blogs?$"
).search
_RUN_THE_PROCESS = {"sys", "os", "asyncio", "multiprocessing", "logging", "warnings", "prefect"}
PACES = re.compile(r"timeout|retries|cpu_count|grad_enabled|\.headers\b").search
"""Of a setting's subject: workers need it, but it only shapes how a call is made."""
_REGISTERED = re.compile("(?i)already|duplicate").search
_Call = tuple[ast.Call, ast.stmt]
"""A call, and the same with the conditions and assignments that lead up to it."""


class Value(NamedTuple):
    """An attribute, an option or a cached object, with what it holds now."""

    subject: str
    home: str
    """The module that sets it, if one is known."""
    assign: Callable[[Any], None]
    value: Any
    is_record: bool = False
    """Whether the value is an object's fields by name."""

    def repeat(self) -> None:
        self.assign(self.value)


class Statement(NamedTuple):
    """A call of a setter, as the project spells it."""

    subject: str
    home: str
    imported: str
    """The statement that imports the subject's first name."""
    tree: ast.stmt
    variables: dict[str, Any]

    def repeat(self) -> None:
        try:
            exec(f"{self.imported}\n{ast.unparse(self.tree)}", self.variables)
        except Exception as error:
            if not _REGISTERED(str(error)):  # As by an earlier step in this process.
                raise RuntimeError(f"{self.subject} fails there with {error!r}") from None


Setting = Value | Statement


def of_libraries(places: list[Place], packages: Collection[str], skipped: Any) -> list[Setting]:
    """The latest settings of these packages, other than in `skipped` nodes."""
    found: dict[tuple[str, str], Setting] = {}
    subjects: dict[int, dict[str, str]] = {}
    for place in places:
        subjects.setdefault(id(place.module), {}).update(_subjects(place, packages))
    for place in places:
        if not ((own := subjects[id(place.module)]) or (place.frame and any(subjects.values()))):
            continue
        nodes = _run_nodes(place, skipped) if own else ()
        targets = (node for node in nodes if type(getattr(node, "ctx", None)) is ast.Store)
        for target in filter(own.__contains__, map(ast.unparse, targets)):
            with suppress(Exception):  # It has not been assigned yet, and has no default.
                assign = partial(assign_to, target, own[target], {})
                value = eval(target, place.visible)
                found[place.name, target] = Value(target, place.name, assign, value)
        for (call, tree), names, imports in _calls_made(place, subjects):
            if imported := imports.get(subject := ast.unparse(call.func)):
                read = loaded_by(tree) & names.keys() - {subject.partition(".")[0]}
                variables = {name: names[name] for name in read}
                key = _key(call) if isinstance(tree, ast.Expr) else ast.dump(tree)
                found[place.name, key] = Statement(subject, place.name, imported, tree, variables)
    return list(found.values())


def assign_to(target: str, imported: str, variables: Names, value: Any) -> None:
    """The names in `target` come from the statement `imported`, or from `variables`."""
    exec(f"{imported}\n{target} = _value", {**variables, "_value": value})


def of_options(packages: Collection[str]) -> list[Value]:
    return [
        Value(f"the option {name} of {package}", "", partial(options.set_option, package, name), v)
        for package, name, v in options.changed_options(packages)
    ]


def of_cached(
    places: list[Place], functions: Iterable[Any], skipped: Any, is_record: Callable[[Any], bool]
) -> list[Value]:
    """The objects of cached functions such as `get_settings()` that the script calls, and so may edit."""
    cached = (function for function in functions if type(function) is CACHED_FUNCTION)
    filled = {function.__name__: function for function in cached if function.cache_info().currsize}
    called = {
        syntax.name_of(node)
        for place in (places if filled else ())
        if any(name in text for text in syntax.texts_of(place.module) for name in filled)
        for node in _run_nodes(place, skipped)
        if isinstance(node, ast.Call)
    }
    found = []
    for name in sorted(called & filled.keys()):
        if not inspect.signature(filled[name]).parameters:  # So this call only returns that object.
            held: Any = filled[name]()
            parts = held if type(held) is dict else attributes(held) if is_record(held) else {}
            own = {
                k: v
                for k, v in parts.items()
                if is_plain(v) or is_record(v) or isinstance(v, PurePath)
            }
            restore = partial(_restore, filled[name])
            found += [Value(f"{name}()", "", restore, own, is_record=True)] if own else []
    return found


def _restore(cached: Callable[[], Any], parts: Mapping[str, Any]) -> None:
    for name, value in parts.items():
        (dict.__setitem__ if type(cached()) is dict else object.__setattr__)(cached(), name, value)


def _run_nodes(place: Place, skipped: Any) -> Iterator[ast.AST]:
    """Those that may have run by now."""
    nodes = (node for tree in place.trees() for node in ast.walk(tree) if node not in skipped)
    return (node for node in nodes if getattr(node, "lineno", 0) <= place.last_line)


def _subjects(place: Place, packages: Collection[str]) -> dict[str, str]:
    """What a module's text seems to set in these packages, with its import. Few need parsing."""
    texts, names = syntax.texts_of(place.module), place.visible
    roots = {s: root for text in texts for s, root in _spelled(text).items() if root in names}
    imports = {
        name: (package, statement)
        for text in (texts if roots else ())
        for name, package, statement in _imports(text)
        if package in packages and package not in _RUN_THE_PROCESS
    }
    found = ((subject, *imports[root]) for subject, root in roots.items() if root in imports)
    return {s: statement for s, package, statement in found if not options.is_covered(package, s)}


@lru_cache(maxsize=1024)
def _spelled(text: str) -> dict[str, str]:
    """All that a text seems to set, each with its first name."""
    found = {subject.replace('"', "'") for subject in _SUBJECTS(text)}
    kept = (subject for subject in found if not _OF_PROCESS(" ".join(_WORDS(subject)).lower()))
    return {subject: re.split(r"\W", subject)[0] for subject in kept}


@lru_cache(maxsize=1024)
def _imports(text: str) -> list[tuple[str, str, str]]:
    """Each name that is imported, its package, and a statement that imports it alone."""
    found = []
    for node in ast.walk(syntax.parse(text)):
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    package = alias.name.partition(".")[0]
                    found.append((alias.asname or package, package, f"import {ast.unparse(alias)}"))
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    alone = f"from {module} import {ast.unparse(alias)}"
                    found.append((alias.asname or alias.name, module.partition(".")[0], alone))
    return found


def _calls_made(place: Place, subjects: Mapping[int, Any]) -> Iterator[tuple[_Call, Names, Any]]:
    """A place's calls so far, and those in the functions that they ran, such as a `setup()`."""
    names = place.visible
    for call, statement in (one for tree in place.trees() for one in calls_in(tree.body, names)):
        if (call.end_lineno or 0) < place.last_line:
            yield (call, statement), names, subjects[id(place.module)]
            function = look_up(syntax.chain_of(call.func), names)
            if type(function) is FunctionType and (own := subjects.get(id(function.__globals__))):
                with suppress(TypeError):  # It is passed `*more`.
                    yield from ((*one, own) for one in _inlined(function, (call, statement), names))


def _inlined(function: Any, outer: _Call, names: Names) -> Iterator[tuple[_Call, Names]]:
    """The calls in a function, each after the assignments that it needs, as if typed at `outer`."""
    keywords = {str(keyword.arg): keyword.value for keyword in outer[0].keywords}
    bound = inspect.signature(function).bind(*outer[0].args, **keywords)
    given, starts = {k: v.default for k, v in bound.signature.parameters.items()}, []
    for name, node in bound.arguments.items():
        if isinstance(node, ast.Name) and node.id in names:  # So only what is read of it counts.
            given[name] = names[node.id]
        else:
            del given[name]
            starts.append(ast.parse(f"{name} = {ast.unparse(node)}").body[0])
    names = {**names, **function.__globals__, **given}
    source = syntax.find_source(function.__code__)
    body = source.body if isinstance(source, ast.FunctionDef) else []
    for call, statement in calls_in(body, names):
        needed = [statement]
        for node in reversed([*starts, *(n for n in body if n.lineno < call.lineno)]):
            read = loaded_by(ast.Module(needed, []))
            if isinstance(node, ast.Assign) and read & set(map(ast.unparse, node.targets)):
                needed.insert(0, node)
        yield (call, ast.If(getattr(outer[1], "test", ast.Constant(True)), needed, [])), names


def calls_in(body: Any, names: Names) -> Iterator[_Call]:
    """The calls that are statements of this body, or that decorate one."""
    for node in body if isinstance(body, list) else ():
        match node:
            case ast.Expr(ast.Call() as call):
                yield call, node
            case ast.FunctionDef(name) | ast.ClassDef(name):
                for call in (d for d in node.decorator_list if isinstance(d, ast.Call)):
                    yield call, ast.Expr(ast.Call(call, [ast.Name(name)]))
            case ast.If(test, then) if "'__main__'" in ast.dump(test):
                yield from calls_in(then, names) if names.get("__name__") == "__main__" else ()
            case ast.If(test, then, other):
                for holds, branch in ((test, then), (ast.UnaryOp(ast.Not(), test), other)):
                    yield from ((c, ast.If(holds, [s], [])) for c, s in calls_in(branch, names))
            case ast.With(_, inner) | ast.Try(inner, []):
                yield from calls_in(inner, names)
            case ast.Try(inner):  # The call may have failed here too.
                excuse = [ast.ExceptHandler(body=[ast.Pass()])]
                yield from ((c, ast.Try([s], excuse, [], [])) for c, s in calls_in(inner, names))
            case ast.For(target, items, inner):
                yield from (
                    (c, ast.For(target, items, [s], [], lineno=0))
                    for c, s in calls_in(inner, names)
                )
        match node:
            case ast.If(test, [*_, ast.Return() | ast.Continue()], []):  # The rest may be skipped.
                rest = calls_in(body[body.index(node) + 1 :], names)
                yield from ((c, ast.If(ast.UnaryOp(ast.Not(), test), [s], [])) for c, s in rest)
                return


def loaded_by(tree: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Load}


def _key(call: ast.Call) -> str:
    """A call without its last argument, so that a notebook's later cell replaces an earlier one."""
    keywords = [keyword.arg for keyword in call.keywords]
    given = call.args if keywords else call.args[:-1]
    is_added = re.match("add|register|append|extend|update", syntax.name_of(call))
    return (
        ast.dump(call) if is_added else str([ast.dump(call.func), *map(ast.dump, given), keywords])
    )

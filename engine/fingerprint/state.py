"""Finding the variables and attributes that mere use changes: caches, counters, logs and clocks.

All of it goes by name alone, so two things with one name are judged together and rather count.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from prefect_chunks.engine.fingerprint.project import Project
from prefect_chunks.engine.fingerprint.syntax import Function, name_of, own_nodes, parse, texts_of

_CLOCKS = "time|time_ns|monotonic|perf_counter|now|utcnow|today"
_FILLS = "append|appendleft|add|extend|insert|update|setdefault|put|popleft|clear"
_REPORTS = "print|debug|info|warning|error|exception|log|sleep|set_postfix|set_description"
_HARMLESS = f"{_CLOCKS}|{_REPORTS}|min|max|len|sum|round|int|float|str|total_seconds|uniform|random"
_EMPTY = f"{_CLOCKS}|dict|list|set|Counter|defaultdict|deque|OrderedDict|int|float"
_CONSTRUCTORS = ("__init__", "__post_init__")
_VARYING = re.compile(
    rf"\b({_CLOCKS}|strftime|uuid[14]|getpid|mkdtemp|token_hex|Random|default_rng)\(\)"
    r"|(?<!sorted\()\b(list|tuple|join|enumerate)\((set\(|\{[^:]*\}\))|^\[.* in set\("
)


@dataclass
class Uses:
    """What the code of one function or module does with each name."""

    read: set[str] = field(default_factory=set)
    """Other than to log it, to sleep, or to add to it."""
    written: set[str] = field(default_factory=set)
    fed: set[str] = field(default_factory=set)
    """Written with something that the caller passed, and not as a cache is."""
    passed: set[str] = field(default_factory=set)
    """Read other than by a call without arguments."""
    assigned: list[tuple[str, ast.expr]] = field(default_factory=list)
    paces: bool = False
    """Whether the function does nothing but wait, as a rate limiter's does."""


def _calls_only(node: ast.AST, names: str) -> bool:
    calls = (n for n in ast.walk(node) if isinstance(n, ast.Call))
    return all(re.fullmatch(names, name_of(call)) for call in calls)


def _is_quiet(node: ast.AST, needed: set[str]) -> bool:
    """Whether a statement only logs, sleeps, or sets a variable that is not `needed`."""
    match node:
        case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
            to_file = any(k.arg == "file" and name_of(k.value) != "stderr" for k in call.keywords)
            reports = re.fullmatch(_REPORTS, name_of(call)) and not to_file
            return bool(reports) and _calls_only(call, _HARMLESS)
        case ast.If(test, body, other) | ast.While(test, body, other):
            return _calls_only(test, _HARMLESS) and all(_is_quiet(s, needed) for s in body + other)
        case ast.Assign([ast.Name(name)], value):
            return not {name, "locals"} & needed and _calls_only(value, _HARMLESS)
    return False


def _writes(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.AST]]:
    """Each target that is assigned or added to, with the node that does so."""
    for node in nodes:
        if isinstance(node, ast.Call) and re.fullmatch(_FILLS, getattr(node.func, "attr", "")):
            yield getattr(node.func, "value", node), node
        for target in getattr(node, "targets", [getattr(node, "target", None)]):
            yield from ((part, node) for part in getattr(target, "elts", [target]) if part)


@lru_cache(maxsize=4096)
def uses(scope: ast.AST) -> Uses:
    found, nodes = Uses(), list(own_nodes(scope))
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    given = {n.arg for n in nodes if isinstance(n, ast.arg)} - {"self", "cls"}
    local = given | {name_of(t) for t, _ in _writes(nodes) if isinstance(t, ast.Name)} - shared
    statements = {n.value for n in nodes if isinstance(n, ast.Expr)}
    inner = {name_of(n) for f in nodes if isinstance(f, Function) for n in ast.walk(f)}
    unread: set[ast.AST] = set()
    for target, node in _writes(nodes):
        name, value = name_of(target), getattr(node, "value", None)
        is_whole = not isinstance(target, ast.Subscript)
        if is_whole and isinstance(node, ast.Assign | ast.AnnAssign) and value:
            found.assigned.append((name, value if isinstance(node, ast.Assign) else target))
        if (
            name not in local
            or not isinstance(scope, Function)
            or isinstance(target, ast.Attribute)
        ):
            found.written.add(name)
        if not isinstance(node, ast.Call) or node in statements:
            unread.update(n for n in ast.walk(target) if name_of(n) == name)
        is_keyed = not is_whole or name_of(node) == "setdefault"
        is_cache = is_keyed and not (isinstance(value, ast.Name) and value.id in given)
        if local & {*map(name_of, ast.walk(node))} and (
            not is_cache or "len" in map(name_of, nodes)
        ):
            found.fed.add(name)
    loads = [n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and n not in unread]
    needed: set[str] | None = None
    while needed != found.read:
        needed = found.read
        kept = needed | inner | shared | (set() if isinstance(scope, Function) else local)
        quiet = {part for node in nodes if _is_quiet(node, kept) for part in ast.walk(node)}
        found.read = {name_of(n) for n in loads if n not in quiet}
    decorators = {d for n in nodes for d in getattr(n, "decorator_list", [])}
    calls = [n for n in nodes if isinstance(n, ast.Call) and n not in decorators]
    bare = {call.func for call in calls if not call.args and not call.keywords}
    found.passed = {name_of(n) for n in loads if n not in bare}
    returns = any(isinstance(n, ast.Return | ast.Yield) and n.value for n in nodes)
    changes = any(given & {*map(name_of, ast.walk(target))} for target, _ in _writes(nodes))
    if isinstance(scope, Function) and "sleep" in map(name_of, calls) and not (returns or changes):
        found.paces = _calls_only(scope, f"{_HARMLESS}|{_FILLS}")
    return found


def _scopes(trees: Iterable[ast.AST]) -> list[ast.AST]:
    return [n for tree in trees for n in ast.walk(tree) if isinstance(n, Function | ast.Module)]


class State:
    """Which names are a step's own state, given the functions that it reaches."""

    def __init__(
        self, project: Project, reached: list[Function], roots: list[Function], unseen: set[str]
    ) -> None:
        """`roots` are called for each row. `unseen` are the names in code without source."""
        self._project, self._roots = project, roots
        every = {scope: uses(scope) for scope in _scopes(reached)}
        self._step = {s: u for s, u in every.items() if _title(s) not in _CONSTRUCTORS}
        self._read = unseen.union(*(u.read for u in every.values() if not u.paces))
        self._assigned = [pair for u in every.values() for pair in u.assigned]
        self.written = set().union(*(u.written for u in self._step.values()))

    def stand_in(self, name: str, is_plain: bool, is_attribute: bool) -> str | None:
        """What counts in place of a variable's value, or None if the value does."""
        if name not in self._read and is_plain:
            # A library may be handed an object and read any attribute of it.
            paced = any(u.paces and name in u.written | u.read for u in self._step.values())
            if (
                not is_attribute
                or paced
                or any(is_varying(v) for n, v in self._assigned if n == name)
            ):
                return "unread"
        return self._start(name) if name in self.written else None

    def _start(self, name: str) -> str | None:
        """The literal that a variable starts as, if only the step's calls change it from there."""
        writers = self._callers({s for s, u in self._step.items() if name in u.written}, "read")
        feeders = self._callers({s for s, u in self._step.items() if name in u.fed}, "passed")
        fed = {_title(scope) for scope in feeders if scope not in self._roots}
        namespaces = [vars(sys.modules[module]) for module in self._project.modules()]
        texts = [t for n in namespaces for t in texts_of(n) if any(w in t for w in {name, *fed})]
        titles, starts = {*map(_title, self._step)} - {""}, set()
        for scope in _scopes(map(parse, texts)):
            if scope in self._step or _title(scope) in titles:  # A notebook keeps old copies.
                continue
            found = uses(scope)
            values = [value for target, value in found.assigned if target == name]
            aliases = (
                n for n in own_nodes(scope) if isinstance(n, ast.arg | ast.keyword | ast.alias)
            )
            if (
                (name in found.read or fed & found.passed)
                or sum(name_of(target) == name for target, _ in _writes(own_nodes(scope)))
                > len(values)
                or any(
                    name == getattr(n, "arg", getattr(n, "asname", "") and n.name) for n in aliases
                )
                or not all(map(_is_literal, values))
            ):
                return None
            starts.update(map(ast.unparse, values))
        return starts.pop() if len(starts) == 1 and not writers.isdisjoint(self._roots) else None

    def _callers(self, scopes: set[ast.AST], how: str) -> set[ast.AST]:
        titles = {*map(_title, scopes)}
        more = {scope for scope, found in self._step.items() if titles & getattr(found, how)}
        return scopes if more <= scopes else self._callers(scopes | more, how)


def _title(scope: ast.AST) -> str:
    return getattr(scope, "name", "")


def _is_literal(node: ast.expr) -> bool:
    names = (n.id for n in ast.walk(node) if isinstance(n, ast.Name))
    return _calls_only(node, _EMPTY) and all(
        re.fullmatch(f"{_EMPTY}|collections|datetime", name) for name in names
    )


def is_varying(node: ast.expr) -> bool:
    """Whether an expression gives another value in every process."""
    return bool(_VARYING.search(ast.unparse(node)))

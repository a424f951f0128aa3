"""Finding the variables and attributes that mere use changes: caches, counters, logs and clocks.

It goes by name alone, so two things with one name are judged together, and in doubt both count.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any

from prefect_chunks.engine.fingerprint.project import Project
from prefect_chunks.engine.fingerprint.syntax import Function, name_of, own_nodes, parse

CLOCKS = "time|time_ns|monotonic|perf_counter|now|utcnow|today"
_FILLS = "append|appendleft|add|extend|insert|update|setdefault|put"
_REPORTS = "print|debug|info|warning|error|exception|log|sleep|set_postfix|set_description"
_REPORTER = re.compile("(?i)print|sleep|log|set_").search  # `report.error` may shape rows.
_HARMLESS = (
    f"{CLOCKS}|{_REPORTS}|getLogger|min|max|len|sum|round|int|str|total_seconds|uniform|random|next"
)
_SEE_LOCALS = {"locals", "vars", "eval", "exec", "query", "sql", "execute", "evaluate"}
_IS_CACHED = re.compile(r"@\S*cache.*\n.*def \w+\(\w").search
# Local variables, other than those that may be another name for a lasting container.
_MADE_HERE = re.compile(r"(?im)^ +(\w+)(?:: .*)? = (?!self|.*cache|[\w.]+(?:\[.*\])?$)").findall
_STARTS_TASK = re.compile(r"to_thread|create_task|ensure_future|gather").search
_LOGS_TO = r"^({0}\.write\(|json\.dump\(.*, {0}\b|print\(.*file={0}\b)"
_EMPTY = f"{CLOCKS}|dict|list|set|int|collections|Counter|defaultdict|deque|OrderedDict|datetime"
_VARYING = re.compile(
    rf"\b({CLOCKS}|uuid[14]|getpid|mkdtemp|TemporaryDirectory|token_hex|Random|default_rng)\(\)|^time\.strftime\('[^']*'\)"
    r"|(?<!sorted\()\b(list|tuple|join|enumerate)\((set\(|\{[^:]*\}\))|^\[.* in set\("
)

filled_by_runs: dict[str, tuple[Any, dict[str, str]]] = {}
"""By label, a cache that calls in this process have filled, and what they had read by then."""


class Uses:
    """What the code of one function or module does with each name."""

    def __init__(self, scope: ast.AST) -> None:
        nodes, self.title = list(own_nodes(scope)), getattr(scope, "name", "")
        given = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self", "cls"}
        shared = {name for node in nodes for name in getattr(node, "names", ())}
        stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        local = (given | stored) - shared if isinstance(scope, Function) else set()
        self.node, self.given, self.assigned_here = scope, given, stored - shared
        """Its parameters, and the local variables that it assigns."""
        statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
        fields = {part for node in nodes if isinstance(node, ast.ClassDef) for part in node.body}
        self.assigned: list[tuple[str, Any]] = []
        self.written: list[str] = []
        self.fed: set[str] = set()
        """Written with what the function was given, and not as a cache is: under a key, computed."""
        self.stamped: set[str] = set()
        """Filled with entries that hold a time or a random id, as a history is."""
        unread, filled = set[ast.AST](), set[str]()
        for target, node in [(t, n) for n in nodes for t in _targets(n)]:
            name, value = name_of(target), getattr(node, "value", None) or node
            group = getattr(getattr(node, "targets", [node])[0], "elts", [])  # In `a, b = 0, []`.
            if isinstance(value, ast.Tuple) and target in group and len(group) == len(value.elts):
                value = value.elts[group.index(target)]
            is_keyed = isinstance(target, ast.Subscript)
            if isinstance(node, ast.Assign | ast.AnnAssign) and not is_keyed:
                is_field = isinstance(node, ast.AnnAssign) and node in fields  # Set by any caller.
                self.assigned.append((name, target if is_field else value))
            if getattr(target, "id", "") not in local:
                self.written.append(name)
            if local & _names(node) and (not is_keyed or name_of(value) in {*given, "len"}):
                self.fed.add(name)
            if is_keyed or isinstance(node, ast.Call):
                filled.add(name)
            if isinstance(node, ast.Call) and is_varying(node):
                self.stamped.add(name)
            if not isinstance(node, ast.Call) or node in statements:
                unread.update(part for part in ast.walk(target) if name_of(part) == name)
        loads = [n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and n not in unread]
        bare = {n.func for n in nodes if isinstance(n, ast.Call) and not (n.args or n.keywords)}
        self.passed = {name_of(node) for node in loads if node not in bare}
        """The names that it reads, other than to call them without arguments."""
        self.read = local & {name for n in nodes if isinstance(n, Function) for name in _names(n)}
        """The names that it reads, other than to log, to sleep, or to add to them."""
        # What is put in a variable that names a part of another may be read through that one.
        aliases = ((n, v) for n, v in self.assigned if not isinstance(v, ast.Dict | ast.List))
        self.read |= {n for n, v in aliases if n in filled & local and not _only(_names(v), _EMPTY)}
        called = _names(scope, ast.Call)
        sees_locals = not _SEE_LOCALS.isdisjoint(called)
        while True:
            spare = set() if sees_locals else local - self.read
            silent = () if "redirect_stdout" in called else (n for n in nodes if n not in fields)
            quiet = {part for node in silent if _is_quiet(node, spare) for part in ast.walk(node)}
            if not (more := {name_of(node) for node in loads if node not in quiet} - self.read):
                break
            self.read |= more


uses = lru_cache(maxsize=4096)(Uses)


class State:
    """Which names are a step's own state, given the functions that it reaches."""

    def __init__(self, project: Project, reached: Any, roots: set[str], unseen: set[str]) -> None:
        """`roots` name the functions called for each row. `unseen` names are used by other code."""
        self._project, self.roots, every = project, roots, _uses_in(reached)
        self._step = [found for found in every if not found.title.endswith("init__")]
        self._read = unseen.union(*(found.read for found in every))
        self.varying = {name for found in every for name, v in found.assigned if is_varying(v)}
        self._stamped = {name for found in every for name in found.stamped}
        self.written = {name for found in self._step for name in found.written}
        self.carried: list[str] = []
        """What calls hand on to later ones. The value that it has before the first one counts."""

    def stand_in(self, name: str, is_data: bool, is_attribute: bool) -> str | None:
        """What counts in place of a variable's value, or None if the value does."""
        if name in self.carried:
            return None
        # A library that is handed an object may read any attribute of it.
        varies = name in self.varying or name in self._stamped
        if is_data and name not in self._read and (varies or not is_attribute):
            return "unread"
        return self._start(name) if self.is_written_by_calls(name) else None

    @cached_property
    def called(self) -> list[Function]:
        """The functions that a call for a row may run."""
        titles, size = set(self.roots), 0
        while size < (size := len(titles)):
            titles.update(*(found.read for found in self._step if found.title in titles))
        return [u.node for u in self._step if u.title in titles and isinstance(u.node, Function)]

    def is_read(self, name: str) -> bool:
        return name in self._read

    def is_assigned(self, variable: ast.AST, made_by: str) -> bool:
        """Whether the project's source gives a variable the result of a function of this name."""
        pattern = rf"\b{name_of(variable)}\b[^=\n]*= *(\w+\.)?{made_by}\("
        return bool(re.search(pattern, "".join(self._project.sources())))

    def is_written_by_calls(self, name: str) -> bool:
        writers = self._callers({u.title for u in self._step if name in u.written}, "read")
        return bool(writers & self.roots)

    def _start(self, name: str) -> str | None:
        """The literal that a variable starts as, if only the step's calls change it from there."""
        setters = self._callers({u.title for u in self._step if name in u.fed}, "passed")
        texts = self._project.sources()
        trees = [parse(text) for text in texts if any(word in text for word in {name, *setters})]
        titles, starts, is_read = {found.title for found in self._step} - {""}, [], False
        for other in (u for u in _uses_in(trees) if u not in self._step and u.title not in titles):
            starts += (values := [value for target, value in other.assigned if target == name])
            if other.written.count(name) > len(values) or setters & other.passed - self.roots:
                return None
            is_read |= name in other.read
        if is_read and not all(type(getattr(s, "value", None)) in (int, float) for s in starts):
            return None  # Whoever gets hold of anything but a number may change it.
        is_aliased = re.search(
            rf"\b{name} as |[(,]\s*{name}=", "".join(texts)
        )  # By an import or a keyword.
        is_literal = len({*map(ast.unparse, starts)}) == 1 and _only(_names(starts[0]), _EMPTY)
        return ast.unparse(starts[0]) if is_literal and not is_aliased else None

    def _callers(self, titles: set[str], how: str) -> set[str]:
        more = {found.title for found in self._step if titles & getattr(found, how)}
        return titles if more <= titles else self._callers(titles | more, how)


def is_varying(node: ast.expr) -> bool:
    """Whether an expression gives another value in every process."""
    return bool(_VARYING.search(ast.unparse(node)))


def holds_content(cache: Any) -> bool:
    """Counters, clocks and lists of notes do not."""
    if hasattr(cache, "cache_info"):
        return bool(cache.cache_info().currsize)
    values = cache.values() if isinstance(cache, dict) else [cache]
    return not isinstance(cache, list | set) and any(
        not isinstance(value, int | float | None) for value in values
    )


def cache_fillers(functions: Sequence[Function], caches: Iterable[Any]) -> set[str]:
    """The names of the functions whose reads a later call may get back under some argument or key."""
    wrapped = filter(inspect.isfunction, (getattr(cache, "__wrapped__", None) for cache in caches))
    found = {function.__code__.co_name for function in wrapped if function.__code__.co_argcount}
    titles = {function: getattr(function, "name", "<lambda>") for function in functions}
    for function, title in titles.items():
        source, given = ast.unparse(function), {arg.arg for arg in function.args.args}
        if (stored := {*_stored_by_key(function, source, given)}) or _IS_CACHED(source):
            found.add(title)
            if _STARTS_TASK(source):  # What runs there has no caller on its stack.
                found |= _names(function) & {*titles.values()}
            # As in `put(key, value)`, whose caller has read the value.
            if stored & given or (stored and " return " not in source):
                found.update(titles[f] for f in titles if title in _names(f, ast.Call))
    return found


def _stored_by_key(function: Function, source: str, given: set[str]) -> Iterator[str]:
    """The variables, or "" for other values, that it puts under a computed key in a lasting container."""
    own = set() if " global " in source else set(_MADE_HERE(source))
    own |= given.intersection(re.findall(r"(?m)^ +return (\w+)$", source))  # As a row is.
    for node in ast.walk(function):
        match node:
            case (
                ast.Assign([*_, ast.Subscript(held, key)], value)
                | ast.Assign([ast.Subscript(held, key), *_], value)
                | ast.Call(ast.Attribute(held, "setdefault"), [key, value])
            ) if ast.unparse(held) not in own and type(getattr(key, "value", 0)) is not str:
                yield from (
                    getattr(part, "id", "") for part in getattr(value, "elts", []) or [value]
                )


def _uses_in(trees: Iterable[ast.AST]) -> list[Uses]:
    return [
        uses(n) for tree in trees for n in ast.walk(tree) if isinstance(n, Function | ast.Module)
    ]


def _names(tree: ast.AST, kind: type = ast.expr) -> set[str]:
    return {name_of(node) for node in ast.walk(tree) if isinstance(node, kind)} - {""}


def _only(names: set[str], allowed: str) -> bool:
    return all(re.fullmatch(allowed, name) for name in names)


def _targets(node: ast.AST) -> list[ast.expr]:
    """What a node assigns to or adds to."""
    if isinstance(node, ast.Call) and re.fullmatch(_FILLS, getattr(node.func, "attr", "")):
        return [getattr(node.func, "value", node)]
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return [part for target in targets if target for part in getattr(target, "elts", [target])]


def _is_quiet(node: ast.AST, spare: set[str]) -> bool:
    """Whether a statement only logs, sleeps, or sets one of the `spare` variables."""
    match node:
        case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
            is_report = _only({name_of(call)}, _REPORTS) and _REPORTER(ast.unparse(call.func))
            quiet = bool(is_report) and "file=" not in ast.unparse(call)
        case ast.Call() if name_of(node) == "open":  # To append to a file is to log.
            return bool(re.search(r"[ (=]'ab?'", ast.unparse(node)))
        case ast.With([ast.withitem(opened, ast.Name(log))], body) if _is_quiet(opened, spare):
            return all(re.search(_LOGS_TO.format(log), ast.unparse(line)) for line in body)
        case ast.If(_, body, other) | ast.While(_, body, other):
            quiet = all(_is_quiet(statement, spare) for statement in body + other)
        case _:
            quiet = isinstance(node, ast.Assign) and {*map(ast.unparse, node.targets)} <= spare
    return quiet and _only(_names(node, ast.Call), _HARMLESS) and ":=" not in ast.unparse(node)

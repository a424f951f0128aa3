"""Following a function to the project code, schemas and variables that it reaches."""

import ast
import copy
import dis
import importlib.util
import inspect
import os
import re
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from prefect_chunks.engine.fingerprint import schemas, settings, syntax
from prefect_chunks.engine.fingerprint.getters import of_getters
from prefect_chunks.engine.fingerprint.mentions import Mentions
from prefect_chunks.engine.fingerprint.methods import Used, attributes_used
from prefect_chunks.engine.fingerprint.origins import builders, places
from prefect_chunks.engine.fingerprint.project import OURSELVES, Project
from prefect_chunks.engine.fingerprint.pruning import without_pacing, without_reports
from prefect_chunks.engine.fingerprint.settings import PACES, Setting, Value
from prefect_chunks.engine.fingerprint.state import State, is_varying, uses
from prefect_chunks.engine.fingerprint.syntax import Chain, Names
from prefect_chunks.engine.fingerprint.values import (
    CODE,
    ValueHasher,
    attributes,
    is_plain,
    is_scratch,
    look_up,
    resolved,
)
from prefect_chunks.storage.checksums import digest
from prefect_chunks.storage.redact import is_key_name, is_left_out

_SPECIAL = re.compile("__(?!doc__|getattr__).*")
_SESSION = re.compile("_.*|In|Out|exit|quit|get_ipython|open")  # What IPython adds.
_PARSES_ARGUMENTS = re.compile("parse_(known_)?args").match
_QUERIES = {"sql", "query", "eval", "execute"}
_HOLDERS = ("__wrapped__", "registry", "retry")
_DATA = ("builtins", "collections", "datetime", "uuid", "random", "itertools", "pathlib")
VARIES = (
    "{} differs in every process, so a rerun will repeat every call. Give it a fixed value: sort "
    "what comes from a set, seed a generator, and make a time or an id inside the function."
)
_REMEMBERS = (
    "The step fills the set {} and reads it. Workers do not share it, and a reused row adds nothing to "
    "it. If it is to drop duplicates, test it with `in` and return [] for those: the step then runs in order."
)
_PROCESS = os.urandom(8).hex()
_counted_by_identity: dict[int, Any] = {}  # Kept alive, so that no other object gets the same id.


class Walker(ValueHasher):
    def __init__(self, project: Project, state: State | None) -> None:
        super().__init__(project)
        self.state, self.parts, self.warnings = state, dict[str, str](), set[str]()
        self.homes: dict[str, str] = {}
        """For the parts that another process would get by importing a module, that module."""
        self.needed: dict[tuple[str, str], Any] = {}
        """By module and name, what is looked up by name, which no pickle has."""
        self.settings: list[Setting] = []
        self.options: list[Value] = []
        """Those of the settings that even a thread of this process may lack."""
        self.mentions = Mentions()
        self.code_labels: set[str] = set()
        self.reached: list[syntax.Function] = []
        self.roots: set[str] = set()
        """The names of the functions that are called for each row."""
        self.unseen: set[str] = set()
        """The names that are used other than by the code that was `reached`."""
        self.variables: set[tuple[str, bool, bool]] = set()
        self.attributes: dict[str, set[str]] = defaultdict(set)
        """By label, the names of the attributes of the user's objects in that part."""
        self.varying_fields: set[str] = set()
        """Those whose default is a time or a random id."""
        self.caches: dict[str, Callable[[], Any]] = {}
        """By label, how to get each variable whose content the step's calls fill."""
        self._references: dict[Any, Any] = {}
        self._label = ""
        self._names, self._waiting = Counter[str](), deque[Any]()

    def include(self, other: Walker) -> None:
        """Start with what another walk has found out about some code, other than its parts."""
        self.roots, self.reached, self.unseen = other.roots, [*other.reached], {*other.unseen}
        self.texts, self.caches = {*other.texts}, {**other.caches}
        self.mentions = copy.deepcopy(other.mentions)

    def _part(self, key: Any, name: str, home: Any, describe: Callable[[], Any]) -> Any:
        """A reference to what the user has given this name, which `finish` will hash."""
        if key not in self._references:
            self._names[name] += 1
            self._references[key] = name, self._names[name]
            self._waiting.append((name, self._names[name], home, describe, self.holders[-8:]))
        return self._references[key]

    def add_part(self, label: str, describe: Callable[[], Any], *salt: Any) -> None:
        self._label = label
        self.parts[label] = digest(*salt, describe())

    def finish(self) -> None:
        """Hash the parts that were referred to, in turn, since chains of calls can be very long."""
        while self._waiting:
            name, count, home, describe, self.holders = self._waiting.popleft()
            label = f"{name} ({count})" if count > 1 else name
            self.add_part(label, describe, name, count)
            if home != "__main__" and home in sys.modules and self.project.owns(home):
                self.homes[label] = home
        self.holders = []

    def definitions(self) -> list[Any]:
        """The project's functions and classes that count."""
        return [key for key in self._references if isinstance(key, FunctionType | type)]

    def written_by_calls(self, label: str) -> set[str]:
        """The attributes in a part that a call for a row may write."""
        state = self.state
        return set(filter(state.is_written_by_calls, self.attributes[label])) if state else set()

    def called(self, value: Any) -> Any:
        """A function that is only called counts without its annotations."""
        is_bound = type(value) is MethodType and self.is_record(value.__self__)
        if is_bound and (used := attributes_used(value, self.project)):
            return self._method(value, used)
        home = _home(value) if type(value) is FunctionType else ""
        if not (home and self.project.owns(home)):
            return self.value(value)
        name = value.__code__.co_qualname.rpartition("<locals>.")[2]
        return self._part(value, name, value.__module__, partial(self._function, value))

    def _method(self, method: MethodType, used: Used) -> Any:
        """Where other code reaches the object or its class too, all of that counts there."""
        owner, kind = method.__self__, type(method.__self__)
        describe = partial(self._class, kind, used.by_method | used.by_setup)
        own = self._part((kind, method.__func__), kind.__name__, kind.__module__, describe)
        held = {name: value for name, value in attributes(owner).items() if name in used.by_method}
        return [self.called(method.__func__), own, self.members(held)]

    def code(self, value: Any) -> Any:
        is_function, home = isinstance(value, FunctionType), _home(value)
        if not self.project.owns(home):  # A library's decorator may hold the user's code.
            self.packages.add(package := home.partition(".")[0])
            held = {**_closure(value), **vars(value)} if is_function else {}
            if package == OURSELVES:
                return self.value(held.get("__wrapped__"))
            kept = {k: v for k, v in held.items() if k in _HOLDERS or is_plain(v)}
            kept.pop("statistics", None)  # Where tenacity times the last call.
            return [package, value.__name__, self.items(kept)]
        if not home:  # Generated, as from a template. It is a part of the variable that holds it.
            return self._function(value)
        if is_function:  # As a tool, it is a schema.
            typed = {} if value.__name__ == "__call__" else schemas.declared_types(value)
            return [self.called(value), self._annotations(typed, value.__globals__)]
        if isinstance(value, ModuleType):
            return self._namespace(vars(value))
        return self._part(value, value.__name__, home, partial(self._class, value))

    def members(self, members: Names) -> Any:
        self.attributes[self._label].update(members)
        return [[k, self._stand_in(k, v, True) or self.value(v, k)] for k, v in members.items()]

    def _class(self, kind: type, used: set[str] | None = None) -> Any:
        """With the special members and the `used` ones, or else with all."""
        members = schemas.members(kind)
        if used is not None:
            members = {k: v for k, v in members.items() if k in used or k.startswith("__")}
        names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        self.mentions.variables.update(schemas.variables(kind))
        self.varying_fields.update(schemas.varying_fields(kind))
        made_by = [type(kind)] if self.project.owns(type(kind).__module__) else []
        head = [kind.__name__, kind.__bases__, [*schemas.options(kind), *made_by]]
        return [
            self.value(head, may_be_path=False),
            schemas.docstring(kind),
            self._annotations(schemas.declared_types(kind), names),
            self.members(members),
            self._columns(kind, names) if schemas.is_orm_model(kind) else None,
        ]

    def _columns(self, kind: type, names: Names) -> Any:
        """The statements of an ORM's model, in place of the live objects that the ORM makes of them."""
        nodes = [node for text in syntax.texts_of(names) for node in ast.walk(syntax.parse(text))]
        found = [n for n in nodes if isinstance(n, ast.ClassDef) and n.name == kind.__name__]
        if not found:
            return self.origin(is_needed=True)
        body = ast.Module([s for s in found[-1].body if not isinstance(s, syntax.Function)], [])
        quoted = (str(n.value) for n in ast.walk(body) if isinstance(n, ast.Constant))
        chains = [*syntax.chains(body), *zip(n for n in quoted if isinstance(names.get(n), type))]
        self.unseen.update(*chains)
        table = ascii(str(vars(kind).get("__table__")))
        return [table, syntax.normal(body), self._read(chains, names)]

    def _annotations(self, annotations: Names, names: Names) -> Any:
        """Types, with whatever those that are written as text refer to."""
        texts = [text for annotation in annotations.values() for text in schemas.quoted(annotation)]
        chains = [c for text in texts for c in syntax.chains(syntax.parse(text)) if c[0] in names]
        self.needed |= {(names["__name__"], chain[0]): names[chain[0]] for chain in chains}
        self.unseen.update(*chains)
        return [self.items(annotations), self._read(chains, names)]

    def _function(self, function: FunctionType) -> Any:
        code, closure, names = function.__code__, _closure(function), function.__globals__
        blocks = list(syntax.nested(code))
        steps = [s for b in blocks for s in dis.get_instructions(b) if s.opname != "EXTENDED_ARG"]
        outer = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        local = {name for b in blocks for name in b.co_varnames + b.co_cellvars + b.co_freevars}
        visible = {k: v for k, v in names.copy().items() if k in outer or k not in local}
        if source := syntax.find_source(code):
            decorators = getattr(source, "decorator_list", [])
            own: Any = source.body
            if isinstance(own, list):
                own = without_reports(own, self._spelled(r"redirect_stdout|sys\.stdout *="))
            nodes: Any = [*(d for d in decorators if not _only_paces(d, names)), own]
            tree, body = syntax.normal(nodes), ast.Module(nodes[-1], [])
            chains, calls = [*syntax.chains(body, True)], self._scan(body, visible | closure, code)
            for name in _queried(body, visible | closure) & visible.keys() - local:
                chains.append((name,))
                self.needed[names["__name__"], name] = names[name]
                self.unseen.add(name)
            chains += _words_as_keys(body, visible | closure)
            called = set(calls) - set(Counter(chains) - Counter(calls))
            self.reached.append(source)
        else:
            tree, chains, called = syntax.bytecode(code), [*zip(outer | local)], set()
            self.unseen.update(local, *(block.co_names for block in blocks))
            self.texts.update(c for block in blocks for c in block.co_consts if type(c) is str)
        by_name = outer & {"globals", "eval", "exec"} or any("modules" in c[1:2] for c in chains)
        parameters = code.co_varnames[: code.co_argcount]
        values = dict(zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values |= (function.__kwdefaults__ or {}) | vars(function)
        imports = [steps[n - 2 : n + 1] for n, s in enumerate(steps) if s.opname == "IMPORT_NAME"]
        return [
            [code.co_name, inspect.getargs(code), syntax.lines_of(function.__doc__ or ""), tree],
            self._read(chains, visible, called),
            self._read(chains, closure, called, key=function),
            [self._import(names, *(step.argval for step in statement)) for statement in imports],
            self._namespace(names) if by_name else None,
            self.members({k: v for k, v in values.items() if k != "__signature__"}),
            *([self.value(sys.argv[1:])] if any(map(_PARSES_ARGUMENTS, code.co_names)) else []),
        ]

    def _scan(self, tree: ast.AST, names: Names, code: Any = None) -> list[Chain]:
        """Note what some code mentions, and return the names that it calls."""
        earlier = set(self.mentions.modules)
        parameters = [(n,) for n in code.co_varnames if n not in ("self", "cls")] if code else []
        given = zip(parameters, self.mentions.given.get(code and code.co_name, ()), strict=False)
        self.mentions.add(tree, partial(look_up, names=names), dict(given))
        for module in sorted(self.mentions.modules - earlier):
            self._import(names, 0, None, "" if "*" in module else module)
        return [syntax.chain_of(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)]

    def _import(self, names: Names, level: int, taken: Any, name: str) -> Any:
        """Count what a function imports as it runs: the names that it takes, or the whole module."""
        with suppress(Exception):
            name = importlib.util.resolve_name("." * level + name, names.get("__package__"))
            self.packages.add(name.partition(".")[0])
            if self.project.owns(name) and __import__(name, fromlist=taken):
                self.unseen.update(taken or ())
                module = sys.modules[name]
                self.needed |= {(name, k): v for k, v in vars(module).items() if k in (taken or ())}
                return self._read(zip(taken), vars(module)) if taken else self.value(module)
        return None

    def _read(self, chains: Any, names: Names, called: Any = (), key: Any = None) -> Any:
        found = sorted({chain for chain in chains if chain[0] in names and chain[0] != "__name__"})
        return [self._variable(chain, names, chain in called, key) for chain in found]

    def _variable(self, chain: Chain, names: Names, is_called: bool, key: Any) -> Any:
        """Count a variable, or only the attribute or the entry of it that is read."""
        name = label = chain[0]
        value = resolved(names[name])
        rest = list(chain[1:])
        for attribute in chain[1:]:
            is_module = isinstance(value, ModuleType)
            if is_module and not self.project.owns(value.__name__) and chain != ("sys", "argv"):
                break
            if attribute == "__subclasses__":
                self.needed |= {(k.__module__, k.__name__): k for k in value.__subclasses__()}
                return self.value([value, value.__subclasses__()])
            is_open = is_module or (self.is_record(value) and not hasattr(value, "__fingerprint__"))
            if not is_open or attribute not in attributes(value):
                break
            names, key = (vars(value), None) if is_module else (names, id(value))
            name, value = attribute, resolved(attributes(value)[attribute])
            label, rest = name if is_module else f"{label}.{name}", rest[1:]
        if isinstance(value, ModuleType) and not self.project.owns(value.__name__):
            return self.value(value)
        stand_in = self._stand_in(name, value, is_attribute=label != name)
        if hasattr(type(value), "cache_info") or stand_in not in (None, "unread"):
            module = sys.modules.get(str(names.get("__name__")))  # Calls may assign it anew.
            self.caches[label] = partial(getattr, module, label, value)
        if (isinstance(value, CODE) or hasattr(type(value), "cache_info")) and not stand_in:
            return self.called(value) if is_called else self.value(value)
        home = names.get("__name__")
        if not stand_in:
            label, describe = self._content(label, name, value, rest, names)
        return self._part((key or home, label), label, home, lambda: stand_in or describe())

    def _content(
        self, label: str, name: str, value: Any, rest: Sequence[str], names: Names
    ) -> tuple[str, Callable[[], Any]]:
        """The label of what is read of a variable, and how to hash it. `rest` may start with keys."""
        texts = [text for text in syntax.texts_of(names) if name in text]
        assigned = [v for text in texts for n, v in uses(syntax.parse(text)).assigned if n == name]
        expression = assigned[-1] if assigned else ast.Constant(None)
        # If it is a path, the expression that uses it tells better which files it stands for.
        may_be_path = type(value) is int or name in self.unseen
        for entry in (part for part in rest if part != "get"):
            is_key = entry[0] == "[" and type(value) is dict
            if is_key and "get" in rest and entry[1:] not in value:
                return f"{label}[{entry[1:]!r}]", lambda: "absent"
            if not (is_key and entry[1:] in value and is_plain(value[entry[1:]])):
                break
            name, may_be_path, expression = entry[1:], True, syntax.entry(expression, entry[1:])
            value, label = value[name], f"{label}[{name!r}]"
        if is_varying(expression) and not is_scratch(value):
            self.warnings.add(VARIES.format(label))
        return label, partial(self.value, value, name, may_be_path)

    def _stand_in(self, name: str, value: Any, is_attribute: bool) -> str | None:
        is_data = type(value).__module__.partition(".")[0] in _DATA and not isinstance(value, CODE)
        self.variables.add((name, is_data, is_attribute))
        found = self.state.stand_in(name, is_data, is_attribute) if self.state else None
        if self.state and found and type(value) is set and self.state.is_read(name):
            self.warnings.add(_REMEMBERS.format(name))
        return found

    def find_settings(self) -> None:
        """Count what the project has set in the libraries and cached objects that were found."""
        own = {node for function in self.reached for node in ast.walk(function)}
        every, caches = places(self.project), [look() for look in self.caches.values()]
        self.settings = settings.of_libraries(every, {*self.packages, "builtins"}, own)
        self.options = settings.of_options(self.packages)
        cached = settings.of_cached(every, caches, own, self.is_record)
        candidates, whole = [*caches, *self.definitions()], {value.subject for value in cached}
        self.settings += [
            *self.options,
            *cached,
            *of_getters(every, candidates, self.reached, whole),
        ]
        for setting in (setting for setting in self.settings if not PACES(setting.subject)):
            self._part(id(setting), setting.subject, None, partial(self._setting, setting))

    def _setting(self, setting: Setting) -> Any:
        if isinstance(setting, Value) and setting.is_record:
            return self.members({str(name): value for name, value in setting.value.items()})
        if isinstance(setting, Value):
            return self.value(setting.value, re.findall(r"\w+", setting.subject)[-1])
        tree, variables = setting.tree, setting.variables
        self._scan(tree, variables)
        chains = list(syntax.chains(tree, with_keys=True))
        self.unseen.update(*chains)
        return [syntax.normal(tree), self._read(chains, variables, key=id(variables))]

    def _namespace(self, names: Names) -> Any:
        """Count all of a module, because which of its names are used cannot be told."""
        skipped, home = _SESSION if "_ih" in names else _SPECIAL, names.get("__name__")
        self.unseen.update(every := [name for name in names if not skipped.fullmatch(name)])
        self.needed |= {(str(home), name): names[name] for name in every if name[:2] != "__"}
        describe = partial(self._read, zip(every), names)
        filename = os.path.basename(names.get("__file__") or str(home))
        return self._part(id(names), filename, home, describe)

    def origin(self, is_needed: bool) -> Any:
        for tree, names in builders(self.holders[::-1], self.project):
            tree = without_pacing(tree)
            of_calls = self.mentions.texts.keys() - self.mentions.of_setup
            self._scan(tree, names)
            self.mentions.of_setup = self.mentions.texts.keys() - of_calls
            self.unseen.update(*syntax.chains(tree))
            return [syntax.normal(tree), self._read(syntax.chains(tree), names)]
        if not is_needed:
            return None
        value = _counted_by_identity.setdefault(id(self.holders[-1]), self.holders[-1])
        self.warnings.add(
            f"The step uses a {type(value).__name__} whose content cannot be read, so a rerun will "
            "repeat every call. Assign it to a variable, or build it in the __init__ of a class."
        )
        return [_PROCESS, os.getpid(), id(value)]


def _only_paces(decorator: ast.expr, names: Names) -> bool:
    """Whether it is `@step` or a retry. What can shape rows among their options counts by its value."""
    found = look_up(syntax.chain_of(getattr(decorator, "func", decorator)), names)
    return str(getattr(found, "__module__", "")).partition(".")[0] in (OURSELVES, "tenacity")


def _queried(tree: ast.AST, names: Names) -> set[str]:
    """The variables that a query may read by itself: any after pandas' `@`, and any table.

    In a function that runs a query, every text is taken for a part of it.
    """
    nodes = list(ast.walk(tree))
    if not any(isinstance(node, ast.Call) and syntax.name_of(node) in _QUERIES for node in nodes):
        return set()
    values = [node.value for node in nodes if isinstance(node, ast.Constant)]
    values += [look_up(chain, names) for chain in syntax.chains(tree)]
    words = {word for text in values if type(text) is str for word in re.findall(r"@?\w+", text)}
    tables = {w for w in words & names.keys() if hasattr(type(names[w]), "shape")}
    return tables | {word[1:] for word in words if word[0] == "@"} & names.keys()


def _words_as_keys(tree: ast.AST, names: Names) -> list[Chain]:
    """The variables that are passed as secrets, as in `api_key=TIER`, but hold other text."""
    passed = (n for n in ast.walk(tree) if isinstance(n, ast.keyword) and is_key_name(n.arg))
    chains = (syntax.chain_of(keyword.value) for keyword in passed)
    texts = {chain: text for chain in chains if type(text := look_up(chain, names)) is str}
    return [chain for chain, text in texts.items() if not is_left_out("api_key", text.strip())]


def _home(code: Any) -> str:
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__") or "")
    return str(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found

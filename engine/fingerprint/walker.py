"""Following a function to the project code, schemas and variables that it reaches."""

import ast
import importlib.util
import inspect
import os
import re
import sys
import typing
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from prefect_chunks.engine.fingerprint import syntax
from prefect_chunks.engine.fingerprint.mentions import WRITER
from prefect_chunks.engine.fingerprint.objects import attributes, is_plain, package_of
from prefect_chunks.engine.fingerprint.origins import builders
from prefect_chunks.engine.fingerprint.project import OURSELVES, Project
from prefect_chunks.engine.fingerprint.state import State, is_varying, uses
from prefect_chunks.engine.fingerprint.syntax import Chain
from prefect_chunks.engine.fingerprint.values import ValueHasher
from prefect_chunks.storage.checksums import digest

Names = Mapping[str, Any]
# Where libraries keep what was typed in a class. What else they generate differs between releases.
_DECLARED = re.compile(
    r"__(dataclass_fields|pydantic_(fields|config|generic_metadata)|private_attributes|attrs_attrs"
    r"|struct_defaults|required_keys|orig_bases)__|(?!_abc_|_is_protocol|_member_|_.*_$).*"
)
_PROCESS = os.urandom(8).hex()
_counted_by_identity: dict[int, Any] = {}  # Kept alive, so that no other object gets the same id.


class Walker(ValueHasher):
    def __init__(self, project: Project, state: State | None) -> None:
        super().__init__(project)
        self.state = state
        self.parts: dict[str, str] = {}
        self.homes: dict[str, str] = {}
        """For the parts that another process would get by importing a module, that module."""
        self.library_settings: dict[tuple[str, str], Any] = {}
        """By module and name, what the project assigns in the libraries that the step uses."""
        self.annotated: dict[tuple[str, str], Any] = {}
        """By module and name, what the types that are written as text refer to."""
        self.reached: list[syntax.Function] = []
        self.unseen: set[str] = set()
        """The names that code without source uses, or that are looked up as text."""
        self.variables: set[tuple[str, bool, bool]] = set()
        self.warnings: set[str] = set()
        self._references: dict[Any, Any] = {}
        self._names: Counter[str] = Counter()
        self._label = ""

    def root(self, key: Any, label: str, value: Any) -> None:
        """Count a function by its position, or an argument by its name."""
        self._label, is_function = label, isinstance(key, int)
        content = self._called(value) if is_function else self.value(value, key)
        if is_function and not isinstance(value, FunctionType | type):
            label = f"the {type(value).__name__} object" if label == type(value).__name__ else label
        if is_function and label in self.parts:
            label = f"the choice or the arguments of {label}"
        while label in self.parts:
            label += " "
        self.parts[label] = digest(key, content)

    def _part(self, key: Any, name: str, home: Any, describe: Callable[[], Any]) -> Any:
        """Hash something with a name once, as a part of its own, and return a reference to it."""
        if key not in self._references:
            self._references[key] = reference = name, self._names[name]
            self._names[name] += 1
            label = f"{name} ({self._names[name]})" if self._names[name] > 1 else name
            outer, self._label = self._label, label
            self.parts[label], self._label = digest(reference, describe()), outer
            if home != "__main__" and home in sys.modules and self.project.owns(home):
                self.homes[label] = home
        return self._references[key]

    def _is_own(self, value: Any) -> bool:
        if not isinstance(value, FunctionType):
            return self.project.owns(value.__module__)
        return self.project.owns(value.__globals__.get("__name__"), value.__code__.co_filename)

    def _called(self, value: Any) -> Any:
        """A function that is only called counts without its annotations."""
        if type(value) is not FunctionType or not self._is_own(value):
            return self.value(value)
        name = value.__code__.co_qualname.rpartition("<locals>.")[2]
        return self._part(value, name, value.__module__, partial(self._function, value))

    def code(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.packages.add(package := value.__name__.partition(".")[0])
            whole = self._namespace(vars(value)) if self.project.owns(value.__name__) else None
            return [package != OURSELVES and value.__name__, whole]
        if self._is_own(value) and isinstance(value, FunctionType):  # As a tool, it is a schema.
            typed = {} if value.__name__ == "__call__" else value.__annotations__
            return [self._called(value), self._annotations(typed, value.__globals__)]
        if self._is_own(value):
            return self._part(value, value.__name__, value.__module__, partial(self._class, value))
        self.packages.add(package := str(value.__module__).partition(".")[0])
        # A library's decorator or factory may hold the user's code and settings.
        held = {**_closure(value), **vars(value)} if isinstance(value, FunctionType) else {}
        if package == OURSELVES:
            return self.value(held.get("__wrapped__"))
        kept = {k: v for k, v in held.items() if k in ("__wrapped__", "registry") or is_plain(v)}
        generic = vars(value).get("__pydantic_generic_metadata__", {}).get("args")
        return [package, value.__name__, self.items(kept), self.value(generic)]

    def _class(self, kind: type) -> Any:
        members = {
            name: member
            for name, member in vars(kind).copy().items()
            if not inspect.ismemberdescriptor(member)
            if _DECLARED.fullmatch(name) or self._is_typed(member)
        }
        config, fields = getattr(kind, "model_config", {}), members.get("__pydantic_fields__", {})
        for name, field in fields.items() if "env_prefix" in config else ():  # Settings.
            aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
            self.mentions.variables.update(
                map(str, [config["env_prefix"] + name, *filter(None, aliases)])
            )
        names = {**getattr(sys.modules.get(kind.__module__), "__dict__", {}), **vars(kind)}
        resolved = {name: field.annotation for name, field in fields.items()}
        return [
            self.value(kind.__bases__),
            (vars(kind).get("__doc__") or "").split() if " at 0x" not in str(kind.__doc__) else "",
            self._annotations(inspect.get_annotations(kind), names),
            self.value(resolved) if "<locals>" in kind.__qualname__ else None,
            [[name, self.member(name, members[name])] for name in sorted(members)],
        ]

    def _is_typed(self, member: Any) -> bool:
        """Whether it is a method that the user wrote, and not one that a library generated."""
        code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
        return bool(
            code and "__create_fn__" not in code.co_qualname and code.co_filename[:6] != "<attrs"
        )

    def _annotations(self, annotations: Names, names: Names) -> Any:
        """Types, with whatever those that are written as text refer to."""
        texts = [text for annotation in annotations.values() for text in _quoted(annotation)]
        chains = [chain for text in texts for chain in syntax.chains(syntax.parse(text))]
        self.unseen.update(name for chain in chains for name in chain)
        self.annotated |= {
            (names.get("__name__", ""), c[0]): names[c[0]] for c in chains if c[0] in names
        }
        return [self.items(annotations), self._read_all(chains, names)]

    def _function(self, function: FunctionType) -> Any:
        code, closure, names = function.__code__, _closure(function), function.__globals__
        source, loads = syntax.find_source(code), list(dict.fromkeys(syntax.loads(code)))
        outer = [chain for how, chain in loads if how == "global"]
        inner = [chain for how, chain in loads if how == "local"]
        imported = self._imports([chain for how, chain in loads if how == "import"], names)
        called: set[Chain] = set()
        if source:
            body = source.node.body if isinstance(source.node.body, list) else [source.node.body]
            nodes = [node for statement in body for node in ast.walk(statement)]
            self.reached.append(source.node)
            self._scan(body, {**names, **closure, **imported})
            calls = Counter(syntax.chain_of(n.func) for n in nodes if isinstance(n, ast.Call))
            called = set(calls) - set(Counter(map(syntax.chain_of, nodes)) - calls)
            typed = (getattr(n, "annotation", getattr(n, "returns", None)) for n in nodes)
            texts = [re.sub("['\"]", "", ast.unparse(node)) for node in typed if node]
            outer += [chain for text in texts for chain in syntax.chains(syntax.parse(text))]
            tree = syntax.normal([*getattr(source.node, "decorator_list", []), *body])
        else:
            tree, blocks = syntax.bytecode(code), list(syntax.nested(code))
            self.unseen.update(
                name for block in blocks for name in block.co_names + block.co_freevars
            )
            self.mentions.texts.update(c for b in blocks for c in b.co_consts if type(c) is str)
        by_name = {("globals",), ("eval",), ("exec",)} & {*outer} or "modules" in code.co_names
        parameters = inspect.signature(FunctionType(code, {}, closure=function.__closure__))
        positional = code.co_varnames[: code.co_argcount][::-1]
        values = dict(zip(positional, (function.__defaults__ or ())[::-1], strict=False))
        values |= (function.__kwdefaults__ or {}) | vars(function)
        values.pop("__signature__", None)
        return [
            [code.co_name, str(parameters), (function.__doc__ or "").split(), tree],
            self._read_all(outer, names, called, bool(source)),
            self._read_all(inner, closure, called, bool(source), key=function),
            self._read_all(inner + outer, imported, called, bool(source), key=function),
            self._namespace(names) if by_name else None,
            [[name, self.member(name, value)] for name, value in values.items()],
        ]

    def _scan(self, nodes: Iterable[ast.AST], names: Names) -> None:
        """Note the paths and variables that some code spells out, and count the modules."""
        for node in nodes:
            self.mentions.scan(node, partial(_look_up, names))
            for call in [n for n in ast.walk(node) if isinstance(n, ast.Call)]:
                name, head = syntax.name_of(call), names.get([*syntax.chain_of(call.func), ""][0])
                module = str(getattr(head, "__name__", "")) if isinstance(head, ModuleType) else ""
                is_seen = module in sys.stdlib_module_names or (
                    re.match("write(_text|_bytes)?$", name) and not module
                )
                self.mentions.writes_unseen |= module == "subprocess" or bool(
                    WRITER.match(name) and not is_seen
                )
        for module in self._imports(
            [(n,) for n in sorted(self.mentions.imports) if "*" not in n], {}
        ).values():
            self.value(module)

    def _imports(self, statements: list[Chain], names: Names) -> dict[str, Any]:
        """The project's modules and variables that a function imports as it runs, by name."""
        found = {}
        for name, *taken in statements:
            with suppress(ImportError, ValueError):
                name = importlib.util.resolve_name(name, names.get("__package__"))
                self.packages.add(top := name.partition(".")[0])
                if self.project.owns(top):
                    module = importlib.__import__(name, fromlist=taken)
                    found |= (
                        {n: getattr(module, n, None) for n in taken} if taken else {top: module}
                    )
        return found

    def _read_all(
        self,
        chains: Iterable[Chain],
        names: Names,
        called: Any = (),
        scanned: bool = False,
        key: Any = None,
    ) -> list[Any]:
        found = sorted({chain for chain in chains if chain[0] in names})
        return [
            self._read(c, names, key or names.get("__name__"), c in called, scanned) for c in found
        ]

    def _read(self, chain: Chain, names: Names, key: Any, is_called: bool, scanned: bool) -> Any:
        """Count a variable, or only the attribute of it that is read."""
        label, value, home, is_attribute = chain[0], names[chain[0]], names.get("__name__"), False
        for attribute in chain[1:]:
            is_module = isinstance(value, ModuleType)
            if is_module and not self.project.owns(value.__name__) and chain != ("sys", "argv"):
                return [self.value(value), self._library_settings(label, value, names)]
            if not (is_module or self.is_record(value)) or attribute not in attributes(value):
                if attribute == "__subclasses__" and isinstance(value, type):
                    return self.value([value, value.__subclasses__()])
                break
            if hasattr(type(value), "__fingerprint__") or "cached" in str(
                type(getattr(type(value), attribute, 0))
            ):
                break
            key = home = value.__name__ if is_module else home
            key, label = (key, attribute) if is_module else (id(value), f"{label}.{attribute}")
            value, is_attribute = attributes(value)[attribute], not is_module
        name = label.rpartition(".")[2]
        if name in ("__builtins__", "__spec__", "__loader__", "__name__"):
            return None
        if (
            isinstance(value, FunctionType | type | ModuleType)
            and self._stand_in(name, value, is_attribute) is None
        ):
            return self._called(value) if is_called else self.value(value)

        def describe() -> Any:
            if (stand_in := self._stand_in(name, value, is_attribute)) is not None:
                return stand_in
            self._warn_if_varying(
                name,
                label,
                syntax.texts_of(getattr(sys.modules.get(home or ""), "__dict__", names)),
            )
            is_spelled = scanned and isinstance(value, str | os.PathLike)
            return self.value(
                str(value) if is_spelled and not isinstance(value, str) else value,
                name,
                is_key=is_spelled,
            )

        return self._part((key, label), label, home, describe)

    def _stand_in(self, name: str, value: Any, is_attribute: bool) -> str | None:
        is_data = package_of(value) in ("builtins", "collections", "datetime", "uuid")
        variable = (
            name,
            is_data and not callable(value) and type(value) is not ModuleType,
            is_attribute,
        )
        self.variables.add(variable)
        return self.state and self.state.stand_in(*variable)

    def member(self, name: str, value: Any) -> str:
        return self._stand_in(name, value, is_attribute=True) or self.value(value, name)

    def _warn_if_varying(self, name: str, label: str, texts: list[str]) -> None:
        found = [
            v for t in texts if name in t for n, v in uses(syntax.parse(t)).assigned if n == name
        ]
        if found and is_varying(found[-1]):
            self.warnings.add(
                f"{label} differs in every process, so a rerun will repeat every call. Give it a "
                "fixed value: sort what comes from a set, and make a time or an id inside the function."
            )

    def _library_settings(self, name: str, module: ModuleType, names: Names) -> Any:
        """Count assignments such as `openai.base_url = ...` beside the code that uses the library."""
        texts = [] if module.__name__ in sys.stdlib_module_names else syntax.texts_of(names)
        assigned = {a for text in texts for a in re.findall(rf"(?m)^\s*{name}\.(\w+) *=[^=]", text)}
        found = {attribute: getattr(module, attribute, None) for attribute in sorted(assigned)}
        self.library_settings |= {(module.__name__, k): v for k, v in found.items()}
        return [
            self._part((module, k), f"{name}.{k}", None, partial(self.value, v, k))
            for k, v in found.items()
        ]

    def _namespace(self, names: Names) -> Any:
        """Count all of a module, because which of its names are used cannot be told."""
        every = [n for n in names if n in ("__getattr__", "__doc__") or not n.startswith("__")]
        if "_ih" in names:  # Without IPython's record of the session.
            every = [
                n for n in every if not re.fullmatch(r"_.*|In|Out|exit|quit|get_ipython|open", n)
            ]
        self.unseen.update(every)
        name = f"the names in {os.path.basename(names.get('__file__') or '')}"
        return self._part(
            id(names), name, names.get("__name__"), lambda: self._read_all(zip(every), names)
        )

    def origin(self, is_needed: bool) -> Any:
        for holder in self.holders[::-1]:
            nodes, names = builders(holder, self.project)
            if nodes:
                self._scan(nodes, names)
                chains = [chain for node in nodes for chain in syntax.chains(node)]
                self.unseen.update(name for chain in chains for name in chain)
                return [syntax.normal(nodes), self._read_all(chains, names, scanned=True)]
        if not is_needed:
            return None
        value = _counted_by_identity.setdefault(id(self.holders[-1]), self.holders[-1])
        self.warnings.add(
            f"{self._label} holds a {type(value).__name__} that cannot be read, so a rerun in "
            "another process will repeat every call. Build it in the `__init__` of a class."
        )
        return [_PROCESS, os.getpid(), id(value)]


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    return found


def _look_up(names: Names, chain: Chain) -> Any:
    value = names.get(chain[0])
    for attribute in chain[1:]:
        value = attributes(value).get(attribute)
    return value


def _quoted(annotation: Any) -> Iterator[str]:
    """The forward references in a type."""
    if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
        yield from (text, re.sub("['\"]", "", text))
    elif typing.get_origin(annotation) is not typing.Literal:
        for argument in (
            getattr(annotation, "__args__", ()) if typing.get_origin(annotation) else ()
        ):
            yield from _quoted(argument)

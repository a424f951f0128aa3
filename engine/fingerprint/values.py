"""Hashing the values that a step reads, alike in every process and on every machine.

An object is only looked at through its attributes and the pickle protocol, so it stays unchanged.
No library is imported to tell its objects: their classes are named as "package.Class".
"""

import copyreg
import dataclasses
import dis
import inspect
import json
import os
import re
import sys
import tempfile
import types
import typing
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, reduce
from itertools import islice
from pathlib import PurePath
from typing import Any

from prefect_chunks.engine.fingerprint.project import OURSELVES, Project
from prefect_chunks.storage import redact
from prefect_chunks.storage.checksums import checksum, digest

SCALARS = {type(None), bool, int, float, complex, str, bytes}
CODE = (types.FunctionType, type, types.ModuleType)
CACHED_FUNCTION = type(cache(int))
_CONNECTIONS = "_thread|threading|_?asyncio|socket|ssl|grpc"
# Objects that coordinate, pace or report, and so cannot shape a row.
_INERT = re.compile(
    rf"({_CONNECTIONS}|logging|_?queue|concurrent|multiprocessing|weakref|tqdm|rich"
    r"|opentelemetry|wandb|sentry_sdk|loguru|structlog|filelock|tenacity|\w*limit\w*|_io(?!\.(String|Bytes)))\..*|os._Environ"
)
# Attributes in which libraries keep what use changes, or how they connect.
_PASSING = re.compile(
    r"(?i)_*(\w+_)?(cache|cached_\w+|cookies|timeout\w*|retries|connection_pool|rate_limiter|auth|credentials|call_count"
    r"|warnings|uptodate|stop_words_id|user.agent|accept-encoding)|_module|_debug_info|_version|_pool"
    r"|cv_results_|refit_time_"
)
_ADDRESS = re.compile(r"\w*base_url|_?(api_base|endpoint|endpoint_url|url|host)")
_IS_URL = re.compile(r"://(?!$|/(:|%3A)memory)").search  # A database in memory has no address.
# Objects whose content cannot be told from their state, so that the statements that filled them count.
_FILLED = ("queue.Queue", "_thread._local", "weakref.WeakValueDictionary")
OF_OUTPUT = re.compile(
    r"(?i)(^|_)(out(put)?|result|save|log(ging)?|run|work|exp\w*|dest\w*|cache|te?mp)s?(_|dir|$)"
).search
_MADE_UP = re.compile(r"(tmp|\w*[_-])[a-z0-9_]{8}").fullmatch  # A name from `mkdtemp`.
_READERS = ("_io.TextIOWrapper", "_io.BufferedReader")
_GIVEN = ("functions", "kwargs", "fn_kwargs", "output", "url")
# Wrappers and simple objects, with the attributes that make them up.
_PARTS = {
    "builtins.method": "__func__ __self__",
    "builtins.builtin_function_or_method": "__qualname__ __self__",
    "builtins.staticmethod": "__func__",
    "builtins.classmethod": "__func__",
    "builtins.property": "fget fset",
    "enum.Enum": "__class__ name value",
    "functools.partial": "func args keywords",
    "functools.cached_property": "func",
    "functools._lru_cache_wrapper": "__wrapped__",
    "prefect.Task": "fn",
    "tenacity.BaseRetrying": "retry retry_error_callback",
    "tenacity.retry_base": "__class__ __dict__",
    "pydantic.TypeAdapter": "_type _config",
    "annotationlib.ForwardRef": "__forward_arg__",
    "typing.TypeAliasType": "__name__ __value__",
    "typing_extensions.TypeAliasType": "__name__ __value__",
}


class ValueHasher(ABC):
    """Digests of values. Code that is met among them is left to the subclass."""

    def __init__(self, project: Project) -> None:
        self.project, self.secrets, self.packages = project, set[str](), set[str]()
        self.texts: set[str] = set()
        """The short texts and whole numbers that were met, which may name files."""
        self.outputs: dict[str, set[str]] = defaultdict(set)
        """Those that were met under a name such as `output_dir`, by that name."""
        self.holders: list[Any] = []
        """The objects that lead to the one that is being hashed, outermost first."""
        self._seen: dict[int, tuple[Any, str]] = {}
        self._origins: dict[int, str] = {}
        sources = cache(project.sources)
        self._spelled = cache(lambda pattern: any(map(re.compile(pattern).search, sources())))
        self._hidden = {v for v in redact.environment_secrets() if not v.isalpha()}
        self._keys = self._hidden & redact.environment_secrets(redact.is_left_out)
        """The environment's secrets, which are such under any name that they are given."""
        self._long_keys = "|".join(re.escape(key) for key in sorted(self._keys) if len(key) >= 16)

    @abstractmethod
    def code(self, value: Any) -> Any:
        """What stands for a function, a class or a module."""

    @abstractmethod
    def members(self, members: Mapping[str, Any]) -> Any:
        """What stands for the attributes of the user's own object."""

    @abstractmethod
    def origin(self, is_needed: bool) -> Any:
        """What stands for the statements that built the last of the `holders`."""

    def value(self, value: Any, name: object = "", may_be_path: bool = True) -> str:
        value = str(value) if is_a(value, "pathlib.PurePath") else value
        kind = type(value)
        if is_scratch(value):
            return "scratch"
        if redact.is_hidden(name, value) or (kind is str and value in self._hidden):
            self.secrets.update(redact.secrets_in(value, "secret"))
            is_key = kind is str and value in self._keys
            if redact.is_left_out(name, redact.SecretText(value) if is_key else value):
                return redact.MASK
        if kind is str and _is_made_up(name, value) and self._is_in_library():
            return self._without_id()
        if (
            kind is str and type(name) is str and name in ("ref", "schema_ref")
        ):  # Pydantic adds a class's address.
            value = re.sub(r":\d{9,}", "", value)
        if kind is str and "://" in value:
            self.secrets.update(redact.secrets_in(value))
            value = redact.without_secrets(value)
        if kind is str and self._long_keys and len(value) < 1024:  # As in "Token " + key.
            value = re.sub(self._long_keys, redact.MASK, value)
        if may_be_path and ((kind is str and len(value) < 1024) or (kind is int and value < 1e9)):
            is_output = type(name) is str and OF_OUTPUT(name)
            (self.outputs[str(name)] if is_output else self.texts).add(str(value))
        if kind in SCALARS:
            if kind is str:  # A database's address may hold a path too.
                value = self.project.portable(value).replace(
                    f":///{self.project.root}/", ":<project>/"
                )
            return checksum(value) if kind is bytes else hex(value) if kind is int else ascii(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, f"cycle {len(self.holders)}"
            self.holders.append(value)
            content = self._describe(value, name) if len(self.holders) < 80 else self.origin(True)
            self._seen[id(value)] = self.holders.pop(), digest(content)
        return self._seen[id(value)][1]

    def _is_in_library(self) -> bool:
        """Whether the nearest object that holds the present value is a library's."""
        objects = (held for held in self.holders[::-1] if type(held) not in (dict, list, tuple))
        return any(not self.is_record(held) for held in islice(objects, 1))

    def _without_id(self) -> str:
        """An id that a library drew for its object does not count. In case it was given, its origin does."""
        if (outermost := id(self.holders[0])) not in self._origins:
            self._origins[outermost] = digest(self.origin(is_needed=False))
        return self._origins[outermost]

    def items(self, mapping: Mapping[Any, Any]) -> list[Any]:
        return [[self.value(k, "", False), self.value(v, k)] for k, v in list(mapping.items())]

    def is_record(self, value: Any) -> bool:
        """Whether each of its attributes is the user's to set."""
        is_own = self.project.owns(type(value).__module__) and not isinstance(value, type)
        return is_own or is_a(value, "argparse.Namespace", "types.SimpleNamespace")

    def _describe(self, value: Any, name: object) -> Any:
        kind, names = type(value), _lineage(value)
        if hasattr(kind, "__fingerprint__"):
            return self.value(value.__fingerprint__())
        if kind in (set, frozenset):
            ordered = sorted(value, key=lambda item: getattr(item, "__name__", ""))
            return ["set", *sorted(self.value(item, "", False) for item in ordered)]
        if kind in (list, tuple, dict, types.MappingProxyType) or names[0] == "builtins.frozendict":
            items = value if kind in (list, tuple) else [*value, *value.values()]
            if len(items) > 2000 and set(map(type, items)) <= SCALARS:
                return checksum(ascii(value).replace(self.project.root + "/", "").encode())
            return [kind.__name__, *map(self.value, value)] if items is value else self.items(value)
        if issubclass(kind, CODE):
            return self.code(value)
        if parts := next((_PARTS[own] for own in names if own in _PARTS), None):
            own = [v for k, v in vars(value).items() if k[0] != "_"] if "enum.Enum" in names else []
            return self.value([*(getattr(value, part) for part in parts.split()), *own])
        if typing.get_origin(value):
            return self.value([typing.get_origin(value), typing.get_args(value)])
        if is_a(value, "pydantic.FieldInfo", "dataclasses.Field"):  # Their types count elsewhere.
            said = {k: v for k, v in attributes(value).items() if k[0] != "_"}
            said = {k: v for k, v in said.items() if v is not None and v is not dataclasses.MISSING}
            keys = sorted(said.keys() - {"annotation", "type"})
            return [[ascii(k), self.value(said[k], name if k == "default" else k)] for k in keys]
        if names[0].startswith(OURSELVES):  # Only what the user has put in it counts.
            held = attributes(value) | dict(getattr(value, "given", {}))
            return [self.value(v) for k, v in held.items() if callable(v) or (k in _GIVEN and v)]
        if self.is_record(value):
            is_native = inspect.getattr_static(kind, "__new__") is not object.__new__
            native = self._reduced(value) if is_native else None
            return [self.value(kind), native, self.members(self._fields(value, names))]
        self.packages.add(names[0].partition(".")[0])
        if names[0] in _READERS and getattr(value, "mode", "") in ("r", "rb"):
            return self.value(value.name)
        shared = [getattr(sys.modules.get(m), "random", None) for m in ("random", "numpy.random")]
        is_inert = any(value is getattr(draw, "__self__", None) for draw in shared)
        if is_a(value, *_FILLED) and len(self.holders) == 1:
            return self.origin(is_needed=False)
        if is_a(value, "queue.Queue") and all(map(self.is_record, self.holders[:-1])):
            return sorted(map(self.value, list(value.queue)))  # Such as a pool of models.
        if is_inert or _INERT.fullmatch(names[0]):
            return "inert"
        return [kind.__name__, self._state(value)]

    def _fields(self, value: Any, lineage: list[str]) -> dict[str, Any]:
        """The `attributes` of the user's object, and the rest if the project sets or reads that."""
        found, held = attributes(value), getattr(value, "__dict__", {})
        for name in sorted(held.keys() - found.keys()):  # Of a cached property.
            is_set = self._spelled(rf"(?<!self)\.{name}(\.\w+|\[[^]]*\])* *=[^=]")
            if is_set or name in set_by_methods(value.__class__):
                found[name] = held[name]
        if "pydantic.BaseModel" in lineage and self._spelled("exclude_unset|fields_set"):
            found["model_fields_set"] = sorted(value.model_fields_set)
        return found

    def _state(self, value: Any) -> Any:
        """What counts of a library's object."""
        if is_a(value, "torch.Tensor") and str(value.layout) == "torch.strided":
            flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return [str(value.dtype), list(value.shape), checksum(flat.numpy())]
        if _lineage(value)[0] in ("numpy.ndarray", "numpy.memmap") and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, checksum(value.ravel().view("uint8"))]
        state = attributes(value)
        if is_a(value, "jinja2.FileSystemLoader"):  # Its reads are seen, or are in the cache below.
            return [value.encoding, *(self.value(at, may_be_path=False) for at in value.searchpath)]
        if is_a(value, "jinja2.Environment"):
            self.texts.update(str(template.filename) for template in (value.cache or {}).values())
        urls = [str(v) for k, v in state.items() if _ADDRESS.fullmatch(str(k)) and _IS_URL(str(v))]
        if urls and ("Client" in str(_lineage(value)) or _is_live(value)):
            return self.value([urls, {k: v for k, v in _settings(value).items() if is_plain(v)}])
        if is_a(value, "_contextvars.ContextVar"):
            return [self.value(value.get(None)), self.origin(is_needed=False)]
        if is_a(value, "polars.Expr") and "python_udf" in str(value):
            return self.origin(is_needed=True)  # Its pickle has line numbers.
        if is_a(value, "polars.LazyFrame"):  # Its pickle hides the files that it will read.
            return [self._reduced(value), self.origin(is_needed=False)]
        if _is_live(value):
            return [self.items(_settings(value)), self.origin(is_needed=False)]
        return self._reduced(value)

    def _reduced(self, value: Any) -> Any:
        """What a pickle of an object would hold."""
        if is_a(
            value, "pydantic.BaseModel"
        ):  # LlamaIndex's pickling deletes fields from the object.
            state = attributes(value)
            private = state.pop("__pydantic_private__", None) or {}
            return [self.items(_lasting(state)), self.items(_lasting(private))]
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # It has native state that cannot be read.
            state = attributes(value)
            return [self.items(_lasting(state)), self.origin(is_needed=not state)]
        parts = [reduced] if isinstance(reduced, str) else reduced[1:5]
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
        filled = getattr(value, "__dict__", {}).keys() - attributes(value).keys()
        return self.value(
            [_lasting(part, filled) if type(part) is dict else part for part in parts]
        )


def _is_made_up(name: object, text: str) -> bool:
    """Whether it is a random id, as LangChain, LlamaIndex, Instructor and DSPy give their objects."""
    if type(name) is not str or name not in ("id", "id_", "cache_scope", "stage"):
        return False
    return bool(re.fullmatch(r"(\w+_)?([0-9a-f]{16}|[0-9a-f-]{32,36})", text))


def _lineage(value: Any) -> list[str]:
    return [f"{str(k.__module__).partition('.')[0]}.{k.__name__}" for k in type(value).__mro__]


def is_a(value: Any, *names: str) -> bool:
    return type(value) not in SCALARS and any(name in names for name in _lineage(value))


def attributes(value: Any) -> dict[str, Any]:
    """An object's slots and attributes, without those that a cached property has filled."""
    found, members = {}, {k: v for kind in type(value).__mro__[::-1] for k, v in vars(kind).items()}
    for name, slot in members.items() if "__slots__" in members else ():
        if isinstance(slot, types.MemberDescriptorType) and name != "__pydantic_fields_set__":
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return {k: v for k, v in found.items() if "cached_" not in type(members.get(k)).__name__}


@lru_cache
def set_by_methods(kind: type) -> set[str]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    methods = (member for member in members if isinstance(member, types.FunctionType))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return {step.argval for step in steps if step.opname == "STORE_ATTR"}


def is_scratch(value: Any) -> bool:
    """Whether it is a new temporary folder in which the script has put nothing for the step."""
    if not isinstance(value, str | PurePath | tempfile.TemporaryDirectory):
        return False
    path = value.name if isinstance(value, tempfile.TemporaryDirectory) else str(value)
    folder, _, name = path.rpartition("/")
    is_new = folder == tempfile.gettempdir() and _MADE_UP(name)
    return bool(is_new and os.path.isdir(path) and not os.listdir(path))


def is_lazy_import(value: Any) -> bool:
    """Whether it is what `lazy import` binds, from Python 3.15 on, until the name is first used."""
    return type(value) is getattr(types, "LazyImportType", None)


def resolved(value: Any) -> Any:
    """What a lazy import stands for. One that fails does so again where the step uses it."""
    try:
        return value.resolve() if is_lazy_import(value) else value
    except ImportError:
        return repr(value)


def look_up(chain: Sequence[str], names: Mapping[str, Any]) -> Any:
    """The value of a name and its attributes, or None."""
    start = resolved(names.get(chain[0])) if chain else None
    return reduce(lambda value, name: resolved(attributes(value).get(name)), chain[1:], start)


def is_plain(value: Any, depth: int = 5) -> bool:
    """Whether it is made only of text, numbers, code and built-in containers."""
    if type(value) in (list, tuple, set, frozenset, dict) and depth:
        items = value.values() if type(value) is dict else value
        return all(is_plain(item, depth - 1) for item in items)
    return type(value) in SCALARS or isinstance(value, CODE) or is_a(value, "enum.Enum")


def _lasting(state: Mapping[Any, Any], filled: Collection[str] = ()) -> dict[Any, Any]:
    """The state of a library's object without what using the object changes."""
    kept = {k: v for k, v in state.items() if not (k in filled or _PASSING.fullmatch(str(k)))}
    if is_a(kept.get("_tokenizer"), "tokenizers.Tokenizer") and "init_kwargs" in kept:
        core = json.loads(kept["_tokenizer"].to_str())  # Transformers sets two parts for each call.
        kept["_tokenizer"] = digest(core | {"padding": None, "truncation": None})
    return kept


def _is_live(value: Any, depth: int = 5) -> bool:
    """Whether it holds a lock or a connection, and so has state that changes as it is used."""
    if type(value) in SCALARS or isinstance(value, CODE) or is_a(value, "torch.Module"):
        return False
    if not depth or _INERT.fullmatch(_lineage(value)[0]):
        return bool(re.match(rf"({_CONNECTIONS})\.", _lineage(value)[0]))
    held = attributes(value)
    held.update(dict.items(value) if isinstance(value, dict) and dict.__len__(value) < 10 else ())
    return any(_is_live(item, depth - 1) for name, item in held.items() if "cache" not in str(name))


def _settings(value: Any) -> dict[str, Any]:
    """The attributes of a live object that hold code, or are named like its constructor's options."""
    names = {"headers", "params", *getattr(type(value), "__pydantic_fields__", ())}
    for kind in type(value).__mro__:
        if code := getattr(inspect.unwrap(vars(kind).get("__init__", len)), "__code__", None):
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1])
    return {
        name: _lasting(item) if isinstance(item, Mapping) else item
        for name, item in sorted(_lasting(attributes(value)).items())
        if item is not None and (name.lstrip("_") in names or isinstance(item, CODE))
    }

"""What counts of a library's object. No library is imported to find out."""

import functools
import json
import re
import sys
import types
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from prefect_chunks.storage.checksums import checksum

SCALARS = {type(None), bool, int, float, complex, str, bytes}
_CODE = (types.FunctionType, type)
_CONNECTIONS = {"_thread", "threading", "asyncio", "_asyncio", "socket", "ssl", "grpc"}
# Objects that coordinate, pace or report, and so cannot shape a row.
_INERT = _CONNECTIONS | {"logging", "queue", "_queue", "concurrent", "multiprocessing", "weakref"}
_INERT |= {"_contextvars", "tqdm", "rich", "loguru", "structlog", "filelock", "tempfile"}
_INERT |= {"aiolimiter", "pyrate_limiter", "ratelimit", "limits", "prometheus_client"}
# Attributes in which libraries keep what use changes, or how they connect.
_PASSING = re.compile(
    r"(?i)_*(\w+_)?(cache|cached_\w+|cookies|timeout|retries|pool|auth|credentials|call_count"
    r"|warnings|uptodate|stop_words_id|user.agent|accept-encoding)|_module|_debug_info"
)


def package_of(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _lineage(kind: type) -> set[str]:
    return {f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__}


def is_a(value: Any, *names: str) -> bool:
    """`isinstance`, for classes named like "package.Class"."""
    kind: Any = type(value)
    return not _lineage(kind).isdisjoint(names)


def attributes(value: Any) -> dict[str, Any]:
    found = {}
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType) and name != "__pydantic_fields_set__":
                with suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    return found


def lasting(value: Any, state: dict[Any, Any], is_library: bool = True) -> dict[Any, Any]:
    """An object's state without what using the object changes."""
    state = {
        name: item
        for name, item in state.items()
        if "cached" not in type(getattr(type(value), str(name), None)).__name__.lower()
        if not (is_library and _PASSING.fullmatch(str(name)))
    }
    if is_a(state.get("_tokenizer"), "tokenizers.Tokenizer") and "init_kwargs" in state:
        # Transformers sets these two anew for each call.
        core = json.loads(state["_tokenizer"].to_str()) | {"padding": None, "truncation": None}
        state["_tokenizer"] = json.dumps(core).encode()
    return state


def is_inert(value: Any) -> bool:
    shared = (getattr(sys.modules.get(name), "random", None) for name in ("random", "numpy.random"))
    is_stream = is_a(value, "_io._IOBase", "os._Environ") and not hasattr(value, "getvalue")
    is_shared = any(value is getattr(function, "__self__", None) for function in shared)
    return is_stream or is_shared or value is sys.stdout or package_of(value) in _INERT


def array_content(value: Any) -> Any:
    """What stands for an array, a tensor or a table, wherever and however it is laid out."""
    if is_a(value, "torch.Tensor"):
        with suppress(RuntimeError, TypeError):  # A sparse or quantized one is pickled instead.
            flat = value.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8)
            return [str(value.dtype), list(value.shape), checksum(flat.numpy())]
    if is_a(value, "numpy.ndarray") and not value.dtype.hasobject and not hasattr(value, "mask"):
        flat = sys.modules["numpy"].ascontiguousarray(value).reshape(-1).view("uint8")
        return [str(value.dtype), value.shape, checksum(flat)]
    if is_a(value, "pandas.DataFrame", "polars.DataFrame", "pyarrow.Table", "datasets.Dataset"):
        from prefect_chunks.sources.records import Columns
        from prefect_chunks.storage.columns.tables import as_table

        with suppress(ValueError):
            if (table := as_table(value)) is not None:
                index = ascii(list(getattr(value, "index", [])))
                return [Columns(table, str).key().hex(), checksum(index.encode())]
    return None


def databases(connection: Any) -> list[Any]:
    cursor = connection.cursor()
    cursor.row_factory = None
    return list(cursor.execute("pragma database_list"))


def is_live(value: Any, depth: int = 5) -> bool:
    """Whether it holds a lock or a connection, and so has state that changes as it is used."""
    if package_of(value) in _CONNECTIONS:
        return True
    if not depth or type(value) in SCALARS or package_of(value) in _INERT:
        return False
    if isinstance(value, (*_CODE, types.ModuleType)) or is_a(value, "torch.Module"):
        return False
    held = attributes(value) | (dict(islice(value.items(), 9)) if isinstance(value, dict) else {})
    return any(is_live(item, depth - 1) for k, item in held.items() if "cache" not in str(k))


def address(value: Any) -> str:
    """The URL that a client talks to. Empty for any other object."""
    for name, item in attributes(value).items():
        if re.fullmatch("_?(base_url|api_base|endpoint|endpoint_url|url|host)", str(name)):
            is_client = any("Client" in kind.__name__ for kind in type(value).__mro__)
            if "://" in str(item) and (is_client or is_live(value)):
                return str(item)
    return ""


def settings(value: Any, only_plain: bool) -> dict[str, Any]:
    """The attributes of a live object that hold code, or are named like its constructor's options."""
    names = {"headers", "params", *getattr(type(value), "__pydantic_fields__", ())}
    for kind in type(value).__mro__:
        if code := getattr(sys.modules["inspect"].unwrap(kind.__init__), "__code__", None):  # type: ignore[misc]
            names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + 1])
    found = {}
    for name, item in sorted(lasting(value, attributes(value)).items()):
        item = lasting(None, dict(item)) if isinstance(item, Mapping) else item
        is_option = name.lstrip("_") in names - {"version"} or isinstance(item, _CODE)
        if is_option and item is not None and (is_plain(item) or not only_plain):
            found[name] = item
    return found


def is_plain(value: Any, depth: int = 5) -> bool:
    """Whether it is made only of text, numbers, code and built-in containers."""
    if type(value) in (list, tuple, set, frozenset, dict) and depth:
        items = value.values() if type(value) is dict else value
        return all(is_plain(item, depth - 1) for item in items)
    return type(value) in SCALARS or isinstance(value, _CODE) or is_a(value, "enum.Enum")

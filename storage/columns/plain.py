"""Any value as the built-in type, or NumPy array, that holds the same data.

A conversion is chosen by the classes that a value derives from, never by the names of its methods:
`detach` reads a tensor, but closes a socket.
"""

import dataclasses
import datetime as dt
import enum
import io
import os
import uuid
from collections import UserString
from collections.abc import Callable, Mapping, MappingView, Sequence
from decimal import Decimal
from functools import lru_cache
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

PLAIN = {str, bytes, bool, int, float, Decimal, dict, list, np.ndarray}
PLAIN |= {dt.date, dt.time, dt.datetime, dt.timedelta}
_BY_BASE: list[tuple[Any, Callable[[Any], Any]]] = [
    (uuid.UUID | UserString, str),
    (os.PathLike, os.fsdecode),
    (np.ma.MaskedArray, methodcaller("tolist")),
    (str, str.__str__),
    (int, int),
    (float, float),
    (Decimal, Decimal),
    (dt.date, lambda day: dt.date(day.year, day.month, day.day)),
    (bytes | bytearray | memoryview, bytes),
    (SimpleNamespace, lambda value: dict(vars(value))),
    (msgspec.Struct, msgspec.structs.asdict),
    (Mapping, dict),
    (Sequence | MappingView, list),
]
_KNOWN_BY_TEXT = {
    f"{package}.{name}"
    for package, names in {
        "pydantic": "AnyUrl _BaseUrl _BaseMultiHostUrl NameEmail Color",
        "pydantic_core": "Url MultiHostUrl",
        "pydantic_extra_types": "Color",
        "ipaddress": "IPv4Address IPv6Address IPv4Network IPv6Network",
        "zoneinfo": "ZoneInfo",
        "httpx": "URL",
        "yarl": "URL",
    }.items()
    for name in names.split()
}


def bases_of(kind: type) -> set[str]:
    """A class and its bases, each as `package.Name`, to recognise it without importing that."""
    return {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}


def plain(value: Any) -> Any:
    """Raises `TypeError` if there is no such type."""
    kind: Any = type(value)
    return value if value is None or kind in PLAIN else _converter(kind)(value)


@lru_cache(maxsize=256)  # Choosing takes ten times as long as most conversions.
def _converter(kind: Any) -> Callable[[Any], Any]:
    if issubclass(kind, enum.Enum):
        return lambda member: plain(member.value)
    if issubclass(kind, np.datetime64 | np.timedelta64):
        return _from_numpy_time
    if issubclass(kind, np.bool_ | np.integer | np.floating | np.character):
        return _refuse if kind is np.longdouble else methodcaller("item")
    bases = bases_of(kind)
    if bases & {"pandas.NAType", "pandas.NaTType"}:
        return lambda _: None
    if issubclass(kind, dt.datetime | dt.timedelta):
        return lambda value: value
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda value: {name: getattr(value, name) for name in names}
    if "pydantic.BaseModel" in bases:  # A root model dumps as its one value. Version 1 has no dump.
        return (lambda model: plain(model.model_dump())) if hasattr(kind, "model_dump") else dict
    if (issubclass(kind, tuple) and hasattr(kind, "_fields")) or "sqlalchemy.Row" in bases:
        return lambda value: dict(zip(value._fields, value, strict=True))
    if "torch.Tensor" in bases:
        return _from_tensor
    if "PIL.Image" in bases:
        return _from_image
    if bases & _KNOWN_BY_TEXT:
        return str
    for base, convert in _BY_BASE:
        if issubclass(kind, base):
            return convert
    is_array = hasattr(kind, "__array__") and not issubclass(kind, np.generic)
    if is_array:
        return np.asarray
    return _refuse


def _from_numpy_time(value: Any) -> Any:
    coarse = np.datetime_data(value.dtype)[0] in ("h", "m")  # Units that Arrow lacks.
    return pa.array(np.array([value], f"{value.dtype.kind}8[s]" if coarse else None))[0].as_py()


def _from_tensor(value: Any) -> Any:
    """NumPy has no bfloat16, which float32 holds exactly."""
    tensor = value.detach().cpu()
    return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy()


def _from_image(image: Any) -> dict[str, Any]:
    encoded = io.BytesIO()
    image.save(encoded, "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF")
    return {"bytes": encoded.getvalue(), "path": None}


def _refuse(value: Any) -> Any:
    raise TypeError(f"it holds a {type(value).__name__}; use text, numbers, bytes, lists or dicts")

"""Any value as the built-in type, or NumPy array, that holds the same data."""

import dataclasses
import datetime as dt
import enum
import io
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa

PLAIN = {str, bytes, bool, int, float, Decimal, dict, list, np.ndarray}
PLAIN |= {dt.date, dt.time, dt.datetime, dt.timedelta}
_BY_BASE: list[tuple[Any, Callable[[Any], Any]]] = [
    (uuid.UUID | os.PathLike, str),
    (np.ma.MaskedArray, methodcaller("tolist")),
    (str, str.__str__),
    (int, int),
    (float, float),
    (bytes | bytearray | memoryview, bytes),
    (Mapping, dict),
    (Sequence, list),
]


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
    if kind.__name__ in ("NAType", "NaTType"):
        return lambda _: None
    if issubclass(kind, dt.datetime | dt.timedelta):
        return lambda value: value
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return lambda value: {name: getattr(value, name) for name in names}
    for method in ("model_dump", "_asdict"):
        if hasattr(kind, method):
            return methodcaller(method)
    if hasattr(kind, "detach"):
        return _from_tensor
    if kind.__module__.startswith("PIL."):
        return _from_image
    for base, convert in _BY_BASE:
        if issubclass(kind, base):
            return convert
    is_array = hasattr(kind, "__array__") and not issubclass(kind, np.generic)
    return np.asarray if is_array else _refuse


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

"""The options of common libraries, read as they are now, however the script came to set them.

Only those that differ from their defaults are given, so it does not matter whether a library is loaded.
"""

import contextvars
import importlib
import re
import sys
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

Values = dict[str, Any]
_OF_DECIMAL = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_ON_TORCH = {"transformers", "sentence_transformers", "timm", "diffusers", "torchvision"}


class _Library(NamedTuple):
    get: Callable[[Any], Values]
    set: Callable[[Any, str, Any], Any]
    defaults: Values | None = {}  # noqa: RUF012
    """Of the options that all threads share. A new thread has the defaults of the others.

    None if `get` gives only those that differ.
    """


def _of_pandas(pandas: Any) -> Values:
    text = pandas.describe_option(_print_desc=False)
    found = re.findall(r"(?ms)^([\w.]+) .*?\[default: (.*?)\] \[currently: (.*?)\]$", text)
    return {name: pandas.get_option(name) for name, default, now in found if now != default}


def _of_torch(torch: Any) -> Values:
    casts = {
        d: torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
    }
    return casts | {
        "default_dtype": torch.get_default_dtype(),
        "default_device": str(torch.get_default_device()),
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "grad_enabled": torch.is_grad_enabled(),
    }


def _set_in_torch(torch: Any, name: str, value: Any) -> None:
    if name in ("cpu", "cuda"):
        torch.set_autocast_enabled(name, True)
        torch.set_autocast_dtype(name, value)
    else:
        getattr(torch, f"set_{name}")(value)


def _set_in_numpy(numpy: Any, name: str, value: Any) -> None:
    (numpy.seterr if name in numpy.geterr() else numpy.set_printoptions)(**{name: value})


_LIBRARIES = {
    "decimal": _Library(
        lambda decimal: {name: getattr(decimal.getcontext(), name) for name in _OF_DECIMAL},
        lambda decimal, name, value: setattr(decimal.getcontext(), name, value),
    ),
    "numpy": _Library(lambda numpy: numpy.get_printoptions() | numpy.geterr(), _set_in_numpy),
    "pandas": _Library(
        _of_pandas, lambda pandas, name, value: pandas.set_option(name, value), None
    ),
    "sklearn": _Library(
        lambda sklearn: sklearn.get_config(),
        lambda sklearn, name, value: sklearn.set_config(**{name: value}),
    ),
    "torch": _Library(
        _of_torch,
        _set_in_torch,
        {"default_dtype": "torch.float32", "float32_matmul_precision": "highest"},
    ),
}
_COVERED = re.compile(
    r"set_(option|printoptions|config|default_d|grad_|float32_)|seterr|\.options\.|[gs]etcontext"
).search


def changed_options(packages: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    """The package, name and value of each."""
    used = {*packages, *(["torch"] if _ON_TORCH.intersection(packages) else [])}
    for package in sorted(used & _LIBRARIES.keys() & sys.modules.keys()):
        library, module = _LIBRARIES[package], sys.modules[package]
        defaults = {}
        if library.defaults is not None:
            with ThreadPoolExecutor(1) as thread:
                fresh = thread.submit(contextvars.Context().run, library.get, module).result()
            defaults = fresh | library.defaults
        for name, value in library.get(module).items():
            if name not in defaults or str(value) != str(defaults[name]):
                yield package, name, value


def set_option(package: str, name: str, value: Any) -> None:
    """For the calling thread, where the library keeps its options by thread."""
    _LIBRARIES[package].set(importlib.import_module(package), name, value)


def is_covered(package: str, subject: str) -> bool:
    """Whether a statement sets one of these options."""
    return package in _LIBRARIES and bool(_COVERED(subject))

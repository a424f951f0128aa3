"""What the user has declared in a class, apart from what libraries have generated from that."""

import annotationlib
import enum
import inspect
import re
from collections.abc import Iterator
from typing import Any

from prefect_chunks.engine.fingerprint.state import CLOCKS
from prefect_chunks.engine.fingerprint.syntax import Names, lines_of

# The members of a class that were typed. What libraries generate differs between their releases.
_DECLARED = re.compile(
    r"__(dataclass_fields|pydantic_(fields|config|generic_metadata)|private_attributes|attrs_attrs"
    r"|required_keys|orig_bases)__|(?!_abc_|_is_protocol|_.*_$).*"
)
_OF_PYTHON = re.compile(r"__(module|qualname|doc|firstlineno|pydantic_\w+)__|_[^_].*").fullmatch
_VARYING = {*CLOCKS.split("|"), "uuid1", "uuid4"}
_OF_STRUCT = ("tag", "tag_field", "array_like", "omit_defaults", "forbid_unknown_fields")


def members(kind: type) -> dict[str, Any]:
    own, is_mapped = sorted(vars(kind).items()), is_orm_model(kind)
    return {
        name: member
        for name, member in own
        if name != "__annotate_func__"
        and (_DECLARED.fullmatch(name) or is_typed(member) or _is_note(name, member))
        if not inspect.ismemberdescriptor(member)
        if not (is_mapped and "sqlalchemy" in type(member).__module__)
    }


def _is_note(name: str, member: Any) -> bool:
    """Whether it is such as `__version__ = "2"`."""
    return type(member) in (str, int) and not _OF_PYTHON(name)


def is_orm_model(kind: type) -> bool:
    return any(name.startswith("_sa_") for name in vars(kind))  # SQLAlchemy's mark.


def docstring(kind: type) -> list[str] | str:
    """Its lines. A dataclass without one gets its signature, or a descriptor, which do not count."""
    doc = vars(kind).get("__doc__")
    return lines_of(doc) if isinstance(doc, str) and not doc.startswith(kind.__name__ + "(") else ""


def options(kind: Any) -> list[Any]:
    """What was declared but shows in no member or annotation."""
    own, is_local = vars(kind), "<locals>" in kind.__qualname__
    found = [field.annotation for field in own.get("__pydantic_fields__", {}).values() if is_local]
    found += [list(kind.__members__)] if isinstance(kind, enum.EnumType) else []  # Their order.
    if "__dataclass_params__" in own:
        found += [method for method in ("__repr__", "__eq__") if method not in own]
    if struct := getattr(kind, "__struct_config__", None):  # Of msgspec.
        found += [kind.__struct_encode_fields__, kind.__struct_defaults__]
        found += [getattr(struct, name) for name in _OF_STRUCT]
    return found


def variables(kind: type) -> Iterator[str]:
    """The environment variables that a class of pydantic-settings reads."""
    config, fields = (vars(kind).get(name, {}) for name in ("model_config", "__pydantic_fields__"))
    for name, field in fields.items() if "env_prefix" in config else ():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias or name])
        yield from (config["env_prefix"] + name, *map(str, aliases))


def varying_fields(kind: type) -> Iterator[str]:
    own = vars(kind)
    for name, field in own.get("__dataclass_fields__", own.get("__pydantic_fields__", {})).items():
        make = field.default_factory
        names = getattr(getattr(make, "__code__", None), "co_names", ())
        if not _VARYING.isdisjoint([getattr(make, "__name__", ""), *names]):
            yield name


def is_typed(member: Any) -> bool:
    """Whether it is a method that the user wrote, and not one that a library generated."""
    code = getattr(inspect.unwrap(member), "__code__", None) if callable(member) else None
    return bool(code and not re.search("__create_fn|^<attrs", code.co_filename + code.co_qualname))


def declared_types(owner: Any) -> Names:
    """Annotations, in which a name that is imported only for type checkers is a forward reference."""
    return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)


def quoted(annotation: Any) -> Iterator[str]:
    """The forward references in a type."""
    if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
        yield from (text, text if "Literal" in text else re.sub("['\"]", "", text))
    elif "Literal" not in type(annotation).__name__ and not isinstance(annotation, type):
        for argument in getattr(annotation, "__args__", ()):
            yield from quoted(argument)

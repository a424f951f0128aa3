"""The flow's parameters: their declaration for the UI, and what Prefect is told of their values."""

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sized
from typing import Annotated, Any, get_args, get_origin

import numpy as np
from prefect.blocks.core import Block
from pydantic import Field

from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.engine.steps import definition
from prefect_chunks.flows.credentials import is_block_name
from prefect_chunks.sources.listing import paths_of
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.redact import MASK, redact, secrets_in

_Source = Annotated[str, Field(title="One")] | Annotated[list[str], Field(title="Several")]
_EVERYDAY = (
    "limit",
    "fn_kwargs",
    "budget",
    "concurrency",
    "rate_limit",
    "retries",
    "max_errors",
    "append",
    "refresh",
    "force",
)
# These go with the function's code or with the job's storage, and one run has no use for another
# value. A deployment can still set them.
_NOT_IN_FORM = (
    "batch_format",
    "input_columns",
    "with_indices",
    "depends_on",
    "features",
    "checkpoints",
    "keep_checkpoints",
    "keep_versions",
    "keep_results",
)
_MOST_PATHS_SHOWN = 3
_LOGIN_METHODS = ("anon", "google_default", "cloud")  # What gcsfs takes as a `token`.


def signature() -> inspect.Signature:
    """The three essentials as text, then every option, in the order of the UI's form."""
    kind, defaults = inspect.Parameter, Options()
    essentials = [
        kind(name, kind.POSITIONAL_OR_KEYWORD, annotation=_Source if name == "source" else str)
        for name in ESSENTIALS
    ]
    types = {option.name: option.type for option in dataclasses.fields(Options)}
    options = [
        kind(name, kind.KEYWORD_ONLY, default=getattr(defaults, name), annotation=types[name])
        for name in dict.fromkeys([*_EVERYDAY, *types])
        if name in types
    ]
    return inspect.Signature([*essentials, *options])


def form() -> inspect.Signature:
    """The form's fields. Each `X | None` is a plain field, since the UI would show two tabs."""

    def plain(parameter: inspect.Parameter) -> inspect.Parameter:
        if parameter.default is not None:
            return parameter
        # A factory keeps the default out of the schema, and only then does the server accept null.
        empty = Field(default_factory=type(None))
        kind = Annotated[get_args(parameter.annotation)[0], empty]  # type: ignore[valid-type]
        return parameter.replace(default=empty, annotation=kind)

    every = signature().parameters.values()
    return inspect.Signature([plain(p) for p in every if p.name not in _NOT_IN_FORM])


def describe_parameters() -> str:
    """The section of a docstring from which Prefect takes the form's descriptions."""
    helps = ESSENTIALS | {
        f.name: f.metadata["help"] + " Write a JSON object." * (get_origin(f.type) is dict)
        for f in dataclasses.fields(Options)
    }
    return "Args:\n" + "".join(f"    {name}: {text}\n" for name, text in helps.items())


def summarise(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters that are small and hold neither rows nor secrets, to stand for the real ones."""
    options = {
        name: value for name, value in arguments.items() if name not in ("source", "transform")
    }
    return {name: _option(name, value) for name, value in options.items()} | {
        "source": _source(arguments["source"]),
        "transform": name_of(arguments["transform"]),
    }


def _option(name: str, value: Any) -> Any:
    if name in ("fn_kwargs", "features", "read_options") or name.endswith("storage_options"):
        return dict.fromkeys(map(str, getattr(value, "names", None) or value or ()), MASK)
    if name in ("remove_columns", "input_columns", "depends_on"):
        items = [value] if isinstance(value, str | os.PathLike) else value or ()
        return [redact(str(item)) for item in items]
    if name.endswith("credentials") and value and not is_block_name(value):
        return MASK  # The run refuses it.
    if isinstance(value, str | os.PathLike) or (name == "version" and value is not None):
        return redact(os.fspath(value) if isinstance(value, os.PathLike) else str(value))
    return value.item() if isinstance(value, np.generic) else value


def _source(source: Any) -> str:
    if paths := paths_of(source):
        more = len(paths) - _MOST_PATHS_SHOWN
        shown = [redact(os.fspath(path)) for path in paths[:_MOST_PATHS_SHOWN]]
        return ", ".join(shown) + f" and {more:,} more" * (more > 0)
    if isinstance(source, range):
        return repr(source)
    unit = "splits" if isinstance(source, Mapping) else "rows"
    count = f" of {len(source):,} {unit}" if isinstance(source, Sized) else ""
    return f"{type(source).__name__}{count}, in memory"


def name_of(transform: Any) -> str:
    if isinstance(transform, list | tuple):
        return " then ".join(map(name_of, transform))
    if transform is None or isinstance(transform, str):
        return transform or "none"
    return definition.name_of(transform)


def refuse_literal_secrets(parameters: Mapping[str, Any]) -> None:
    """A deployment's parameters are stored and shown in clear, so they may only name secrets."""
    for name, value in parameters.items():
        if _holds_keys(name, value) or any(secrets_in(_literal(value))):
            raise UsageError(
                f"The parameter {name!r} holds a secret, which Prefect stores and shows in clear for "
                "a deployment. Save storage keys in an AwsCredentials, MinIOCredentials or Secret "
                "block and pass credentials='aws-credentials/NAME'. For the transform, read the "
                "secret from the environment, or save it in a Secret block and give fn_kwargs the "
                'value {"$ref": {"block_document_slug": "secret/NAME"}}.'
            )


def _holds_keys(name: str, value: Any) -> bool:
    """Whether a parameter has storage keys, however little they look like secrets."""
    if name.endswith("storage_options") and value:
        given = (value.get(key) for key in ("key", "token"))
        return any(isinstance(text, str) and text not in _LOGIN_METHODS for text in given)
    return name.endswith("credentials") and bool(value) and not is_block_name(value)


def _literal(value: Any) -> Any:
    """The value without its blocks and references to blocks."""
    if isinstance(value, Mapping):
        return {} if "$ref" in value else {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return None if isinstance(value, Block) else value

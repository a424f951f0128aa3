"""The public flow, which also serves and deploys itself from an installed package."""

import inspect
import os
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Self

import httpx
from prefect.blocks.core import Block, BlockNotSavedError
from prefect.settings import get_current_settings
from prefect.types.entrypoint import EntrypointType
from pydantic import ValidationError

from prefect_chunks.deployments.fresh import require_same_when_imported
from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.engine.steps.definition import Step, resolve
from prefect_chunks.flows.flow import ChunksFlow, flow_settings
from prefect_chunks.flows.parameters import form, refuse_literal_secrets, signature
from prefect_chunks.sources.listing import is_paths
from prefect_chunks.storage.columns.features import as_json
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.redact import redact

_SERVER = "PREFECT_CHUNKS_SERVING_PID"


class DeployableFlow(ChunksFlow):
    def serve(self, *args: Any, **kwargs: Any) -> None:
        # A run and its workers execute the serving script again, which so needs no __main__ guard.
        own = str(os.getpid())
        if os.environ.setdefault(_SERVER, own) == own:
            try:
                transform = (kwargs.get("parameters") or {}).get("transform")
                if transform and not isinstance(transform, str):
                    require_same_when_imported(transform, _import_string(transform))
                super().serve(*args, **kwargs)
            finally:
                os.environ.pop(_SERVER, None)

    def to_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return super().to_deployment(*args, **self._deployable(kwargs))

    async def ato_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return await super().ato_deployment(*args, **self._deployable(kwargs))

    def _present(self) -> Self:
        """Set what Prefect reads when it deploys this object: the public name, and the form."""
        self.__module__, self.__signature__ = "prefect_chunks", form()
        return self

    def _deployable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        self._present()
        return {
            **settings,
            "parameters": storable(settings.get("parameters") or {}),
            # By default Prefect would record this file's path, which holds on one machine only.
            "entrypoint_type": EntrypointType.MODULE_PATH,
        }


def storable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters as the JSON that a deployment keeps, or an error for those that cannot be kept."""
    try:
        signature().bind_partial(**parameters)
    except TypeError as error:
        raise UsageError(f"These are not parameters of map_chunks: {error}.") from None
    refuse_literal_secrets(parameters)
    options = Options(**{k: v for k, v in parameters.items() if k not in ESSENTIALS})
    stored = {k: v if k in ESSENTIALS else getattr(options, k) for k, v in parameters.items()}
    if "source" in stored and not is_paths(stored["source"]):
        raise UsageError("A deployment reads its source from a path or URL. Save the rows first.")
    if "transform" in stored:
        stored["transform"] = _import_string(stored["transform"])
    if "features" in stored:
        stored["features"] = as_json(options.features)
    return {name: _as_json(value, name) for name, value in stored.items()}


def _as_json(value: Any, place: str) -> Any:
    """The value with each block as a reference to it. Prefect would store the block's contents."""
    if isinstance(value, Mapping):
        return {key: _as_json(item, f"{place}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item, place) for item in value]
    if isinstance(value, Block):
        try:
            slug = value.get_block_placeholder().removeprefix("prefect.blocks.")
        except BlockNotSavedError:
            raise UsageError(f"The block in {place} has no name. Save it first.") from None
        return {"$ref": {"block_document_slug": slug.replace(".", "/", 1)}}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise UsageError(
        f"A deployment keeps its parameters as JSON, and {place} is a {type(value).__name__}. "
        "Build that object in the transform's file instead."
    )


def _import_string(transform: Any) -> str:
    if transform is None or isinstance(transform, str):
        return transform or "none"
    first = transform[0] if isinstance(transform, list | tuple) and transform else transform
    function = first.calls[0] if isinstance(first, Step) else first
    homes = [sys.modules.get(name) for name in (getattr(function, "__module__", ""), "__main__")]
    if function is not transform:  # A step or a list may be made in any module.
        homes += list(sys.modules.values())
    found = [
        (module, name)
        for module in homes
        if isinstance(module, ModuleType) and "__file__" in vars(module)
        for name, value in vars(module).items()
        if value is transform
    ]
    if not found:
        raise UsageError(
            "A deployment imports its transform, so give it a name at the top of a file, and pass "
            "it as 'module:name' or 'file.py:name'. That name may hold a list of steps."
        )
    module, name = found[0]
    home = (
        os.path.abspath(inspect.getfile(module))
        if module.__name__ == "__main__"
        else module.__name__
    )
    return f"{home}:{name}"


map_chunks = DeployableFlow(**flow_settings())._present()


def serve_job(
    name: str, parameters: Mapping[str, Any], cron: str | None, interval: float | None
) -> None:
    """`map_chunks.serve` for the command line: a mistake is one line now, not a failed run later."""
    stored = storable(parameters)
    resolve(
        stored["transform"], Options(**{k: v for k, v in stored.items() if k not in ESSENTIALS})
    )
    if interval is not None and not interval > 0:
        raise UsageError(f"--interval must be above 0 seconds, not {interval:g}.")
    advice = (
        "Start one with `prefect server start`, and set PREFECT_API_URL=http://127.0.0.1:4200/api."
    )
    if not (url := get_current_settings().api.url):
        raise UsageError(f"Serving needs a Prefect server. {advice}")
    try:
        map_chunks.serve(name=name, cron=cron, interval=interval, parameters=stored)
    except httpx.TransportError:
        raise UsageError(f"No Prefect server answers at {redact(url)}. {advice}") from None
    except ValueError as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
        raise UsageError(f"Cannot serve {name!r}: {cause.removeprefix('Value error, ')}.") from None

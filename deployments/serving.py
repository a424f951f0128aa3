"""The public flow, which also serves and deploys itself from an installed package."""

import inspect
import os
import sys
from collections.abc import Mapping
from typing import Any

from prefect.context import FlowRunContext
from prefect.types.entrypoint import EntrypointType

from prefect_chunks.engine.options import ESSENTIALS, Options
from prefect_chunks.flows.flow import ChunksFlow, flow_settings
from prefect_chunks.flows.parameters import refuse_literal_secrets, signature
from prefect_chunks.sources.listing import is_paths
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.features import as_json


class DeployableFlow(ChunksFlow):
    def serve(self, *args: Any, **kwargs: Any) -> None:
        # A run loads its transform from the script that serves it, which needs no __main__ guard.
        if FlowRunContext.get() is None:
            super().serve(*args, **kwargs)

    def to_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return super().to_deployment(*args, **self._deployable(kwargs))

    async def ato_deployment(self, *args: Any, **kwargs: Any) -> Any:
        return await super().ato_deployment(*args, **self._deployable(kwargs))

    def _deployable(self, settings: Mapping[str, Any]) -> dict[str, Any]:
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
    if "source" in stored:
        source = stored["source"]
        if not is_paths(source):
            raise UsageError(
                "A deployment reads its source from a path or URL. Save the rows first."
            )
        many = isinstance(source, list | tuple)
        stored["source"] = list(map(os.fspath, source)) if many else os.fspath(source)
    if "transform" in stored:
        stored["transform"] = _import_string(stored["transform"])
    if "output" in stored:
        stored["output"] = os.fspath(stored["output"])
    if "features" in stored:
        stored["features"] = as_json(options.features)
    return stored


def _import_string(transform: Any) -> str:
    if transform is None or isinstance(transform, str):
        return transform or "none"
    module = sys.modules.get(getattr(transform, "__module__", ""))
    name = getattr(transform, "__name__", "")
    if (
        module is None
        or getattr(module, name, None) is not transform
        or not hasattr(module, "__file__")
    ):
        raise UsageError(
            "A deployment imports its transform, so give it a name at the top of a file, and pass "
            "it as 'module:name' or 'file.py:name'. That name may hold a list of steps."
        )
    home = (
        os.path.abspath(inspect.getfile(module))
        if module.__name__ == "__main__"
        else module.__name__
    )
    return f"{home}:{name}"


map_chunks = DeployableFlow(**flow_settings())

"""`map_chunks` for a program that has not imported Prefect yet.

That import takes over a second on one core. Put off until the flow is used, it runs while a
worker starts, and a worker that imports the user's module never pays for it.
"""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any, SupportsIndex

import wrapt

from prefect_chunks.engine.collector import without_collections
from prefect_chunks.engine.options import ESSENTIALS


class StandIn(wrapt.LazyObjectProxy):  # type: ignore[type-arg]
    def __init__(self, load: Callable[[], Any]) -> None:
        super().__init__(load, interface=object)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "prefect" in sys.modules:
            return self.__wrapped__(*args, **kwargs)
        with without_collections():
            from prefect_chunks.engine.headstart import head_start

        with head_start(dict(zip(ESSENTIALS, args, strict=False)) | kwargs, scan=True):
            return self.__wrapped__(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return copy, (self.__wrapped__,)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.__reduce__()

    def __copy__(self) -> Any:
        return copy(self.__wrapped__)

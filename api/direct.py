"""`map_chunks` without Prefect."""

import sys
from typing import Any

from prefect_chunks.engine.direct import run_directly
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.porting import require_known
from prefect_chunks.engine.result import Result
from prefect_chunks.storage.folder import Url


def map_direct(source: Any, transform: Any, output: Url, **options: Any) -> Result:
    """Do the job of `map_chunks` with the same arguments, in the same folder, without a flow.

    It starts no server and shows nothing in the UI. Prefect is imported only to open a block that
    `credentials` names.
    """
    require_known(options)
    settings = Options(**options)
    may_hold_blocks = "prefect.blocks.system" in sys.modules
    if settings.credentials or settings.source_credentials or may_hold_blocks:
        from prefect_chunks.flows.credentials import with_credentials

        settings = with_credentials(settings)
    return run_directly(source, transform, output, settings)

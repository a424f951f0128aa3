"""Running a job without Prefect."""

import time
from typing import Any

from prefect_chunks.engine.options import Options
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.summary import log, summary
from prefect_chunks.engine.unchanged import unchanged_result
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Url


def run_directly(source: Any, transform: Any, output: Url, options: Options) -> Result:
    if options.cluster:
        raise UsageError(
            "cluster needs Prefect's task runners. Use map_chunks, or leave --direct out."
        )
    started, spec = time.time(), JobSpec.of(source, transform, output, options)
    if result := unchanged_result(spec):
        log(summary(result, started))
        return result
    from prefect_chunks.engine.run import run_here

    return run_here(spec)

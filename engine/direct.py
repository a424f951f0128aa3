"""Running a job without Prefect."""

from collections.abc import Sequence
from typing import Any

from prefect_chunks.engine.execution.executor import LocalExecutor
from prefect_chunks.engine.observer import Observer, Tasks
from prefect_chunks.engine.options import Options
from prefect_chunks.engine.result import Result
from prefect_chunks.engine.run import run_job
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.sources.model import Input
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Url
from prefect_chunks.storage.job import Job
from prefect_chunks.storage.lease import Lease


def run_directly(source: Any, transform: Any, output: Url, options: Options) -> Result:
    if options.cluster:
        raise UsageError(
            "cluster needs Prefect's task runners. Use map_chunks, or leave --direct out."
        )
    spec, observer = JobSpec.of(source, transform, output, options), Observer()

    def make_executor(job: Job, _: Lease, inputs: Sequence[Input]) -> LocalExecutor:
        return LocalExecutor(spec, inputs, spec.local_scratch(job.checkpoints), observer.warn)

    return run_job(spec, observer, Tasks(), make_executor)

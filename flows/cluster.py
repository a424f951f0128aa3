"""The workers of a run on Dask, Ray or any other Prefect task runner. Their scheduler places work."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from prefect.task_runners import TaskRunner

from prefect_chunks.engine.execution.calling import Limits
from prefect_chunks.engine.execution.executor import Slots, Workload
from prefect_chunks.engine.execution.remote import LeaseToken, RemoteStep
from prefect_chunks.engine.execution.resources import cores
from prefect_chunks.engine.execution.serialization import UnsendableError, send
from prefect_chunks.engine.execution.shared import Shared
from prefect_chunks.engine.options import parse_rate
from prefect_chunks.engine.spec import JobSpec
from prefect_chunks.engine.state import may_spend
from prefect_chunks.storage.errors import UsageError
from prefect_chunks.storage.folder import Folder
from prefect_chunks.storage.redact import redact
from prefect_chunks.tasks.chunk import Work, prepare_chunks


def runner_for(address: str) -> TaskRunner[Any]:
    extra = "ray" if address.startswith("ray://") or address == "auto" else "dask"
    try:
        if extra == "ray":
            from prefect_ray import RayTaskRunner as Runner
        else:
            from prefect_dask import DaskTaskRunner as Runner  # type: ignore[no-redef,unused-ignore]
    except ImportError:
        raise UsageError(f"cluster= needs the extra: install prefect-chunks[{extra}].") from None
    runner: TaskRunner[Any] = Runner(address=address)
    return runner


def _kind(runner: TaskRunner[Any]) -> str:
    return type(runner).__module__.partition(".")[0].removeprefix("prefect_")


def _worker_count(runner: Any) -> int:
    if _kind(runner) == "dask":
        return len(runner.client.nthreads())
    if _kind(runner) == "ray":
        import ray

        return int(ray.cluster_resources().get("CPU", 0))
    return 0


class ClusterExecutor:
    def __init__(
        self, spec: JobSpec, runner: TaskRunner[Any], lease: LeaseToken, scratch: Folder
    ) -> None:
        if _kind(runner) != "ray" and any(step.options.gpus for step in spec.steps):
            raise UsageError(
                "gpus works on one machine and on Ray. On Dask, leave it out and start each worker "
                "with its own CUDA_VISIBLE_DEVICES."
            )
        for step, code in zip(spec.steps, spec.fingerprints, strict=True):
            if step.in_order:
                raise UsageError(
                    f"The step {step.name} carries {code.carried[0]} from row to row, which a cluster's "
                    "workers cannot share. No call was made. Run that step first, as a job without a "
                    "cluster, and give this one its output."
                )
        self._spec, self._runner, self._lease, self.scratch = spec, runner, lease, scratch
        self.cache: str | None = None
        self.workers = spec.options.workers or _worker_count(runner) or cores()
        self.map(int, [0] * self.workers)  # Finds out before any call whether they see the output.
        self.shared = Shared()

    def map(
        self, function: Callable[[Any], Any], items: Iterable[Any], parsed: int = 0
    ) -> Sequence[Any]:
        every = list(items)
        size = -(-len(every) // (4 * self.workers)) or 1
        lots = (every[start : start + size] for start in range(0, len(every), size))
        jobs = (Work("prepare", partial(self._lease.apply, function, lot)) for lot in lots)
        futures = [self._runner.submit(prepare_chunks, {"work": work}) for work in jobs]
        return [result for future in futures for result in future.result()]

    @contextmanager
    def running(self, work: Workload) -> Iterator[Slots]:
        """Each running chunk gets an equal share of the step's concurrency and of the rates."""
        step, options, concurrency = work.step, work.step.options, work.step.concurrency
        rates = [parse_rate(self._spec.options.rate_limit), parse_rate(options.rate_limit)]
        bounds = [
            work.chunks,
            concurrency or work.chunks,
            *(int(rate[0]) for rate in rates if rate),
        ]
        # Chunks cannot count together, so each of several would spend all that is left.
        is_capped = self._spec.options.budget is not None and may_spend(step, work.fingerprint)
        wanted = options.workers or options.gpus or self.workers
        width = 1 if is_capped else max(1, min(wanted, *bounds))
        shares = [rate and (rate[0] // width or rate[0], rate[1]) for rate in rates]
        limits = Limits(
            concurrency and concurrency // width, step.retries, options.timeout, *shares
        )
        tried, digests = [], work.config.digests
        names = [] if options.version else [f"env:{name}" for name in digests.scope.variables]
        variables = {name: digests.of(name) for name in names}

        def deliver(packed: bytes) -> None:
            tried.append(RemoteStep(self._lease, packed, work.config, limits, variables))
            self.map(tried[-1].load, [None])

        with _asking_for_gpus(options.gpus, wanted):
            try:
                send(step, work.fingerprint, deliver, importable=False)
            except UnsendableError as error:
                raise UsageError(
                    f"The step {step.name} cannot be sent to the cluster "
                    f"({redact(str(error), work.config.secrets)}). It made no call. Install your project "
                    "on the workers, or use a class that builds clients in __init__."
                ) from None
            is_exact = is_capped or concurrency or any(rates) or options.workers
            most = width if is_exact else 2 * width
            yield Slots(
                lambda running, _: running < most,
                lambda task, errors: partial(tried[-1].do, task, errors),
            )

    def close(self) -> None:
        """Workers stop by themselves once the lease is released."""
        self.shared.stop.set()


def _asking_for_gpus(gpus: int | None, workers: int) -> AbstractContextManager[Any]:
    """Ray shows a task the device that it asks for, which several workers may share."""
    if not gpus:
        return nullcontext()
    from prefect_ray.context import remote_options

    # By default Ray ends a process after each task with a GPU, which would load the model again.
    asking: AbstractContextManager[Any] = remote_options(
        num_gpus=1 / -(-workers // gpus), max_calls=0
    )
    return asking

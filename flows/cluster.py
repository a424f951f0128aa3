"""The workers of a run on Dask, Ray or any other Prefect task runner. Their scheduler places work."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from prefect.task_runners import TaskRunner

from prefect_chunks.engine.blocks import call_keys
from prefect_chunks.engine.board import Board
from prefect_chunks.engine.chunk import Order, Outcome
from prefect_chunks.engine.landing import Landing, Ticket
from prefect_chunks.engine.options import parse_rate
from prefect_chunks.engine.planning import Chunk, Memory
from prefect_chunks.engine.request import Request, cores
from prefect_chunks.engine.shipping import UnsendableError, send
from prefect_chunks.engine.station import Setup
from prefect_chunks.engine.transform.calling import Policy
from prefect_chunks.storage.errors import UsageError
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


def _worker_count(runner: Any) -> int:
    home = type(runner).__module__.partition(".")[0]
    if home == "prefect_dask":
        return len(runner.client.nthreads())
    if home == "prefect_ray":
        import ray

        return int(ray.cluster_resources().get("CPU", 0))
    return 0


class ClusterCrew:
    """Offers what `engine.crew.Crew` does."""

    def __init__(self, request: Request, runner: TaskRunner[Any], ticket: Ticket) -> None:
        self.request, self._runner, self._ticket = request, runner, ticket
        self.board, self.scanned = Board(), Memory()
        self.width = request.options.workers or _worker_count(runner) or cores()
        self._shared = bool(request.concurrency or request.options.rate_limit)

    def warm_up(self) -> None:
        """Find out now, before any call, whether workers share the output."""
        self.spread(int, [0] * self.width)

    def spread(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Sequence[Any]:
        every = list(items)
        size = -(-len(every) // (4 * self.width)) or 1
        lots = (every[start : start + size] for start in range(0, len(every), size))
        jobs = (Work("prepare", partial(self._ticket.apply, function, lot)) for lot in lots)
        futures = [self._runner.submit(prepare_chunks, {"work": work}) for work in jobs]
        return [result for future in futures for result in future.result()]

    scan = spread

    def start(self, setup: Setup, chunks: int) -> None:
        request, options = self.request, self.request.options
        rate, concurrency = parse_rate(options.rate_limit), request.concurrency
        self.width = max(
            1, min(self.width, chunks, concurrency or chunks, int(rate[0]) if rate else chunks)
        )
        own_rate = rate and (rate[0] // self.width or rate[0], rate[1])
        policy = Policy(
            concurrency and concurrency // self.width, options.retries, options.timeout, own_rate
        )

        def probe(steps: bytes, expected: Mapping[str, str]) -> None:
            self._landing = Landing(self._ticket, setup, steps, expected, policy)
            self.spread(self._landing.probe, [None])

        try:
            send(request.steps, request.raw_recipe, probe, importable=False)
        except UnsendableError as error:
            raise UsageError(
                f"The transform cannot be sent to the cluster ({redact(str(error), request.secrets)})"
                ". No call was made. Install your project on the workers, or use a class that builds "
                "clients in __init__."
            ) from None

    def keys(self, chunks: list[Chunk]) -> Sequence[bytes]:
        return self.spread(partial(call_keys, options=self._landing.setup.options), chunks)

    def has_room(self, running: int, rows_started: int) -> bool:
        return running < (self.width if self._shared else 2 * self.width)

    def job_for(self, order: Order, errors: int) -> Callable[[], Outcome]:
        return partial(self._landing.do, order, errors)

    def close(self) -> None:
        """Workers stop by themselves once the lease is released."""

"""Sharing a machine's cores and GPUs among the workers of a step."""

import math
import os
from contextlib import suppress
from pathlib import Path

from prefect_chunks.engine.steps.definition import Step
from prefect_chunks.storage.errors import UsageError

DEVICES = "CUDA_VISIBLE_DEVICES"
THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_CGROUP = Path("/sys/fs/cgroup")
_QUOTAS = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])


def cores() -> int:
    """Those that this process may run on, or fewer under a container's CPU quota."""
    count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # Without a quota, the first number is "max" or -1.
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


def worker_count(step: Step) -> int:
    """How many processes a step wants. 0 is the run's own."""
    options, concurrency = step.options, step.concurrency
    if (workers := options.gpus if options.workers is None else options.workers) is not None:
        if options.gpus and not workers:
            raise UsageError(
                "gpus needs worker processes, each of which sees one. Leave workers=0 out."
            )
        return min(workers, 1 if step.in_order else concurrency or workers)
    is_single = step.in_order or any(function.is_class for function in step.functions)
    return 0 if concurrency else 1 if is_single else cores()


def environments(workers: int, gpus: int | None) -> list[dict[str, str]]:
    """What each worker's environment has beside the run's own."""
    is_set = any(name in os.environ for name in THREADS)
    threads = {} if is_set else dict.fromkeys(THREADS, str(max(1, cores() // workers)))
    if not gpus:
        return [threads] * workers
    visible = os.environ.get(DEVICES, ",".join(map(str, range(gpus))))
    devices = [device.strip() for device in visible.split(",") if device.strip() not in ("", "-1")]
    if len(devices) < gpus:
        raise UsageError(
            f"gpus={gpus}, but {DEVICES} is {visible!r}, which leaves {len(devices)}. The step made no "
            "call. Lower gpus, or list more devices there."
        )
    return [threads | {DEVICES: devices[number % gpus]} for number in range(workers)]

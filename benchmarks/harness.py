"""Timing whole processes side by side: in turn, with medians, memory, and a check of every output."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import servers


@dataclass
class Contender:
    name: str
    command: Sequence[object]
    """A program and its arguments. `python(code, ...)` makes one."""
    check: Callable[[], None]
    """Raises unless the output is right. It is not timed."""
    prepare: Callable[[], None] = lambda: None
    """Runs before each round, untimed: for example, to remove the last output."""
    environment: dict[str, str] = field(default_factory=dict)
    rounds: int | None = None
    """Fewer rounds, for a contender that takes minutes."""


@dataclass
class Figure:
    seconds: float
    megabytes: float
    cpu: float
    """Seconds of the process and of those that it waited for."""
    server_cpu: float
    """Seconds of the Prefect server meanwhile, on the same cores."""


def python(code: str, *arguments: object) -> list[object]:
    """Our scripts are files, as a user's are: the columns that a function reads are in its source."""
    if "prefect_chunks" not in code:
        return [sys.executable, "-c", code, *arguments]
    path = Path(tempfile.mkdtemp(dir=os.environ["BENCHMARK_FOLDER"]), "job.py")
    path.write_text(code)
    return [sys.executable, path, *arguments]


def as_flow(script: str) -> str:
    return script.replace("map_direct", "map_chunks")


EMPTY_FLOW = Contender(
    "an empty Prefect flow",
    python("from prefect import flow\n@flow\ndef empty(): return 1\nassert empty() == 1"),
    lambda: None,  # It checks itself.
)


def remove(*paths: Path) -> Callable[[], None]:
    def prepare() -> None:
        for path in paths:
            shutil.rmtree(path, ignore_errors=True)

    return prepare


def cache(source: Path) -> None:
    """Read a folder's files, so that each contender finds them in the OS's cache."""
    for path in source.iterdir():
        with path.open("rb") as file, open(os.devnull, "wb") as nowhere:
            shutil.copyfileobj(file, nowhere, 1 << 20)


def afresh(source: Path, output: Path) -> Callable[[], None]:
    """Prepares for a first run over `source`."""
    return lambda: remove(output, Path(f"{output}-cache"))() or cache(source)


@contextmanager
def workplace() -> Iterator[Path]:
    """A scratch folder, with a Prefect server that every child process then uses."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Every contender has compiled bytecode.
        os.environ.update(servers.isolated_environment(f"{folder}/prefect"))
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
        os.environ.update(HF_HOME=f"{folder}/hf", BENCHMARK_FOLDER=folder)
        with servers.prefect() as url:
            os.environ["PREFECT_API_URL"] = url
            yield Path(folder)


@contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    """An S3 server over a new folder, which every child process then uses."""
    folder.mkdir()
    with servers.s3(folder) as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        yield url


def _settle() -> None:
    """Wait until the servers and the disk have caught up, so that no run pays for the last."""
    os.sync()
    deadline = time.monotonic() + 120
    while psutil.cpu_percent(0.3) > 15 and time.monotonic() < deadline:
        pass


def _server_cpu() -> float:
    own = psutil.Process().children()
    return sum(sum(c.cpu_times()[:2]) for c in own if c.cmdline()[2:4] == ["prefect", "server"])


def measure(contender: Contender) -> Figure:
    """One run. Memory is the peak of the resident sets of its process tree, added up."""
    contender.prepare()
    _settle()
    with tempfile.TemporaryFile() as log:
        environment = {**os.environ, **contender.environment}
        cpu, server_cpu = sum(os.times()[2:4]), _server_cpu()
        started, peak = time.perf_counter(), 0
        with servers.process(contender.command, env=environment, stdout=log, stderr=log) as child:
            root, tree, samples = psutil.Process(child.pid), [], 0
            while child.poll() is None:
                with suppress(psutil.Error):
                    if samples % 10 == 0:
                        tree = [root, *root.children(recursive=True)]
                    peak = max(peak, sum(process.memory_info().rss for process in tree))
                samples += 1
                time.sleep(0.02)
            seconds = time.perf_counter() - started
        cpu, server_cpu = sum(os.times()[2:4]) - cpu, _server_cpu() - server_cpu
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{contender.name} failed:\n{log.read().decode()[-3000:]}")
    contender.check()
    return Figure(seconds, peak / 1e6, cpu, server_cpu)


def _typical(runs: Sequence[Figure]) -> Figure:
    """The median times, and the highest peak."""
    medians = Figure(*map(statistics.median, zip(*map(astuple, runs), strict=True)))
    return replace(medians, megabytes=max(run.megabytes for run in runs))


def compare(title: str, contenders: Sequence[Contender], rounds: int = 3) -> dict[str, Figure]:
    """Run the contenders in turn, print a Markdown table, and return the medians.

    The ratio is each contender's time over that of the first.
    """
    runs: dict[str, list[Figure]] = {contender.name: [] for contender in contenders}
    for number in range(rounds):
        for contender in contenders:
            if number < (contender.rounds or rounds):
                runs[contender.name].append(measure(contender))
    figures = {name: _typical(own) for name, own in runs.items()}
    first = figures[contenders[0].name].seconds
    print(f"\n### {title}\n\n| | seconds | ratio | peak MB | CPU s | server's CPU s | runs |")
    print("|---" + "|--:" * 6 + "|")
    for name, f in figures.items():
        cells = f"{f.seconds:.2f} | {f.seconds / first:.2f} | {f.megabytes:.0f} | {f.cpu:.1f}"
        print(f"| {name} | {cells} | {f.server_cpu:.1f} | {len(runs[name])} |", flush=True)
    return figures

"""The expensive calls that each tool pays after a change, and whether its rows are then right.

Every tool runs the same job, from its script in `rerun_jobs/`: build a prompt, call a model, parse
the reply. `python benchmarks/reruns.py [TOOL ...]` needs no Prefect server. COCOINDEX_PYTHON,
DATACHAIN_PYTHON and CURATOR_PYTHON name the peers' interpreters.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import peers
from rerun_project import Project, Tool, serving

ROWS = [{"id": number, "text": f" Question {number}? "} for number in range(1000)]
SECONDS_A_CALL = 0.02
"""The model's pace in the run that is killed, since some tools save by the clock."""

COCOINDEX, DATACHAIN, CURATOR = (
    os.environ.get(f"{name}_PYTHON", sys.executable)
    for name in ("COCOINDEX", "DATACHAIN", "CURATOR")
)
TOOLS = {
    "prefect-chunks": Tool("with_prefect_chunks.py"),
    "CocoIndex": Tool("with_cocoindex.py", COCOINDEX),
    "CocoIndex, declared": Tool("with_cocoindex.py", COCOINDEX, ("declared",)),
    "DataChain": Tool("with_datachain.py", DATACHAIN, has_batches=False),
    "DataChain, delta": Tool("with_datachain.py", DATACHAIN, ("delta",), has_batches=False),
    "Curator": Tool("with_curator.py", CURATOR, has_batches=False),
    "datasets.map": Tool("with_datasets.py"),
}


@dataclass(frozen=True)
class Change:
    title: str
    needed: int
    """The fewest calls that give right rows."""
    make: Callable[[Project], None]
    """All that happens before the run that is counted."""
    batched: bool = False
    after_a_run: bool = True


def go_back(project: Project) -> None:
    project.edit("Answer.", "Answer briefly.")
    project.run()
    project.edit("Answer briefly.", "Answer in French.")
    project.run()
    project.edit("Answer in French.", "Answer.")


def fail_then_try_three(project: Project) -> None:
    project.write_input(ROWS[:100])
    project.interrupt(90, kill=False)
    project.write_input(ROWS[:3])
    project.run()
    project.write_input(ROWS[:100])


CHANGES = [
    Change("No edit", 0, lambda project: None),
    Change(
        "Edit the parser that follows the model call",
        0,
        lambda project: project.edit(".lower()", ".upper()"),
    ),
    Change(
        "Add a column that the function never reads",
        0,
        lambda project: project.write_input([{**row, "topic": "any"} for row in ROWS]),
    ),
    Change(
        "Batched: delete one early row",
        0,
        lambda project: project.write_input(ROWS[:100] + ROWS[101:]),
        batched=True,
    ),
    Change(
        "Batched: change the batch size",
        0,
        lambda project: project.edit("BATCH_SIZE = 32", "BATCH_SIZE = 8"),
        batched=True,
    ),
    Change("Go back two prompts", 0, go_back),
    Change(
        "Of 100 rows: fail at 90, run the job on 3 rows, resume",
        10,
        fail_then_try_three,
        after_a_run=False,
    ),
    Change(
        "SIGKILL at 70%, rerun",
        300,
        lambda project: project.interrupt(700, kill=True, pause=SECONDS_A_CALL),
        after_a_run=False,
    ),
    Change(
        "Edit a helper in another module",
        1000,
        lambda project: project.edit("text.strip()", "text.strip().swapcase()"),
    ),
    Change(
        "Edit a prompt file that the function reads",
        1000,
        lambda project: project.edit("Be polite.", "Be very brief."),
    ),
]


def cell(project: Project, change: Change) -> str:
    if change.batched and not project.tool.has_batches:
        return "no batched map"
    start = project.start_after_a_run if change.after_a_run else project.start
    start(ROWS, change.batched)
    change.make(project)
    paid = project.run()
    *earlier, last = project.verdicts
    if last != "right":
        return f"{paid:,}, **{last}**"
    if faults := sorted(set(earlier) - {"right"}):
        return f"{paid:,}, **{' and '.join(faults)}** on the way"
    return f"{paid:,}"


def column(name: str, folder: Path) -> list[str]:
    cells = []
    with serving() as model, tempfile.TemporaryDirectory(dir=folder) as scratch:
        project = Project(Path(scratch), TOOLS[name], model)
        for change in CHANGES:
            cells.append(cell(project, change))
            print(f"{name}: {change.title}: {cells[-1]}", file=sys.stderr, flush=True)
    return cells


def print_table(names: list[str], folder: Path) -> None:
    columns = [column(name, folder) for name in names]
    print(f"\n### Expensive calls paid, of {len(ROWS):,}. Rows are right unless marked\n")
    print(f"| Change | Needed | {' | '.join(names)} |\n|---|--:|" + "--:|" * len(names))
    for change, *cells in zip(CHANGES, *columns, strict=True):
        print(f"| {change.title} | {change.needed:,} | {' | '.join(cells)} |", flush=True)


def run_on_loopback(names: list[str], folder: Path) -> None:
    """Start this script again where the tools can reach the mock model and nothing else."""
    command = [*peers.LOOPBACK_ONLY, sys.executable, __file__, "--isolated-in", folder, *names]
    subprocess.run(command, check=True)


def reruns(folder: Path, scale: float, rounds: int) -> None:
    """Calls are counted, not timed, so `scale` and `rounds` change nothing."""
    run_on_loopback(list(TOOLS), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=list(TOOLS), help="; ".join(TOOLS))
    parser.add_argument("--isolated-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.tools) - set(TOOLS):
        parser.error(f"{sorted(unknown)} is not among {list(TOOLS)}")
    if options.isolated_in:
        print_table(options.tools, options.isolated_in)
    else:
        with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
            run_on_loopback(options.tools, Path(folder))


if __name__ == "__main__":
    main()

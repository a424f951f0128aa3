"""Run the benchmarks, or the named ones, and print their tables. Keep the machine otherwise idle."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import Figure, workplace  # isort: skip  It puts the tests' helpers on the path.

import models
import overheads
import pipelines
from reruns import reruns
from shapes import shapes
from soak import soak
from throughput import again, by_row, short, tenfold, throughput, variations
from typical import typical

HERE = Path(__file__).parent
SCRIPTS = ("chat", "formats", "loader", "scale")


def draw(figures: dict[str, Figure], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    names = sorted(figures, key=lambda name: -figures[name].seconds)
    figure, axes = plt.subplots(figsize=(7, 2.6), layout="constrained")
    colours = ["#2e7dd1" if name == "prefect-chunks" else "#a9b0b8" for name in names]
    axes.bar_label(
        axes.barh(names, [figures[n].seconds for n in names], color=colours),
        fmt="%.1f s",
        padding=3,
    )
    axes.set(title="A batched word count over JSON Lines, 2 cores", xticks=[])
    axes.margins(x=0.1)
    axes.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies most sizes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-slow-peers", action="store_true", help="only datasets and pyarrow")
    parser.add_argument("--chart", type=Path, help="an image file for the first table")
    own = [
        models.embedding,
        models.tokenizing,
        short,
        by_row,
        pipelines.steps,
        pipelines.edit,
        variations,
        typical,
        tenfold,
        again,
        reruns,
        overheads.start_up,
        overheads.chunks,
        overheads.s3,
        overheads.calls,
        shapes,
        soak,
    ]
    parts = {"throughput": throughput, **{part.__name__: part for part in own}}
    parser.add_argument("names", nargs="*", help=", ".join([*parts, *SCRIPTS]))
    options = parser.parse_args()
    parts["throughput"] = partial(throughput, all_peers=not options.no_slow_peers)
    names = options.names or [*parts, *SCRIPTS]
    with workplace() as folder:
        for name in (name for name in names if name not in SCRIPTS):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                figures = parts[name](Path(scratch), options.scale, options.rounds)
            if figures and options.chart:
                draw(figures, options.chart)
    for name in (name for name in names if name in SCRIPTS):
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)


if __name__ == "__main__":
    main()

"""Run the benchmarks, or the named ones, and print their tables. Keep the machine otherwise idle."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import workplace  # isort: skip  It puts the tests' helpers on the path.

import models
import overheads
import pipelines
from gpu import gpu
from reruns import reruns
from shapes import shapes
from soak import soak
from throughput import again, by_row, short, tenfold, throughput, variations
from typical import typical

HERE = Path(__file__).parent
SCRIPTS = ("chat", "formats", "loader", "scale")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies most sizes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-slow-peers", action="store_true", help="only datasets and pyarrow")
    own = [
        models.embedding,
        models.tokenizing,
        gpu,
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
                parts[name](Path(scratch), options.scale, options.rounds)
    for name in (name for name in names if name in SCRIPTS):
        subprocess.run([sys.executable, HERE / f"{name}.py"], check=True)


if __name__ == "__main__":
    main()

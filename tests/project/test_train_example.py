"""examples/train.py on two gloo ranks."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import servers

from prefect_chunks import StepCheckpoints

EXAMPLE = Path(__file__).parents[2] / "examples" / "train.py"
STEPS = 600


def train(output, kill_after=None):
    """Run both ranks to the end, or SIGKILL them after a step. Returns where they began."""
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(servers.free_port()),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, EXAMPLE, output, "--steps", STEPS, "--save-every", 8]
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                servers.process(
                    command, env=environment | {"RANK": rank}, stdout=subprocess.PIPE, text=True
                )
            )
            for rank in "01"
        ]
        began = next(line for line in ranks[0].stdout if line.startswith("starting")).split()[-1]
        killed = any(line.startswith(f"step {kill_after},") for line in ranks[0].stdout)
        assert killed or [rank.wait() for rank in ranks] == [0, 0]
    return int(began)


def weights(output):
    import torch

    latest = StepCheckpoints(output, suffix=".pt").latest()
    assert latest.step == STEPS
    with latest.local() as path:
        return {name: tensor.tolist() for name, tensor in torch.load(path)["model"].items()}


@pytest.mark.slow
def test_training_that_is_killed_twice_ends_with_the_weights_of_an_unbroken_run(place, tmp_path):
    assert train(tmp_path / "unbroken") == 0
    assert train(place, kill_after=40) == 0  # Inside an epoch, which has 16 steps.
    first = train(place, kill_after=160)  # At the end of one.
    second = train(place)
    assert 40 <= first < 160 <= second < STEPS
    assert weights(place) == weights(tmp_path / "unbroken")
    losses = StepCheckpoints(place, suffix=".pt").metrics().loss
    assert losses.tail(5).mean() < losses.head(5).mean() / 3

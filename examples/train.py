"""Train a small model on several ranks. Kill it at any moment, and run it again to continue.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train.py runs/demo

It ends with the same weights, bit for bit, however often it was interrupted. Give `--data` a
published dataset, or any other source, with a list of 8 numbers in `x` and a number in `y`.
"""

import argparse

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn

from prefect_chunks import Loader, StepCheckpoints


def invented_rows(count: int = 1000) -> pa.Table:
    x = np.random.default_rng(0).normal(size=(count, 8))
    return pa.table({"x": list(x), "y": x[:, 0] * x[:, 1] + x[:, 2]})


def train(output: str, data: str | None, steps: int, save_every: int) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = Loader(
        data or invented_rows(),
        batch_size=32,
        shuffle=True,
        last_batch="pad",
        columns=["x", "y"],
        batch_format="torch",
        prefetch=2,
    )
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoints = StepCheckpoints(output, keep=2, suffix=".pt", keep_best=1, metric="loss")

    done = 0
    if latest := checkpoints.latest():
        with latest.local() as path:
            saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = latest.step
    if loader.rank == 0:
        print(f"starting after step {done}", flush=True)

    parallel = nn.parallel.DistributedDataParallel(model)
    # The range comes first: zip would otherwise take one batch more than is trained on.
    for step, batch in zip(range(done + 1, steps + 1), loader.cycle(), strict=False):
        errors = (parallel(batch["x"].float()).squeeze(1) - batch["y"].float()) ** 2
        loss = (errors * ~batch["_padding"]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        # The loader's state is the same on every rank, so one of them saves it.
        if loader.rank == 0 and (step % save_every == 0 or step == steps):
            with checkpoints.save(step, {"loss": loss}) as path:
                torch.save({name: part.state_dict() for name, part in parts.items()}, path)
            print(f"step {step}, epoch {loader.epoch}, loss {loss.item():.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="a folder for checkpoints, local or on S3")
    parser.add_argument("--data", help="by default, invented rows")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--save-every", type=int, default=25)
    dist.init_process_group("gloo")
    train(**vars(parser.parse_args()))
    dist.barrier()
    dist.destroy_process_group()

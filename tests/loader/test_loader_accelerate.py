"""The loader under Accelerate, in two processes on loopback."""

import json
from contextlib import ExitStack

import pytest
import servers
from jobs import environment, script

pytestmark = pytest.mark.slow

TRAIN = """
    import json, pathlib
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader
    from accelerate.utils import send_to_device
    from torch.utils.data import DataLoader
    from prefect_chunks import ChunksError, Loader

    def build(**options):
        return Loader(range(23), 3, shuffle=True, batch_format="torch", **options)

    def read(batches):
        try:
            moved = (send_to_device(batch, accelerator.device) for batch in batches)
            return [index for batch in moved for index in batch["index"].tolist()]
        except ChunksError as error:
            return str(error)

    def wrap(loader, workers=0):
        return DataLoader(loader, batch_size=None, num_workers=workers)

    if __name__ == "__main__":  # The workers of a DataLoader import this script.
        accelerator, seen = Accelerator(cpu=True), {}
        seen["refused"] = [
            read(accelerator.prepare(wrap(build()))),
            read(accelerator.prepare(wrap(build(), workers=1))),
            read(accelerator.prepare(wrap(build(world_size=1)))),
            read(prepare_data_loader(wrap(build()), dispatch_batches=False)),
        ]
        seen["bare"] = read(accelerator.prepare(build()))
        seen["wrapped"] = read(wrap(build(), workers=1))

        loader = build()
        accelerator.register_for_checkpointing(loader)
        seen["resumed"] = read([next(iter(loader))])
        accelerator.save_state("state")
        accelerator.wait_for_everyone()
        read(loader)
        accelerator.load_state("state")
        seen["resumed"] += read(loader)
        pathlib.Path(f"{accelerator.process_index}.json").write_text(json.dumps(seen))
        accelerator.end_training()
"""


def test_every_row_arrives_once_or_every_rank_refuses(tmp_path):
    command = script(tmp_path / "train.py", TRAIN)
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(servers.free_port())}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        settings = [environment(**group, RANK=rank, LOCAL_RANK=rank) for rank in "01"]
        ranks = [
            stack.enter_context(servers.process(command, cwd=tmp_path, env=e)) for e in settings
        ]
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for way in ("bare", "wrapped", "resumed"):
        assert sorted(first[way] + second[way]) == list(range(23)), way
    assert all("prepare only the model" in text for text in first["refused"] + second["refused"])

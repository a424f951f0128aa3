"""The loader inside PyTorch's DataLoader and torchdata's StatefulDataLoader."""

import copy
import subprocess
import sys
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from loader_support import publish

from prefect_chunks import Loader
from prefect_chunks.storage.errors import UsageError

pytestmark = pytest.mark.slow


def build(source=range(23), **options):
    return Loader(source, **{"batch_size": 3, "shuffle": True, **options})


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def epochs(batches, count):
    return [indices(batches) for _ in range(count)]


def plain_loader(loader, workers=2, **options):
    from torch.utils.data import DataLoader

    return DataLoader(loader, batch_size=None, num_workers=workers, **options)


def stateful(loader, workers=2, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(loader, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("wrap", [plain_loader, stateful])
@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": 2},
        {"workers": 3, "persistent_workers": True},
        {"workers": 2, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_workers_give_the_loaders_own_batches_over_several_epochs(wrap, options):
    loader = build(rank=1, world_size=2, prefetch=1)
    wrapped = wrap(loader, **options)
    assert epochs(wrapped, 3) == epochs(build(rank=1, world_size=2), 3)
    assert (loader.epoch, len(wrapped)) == (3, 4)


def test_epochs_advance_although_the_program_reseeds_pytorch_or_has_idle_workers():
    import torch

    wrapped, seen = plain_loader(build(range(5)), workers=3), []
    for _ in range(3):
        torch.manual_seed(0)
        seen.append(indices(wrapped))
    assert seen == epochs(build(range(5)), 3)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_follow_a_restore_set_epoch_and_a_broken_off_loop(persistent):
    expected, saver, loader = epochs(build(), 6), build(), build()
    wrapped = plain_loader(loader, persistent_workers=persistent)
    list(islice(saver, 3))
    for _ in range(2):
        loader.load_state_dict(saver.state_dict())
        assert epochs(wrapped, 2) == [expected[0][3:], expected[1]]
    loader.set_epoch(3)
    assert indices(islice(wrapped, 1)) == expected[3][:1]
    assert indices(wrapped) == expected[4]
    assert indices(loader) == expected[5]


def test_a_position_that_only_workers_know_is_never_saved():
    loader = build()
    for _ in plain_loader(loader):
        with pytest.raises(UsageError, match="StatefulDataLoader"):
            loader.state_dict()
    restored = build()
    restored.load_state_dict(loader.state_dict())
    assert indices(restored) == epochs(build(), 2)[1]


@pytest.mark.parametrize("options", [{"workers": 0}, {}, {"persistent_workers": True}], ids=str)
def test_a_stateful_dataloader_resumes_from_every_position(options):
    source, states, seen = range(14), [], []
    first = stateful(build(source), **options)
    states.append((0, copy.deepcopy(first.state_dict())))
    for _ in range(2):
        for batch in first:
            seen += indices([batch])
            states.append((len(seen), copy.deepcopy(first.state_dict())))
        states.append((len(seen), copy.deepcopy(first.state_dict())))
    seen += [batch for epoch in epochs(first, 2) for batch in epoch]
    assert seen == indices(islice(build(source).cycle(), len(seen)))
    for done, state in states:
        once, twice = stateful(build(source), **options), stateful(build(source), **options)
        once.load_state_dict(state)
        twice.load_state_dict(once.state_dict())
        rest = [batch for epoch in epochs(twice, 2) for batch in epoch]
        assert len(rest) >= 5
        assert rest == seen[done : done + len(rest)]


@pytest.mark.parametrize(("workers", "batch_size"), [(3, 3), (2, 4)])
def test_a_workers_state_is_refused_under_another_layout(workers, batch_size):
    first, other = stateful(build()), stateful(build(batch_size=batch_size), workers)
    next(iter(first))
    other.load_state_dict(first.state_dict())
    with pytest.raises(UsageError, match="of 2 at 3 rows a step"):
        list(other)


def test_forked_workers_resume_on_the_saved_version_from_s3(bucket, tmp_path):
    publish(bucket, pa.table({"index": np.arange(23)}))
    first = stateful(build(bucket, cache_dir=tmp_path / "a"), multiprocessing_context="fork")
    head = indices(islice(first, 3))
    publish(bucket, pa.table({"index": np.arange(100, 140)}))
    second = stateful(build(bucket, cache_dir=tmp_path / "b"), multiprocessing_context="fork")
    second.load_state_dict(first.state_dict())
    assert [head + indices(second), indices(second)] == epochs(build(), 2)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_hold_the_values_of_the_arrays(workers):
    import torch

    rows = [{"x": [i, 0.5], "ids": [7] * i, "on": i > 1, "text": str(i)} for i in range(5)]
    options = {"batch_size": 2, "rank": 1, "world_size": 2}
    tensors = list(plain_loader(build(rows, batch_format="torch", **options), workers))
    for batch, arrays in zip(tensors, build(rows, **options), strict=True):
        assert batch["text"] == arrays["text"]
        for tensor, array in zip(
            [batch["x"], batch["on"], *batch["ids"]],
            [arrays["x"], arrays["on"], *arrays["ids"]],
            strict=True,
        ):
            torch.testing.assert_close(tensor, torch.from_numpy(array), rtol=0, atol=0)
    assert tensors[-1]["x"].shape == (0, 2)


def test_a_loader_built_before_pytorch_is_imported_works_in_a_dataloader():
    program = (
        "from prefect_chunks import Loader; loader = Loader(range(4), 2)\n"
        "from torch.utils.data import DataLoader\n"
        "print([b['index'].tolist() for b in DataLoader(loader, batch_size=None, num_workers=2)])"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"[[0, 1], [2, 3]]"


def test_ranks_come_from_a_process_group_even_one_started_later(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program = (
        "import sys, torch.distributed as dist; from prefect_chunks import Loader\n"
        "loader = Loader(range(4), 2)\n"
        f"dist.init_process_group('gloo', 'file://{tmp_path}/group', None, 2, int(sys.argv[1]))\n"
        "print(next(iter(loader))['index'].tolist()); dist.barrier(); dist.destroy_process_group()"
    )
    ranks = [
        subprocess.Popen([sys.executable, "-c", program, r], stdout=subprocess.PIPE) for r in "01"
    ]
    assert [rank.communicate()[0].splitlines()[-1] for rank in ranks] == [b"[0, 2]", b"[1, 3]"]

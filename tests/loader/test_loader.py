"""The order of rows, sharding, and saved states."""

import json
import subprocess
import sys
import threading
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import wait_until

from prefect_chunks import Loader
from prefect_chunks.loader.order import permute
from prefect_chunks.storage.errors import NewerFormatError, UsageError

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
sizes, batch_sizes, worlds = st.integers(1, 60), st.integers(1, 7), st.integers(1, 4)
last_batches = st.sampled_from(["keep", "drop", "pad"])


def indices(batches):
    return [batch["index"].tolist() for batch in batches]


def flat(batches):
    return [index for batch in indices(batches) for index in batch]


def ranks(rows, batch_size, world, **options):
    return [
        Loader(range(rows), batch_size, rank=rank, world_size=world, **options)
        for rank in range(world)
    ]


def through_json(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("size", [1, 2, 5, 4096, 4097, 10_000, 65**2, 65**2 + 1, 300_007])
def test_the_shuffle_is_a_permutation(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, "key")), np.arange(size))


def test_the_shuffle_is_the_same_on_every_machine_and_release():
    assert flat(Loader(range(10), 4, shuffle=True, seed=7)) == [7, 4, 6, 1, 3, 9, 8, 2, 5, 0]
    loader = Loader(range(100_000), 5, shuffle=True, seed=7)
    loader.set_epoch(3)
    assert flat(islice(loader, 1)) == [81697, 42433, 63857, 26713, 24759]
    assert permute(np.array([0, 10**15]), 10**16, "key").tolist() == [
        1097818779626480,
        9403406387896419,
    ]
    mixed = Loader([range(4), range(100, 106)], 10, shuffle=True, weights=[7, 3])
    assert flat(islice(mixed.cycle(), 2)) == [
        3,
        3,
        2,
        103,
        102,
        2,
        0,
        1,
        1,
        100,
        1,
        0,
        3,
        2,
        0,
        104,
        1,
        3,
        105,
        101,
    ]


def test_the_shuffle_is_global_and_leaves_no_trace_of_neighbours():
    size, cells = 1_000_000, 50
    for key in "abc":
        rows = permute(np.arange(size), size, key)
        side = 1000  # Positions this far apart share half of the network's input.
        pairs = [(np.arange(size), rows), (rows[:-1], rows[1:]), (rows[:-side], rows[side:])]
        for a, b in pairs:
            for cell in (lambda x: x * cells // size, lambda x: x % cells):
                counts = np.bincount(cell(a) * cells + cell(b), minlength=cells**2)
                chi_squared = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
                assert abs(chi_squared - (cells - 1) ** 2) < 5 * np.sqrt(2) * (cells - 1)


def test_seed_and_epoch_each_change_the_order():
    first, second = (Loader(range(50), 50, shuffle=True, seed=seed) for seed in (0, 1))
    orders = [tuple(flat(loader)) for loader in (first, first, second, second)]
    assert len(set(orders)) == 4
    assert first.epoch == 2


def test_without_shuffle_rows_come_in_file_order():
    assert indices(Loader(range(5), 2)) == [[0, 1], [2, 3], [4]]


@quick
@given(sizes, batch_sizes, worlds, last_batches, st.booleans())
def test_ranks_deal_out_one_order_in_equally_many_steps(rows, size, world, last_batch, shuffle):
    order = flat(Loader(range(rows), rows, shuffle))
    width = size * world
    steps = rows // width if last_batch == "drop" else -(-rows // width)
    dealt = (order * width if last_batch == "pad" else order)[: steps * width]
    for rank, loader in enumerate(ranks(rows, size, world, last_batch=last_batch, shuffle=shuffle)):
        batches = list(loader)
        assert len(loader) == steps
        assert indices(batches) == [dealt[s * width :][:width][rank::world] for s in range(steps)]
        if last_batch == "pad":
            padding = [bool(flag) for batch in batches for flag in batch["_padding"]]
            assert padding == [at >= rows for at in range(rank, steps * width, world)]


@pytest.mark.parametrize(
    ("rows", "world", "last_batch", "expected"),
    [
        (5, 2, "keep", [[[0, 2], [4]], [[1, 3], []]]),
        (5, 2, "drop", [[[0, 2]], [[1, 3]]]),
        (5, 2, "pad", [[[0, 2], [4, 1]], [[1, 3], [0, 2]]]),
        (1, 4, "keep", [[[0]], [[]], [[]], [[]]]),
        (1, 4, "drop", [[], [], [], []]),
        (1, 4, "pad", [[[0, 0]]] * 4),
    ],
)
def test_rows_that_do_not_divide_among_ranks(rows, world, last_batch, expected):
    assert list(map(indices, ranks(rows, 2, world, last_batch=last_batch))) == expected


@quick
@given(sizes, batch_sizes, worlds, last_batches, st.lists(st.integers(0, 12)), st.integers(0, 2))
def test_any_chain_of_restores_equals_an_unbroken_run(rows, size, world, last, stops, prefetch):
    def build():
        return Loader(range(rows), size, True, 3, world - 1, world, last, prefetch=prefetch)

    if not len(loader := build()):
        return
    seen = []
    for stop in stops[:5]:
        seen += indices(islice(loader.cycle(), stop))
        state, loader = through_json(loader), build()
        loader.load_state_dict(state)
        assert loader.state_dict() == state
    assert seen == indices(islice(build().cycle(), len(seen)))


@pytest.mark.parametrize("stop", range(5))
def test_a_loop_after_a_restore_yields_the_rest_of_that_epoch(stop):
    unbroken, broken, restored = (Loader(range(10), 3, shuffle=True) for _ in range(3))
    head = indices(islice(broken, stop))
    restored.load_state_dict(through_json(broken))
    assert head + indices(restored) == indices(unbroken)
    assert (restored.epoch, indices(restored)) == (1, indices(unbroken))


def test_a_state_saved_after_the_loop_begins_the_next_epoch():
    unbroken, restored = (Loader(range(10), 3, shuffle=True) for _ in range(2))
    list(unbroken)
    restored.load_state_dict(through_json(unbroken))
    assert (restored.epoch, indices(restored)) == (1, indices(unbroken))


@quick
@given(sizes, st.lists(st.tuples(batch_sizes, worlds, st.integers(0, 4)), max_size=3), worlds)
def test_each_row_comes_once_when_ranks_and_batch_size_change(rows, stages, last_world):
    seen, state = [], None
    for size, world, steps in [*stages, (2, last_world, None)]:
        loaders = ranks(rows, size, world, shuffle=True)
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
            seen += flat(islice(loader, steps))
        state = through_json(loaders[0])
        assert all(loader.state_dict() == state for loader in loaders)
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(rows))


def test_a_restore_reads_no_earlier_batch():
    first, made = Loader(range(100_000), 10, shuffle=True), []
    expected = indices(islice(first, 9000, 9001))
    restored = Loader(range(100_000), 10, shuffle=True, transform=lambda b: made.append(b) or b)
    restored.load_state_dict({**first.state_dict(), "position": 90_000})
    assert indices(islice(restored, 1)) == indices(made) == expected


def test_a_restore_inside_a_running_loop_takes_effect_at_once():
    loader = Loader(range(20), 2, shuffle=True, prefetch=3)
    batches = loader.cycle()
    next(batches)
    state, following = loader.state_dict(), indices(islice(batches, 12))
    loader.load_state_dict(state)
    assert indices(islice(batches, 12)) == following


def test_set_epoch_keeps_a_restored_position_in_the_same_epoch():
    loader = Loader(range(6), 2)
    next(iter(loader))
    loader.set_epoch(0)
    assert flat(islice(loader, 1)) == [2, 3]
    loader.set_epoch(4)
    assert (loader.epoch, flat(loader)) == (4, list(range(6)))


def test_batches_read_ahead_are_not_counted():
    threads = []

    def note(batch):
        threads.append(threading.current_thread())
        return batch

    loader = Loader(range(100), 5, prefetch=4, transform=note)
    batches = iter(loader)
    next(batches)
    wait_until(lambda: len(threads) == 5)
    assert loader.state_dict()["position"] == 5
    batches.close()
    wait_until(lambda: not threads[0].is_alive(), what="the background thread to end")


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_batch_whose_transform_failed_comes_again(prefetch):
    failures = [RuntimeError("once")]

    def flaky(batch):
        if 4 in batch["index"] and failures:
            raise failures.pop()
        return batch

    loader, seen = Loader(range(10), 2, transform=flaky, prefetch=prefetch), []
    with pytest.raises(RuntimeError, match="once"):
        seen.extend(loader)
    assert flat(seen) + flat(loader) == list(range(10))


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"seed": 2}, "seed=1.*seed=2"),
        ({"shuffle": False}, "shuffle=True.*shuffle=False"),
        ({"source": range(11)}, r"data \w{16} \(10 rows\).*data \w{16} \(11 rows\)"),
        ({"source": range(1, 11)}, r"data (\w{16}) .*data (?!\1)"),
        ({"repeat": [2]}, r"each row once.*\[20\]"),
    ],
)
def test_a_state_of_another_order_is_refused_with_both_values(change, shown):
    options = {"source": range(10), "batch_size": 2, "shuffle": True, "seed": 1}
    saver, other = Loader(**options), Loader(**options | change)
    next(iter(saver))
    before = other.state_dict()
    with pytest.raises(UsageError, match=shown):
        other.load_state_dict(saver.state_dict())
    assert other.state_dict() == before


def test_a_state_in_format_1_still_opens(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"index": {i}}}\n' for i in range(10)))
    loader = Loader(tmp_path / "rows.jsonl", 4, True, 7, cache_dir=tmp_path / "cache")
    loader.load_state_dict(
        {
            "format": 1,
            "epoch": 0,
            "position": 4,
            "data": "13ee1d1f95764871",
            "rows": 10,
            "versions": [],
            "draws": [],
            "shuffle": True,
            "seed": 7,
        }
    )
    assert flat(loader) == flat(Loader(range(10), 4, True, 7))[4:]


def test_a_newer_or_unknown_state_is_refused():
    loader = Loader(range(3), 1)
    with pytest.raises(NewerFormatError, match=r"format 2.*Upgrade"):
        loader.load_state_dict({"format": 2})
    for state in ({}, None, {**loader.state_dict(), "position": -1}):
        with pytest.raises(UsageError, match="not a loader's state"):
            loader.load_state_dict(state)


def test_repeat_upsamples_each_source_by_a_whole_factor():
    sources = [range(3), range(10, 12), range(20, 25)]
    expected = [0, 1, 2, 10, 11, 10, 11, 10, 11]
    assert flat(Loader(sources, 4, repeat=[1, 3, 0])) == expected
    assert sorted(flat(Loader(sources, 4, shuffle=True, repeat=[1, 3, 0]))) == sorted(expected)


def test_weights_give_exact_shares_and_use_the_rows_of_a_source_evenly():
    loader = Loader([range(900), range(1000, 1100)], 64, shuffle=True, weights=[0.25, 0.75])
    uses = Counter()
    for _ in range(4):
        rows = flat(loader)
        uses.update(rows)
        assert (len(rows), sum(row < 1000 for row in rows)) == (1000, 250)
        assert 80 < sum(row < 1000 for row in rows[:500]) < 170
        for source in (range(900), range(1000, 1100)):
            assert max(uses[row] for row in source) - min(uses[row] for row in source) <= 1
    assert len(uses) == 1000


def test_rank_and_world_size_come_from_the_environment_unless_given(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert flat(Loader(range(6), 1)) == [1, 4]
    assert flat(Loader(range(6), 1, rank=2)) == [2, 5]
    assert flat(Loader(range(6), 1, world_size=1)) == list(range(6))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"prefetch": -1}, "prefetch=-1"),
        ({"rank": 2, "world_size": 2}, "rank=2 does not fit world_size=2"),
        ({"world_size": 2}, "rank=None"),
        ({"last_batch": "wrap"}, "keep, drop, pad"),
        ({"batch_format": "jax"}, "numpy, torch, pandas, arrow"),
        ({"columns": ["idx"]}, r"\['idx'\].*\['index'\]"),
        ({"repeat": [1]}, "each of the 2 sources"),
        ({"repeat": [1, 1.5]}, "whole numbers"),
        ({"weights": [1, 1]}, "shuffle=True"),
        ({"weights": [1, -1], "shuffle": True}, "not negative"),
        ({"weights": [1, 1e-9], "shuffle": True}, "Source 1"),
        ({"version": 1}, "published dataset"),
        ({"cache_dir": "memory://cache"}, "local disk"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        Loader([range(3), range(4)], **{"batch_size": 2, **options})


def test_cycling_over_no_steps_is_an_error_and_not_a_hang():
    with pytest.raises(UsageError, match="no step of 4 rows"):
        next(Loader(pa.table({"index": [1]}), 4, last_batch="drop").cycle())


def test_the_loader_and_step_checkpoints_import_no_heavy_library(tmp_path):
    program = (
        "import sys; from prefect_chunks import Loader, StepCheckpoints\n"
        "assert len(list(Loader([{'x': [1], 't': 'a'}, {'x': [], 't': 'b'}], 1, True))) == 2\n"
        "with StepCheckpoints('.', keep=1).save(1) as path: path.write_text('x')\n"
        "print(*{'prefect', 'torch', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).strip() == b""

"""An option that we lack is refused with the name of the one to use."""

import inspect
from dataclasses import fields
from functools import partial
from pathlib import Path

import datasets
import pytest

from prefect_chunks import map_chunks, map_direct, plan, step
from prefect_chunks.engine.options import Options
from prefect_chunks.storage.errors import UsageError

THEIRS = set(inspect.signature(datasets.Dataset.map).parameters) - {"self"}
LACKING = sorted(THEIRS - {option.name for option in fields(Options)})
JOBS = {"map_chunks": map_chunks, "fn": map_chunks.fn, "map_direct": map_direct, "plan": plan}


@pytest.fixture(params=[*JOBS, "step", "decorator"])
def call(request, out):
    if request.param in JOBS:
        return partial(JOBS[request.param], range(1), dict, out)
    return partial(step, dict) if request.param == "step" else step


def test_each_argument_of_datasets_map_that_we_lack_has_advice(call, out):
    for name in set(LACKING) - {"function"}:
        with pytest.raises(UsageError, match=f"{name} is an option of datasets.map only"):
            call(**{name: 2})
    for name, ours in {"num_proc": "workers", "with_rank": "gpus", "desc": "name="}.items():
        with pytest.raises(UsageError, match=ours):
            call(**{name: 2})
    assert not Path(out).exists()


def test_a_misspelt_option_gets_the_nearest(call):
    with pytest.raises(UsageError, match=r"no option 'batchsize'.*nearest is 'batch_size'"):
        call(batchsize=2)


def test_what_belongs_elsewhere_is_sent_there(out):
    with pytest.raises(UsageError, match="Give it to the job"):
        step(dict, features={"n": "int8"})
    with pytest.raises(UsageError, match="as transform"):
        map_chunks(range(1), function=dict, output=out)


def test_the_page_on_porting_names_every_argument():
    page = (Path(__file__).parents[2] / "docs/porting.md").read_text()
    assert [name for name in THEIRS if f"`{name}`" not in page] == []

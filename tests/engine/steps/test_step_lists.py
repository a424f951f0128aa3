"""In a list of steps, `remove_columns` acts at the end, and spares what the last step returns."""

import pytest

from prefect_chunks import map_direct


def each(function, value):
    return list(map(function, value)) if isinstance(value, list) else function(value)


def strip(given):
    return {"text": each(str.strip, given["text"])}


def count(given):
    return {"length": each(len, given["text"])}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("steps", "row"),
    [([strip, count], {"length": 2}), ([count, strip], {"length": 4, "text": "ab"})],
)
def test_a_removed_column_is_kept_only_if_the_last_step_returns_it(out, steps, row, batched):
    options = {"remove_columns": ["text"], "batched": batched, "workers": 0}
    assert map_direct([{"text": " ab "}], steps, out, **options).load().to_list() == [row]

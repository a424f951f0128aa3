"""The reason that a run and a plan give for their work is the true one."""

from jobs import numbered

from prefect_chunks import map_direct, plan, step

ROWS = numbered(range(4))


def scaled(row, factor=1):
    return {"scaled": row["n"] * factor}


def doubled(batch):
    return {"doubled": [2 * n for n in batch["n"]]}


def test_a_change_since_a_trial_is_named(out):
    map_direct(ROWS, scaled, out, fn_kwargs={"factor": 2}, limit=2, workers=0)
    assert plan(ROWS, scaled, out, fn_kwargs={"factor": 3}).reasons == [
        "fn_kwargs['factor'] changed"
    ]
    assert plan(ROWS, scaled, out, fn_kwargs={"factor": 2}).calls == 2


def test_independent_is_named_and_not_the_batch_size(out):
    map_direct(ROWS, doubled, out, batched=True, workers=0)
    assert plan(ROWS, doubled, out, batched=True, independent=True).reasons == [
        "independent changed"
    ]


def test_a_new_step_in_the_place_of_a_renamed_one_is_not_taken_for_it(out, caplog):
    map_direct(ROWS, step(scaled), out, workers=0)
    steps = [step(doubled, batched=True), step(scaled, name="times")]
    assert map_direct(ROWS, steps, out, workers=0).steps["times"].calls == 0
    assert "About to repeat" not in caplog.text


def test_a_step_that_is_no_longer_the_last_says_so(out, caplog):
    map_direct(ROWS, step(scaled), out, workers=0)
    map_direct(ROWS, [step(scaled), step(doubled, batched=True)], out, workers=0)
    assert "0 calls to make and 4 reused: steps were added or removed" in caplog.text

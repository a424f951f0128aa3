"""Jobs of several steps give what a plain loop gives, and pay only for what changed."""

import collections
import datetime as dt
import random
import uuid

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from jobs import checkpoints, files, numbered, run, script, write_jsonl

from prefect_chunks import load, load_errors, map_direct, plan, step
from prefect_chunks.storage.errors import RunFailedError, UsageError
from prefect_chunks.storage.folder import open_folder
from prefect_chunks.storage.ledger import Results
from prefect_chunks.storage.versions import read_manifest


def calls(result):
    return [counts.calls for counts in result.steps.values()]


def split(row):
    return [{"word": word} for word in row["text"].split()]


def ask(row):
    return {"reply": f"{row['word']}:{uuid.uuid4().hex}"}


def parse(row):
    return {"answer": row["reply"].split(":")[0]}


def texts(count):
    return [{"id": n, "text": f"a{n} b{n}"} for n in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_edit_costs_only_the_steps_and_rows_that_it_touches(place, workers):
    rows = texts(6)

    def cost(*steps):
        job = write_jsonl(f"{place}/in.jsonl", rows), steps, f"{place}/out"
        forecast = plan(*job, chunk_size=4)
        result = map_direct(*job, chunk_size=4, workers=workers)
        assert not forecast.exact or calls(forecast) == calls(result)
        assert checkpoints(f"{place}/out") == []
        found = [(row["id"], row["answer"].lower()) for row in result.load()]
        assert found == [(row["id"], word) for row in rows for word in row["text"].split()]
        return calls(result)

    assert cost(split, step(ask), parse) == [6, 12, 12]
    assert cost(split, step(ask), lambda row: {"answer": parse(row)["answer"].upper()}) == [
        0,
        0,
        12,
    ]
    rows[2]["text"] = "a2 other"
    assert cost(split, step(ask), parse) == [1, 1, 1]
    rows = [{**row, "unread": 1} for row in rows]
    assert cost(lambda row: list(split(row)), step(ask), parse) == [6, 0, 0]


def test_a_step_can_be_added_before_or_after_one_that_is_paid_for(out):
    words = [{"word": "a"}, {"word": "b"}]
    first = map_direct(words, ask, out, workers=0).load()["reply"][:]
    for steps, cost in [
        ([step(ask), parse], [0, 2]),
        ([lambda row: {"word": row["word"].strip()}, step(ask)], [2, 0]),
        ([step(ask, name="renamed")], [0]),
    ]:
        result = map_direct(words, steps, out, workers=0)
        assert (calls(result), result.load()["reply"][:]) == (cost, first)


def test_plain_functions_that_stand_together_are_one_step_and_equal_names_get_a_suffix(out):
    steps = [split, ask, step(ask), step(ask), parse]
    result = map_direct(texts(1), steps, out, workers=0)
    assert list(result.steps) == ["split+ask", "ask", "ask_2", "parse"]
    assert calls(result) == [1, 2, 2, 2]


def test_a_function_that_is_used_twice_keeps_each_steps_results_as_the_other_comes_and_goes(out):
    def double(row):
        return {"n": 2 * row["n"]}

    def score(row):
        return {"score": row["n"] + 1}

    def calls(*first):
        steps = [*first, step(double), step(score, name="after")]
        result = map_direct(numbered([1, 2, 3]), steps, out, workers=0)
        assert result.load()["score"] == [3, 5, 7]
        return [counts.calls for counts in result.steps.values()]

    before = step(score, name="before")
    assert [calls(), calls(before), calls()] == [[3, 3], [3, 0, 0], [0, 0]]


def test_two_steps_of_one_version_never_share_results(out):
    def double(row):
        return {"n": 2 * row["n"]}

    def negate(row):
        return {"n": -row["n"]}

    map_direct(
        numbered([0, 1, 2]), [double, step(lambda row: {}), negate], out, version="1", workers=0
    )
    result = map_direct(
        numbered([1, 2, 4]), [step(lambda row: {}), negate], out, version="1", workers=0
    )
    assert result.load()["n"][:] == [-1, -2, -4]


def test_an_earlier_step_stores_only_what_it_returns_and_the_last_is_stored_once(out):
    map_direct(texts(4), [split, step(ask), parse], out, workers=0)
    folder = open_folder(out)
    steps = read_manifest(folder).by_step(folder)
    assert [Results.read(chunks[0]).table.column_names for chunks in steps] == [
        ["word"],
        ["reply"],
        ["id", "text", "word", "reply", "answer"],
    ]
    assert len([name for name in files(out) if name.endswith(".arrow")]) == 3


VALUES = [
    1,
    1.5,
    None,
    {"b": 1, "a": [1, 2.5]},
    {"a": None},
    {},
    "text",
    [],
    [{"x": 1}, {"y": 2}],
    2**70,
]


@pytest.mark.parametrize("chunk_size", [1, 3, 20])
@pytest.mark.parametrize("values", [VALUES, VALUES[:3], VALUES[3:6], [[1], [2.5, 1]], [b"x", None]])
@pytest.mark.parametrize("batched", [False, True])
def test_a_later_step_sees_each_value_as_it_was_returned(out, chunk_size, values, batched):
    def make(given):
        index = given["index"]
        return {"v": [values[n] for n in index] if batched else values[index]}

    steps = [step(make, batched=batched, batch_size=2), lambda row: {"seen": repr(row["v"])}]
    options = {"workers": 0, "chunk_size": chunk_size, "remove_columns": ["v"]}
    result = map_direct(range(len(values)), steps, out, **options)
    assert result.load()["seen"][:] == list(map(repr, values))


def random_value(chance, kind):
    if chance.random() < 0.15:
        return None
    if kind == "number":
        return chance.choice([1, 2.0, 2.5])
    if kind == "list":
        return [random_value(chance, "object") for _ in range(chance.randrange(3))]
    return {key: random_value(chance, "number") for key in chance.sample("ab", chance.randrange(3))}


@pytest.mark.parametrize("seed", range(30))
def test_a_step_that_is_added_later_sees_each_value_as_it_was_returned(out, seed):
    chance = random.Random(seed)
    kind = chance.choice(["number", "object", "list"])
    values = [random_value(chance, kind) for _ in range(chance.randint(2, 5))]
    options = {"workers": 0, "chunk_size": chance.choice([2, 20]), "keep_versions": 1}
    size, is_kept = chance.choice([1, 2, 9]), chance.random() < 0.5

    def make(batch):
        return {"v": [values[n] for n in batch["index"]]}

    first, rows = step(make, batched=True, batch_size=size, independent=True), range(len(values))
    alone = map_direct(rows, first, out, **options).load()
    if is_kept:
        map_direct(rows, lambda row: {}, out, **options)
    result = map_direct(rows, [first, lambda row: {"seen": repr(row["v"])}], out, **options)
    assert (calls(result)[0], result.load()["seen"][:]) == (0, list(map(repr, values)))
    assert result.load()["v"][:] == alone["v"][:]


def test_a_step_that_is_added_later_sees_a_value_that_replaced_only_some_of_a_column(out):
    rows, clip = [{"v": -0.5}, {"v": 0.5}], step(lambda row: {"v": 0} if row["v"] < 0 else {})
    map_direct(rows, clip, out, workers=0, chunk_size=2)
    result = map_direct(rows, [clip, lambda row: {"seen": repr(row["v"])}], out, workers=0)
    assert (calls(result), result.load()["seen"][:]) == ([0, 2], ["0", "0.5"])


def test_vectors_with_some_integers_are_stored_once(out):
    map_direct(range(2), lambda row: {"v": [0, 0.5] * 50}, out, workers=0)
    folder = open_folder(out)
    assert not any(Results.read(s).ledger.exact for s in read_manifest(folder).results(folder))


@pytest.mark.parametrize("later", [[], [lambda row: {}]])
def test_numbers_of_both_kinds_join_a_date_that_only_a_later_batch_has(out, later):
    def make(batch):
        day = dt.date(2020, 1, 2) if batch["index"][0] else None
        return {"v": [{"n": n, "day": day} for n in (1, 1.5)]}

    steps = [step(make, batched=True, batch_size=2), *later]
    found = map_direct(range(4), steps, out, workers=0, chunk_size=4).load()["v"][:]
    assert [v["day"] for v in found] == [None, None, dt.date(2020, 1, 2), dt.date(2020, 1, 2)]


def test_columns_between_steps_reach_the_output_in_their_natural_types(out):
    def make(row):
        return {
            "turn": {"role": "user"},
            "vector": np.ones(2, "float32"),
            "day": dt.date(2020, 1, 2),
        }

    alone = map_direct(range(3), make, f"{out}1", workers=0).load()
    chained = map_direct(range(3), [step(make), lambda row: {}], out, workers=0).load()
    assert (chained.features, chained.to_list()) == (alone.features, alone.to_list())


def test_a_later_step_tells_an_absent_column_from_a_null_and_siblings_share_nothing(out):
    def fan(row):
        return [{}, {"x": None}, {"tags": ["own"]}]

    def look(row):
        row["tags"].append("seen")
        return {"has": "x" in row, "count": len(row["tags"])}

    found = map_direct([{"tags": []}], [step(fan), look], out, workers=0).load()
    assert (found["has"][:], found["count"][:]) == ([False, True, False], [1, 1, 2])


def test_the_rows_that_a_plain_function_makes_of_one_share_nothing(out):
    def add_turn(row):
        row["messages"].append(row["style"])
        return row

    steps = [lambda row: [{"style": "short"}, {"style": "long"}], add_turn]
    found = map_direct([{"messages": ["q"]}], steps, out, workers=0).load()
    assert found["messages"][:] == [["q", "short"], ["q", "long"]]


def group(batch):
    return {"group": [",".join(batch["word"])] * len(batch["word"])}


@pytest.mark.parametrize("seed", range(6))
def test_batches_are_cut_from_each_file_whatever_the_chunks(tmp_path, out, seed):
    chance, expected = random.Random(seed), []
    for name in "abc":
        rows = [
            {"text": " ".join(f"{name}{n}-{k}" for k in range(chance.randrange(4)))}
            for n in range(9)
        ]
        write_jsonl(tmp_path / f"{name}.jsonl", rows)
        words = [word for row in rows for word in row["text"].split()]
        for start in range(0, len(words), 5):
            expected += group({"word": words[start : start + 5]})["group"]
    steps = [split, step(group, batched=True, batch_size=5), step(lambda row: {"t": row["text"]})]
    for number, size in enumerate(chance.sample([1, 2, 4, 7, None], 3)):
        result = map_direct(tmp_path / "*.jsonl", steps, out, chunk_size=size, workers=0)
        assert result.load()["group"][:] == expected
        assert all(row["word"] in row["t"].split() for row in result.load())
        assert (result.calls > 0) == (number == 0)


def test_an_upstream_jobs_chunk_size_costs_a_batch_job_downstream_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("prefect_chunks.storage.publish._LARGE", 0)  # A file for each chunk.
    costs = []
    for size in (7, 13):
        map_direct(texts(50), split, tmp_path / "up", chunk_size=size, workers=0)
        result = map_direct(
            tmp_path / "up", group, tmp_path / "down", batched=True, batch_size=8, workers=0
        )
        costs.append(result.calls)
    assert costs == [13, 0]


def test_a_step_that_regroups_rows_must_remove_the_others_before_a_later_step_is_paid(out):
    def pairs(batch):
        return {"word": ["+".join(batch["word"])]}

    steps = [split, step(pairs, batched=True, batch_size=4), ask]
    with pytest.raises(RunFailedError, match=r"pairs chunk 0.*remove_columns=\['id', 'text'\]"):
        map_direct(texts(4), steps, out, workers=0)
    result = map_direct(texts(4), steps, out, workers=0, remove_columns=["id", "text"])
    assert (calls(result), result.load()["word"][:]) == ([0, 0, 2], ["a0+b0+a1+b1", "a2+b2+a3+b3"])


def test_a_steps_remove_columns_applies_at_once_and_the_jobs_at_the_end(out):
    steps = [step(split, remove_columns="text"), lambda row: {"seen": sorted(row)}]
    result = map_direct(texts(1), steps, out, workers=0, remove_columns=["id"])
    assert result.load()[0] == {"word": "a0", "seen": ["id", "word"]}


def test_a_trial_tries_all_steps_on_the_first_rows_and_the_full_run_reuses_it(out):
    job = texts(10), [split, step(ask), parse], out
    trial = map_direct(*job, limit=2, workers=0)
    assert (trial.version, trial.load()["answer"][:]) == (None, ["a0", "b0", "a1", "b1"])
    forecast = plan(*job)
    assert (forecast.exact, calls(forecast)) == (False, [8, 16, 16])
    assert calls(map_direct(*job, workers=0)) == [8, 16, 16]


def test_rows_set_aside_in_any_step_are_named_by_their_source_and_alone_retried(tmp_path, out):
    def picky(row):
        assert row["word"] != "b1" or (tmp_path / "mended").exists()
        return {}

    job = write_jsonl(tmp_path / "in.jsonl", texts(3)), [split, step(picky), step(ask)], out
    assert map_direct(*job, max_errors=1, workers=0).errors == 1
    (error,) = load_errors(out)
    assert (error["step"], error["place"].endswith("in.jsonl, line 2")) == ("picky", True)
    again = map_direct(*job, max_errors=1, workers=0)
    assert (calls(again), again.published) == ([0, 1, 0], False)
    (tmp_path / "mended").touch()
    assert (calls(map_direct(*job, workers=0)), len(load(out))) == ([0, 1, 1], 6)


def test_a_step_inherits_only_what_it_accepts(out):
    def scale(batch, factor, offset=0):
        return {"n": [n * factor + offset for n in batch["n"]]}

    steps = [step(scale, batched=True, fn_kwargs={"offset": 1}), lambda row, name: {name: row["n"]}]
    result = map_direct(
        numbered([1, 2]), steps, out, fn_kwargs={"factor": 10, "name": "m"}, workers=0
    )
    assert result.load()["m"][:] == [11, 21]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: step(ask, chunk_size=3), {}, "no option 'chunk_size'"),
        (lambda: step(ask, independent=True), {}, "needs batched"),
        (lambda: step(ask, fn_kwargs={"typo": 1}), {}, "'typo', which the step ask"),
        (lambda: step(ask), {"version": "1"}, r"step\(ask, version="),
    ],
)
def test_an_option_in_the_wrong_place_is_refused(out, make, options, message):
    with pytest.raises(UsageError, match=message):
        map_direct(texts(1), make(), out, **options)


@pytest.mark.parametrize("batched", [False, True])
def test_input_columns_and_indices_are_passed_as_datasets_passes_them(out, batched):
    def label(text, id, index):
        return {
            "label": list(map(str, zip(text, id, index, strict=True)))
            if batched
            else str((text, id, index))
        }

    options = {
        "input_columns": ["text", "id"],
        "with_indices": True,
        "batched": batched,
        "batch_size": 2,
    }
    for rows, cost in [(texts(6), 6), (texts(8), 2), (texts(8)[2:], 6)]:
        result = map_direct(rows, label, out, workers=0, chunk_size=3, **options)
        assert (
            result.load().to_list()
            == datasets.Dataset.from_list(rows).map(label, **options).to_list()
        )
        assert result.calls == cost // (2 if batched else 1)


def test_a_column_that_is_not_read_need_not_fit_python(tmp_path, out):
    far = pa.array([0, 16 * 10**17], pa.timestamp("us"))
    pq.write_table(pa.table({"n": [1, 2], "at": far}), tmp_path / "in.parquet")
    steps = [step(lambda row: {"m": row["n"]}), lambda row: {"sum": row["n"] + row["m"]}]
    assert map_direct(tmp_path / "in.parquet", steps, out, workers=0).load()["sum"][:] == [2, 4]


def test_a_counter_or_a_model_is_stored_as_it_was_when_returned(out):
    class Tally(pydantic.BaseModel):
        seen: list[int] = []

    counts, tally = collections.Counter(), Tally()

    def count(row):
        counts["n"], tally.seen[:] = row["index"], [row["index"]]
        return {"counts": counts, "tallies": [tally]}

    found = map_direct(range(3), count, out, workers=0, chunk_size=3).load()
    assert [(row["counts"]["n"], row["tallies"][0]["seen"]) for row in found] == [
        (n, [n]) for n in range(3)
    ]


@pytest.mark.parametrize("value", [object(), {1: "a"}, np.ones(1, complex)])
@pytest.mark.parametrize("options", [{}, {"max_errors": 1000, "retries": 3}, {"concurrency": 2}])
def test_the_first_result_that_cannot_be_stored_stops_the_steps_calls(out, value, options):
    made = []

    def odd(row):
        made.append(1)
        return {"v": value}

    with pytest.raises(RunFailedError, match="Column 'v' cannot be stored"):
        map_direct(range(2000), odd, out, workers=0, **options)
    assert len(made) <= (12 if "concurrency" in options else 1)


def test_a_direct_run_and_the_flows_function_use_no_server_and_the_former_no_prefect(tmp_path):
    script(
        tmp_path / "pipeline.py",
        """
        import os, sys
        from prefect_chunks import step

        LOADED_BY = os.getpid()

        @step(name="look", workers=1)
        def first(row):
            return {"prefect": "prefect" in sys.modules}

        steps = [first, lambda row: {"n": row["index"]}]
        """,
    )
    code = """
        import sys
        from prefect_chunks import map_direct
        result = map_direct(range(2), "pipeline:steps", "out")
        print(list(result.steps), "prefect" in sys.modules, result.load()["prefect"][:])
        from prefect_chunks import map_chunks
        print(map_chunks.fn(range(3), "pipeline:steps", "out").calls)
    """
    done = run(script(tmp_path / "main.py", code), cwd=tmp_path)
    assert done.stdout == "['look', 'lambda'] False [False, False]\n2\n"
    assert "server" not in done.stderr


def test_a_decorated_step_of_a_module_is_imported_by_its_workers(tmp_path):
    module = """
        import os, sqlite3
        from prefect_chunks import step
        CONNECTION = sqlite3.connect(":memory:", check_same_thread=False)

        @step(workers=2)
        def double(row):
            return {"double": CONNECTION.execute("select 2 * ?", [row["index"]]).fetchone()[0]}

        @step(workers=1)
        class Locate:
            def __call__(self, row):
                return {"pid": os.getpid() + CONNECTION.total_changes}
    """
    job = """
        import os, mine
        from prefect_chunks import map_direct
        rows = map_direct(range(4), [mine.double, mine.Locate], "out", chunk_size=2).load()
        assert rows["double"][:] == [0, 2, 4, 6] and os.getpid() not in rows["pid"]
    """
    script(tmp_path / "mine.py", module)
    assert "8 calls made" in run(script(tmp_path / "job.py", job), cwd=tmp_path).stderr


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"batched": True, "independent": True}])
def test_a_chunk_that_an_earlier_step_emptied_has_no_say_in_the_types(out, options):
    def retype(given):
        return {"n": list(map(str, given["n"])) if options else str(given["n"])}

    steps = [lambda row: [] if row["n"] < 4 else {"kept": True}, step(retype, **options)]
    source = datasets.Dataset.from_list(numbered(range(8)))
    for limit in (8, None):
        result = map_direct(source, steps, out, chunk_size=2, workers=0, limit=limit)
        assert result.load().to_list() == [{"n": str(n), "kept": True} for n in range(4, 8)]

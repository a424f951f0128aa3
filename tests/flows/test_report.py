"""The report that a run leaves in Prefect, read back from the server and rendered as Markdown."""

import base64
import time
from xml.etree import ElementTree

import pytest
from jobs import failing, numbered, squarer, write_jsonl
from operating import Api, Report
from prefect import flow
from prefect.settings import (
    PREFECT_API_KEY,
    PREFECT_API_URL,
    PREFECT_CLOUD_API_URL,
    temporary_settings,
)
from prefect.utilities.names import generate_slug

from prefect_chunks import map_chunks, step
from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.flows.naming import run_name
from prefect_chunks.flows.sample import is_cloud
from prefect_chunks.flows.timeline import timeline

HOSTILE = "<script>x</script> ![x](http://127.0.0.1:1/x) `a` \\| b | **c**\n\n# [d](e) <b>"


def bars(url):
    svg = ElementTree.fromstring(base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")))
    return [bar.get("fill") for bar in svg.findall("{*}rect")]


@pytest.fixture
def report(prefect_server, tmp_path):
    def run(source, transform, output="out", **options):
        options = {"workers": 0, "chunk_size": 2, "return_state": True} | options
        state = map_chunks(source, transform, tmp_path / output, **options)
        api, run = Api(prefect_server), str(state.state_details.flow_run_id)
        (artifact,) = api.artifacts(run, "markdown")
        shown = Report(artifact["data"])
        shown.state, shown.run = state, api.ask(f"/flow_runs/{run}")
        shown.progress = api.artifacts(run, "progress")
        return shown

    return run


def test_reports_follow_a_job_through_failure_resume_and_growth(report, tmp_path):
    source, log = write_jsonl(tmp_path / "rows.jsonl", numbered(range(6))), tmp_path / "log"
    failing(log, 5)
    failed = report(source, squarer(log))
    assert failed.title == "Failed: nothing was published"
    assert failed.counts("Chunks", "reused", "computed", "failed", "not done") == [0, 2, 1, 0]
    assert failed.counts("Calls", "made", "reused", "kept") == [6, 0, 5]
    assert failed.column("Rows finished") == ["5 of 6"]
    assert "What changed" not in failed.text
    assert "cannot square 5" in failed.text
    good, also_good, bad = bars(failed.page.find(".//img").get("src"))
    assert good == also_good != bad
    assert failed.tables[-1][1:] == [["n", "int64"], ["square", "int64"]]
    assert failed.blocks[-3:] == [f"n: {n}\nsquare: {n * n}\n" for n in range(3)]

    failing(log)
    resumed = report(source, squarer(log))
    assert resumed.title == "Published version 1: 6 rows"
    assert resumed.counts("Chunks", "reused", "computed", "failed", "not done") == [2, 1, 0, 0]
    assert resumed.counts("Calls", "made", "reused", "kept") == [1, 5, 6]
    assert (resumed.changes, resumed.run["state_name"]) == ([], "Completed")
    assert report(source, squarer(log)).title == "Nothing changed: 6 rows"
    write_jsonl(source, numbered(range(8)))
    assert report(source, squarer(log)).changes == ["the input went from 6 to 8 rows"]


def test_a_trial_is_named_as_one_and_shows_its_rows_whole(report, tmp_path):
    def answer(row):
        return {"answer": f"To {row['n']}:\n" + "a long reply, " * 100 + "the end."}

    source = write_jsonl(tmp_path / "rows.jsonl", numbered(range(40)))
    report(source, None)
    trial = report(source, answer, limit=5)
    assert trial.title == "Trial: 5 rows. Nothing was published"
    assert (trial.run["name"], trial.run["state_name"]) == ("trial: answer → out", "Trial")
    assert all(trial.has_unbroken(answer(row)["answer"]) for row in numbered(range(5)))
    assert "input went" not in trial.text
    assert trial.state.result().load()["n"][:] == list(range(5))
    assert "And 10 more rows" in report(source, answer, limit=30).text


def test_rows_set_aside_show_in_the_state_and_title_and_are_grouped_by_kind(report, tmp_path):
    cause = "the service says: " + "try again later, " * 30 + "your quota is spent"

    def ask(row):
        if row["n"] < 4:
            raise ConnectionError(cause)
        return {"known": {9: True}[row["n"]]}

    source = write_jsonl(tmp_path / "monday/rows.jsonl", numbered(range(10)))
    shown = report(source, ask, max_errors=9)
    assert shown.title == "Published version 1: 1 row, 9 set aside"
    assert (shown.run["state_type"], shown.run["state_name"]) == (
        "COMPLETED",
        "CompletedWithErrors",
    )
    assert shown.state.result().errors == 9
    assert (shown.column("Rows finished"), shown.counts("Rows", "set aside")) == (["1 of 10"], [9])
    assert shown.has_unbroken("5 rows: KeyError KeyError: 4")
    assert "And 2 rows with other messages" in shown.text
    assert shown.has_unbroken(f"{cause} 4 rows, the first at {source}, line 1")
    assert "show OUTPUT --errors" in shown.text

    again = report(source, ask, max_errors=9)
    assert (again.title, again.changes) == ("Nothing changed: 1 row, 9 set aside", [])
    assert "set aside are tried again" in again.text
    assert "more calls failed than max_errors=3 allows" in report(source, ask, max_errors=3).text
    failed = report(source, ask, chunk_size=1, output="other").text
    assert "3 more failed with the same error. chunk 4 failed" in failed

    def call():
        return map_chunks(source, ask, tmp_path / "out", workers=0, max_errors=9)

    assert call().errors == flow(call)().errors == 9


def test_a_run_that_fails_at_its_last_record_is_not_shown_as_finished(report, tmp_path):
    def slow(row):
        time.sleep(0.5)  # A step shorter than a second has no progress bar.
        return {}

    (source := tmp_path / "rows.jsonl").write_text('{"n": 0}\n{"n": 1}\n{"n": 2}\n{"n": ?}\n')
    failed = report(source, slow, chunk_size=1)
    assert failed.column("Rows finished") == ["3 of 4"]
    assert [bar["data"] for bar in failed.progress] == [75]


def test_a_job_of_several_steps_is_reported_by_step(report, tmp_path):
    def split(row):
        return [{"n": 2 * row["n"]}, {"n": 2 * row["n"] + 1}]

    def add(row, more):
        return {"sum": row["square"] + more}

    source, log = write_jsonl(tmp_path / "rows.jsonl", numbered(range(4))), tmp_path / "log"
    steps = [split, step(squarer(log)), add]
    failing(log, 7)
    failed = report(source, steps, fn_kwargs={"more": 1})
    assert failed.column("Step") == ["split", "square", "add"]
    assert failed.column("Rows finished") == ["4 of 4", "7 of 8", "not started"]
    assert failed.column("Calls kept") == ["4", "7", ""]
    assert "square chunk 1 failed" in failed.text
    failing(log)
    assert report(source, steps, fn_kwargs={"more": 1}).column("Calls made") == ["0", "1", "8"]
    edited = report(source, steps, fn_kwargs={"more": 2})
    assert edited.changes == ["add: fn_kwargs['more'] changed"]
    assert edited.run["name"] == "split then square then add → out"


def test_the_output_has_its_full_path(prefect_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = map_chunks(range(2), None, "out.csv", workers=0, return_state=True)
    shown = Api(prefect_server).report(str(state.state_details.flow_run_id))
    assert shown.has_unbroken(f"Output: {tmp_path / 'out.csv'}")


def test_prefect_cloud_gets_rows_only_in_a_trial(report, prefect_server, tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"note": "private words"}])
    with temporary_settings({PREFECT_CLOUD_API_URL: prefect_server, PREFECT_API_KEY: "unused"}):
        full, trial = report(source, None), report(source, None, limit=1)
    assert "private" not in full.text
    assert full.tables[-1] == [["Column", "Type"], ["note", "string"]]
    assert "private words" in trial.text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://api.prefect.cloud/api/accounts/a/workspaces/w", True),
        ("https://api.private.prefect.cloud/api", True),
        ("https://proxy.example/api/accounts/a/workspaces/w", True),
        ("https://prefect.cloud.example/api", False),
        ("http://127.0.0.1:4200/api", False),
    ],
)
def test_cloud_is_known_by_its_address_alone(url, expected):
    with temporary_settings({PREFECT_API_URL: url}):
        assert is_cloud() == expected


def test_only_a_name_that_prefect_made_up_is_replaced():
    job = {"transform": ["llm:split", "jobs/llm.py:ask"], "output": "s3://bucket/answers/"}
    assert {run_name(generate_slug(2), job) for _ in range(2000)} == {"split then ask → answers"}
    for typed in ("nightly-backfill", "new-prompt", "Second try", "otter"):
        assert run_name(typed, job) == typed


@pytest.mark.parametrize("max_errors", [0, 1])
def test_data_and_errors_in_a_report_stay_text(report, tmp_path, max_errors):
    def echo(row):
        if row["n"]:
            raise ValueError(HOSTILE)
        return {HOSTILE: HOSTILE}

    source = write_jsonl(tmp_path / "<i>rows.jsonl", numbered(range(2)))
    shown = report(source, echo, "<u>out", chunk_size=1, max_errors=max_errors)
    ours = {"page", "h2", "h3", "p", "ul", "li", "pre", "code", "img", "strong"}
    ours |= {"table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in shown.page.iter()} <= ours
    assert [image.get("alt") for image in shown.page.iter("img")] == ["Chunks over time"]
    assert "ValueError: <script>x</script>" in shown.text
    name, kind = shown.tables[-1][-1]
    assert (name[:8], kind) == ("<script>", "string")
    assert shown.has_unbroken(f"{HOSTILE}: {HOSTILE}")
    assert [bold.text for bold in shown.page.iter("strong")] == (["1 row"] if max_errors else [])


def test_rows_from_memory_stay_out_of_the_report(report):
    shown = report([{"note": "private words"}], None)
    assert shown.tables[-1] == [["Column", "Type"], ["note", "string"]]
    assert "private" not in shown.text


def test_a_run_that_fails_before_planning_has_a_report(report, tmp_path):
    assert "matches no file" in report(tmp_path / "absent", None).text


def test_a_failed_export_does_not_claim_that_nothing_was_published(report, tmp_path):
    (tmp_path / "out.csv" / "in-the-way").mkdir(parents=True)
    assert report(range(2), None, "out.csv").title == "Failed after publishing version 1"


def test_the_picture_of_very_many_chunks_is_small_and_shows_the_one_that_failed():
    outcomes = {n: Outcome(saved=True, started=n, ended=n + 1) for n in range(100_000)}
    outcomes[54_321] = Outcome(problem="failed", started=54_321, ended=54_322)
    picture = timeline(outcomes)
    assert len(picture) < 30_000
    assert len(set(bars(picture))) == 2

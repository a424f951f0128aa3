"""Operating a served job from Prefect's UI, in headless Chromium against a real server."""

import json
import os
import re
import signal
import time
import uuid
from contextlib import contextmanager

import pytest
import servers
from browsing import page_at, too_wide
from operating import COMMAND, Api, Project

pytestmark = pytest.mark.slow

STEPS = """
import hashlib
from llm import ask
from prefect_chunks import step

def normalise_the_wording_of_each_question(row):
    return {"question": row["question"].strip()}

def link(row):
    digest = hashlib.sha512(row["answer"].encode()).hexdigest()
    return {"url": f"https://example.com/{digest}", "a_long_name_" * 8: {"sha512": digest}}

steps = [normalise_the_wording_of_each_question, step(ask), link]
"""


@pytest.fixture(scope="module")
def api():
    with servers.prefect(ui=True) as url:
        yield Api(url)


@pytest.fixture(scope="module")
def page(api):
    with page_at(api.url.removesuffix("/api")) as page:
        yield page


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@contextmanager
def serving(api, project, workers):
    name = f"job-{uuid.uuid4().hex[:8]}"
    job = ["questions", "llm:ask", "answers", "--chunk-size", 5, "--workers", workers]
    job += ["--keep-versions", 3]
    with project.start(COMMAND, "serve", *job, "--name", name, PREFECT_API_URL=api.url):
        yield name


def choose(page, run, action):
    page.goto(f"/v2/runs/flow-run/{run}")
    page.get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name=action).click()
    dialog = page.get_by_role("alertdialog")
    dialog.get_by_role("button").last.click()
    dialog.wait_for(state="hidden")


def replace_code(editor, text):
    """By keys: on a busy machine the editor undoes the selection that `fill` makes."""
    editor.press("ControlOrMeta+a")
    editor.press("Backspace")
    editor.page.keyboard.insert_text(text)


def open_report(api, page, run):
    """Returns the report's element, once all of it is seen to lie inside its column."""
    page.goto(f"/v2/artifacts/artifact/{api.artifacts(run, 'markdown')[0]['id']}")
    title = page.get_by_role("heading", name=api.report(run).title).last
    page.get_by_role("columnheader", name="Calls kept").wait_for()
    report = title.locator("..")
    assert too_wide(report, page.get_by_role("link", name="report-").last) == []
    return report


def retry_makes_only_the_missing_calls(api, page, project, run, in_flight=0):
    assert not (project.folder / "answers/state.json").exists()
    choose(page, run, "Retry")
    assert api.ended(run, attempt=2)["name"] == "Completed"
    assert len(project.calls()) <= project.rows + in_flight
    assert project.is_answered()
    api.wait(lambda: {"chunk 0", "chunk 1"} <= set(api.tasks(run, "Cached")), "cached tasks")


def test_retry_after_a_failure_calls_only_for_the_rest_and_shows_cached_chunks(api, page, project):
    with serving(api, project, workers=0) as name:
        with project.calls_will("break", 12):
            run = api.start(name)
            assert api.ended(run)["name"] == "Failed"
        assert api.report(run).counts("Chunks", "computed", "failed") == [2, 2]
        assert api.report(run).counts("Calls", "made", "reused", "kept") == [14, 0, 12]
        shown = open_report(api, page, run)
        assert "line 13: ConnectionError" in " ".join(shown.inner_text().split())
        assert page.get_by_role("img", name="Chunks over time").evaluate("i => i.naturalWidth")

        wanted = {"task_runs": {"flow_run_id": {"any_": [run]}, "name": {"any_": ["chunk 3"]}}}
        (task,) = api.wait(lambda: api.ask("/task_runs/filter", wanted), "the failed chunk")
        page.goto(f"/v2/runs/task-run/{task['id']}")
        page.get_by_text("line 16: ConnectionError: the service is down").first.wait_for()
        retry_makes_only_the_missing_calls(api, page, project, run)

    page.goto(f"/v2/runs/flow-run/{run}")
    page.get_by_text("ask → answers").first.wait_for()
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_role("tabpanel", name="Task Runs").get_by_text("Cached").nth(1).wait_for()
    assert api.report(run).counts("Chunks", "reused") == [2]
    assert api.report(run).counts("Calls", "made", "reused", "kept") == [8, 12, 20]


def test_progress_moves_and_retry_after_a_crash_calls_only_for_the_rest(api, page, project):
    def shows(percent):
        bars = api.wait(lambda: api.artifacts(run, "progress"), "the progress artifact")
        api.wait(lambda: api.artifacts(run, "progress")[0]["data"] == percent, f"{percent}%")
        page.goto(f"/v2/artifacts/artifact/{bars[0]['id']}")
        page.get_by_text(f"{percent}%").first.wait_for()

    with serving(api, project, workers=0) as name:
        with project.calls_will("hold", 5):
            run = api.start(name)
            shows(25)
            project.switch("hold", 10)
            shows(50)
            api.wait(lambda: "chunk 1" in api.tasks(run, "Completed"), "the second chunk")
            os.kill(project.log()[0][1], signal.SIGKILL)
            assert api.ended(run)["name"] == "Crashed"
        retry_makes_only_the_missing_calls(api, page, project, run)
    assert all(bar["data"] in (50, 100) for bar in api.artifacts(run, "progress"))


@pytest.mark.parametrize("workers", [0, 1])
def test_cancel_stops_the_calls_and_keeps_their_results_for_a_retry(api, page, project, workers):
    project.add(220)  # Two minutes of slow calls.
    with serving(api, project, workers) as name:
        with project.calls_will("slow", 10):
            run = api.start(name)
            api.wait(lambda: len(project.calls()) > 12, "some calls")
            choose(page, run, "Cancel")
            asked = time.time()
            assert api.ended(run)["name"] == "Cancelled"
            api.wait(lambda: api.artifacts(run, "markdown"), "the report")
            assert project.log()[-1][2] < asked + 20
        stopped, made = api.report(run), len(project.calls())
        assert stopped.title == "Stopped: nothing was published"
        assert stopped.counts("Calls", "made", "reused", "kept") == [made, 0, made]
        assert stopped.column("Rows finished") == [f"{made} of 240"]
        bar = f"{made} of 240 rows"
        api.wait(lambda: api.artifacts(run, "progress")[0]["description"].startswith(bar), bar)
        retry_makes_only_the_missing_calls(api, page, project, run, in_flight=1)
    assert api.report(run).counts("Calls", "reused") == [made]
    assert api.report(run).counts("Chunks", "reused") == stopped.counts("Chunks", "computed")


def test_a_trial_from_the_form_keeps_its_name_and_shows_its_rows_as_text(api, page, project):
    hostile = ' <img src="/x" alt="injected"> ![injected](/x) [injected](/x) ` | **b** '
    hostile += "https://example.com/" + "0123456789abcdef" * 12
    with serving(api, project, workers=0) as name:
        page.goto(f"/v2/deployments/deployment/{api.deployment(name)['id']}/run")
        page.get_by_role("textbox", name="Run Name").fill("new-prompt")
        form = page.get_by_role("tabpanel", name="Form")
        form.get_by_role("textbox", name="output", exact=True).fill("from-the-form")
        form.get_by_role("spinbutton", name=re.compile("^limit")).fill("5")
        form.get_by_role("spinbutton", name="concurrency").fill("3")
        form.get_by_role("textbox", name="rate_limit").fill("1000/second")
        replace_code(form.locator(".cm-content").first, json.dumps({"suffix": hostile}))
        assert form.get_by_role("tab").all_inner_texts() == ["One", "Several"]
        with page.expect_response("**/create_flow_run") as answer:
            page.get_by_role("button", name="Submit").click()
        assert answer.value.ok, answer.value.text()
        run = answer.value.json()["id"]
        assert api.ended(run)["name"] == "Trial"
    found = api.ask(f"/flow_runs/{run}")
    assert (found["name"], found["parameters"]["concurrency"]) == ("new-prompt", 3)
    assert found["parameters"]["keep_versions"] == 3  # Which the form does not show.

    shown = open_report(api, page, run)
    text = "".join(shown.inner_text().split())
    assert all("".join(f"WHY {n}?{hostile}".split()) in text for n in range(5))
    assert str(project.folder / "from-the-form") in text
    assert shown.locator("img[alt=injected], a, strong").count() == 0


def test_a_run_of_three_steps_that_set_rows_aside_stands_out_and_fits_its_column(
    api, page, project
):
    (project.folder / "steps.py").write_text(STEPS)
    with project.calls_will("break", 17):
        job = ["questions", "steps:steps", "linked", "--workers", 0, "--max-errors", 5]
        project.run(COMMAND, "run", *job, "--chunk-size", 20, PREFECT_API_URL=api.url)
    wanted = {"flow_runs": {"name": {"any_": ["steps → linked"]}}}
    (run,) = api.ask("/flow_runs/filter", wanted)
    page.goto("/v2/runs")
    page.get_by_text("CompletedWithErrors").first.wait_for()
    shown = open_report(api, page, run["id"]).inner_text()
    assert "Published version 1: 17 rows, 3 set aside" in shown
    assert "3 rows in ask: ConnectionError" in shown

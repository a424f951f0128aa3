"""Operating a served job from Prefect's UI, in headless Chromium against a real server."""

import json
import os
import signal
import time
import uuid
from contextlib import contextmanager

import pytest
import servers
from browsing import page_at
from operating import COMMAND, Api, Project

pytestmark = pytest.mark.slow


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
    page.goto(f"/v2/artifacts/artifact/{api.artifacts(run, 'markdown')[0]['id']}")
    page.get_by_role("columnheader", name="Calls saved").wait_for()
    counts = page.get_by_role("table").first
    return dict(zip(*(counts.locator(tag).all_inner_texts() for tag in ("th", "td")), strict=True))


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
        counts = open_report(api, page, run)
        assert (counts["Computed"], counts["Failed"]) == ("2", "2")
        assert "line 13: ConnectionError" in " ".join(
            page.locator("pre").first.inner_text().split()
        )
        assert page.get_by_role("img", name="Chunks over time").evaluate("i => i.naturalWidth")
        retry_makes_only_the_missing_calls(api, page, project, run)

    page.goto(f"/v2/runs/flow-run/{run}")
    page.get_by_text("ask → answers").first.wait_for()
    page.get_by_role("tab", name="Task Runs").click()
    page.get_by_role("tabpanel", name="Task Runs").get_by_text("Cached").nth(1).wait_for()
    counts = open_report(api, page, run)
    assert (counts["Chunks reused"], counts["Calls made"], counts["Calls saved"]) == (
        "2",
        "8",
        "12",
    )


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
            (project.folder / "next").write_text("10")
            (project.folder / "next").replace(project.folder / "hold")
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
        assert "Stopped: nothing was published" in api.artifacts(run, "markdown")[0]["data"]
        retry_makes_only_the_missing_calls(api, page, project, run, in_flight=1)


def test_a_custom_run_from_the_form_takes_text_numbers_and_json(api, page, project):
    hostile = ' <img src="/x" alt="injected"> ![injected](/x) [injected](/x) ` | **b**'
    with serving(api, project, workers=0) as name:
        page.goto(f"/v2/deployments/deployment/{api.deployment(name)['id']}/run")
        form = page.get_by_role("tabpanel", name="Form")
        form.get_by_role("textbox", name="output", exact=True).fill("from-the-form")
        form.get_by_role("spinbutton", name="concurrency").fill("3")
        form.get_by_role("textbox", name="rate_limit").fill("1000/second")
        replace_code(form.locator(".cm-content").first, json.dumps({"suffix": hostile}))
        assert form.get_by_role("tab").all_inner_texts() == ["One", "Several"]
        with page.expect_response("**/create_flow_run") as answer:
            page.get_by_role("button", name="Submit").click()
        assert answer.value.ok, answer.value.text()
        run = answer.value.json()
        assert api.ended(run["id"])["name"] == "Completed"
    assert run["parameters"]["concurrency"] == 3
    assert project.is_answered(project.folder / "from-the-form", hostile)

    open_report(api, page, run["id"])
    sample = page.get_by_role("table").last
    assert '<img src="/x" alt="injected">' in sample.inner_text()
    assert sample.locator("img, a, strong").count() == 0

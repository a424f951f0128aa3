"""A user's project whose transform a test can count, break and hold, and a view of its runs."""

import json
import os
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

import httpx
import servers
from markdown_it import MarkdownIt

from prefect_chunks import load

COMMAND = str(Path(sys.executable).with_name("prefect-chunks"))
PREFECT = [sys.executable, "-m", "prefect"]
QUICK_POLLS = {"PREFECT_RUNNER_POLL_FREQUENCY": "1", "PREFECT_WORKER_QUERY_SECONDS": "1"}
FINAL = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")

JOBS = """
import os, time
from pathlib import Path

def reached(name, row):
    try:
        return row["id"] >= int(Path(f"{Path(__file__).parent}-{name}").read_text() or 0)
    except FileNotFoundError:
        return False

def ask(row, suffix=""):
    while reached("hold", row):
        time.sleep(0.05)
    if reached("slow", row):
        time.sleep(0.5)
    if reached("break", row):
        raise ConnectionError("the service is down")
    with Path(__file__).with_name("calls").open("a") as log:
        log.write(f"{row['id']} {os.getpid()} {time.time()}\\n")
    return {"answer": row["question"].upper() + suffix}

class Model:
    def __init__(self):
        self.note("load")

    def __del__(self):
        self.note("free")

    def note(self, event):
        with Path(__file__).with_name("models").open("a") as log:
            log.write(f"{os.getpid()} {event}\\n")

    def __call__(self, row):
        return ask(row)
"""


class Project:
    def __init__(self, folder, rows=20):
        self.folder, self.rows = folder, 0
        (folder / "questions").mkdir(parents=True)
        (folder / "llm.py").write_text(JOBS)
        (folder / "calls").touch()
        self.add(rows)

    def add(self, count):
        rows = [{"id": n, "question": f"why {n}?"} for n in range(self.rows, self.rows + count)]
        draft = self.folder / "draft"
        draft.write_text("".join(json.dumps(row) + "\n" for row in rows))
        draft.rename(self.folder / "questions" / f"{self.rows}.jsonl")
        self.rows += count

    @contextmanager
    def calls_will(self, behaviour, from_row):
        """Make calls `hold`, be `slow` or `break`, as a service would: the job stays the same."""
        self.switch(behaviour, from_row)
        try:
            yield
        finally:
            Path(f"{self.folder}-{behaviour}").unlink()

    def switch(self, behaviour, from_row):
        """Its file lies outside the project, since one inside would be part of the step."""
        draft = Path(f"{self.folder}-draft")
        draft.write_text(str(from_row))
        draft.replace(f"{self.folder}-{behaviour}")

    def log(self):
        """The row, process and time of each call that succeeded."""
        lines = map(str.split, (self.folder / "calls").read_text().splitlines())
        return [(int(row), int(pid), float(when)) for row, pid, when in lines]

    def calls(self):
        return sorted(row for row, _, _ in self.log())

    def models(self):
        """By process, when a model was loaded and freed."""
        events = {}
        for pid, event in map(str.split, (self.folder / "models").read_text().splitlines()):
            events.setdefault(int(pid), []).append(event)
        return events

    def is_answered(self, output=None, suffix=""):
        answers = list(load(output or self.folder / "answers")["answer"])
        return answers == [f"WHY {n}?{suffix}" for n in range(self.rows)]

    def run(self, *command, **environment):
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    def start(self, *command, **environment):
        return servers.process(command, cwd=self.folder, env=os.environ | QUICK_POLLS | environment)


class Report:
    """A run's report, rendered from its Markdown."""

    def __init__(self, markdown):
        parser = MarkdownIt("commonmark").enable("table")
        parser.validateLink = lambda url: True  # As in the UI, which shows SVG data URLs.
        self.page = ElementTree.fromstring(f"<page>{parser.render(markdown)}</page>")
        self.text = " ".join(" ".join(self.page.itertext()).split())
        self.title = self.page.find("h2").text
        self.blocks = ["".join(block.itertext()) for block in self.page.iter("pre")]
        self.changes = ["".join(item.itertext()) for item in self.page.iter("li")]
        self.tables = [
            [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]
            for table in self.page.iter("table")
        ]

    def column(self, name):
        """One of the counts, for each step."""
        header, *rows = next(table for table in self.tables if name in table[0])
        return [row[header.index(name)] for row in rows]

    def counts(self, unit, *kinds):
        """Of a job with one step."""
        return [int(count) for kind in kinds for count in self.column(f"{unit} {kind}")]

    def has_unbroken(self, text):
        """Whether the text is there whole, wherever its lines were wrapped."""
        return "".join(text.split()) in "".join(self.text.split())


class Api:
    """Prefect's REST API, as the UI sees it."""

    def __init__(self, url):
        self.url = url

    def ask(self, path, body=None):
        method = "GET" if body is None else "POST"
        for _ in range(20):
            answer = httpx.request(method, self.url + path, json=body, timeout=60)
            if answer.status_code != 503:  # Which means that SQLite is busy.
                break
            time.sleep(0.5)
        return answer.raise_for_status().json()

    def wait(self, condition, what):
        return servers.wait_until(lambda: condition() or time.sleep(0.25), 150, what)

    def deployment(self, name):
        def find():
            with suppress(httpx.HTTPStatusError):
                return self.ask(f"/deployments/name/map-chunks/{name}")

        return self.wait(find, f"the deployment {name}")

    def start(self, name, **parameters):
        path = f"/deployments/{self.deployment(name)['id']}/create_flow_run"
        return self.ask(path, {"parameters": parameters, "idempotency_key": uuid.uuid4().hex})["id"]

    def ended(self, run, attempt=1):
        def final():
            found = self.ask(f"/flow_runs/{run}")
            started = found["run_count"] >= attempt or attempt == 1
            return started and found["state_type"] in FINAL and found["state"]

        return self.wait(final, "the run to end")

    def runs(self, name, state):
        wanted = {"deployments": {"name": {"any_": [name]}}}
        return self.ask(
            "/flow_runs/filter", wanted | {"flow_runs": {"state": {"name": {"any_": [state]}}}}
        )

    def tasks(self, run, state):
        wanted = {"flow_run_id": {"any_": [run]}, "state": {"name": {"any_": [state]}}}
        return sorted(task["name"] for task in self.ask("/task_runs/filter", {"task_runs": wanted}))

    def artifacts(self, run, kind):
        """The newest first."""
        wanted = {"flow_run_id": {"any_": [run]}, "type": {"any_": [kind]}}
        return self.ask("/artifacts/filter", {"artifacts": wanted, "sort": "CREATED_DESC"})

    def report(self, run):
        return Report(self.wait(lambda: self.artifacts(run, "markdown"), "the report")[0]["data"])

"""The report that a run leaves in Prefect, read back from the server and rendered as Markdown."""

import base64
from xml.etree import ElementTree

import pytest
from jobs import failing, numbered, squarer, write_jsonl
from markdown_it import MarkdownIt
from operating import Api

from prefect_chunks import map_chunks
from prefect_chunks.engine.execution.chunk import Outcome
from prefect_chunks.flows.timeline import timeline

HOSTILE = "<script>x</script> ![x](http://127.0.0.1:1/x) `a` \\| b | **c**\n\n# [d](e) <b>"


class Report:
    def __init__(self, markdown):
        parser = MarkdownIt("commonmark").enable("table")
        parser.validateLink = lambda url: True  # As in the UI, which shows SVG data URLs.
        html = parser.render(markdown)
        self.page = ElementTree.fromstring(f"<page>{html}</page>")
        self.text = " ".join(" ".join(self.page.itertext()).split())
        self.title = self.page.find("h2").text
        self.tables = [
            [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]
            for table in self.page.iter("table")
        ]

    @property
    def counts(self):
        return {name: int(count) for name, count in zip(*self.tables[0], strict=True)}


def bars(url):
    svg = ElementTree.fromstring(base64.b64decode(url.removeprefix("data:image/svg+xml;base64,")))
    return [bar.get("fill") for bar in svg.findall("{*}rect")]


@pytest.fixture
def report(prefect_server, tmp_path):
    def run(source, transform, output="out", **options):
        options = {"workers": 0, "chunk_size": 2, "return_state": True} | options
        state = map_chunks(source, transform, tmp_path / output, **options)
        (artifact,) = Api(prefect_server).artifacts(
            str(state.state_details.flow_run_id), "markdown"
        )
        return Report(artifact["data"])

    return run


def test_reports_follow_a_job_through_failure_resume_and_growth(report, tmp_path):
    source, log = write_jsonl(tmp_path / "rows.jsonl", numbered(range(6))), tmp_path / "log"
    failing(log, 5)
    failed = report(source, squarer(log))
    assert failed.title == "Failed: nothing was published"
    assert list(failed.counts.values()) == [0, 2, 1, 0, 6, 0]
    assert "cannot square 5" in failed.text
    good, also_good, bad = bars(failed.page.find(".//img").get("src"))
    assert good == also_good != bad
    assert failed.tables[-1][1:] == [["n", "int64", "0", "1"], ["square", "int64", "0", "1"]]

    failing(log)
    resumed = report(source, squarer(log))
    assert resumed.title == "Published version 1: 6 rows"
    assert resumed.counts == {
        "Chunks reused": 2,
        "Computed": 1,
        "Failed": 0,
        "Not done": 0,
        "Calls made": 1,
        "Calls reused": 5,
    }
    assert report(source, squarer(log)).title == "Nothing changed: 6 rows"
    write_jsonl(source, numbered(range(8)))
    assert "The input went from 6 to 8 rows" in report(source, squarer(log)).text


@pytest.mark.parametrize("max_errors", [0, 1])
def test_data_and_errors_in_a_report_stay_text(report, tmp_path, max_errors):
    def echo(row):
        if row["n"]:
            raise ValueError(HOSTILE)
        return {HOSTILE: HOSTILE}

    source = write_jsonl(tmp_path / "<i>rows.jsonl", numbered(range(2)))
    shown = report(source, echo, "<u>out", chunk_size=1, max_errors=max_errors)
    ours = {"page", "h2", "h3", "p", "ul", "li", "pre", "code", "img"}
    ours |= {"table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in shown.page.iter()} <= ours
    assert [image.get("alt") for image in shown.page.iter("img")] == ["Chunks over time"]
    assert "ValueError: <script>x</script>" in shown.text
    name, kind, value = shown.tables[-1][-1]
    assert (name[:8], kind, value[:8]) == ("<script>", "string", "<script>")
    assert ("Rows set aside: 1" in shown.text) == bool(max_errors)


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

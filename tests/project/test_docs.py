"""Every Python example in the docs runs, and the docs keep up with the options."""

import re
from dataclasses import fields
from pathlib import Path

import pytest
from jobs import run, script

from prefect_chunks.engine.options import Options

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("prefect_server")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(tmp_path, page, provider):
    provider.answer = lambda body: '{"stars": 4}'
    run(script(tmp_path / "page.py", "\n".join(examples(page))), cwd=tmp_path)


def test_every_option_is_in_the_reference():
    reference = (ROOT / "docs/jobs.md").read_text()
    assert [option.name for option in fields(Options) if f"`{option.name}`" not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []

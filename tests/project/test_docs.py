"""Every Python example in the docs runs, and the docs keep up with the options."""

import doctest
import os
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from jobs import environment, run, script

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


def test_the_tutorial_prints_what_it_shows(tmp_path):
    page, module = (ROOT / "docs/tutorial.md").read_text(), tmp_path / "reviews.py"
    page = page.replace("sleep(0.1)", "sleep(0)")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = environment(PATH=path, PYTHONDONTWRITEBYTECODE="1")
    checker, flags = doctest.OutputChecker(), doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for kind, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if kind == "python":
            module.write_text(text)
        elif kind == "diff":
            old, new = (line[1:] for line in text.splitlines())
            assert old in module.read_text()
            module.write_text(module.read_text().replace(old, new))
        elif kind == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", text, re.MULTILINE):
                printed = run(["sh", "-c", f"exec 2>&1; {command}"], cwd=tmp_path, env=env).stdout
                assert checker.check_output(shown, printed, flags), f"$ {command}\n{printed}"


def test_every_option_is_in_the_reference():
    reference = (ROOT / "docs/jobs.md").read_text()
    assert [option.name for option in fields(Options) if f"`{option.name}`" not in reference] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_lead_somewhere(page):
    def leads_somewhere(name, anchor):
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_the_files_that_the_pages_name_exist():
    text = "".join((ROOT / f"docs/{name}.md").read_text() for name in ("format", "guarantees"))
    names = re.findall(r"`(\w+/[\w/]+\.py)`", text)
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []

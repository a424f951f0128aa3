"""Headless Chromium that can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

import pytest

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def page_at(site):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        page = browser.new_page(base_url=site, viewport={"width": 1280, "height": 900})
        page.set_default_timeout(90_000)
        page.route(lambda url: not url.startswith(f"{site}/"), lambda route: route.abort())
        # The server would answer these from the internet.
        page.route("**/api/collections/**", lambda route: route.abort())
        yield page
        browser.close()


def too_wide(element, sidebar):
    """The text of what, inside the element, reaches the sidebar or has to be scrolled to."""
    script = """(element, edge) => [...element.querySelectorAll("*")]
        .filter(e => e.getBoundingClientRect().right > edge
            || (e.clientWidth && e.scrollWidth > e.clientWidth + 1))
        .map(e => e.textContent)"""
    return element.evaluate(script, sidebar.bounding_box()["x"])

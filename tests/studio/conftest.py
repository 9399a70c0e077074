import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks import browser as driving

TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    if not driving.CHROMIUM:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=TIMEOUT_MS)
    with driving.chromium() as running:
        yield running


@pytest.fixture
def visit(browser, monkeypatch):
    """Starts a studio and opens its link. No page may raise an error, or ask any other host for anything."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    problems = []

    def start(*arguments):
        link, process = stack.enter_context(driving.studio(Path.cwd(), *arguments))
        own = re.match(r"http://[^/]+", link)[0]
        page = stack.enter_context(browser.new_context(base_url=own)).new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("request", lambda request: request.url.startswith(f"{own}/") or problems.append(request.url))
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and problems.append(message.text))
        page.goto(link)
        return page, process

    with ExitStack() as stack:
        yield start
    assert problems == []
    assert "Traceback" not in Path("studio.log").read_text()

import functools
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks import browser as driving
from trimtab.runs.lock import find_lock_holder

TIMEOUT_MS = 120_000


_closing = ExitStack()


@functools.cache
def _chromium():
    expect.set_options(timeout=TIMEOUT_MS)
    _closing.callback(_chromium.cache_clear)
    return _closing.enter_context(driving.chromium())


@pytest.fixture
def browser():
    """One browser for all the browser tests that run in a row, whatever their file."""
    if not driving.CHROMIUM:
        pytest.skip("Chromium is not installed")
    return _chromium()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    """Playwright holds this thread's event loop, which would break `asyncio.run` in any other test."""
    try:
        return (yield)
    finally:
        if "browser" not in getattr(nextitem, "fixturenames", ()):
            _closing.close()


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


@pytest.fixture
def no_run_left():
    yield
    for folder in Path("runs").glob("*"):
        if holder := find_lock_holder(folder):
            holder.process.kill()

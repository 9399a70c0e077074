"""Starts a studio in its own process, and a headless Chromium to drive it."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import Browser, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    """Launch a browser that can resolve no host name, so it reaches only 127.0.0.1."""
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=flags) as browser:
        yield browser


@contextmanager
def studio(folder: Path, *arguments: str) -> Iterator[tuple[str, psutil.Popen]]:
    """Start a studio, and yield its URL and its process. Its error output goes to `studio.log` in the folder."""
    with (folder / "studio.log").open("a") as log:
        command = [sys.executable, "-m", "trimtab", "studio", "--port=0", *arguments]
        process = psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=log, text=True)
    try:
        yield re.search(r"http://\S+", process.stdout.readline())[0], process
    finally:
        if process.poll() is None:
            process.terminate()
        process.wait(30)
        process.stdout.close()

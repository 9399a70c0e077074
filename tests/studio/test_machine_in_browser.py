import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser_support import IN_BROWSER, choose, confirm, expect_text, go, press
from tests.hardware.samples import nvidia_card, nvidia_xml
from trimtab.doctor.checkup import check_described_machine
from trimtab.doctor.description import checkup_rows
from trimtab.hardware.machine_spec import load_machine

pytestmark = [*IN_BROWSER, pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="It needs a fake GPU")]

FAILING_SELF_CHECK = """\
import sys, types

def check_device(device, host):
    from trimtab.core.fast_paths import PATHS, PathResult
    return [PathResult(next(iter(PATHS)), "cpu", "failed", ("float32",), "off by 0.5")]

sys.modules["trimtab.selfcheck.machine_report"] = types.SimpleNamespace(check_device=check_device)
"""


def test_the_page_shows_and_does_what_doctor_does(visit, monkeypatch):
    holder = subprocess.Popen([sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE)
    Path("bin").mkdir()
    Path("bin/out.xml").write_text(nvidia_xml(nvidia_card(0, used=40000, processes=[(holder.pid, "C", "python", 100)])))
    Path("bin/nvidia-smi").write_text(f"#!/bin/sh\ncat '{Path('bin/out.xml').absolute()}'\n")
    Path("bin/nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
    Path("bin/sitecustomize.py").write_text(FAILING_SELF_CHECK)  # The real one takes a minute.
    monkeypatch.setenv("PYTHONPATH", str(Path("bin").absolute()), prepend=os.pathsep)
    with holder:
        page, _ = visit("demo")
        go(page, "Machine")
        expect_text(page, ".notice.error", "Unhealthy")
        expect_text(page, ".pill", "busy")
        with page.expect_download() as download:
            press(page, "JSON")
        report = json.loads(download.value.path().read_text())
        for problem in report["problems"]:
            expect_text(page, ".notice", problem["text"])
        expect_text(page, ".page", f"{report['sandbox']} and seccomp" if report["sandbox"] else "reward: code")

        press(page, "Free GPU 0")
        expect_text(page, ".dialog", f"pid {holder.pid}")
        assert holder.poll() is None
        confirm(page, "Stop")
        assert holder.wait(60) == -15

    press(page, "Full test")
    expect_text(page, ".path-results", "float32: off by 0.5")
    expect_text(page, ".notice.error", "failed the check against stock transformers")
    choose(page, "Machine", "8xh100")
    expect_text(page, ".notice", "nothing was tested")
    rows = checkup_rows(check_described_machine(load_machine("8xh100")))
    expect(page.locator(".facts > div")).to_have_text([cell for row in rows for cell in row])

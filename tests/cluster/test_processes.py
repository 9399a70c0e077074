"""Runs that start everything themselves: on two nodes, and with a driver that is killed."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.runs_support import lines, summary

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux.")]

APART = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def test_a_run_over_two_nodes_outlives_one_that_is_cut_off(recipe):
    if not shutil.which("ip") or subprocess.run([*APART, "true"], check=False).returncode:
        pytest.skip("It needs iproute2, and the right to make namespaces.")
    private = {"data": {"train": "private/rows.jsonl"}, "reward": "private/score.py:letters"}
    Path("private").mkdir()
    Path("private/recipe.json").write_text(json.dumps(recipe(run={"steps": 5, "save_every": 2}, **private)))
    for name in ("rows.jsonl", "score.py"):
        Path(name).rename(f"private/{name}")
    script = Path(__file__).with_name("two_nodes.py")
    subprocess.run([*APART, sys.executable, script], env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=540)
    found = json.loads(Path("found.json").read_bytes())
    assert "3 workers" in found["too many"]
    assert "token" in found["wrong token"]
    assert "private/run is not shared with 10.77.0.2" in found["not shared"]
    assert sorted(name.split()[-1] for name in found["before"]) == ["10.77.0.1", "10.77.0.2"]
    assert "Restarting from step 3 (1 of 3): worker" in Path("run/train.log").read_text()
    assert (summary()["status"], [line["step"] for line in lines("metrics")]) == ("finished", [1, 2, 3, 4, 5])
    assert [line["completion"] for line in lines("samples")] == [
        line["completion"] for line in lines("samples", "alone")
    ]


def test_killing_the_driver_leaves_no_process(recipe):
    Path("recipe.json").write_text(json.dumps(recipe(resources={"sampler_devices": 1}, run={"steps": 10_000})))
    driver = psutil.Popen([sys.executable, "-m", "trimtab", "train", "recipe.json"], stdout=subprocess.DEVNULL)
    try:
        while not (Path("run/metrics.jsonl").exists() and lines("metrics")):
            assert driver.poll() is None
            time.sleep(0.2)
        started = driver.children(recursive=True)
        assert sum(process.name().startswith("ray::WorkerActor") for process in started) == 2
    finally:
        driver.kill()
        driver.wait()
    left = psutil.wait_procs(started, timeout=20)[1]
    assert [p.cmdline() for p in left if p.status() != psutil.STATUS_ZOMBIE] == []

"""Runs that start everything themselves: on two nodes, and with a driver that is killed."""

import json
import os
import re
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

APART = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def run_apart(script, *arguments, as_root=False):
    """Run a script in namespaces of its own, which have no route out, and return what it has found."""
    apart = APART if as_root else [*APART, "--map-root-user"]
    if not shutil.which("ip") or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("It needs iproute2, and the right to make namespaces.")
    reaping = ["bash", "-c", '"$@"; exit', "bash"]  # Process 1 must collect orphans, or Slurm waits for them.
    command = [*apart, *reaping, sys.executable, Path(__file__).with_name(script), *arguments]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=1200)
    return json.loads(Path("found.json").read_bytes())


def test_a_run_waits_for_a_late_node_and_goes_on_without_it_when_it_is_cut_off(recipe):
    private = {"data": {"train": "private/rows.jsonl"}, "reward": "private/score.py:letters"}
    Path("private").mkdir()
    Path("private/recipe.json").write_text(json.dumps(recipe(run={"steps": 5, "save_every": 2}, **private)))
    for name in ("rows.jsonl", "score.py"):
        Path(name).rename(f"private/{name}")
    found = run_apart("two_nodes.py")
    for case, status, words in [
        ("head alone", 3, "Gave up waiting for 1 GPU .* no autoscaler manages it.* set resources.device=cpu"),
        ("plan", 3, "needs 1 GPU, and the cluster has 0 now.*--machine"),
        ("wrong layout", 2, "sequence_parallel: 3 does not divide"),
        ("wrong token", 2, "token"),
        ("not shared", 2, "private/run is not shared with 10.77.0.2"),
        ("too many", 3, "Gave up waiting for 3 CPUs .* the cluster has 2,.* resources.node_wait_minutes"),
    ]:
        assert found[case][0] == status
        assert re.search(words, found[case][1])
    assert not found["has folder"]
    assert found["before"] == ["worker 0 on 10.77.0.2", "worker 1 on 10.77.0.1"]
    assert found["after"] == ["worker 0 on 10.77.0.1"]
    log = Path("run/train.log").read_text()
    assert "Restarting from step 3 (1 of 3): worker" in log
    assert "The remaining nodes do not allow resources.workers=2" in log
    assert (summary()["status"], [line["step"] for line in lines("metrics")]) == ("finished", [1, 2, 3, 4, 5])
    assert [line["completion"] for line in lines("samples")] == [
        line["completion"] for line in lines("samples", "alone")
    ]


@pytest.mark.parametrize("version", ["1", "2"])
def test_the_autoscaler_is_asked_for_devices_until_the_wait_ends(version):
    Path("private").mkdir()
    found = run_apart("autoscaled.py", version)
    assert re.search("Gave up waiting for 2 GPUs.* its autoscaler (has failed|is starting).* gpus", found.pop("no GPU"))
    assert found == {"nodes": 2, "pending after giving up": 0, "killed": -9, "pending after a kill": 0}


PAUSE = """
import time
from pathlib import Path

def pause(step):
    if step <= {count} and not (file := Path(f"paused-{{step}}")).exists():
        file.touch()
        try:
            time.sleep(200)
        finally:
            time.sleep(5)  # A real model takes this long to save, so the workers must outlive the signal.
"""


def test_a_slurm_job_saves_at_each_signal_and_is_requeued_until_it_finishes(recipe):
    if not shutil.which("slurmctld") or os.getuid():
        pytest.skip("It needs Slurm, and root.")
    stops = os.environ.get("SLURM_STOPS", "warning everyone").split()
    Path("private").mkdir()
    Path("pause.py").write_text(PAUSE.format(count=len(stops)))
    run = {"steps": len(stops) + 1, "save_every": 100, "callbacks": ["pause.py:pause"]}
    Path("recipe.json").write_text(json.dumps(recipe(run=run, resources={"workers": 2, "device": None})))
    found = run_apart("slurm_cluster.py", *stops, as_root=True)
    for step, name in enumerate(stops, 1):
        assert found[name] == ["CANCELLED" if name == "cancel" else "PENDING", "interrupted", step]
    assert (found["end"], summary()["status"]) == ("COMPLETED", "finished")
    assert [line["step"] for line in lines("metrics")] == list(range(1, len(stops) + 2))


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

"""The signals with which a scheduler stops a job. They may come twice, and may reach every process of the job."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import trimtab
from tests.runs_support import checkpoints, lines, on_call, summary
from trimtab.core import runtime
from trimtab.core.runtime import Interrupts
from trimtab.learner.learner import LocalLearner

pytestmark = pytest.mark.skipif(os.name == "nt", reason="It needs POSIX signals.")


def test_a_warning_waits_for_the_step_until_sigterm_sets_a_limit(monkeypatch):
    monkeypatch.setattr(runtime, "_MAX_DEFER_SECONDS", 0.05)
    with Interrupts() as interrupts:
        interrupts.must_defer = lambda: True
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        time.sleep(0.2)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGTERM)
            for _ in range(3000):
                time.sleep(0.01)
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_program_keeps_its_own_handler_for_sigusr1():
    received = []
    previous = signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    try:
        with Interrupts() as interrupts:
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (received, interrupts.was_signaled) == ([signal.SIGUSR1], False)


@pytest.mark.slow
@pytest.mark.parametrize(("reaction", "saved"), [("passes", 2), ("catches", 3), ("fails", 2)])
def test_a_signal_in_a_callback_saves_the_run_whatever_the_callback_does(recipe, monkeypatch, reaction, saved):
    done, signals = [], [signal.SIGUSR1]

    def callback(step):
        try:
            if step == 2 and signals and Path("run/metrics.jsonl").exists():
                signal.raise_signal(signals.pop())
        except KeyboardInterrupt:
            if reaction == "passes":
                raise
            if reaction == "fails":
                raise OSError("its child has died") from None
        done.append(step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        on_call(patch, LocalLearner, "save", 1, lambda: signal.raise_signal(signal.SIGTERM))
        trimtab.train(recipe(run={"steps": 4, "callbacks": [callback]}))
    assert (checkpoints(), summary()["status"]) == ([saved], "interrupted")
    trimtab.train(recipe(run={"steps": 4, "callbacks": [callback]}))
    assert done == [1, 2, 3, 4]


HOLDING = """
import os, time
import trimtab

def hold():
    if os.path.exists("hold") and os.path.exists("run/metrics.jsonl") and os.path.getsize("run/metrics.jsonl"):
        open("held", "w").close()
        return True

def reward(completion):
    if hold():
        time.sleep(600)
    return len(set(completion)) / 8

def sandboxed(completion):
    trimtab.run_code(f"import time; time.sleep({600 if hold() else 0})", timeout_seconds=600)
    return len(set(completion)) / 8

def agent(prompt, base_url, api_key):
    import json, urllib.request
    body = json.dumps({"model": "any", "messages": [{"role": "user", "content": "Hello"}]}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    answer = json.load(urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)))
    return reward(answer["choices"][0]["message"]["content"] or "")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "number"),
    [
        ({"reward": "holding.py:sandboxed"}, "SIGTERM"),
        ({"reward": None, "env": {"agent": "holding.py:agent"}}, "SIGUSR1"),
        ({"reward": "holding.py:reward", "resources": {"workers": 2, "sharding": True}}, "SIGTERM"),
    ],
    ids=["sandbox", "agent", "ray"],
)
def test_a_signal_to_every_process_saves_the_run_and_leaves_none(recipe, changes, number):
    if "resources" in changes:
        pytest.importorskip("ray")
    Path("holding.py").write_text(HOLDING)
    Path("hold").touch()
    Path("recipe.json").write_text(json.dumps(recipe(**changes)))
    command = [sys.executable, "-m", "trimtab", "train", "recipe.json"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as driver:
        try:
            while not Path("held").exists():
                assert driver.poll() is None, driver.stderr.read()
                time.sleep(0.05)
            time.sleep(0.5)
            children = driver.children(recursive=True)
            for process in [driver, *children, driver]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(getattr(signal, number))
            _, errors = driver.communicate(timeout=120)
        finally:
            with suppress(psutil.NoSuchProcess):
                driver.kill()
    assert (driver.returncode, errors) == (130, "Interrupted.\n")
    assert (checkpoints(), summary()["status"], len(lines("metrics"))) == ([1], "interrupted", 1)
    left = psutil.wait_procs(children, timeout=20)[1]
    assert [process.cmdline() for process in left if process.status() != psutil.STATUS_ZOMBIE] == []

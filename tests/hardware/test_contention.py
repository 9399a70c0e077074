"""The limiter follows contention for the cores, whose readings are scripted here."""

import os
import time

import pytest
import torch

from trimtab.hardware import contention

pytestmark = pytest.mark.skipif(not contention._loaded_libgomp(), reason="needs Linux and GNU OpenMP")


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("The condition never held.")


def threads():
    return set(contention.seconds_waiting_for_cores())


def test_an_idle_team_exists_only_while_the_cores_are_contended(monkeypatch):
    if not (before := threads()):
        pytest.skip("this kernel keeps no scheduler statistics")
    real, state = contention.seconds_waiting_for_cores, {"waited": 0.0, "step": 0.0}

    def scripted():
        state["waited"] += state["step"]
        return {"main": state["waited"]}

    monkeypatch.setattr(contention, "_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(contention, "seconds_waiting_for_cores", scripted)
    with contention.SpinLimiter():
        for _ in range(2):
            state["step"] = 100.0
            wait_until(lambda: len(set(real()) - before) >= len(os.sched_getaffinity(0)) + 2)
            state["step"] = 0.0
            wait_until(lambda: len(set(real()) - before) == 1)
        state["step"] = 100.0
        wait_until(lambda: len(set(real()) - before) > 1)
    wait_until(lambda: not set(real()) - before)

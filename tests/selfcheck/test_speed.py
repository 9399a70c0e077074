"""A kernel that is slower than the stock operators is turned off, but never in a run that has begun with it."""

import json
from pathlib import Path

import pytest

import trimtab
from trimtab.hardware.machine import Device
from trimtab.selfcheck import timing, trials, verdicts
from trimtab.selfcheck.verdicts import SelfCheck

pytestmark = pytest.mark.slow


@pytest.fixture
def slowdown(monkeypatch, tmp_path):
    """The check sees a GPU on which only the joined projections apply, and the test says how slow they are."""
    readings, run = [], SelfCheck.run
    gpu = Device(backend="cuda", index=0, name="A GPU")
    monkeypatch.setattr(verdicts, "versioned_folder", lambda: tmp_path / f"verdicts-{len(readings)}")
    monkeypatch.setattr(verdicts, "_check", lambda *_: {})
    monkeypatch.setattr(verdicts, "why_unused", lambda path, *_: path != "joined_projections")
    monkeypatch.setattr(SelfCheck, "run", lambda check, models, machine, _, cap: run(check, models, machine, gpu, cap))
    monkeypatch.setattr(
        trials.Trials, "find_slower", lambda own, *given: trials.Trials(own.cases, None).time_here(*given)
    )
    monkeypatch.setattr(timing.KernelTimer, "slowdown", lambda *_: readings[-1])
    return readings.append  # Each new reading also empties the cache.


def turned_off(recipe, steps, **run):
    trimtab.train(recipe(run={"steps": steps} | run))
    plan = json.loads(Path(run.get("dir", "run"), "plan.json").read_bytes())
    return {entry["path"]: entry["reason"] for entry in plan["turned_off"]}


def test_a_slow_kernel_is_turned_off_and_stays_off_on_resume(recipe, slowdown):
    slowdown(1.5)
    expected = {"joined_projections": "it takes 1.5 times as long as the stock operators on this GPU"}
    assert turned_off(recipe, 1) == expected
    slowdown(0.5)
    assert turned_off(recipe, 2) == expected
    assert turned_off(recipe, 1, dir="new") == {}


def test_a_kernel_that_the_run_began_with_stays_on(recipe, slowdown):
    slowdown(1.05)
    assert turned_off(recipe, 1) == {}
    slowdown(1.5)
    assert turned_off(recipe, 1, dir="new") != {}
    assert turned_off(recipe, 2) == {}

"""What a run does with the self-check's verdict, and with `resources.fast_path`."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import trimtab
from benchmarks.random_models import FAST, PLAIN, VISION
from benchmarks.watching import run_watched
from tests.images_support import noise
from tests.runs_support import lines, outcome, write_rows
from tests.selfcheck import faults
from trimtab.cli import main
from trimtab.core.fast_paths import PATHS
from trimtab.models import attention, lm_head, lora
from trimtab.selfcheck import comparison, trials, verdicts
from trimtab.selfcheck.verdicts import is_patched

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_verdicts(monkeypatch, tmp_path):
    """A verdict on code that a test has broken must not reach another test. Traces stay shared."""
    monkeypatch.setattr(verdicts, "versioned_folder", lambda: tmp_path / "verdicts")


@pytest.fixture
def trials_run(monkeypatch):
    calls = []
    faults.wrap(monkeypatch, trials.Trials, "run", lambda real, *arguments: calls.append(None) or real(*arguments))
    return calls


def stored_plan(run="run"):
    return json.loads(Path(run, "plan.json").read_bytes())


def assert_same_training(run, reference):
    assert [line["completion"] for line in lines("samples", run)] == [
        line["completion"] for line in lines("samples", reference)
    ]
    for name in ("loss", "grad_norm"):
        found, expected = ([line[name] for line in lines("metrics", each)] for each in (run, reference))
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-5)
    assert any(line["grad_norm"] for line in lines("metrics", run))


@pytest.mark.parametrize(
    ("fault", "path", "fast"),
    [
        (faults.positions_follow_the_packed_row, "tree_attention", False),
        pytest.param(faults.tree_attention_raises, "tree_attention", False, marks=slow),
        pytest.param(faults.lora_has_no_backward, "fused_lora", True, marks=slow),
        pytest.param(faults.class_scales_its_logits, "chunked_lm_head", False, marks=slow),
        pytest.param(faults.class_keeps_a_window_in_its_mask, "tree_attention", False, marks=slow),
        pytest.param(faults.sampling_copy_drops_lora, "sampling_copy", True, marks=slow),
    ],
)
def test_a_run_goes_on_without_a_broken_path_and_trains_as_stock(recipe, monkeypatch, capsys, fault, path, fast):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))  # Broken code is traced too.
    fault(monkeypatch)
    trimtab.train(recipe(resources={"sampling_copy": True if path == "sampling_copy" else None}))
    told = [line for line in capsys.readouterr().out.splitlines() if "self-check" in line]
    assert len(told) == 1
    assert PATHS[path].title in told[0]
    assert told[0] in Path("run/train.log").read_text()
    assert stored_plan()["fast_path"] == fast
    assert [(each["path"], each["model"]) for each in stored_plan()["turned_off"]] == [(path, "policy")]

    trimtab.train(recipe(resources={"fast_path": False}, run={"dir": "stock"}))
    assert_same_training("run", "stock")
    is_cached = not fault.__name__.startswith("class_")  # A verdict on a patched class holds for no other process.
    assert trimtab.plan(recipe()).turned_off == (stored_plan()["turned_off"] if is_cached else [])
    assert trimtab.plan(recipe(), "cpu-16gb").turned_off == []


def test_the_check_is_cached_and_changes_nothing(recipe, trials_run):
    trimtab.train(recipe())
    assert len(trials_run) == 1
    trimtab.train(recipe(run={"dir": "cached"}))
    assert len(trials_run) == 1
    assert outcome("run") == outcome("cached")
    assert (stored_plan()["fast_path"], stored_plan()["turned_off"]) == (True, [])


@slow
def test_a_verdict_holds_for_one_config_dtype_method_and_set_of_versions(recipe, tiny, trials_run, monkeypatch):
    def is_checked(**changes):
        trials_run.clear()
        trimtab.train(recipe(run={"steps": 1}, **changes), restart=True)
        return bool(trials_run)

    assert is_checked()
    assert not is_checked(optimizer={"lr": 0.5})
    assert is_checked(tuning={"dtype": "bfloat16"})
    assert is_checked(tuning={"method": "full"})
    assert is_checked(model=str(tiny(rms_norm_eps=1e-3)))
    for file in Path("verdicts").iterdir():
        file.write_text('["damaged"')
    assert is_checked()
    monkeypatch.setattr(verdicts, "version_of", lambda _: "99.0")
    assert is_checked()


@slow
def test_a_patched_class_is_checked_whatever_the_cache_says_and_leaves_no_verdict(recipe, monkeypatch):
    trimtab.train(recipe())
    with monkeypatch.context() as patch:
        faults.class_keeps_a_window_in_its_mask(patch)
        trimtab.train(recipe(run={"dir": "patched"}))
    trimtab.train(recipe(run={"dir": "later"}))
    assert [stored_plan(run)["fast_path"] for run in ("run", "patched", "later")] == [True, False, True]


@slow
def test_an_error_of_the_system_turns_a_path_off_for_one_run_only(recipe, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(comparison, "_sample", lambda *_, **__: Path("missing").read_bytes())
        trimtab.train(recipe())
    trimtab.train(recipe(run={"dir": "later"}))
    assert [stored_plan(run)["fast_path"] for run in ("run", "later")] == [False, True]


@pytest.mark.parametrize("family", [*FAST, *PLAIN])
def test_stock_code_does_not_count_as_patched(tiny, family):
    assert not is_patched(json.loads((tiny(family) / "config.json").read_bytes()))


@slow
def test_a_run_resumes_and_is_scored_after_a_path_has_begun_to_fail(recipe, monkeypatch, capsys):
    trimtab.train(recipe(data={"eval": 0.3}, run={"steps": 1}))
    Path("job.json").write_text(json.dumps(recipe(data={"eval": 0.3})))
    faults.positions_follow_the_packed_row(monkeypatch)
    for command in (["eval", "job.json"], ["check", "job.json"]):
        monkeypatch.setattr(verdicts, "version_of", lambda _, version=command[0]: version)
        main(command)
        assert "turned off tree attention" in "".join(capsys.readouterr())
    monkeypatch.setattr(verdicts, "version_of", lambda _: "99.0")
    trimtab.train(recipe(data={"eval": 0.3}))
    trimtab.train(recipe(data={"eval": 0.3}, resources={"fast_path": False}, run={"dir": "stock"}))
    assert not stored_plan()["fast_path"]
    assert_same_training("run", "stock")


@slow
def test_a_teachers_fault_leaves_the_policy_on_the_fast_path(recipe, tiny, monkeypatch):
    faults.window_is_one_too_long(monkeypatch)
    trimtab.train(recipe(algorithm={"name": "distill", "teacher": str(tiny("mistral"))}))
    assert stored_plan()["fast_path"]
    assert [(each["path"], each["model"]) for each in stored_plan()["turned_off"]] == [("tree_attention", "teacher")]


@pytest.mark.parametrize("family", ["gemma2", *(pytest.param(family, marks=slow) for family in VISION)])
def test_fast_path_false_runs_only_stock_code_and_trains_alike(recipe, tiny, monkeypatch, trials_run, family):
    settings = {"model": str(tiny(family))}
    if family in VISION:
        for number in range(4):
            noise(seed=number).save(f"{number}.png")
        rows = [{"prompt": f"Row {number}", "image": f"{number}.png"} for number in range(4)]
        settings["data"] = {"train": write_rows("images.jsonl", rows)}
    trimtab.train(recipe(**settings))
    trials_run.clear()
    for owner, name in (attention.TreeAttention, "attend"), (lora.FusedLoraLinear, "forward"):
        monkeypatch.setattr(owner, name, faults.fail)
    monkeypatch.setattr(lm_head.LMHead, "logprobs", faults.fail)
    trimtab.train(recipe(**settings, resources={"fast_path": False}, run={"dir": "stock"}))
    assert_same_training("run", "stock")
    assert not trials_run
    assert (stored_plan("stock")["fast_path"], stored_plan("stock")["rough"]) == (False, False)
    assert "because resources.fast_path is false" in Path("stock/train.log").read_text()


def test_a_plan_says_why_a_model_takes_the_slow_path(recipe, tiny):
    plan = trimtab.plan(recipe(model=str(tiny("cohere"))))
    assert not plan.fast_path
    assert any("slow path" in note and "no tree attention for cohere" in note for note in plan.notes)


@slow
def test_doctor_full_reports_each_path_and_exits_3_if_one_fails(monkeypatch, capsys):
    main(["doctor", "--full", "--json"])
    report = json.loads(capsys.readouterr().out)
    statuses = {each["path"]: each["status"] for each in report["paths"] if each["device"] == "CPU"}
    assert list(statuses) == list(PATHS)
    assert (statuses["tree_attention"], statuses["flash_attention"]) == ("passed", "does not apply")
    assert report["versions"]["peft"]

    faults.head_ignores_the_temperature(monkeypatch)
    with pytest.raises(SystemExit, match="3"):
        main(["doctor", "--full"])
    shown = {line.split()[1]: line for line in capsys.readouterr().out.splitlines() if line.startswith("CPU ")}
    assert "failed" in shown["chunked_lm_head"]
    assert "log-probabilities differ" in shown["chunked_lm_head"]
    assert "needs a path that failed" in shown["tree_attention"]


@slow
def test_the_check_of_a_wide_model_stays_within_the_memory_that_was_planned(recipe, tiny):
    wide = tiny(hidden_size=1536, num_attention_heads=12, num_hidden_layers=3, intermediate_size=512)
    Path("job.json").write_text(json.dumps(recipe(model=str(wide), tuning={"dtype": "bfloat16"}, run={"steps": 1})))
    environment = os.environ | {"XDG_CACHE_HOME": str(Path("cache").absolute())}
    _, peak = run_watched([sys.executable, "-m", "trimtab", "train", "job.json"], 0, env=environment)
    assert "(checked, " in Path("run/train.log").read_text()
    assert peak < 1.05 * stored_plan()["peak_bytes"]

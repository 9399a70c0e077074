import errno
import json
import multiprocessing
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

import trimtab
from tests.runs.kills import train_until
from tests.runs_support import checkpoints, lines, on_call, outcome, raising, snapshot, summary, write_rows
from trimtab.core import runtime
from trimtab.learner.learner import LocalLearner
from trimtab.learner.optimizer import MixedPrecisionAdamW
from trimtab.runs.lock import lock_folder
from trimtab.sampler.engine import ContinuousBatchingEngine

WHOLE = {"data": {"eval": 0.4}, "eval": {"every": 2}, "algorithm": {"kl_coef": 0.05}}


@pytest.mark.skipif(os.name == "nt", reason="It needs a fork server and SIGKILL.")
@pytest.mark.slow
def test_after_kills_at_any_moment_the_run_equals_an_unbroken_one_bit_for_bit(recipe, tmp_path):
    """Each start is killed a little later than the last, until one gets to the end. An epoch is 3 steps."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trimtab.training.trainer", "transformers.models.llama.modeling_llama"])
    settings = {"steps": 7, "save_every": 2, "keep": 1, "keep_best": True}
    trimtab.train(recipe(run=settings, **WHOLE))
    stopped_at, in_a_save = set(), 0
    for moment in [1, 3, 6, *range(10, 400, 5)]:
        process = context.Process(
            target=train_until, args=(moment, recipe(run=settings | {"dir": "killed"}, **WHOLE), tmp_path)
        )
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        stopped_at.add(max(checkpoints("killed"), default=0))
        in_a_save += any(Path().glob("killed/checkpoints/*.partial"))
    assert len(stopped_at) >= 3
    assert in_a_save
    assert outcome("killed") == outcome("run")
    assert (summary("killed")["status"], checkpoints("killed")) == ("finished", checkpoints())
    assert all(summary("killed")[key] == summary()[key] for key in ("best_step", "eval_change", "warnings"))


@pytest.mark.parametrize(
    "tuning",
    [
        {},
        pytest.param({"method": "full", "dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param({"method": "full"}, marks=pytest.mark.slow),
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_raising_steps_extends_a_finished_run_exactly(recipe, tuning):
    trimtab.train(recipe(tuning=tuning, run={"dir": "unbroken", "steps": 4}, **WHOLE))
    trimtab.train(recipe(tuning=tuning, **WHOLE))
    for name in ("metrics", "samples", "evals"):
        with Path(f"run/{name}.jsonl").open("a") as file:
            file.write('{"step": 3}\n{"step": 4, "half a li')
    trimtab.train(recipe(tuning=tuning, run={"steps": 4}, **WHOLE))
    assert outcome("run") == outcome("unbroken")
    trimtab.train(recipe(tuning=tuning, run={"steps": 4}, **WHOLE))
    assert outcome("run") == outcome("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "call", "algorithm", "saved"),
    [
        (ContinuousBatchingEngine, "step", 20, {}, 2),
        (MixedPrecisionAdamW, "clip_gradients", 3, {}, 2),
        (MixedPrecisionAdamW, "step", 3, {}, 3),
        (MixedPrecisionAdamW, "step", 3, {"updates_per_step": 2}, 2),
    ],
)
def test_a_signal_leaves_a_checkpoint_of_the_last_whole_step(
    recipe, monkeypatch, owner, method, call, algorithm, saved
):
    trimtab.train(recipe(algorithm=algorithm, run={"dir": "unbroken", "steps": 4}))
    on_call(monkeypatch, owner, method, call, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(recipe(algorithm=algorithm, run={"steps": 4}))
    assert (checkpoints(), summary()["status"], summary()["steps"]) == ([saved], "interrupted", saved)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    trimtab.train(recipe(algorithm=algorithm, run={"steps": 4}))
    assert outcome("run") == outcome("unbroken")


def interrupt_and_outlast_the_deferral():
    signal.raise_signal(signal.SIGINT)
    for _ in range(3000):
        time.sleep(0.01)


def test_half_a_step_is_never_saved(recipe, monkeypatch):
    changes = {"algorithm": {"updates_per_step": 2}}
    trimtab.train(recipe(run={"dir": "unbroken", "steps": 4}, **changes))
    monkeypatch.setattr(runtime, "_MAX_DEFER_SECONDS", 0.01)
    on_call(monkeypatch, LocalLearner, "step", 7, interrupt_and_outlast_the_deferral)
    with pytest.raises(KeyboardInterrupt):
        trimtab.train(recipe(run={"steps": 4, "save_every": 2}, **changes))
    assert checkpoints() == [2]
    trimtab.train(recipe(run={"steps": 4}, **changes))
    assert outcome("run") == outcome("unbroken")


def test_a_full_disk_during_a_save_leaves_the_previous_checkpoint_whole(recipe, monkeypatch):
    trimtab.train(recipe(run={"dir": "unbroken", "steps": 3}))
    on_call(monkeypatch, LocalLearner, "save", 2, raising(OSError(errno.ENOSPC, "No space left on device")))
    settings = {"steps": 3, "save_every": 1, "keep": 1}
    with pytest.raises(trimtab.TrimtabError, match="No space left"):
        trimtab.train(recipe(run=settings))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-000001"]
    trimtab.train(recipe(run=settings))
    assert outcome("run") == outcome("unbroken")


def test_a_reward_that_breaks_in_mid_run_loses_no_step(recipe):
    def reward(completions, trainer_state):
        return [1 / (trainer_state.global_step < 3), 0, 0, 0]

    with pytest.raises(trimtab.TrimtabError, match="ZeroDivisionError"):
        trimtab.train(recipe(reward=[{"use": reward, "on_error": "stop"}], run={"steps": 9}))
    assert (checkpoints(), summary()["status"]) == ([3], "failed")


def test_a_different_run_is_refused_by_name_and_nothing_is_touched(tiny, recipe):
    shutil.copytree(tiny(), "model")
    trimtab.train(recipe(model="model"))
    before = snapshot("run")

    def refused(message, **changes):
        with pytest.raises(trimtab.InputError, match=f"{message}.*--restart"):
            trimtab.train(recipe(**{"model": "model"} | changes))
        assert snapshot("run") == before

    refused(r"optimizer\.lr was 0\.01, and is now 0\.5", optimizer={"lr": 0.5})
    refused(r"algorithm\.group_size was 4, and is now 2; run\.seed was 0", algorithm={"group_size": 2}, run={"seed": 1})
    refused("model was", model=tiny("qwen2"))
    refused(r"reward\.0\.use was", reward="exact")
    refused("2 steps are done already", run={"steps": 1})
    shutil.copy(tiny(seed=1) / "model.safetensors", "model")
    refused("the content of model has changed")
    shutil.copy(tiny() / "model.safetensors", "model")
    write_rows("rows.jsonl", [{"prompt": "Other"}])
    refused(r"the content of data\.train has changed")


def test_resources_and_reporting_may_change_on_resume(recipe):
    held_out = {"data": {"eval": 0.4}}
    fresh = trimtab.train(recipe(eval={"samples": 3}, run={"dir": "fresh", "steps": 3}, **held_out))
    trimtab.train(recipe(**held_out))
    changes = {"resources": {"micro_batch_tokens": 50}, "eval": {"samples": 3}, "run": {"steps": 3, "keep": 5}}
    resumed = trimtab.train(recipe(**held_out, **changes))
    assert json.loads(Path("run/plan.json").read_text())["resources"]["micro_batch_tokens"] == 50
    assert (resumed.eval_before, resumed.eval_after) == (fresh.eval_before, fresh.eval_after)


def test_a_resumed_run_keeps_its_plan(recipe):
    trimtab.train(recipe())
    plan = json.loads(Path("run/plan.json").read_text())
    plan["resources"]["micro_batch_tokens"] = 77
    Path("run/plan.json").write_text(json.dumps(plan))
    trimtab.train(recipe(run={"steps": 3}))
    assert json.loads(Path("run/plan.json").read_text())["resources"] == plan["resources"]


def test_an_earlier_peak_memory_counts_only_under_the_same_plan(recipe):
    trimtab.train(recipe())
    Path("run/summary.json").write_text(json.dumps(summary() | {"peak_bytes": 2**50}))
    trimtab.train(recipe(run={"steps": 3}))
    assert summary()["peak_bytes"] == 2**50
    trimtab.train(recipe(run={"steps": 4}, resources={"micro_batch_tokens": 50}))
    assert 0 < summary()["peak_bytes"] < 2**40


def test_a_project_that_was_moved_resumes(recipe, monkeypatch, tmp_path):
    Path("here").mkdir()
    monkeypatch.chdir("here")
    trimtab.train(recipe())
    monkeypatch.chdir(shutil.copytree(tmp_path / "here", tmp_path / "far/there"))
    trimtab.train(recipe(run={"steps": 3}))
    assert "Resuming after step 2" in Path("run/train.log").read_text()


def test_a_damaged_checkpoint_is_named_and_the_one_before_it_works(recipe):
    trimtab.train(recipe(run={"save_every": 1}))
    expected = outcome("run")
    Path("run/checkpoints/step-000002/first_moments.safetensors").write_bytes(b"broken")
    trimtab.train(recipe())
    assert "step-000002 is damaged: first_moments.safetensors" in Path("run/train.log").read_text()
    assert outcome("run") == expected


def test_a_finished_run_whose_checkpoints_were_deleted_is_not_trained_over(recipe):
    trimtab.train(recipe())
    shutil.rmtree("run/checkpoints")
    with pytest.raises(trimtab.InputError, match="its checkpoints are gone"):
        trimtab.train(recipe())


def test_a_folder_in_use_is_refused_with_its_holder(recipe):
    with lock_folder(Path("run").absolute()), pytest.raises(trimtab.InputError) as caught:
        trimtab.train(recipe(), restart=True)
    assert f"process {os.getpid()} on {socket.gethostname()}" in str(caught.value)


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "metrics.jsonl"])
def test_a_folder_of_someone_elses_files_is_refused(recipe, name):
    Path("run").mkdir()
    Path("run", name).write_text('{"format": 1}')
    with pytest.raises(trimtab.InputError, match=f"holds other files \\({name}\\)"):
        trimtab.train(recipe(), restart=True)
    assert [path.name for path in Path("run").iterdir()] == [name]


def test_restart_removes_only_what_trimtab_wrote_and_only_once_the_input_is_sound(recipe):
    trimtab.train(recipe(run={"steps": 3}))
    mine = [Path("run", name) for name in ("notes.txt", "model/mine.gguf", "checkpoints/mine.txt")]
    for path in mine:
        path.write_text("mine")
    before = snapshot("run")
    for changes in ({"tuning": {"targets": ["nope"]}}, {"model": "run/model"}):
        with pytest.raises(trimtab.InputError):
            trimtab.train(recipe(**changes), restart=True)
    assert snapshot("run") == before
    trimtab.train(recipe(tuning={"method": "full"}), restart=True)
    assert (checkpoints(), len(lines("metrics"))) == ([2], 2)
    assert all(path.read_text() == "mine" for path in mine)
    assert not Path("run/model/adapter_config.json").exists()


def test_restarting_never_removes_a_model_that_the_new_run_needs(recipe):
    result = trimtab.train(recipe(tuning={"method": "full"}))
    before = snapshot("run")
    with pytest.raises(trimtab.InputError, match="holds a model that this run starts from"):
        trimtab.train(recipe(algorithm={"name": "distill", "teacher": result.model_dir}), restart=True)
    assert snapshot("run") == before

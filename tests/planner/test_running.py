import json
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import trimtab
from tests.runs_support import checkpoints, is_dry_run, lines, on_call, raising, summary
from trimtab.hardware import devices
from trimtab.hardware.machine import Device
from trimtab.hardware.memory import MemoryMonitor, resident_memory
from trimtab.learner.learner import LocalLearner
from trimtab.sampler.engine import ContinuousBatchingEngine

TIGHT = {
    "micro_batch_tokens": 1,
    "checkpointing": True,
    "offload": True,
    "parallel_episodes": 3,
    "cache_tokens": 70,
    "sampling_copy": False,
}


def resources(run="run"):
    return json.loads(Path(run, "plan.json").read_bytes())["resources"]


def assert_same_run(one, other, step=2):
    """After the first update Adam's first moment is the gradient, scaled."""
    assert lines("samples", one) == lines("samples", other)
    assert lines("evals", one) == lines("evals", other)
    ours, theirs = (load_file(f"{run}/checkpoints/step-{step:06}/first_moments.safetensors") for run in (one, other))
    scale = max(moment.abs().max() for moment in ours.values())
    assert scale > 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 * scale)


@pytest.mark.parametrize(
    ("family", "method"), [("gemma2", "lora"), pytest.param("cohere", "full", marks=pytest.mark.slow)]
)
def test_two_different_plans_give_the_same_samples_and_gradients(tiny, recipe, family, method):
    changes = {"model": tiny(family), "tuning": {"method": method}, "algorithm": {"kl_coef": 0.1}}
    changes |= {"optimizer": {"lr": 1e-4}, "data": {"eval": 0.3}}
    trimtab.train(recipe(**changes))
    trimtab.train(recipe(run={"dir": "tight"}, resources=TIGHT, **changes))
    assert sum(resources()[key] != value for key, value in resources("tight").items()) >= 5
    assert_same_run("run", "tight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "method", "call", "error", "resumed"),
    [
        (ContinuousBatchingEngine, "refresh", 3, RuntimeError("DefaultCPUAllocator: can't allocate memory"), 3),
        (LocalLearner, "micro_batches", 1, MemoryError(), 1),
        (LocalLearner, "step", 7, torch.OutOfMemoryError(), 3),  # Between two updates: back to the checkpoint.
    ],
)
def test_out_of_memory_repeats_the_step_under_a_tighter_plan(recipe, monkeypatch, owner, method, call, error, resumed):
    changes = {"algorithm": {"updates_per_step": 2}, "optimizer": {"lr": 1e-4}}
    trimtab.train(recipe(run={"dir": "unbroken", "steps": 4}, **changes))
    on_call(monkeypatch, owner, method, call, raising(error))
    trimtab.train(recipe(run={"steps": 4, "save_every": 2}, **changes))
    assert f"Going on from step {resumed} " in Path("run/train.log").read_text()
    assert resources()["micro_batch_tokens"] == resources("unbroken")["micro_batch_tokens"] // 2
    assert [line["step"] for line in lines("metrics")] == [1, 2, 3, 4]
    assert_same_run("run", "unbroken", 4)


@pytest.mark.slow
def test_after_three_tighter_plans_the_run_stops_and_can_be_resumed(recipe, monkeypatch):
    backward, tried = LocalLearner._backward, []

    def failing(self, *arguments):
        if not is_dry_run() and Path("run/metrics.jsonl").stat().st_size:
            tried.append((self._settings.checkpointing, bool(self._settings.offload), resources()["parallel_episodes"]))
            raise torch.OutOfMemoryError("CUDA out of memory")
        return backward(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(trimtab.TrimtabError, match="no tighter plan") as caught:
        patch.setattr(LocalLearner, "_backward", failing)
        trimtab.train(recipe(resources={"parallel_episodes": 7}))
    assert (caught.value.exit_status, summary()["status"], checkpoints()) == (3, "failed", [1])
    assert tried == [
        (False, False, 7),
        (False, False, 7),
        (True, False, 7),
        (True, True, 7),
    ]
    assert trimtab.train(recipe(resources={"parallel_episodes": 7})).steps == 2
    assert (resources()["checkpointing"], resources()["offload"]) == (False, [])


def test_a_run_that_cannot_fit_stops_before_its_weights_are_needed(tiny, recipe):
    Path("model").mkdir()
    for file in tiny().glob("*.j*"):
        Path("model", file.name).write_bytes(file.read_bytes())
    with pytest.raises(trimtab.TrimtabError, match=r"too much(.|\n)*resources.memory_limit=\d+MiB") as caught:
        trimtab.train(recipe(model="model", resources={"memory_limit": "200MiB"}))
    assert (caught.value.exit_status, Path("run").exists()) == (3, False)


def test_on_a_cpu_memory_in_use_beyond_the_limit_is_an_error():
    limit = resident_memory() + 2**26
    with MemoryMonitor("cpu", limit - 2**24, limit) as watch:
        watch.check()
        held = torch.ones(2**25)
        with pytest.raises(MemoryError, match="the limit is"):
            for _ in range(3000):
                time.sleep(0.01)
                watch.check()
    assert watch.peak_bytes > limit + held.nbytes / 4


@pytest.mark.slow
def test_a_whole_command_stays_near_its_prediction_and_says_so(tiny, recipe):
    model = tiny(hidden_size=256, intermediate_size=1024, num_hidden_layers=4, vocab_size=8192)
    changes = {"model": str(model), "sampling": {"max_new_tokens": 64}, "tuning": {"method": "full"}}
    Path("job.json").write_text(json.dumps(recipe(**changes)))
    output = subprocess.check_output([sys.executable, "-m", "trimtab", "train", "job.json"], text=True)
    assert summary()["peak_bytes"] == pytest.approx(summary()["predicted_peak_bytes"], rel=0.1)
    assert re.search(r"Peak memory [\d.]+ [MG]iB \(predicted [\d.]+ [MG]iB\)", output)
    assert lines("metrics")[0]["machine/host_process_bytes"] <= summary()["peak_bytes"]


def test_a_gpu_is_capped_for_the_run_and_no_longer(monkeypatch):
    fractions = [0.9]
    card = SimpleNamespace(
        get_per_process_memory_fraction=lambda: fractions[-1],
        set_per_process_memory_fraction=fractions.append,
        get_device_properties=lambda: SimpleNamespace(total_memory=16 * 2**30),
    )
    monkeypatch.setattr(torch, "get_device_module", lambda kind: card)
    monkeypatch.setattr(torch.accelerator, "device_index", lambda index: torch.no_grad())
    monkeypatch.setattr(devices, "torch_index", lambda device: 1)
    with devices.use_device(Device(backend="rocm", index=3), 4 * 2**30) as name:
        assert (name, fractions[-1]) == ("cuda:1", 0.25)
    assert fractions[-1] == 0.9

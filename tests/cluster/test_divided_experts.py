"""A run with expert parallelism on real Ray, in a network namespace with no route out."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.test_processes import APART
from tests.model_support import assert_same_gradients
from tests.runs_support import lines, summary
from trimtab import train
from trimtab.models.safetensors_io import open_slices, read_slice
from trimtab.models.tensor_slice import TensorSlice

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux.")]

OFFLINE = 'ip link set lo up; test -z "$(ip route show default)"; exec "$@"'


def first_gradient(run):
    """After one update, Adam's first moment is a tenth of the gradient."""
    stored = open_slices(Path(run, "checkpoints/step-000001/first_moments.safetensors"))
    return {name: read_slice(TensorSlice.whole(parts[0].slice.whole_shape), parts) for name, parts in stored.items()}


def test_two_workers_sample_and_learn_as_one_process_which_then_resumes_their_run(recipe, tiny):
    if not shutil.which("ip") or subprocess.run([*APART, "true"], check=False).returncode:
        pytest.skip("It needs iproute2, and the right to make namespaces.")

    def job(run, steps, **resources):
        sections = {"algorithm": {"rows_per_step": 3, "kl_coef": 0.05}, "optimizer": {"lr": 1e-3}}
        sections["run"] = {"dir": run, "steps": steps, "save_every": 1, "keep": 3}
        return recipe(model=str(tiny("qwen3_moe")), resources=resources, **sections)

    Path("recipe.json").write_text(json.dumps(job("run", 2, expert_parallel=2)))
    command = [*APART, "sh", "-ec", OFFLINE, "sh", sys.executable, "-m", "trimtab", "train", "recipe.json"]
    subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=540)
    assert len(summary()["worker_peak_bytes"]) == 2
    train(job("run", 3))
    train(job("alone", 3))
    assert_same_gradients(first_gradient("run"), first_gradient("alone"), 1e-5)
    assert [line["completion"] for line in lines("samples")] == [
        line["completion"] for line in lines("samples", "alone")
    ]
    for actual, expected in zip(lines("metrics"), lines("metrics", "alone"), strict=True):
        assert actual["logprob_gap"] < 1e-4  # The samplers have the new weights of every expert.
        for name in ("grad_norm", "kl"):
            assert actual[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6), name

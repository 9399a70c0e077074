"""The TRL export, run as its README says."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import trimtab
from tests.export.jobs_support import export
from tests.runs_support import lines, small_recipe, write_rows

pytest.importorskip("trl")
pytestmark = pytest.mark.slow

ON_THE_CPU = {"machine": None, "resources": {"device": "cpu"}}


def logged(job, step=2):
    state = json.loads(Path(job, "output", f"checkpoint-{step}", "trainer_state.json").read_bytes())
    return state["log_history"]


def test_grpo_trains_two_steps_after_the_folder_has_moved(tiny):
    small_recipe(tiny())
    Path("counting.py").write_text("def share(text):\n    return sum('a' <= c <= 'z' for c in text) / 8\n")
    Path("own.py").write_text(
        "from counting import share\ndef own(completion, answer):\n    return share(completion)\n"
    )
    changes = {"reward": ["own.py:own"], "tuning": {"method": "lora"}, "data": {"eval": 0.2}}
    export(tiny(), "trl", **ON_THE_CPU, **changes, algorithm={"kl_coef": 0.1})
    shutil.move("job", "it's moved")
    for name in ("own.py", "counting.py", "rows.jsonl"):
        Path(name).unlink()
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": "", "HF_HUB_OFFLINE": "1"}
    subprocess.run(["bash", "it's moved/launch.sh"], env=os.environ | variables, check=True, timeout=600)
    history = logged("it's moved")
    steps = [line for line in history if "grad_norm" in line]
    assert [line["step"] for line in steps] == [1, 2]
    assert all(line["grad_norm"] > 0 and line["learning_rate"] == 0.01 for line in steps)
    assert all(0 < line["reward"] == pytest.approx(line["rewards/own"]) for line in steps)
    assert [line["step"] for line in history if "eval_reward" in line] == [0, 2]
    weights = load_file("it's moved/output/model/adapter_model.safetensors")
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_sft_and_dpo_have_our_own_losses_over_two_steps(tiny, name):
    """Each step is all the rows, so their order does not matter. The second loss follows from the optimizer too."""
    turns = [("user", "One?"), ("assistant", "Yes"), ("user", "Two?"), ("assistant", "No, not that")]
    rows = {
        "sft": [{"messages": [{"role": role, "content": text} for role, text in turns[:end]]} for end in (2, 4)],
        "dpo": [{"prompt": f"Row {n}", "chosen": "Good" * n, "rejected": "Bad"} for n in (1, 3)],
    }
    changes = {"reward": None, "sampling": None, "data": {"train": write_rows("own.jsonl", rows[name])}}
    changes |= {"algorithm": {"name": name, "group_size": None}, "optimizer": {"lr": 1e-3, "weight_decay": 0.1}}
    export(tiny(), "trl", machine=None, resources={"device": "cpu", "micro_batch_tokens": 1}, **changes)
    trimtab.train(small_recipe(tiny(), **changes, tuning={"method": "full"}))
    ours = [line["loss"] for line in lines("metrics")]
    runpy.run_path(str(Path("job/train.py").absolute()), run_name="__main__")
    assert [line["loss"] for line in logged(".")] == pytest.approx(ours, rel=1e-3)
    assert ours[1] < ours[0] - 0.01
    assert json.loads(Path("output/model/generation_config.json").read_text())["eos_token_id"] == [2]

"""Whole runs on the families that have experts, recurrent layers or latent attention, and on others added with them."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import trimtab
from tests.experts_support import save_in_mxfp4
from tests.runs_support import lines, on_call, outcome, raising, small_recipe
from trimtab.cli import main
from trimtab.core.errors import InputError
from trimtab.export.trained_model import open_trained_model
from trimtab.learner.learner import LocalLearner
from trimtab.runs.saved_run import open_run

FAMILIES = [
    *("olmo3", "smollm3", "ministral3", "qwen3_moe", "gpt_oss", "lfm2", "lfm2_moe", "qwen3_5_text"),
    *("qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "gemma4_text", "deepseek_v3"),
    *("glm4_moe_lite", "phimoe"),
]
IDS = torch.randint(3, 260, (1, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _without_the_self_check(monkeypatch):
    """tests/selfcheck runs it on each of these families, and it would take most of the time here."""
    monkeypatch.setattr("trimtab.selfcheck.verdicts._check", lambda *_: {})


def assert_exports_what_was_trained(base, run="run"):
    main(["export", run, "--to", "hf", "--out", "out"])
    with torch.no_grad():
        trained = open_trained_model(open_run(run, None)).load("cpu")(IDS).logits
        exported, untrained = (
            AutoModelForCausalLM.from_pretrained(f, dtype="float32")(IDS).logits for f in ("out", base)
        )
    torch.testing.assert_close(exported, trained, atol=3e-4, rtol=0)
    assert not torch.allclose(exported, untrained, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_trains_resumes_to_the_same_weights_and_exports(tiny, monkeypatch, family, method):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")

    def train(folder):
        sections = {"tuning": {"method": method}, "sampling": {"max_new_tokens": 4}}
        trimtab.train(small_recipe(tiny(family), run={"dir": folder, "save_every": 1}, **sections))

    train("run")
    assert all(line["grad_norm"] > 0 for line in lines("metrics"))
    on_call(monkeypatch, LocalLearner, "step", 2, raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        train("interrupted")
    train("interrupted")
    assert "Resuming after step 1" in Path("interrupted/train.log").read_text()
    assert outcome("interrupted") == outcome("run")
    assert_exports_what_was_trained(tiny(family))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_gpt_oss_in_mxfp4_trains_and_merges(tiny, tmp_path, method):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    base = save_in_mxfp4(tiny("gpt_oss", intermediate_size=64), tmp_path / "base")
    trimtab.train(small_recipe(base, tuning={"method": method}))
    assert "can be exported only" not in Path("run/train.log").read_text()
    assert_exports_what_was_trained(tiny("gpt_oss", intermediate_size=64))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_ppo_on_a_mixture_learns_the_same_on_the_slow_path_and_with_offloading(tiny, method):
    if method == "qlora":
        pytest.importorskip("bitsandbytes")
    variants = {
        "fast": {},
        "slow": {"fast_path": False, "checkpointing": True},
        "offloaded": {"checkpointing": True, "offload": ["activations", "optimizer", "weights"]},
    }
    for name, resources in variants.items():
        sections = {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "tuning": {"method": method}}
        run = {"dir": name, "steps": 3}
        trimtab.train(small_recipe(tiny("qwen3_moe"), resources=resources, run=run, optimizer={"lr": 1e-3}, **sections))
    figures = [
        [line[key] for line in lines("metrics", n) for key in ("kl", "grad_norm", "value_loss")] for n in variants
    ]
    assert figures[0][-3] > 0
    assert figures[1] == pytest.approx(figures[0], rel=1e-2, abs=1e-6)
    assert figures[2] == pytest.approx(figures[0], rel=1e-2, abs=1e-6)
    assert "the routed experts' gate_up_proj, down_proj at rank 8" in Path("fast/train.log").read_text()


@pytest.mark.parametrize(
    ("family", "tuning", "message"),
    [("llama", {}, "has no routed experts"), ("qwen3_moe", {"targets": ["q_proj"]}, "does not name the experts")],
)
def test_an_expert_rank_that_would_do_nothing_is_refused(tiny, family, tuning, message):
    with pytest.raises(InputError, match=message):
        trimtab.plan(small_recipe(tiny(family), tuning={"expert_rank": 4} | tuning))

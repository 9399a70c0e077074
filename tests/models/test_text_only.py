"""Qwen3.5 is loaded whole, except for adapters and runs that were trained on its text half, as fb1cf46 trained it."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import trimtab
from tests.export.saved_run_support import IDS, export, logits, make_run, run_lines, same
from tests.images_support import noise
from tests.model_support import make_policy
from tests.runs_support import lines, outcome, small_recipe, write_rows
from trimtab.commands.eval import run_eval
from trimtab.core.progress import Progress
from trimtab.core.records import LearnerConfig, Sample
from trimtab.export.trained_model import open_trained_model
from trimtab.job.job import ModelRole
from trimtab.models import files
from trimtab.planner.trace.cache import CachedDryRun
from trimtab.recipe.algorithm import OptimizerConfig
from trimtab.recipe.schema import TuningConfig
from trimtab.runs.saved_run import open_run

slow = pytest.mark.slow


def save_text_adapter(base, *, safe=True):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    tuned.save_pretrained(folder := Path("adapter").absolute(), safe_serialization=safe)
    return folder, tuned


def assert_computes_as(policy, stock):
    with torch.no_grad():
        actual = policy([Sample(IDS[0].numpy(), torch.arange(IDS.shape[1]).numpy() > 0)], 1.0)
    expected = logits(stock)[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_new_adapter_has_the_whole_models_names(tiny):
    assert all(".language_model." in name for name in make_policy(tiny("qwen3_5")).trainable())


@pytest.mark.parametrize(("family", "safe"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_an_adapter_for_the_text_half_loads_on_the_fast_path(tiny, family, safe):
    folder, stock = save_text_adapter(tiny(family), safe=safe)
    policy = make_policy(folder, trained=False)
    assert policy.capabilities.prefix_tree and not policy.capabilities.vision_encoder
    assert_computes_as(policy, stock)


def test_a_checkpoint_without_its_vision_encoder_loads_as_text(tiny):
    path = shutil.copytree(tiny("qwen3_5"), Path("bare").absolute()) / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if "visual" not in key}, path)
    assert_computes_as(make_policy(path.parent, method="full"), AutoModelForCausalLM.from_pretrained(tiny("qwen3_5")))


def test_images_are_refused_for_an_adapter_for_the_text_half(tiny):
    noise().save("a.png")
    rows = write_rows("seen.jsonl", [{"prompt": "Q", "image": "a.png", "answer": "1"}] * 2)
    with pytest.raises(trimtab.InputError, match="is loaded without a vision encoder"):
        trimtab.train(small_recipe(save_text_adapter(tiny("qwen3_5"))[0], data={"train": rows}))


@slow
def test_the_plans_of_the_two_classes_are_cached_apart(tiny):
    role = ModelRole(
        "policy",
        files.locate_model(str(tiny("qwen3_5")), None),
        TuningConfig(method="full", dtype="float32"),
        OptimizerConfig(lr=1),
        LearnerConfig(),
        False,
        "cpu",
        False,
    )
    assert CachedDryRun(role).stats.takes_images
    assert not CachedDryRun(replace(role, files=role.files.as_text_only())).stats.takes_images


@slow
def test_the_model_card_names_a_class_that_loads_a_vision_model_without_image_support(tiny):
    stock = make_run(tiny("mistral3"))
    assert export("adapter") == 0
    assert same(run_lines(Path("out/README.md").read_text(), "model = ", "out"), stock)


@slow
@pytest.mark.parametrize(("method", "algorithm"), [("lora", "ppo"), ("full", "grpo")])
def test_a_run_on_the_text_half_resumes_is_scored_and_exports(tiny, monkeypatch, method, algorithm):
    critic = {"critic": {"model": str(tiny("qwen3_5", seed=1))}} if algorithm == "ppo" else {}
    settings = {"tuning": {"method": method}, "algorithm": {"name": algorithm, **critic}, "data": {"eval": 0.3}}

    def train(folder, steps):
        trimtab.train(small_recipe(tiny("qwen3_5"), **settings, run={"dir": folder, "steps": steps}))

    with monkeypatch.context() as patch:
        patch.setattr(files, "_with_fitting_class", files.ModelFiles.as_text_only)
        train("unbroken", 2)
        train("run", 1)
    train("run", 2)
    assert outcome("run")[-1] == outcome("unbroken")[-1]
    assert not same("run/model", tiny("qwen3_5"))
    for out in ("from_checkpoint", "from_model"):
        score = run_eval("run", None, screen=logging.NullHandler(), progress=Progress()).score
        assert list(score.values) == lines("evals")[-1]["values"]
        assert same(open_trained_model(open_run("run")).load("cpu"), "run/model")
        assert export("hf", out=out) == 0
        assert same(out, "run/model")
        shutil.rmtree("run/checkpoints", ignore_errors=True)
    trimtab.train(small_recipe(Path("run/model").absolute(), run={"dir": "next", "steps": 1}))

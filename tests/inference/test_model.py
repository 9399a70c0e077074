import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.random_models import save_tiny
from tests.export.saved_run_support import make_run
from trimtab.commands.eval_recipes import scoring_overrides
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.core.fast_paths import PathFault, SelfCheckVerdict
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.inference.model import open_model
from trimtab.selfcheck.verdicts import SelfCheck

PROMPT = list(range(5, 25))
slow = pytest.mark.slow


def agrees_with(stock, name, *overrides, step=None):
    """Whether the sampler's greedy tokens and their log-probabilities are those of the stock model."""
    with open_model(str(name), overrides, step).load() as loaded:
        request = GenerationRequest(np.array(PROMPT), SamplingParams(6, temperature=1, top_k=1), (0,))
        completion = asyncio.run(loaded.sampler.generate(request))
    with torch.no_grad():
        logits = stock(input_ids=torch.tensor([PROMPT + completion.ids.tolist()])).logits[0, len(PROMPT) - 1 : -1]
    best = logits.log_softmax(-1).max(-1)
    return completion.ids.tolist() == best.indices.tolist() and np.allclose(completion.logprobs, best.values, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "lora"),
        ("llama", "full"),
        pytest.param("llama", "qlora", marks=slow),
        pytest.param("qwen3_moe", "lora", marks=slow),
        pytest.param("lfm2", "lora", marks=slow),
        pytest.param("gpt2", "lora", marks=slow),
    ],
)
def test_a_run_samples_as_its_stock_model(tiny, family, method):
    assert agrees_with(make_run(tiny(family), method=method), "run")


@slow
def test_a_kept_step_a_model_folder_and_an_adapter_folder_load(tiny):
    first, last = make_run(tiny(), "short", steps=(1,)), make_run(tiny(), steps=(1, 2), summary={"best_step": 1})
    assert agrees_with(first, "run", step="best")
    assert not agrees_with(first, "run")
    last.save_pretrained("adapter")
    assert agrees_with(last, "adapter")
    assert agrees_with(AutoModelForCausalLM.from_pretrained(tiny()), tiny())


@slow
def test_the_recipe_and_the_self_check_turn_paths_off(tiny, monkeypatch, caplog):
    stock = make_run(tiny())
    with open_model("run", ["resources.fast_path=false"]).load() as loaded:
        assert not loaded.policy.capabilities.kv_cache
    assert agrees_with(stock, "run", "resources.fast_path=false")
    verdict = SelfCheckVerdict((PathFault("sampling_copy", "it is wrong"),), 0, False, True)
    monkeypatch.setattr(SelfCheck, "run", lambda *_: verdict)
    with open_model("run").load() as loaded:
        assert loaded.policy.capabilities.kv_cache
        assert not loaded.settings.sampling_copy
    assert "it is wrong" in caplog.text


@slow
def test_the_cache_follows_the_free_memory_and_nothing_is_kept_for_training(tiny, monkeypatch):
    make_run(tiny())
    monkeypatch.setattr("trimtab.inference.model.resident_memory", lambda: 10**6)

    def settings(*overrides):
        with open_model("run", overrides).load() as loaded:
            assert not loaded.policy.trainable()
            per_token = loaded.policy.cache_layout.bytes_per_token(4)
        assert not list(loaded.policy.parameters())
        return loaded.settings, loaded.settings.cache_tokens * per_token

    (small, small_bytes), (large, large_bytes) = (settings(f"resources.memory_limit={n}MB") for n in (3, 300))
    assert small_bytes < 2e6 < large_bytes < 3e8
    assert small.parallel_episodes < large.parallel_episodes
    assert settings("resources.parallel_episodes=3")[0].parallel_episodes == 3
    with pytest.raises(DoesNotFitError, match="memory_limit"):
        settings("resources.memory_limit=1MB")


@slow
def test_a_longrope_model_keeps_the_rotary_table_of_training():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    folder = save_tiny(Path("phi3").absolute(), "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    stock = make_run(folder, "short", summary={"rotary_length": 30})
    make_run(folder, "long", summary={"rotary_length": 40})
    assert agrees_with(stock, "short")
    assert not agrees_with(stock, "long")
    raised = open_model("short", ["data.max_prompt_tokens=100"])
    assert [model.context_length for model in (open_model("short"), open_model("long"), raised)] == [32, 256, 256]


def test_sampling_defaults_come_from_training_or_from_the_model(tiny):
    sampling = {"temperature": 0.7, "max_new_tokens": 9}
    make_run(tiny(), "rl", recipe={"algorithm": {"name": "grpo"}, "sampling": sampling})
    make_run(tiny(), "sft")
    make_run(tiny(), "set", recipe={"sampling": sampling}, summary={"given_keys": ["sampling.temperature"]})
    folder = Path(shutil.copytree(tiny(), "published"))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.6}))
    names = ["rl", "sft", "set", "published", str(tiny())]
    assert [open_model(name).sampling.temperature for name in names] == [0.7, 0, 0.7, 0.6, 0]
    assert {open_model(name, greedy=True).sampling.temperature for name in names} == {0}
    assert open_model("rl", ["sampling.temperature=2"], greedy=True).sampling == SamplingParams(9, temperature=2)


@pytest.mark.parametrize(
    ("name", "override", "words"),
    [
        ("run", "optimizer.lr=1", "optimizer.lr: this key has no effect on generated text"),
        ("run", "resources={workers: 2}", "resources.workers: this key has no effect"),
        ("run", "sampling.temprature=1", "there is no such key. Did you mean sampling.temperature"),
        ("run", "temperature=1", "Did you mean sampling.temperature"),
        ("run", "sampling.top_p=2", "sampling.top_p: must be less than or equal to 1"),
        ("run", "revision=main", "keeps the revision"),
        ("runs/typo", "run.seed=1", "no such folder"),
        ("./typo", "run.seed=1", "no such folder"),
        ("run/checkpoints", "run.seed=1", "Did you mean .*run"),
    ],
)
def test_a_wrong_name_or_override_is_refused(tiny, name, override, words):
    make_run(tiny())
    with pytest.raises(InputError, match=words):
        open_model(name, [override])


@pytest.mark.parametrize("override", ["sampling.top_k=3", "eval.sampling.top_k=3", "sampling={top_k: 3}"])
def test_generating_and_scoring_take_the_same_sampling_overrides(tiny, override):
    make_run(tiny())
    assert open_model("run", [override]).config.sampling.top_k == 3
    assert int(scoring_overrides([override]).get("eval.sampling.top_k")) == 3

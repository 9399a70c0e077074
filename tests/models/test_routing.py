from dataclasses import replace

import numpy as np
import pytest
import torch

import trimtab
from benchmarks import routing as benchmark
from tests.model_support import assert_same_gradients, gradients, group_samples, make_learner, make_policy
from tests.runs_support import lines, on_call, outcome, raising, small_recipe
from trimtab.algorithms.base import summarize_updates
from trimtab.core.records import UpdateResult
from trimtab.learner.learner import LocalLearner
from trimtab.models.routing import Routing
from trimtab.models.submodules import get_decoder

ROUTERS = ["qwen3_moe", "gpt_oss", "lfm2_moe", "qwen3_next", "nemotron_h", "granitemoehybrid", "gemma4_text"]
ROUTERS += ["deepseek_v3", "glm4_moe_lite"]


def replaying(folder, **tuning):
    """A float32 policy that replays, so that results can be compared exactly."""
    policy = make_policy(folder, **tuning)
    policy.routing = Routing(get_decoder(policy.model), 4, replays=True)
    return policy


def choices_for(policy, sample):
    with policy.routing.recording() as choices:
        policy([sample], 1.0)
    return torch.stack(choices, dim=1)[sample.loss_mask[1:]].numpy().astype(np.int16)


def backward(policy, samples, **options):
    policy.zero_grad()
    logprobs = policy(samples, 1.0, **options)
    logprobs.sum().backward()
    return logprobs.detach(), gradients(policy.tuned)


@pytest.mark.parametrize("family", ROUTERS)
def test_a_router_repeats_a_recorded_choice_and_keeps_its_gradient(tiny, family):
    policy, sample = replaying(tiny(family), method="full"), group_samples()[0]
    own = choices_for(policy, sample)
    expected, expected_gradients = backward(policy, [sample])
    logprobs, replayed_gradients = backward(policy, [replace(sample, experts=own)])
    torch.testing.assert_close(logprobs, expected)
    assert_same_gradients(replayed_gradients, expected_gradients)

    other = replace(sample, experts=(own + 2) % 4)
    assert (choices_for(policy, other) == other.experts).all()
    logprobs, plain_gradients = backward(policy, [other])
    assert not torch.allclose(logprobs, expected)
    assert_same_gradients(backward(policy, [other], checkpointing=True)[1], plain_gradients)


def test_the_reference_chooses_its_own_experts(tiny):
    policy, sample = replaying(tiny("qwen3_moe")), group_samples()[0]
    forced, learner = replace(sample, experts=(choices_for(policy, sample) + 2) % 4), make_learner(policy)
    np.testing.assert_array_equal(learner.score([forced], reference=True), learner.score([sample]))
    assert not np.allclose(learner.score([forced]), learner.score([sample]))


def test_in_16_bits_the_learner_routes_as_the_sampler_did(tiny):
    # With the compiled attention, a model this small rounds alike in the sampler and in the learner.
    policy = make_policy(tiny("qwen3_moe", num_experts=16), paths_off=("cpu_kernels",), dtype="bfloat16")
    rollouts = benchmark.sample(policy)
    own, replayed = (benchmark.compare(policy, rollouts, replay=replay) for replay in (False, True))
    assert own[0] > replayed[0] == 0
    assert own[1] > replayed[1]


def test_expert_balance_is_summed_over_a_steps_passes():
    passes = [np.array([[[6, 0, 0, 0], [2, 2, 1, 1]]]), np.array([[[0, 2, 0, 0], [0, 0, 1, 1]]])]
    metrics = summarize_updates([UpdateResult(0, 0, 0, {"expert_tokens": counts}) for counts in passes])
    assert (metrics["expert_imbalance"], metrics["idle_expert_share"]) == ((3 + 1) / 2, 2 / 8)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "phimoe"])
def test_a_run_logs_the_balance_and_resumes_with_a_batch_that_holds_routing(tiny, family, monkeypatch):
    def train(name):
        sections = {"tuning": {"dtype": "bfloat16"}, "algorithm": {"staleness": 1, "kl_coef": 0.1}}
        trimtab.train(small_recipe(tiny(family), run={"dir": name, "steps": 3, "save_every": 1}, **sections))

    train("whole")
    on_call(monkeypatch, LocalLearner, "step", 2, raising(KeyboardInterrupt()))
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    train("resumed")
    assert outcome("resumed") == outcome("whole")
    assert all(1 <= line["expert_imbalance"] <= 2 for line in lines("metrics", "whole"))


@pytest.mark.slow
def test_an_agents_turns_keep_their_routing(tiny, monkeypatch):
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    replayed = []
    original = Routing._replayed_in
    monkeypatch.setattr(Routing, "_replayed_in", lambda *args: replayed.append(mode := original(*args)) or mode)
    model = tiny("qwen3_moe", max_position_embeddings=2048)
    env = {"tools": [add], "max_turns": 3, "tool_choice": "required", "max_tokens": 2000}
    trimtab.train(small_recipe(model, tuning={"dtype": "bfloat16"}, env=env, run={"steps": 1}))
    assert lines("metrics")[0]["turns"] > 1
    assert any(mode is not None for mode in replayed)


@pytest.mark.parametrize("trained", ["mlp", "layers.1", "experts", "gate"])
def test_routing_is_replayed_in_modules_that_are_trained_in_full(tiny, trained):
    policy, sample = replaying(tiny("qwen3_moe"), train_modules=[trained]), group_samples()[0]
    other = replace(sample, experts=(choices_for(policy, sample) + 2) % 4)
    assert (choices_for(policy, other) == other.experts).all()

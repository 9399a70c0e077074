"""A gradient that should exist and does not is an error. One that is rightly absent is not."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BertConfig, BertLMHeadModel

from benchmarks.random_models import PLAIN
from tests.model_support import group_samples, make_learner, make_policy, prompt_with_images
from trimtab.core.errors import TrimtabError
from trimtab.core.records import Sample
from trimtab.models.families import Capabilities
from trimtab.models.lora import add_adapter
from trimtab.models.policy import Policy, critic_from_policy
from trimtab.recipe.schema import TuningConfig


def likelihood(outputs, _):
    return -outputs.sum() / 60, {}


def few_samples():
    return group_samples(prompts=(5,), completions=(3, 2))


def without_backward(module):
    """As a kernel for inference, whose output autograd knows nothing about."""
    module.forward = torch.no_grad()(module.forward)


def seen_sample(family):
    prompt = prompt_with_images(family, 0)
    ids = np.append(prompt.ids, [5, 6])
    return Sample(ids, np.arange(len(ids)) >= len(prompt.ids), images=prompt.images)


@pytest.mark.parametrize(
    ("family", "tuning", "cut", "named"),
    [
        ("llama", {}, "model.norm", r"layers\.0\.self_attn\.q_proj\.lora_A.*\(28 of 28 got none"),
        ("llama", {"method": "full"}, "model.layers.0.input_layernorm", r"layers\.0\.input_layernorm\.weight"),
        ("qwen3", {}, "model.layers.0.self_attn.q_norm", r"layers\.0\.self_attn\.q_proj\.lora_A.*\(2 of 28"),
        ("cohere", {}, "model.layers.1.mlp.act_fn", r"layers\.1\.mlp\.gate_proj\.lora_A"),
        # Each weight still gets a gradient along the residual stream, and that gradient is wrong.
        (
            "llama",
            {},
            "model.layers.1.input_layernorm",
            r"^No gradient flows back through .*layers\.1\.input_layernorm",
        ),
        ("cohere", {"targets": ["down_proj"]}, "model.layers.1.mlp.act_fn", r"^No gradient flows back .*act_fn"),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_kernel_without_a_backward_pass_is_named_and_changes_no_weight(
    tiny, family, tuning, cut, named, checkpointing
):
    policy = make_policy(tiny(family), **tuning)
    learner = make_learner(policy, checkpointing=checkpointing)
    before = {name: weight.detach().clone() for name, weight in learner.weights().items()}
    without_backward(policy.model.get_submodule(cut))
    with pytest.raises(TrimtabError, match=named):
        learner.step(few_samples(), likelihood)
    assert all(torch.equal(weight, before[name]) for name, weight in learner.weights().items())


def test_a_weight_that_loses_its_gradient_later_is_named(tiny):
    policy = make_policy(tiny())
    learner = make_learner(policy)
    learner.step(few_samples(), likelihood)
    without_backward(policy.model.model.layers[1].self_attn.k_proj)
    with pytest.raises(TrimtabError, match=r"layers\.1\.self_attn\.k_proj"):
        learner.step(few_samples(), likelihood)


def test_the_weight_that_is_named_is_not_an_unused_one(tiny):
    policy = make_policy(tiny(), method="full")
    policy.model.model.layers[0].spare = nn.Parameter(torch.ones(3))
    without_backward(policy.model.model.layers[1].self_attn.v_proj)
    with pytest.raises(TrimtabError, match=r"weight model\.layers\.1\.self_attn\.v_proj\.weight"):
        make_learner(policy).step(few_samples(), likelihood)


def test_a_critics_backbone_is_checked_though_its_head_starts_at_zero(tiny):
    critic = critic_from_policy(make_policy(tiny("mistral"), method="full"))
    learner = make_learner(critic)
    assert learner.step(few_samples(), likelihood).grad_norm > 0
    critic.value_weight.data.zero_()
    without_backward(critic.model.model.norm)
    with pytest.raises(TrimtabError, match="embed_tokens"):
        learner.step(few_samples(), likelihood)


def test_unused_weights_are_tested_once_and_only_experts_go_unmentioned(tiny, caplog):
    policy = make_policy(tiny(), method="full")
    mlp = policy.model.model.layers[0].mlp
    mlp.experts, mlp.unread = nn.ModuleList([nn.Linear(32, 32)]), nn.Linear(32, 1, bias=False)
    mlp.register_forward_pre_hook(lambda _, inputs: (mlp.unread(*inputs), None)[1])
    learner, passes = make_learner(policy), []
    policy.register_forward_hook(lambda *_: passes.append(None))
    assert all(learner.step(few_samples(), likelihood).grad_norm > 0 for _ in range(3))
    assert len(passes) == 3 + 1
    assert caplog.text.count("1 trainable weight will not learn, such as model.layers.0.mlp.unread.weight") == 1
    assert all(weight.isfinite().all() for weight in learner.weights().values())


def test_a_run_whose_trainable_weights_are_all_unused_is_stopped(tiny):
    policy = make_policy(tiny(), method="full").requires_grad_(False)
    policy.model.spare = nn.Parameter(torch.ones(3))
    with pytest.raises(TrimtabError, match="depends on none of the trainable weights, such as spare"):
        make_learner(policy).step(few_samples(), likelihood)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", *PLAIN])
def test_a_sound_model_costs_no_extra_pass(tiny, family):
    policy, passes = make_policy(tiny(family), method="full"), []
    policy.register_forward_hook(lambda *_: passes.append(None))
    learner = make_learner(policy)
    learner.step([Sample(np.arange(3, 9), np.zeros(6, dtype=bool))], likelihood)
    learner.step(few_samples(), likelihood)
    assert len(passes) == 1


@pytest.mark.parametrize("targets", [["q_proj", "fc1"], ["fc1"]])
def test_a_trained_vision_encoder_needs_a_gradient_only_where_there_is_an_image(tiny, targets):
    policy = make_policy(tiny("idefics3"), targets=targets)
    learner = make_learner(policy)
    assert (learner.step(few_samples(), likelihood).grad_norm > 0) == ("q_proj" in targets)
    assert learner.step([seen_sample("idefics3")], likelihood).grad_norm > 0
    without_backward(policy.model.model.connector)
    learner.step(few_samples(), likelihood)
    with pytest.raises(TrimtabError, match=r"vision_model.*fc1\.lora_A"):
        learner.step([seen_sample("idefics3")], likelihood)


def test_an_lm_head_inside_a_larger_head_is_not_taken_for_a_cut():
    config = BertConfig(vocab_size=272, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, is_decoder=True)
    policy = Policy(add_adapter(BertLMHeadModel(config), TuningConfig(rank=2, alpha=2)), capabilities=Capabilities())
    assert make_learner(policy).step(few_samples(), likelihood).grad_norm > 0

"""Joined projections give the stock results from one copy of the weights. A CPU joins them only in 16 bits."""

import numpy as np
import pytest
import torch

from tests.model_support import (
    assert_same_gradients,
    assert_stock_agrees,
    generate,
    gradients,
    group_samples,
    make_learner,
    make_policy,
    make_sampler,
    stock_logprobs,
    stock_twin,
)
from trimtab.core.records import GenerationRequest, Sample, SamplingParams
from trimtab.models.joined_projections import find_joined
from trimtab.models.kernels import KernelConfig
from trimtab.models.policy import critic_from_policy

REQUESTS = [GenerationRequest(group_samples()[0].ids, SamplingParams(4), (0, member)) for member in range(2)]


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(KernelConfig, "of", classmethod(lambda kind, _: kind("xpu")))


def assert_like_stock(folder, policy):
    stock, samples = stock_twin(folder, policy), group_samples()
    policy.zero_grad()
    actual, expected = policy(samples, 1.0), torch.cat([stock_logprobs(stock, sample) for sample in samples])
    (actual.cos().sum() + expected.cos().sum()).backward()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_same_gradients(gradients(policy.tuned), gradients(stock))
    sampler = make_sampler(policy, copy=False)
    assert_stock_agrees(stock, REQUESTS, generate(sampler, REQUESTS))
    sampler.sleep()


@pytest.mark.parametrize(
    ("tuning", "groups"),
    [({"rank": 3}, 8), ({"targets": ["q_proj", "v_proj", "down_proj"]}, 2), ({"method": "full"}, 0)],
)
def test_only_whole_groups_with_lora_are_joined(tiny, tuning, groups):
    policy = make_policy(tiny("qwen2", attention_bias=True), **tuning)
    assert [joined.is_joined for joined in find_joined(policy)] == [True] * groups
    with torch.no_grad():  # Biases start as zeros.
        for name, weight in policy.named_parameters():
            weight += name.endswith("bias") * torch.randn_like(weight)
    assert_like_stock(tiny("qwen2", attention_bias=True), policy)


def test_a_weight_with_new_storage_is_right_at_once_and_is_joined_again_for_sampling(tiny):
    policy = make_policy(tiny("qwen2"))
    weight = policy.model.model.layers[0].self_attn.k_proj.base_layer.weight
    weight.data = weight.data * 2
    assert not find_joined(policy)[0].is_joined
    assert_like_stock(tiny("qwen2"), policy)
    assert find_joined(policy)[0].is_joined


def test_a_critic_shares_the_joined_weights_and_not_the_policys_adapter(tiny):
    policy, samples = make_policy(tiny()), group_samples()
    critic = critic_from_policy(policy)
    critic.value_weight.data.normal_()
    before = critic(samples, 1.0)
    for weight in policy.trainable().values():
        weight.data.normal_(std=0.1)
    generate(make_sampler(policy, copy=False), REQUESTS)
    assert torch.equal(critic(samples, 1.0), before)
    storages = [{p.untyped_storage() for p in m.parameters() if not p.requires_grad} for m in (policy, critic)]
    assert storages[0] == storages[1]


def test_small_16_bit_gradients_add_up_in_float32(tiny, monkeypatch):
    def accumulated():
        learner = make_learner(make_policy(tiny(), dtype="bfloat16"), budget=30)
        assert len(learner.micro_batches(group_samples())) > 2
        learner._backward(group_samples(), lambda outputs, _: (outputs.sum(), {}), 1.0)
        return learner.optimizer.gradients

    monkeypatch.setattr("trimtab.learner.optimizer._MAX_WAITING", 5)
    together = accumulated()
    monkeypatch.setattr("trimtab.learner.optimizer._SMALL_NUMEL", 0)
    torch.testing.assert_close(together, accumulated(), atol=0, rtol=0)
    assert {gradient.dtype for gradient in together.values()} == {torch.float32}


def test_the_sampler_multiplies_by_4_bit_weights_without_dequantizing_them(tiny, monkeypatch):
    monkeypatch.setattr(KernelConfig, "of", classmethod(lambda kind, _: kind("cuda")))
    policy = make_policy(tiny(hidden_size=64, intermediate_size=128), method="qlora")
    with monkeypatch.context() as patch:
        patch.setattr("trimtab.models.quantization.FourBitLinear.dequantize", None)
        completions = generate(make_sampler(policy, copy=False), REQUESTS)
    for request, completion in zip(REQUESTS, completions, strict=True):
        ids = np.concatenate([request.prompt, completion.ids])
        learned = policy([Sample(ids, np.arange(len(ids)) >= len(request.prompt))], 1.0)
        np.testing.assert_allclose(completion.logprobs, learned.detach(), atol=1e-4)

import numpy as np
import pytest
import torch

from tests.model_support import (
    assert_same_gradients,
    generate,
    group_samples,
    make_learner,
    make_policy,
    make_sampler,
    recorded,
)
from trimtab.algorithms.base import BaseAlgorithm
from trimtab.core.errors import TrimtabError
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.learner import learner as local
from trimtab.learner.optimizer import STATE_KINDS, MixedPrecisionAdamW
from trimtab.recipe.algorithm import AlgorithmConfig, OptimizerConfig


def stepped(folder, dtype, factor):
    learner = make_learner(make_policy(folder, dtype=dtype), max_grad_norm=0)
    updates, passes = recorded(learner), []

    def loss(logprobs, _):
        passes.append(None)
        return -factor * logprobs.mean(), {"logprobs": logprobs}

    return learner, loss, passes, learner.step(group_samples(), loss), updates[0][1]


def test_float16_keeps_gradients_that_it_would_lose_without_a_loss_scale(tiny, monkeypatch):
    expected = stepped(tiny(), "float32", 1e-6)[-1]
    assert_same_gradients(stepped(tiny(), "float16", 1e-6)[-1], expected, 0.02)
    monkeypatch.setattr(local, "_INITIAL_LOSS_SCALE", 1.0)
    with pytest.raises(AssertionError):
        assert_same_gradients(stepped(tiny(), "float16", 1e-6)[-1], expected, 0.3)


def test_an_overflow_costs_another_pass_and_no_update_and_is_remembered(tiny, tmp_path):
    learner, loss, passes, update, found = stepped(tiny(), "float16", 1000)
    assert len(passes) > 1
    assert len(update.statistics["logprobs"]) == 60
    assert_same_gradients(found, stepped(tiny(), "float32", 1000)[-1], 0.02)
    learner.save(tmp_path)
    resumed, first_time = make_learner(make_policy(tiny(), dtype="float16")), len(passes)
    resumed.load(tmp_path)
    resumed.step(group_samples(), loss)
    assert len(passes) - first_time < first_time


def test_the_loss_scale_grows_back_but_not_without_end(tiny, monkeypatch):
    """Steps without signal never overflow, however large it gets."""
    monkeypatch.setattr(local, "_LOSS_SCALE_GROWTH_INTERVAL", 1)
    learner, scales = make_learner(make_policy(tiny(), dtype="float16")), []
    for _ in range(12):
        learner.step([], None)
        scales.append(learner._counters.loss_scale)
    assert scales == [2.0 ** min(24, power) for power in range(15, 27)]


def moved(name, gradients):
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0]))
    optimizer = MixedPrecisionAdamW({"w": weight}, OptimizerConfig(name=name, max_grad_norm=0), torch.float32)
    for gradient in gradients:
        weight.backward(gradient)
        optimizer.clip_gradients()
        optimizer.step(0.01)
        optimizer.zero_grad()
    return weight.detach(), sum(
        kept.get().nbytes for kind in STATE_KINDS[1:] for kept in optimizer.state[kind].values()
    )


def test_eight_bit_adamw_tracks_torchs_with_a_quarter_of_the_state():
    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    drift, weight = torch.randn(65, 67), torch.nn.Parameter(torch.zeros(65, 67))
    gradients = [0 * drift, *(drift + torch.randn(65, 67) for _ in range(40))]  # LoRA's first is 0.
    optimizer = torch.optim.AdamW([weight], lr=0.01, weight_decay=0)
    for weight.grad in gradients:
        optimizer.step()
    found, size = moved("adamw_8bit", gradients)
    assert 0 < (found - weight).norm() < 0.03 * weight.norm()
    assert size < 0.26 * 2 * weight.nbytes


def test_eight_bit_adamw_throws_no_weight_far_when_a_small_gradient_is_followed_by_none(monkeypatch):
    """The CPU kernel never rounds to 0. This fake one takes the nearest level, as the format allows."""
    pytest.importorskip("bitsandbytes")

    def nearest(tensor, levels, block):
        scales = (blocks := tensor.view(-1, block)).abs().amax(1)
        codes = ((blocks / scales[:, None])[..., None] - levels).abs().argmin(-1)
        return codes.to(torch.uint8).view_as(tensor), scales

    monkeypatch.setattr(torch.ops.bitsandbytes, "quantize_blockwise", nearest)
    gradient = torch.logspace(0, -6, 256).repeat(16, 1)
    ours, exact = (moved(name, [gradient, 0 * gradient])[0] for name in ("adamw_8bit", "adamw"))
    assert ours.abs().max() < 1.5 * exact.abs().max()


def overflowing(folder, dtype):
    """Its residual stream outgrows float16, as Gemma's does."""
    policy = make_policy(folder, dtype=dtype, method="full")
    policy.model.model.layers[0].mlp.down_proj.weight.data.fill_(6e4)
    return policy


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_an_overflow_of_float16_is_blamed_on_it_in_sampling_and_in_learning(tiny, family):
    asked, blame = (
        [GenerationRequest(np.arange(3, 9), SamplingParams(2), (0,))],
        r"float16, which overflows.*tuning\.dtype=float32",
    )
    assert generate(make_sampler(overflowing(tiny(family), "float32")), asked)
    with pytest.raises(TrimtabError, match=blame) as sampling:
        generate(make_sampler(overflowing(tiny(family), "float16")), asked)
    learner, algorithm = make_learner(overflowing(tiny(family), "float16")), BaseAlgorithm(AlgorithmConfig())
    with pytest.raises(TrimtabError, match=blame) as learning:
        for _ in range(3):
            algorithm.step(learner, group_samples(prompts=(2,)), lambda logprobs, _: (-logprobs.mean(), {}))
    assert "optimizer.lr" not in f"{sampling.value} {learning.value}"

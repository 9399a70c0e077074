import numpy as np
import pytest
import torch

from benchmarks.random_models import VISION
from tests.model_support import (
    assert_same_gradients,
    gradients,
    make_learner,
    make_policy,
    prompt_with_images,
    stock_logprobs,
    stock_twin,
)
from trimtab.core.records import Sample
from trimtab.models.submodules import vision_encoder_weights


def samples_of(family):
    """Two groups whose prompts have the same ids, and differ only in their second image."""
    samples = []
    for slot, images in enumerate([(0, 1), (0, 2)]):
        prompt = prompt_with_images(family, *images)
        for length in (7, 3):
            ids = np.concatenate([prompt.ids, np.random.default_rng([slot, length]).integers(3, 260, length)])
            samples.append(Sample(ids, np.arange(len(ids)) >= len(prompt.ids), images=prompt.images))
    return samples


def assert_matches_stock(policy, stock, samples, **options):
    actual = policy(samples, 0.6, **options)
    expected = torch.cat([stock_logprobs(stock, sample, 0.6) for sample in samples])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    for logprobs in actual, expected:
        (logprobs @ torch.linspace(-1, 2, len(actual))).backward()
    assert_same_gradients(gradients(policy.tuned), gradients(stock))


@pytest.mark.parametrize("family", VISION)
def test_logprobs_and_gradients_equal_the_stock_forward(tiny, family):
    policy = make_policy(tiny(family))
    assert_matches_stock(policy, stock_twin(tiny(family), policy), samples_of(family), checkpointing=True)


@pytest.mark.parametrize("tuning", [{}, {"targets": ["q_proj"]}, {"method": "full"}])
def test_the_vision_encoder_is_frozen_by_default(tiny, tuning):
    policy = make_policy(tiny("idefics3"), **tuning)
    assert vision_encoder_weights(policy.model)
    assert not vision_encoder_weights(policy.model) & set(policy.trainable().values())


@pytest.mark.parametrize(
    ("family", "tuning"),
    [("idefics3", {"train_modules": ["connector"]}), ("qwen3_vl", {"targets": ["qkv", "q_proj"]})],
)
def test_a_vision_encoder_that_is_named_gets_its_gradient(tiny, family, tuning):
    policy = make_policy(tiny(family), **tuning)
    policy(samples_of(family), 1.0)  # Nothing of this pass may be kept.
    assert_matches_stock(policy, stock_twin(tiny(family), policy), samples_of(family), checkpointing=True)
    assert any(weight.grad is not None and weight.grad.any() for weight in vision_encoder_weights(policy.model))


def test_an_image_is_encoded_once_however_the_batch_is_split(tiny):
    policy, encoded = make_policy(tiny("gemma3")), []
    policy.model.model.vision_tower.register_forward_hook(lambda *_: encoded.append(1))
    learner = make_learner(policy, budget=1)
    learner.score(samples_of("gemma3"), reference=True)
    learner.step(samples_of("gemma3"), lambda logprobs, _: (logprobs.sum(), {}))
    assert len(encoded) == 3

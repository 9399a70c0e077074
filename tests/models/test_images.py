import numpy as np
import pytest
import torch

from benchmarks.random_models import FAST, VISION, save_tiny
from tests.model_support import (
    assert_same_gradients,
    gradients,
    make_learner,
    make_policy,
    prompt_with_images,
    stock_logprobs,
    stock_twin,
)
from trimtab.core.records import ModelInput, Sample
from trimtab.models.submodules import vision_encoder_weights
from trimtab.models.vision_encoder import stock_inputs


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


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma4", {"use_bidirectional_attention": None}),
        ("gemma4", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}),
        ("gemma3", {"final_logit_softcapping": 1.0}),
    ],
    ids=str,
)
def test_what_the_decoders_config_changes_is_as_in_the_stock_forward(tmp_path, family, changes):
    folder = save_tiny(tmp_path, family, text_config=FAST[family]["text_config"] | changes)
    policy = make_policy(folder)
    assert_matches_stock(policy, stock_twin(folder, policy), samples_of(family))


@pytest.mark.parametrize("has_encoders", [True, False])
def test_gemma4_reads_a_sampled_placeholder_as_the_stock_model_does(tiny, has_encoders):
    folder = tiny("gemma4") if has_encoders else tiny("gemma4", vision_config=None, audio_config=None)
    policy, ids = make_policy(folder), np.array([50, 266, 51, 269, 52, 270, 53, 54])
    assert policy.capabilities.prefix_tree and policy.capabilities.vision_encoder == has_encoders
    assert_matches_stock(policy, stock_twin(folder, policy), [Sample(ids, np.arange(len(ids)) > 0)])


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
@torch.no_grad()
def test_both_paths_read_a_placeholder_that_is_sampled_after_an_image_alike(tiny, family):
    policy, prompt = make_policy(tiny(family)), prompt_with_images(family, 0)
    stock, ids = stock_twin(tiny(family), policy), np.append(prompt.ids, [266, 51, 269, 52, 53])
    with stock_inputs(stock, ModelInput(ids[:-1], prompt.images)) as arguments:
        expected = stock(**arguments).logits[0].log_softmax(-1)[torch.arange(len(ids) - 1), ids[1:]]
    actual = policy([Sample(ids, np.arange(len(ids)) >= len(prompt.ids), images=prompt.images)], 1.0)
    torch.testing.assert_close(actual, expected[-5:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("tuning", [{}, {"targets": ["q_proj"]}, {"method": "full"}])
def test_the_vision_encoder_is_frozen_by_default(tiny, tuning):
    policy = make_policy(tiny("idefics3"), **tuning)
    assert vision_encoder_weights(policy.model)
    assert not vision_encoder_weights(policy.model) & set(policy.trainable().values())


@pytest.mark.parametrize(
    ("family", "tuning"),
    [
        ("idefics3", {"train_modules": ["connector"]}),
        ("qwen3_vl", {"targets": ["qkv", "q_proj"]}),
        ("gemma4", {"train_modules": ["vision_tower", "embed_vision"]}),
    ],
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

import math

import numpy as np
import pytest
import torch

from tests.algorithms.reference import average, leave_the_start
from tests.model_support import (
    assert_same_gradients,
    gradients,
    group_samples,
    make_learner,
    make_policy,
    padded_pass,
    recorded,
    set_weights,
    stock_twin,
)
from trimtab.algorithms.supervised import Dpo, Sft
from trimtab.core.protocols import Learners
from trimtab.core.records import Batch, Group, LearnerConfig, Sample
from trimtab.recipe.algorithm import AlgorithmConfig

PAIRS = LearnerConfig(keep_reference=True, pairs=True)


def pairs():
    """Two pairs have one prompt, and sorting by tokens would interleave them."""
    samples = group_samples(prompts=(14, 9), completions=(12, 5, 1, 9)) + group_samples(1, (20,), (3, 7))
    return samples, Batch([Group((), samples[first : first + 2]) for first in range(0, len(samples), 2)], {})


def tokens_seen(policy):
    shapes = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize(
    ("family", "budget", "kind"),
    [("llama", 1, "token"), ("gemma2", 50, "sequence"), ("gpt2", 4096, "token"), ("cohere", 60, "sequence")],
)
def test_sft_equals_the_cross_entropy_of_each_row_alone(tiny, family, budget, kind):
    draw, policy = np.random.default_rng(0), make_policy(tiny(family))
    samples = [Sample(draw.integers(3, 260, n), np.arange(n) % 7 > 2) for n in (30, 4, 19, 11, 25)]
    groups = [slice(0, 1), slice(1, 3), slice(3, 4), slice(4, 5)]  # One conversation takes two sequences.
    stock, learner = stock_twin(tiny(family), policy), make_learner(policy, budget, max_grad_norm=0)
    updates, batch = recorded(learner), Batch([Group((), samples[group]) for group in groups], {})
    metrics = Sft(AlgorithmConfig(name="sft", loss_average=kind)).update(batch, Learners(learner)).metrics
    logprobs = padded_pass(stock, samples)[0]
    loss = average([-torch.cat(logprobs[group]) for group in groups], kind)
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert_same_gradients(updates[0][1], gradients(stock))


def test_sft_packs_its_rows_into_one_without_padding(tiny):
    policy = make_policy(tiny())
    shapes, samples = tokens_seen(policy), [Sample(np.arange(n, 2 * n), np.arange(n) > 0) for n in (30, 4, 19)]
    Sft(AlgorithmConfig(name="sft")).update(
        Batch([Group((), [s]) for s in samples], {}), Learners(make_learner(policy))
    )
    assert shapes == [(1, 29 + 3 + 18)]


@pytest.mark.parametrize(("family", "budget"), [("llama", 1), ("gemma2", 70), ("gpt2", 4096), ("cohere", 120)])
def test_dpo_equals_its_formula(tiny, family, budget):
    policy, (samples, batch) = make_policy(tiny(family)), pairs()
    stock, start = (stock_twin(tiny(family), policy) for _ in range(2))
    learner = leave_the_start(make_learner(policy, budget, config=PAIRS, max_grad_norm=0))
    set_weights(stock, learner.weights())
    updates = recorded(learner)
    metrics = Dpo(AlgorithmConfig(name="dpo", beta=0.3)).update(batch, Learners(learner)).metrics
    now, then = (torch.stack([each.sum() for each in padded_pass(model, samples)[0]]) for model in (stock, start))
    margins = 0.3 * ((now[::2] - then[::2]) - (now[1::2] - then[1::2]))
    loss = -margins.sigmoid().log().mean()
    loss.backward()
    expected = loss.item(), margins.mean().item(), (margins > 0).float().mean().item()
    assert (metrics["loss"], metrics["margin"], metrics["accuracy"]) == pytest.approx(expected, abs=1e-4)
    assert 0 < metrics["accuracy"] < 1
    assert_same_gradients(updates[0][1], gradients(stock))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_from_a_trained_adapter_dpo_starts_at_ln_2_with_no_margin(tiny, dtype):
    learner = make_learner(make_policy(tiny(), dtype=dtype), 50, config=PAIRS)
    first, second = (Dpo(AlgorithmConfig(name="dpo")).update(pairs()[1], Learners(learner)).metrics for _ in range(2))
    assert (first["loss"], first["margin"], first["accuracy"]) == (pytest.approx(math.log(2)), 0, 0)
    assert second["loss"] < 0.6


def test_however_small_the_micro_batch_a_pair_computes_its_prompt_once(tiny):
    policy, samples = make_policy(tiny()), group_samples(prompts=(14,), completions=(12, 5))
    shapes = tokens_seen(policy)
    Dpo(AlgorithmConfig(name="dpo")).update(
        Batch([Group((), samples)], {}), Learners(make_learner(policy, 1, config=PAIRS))
    )
    assert shapes == [(1, 18 + 11 + 4)] * 2  # For the reference, and for the policy.

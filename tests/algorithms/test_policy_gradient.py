import statistics

import numpy as np
import pytest
import torch

from tests.model_support import group_samples, make_learner, make_policy, stock_logprobs, stock_twin
from trimtab import TrimtabError
from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.policy_gradient import PolicyGradient
from trimtab.core.protocols import Learners
from trimtab.core.records import Batch, Completion, Episode, Group
from trimtab.recipe.schema import Algorithm
from trimtab.rollout.source import to_sample

REWARDS = [[1.0, 0.0, None, 0.25], [0.7] * 4, [0.0, 0.0, 1.0, 1.0]]


def test_equal_rewards_give_exactly_zero_advantage():
    assert group_advantages([0.7] * 7) == [0.0] * 7


def test_an_unscored_completion_is_left_out_of_the_baseline():
    assert group_advantages([1.0, None, 0.0]) == pytest.approx([0.7071, None, -0.7071], abs=1e-4)
    assert group_advantages([None, 5.0]) == [None, 0.0]


def make_batch(stock, rewards=REWARDS):
    """The sampler's log-probabilities are off by enough to reach the importance cap."""
    noise, samples = np.random.default_rng(0), iter(group_samples(prompts=(14, 9, 5)))
    groups = []
    for group in rewards:
        episodes = []
        for member, reward in enumerate(group):
            sample = next(samples)
            logprobs = stock_logprobs(stock, sample).detach().numpy()
            logprobs += noise.normal(0, 0.6, len(logprobs))
            completion = Completion(sample.ids[sample.loss_mask], logprobs, logprobs, "stop" if member else "length")
            episodes.append(Episode(None, [], "", sample.ids[~sample.loss_mask], completion, reward))
        groups.append(Group(episodes, list(map(to_sample, episodes))))
    return Batch(groups, {})


def obvious_step(stock, start, optimizer, batch, s):
    """GRPO written out, with no pass skipped. Gives the mean loss, gradient norm, KL and clipped share."""
    groups = []
    for group in batch.groups:
        scored = [episode.reward for episode in group.episodes if episode.reward is not None]
        mean, deviation = statistics.mean(scored), statistics.stdev(scored) + 1e-6
        kept = [
            (sample, episode)
            for sample, episode in zip(group.samples, group.episodes, strict=True)
            if episode.reward is not None and not (s.mask_truncated and episode.completion.finish_reason == "length")
        ]
        groups.append([(x, e, (e.reward - mean) / deviation, stock_logprobs(stock, x).detach()) for x, e in kept])
    losses, norms, kls, clips = [], [], [], []
    for mini_batch in ([[g] for g in groups] if s.updates_per_step == 3 else [groups]) * s.passes:
        terms = []
        for sample, episode, advantage, old in (item for group in mini_batch for item in group):
            new = stock_logprobs(stock, sample)
            ratio = (new - old).exp()
            free, clipped = ratio * advantage, ratio.clamp(1 - s.clip_low, 1 + s.clip_high) * advantage
            weight = (old - torch.from_numpy(episode.completion.logprobs)).exp().clamp(max=s.importance_cap)
            to_start = stock_logprobs(start, sample).detach() - new
            kls.append(to_start.exp() - to_start - 1)
            clips.append(clipped < free)
            terms.append(-torch.min(free, clipped) * weight + s.kl_coef * kls[-1])
        optimizer.zero_grad()
        losses.append(torch.cat(terms).mean())
        losses[-1].backward()
        norms.append(torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0))
        optimizer.step()
    return [torch.hstack(values).float().mean().item() for values in (losses, norms, kls, clips)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kl_coef": 0.5, "importance_cap": 1.2},
        {"mask_truncated": True},
        {"updates_per_step": 3, "passes": 2, "clip_low": 0.1, "clip_high": 0.3, "kl_coef": 0.1},
    ],
)
def test_two_steps_equal_grpo_written_out(tiny, settings):
    settings, policy = Algorithm(rows_per_step=3, **settings), make_policy(tiny())
    stock, start = stock_twin(tiny(), policy), stock_twin(tiny(), policy)
    optimizer = torch.optim.AdamW([p for p in stock.parameters() if p.requires_grad], lr=3e-3, weight_decay=0)
    algorithm, learners = PolicyGradient(settings, 12), Learners(make_learner(policy, budget=50, lr=3e-3))
    for _ in range(2):
        batch = make_batch(stock)
        metrics = algorithm.update(batch, learners).metrics
        loss, norm, kl, clipped = obvious_step(stock, start, optimizer, batch, settings)
        found = [metrics[name] for name in ("loss", "grad_norm", "clipped_share")]
        assert found == pytest.approx([loss, norm, clipped], rel=2e-3, abs=1e-5)
        assert metrics["kl"] == (pytest.approx(kl, rel=2e-3, abs=1e-6) if settings.kl_coef else None)
        assert (clipped > 0) == (settings.passes > 1)


def test_a_group_without_signal_costs_no_pass(tiny):
    policy = make_policy(tiny())
    batch = make_batch(stock_twin(tiny(), policy), [[0.7] * 4])
    policy.register_forward_pre_hook(lambda *_: pytest.fail("There was a forward pass."))
    metrics = PolicyGradient(Algorithm(), 12).update(batch, Learners(make_learner(policy))).metrics
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def test_bad_gradients_are_counted_and_three_in_a_row_stop_the_run(tiny):
    policy = make_policy(tiny())
    batch, learners = make_batch(stock_twin(tiny(), policy)), Learners(make_learner(policy))
    algorithm, factors = (
        PolicyGradient(Algorithm(), 12),
        iter([torch.nan, torch.inf, 1, torch.nan, torch.nan, torch.nan]),
    )
    next(iter(policy.trainable().values())).register_hook(lambda gradient: gradient * next(factors))
    assert [algorithm.update(batch, learners).metrics["skipped_updates"] for _ in range(5)] == [1, 1, 0, 1, 1]
    with pytest.raises(TrimtabError, match="3 updates in a row"):
        algorithm.update(batch, learners)

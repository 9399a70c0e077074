import numpy as np
import pytest
import torch

from tests.algorithms import reference as w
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
from trimtab.algorithms.ppo import Ppo
from trimtab.core.protocols import Learners
from trimtab.models.policy import critic_from_policy
from trimtab.recipe.algorithm import AlgorithmConfig


def learners_for(policy, budget=50):
    critic = critic_from_policy(policy)
    critic.value_weight.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    critic.value_bias.data.fill_(0.2)
    return Learners(*(make_learner(model, budget, lr=3e-3, max_grad_norm=0) for model in (policy, critic)))


def stock_values(stock, weights, records):
    """And the head, so that its gradient can be read."""
    head = {name: weights[name].detach().clone().requires_grad_() for name in ("value_weight", "value_bias")}
    set_weights(stock, {name: weight for name, weight in weights.items() if name not in head})
    states = padded_pass(stock, [record["sample"] for record in records])[2]
    return [each @ head["value_weight"][0] + head["value_bias"] for each in states], head


def add_advantages(records, values, gamma, lam, kl_coef):
    """GAE as its defining sum, over the tokens that the model chose."""
    for record, value in zip(records, values, strict=True):
        rewards = -kl_coef * w.ESTIMATORS["k3"](record["old"], record["reference"])
        rewards[-1] += record["episode"].reward
        errors = [r + gamma * after - now for r, now, after in zip(rewards, value, [*value[1:], 0], strict=True)]
        raw = [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]
        record |= {"value": value.detach(), "raw": torch.stack(raw).detach()}
    every = torch.cat([record["raw"] for record in records])
    for record in records:
        record |= {"advantage": (record["raw"] - every.mean()) / every.std(), "return": record["raw"] + record["value"]}


@pytest.mark.parametrize(
    ("family", "method", "budget", "keys"),
    [
        ("llama", "lora", 1, {"critic": {}}),
        ("cohere", "lora", 60, {"critic": {"gamma": 0.9, "lam": 0.8}, "kl_in_reward": {"coef": 0.2}}),
        (
            "qwen2",
            "full",
            4096,
            {"critic": {"value_clip": 0.05}, "updates_per_step": 2, "passes": 2, "loss_average": "sequence"},
        ),
    ],
    ids=str,
)
def test_a_step_equals_ppo_written_out_with_masked_tokens_in_the_middle(tiny, family, method, budget, keys):
    policy, critic = make_policy(tiny(family), method=method), keys["critic"]
    stock, start, backbone = (stock_twin(tiny(family), policy) for _ in range(3))
    learners = learners_for(policy, budget)
    set_weights(stock, w.leave_the_start(learners.policy).weights())
    batch = w.make_batch(stock, holes=True)
    records = w.records_of(batch, stock, start)
    values, _ = stock_values(backbone, learners.critic.weights(), records)
    add_advantages(
        records, values, critic.get("gamma", 1), critic.get("lam", 1), keys.get("kl_in_reward", {}).get("coef", 0)
    )
    policy_updates, critic_updates = map(recorded, learners.trained)

    metrics = Ppo(AlgorithmConfig(name="ppo", rows_per_step=3, **keys), w.LIMIT).update(batch, learners).metrics

    w.assert_policy_updates(policy_updates, metrics, stock, records, **keys)
    losses, clip, was_clipped = [], critic.get("value_clip", 0.5), False
    for (weights, found), part in zip(critic_updates, w.mini_batches(records, **keys), strict=True):
        (values, head), terms = stock_values(backbone, weights, part), []
        for record, value in zip(part, values, strict=True):
            near = record["value"] + (value - record["value"]).clamp(-clip, clip)
            free, clipped = (value - record["return"]) ** 2, (near - record["return"]) ** 2
            terms.append(torch.max(free, clipped) / 2)
            was_clipped |= bool((clipped > free + 1e-3).any())
        losses.append(w.average(terms, keys.get("loss_average", "token")))
        losses[-1].backward()
        assert_same_gradients(found, gradients(backbone) | {name: weight.grad for name, weight in head.items()})
    assert was_clipped == ("value_clip" in critic)
    assert metrics["value_loss"] == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)
    errors, returns = (torch.cat([record[name] for record in records]) for name in ("raw", "return"))
    assert metrics["value_explained"] == pytest.approx(1 - (errors.var() / returns.var()).item(), abs=1e-3)


@pytest.mark.parametrize("tuning", [{}, {"method": "full"}, {"train_modules": ["lm_head", "norm"]}], ids=str)
def test_while_the_critic_warms_up_it_alone_changes(tiny, tuning):
    policy, samples = make_policy(tiny("mistral"), **tuning), group_samples()
    batch, trainable = w.make_batch(stock_twin(tiny("mistral"), policy)), list(policy.trainable())
    before = policy(samples, 1.0).detach()
    learners, algorithm = learners_for(policy), Ppo(AlgorithmConfig(name="ppo", critic={"warmup_steps": 2}), w.LIMIT)
    assert list(policy.trainable()) == trainable
    for step in (1, 2, 3):
        values = np.concatenate(learners.critic.score(samples))
        algorithm.update(batch, learners)
        assert not np.allclose(np.concatenate(learners.critic.score(samples)), values)
        assert torch.equal(policy(samples, 1.0), before) == (step <= 2)


def test_a_critic_shares_the_frozen_weights_and_no_others(tiny):
    policy = make_policy(tiny())
    shared = set(policy.parameters()) & set(critic_from_policy(policy).parameters())
    assert shared == set(policy.parameters()) - set(policy.trainable().values())

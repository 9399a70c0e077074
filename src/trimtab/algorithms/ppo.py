"""PPO: a token is measured against what a critic expected."""

from collections.abc import Sequence

import numpy as np

from trimtab.algorithms.advantages import gae, whitened
from trimtab.algorithms.losses import ValueLoss
from trimtab.algorithms.on_policy import OnPolicy, Trajectory
from trimtab.algorithms.updates import learned, summary, with_values
from trimtab.core.protocols import Learners
from trimtab.core.records import Metrics


class Ppo(OnPolicy):
    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        assert learners.critic and self.settings.critic
        settings, raw = self.settings.critic, []
        for each, scores in zip(trajectories, learners.critic.score([t.sample for t in trajectories]), strict=True):
            values, rewards = scores[each.sample.loss_mask], -self.kl_penalties(each.sample)
            rewards[-1] += self.shaped_reward(each)
            raw.append(gae(rewards, values, settings.gamma, settings.lam))
            each.sample = with_values(each.sample, old_values=values, returns=raw[-1] + values)
        for each, advantages in zip(trajectories, whitened(raw), strict=True):
            each.advantage, each.sample = float(advantages.mean()), with_values(each.sample, advantages=advantages)
        return {"value_explained": _explained_variance(trajectories)}

    def learn(self, mini_batches: Sequence[Sequence[Trajectory]], learners: Learners) -> Metrics:
        assert learners.critic and self.settings.critic
        loss, parts = ValueLoss(self.settings.critic.value_clip), list(mini_batches) * self.settings.passes
        critic = summary([self.step(learners.critic, [t.sample for t in part], loss, "critic") for part in parts])
        self.state["steps"] = self.state.get("steps", 0) + 1
        metrics = super().learn(
            mini_batches if self.state["steps"] > self.settings.critic.warmup_steps else [], learners
        )
        metrics["skipped_updates"] += critic["skipped_updates"]
        return metrics | {"value_loss": critic["loss"], "value_grad_norm": critic["grad_norm"]}


def _explained_variance(trajectories: Sequence[Trajectory]) -> float | None:
    if not trajectories:
        return None
    returns, values = (
        np.concatenate([learned(t.sample, name) for t in trajectories]) for name in ("returns", "old_values")
    )
    return float(1 - (returns - values).var() / returns.var()) if returns.var() else None

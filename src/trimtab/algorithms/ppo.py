"""PPO: a token is measured against what a critic expected."""

from collections.abc import Sequence

import numpy as np

from trimtab.algorithms.advantages import gae, whitened
from trimtab.algorithms.base import summary
from trimtab.algorithms.losses import ValueLoss
from trimtab.algorithms.on_policy import OnPolicyAlgorithm, Trajectory, keep_scores, samples_of
from trimtab.core.protocols import Learners
from trimtab.core.records import Floats, Metrics


class Ppo(OnPolicyAlgorithm):
    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        assert learners.critic and self.settings.critic
        settings, raw = self.settings.critic, []
        keep_scores(trajectories, "old_values", learners.critic.score(samples_of(trajectories)))
        for each in trajectories:
            values = each.masked_values("old_values")
            raw.append(gae(self._token_rewards(each), values, settings.gamma, settings.lam))
            each.set_token_values("returns", raw[-1] + values)
        for each, advantages in zip(trajectories, whitened(raw), strict=True):
            each.advantage = float(advantages.mean())
            each.set_token_values("advantages", advantages)
        return {"value_explained": _explained_variance(trajectories)}

    def learn(self, mini_batches: Sequence[Sequence[Trajectory]], learners: Learners) -> Metrics:
        assert learners.critic and self.settings.critic
        loss, parts = ValueLoss(self.settings.critic.value_clip), list(mini_batches) * self.settings.passes
        critic = summary([self.step(learners.critic, samples_of(part), loss, "critic") for part in parts])
        self.state["steps"] = self.state.get("steps", 0) + 1
        metrics = super().learn(
            mini_batches if self.state["steps"] > self.settings.critic.warmup_steps else [], learners
        )
        metrics["skipped_updates"] += critic["skipped_updates"]
        return metrics | {"value_loss": critic["loss"], "value_grad_norm": critic["grad_norm"]}

    def _token_rewards(self, trajectory: Trajectory) -> Floats:
        """A turn's reward falls on its last token, and the rest on the episode's."""
        rewards, rest, end = -self.kl_penalties(trajectory), self.shaped_reward(trajectory), 0
        for turn in trajectory.episode.turns:
            end, rest = end + turn.tokens, rest - (turn.reward or 0)
            rewards[end - 1] += turn.reward or 0
        rewards[-1] += rest
        return rewards


def _explained_variance(trajectories: Sequence[Trajectory]) -> float | None:
    if not trajectories:
        return None
    returns = np.concatenate([t.masked_values("returns") for t in trajectories])
    values = np.concatenate([t.masked_values("old_values") for t in trajectories])
    return float(1 - (returns - values).var() / returns.var()) if returns.var() else None

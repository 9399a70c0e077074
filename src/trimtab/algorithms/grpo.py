"""GRPO (Shao et al., 2024). DAPO, Dr. GRPO, RLOO and GSPO are the same class with other settings."""

from collections.abc import Sequence
from itertools import groupby

from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.on_policy import OnPolicyAlgorithm, Trajectory
from trimtab.core.protocols import Learners
from trimtab.core.records import Metrics


class Grpo(OnPolicyAlgorithm):
    """Gives all tokens of an episode one advantage, with the other episodes of its group as the baseline."""

    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        for _, members in groupby(trajectories, key=lambda trajectory: trajectory.group):
            group = list(members)
            rewards = [self.shaped_reward(t) - float(self.kl_penalties(t).sum()) for t in group]
            for trajectory, advantage in zip(group, group_advantages(rewards, self.settings.advantage), strict=True):
                trajectory.advantage = advantage
                trajectory.set_token_values("advantages", advantage or 0.0)
        return {}

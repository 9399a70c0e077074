"""GRPO and its family: a completion is measured against the others of its group."""

from collections.abc import Sequence
from itertools import groupby

from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.on_policy import OnPolicyAlgorithm, Trajectory
from trimtab.core.protocols import Learners
from trimtab.core.records import Metrics


class Grpo(OnPolicyAlgorithm):
    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        for _, members in groupby(trajectories, key=lambda each: each.group):
            group = list(members)
            rewards = [self.shaped_reward(each) - float(self.kl_penalties(each).sum()) for each in group]
            for each, advantage in zip(group, group_advantages(rewards, self.settings.advantage), strict=True):
                each.advantage = advantage
                each.set_token_values("advantages", advantage or 0.0)
        return {}

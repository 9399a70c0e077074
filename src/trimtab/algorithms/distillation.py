"""On-policy distillation (Agarwal et al., 2024): a token is good if the teacher finds it likelier than the student."""

from collections.abc import Sequence

from trimtab.algorithms.on_policy import OnPolicy, Trajectory
from trimtab.algorithms.updates import learned, with_values
from trimtab.core.protocols import Learners
from trimtab.core.records import Metrics


class Distillation(OnPolicy):
    """The gradient is that of each token's reverse KL, estimated from the token that was drawn."""

    needs_reward = False

    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        assert learners.teacher
        total, tokens = 0.0, 0
        for each, scores in zip(trajectories, learners.teacher.score([t.sample for t in trajectories]), strict=True):
            advantages = scores[each.sample.loss_mask] - learned(each.sample, "sampled")
            each.advantage, each.sample = float(advantages.mean()), with_values(each.sample, advantages=advantages)
            total, tokens = total - float(advantages.sum()), tokens + len(advantages)
        return {"teacher_kl": total / tokens}

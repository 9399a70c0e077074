"""On-policy distillation (Agarwal et al., 2024): a token is good if the teacher finds it likelier than the student."""

from collections.abc import Sequence

from trimtab.algorithms.on_policy import OnPolicyAlgorithm, Trajectory, keep_scores, samples_of
from trimtab.core.protocols import Learners
from trimtab.core.records import Metrics


class Distillation(OnPolicyAlgorithm):
    """The gradient is that of each token's reverse KL, estimated from the token that was drawn."""

    needs_reward = False

    def assign_advantages(self, trajectories: Sequence[Trajectory], learners: Learners) -> Metrics:
        assert learners.teacher
        total, tokens = 0.0, 0
        keep_scores(trajectories, "teacher_logprobs", learners.teacher.score(samples_of(trajectories)))
        for each in trajectories:
            advantages = each.masked_values("teacher_logprobs") - each.masked_values("rollout_logprobs")
            each.advantage = float(advantages.mean())
            each.set_token_values("advantages", advantages)
            total, tokens = total - float(advantages.sum()), tokens + len(advantages)
        return {"teacher_kl": total / tokens if tokens else None}

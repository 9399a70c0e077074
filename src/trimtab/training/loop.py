"""The training loop. A step syncs weights to the sampler, samples rollouts, scores them, and updates the policy.

Every algorithm and every layout runs this code. The placement hides whether learners and samplers are objects in
this process or Ray workers, and the algorithm hides how a batch becomes a loss.
"""

import time
from collections import Counter
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace

from trimtab.core.errors import is_retryable
from trimtab.core.protocols import Algorithm, Placement
from trimtab.core.records import Batch, Episode, StepReport
from trimtab.core.runtime import in_background
from trimtab.preprocess.dataset import ExampleBatches
from trimtab.rollout.batches import PendingBatches, RolloutBatches
from trimtab.rollout.runner import RolloutRunner
from trimtab.training.placement import LocalPlacement
from trimtab.training.state import TrainState

_UPDATE_THREAD_GRACE_SECONDS = 5


@dataclass(kw_only=True)
class TrainingLoop:
    """Runs the remaining steps of a run."""

    state: TrainState
    algorithm: Algorithm
    placement: Placement
    rollouts: RolloutRunner
    batches: RolloutBatches | ExampleBatches
    pending: PendingBatches | None
    """With `algorithm.staleness: 1`, the batches that have been sampled and not yet learned from."""

    def run(self) -> None:
        for step in self.state.remaining_steps():
            batch = self._get_batch(step)
            if self.pending:
                report = self._update_one_step_off(step, batch, self.pending)
            else:
                report = self.algorithm.update(batch, self.placement.learners)
            self.state.record(step, batch, report)
            self.state.save_if_due()
            self.state.evaluate_if_due()
            self.state.call_callbacks()

    def _get_batch(self, step: int) -> Batch:
        if isinstance(self.batches, ExampleBatches):  # SFT and DPO learn from the rows as they are.
            return self.batches.next_batch(step)
        if self.pending and (batch := self.pending.get(step)):
            return batch
        return collect_rollouts(step, self.batches, self.rollouts, self.placement)

    def _update_one_step_off(self, step: int, batch: Batch, pending: PendingBatches) -> StepReport:
        """Sample the next step's batch with the weights from before this update, and do the update.

        Samplers that have devices of their own work during the update, and otherwise before it. The batches are the
        same either way.
        """

        def sample_next() -> None:
            if step < self.state.steps:
                pending.by_step[step + 1] = self._get_batch(step + 1)

        def update() -> StepReport:
            began = time.perf_counter()
            report = self.algorithm.update(batch, self.placement.learners)
            return replace(report, metrics=report.metrics | {"seconds/learn": time.perf_counter() - began})

        pending.by_step[step] = batch  # A checkpoint that is saved before the update ends must still hold it.
        updating: Future[StepReport] | None = None
        try:
            with self.placement.overlapping() as can_overlap:
                if not can_overlap:
                    sample_next()
                    report = update()
                else:
                    updating = in_background(update)  # Rewards and tools keep the main thread.
                    try:
                        sample_next()
                        if self.state.interrupts.may_have_hit_children:  # Their deaths would count as bad episodes.
                            pending.by_step.pop(step + 1, None)
                    except (Exception, KeyboardInterrupt) as error:
                        if is_retryable(error) or (isinstance(error, KeyboardInterrupt) and not updating.done()):
                            raise
                        pending.failure = error  # The update is finished and recorded first, so it can be saved.
                    report = updating.result()
        finally:
            wait([updating] if updating else [], _UPDATE_THREAD_GRACE_SECONDS)
        del pending.by_step[step]
        return report


def collect_rollouts(step: int, batches: RolloutBatches, rollouts: RolloutRunner, placement: Placement) -> Batch:
    """Sync the weights, sample a group of episodes for each of the step's tasks, and score them.

    Most rewards start as each episode ends, so `seconds/reward` is only the wait for them after sampling.
    There is one round of this, unless `algorithm.resample` asks for more to replace groups that have no signal.
    """
    groups: list[list[Episode]] = []
    totals: Counter[str] = Counter()
    group_size, params = batches.group_size, batches.sampling_params
    is_local = isinstance(placement, LocalPlacement)
    while tasks := batches.next_tasks(step, groups):
        began = time.perf_counter()
        with rollouts.early_calls(group_size, steps_done=step - 1, is_local=is_local) as calls:
            with placement.sampling() as sampler:
                placement.sync_weights()
                sampled = rollouts.sample(sampler, tasks, group_size, params, stream=step, on_end=calls.add)
            sampled_at = time.perf_counter()
            scored, reward_errors = rollouts.score(sampled, calls)
        seconds = {"seconds/sample": sampled_at - began, "seconds/reward": time.perf_counter() - sampled_at}
        totals.update({"reward_errors": reward_errors, **seconds})
        groups = batches.join_rounds(groups, scored)
    return batches.make_batch(step, groups, dict(totals))

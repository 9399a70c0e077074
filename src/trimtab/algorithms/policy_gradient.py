"""GRPO."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from trimtab.algorithms.advantages import group_advantages
from trimtab.algorithms.losses import PolicyLoss
from trimtab.core.errors import TrimtabError
from trimtab.core.protocols import Learner, Learners
from trimtab.core.records import Batch, Floats, Group, Metrics, Report, Sample, Update
from trimtab.recipe import schema

log = logging.getLogger(__name__)

_SKIPS_ALLOWED = 3


@dataclass(frozen=True)
class _MiniBatch:
    samples: list[Sample]
    """Only those that add to the gradient."""
    tokens: int
    """Of all its samples."""


class PolicyGradient:
    def __init__(self, settings: schema.Algorithm) -> None:
        self._settings = settings
        self._skips_in_a_row = 0

    def update(self, batch: Batch, learners: Learners) -> Report:
        settings = self._settings
        advantages = [group_advantages([episode.reward for episode in group.episodes]) for group in batch.groups]
        mini_batches = [
            self._mini_batch([(batch.groups[i], advantages[i]) for i in part], learners.policy)
            for part in np.array_split(np.arange(len(batch.groups)), settings.updates_per_step)
        ] * settings.passes
        updates = [self._learn(mini_batch, learners.policy) for mini_batch in mini_batches]
        return Report(self._metrics(updates, sum(mini_batch.tokens for mini_batch in mini_batches)), advantages)

    def save(self, folder: Path) -> None:
        (folder / "algorithm.json").write_text(json.dumps({"skips_in_a_row": self._skips_in_a_row}))

    def load(self, folder: Path) -> None:
        self._skips_in_a_row = json.loads((folder / "algorithm.json").read_bytes())["skips_in_a_row"]

    def _mini_batch(self, groups: Sequence[tuple[Group, Sequence[float | None]]], learner: Learner) -> _MiniBatch:
        settings = self._settings
        samples, tokens = [], 0
        for group, advantages in groups:
            for episode, sample, advantage in zip(group.episodes, group.samples, advantages, strict=True):
                if advantage is None or (settings.mask_truncated and episode.completion.finish_reason == "length"):
                    continue
                tokens += int(sample.loss_mask.sum())
                if advantage or settings.kl_coef:
                    samples.append(_with(sample, "advantages", np.full(len(sample.ids), advantage, dtype=np.float32)))
        if settings.kl_coef:
            scores = learner.score(samples, reference=True)
            samples = [_with(sample, "reference", score) for sample, score in zip(samples, scores, strict=True)]
        # With one update a step, the learner's own forward pass is the old policy.
        if settings.updates_per_step * settings.passes > 1:
            samples = [_with(sample, "old", old) for sample, old in zip(samples, learner.score(samples), strict=True)]
        return _MiniBatch(samples, tokens)

    def _learn(self, mini_batch: _MiniBatch, learner: Learner) -> Update:
        update = learner.step(mini_batch.samples, PolicyLoss(self._settings, mini_batch.tokens))
        self._skips_in_a_row = 0 if math.isfinite(update.grad_norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row >= _SKIPS_ALLOWED:
            raise TrimtabError(
                f"The gradient was not finite in {_SKIPS_ALLOWED} updates in a row, so the run has stopped. "
                "Its last checkpoint is kept. Try a lower optimizer.lr or tuning.dtype=float32, in a new run.dir."
            )
        if self._skips_in_a_row:
            log.warning("The gradient was not finite, so this update was skipped.")
        return update

    def _metrics(self, updates: Sequence[Update], tokens: int) -> Metrics:
        def collected(name: str) -> Floats:
            return np.concatenate([update.statistics.get(name, np.zeros(0, np.float32)) for update in updates])

        gaps = collected("gap")
        return {
            "loss": fmean(update.loss for update in updates),
            "grad_norm": fmean(update.grad_norm for update in updates),
            "logprob_gap": float(gaps.max()) if len(gaps) else None,
            "kl": float(collected("kl").sum()) / max(tokens, 1) if self._settings.kl_coef else None,
            "clipped_share": float(collected("clipped").sum()) / max(tokens, 1),
            "skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates),
        }


def _with(sample: Sample, name: str, values: Floats) -> Sample:
    return replace(sample, values={**sample.values, name: values})

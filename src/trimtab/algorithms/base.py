"""The base class of the algorithms, with helpers that set token values and summarize updates."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trimtab.core.errors import TrimtabError, not_finite_advice
from trimtab.core.protocols import Learner, Loss
from trimtab.core.records import Floats, Metrics, Sample, TokenValueName, UpdateResult
from trimtab.recipe.algorithm import AlgorithmConfig

log = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 3


class BaseAlgorithm:
    """The base of every algorithm. It checkpoints `state`, and stops a run whose gradients stay infinite or NaN."""

    def __init__(self, settings: AlgorithmConfig) -> None:
        self.settings = settings
        self.state: dict[str, Any] = {"skips_in_a_row": {}}
        """The contents of algorithm.json, so its keys are a file format."""

    def save(self, folder: Path) -> None:
        (folder / "algorithm.json").write_text(json.dumps(self.state))

    def load(self, folder: Path) -> None:
        self.state = json.loads((folder / "algorithm.json").read_bytes())

    def step(self, learner: Learner, samples: Sequence[Sample], loss: Loss, role: str = "policy") -> UpdateResult:
        """Do one optimizer update of the policy or the critic, and count it if the learner had to skip it."""
        update = learner.step(samples, loss)
        skips = self.state["skips_in_a_row"]
        skips[role] = 0 if math.isfinite(update.grad_norm) else skips.get(role, 0) + 1
        gradient = "gradient" if role == "policy" else f"{role}'s gradient"
        if skips[role] >= _MAX_CONSECUTIVE_SKIPS:
            raise TrimtabError(
                f"The {gradient} was not finite in {_MAX_CONSECUTIVE_SKIPS} updates in a row, so the run has stopped. "
                "Its last checkpoint is kept.",
                remedy=not_finite_advice(update.dtype),
            )
        if skips[role]:
            log.warning("The %s was not finite, so this update was skipped.", gradient)
        return update


def summarize_updates(updates: Sequence[UpdateResult]) -> Metrics:
    """Average the metrics of a step's updates. They are 0 if there was none, as while a critic warms up."""
    means = {name: fmean([getattr(update, name) for update in updates] or [0]) for name in ("loss", "grad_norm", "lr")}
    skipped = sum(not math.isfinite(update.grad_norm) for update in updates)
    return means | {"skipped_updates": skipped} | _expert_balance(updates)


def _expert_balance(updates: Sequence[UpdateResult]) -> Metrics:
    """Say how evenly a mixture's experts were used. Another model gets no such metrics."""
    counts = [update.statistics["expert_tokens"] for update in updates if "expert_tokens" in update.statistics]
    if not counts:
        return {}
    tokens = np.concatenate(counts).sum(0)
    return {
        "expert_imbalance": float((tokens.max(1) / tokens.mean(1)).mean()),
        "idle_expert_share": float((tokens == 0).mean()),
    }


def concat_statistic(updates: Sequence[UpdateResult], name: str) -> Floats:
    """Return one of the loss's per-token statistics over all the updates, as [tokens]."""
    arrays = [update.statistics[name] for update in updates if name in update.statistics]
    return np.concatenate([np.zeros(0, np.float32), *arrays])


def with_masked_values(sample: Sample, name: TokenValueName, value: Floats | float) -> Sample:
    """Return a copy of the sample with `value` under its loss mask: one number for all those tokens, or one each."""
    values = np.zeros(len(sample.ids), dtype=np.float32)
    values[sample.loss_mask] = value
    return replace(sample, values=replace(sample.values, **{name: values}))


def with_scores(samples: Sequence[Sample], name: TokenValueName, scores: Sequence[Floats]) -> list[Sample]:
    """Return copies of the samples that hold the result of a learner's or a teacher's `score` under `name`."""
    return [replace(s, values=replace(s.values, **{name: score})) for s, score in zip(samples, scores, strict=True)]

"""What every algorithm does with a learner: give it values for its loss, step it, and watch for divergence."""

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

log = logging.getLogger(__name__)

_SKIPS_ALLOWED = 3


class BaseAlgorithm:
    """The base of the algorithms. `state` goes into each checkpoint."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {"skips_in_a_row": {}}

    def save(self, folder: Path) -> None:
        (folder / "algorithm.json").write_text(json.dumps(self.state))

    def load(self, folder: Path) -> None:
        self.state = json.loads((folder / "algorithm.json").read_bytes())

    def step(self, learner: Learner, samples: Sequence[Sample], loss: Loss, role: str = "policy") -> UpdateResult:
        update, skips = learner.step(samples, loss), self.state["skips_in_a_row"]
        skips[role] = 0 if math.isfinite(update.grad_norm) else skips.get(role, 0) + 1
        gradient = "gradient" if role == "policy" else f"{role}'s gradient"
        if skips[role] >= _SKIPS_ALLOWED:
            raise TrimtabError(
                f"The {gradient} was not finite in {_SKIPS_ALLOWED} updates in a row, so the run has stopped. "
                f"Its last checkpoint is kept. {not_finite_advice(update.dtype)}"
            )
        if skips[role]:
            log.warning("The %s was not finite, so this update was skipped.", gradient)
        return update


def summary(updates: Sequence[UpdateResult]) -> Metrics:
    """No update at all, as while a critic warms up, counts as one that changed nothing."""
    means = {name: fmean([getattr(u, name) for u in updates] or [0]) for name in ("loss", "grad_norm", "lr")}
    return means | {"skipped_updates": sum(not math.isfinite(update.grad_norm) for update in updates)}


def collected(updates: Sequence[UpdateResult], name: str) -> Floats:
    return np.concatenate([np.zeros(0, np.float32), *(u.statistics[name] for u in updates if name in u.statistics)])


def with_values(sample: Sample, name: TokenValueName, value: Floats | float) -> Sample:
    """`value` is one number for all the tokens under the loss mask, or one for each of them."""
    spread = np.zeros(len(sample.ids), dtype=np.float32)
    spread[sample.loss_mask] = value
    return replace(sample, values=replace(sample.values, **{name: spread}))


def with_scores(samples: Sequence[Sample], name: TokenValueName, scores: Sequence[Floats]) -> list[Sample]:
    return [replace(s, values=replace(s.values, **{name: score})) for s, score in zip(samples, scores, strict=True)]

"""The held-out score of the algorithms that have no reward: a loss, so lower is better."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from trimtab.core.protocols import Learner, Teacher
from trimtab.core.records import Episode
from trimtab.preprocess.dataset import Example
from trimtab.rollout.batches import episode_samples


def likelihood_losses(examples: Sequence[Example], learner: Learner) -> list[tuple[float, float]]:
    """For each example: its loss a token, and how many tokens that is the mean of."""
    scores = iter(learner.score([sample for example in examples for sample in example.samples]))
    counts = [sum(int(sample.loss_mask.sum()) for sample in example.samples) for example in examples]
    totals = [sum(float(score.sum(dtype=np.float64)) for score in islice(scores, len(e.samples))) for e in examples]
    return [(-total / count, count) for total, count in zip(totals, counts, strict=True)]


def preference_margins(examples: Sequence[Example], learner: Learner, beta: float) -> list[float]:
    """For each pair: how much more than at the start the chosen answer is preferred, times β."""
    samples = [sample for example in examples for sample in example.samples]
    now, start = (
        np.array([score.sum(dtype=np.float64) for score in learner.score(samples, reference=reference)])
        for reference in (False, True)
    )
    return (beta * ((now - start)[::2] - (now - start)[1::2])).tolist()


def teacher_losses(
    groups: Sequence[Sequence[Episode]], teacher: Teacher, temperature: float
) -> list[tuple[float, float]]:
    """For each row: the KL divergence from the teacher per token, estimated from the tokens drawn, and their number.

    `temperature` is the one that they were drawn at. A greedy sampler reports log-probabilities at temperature 1.
    """
    samples = [episode_samples(group) for group in groups]
    scores = iter(teacher.score([sample for own in samples for sample in own], temperature=temperature or 1.0))
    losses: list[tuple[float, float]] = []
    for own in samples:
        count = sum(int(sample.loss_mask.sum()) for sample in own)
        total = sum(float(sample.values.require("rollout_logprobs").sum() - next(scores).sum()) for sample in own)
        losses.append((total / max(1, count), count))
    return losses

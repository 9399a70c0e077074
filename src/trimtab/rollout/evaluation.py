"""The held-out score."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, stdev

from trimtab.core.protocols import Teacher
from trimtab.core.records import Decoding, Score
from trimtab.data.index import Tasks
from trimtab.recipe import schema
from trimtab.rollout.episodes import Rollouts
from trimtab.rollout.examples import Example, Examples
from trimtab.rollout.held_out_loss import teacher_losses
from trimtab.rollout.pacing import EPISODES_AT_A_TIME

_Z = 1.959964


class Evaluator:
    def __init__(
        self,
        rollouts: Rollouts,
        tasks: Tasks,
        settings: schema.Eval,
        decoding: Decoding,
        teacher: Teacher | None = None,
    ) -> None:
        """With a `teacher`, the score is the divergence from it."""
        self._teacher = teacher
        self._rollouts, self._tasks, self._samples, self._decoding = rollouts, tasks, settings.samples, decoding
        self.rows = min(len(tasks), settings.limit or len(tasks))

    def __call__(self, step: int) -> Score:
        """Every evaluation draws the same noise, so a change in score comes from the weights."""
        means: list[float] = []
        losses: list[tuple[float, float]] = []
        stride = max(1, EPISODES_AT_A_TIME // self._samples)
        # A run's first stretch is short, so that a broken reward shows at once.
        second = max(1, stride // 8) if step == 0 else stride
        for first, end in pairwise([0, *range(second, self.rows, stride), self.rows]):
            tasks = {number: self._tasks[number] for number in range(first, end)}
            groups, _ = self._rollouts.play(tasks, self._samples, self._decoding, stream=0, steps_done=step)
            scored = ([episode.reward for episode in group if episode.reward is not None] for group in groups)
            means += [fmean(rewards) for rewards in scored if rewards]
            losses += teacher_losses(groups, self._teacher) if self._teacher else []
        return summarise_weighted(losses) if self._teacher else summarise(means)


class LossEvaluator:
    def __init__(
        self, examples: Examples, settings: schema.Eval, losses: Callable[[list[Example]], list[tuple[float, float]]]
    ) -> None:
        self._examples, self._losses = examples, losses
        self.rows = min(len(examples), settings.limit or len(examples))

    def __call__(self, step: int) -> Score:
        ends = pairwise([*range(0, self.rows, EPISODES_AT_A_TIME), self.rows])
        parts = ([self._examples[number] for number in range(first, end)] for first, end in ends)
        return summarise_weighted([loss for part in parts for loss in self._losses(part)])


def summarise_weighted(values: Sequence[tuple[float, float]]) -> Score:
    """Each row's value with its weight. The interval is a ratio estimator's, with rows as the units."""
    total = sum(weight for _, weight in values)
    mean = sum(value * weight for value, weight in values) / total
    if len(values) == 1:
        return Score(mean, None, 1)
    squares = sum((weight * (value - mean)) ** 2 for value, weight in values)
    half = _Z * math.sqrt(squares * len(values) / (len(values) - 1)) / total
    return Score(mean, (mean - half, mean + half), len(values))


def summarise(means: Sequence[float]) -> Score:
    """Wilson's interval for right-or-wrong scores, which stays honest near 0 and 1; otherwise the normal one."""
    count = len(means)
    if count == 0:
        return Score(None, None, 0)
    mean = fmean(means)
    if set(means) <= {0.0, 1.0}:
        weight = _Z**2 / count
        centre = (mean + weight / 2) / (1 + weight)
        half = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
        return Score(mean, (max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half))), count)
    if count == 1:
        return Score(mean, None, 1)
    half = _Z * stdev(means) / math.sqrt(count)
    return Score(mean, (mean - half, mean + half), count)

"""The held-out score."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, stdev

from trimtab.core.records import Decoding, Score
from trimtab.data.index import Tasks
from trimtab.recipe import schema
from trimtab.rollout.episodes import Rollouts
from trimtab.rollout.pacing import EPISODES_AT_A_TIME

_Z = 1.959964


class Evaluator:
    def __init__(self, rollouts: Rollouts, tasks: Tasks, settings: schema.Eval, decoding: Decoding) -> None:
        self._rollouts, self._tasks, self._samples, self._decoding = rollouts, tasks, settings.samples, decoding
        self.rows = min(len(tasks), settings.limit or len(tasks))

    def __call__(self, step: int) -> Score:
        """Every evaluation draws the same noise, so a change in score comes from the weights."""
        means = []
        stride = max(1, EPISODES_AT_A_TIME // self._samples)
        # A run's first stretch is short, so that a broken reward shows at once.
        second = max(1, stride // 8) if step == 0 else stride
        for first, end in pairwise([0, *range(second, self.rows, stride), self.rows]):
            tasks = {number: self._tasks[number] for number in range(first, end)}
            groups, _ = self._rollouts.play(tasks, self._samples, self._decoding, stream=0, steps_done=step)
            scored = ([episode.reward for episode in group if episode.reward is not None] for group in groups)
            means += [fmean(rewards) for rewards in scored if rewards]
        return summarise(means)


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

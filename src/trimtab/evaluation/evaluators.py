"""The held-out score."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from statistics import fmean
from typing import Protocol

import numpy as np
import torch

from trimtab.algorithms.losses import dpo_loss
from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.protocols import Learner, Placement, Teacher
from trimtab.core.records import Episode, EvalResult, SamplingParams
from trimtab.data.index import Tasks
from trimtab.evaluation.stats import pass_at_k, summarize, units_of
from trimtab.preprocess.dataset import Example, Examples
from trimtab.recipe.schema import EvalConfig
from trimtab.rewards.scorer import ScoreRanges
from trimtab.rollout.batches import episode_metric, episode_samples
from trimtab.rollout.limits import EVAL_EPISODES_PER_CHUNK
from trimtab.rollout.runner import RolloutRunner

_PASS_MARK = 1 - 1e-9  # Weights such as 0.7, 0.2 and 0.1 add up to a little less than 1.


class Evaluator(Protocol):
    rows: int

    def __call__(self, step: int) -> EvalResult:
        """Of the weights as they are now, which are those of `step`."""


class RecordedEvaluator:
    """Gives each score of another evaluator the record of what produced it, and what is known of its rows."""

    def __init__(
        self, evaluator: Evaluator, record: Mapping[str, str], inputs: Sequence[int], *, on_training_rows: bool
    ) -> None:
        """`inputs` holds a hash of each held-out row's input."""
        self._units = units_of(inputs[: evaluator.rows])
        self._evaluator = evaluator
        self.rows = evaluator.rows
        self.record = record
        self.on_training_rows = on_training_rows

    def __call__(self, step: int) -> EvalResult:
        score = self._evaluator(step)
        if self._units:
            others = {name: self._with_units(other) for name, other in score.others.items()}
            score = replace(self._with_units(score), others=others)
        return replace(score, record=self.record, on_training_rows=self.on_training_rows)

    def _with_units(self, score: EvalResult) -> EvalResult:
        interval = summarize(score.values, score.weights, is_loss=score.is_loss, units=self._units).interval
        return replace(score, interval=interval, units=self._units)


class RolloutEvaluator:
    """Every evaluation draws the same noise, so a change in score comes from the weights."""

    def __init__(
        self,
        rollouts: RolloutRunner,
        placement: Placement,
        tasks: Tasks,
        settings: EvalConfig,
        sampling_params: SamplingParams,
        teacher: Teacher | None = None,
    ) -> None:
        """With a `teacher`, the score is the divergence from it."""
        self._rollouts, self._tasks, self._decoding, self._teacher = rollouts, tasks, sampling_params, teacher
        self._placement = placement
        self._samples = samples = settings.samples
        self._metric = f"pass@{settings.pass_k}" if settings.pass_k else settings.metric or "reward"
        # By name, with the k of those that are pass@k.
        self._measured = {self._metric: settings.pass_k, "reward": None}
        self._measured |= {f"pass@{samples}": samples} if samples > 1 else {}
        self.rows = min(len(tasks), settings.limit or len(tasks))

    def __call__(self, step: int) -> EvalResult:
        if self._teacher:
            parts = (teacher_losses(part, self._teacher, self._decoding.temperature) for part in self._played(step))
            return _mean_loss([loss for part in parts for loss in part])
        values: dict[str, list[float | None]] = {name: [None] * self.rows for name in self._measured}
        unscored = [0] * self.rows
        given: set[str] = set()
        measures: set[float] = set()
        source = "reward" if self._measured[self._metric] else self._metric
        for row, group in self._settled(step):
            for name, k in self._measured.items():
                values[name][row] = _passing(group, k) if k else _mean(group, name)
            unscored[row] = sum(_is_unscored(episode, source) for episode in group)
            measures |= {value for episode in group if (value := episode_metric(episode, source)) is not None}
            given |= {
                name for episode in group for name in episode.rewards if episode_metric(episode, name) is not None
            }
        others = {name: summarize(each, metric=name) for name, each in values.items()}
        score = others.pop(self._metric)
        # A reward's keys are known only once it has run.
        if step == 0 and score.count == 0 and given and "/" in self._metric:
            raise InputError(
                f"eval.metric: no held-out completion got a number for {self._metric}. "
                f"{did_you_mean(self._metric, sorted(given))}"
            )
        if self._measured[self._metric]:  # One unscored completion might have been the one that passes.
            shares = [float(count > 0 and value != 1) for count, value in zip(unscored, score.values, strict=True)]
            measures = {0.0, 1.0}
        else:
            shares = [count / self._samples for count in unscored]
        return replace(
            score,
            others=others,
            unscored=sum(unscored),
            unscored_shares=shares if any(unscored) else (),
            extremes=(min(measures), max(measures)) if measures else (),
        )

    def _settled(self, step: int) -> Iterator[tuple[int, list[Episode]]]:
        """Yield each row's number and episodes. Failed rewards come last, at the worst of the whole evaluation."""
        ranges = ScoreRanges()
        with_failures = {}
        for row, group in enumerate(chain.from_iterable(self._rollouts.penalize_failures_across(self._played(step)))):
            ranges.observe(group)
            if any(episode.failed_rewards for episode in group):
                with_failures[row] = group
            else:
                yield row, group
        for row, group in with_failures.items():
            yield row, self._rollouts.scorer.penalize_failures(group, ranges)

    def _played(self, step: int) -> Iterator[list[list[Episode]]]:
        stride = max(1, EVAL_EPISODES_PER_CHUNK // self._samples)
        # A run's first stretch is short, so that a broken reward shows at once.
        second = max(1, stride // 8) if step == 0 else stride
        for first, end in pairwise([0, *range(second, self.rows, stride), self.rows]):
            tasks = {number: self._tasks[number] for number in range(first, end)}
            with self._placement.sampling() as sampler:
                self._placement.sync_weights()
                sampled = self._rollouts.sample(sampler, tasks, self._samples, self._decoding, stream=0)
            yield self._rollouts.score(sampled, steps_done=step)[0]


class LossEvaluator:
    def __init__(self, examples: Examples, settings: EvalConfig, learner: Learner, beta: float | None) -> None:
        """With DPO's `beta`, the examples are pairs."""
        self._examples, self._learner, self._beta = examples, learner, beta
        self.rows = min(len(examples), settings.limit or len(examples))

    def __call__(self, step: int) -> EvalResult:
        ends = pairwise([*range(0, self.rows, EVAL_EPISODES_PER_CHUNK), self.rows])
        parts = ([self._examples[number] for number in range(first, end)] for first, end in ends)
        if self._beta is None:
            return _mean_loss([loss for part in parts for loss in likelihood_losses(part, self._learner)])
        margins = [margin for part in parts for margin in preference_margins(part, self._learner, self._beta)]
        losses = dpo_loss(torch.tensor(margins, dtype=torch.float64)).tolist()
        # A tie, as every pair is before training, counts half.
        accuracy = summarize([0.5 if margin == 0 else float(margin > 0) for margin in margins], metric="accuracy")
        return replace(summarize(losses, metric="loss", is_loss=True), others={"accuracy": accuracy})


def _mean_loss(losses: Sequence[tuple[float, float]]) -> EvalResult:
    return summarize([loss for loss, _ in losses], [tokens for _, tokens in losses], metric="loss", is_loss=True)


def _is_unscored(episode: Episode, metric: str) -> bool:
    """Whether a failure left the episode without a value. A reward that returns None only does not apply."""
    has_failed = episode.error is not None or any(name.endswith("/error") for name in episode.rewards)
    return has_failed and episode_metric(episode, metric) is None


def _mean(group: Sequence[Episode], metric: str) -> float | None:
    values = [value for episode in group if (value := episode_metric(episode, metric)) is not None]
    return fmean(values) if values else None


def _passing(group: Sequence[Episode], k: int) -> float | None:
    rewards = [episode.reward for episode in group if episode.reward is not None]
    return pass_at_k(k, len(group), sum(reward >= _PASS_MARK for reward in rewards)) if rewards else None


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

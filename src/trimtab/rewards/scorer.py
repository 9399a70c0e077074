"""The weighted sum of a recipe's rewards."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab.core.errors import InputError, TrimtabError, did_you_mean
from trimtab.core.records import ENV_REWARD, Episode, Task
from trimtab.core.text import excerpt
from trimtab.recipe.fingerprints import fingerprint
from trimtab.recipe.schema import RewardConfig
from trimtab.rewards.calls import LARGEST_REWARD, RewardResult
from trimtab.rewards.reward import RewardFunction


class ScoreRanges:
    """The lowest and the highest number that each reward has given, both starting from 0.

    One instance covers one step or one evaluation, however many parts that is scored in.
    """

    def __init__(self) -> None:
        self._ranges: dict[str, tuple[float, float]] = {}

    def observe(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            for key, value in episode.rewards.items():
                if isinstance(value, float):
                    lowest, highest = self._ranges.get(key, (0.0, 0.0))
                    self._ranges[key] = min(lowest, value), max(highest, value)

    def worst(self, name: str, weight: float) -> dict[str, float]:
        """Return the score whose weighted term is lowest, under `name`, and the same for each `name/KEY`.

        The other numbers are filled in because `eval.metric` may name one, and a failure must not escape that mean.
        """
        keys = [name, *(key for key in self._ranges if key.startswith(f"{name}/"))]
        pick = max if weight < 0 else min
        return {key: pick(self._ranges.get(key, (0.0, 0.0))) for key in keys}


_LONGEST_ERROR_LINE = 1000


class Scorer:
    """Scores episodes with all of a recipe's rewards, and decides what a failure of one counts for."""

    def __init__(
        self, settings: Sequence[RewardConfig], max_new_tokens: int | None = None, calls_per_batch: int = 1
    ) -> None:
        """`patience` is how many calls of `score` count as one batch, before a reward is given up as broken."""
        self._rewards = [RewardFunction(entry, max_new_tokens, calls_per_batch) for entry in settings]
        if self._rewards and not any(reward.weight for reward in self._rewards):
            raise InputError("reward: every weight is 0, so nothing could be learned. Give one reward a weight.")
        seen = Counter([ENV_REWARD])
        for reward in self._rewards:
            seen[reward.name] += 1
            if seen[reward.name] > 1:
                reward.name += f"_{seen[reward.name]}"
        self._weights = {ENV_REWARD: 1.0} | {reward.name: reward.weight for reward in self._rewards}

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the scores: each reward's code, arguments, weight and `on_error`.

        It describes the rewards as they were when the scorer was made, and is the same in every process.
        """
        return fingerprint([reward.fingerprint for reward in self._rewards])

    def check_columns(self, task: Task) -> str | None:
        """Why some reward could not be called for this row."""
        for reward in self._rewards:
            if name := reward.convention.missing(task):
                role = reward.convention.role(name)
                return (
                    f'no "{role}" column (found: {", ".join(task.row)}), which the reward {reward.name} needs. '
                    f"Set data.columns.{role}, or give it in the reward's args. "
                    "The generated text is the parameter named completion."
                )
        return None

    def check_metric(self, metric: str, key: str, *, with_env: bool = False) -> None:
        """Refuse what is neither `reward` nor a reward's `NAME` or `NAME/KEY`."""
        names = [*(reward.name for reward in self._rewards), *[ENV_REWARD] * with_env]
        if metric != "reward" and not any(f"{metric.removeprefix('reward/')}/".startswith(f"{n}/") for n in names):
            raise InputError(f"{key}: no reward is named {metric}. {did_you_mean(metric, ['reward', *names])}")

    def accepts_role(self, role: str) -> bool:
        """Whether some reward could receive this role of `data.columns`."""
        conventions = [reward.convention for reward in self._rewards]
        return any(
            c.takes_any or role in {c.role(name) for name in c.names if name not in c.supplied} for c in conventions
        )

    async def start(self) -> None:
        for reward in self._rewards:
            await reward.runner.start()

    async def close(self) -> None:
        for reward in self._rewards:
            await reward.close()

    async def score(
        self, groups: Sequence[Sequence[Episode]], step: int, steps: int, ranges: ScoreRanges | None = None
    ) -> tuple[list[list[Episode]], int]:
        """Return the episodes with their rewards, and how many verdicts were failures.

        `step` counts finished steps. `ranges` holds what the rewards gave in earlier parts of the same step.
        """
        whole = [kept for group in groups if (kept := [episode for episode in group if not episode.error])]
        by_reward = await asyncio.gather(*(reward.judge(whole, step, steps) for reward in self._rewards if whole))
        by_episode = zip(*by_reward, strict=True)
        scored = [
            [self._crashed(e) if e.error else self._with_verdicts(e, next(by_episode, ())) for e in group]
            for group in groups
        ]
        ranges = ranges or ScoreRanges()
        ranges.observe(episode for group in scored for episode in group)
        failures = sum(verdict.error is not None for verdicts in by_reward for verdict in verdicts)
        return [self.penalize_failures(group, ranges) for group in scored], failures

    def penalize_failures(self, group: Sequence[Episode], ranges: ScoreRanges) -> list[Episode]:
        """Count each failed reward at the worst in `ranges`. It may be called again once `ranges` has seen more."""
        settled = []
        for episode in group:
            if episode.failed_rewards:
                rewards = dict(episode.rewards)
                for name in episode.failed_rewards:
                    rewards |= ranges.worst(name, self._weights[name])
                episode = replace(episode, reward=self._total(rewards), rewards=rewards)
            settled.append(episode)
        return settled

    def check_size(self, episode: Episode, largest: float, remedy: str) -> None:
        """Stop the run, naming the reward, if a weighted term is too large to compute with."""
        for name, weight in self._weights.items():
            if isinstance(score := episode.rewards.get(name), float) and abs(weight * score) > largest:
                raise TrimtabError(
                    f"The reward {name} gave {score:.3g}{f', at a weight of {weight:g},' * (weight != 1)} on task "
                    f'{episode.task.id} and the completion "{excerpt(episode.text, 80)}". That is beyond '
                    f"±{largest:.0e}, and would overflow. {remedy}"
                )

    def _crashed(self, episode: Episode) -> Episode:
        """No reward is called for an episode that the environment could not finish."""
        if not episode.sequences:
            return replace(episode, reward=None)
        return replace(episode, failed_rewards=tuple(self._weights))

    def _with_verdicts(self, episode: Episode, verdicts: Sequence[RewardResult]) -> Episode:
        rewards, failed, is_unscored = dict(episode.rewards), list(episode.failed_rewards), False
        if not math.isfinite(rewards.get(ENV_REWARD, 0.0)):
            del rewards[ENV_REWARD]
            failed.append(ENV_REWARD)
        for reward, verdict in zip(self._rewards, verdicts, strict=True):
            rewards[reward.name] = verdict.score
            rewards |= {f"{reward.name}/{key}": value for key, value in verdict.details.items()}
            if verdict.error:
                rewards[f"{reward.name}/error"] = _last_line(verdict.error)
            if verdict.error and verdict.score is None:
                if verdict.service_failed or reward.on_error == "skip":
                    is_unscored |= bool(reward.weight)  # A reward of weight 0 is only logged.
                else:
                    failed.append(reward.name)
        episode = replace(episode, rewards=rewards)
        self.check_size(episode, LARGEST_REWARD, "Clip or rescale it.")
        if is_unscored:
            return replace(episode, reward=None, failed_rewards=())
        # An environment that paid nothing counts 0 where it alone pays. Beside other rewards, it leaves it to them.
        counted = rewards | {ENV_REWARD: None} if episode.reward is None and self._rewards else rewards
        return replace(episode, reward=self._total(counted), failed_rewards=tuple(failed))

    def _total(self, rewards: Mapping[str, Any]) -> float | None:
        """The weighted sum, or None if no reward that has a weight applies."""
        scores = ((weight, rewards.get(name)) for name, weight in self._weights.items())
        terms = [weight * score for weight, score in scores if weight and score is not None]
        return sum(terms) if terms else None


def _last_line(error: str) -> str:
    """A long line is reduced to the exception's name. A secret that was cut in two could no longer be hidden."""
    line = error.splitlines()[-1]
    return line if len(line) <= _LONGEST_ERROR_LINE else re.split(r"[^\w.]", line, maxsplit=1)[0]

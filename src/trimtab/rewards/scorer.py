"""The weighted sum of a recipe's rewards."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from trimtab.core.errors import InputError, did_you_mean
from trimtab.core.records import ENV_REWARD, Episode, Task
from trimtab.recipe import schema
from trimtab.recipe.fingerprints import fingerprint
from trimtab.rewards.calls import Verdict
from trimtab.rewards.reward import Reward


class Scorer:
    def __init__(self, settings: Sequence[schema.Reward], max_new_tokens: int | None = None, patience: int = 1) -> None:
        """`patience` is how many calls of `score` count as one batch, before a reward is given up as broken."""
        self._rewards = [Reward(entry, max_new_tokens, patience) for entry in settings]
        if self._rewards and not any(reward.weight for reward in self._rewards):
            raise InputError("reward: every weight is 0, so nothing could be learned. Give one reward a weight.")
        seen = Counter([ENV_REWARD])
        for reward in self._rewards:
            seen[reward.name] += 1
            if seen[reward.name] > 1:
                reward.name += f"_{seen[reward.name]}"

    @property
    def fingerprint(self) -> str:
        """A digest of all that decides the scores: each reward's code, arguments, weight and `on_error`.

        It describes the rewards as they were when the scorer was made, and is the same in every process.
        """
        return fingerprint([reward.fingerprint for reward in self._rewards])

    def problem_with(self, task: Task) -> str | None:
        """Why some reward could not be called for this row."""
        for reward in self._rewards:
            if name := reward.convention.missing(task):
                role = "answer" if name == "ground_truth" else name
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

    def takes(self, role: str) -> bool:
        """Whether some reward could receive this role of `data.columns`."""
        conventions = [reward.convention for reward in self._rewards]
        aliases = {role, "ground_truth"} if role == "answer" else {role}
        return any(c.takes_any or aliases & (set(c.names) - set(c.supplied)) for c in conventions)

    async def start(self) -> None:
        for reward in self._rewards:
            await reward.runner.start()

    async def close(self) -> None:
        for reward in self._rewards:
            await reward.close()

    async def score(
        self, groups: Sequence[Sequence[Episode]], step: int, steps: int
    ) -> tuple[list[list[Episode]], int]:
        """The episodes with their rewards, and how many verdicts were failures. `step` counts finished steps."""
        whole = [kept for group in groups if (kept := [episode for episode in group if not episode.error])]
        if not (self._rewards and whole):
            # Where the environment alone pays, an episode that earned nothing has 0, and so is compared with the rest.
            return [[replace(e, reward=e.rewards.get(ENV_REWARD)) for e in group] for group in groups], 0
        by_reward = await asyncio.gather(*(reward.judge(whole, step, steps) for reward in self._rewards))
        by_episode = zip(*by_reward, strict=True)
        scored = [[e if e.error else self._sum(e, next(by_episode)) for e in group] for group in groups]
        return scored, sum(verdict.error is not None for verdicts in by_reward for verdict in verdicts)

    def _sum(self, episode: Episode, verdicts: Sequence[Verdict]) -> Episode:
        terms = [] if episode.reward is None else [episode.reward]
        rewards = dict(episode.rewards)
        for reward, verdict in zip(self._rewards, verdicts, strict=True):
            rewards[reward.name] = verdict.score
            rewards |= {f"{reward.name}/{key}": value for key, value in verdict.details.items()}
            # A reward of weight 0 is only watched: it does not make an unscored completion count as 0.
            if verdict.score is not None and reward.weight:
                terms.append(reward.weight * verdict.score)
        total = sum(terms)
        return replace(episode, reward=total if terms and math.isfinite(total) else None, rewards=rewards)

"""The recipe's rewards, inside another trainer. An export carries this module, and what it imports, in trimtab.zip."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trimtab.core.records import Completion, Episode, Task
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.schema import RewardConfig
from trimtab.rewards.builtin import default_overlong_buffer, overlong_penalty
from trimtab.rewards.scorer import Scorer, ScoreRanges


@dataclass(frozen=True)
class ExternalCompletion:
    text: str
    ids: Sequence[int]
    is_cut_off: bool | None = None
    """By default, whether it reached the limit."""


@dataclass(frozen=True)
class CompletionScore:
    total: float | None
    """What to learn from. None if no reward scored the completion."""
    parts: dict[str, float]
    """Each reward's own, and under `unshaped` their weighted sum. What is missing counts 0."""


class ExportedRewards:
    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "rewards.json").read_bytes())
        entries = [
            RewardConfig(**entry | {"use": entry["use"] if entry["use"] in REWARDS else str(folder / entry["use"])})
            for entry in settings["rewards"]
        ]
        # A reward's worker process imports trimtab too.
        paths = [str(folder / "trimtab.zip"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
        self._limit, self._steps = settings["max_new_tokens"], settings["steps"]
        self._overlong_penalty, self._scale = settings["overlong_penalty"], settings["scale"]
        self._scorer = Scorer(entries, self._limit, calls_per_batch=settings["failures_allowed"])
        # The trainer scores a step in many calls, and does not say where one ends. So the ranges are never reset.
        self._ranges = ScoreRanges()

    async def score(self, task: str, answers: Sequence[ExternalCompletion], step: int = 0) -> list[CompletionScore]:
        """`task` is a row's column of that name, and the answers are all to it."""
        fields = json.loads(task)
        asked = Task(fields["id"], fields["prompt"], fields["row"], fields["roles"] | {"prompt": fields["prompt"]})
        group = [self._episode(asked, answer) for answer in answers]
        (scored,), _ = await self._scorer.score([group], step, self._steps, self._ranges)
        return [
            CompletionScore(
                episode.reward if fields["held_out"] else self._to_learn_from(episode),
                {name: value or 0.0 for name, value in episode.rewards.items() if "/" not in name}
                | {"unshaped": episode.reward or 0.0},
            )
            for episode in scored
        ]

    def _to_learn_from(self, episode: Episode) -> float | None:
        if episode.reward is None:
            return None
        overlong = overlong_penalty(len(episode.completion.ids), self._limit, default_overlong_buffer(self._limit))
        return self._scale * (episode.reward + self._overlong_penalty * overlong)

    def _episode(self, task: Task, answer: ExternalCompletion) -> Episode:
        ids = np.array(answer.ids, dtype=np.int64)
        is_cut_off = len(ids) >= self._limit if answer.is_cut_off is None else answer.is_cut_off
        unknown = np.zeros(len(ids), dtype=np.float32)
        prompt = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        messages = [*prompt, {"role": "assistant", "content": answer.text}]
        completion = Completion(ids, unknown, unknown, "length" if is_cut_off else "stop")
        return Episode(task, messages, answer.text, ids[:0], completion)

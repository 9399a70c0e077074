"""The form in which a user's advantage function or callback gets an episode, whether real or made up to try it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trimtab.core.records import Completion, Episode, Task


def episode_dict(episode: Episode) -> dict[str, Any]:
    """Return an episode under the names of `samples.jsonl`. Its values are the run's own, so pass on only a copy."""
    return {
        "task_id": episode.task.id,
        "source": episode.task.source,
        "row": dict(episode.task.row),
        "prompt": episode.task.prompt,
        "completion": episode.text,
        "messages": episode.messages,
        "tokens": len(episode.completion.ids),
        "finish_reason": episode.finish_reason,
        "reward": episode.reward,
        "rewards": dict(episode.rewards),
        "error": episode.error,
    }


def made_up_episode(task: Task, reward: float, tokens: int) -> dict[str, Any]:
    """Return an episode of `task` on which to try a user's function before any weight loads."""
    prompt = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
    text, ids, zeros = " ".join(["word"] * tokens), np.arange(tokens), np.zeros(tokens, dtype=np.float32)
    messages = [*prompt, {"role": "assistant", "content": text}]
    episode = Episode(task, messages, text, ids, Completion(ids, zeros, zeros, "stop"), reward)
    return episode_dict(episode) | {"rewards": MadeUpNumbers({"reward": reward}, reward)}


class MadeUpNumbers(dict[str, Any]):
    """Has `number` under any other key, since the keys of a run's rewards and metrics are unknown until it runs."""

    def __init__(self, known: Mapping[str, Any], number: float) -> None:
        super().__init__(known)
        self._number = number

    def __missing__(self, key: str) -> float:
        return self._number

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]

"""Playing an episode in an environment, turn after turn."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from trimtab.core.errors import TrimtabError
from trimtab.core.protocols import Sampler
from trimtab.core.records import (
    ENV_REWARD,
    Completion,
    Episode,
    GenerationRequest,
    ModelInput,
    Prompt,
    SamplingParams,
    Task,
    Turn,
)
from trimtab.data.errors import RowError
from trimtab.envs.async_thread import TaskProxy
from trimtab.envs.episode_env import EpisodeEnv, total
from trimtab.envs.factory import EnvFactory
from trimtab.envs.tools import EpisodeError, ServerUnavailableError
from trimtab.tokenization.chat_tokenizer import ChatTokenizer
from trimtab.tokenization.multi_turn import MultiTurnBuffer

log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 8


@dataclass
class _Play:
    """An episode so far."""

    task: Task
    is_paid: bool
    dialogue: MultiTurnBuffer | None = None
    first: ModelInput = field(default_factory=lambda: ModelInput(np.zeros(0, np.int64)))
    completions: list[Completion] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    text: str = ""
    tool_errors: int = 0
    limit: str | None = None
    final_reward: float | None = None
    lost_reward: bool = False

    def episode(self, error: str | None = None, *, is_unscored: bool = False) -> Episode:
        """After an `error`, the turns so far stay in the loss at the step's worst reward, unless `is_unscored`."""
        is_cut = self.limit == "length" or any(each.finish_reason == "length" for each in self.completions)
        ids, logprobs, entropies = (
            np.concatenate([np.zeros(0, kind), *(getattr(each, name) for each in self.completions)])
            for name, kind in (("ids", np.int64), ("logprobs", np.float32), ("entropies", np.float32))
        )
        # What it had earned before a failure counts towards the worst, so that a crash cannot undo a penalty.
        reward = None if is_unscored else total([*(turn.reward for turn in self.turns), self.final_reward])
        return Episode(
            self.task,
            self.dialogue.messages if self.dialogue else [],
            self.text,
            self.first.ids,
            Completion(ids, logprobs, entropies, "length" if is_cut else "stop"),
            None if error else reward,
            {ENV_REWARD: reward or 0.0} if reward is not None or (self.is_paid and not error) else {},
            error,
            self.first.images,
            tuple(self.dialogue.sequences if self.dialogue and not is_unscored else ()),
            tuple(self.turns),
            self.tool_errors,
            out_of_turns=self.limit == "max_turns",
            failed_rewards=(ENV_REWARD,) if self.lost_reward and not error else (),
        )


class AgentLoop:
    def __init__(
        self, environments: EnvFactory, tokenizer: ChatTokenizer, *, max_tokens: int, max_concurrent: int
    ) -> None:
        self._environments, self._settings, self._tokenizer = environments, environments.settings, tokenizer
        self._longest, self._room = max_tokens, asyncio.Semaphore(max_concurrent)
        self._has_worked = self._has_warned = False
        self._failures = 0

    async def episode(
        self, sampler: Sampler, task: Task, sampling_params: SamplingParams, key: tuple[int, ...]
    ) -> Episode:
        async with self._room:
            play, host = _Play(task, self._environments.has_env_reward), self._environments.open(task)
            try:
                try:
                    await self._play(play, host, sampler, sampling_params, key)
                finally:
                    sampler.end_episode(key)
                final = await host.ask(EpisodeEnv.evaluate)
                if final is None or math.isfinite(final):
                    play.final_reward = final
                else:
                    play.lost_reward = True
                return play.episode()
            except EpisodeError as error:
                text = self._environments.secrets.hide(str(error))
                return play.episode(text, is_unscored=isinstance(error, ServerUnavailableError))
            except RowError as error:
                return play.episode(f"The episode cannot be shown to the model: {error}")
            finally:
                await host.close()

    def without_secrets(self, episode: Episode) -> Episode:
        """For the record. A server may well echo a variable that its task gave it."""
        hide = self._environments.secrets.hide
        return replace(episode, messages=hide(episode.messages), text=hide(episode.text), rewards=hide(episode.rewards))

    def review(self, episodes: Sequence[Episode]) -> None:
        """Stop the run if they all failed, unless they are too few to tell a broken environment from bad luck."""
        failed = [episode for episode in episodes if episode.error]
        self._failures = self._failures + len(failed) if len(failed) == len(episodes) else 0
        self._has_worked |= not self._failures
        if self._failures >= (_FAILURES_IN_A_ROW if self._has_worked else 1):
            raise TrimtabError(
                f"The environment failed in every episode.\nTask {failed[0].task.id}: {failed[0].error}",
                remedy="Fix the environment.",
                resumable=True,
            )
        if failed and not self._has_warned:
            self._has_warned = True
            first = failed[0]
            result = "counts as the worst of its step" if first.sequences else "is left unscored"
            message = "An episode of task %s failed, and %s. Later failures are only counted.\n%s"
            log.warning(message, first.task.id, result, first.error)

    def _check_row(self, task: Task, prompt: Prompt, tools: Sequence[Any]) -> None:
        """Refuse what a row gives the model and an episode in an environment could not show."""
        if prompt is task.prompt and isinstance(prompt, str) and self._tokenizer.is_formatted(prompt):
            raise EpisodeError("The prompt is already in the model's chat format. With env, write it as messages.")
        offered = {tool["function"]["name"] for tool in tools}
        if missing := [name for tool in task.tools or () if (name := tool["function"]["name"]) not in offered]:
            raise EpisodeError(
                f"The row lists the tool {missing[0]}, which the environment lacks. "
                "Add it to env.tools, or set data.ignore: [tools]."
            )

    async def _play(
        self,
        play: _Play,
        host: TaskProxy[EpisodeEnv],
        sampler: Sampler,
        sampling_params: SamplingParams,
        key: tuple[int, ...],
    ) -> None:
        prompt, tools = await host.ask(lambda stage: stage.reset(play.task))
        forces_calls = self._settings.tool_choice == "required"
        if forces_calls and not tools:
            raise EpisodeError("env.tool_choice is required, and the episode has no tool. Give it one, or set auto.")
        self._check_row(play.task, prompt, tools)
        tokenizer = self._tokenizer.for_row(play.task.template_args)
        dialogue = play.dialogue = MultiTurnBuffer(tokenizer, prompt, tools, forces_calls=forces_calls)
        for turn in range(self._settings.max_turns):
            asked = dialogue.next_prompt()
            if (room := self._longest - len(asked.ids)) < 1:
                if turn == 0:
                    raise EpisodeError(
                        f"The first prompt has {len(asked.ids):,} tokens with its tools, and an episode may have "
                        f"{self._longest:,}. Raise env.max_tokens, if the model's context allows, or shorten it."
                    )
                play.limit = "length"
                return
            play.first = asked if turn == 0 else play.first
            drawing = replace(sampling_params, max_new_tokens=min(sampling_params.max_new_tokens, room))
            kept = key if self._settings.max_turns > 1 else None
            completion = await sampler.generate(
                GenerationRequest(asked.ids, drawing, (*key, turn), asked.images, kept, self._longest)
            )
            message, problem = dialogue.add_completion(asked, completion, sampling_params.stop)
            play.completions.append(completion)
            play.turns.append(Turn(len(dialogue.messages) - 1, len(completion.ids)))
            play.text = dialogue.last_text
            response = await host.ask(partial(EpisodeEnv.step, message=message, problem=problem))
            play.turns[-1] = replace(play.turns[-1], reward=response.reward)
            play.tool_errors += response.tool_errors
            play.lost_reward |= response.lost_reward
            dialogue.messages += response.messages
            if response.done:
                return
        play.limit = "max_turns"

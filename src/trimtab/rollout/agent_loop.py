"""The agent loop: it runs a multi-turn episode by alternating between the sampler and the environment."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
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
from trimtab.core.text import plural
from trimtab.data.errors import RowError
from trimtab.data.messages import text_of
from trimtab.envs.async_thread import EnvProxy
from trimtab.envs.episode_env import EpisodeEnv, sum_rewards
from trimtab.envs.factory import EnvFactory
from trimtab.envs.tools import EpisodeError, ServerUnavailableError
from trimtab.rewards.final_answer import strip_reasoning
from trimtab.tokenization.chat_tokenizer import ChatTokenizer
from trimtab.tokenization.multi_turn import MultiTurnBuffer, join_completions

log = logging.getLogger(__name__)

_MAX_FAILURES_IN_A_ROW = 8


@dataclass
class _EpisodeState:
    """An episode in progress."""

    task: Task
    key: tuple[int, ...]
    has_env_reward: bool
    buffer: MultiTurnBuffer | None = None
    first_prompt: ModelInput = field(default_factory=lambda: ModelInput(np.zeros(0, np.int64)))
    completions: list[Completion] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    text: str = ""
    tool_errors: int = 0
    out_of_tokens: bool = False
    out_of_turns: bool = False
    final_reward: float | None = None
    reward_failed: bool = False

    @property
    def final_answer(self) -> str:
        """The text of the model's last turn, without its reasoning and its tool calls."""
        if not (self.buffer and self.turns) or self.buffer.is_all_reasoning:
            return ""
        return strip_reasoning(text_of(self.buffer.messages[self.turns[-1].message]["content"])).strip()

    def to_episode(self, error: str | None = None, *, is_unscored: bool = False) -> Episode:
        """After an `error`, the turns so far stay in the loss at the step's worst reward, unless `is_unscored`."""
        is_truncated = self.out_of_tokens or any(turn.finish_reason == "length" for turn in self.completions)
        # Rewards from before a failure count toward the worst, so that a crash cannot undo a penalty.
        reward = None if is_unscored else sum_rewards([*(turn.reward for turn in self.turns), self.final_reward])
        return Episode(
            task=self.task,
            messages=self.buffer.messages if self.buffer else [],
            text=self.text,
            prompt_ids=self.first_prompt.ids,
            completion=join_completions(self.completions, "length" if is_truncated else "stop"),
            reward=None if error else reward,
            rewards={ENV_REWARD: reward or 0.0} if reward is not None or (self.has_env_reward and not error) else {},
            error=error,
            images=self.first_prompt.images,
            sequences=tuple(self.buffer.sequences if self.buffer and not is_unscored else ()),
            turns=tuple(self.turns),
            tool_errors=self.tool_errors,
            out_of_turns=self.out_of_turns,
            failed_rewards=(ENV_REWARD,) if self.reward_failed and not error else (),
            is_all_reasoning=self.buffer is not None and self.buffer.is_all_reasoning,
        )


class EpisodeRunner(ABC):
    """Runs multi-turn episodes. A sequence has at most `max_tokens` tokens, including prompts and tool output."""

    _name = "environment"

    def __init__(self, envs: EnvFactory, tokenizer: ChatTokenizer, *, max_tokens: int, max_concurrent: int) -> None:
        self._envs, self._settings, self._tokenizer = envs, envs.settings, tokenizer
        self._max_tokens = max_tokens
        self._concurrency = asyncio.Semaphore(max_concurrent)
        self._has_worked = self._has_warned = self._has_warned_of_reward = False
        self._failures_in_a_row = 0
        self._has_checked_for_reward = False

    @abstractmethod
    async def run_episode(self, sampler: Sampler, task: Task, params: SamplingParams, key: tuple[int, ...]) -> Episode:
        """Run one episode to its end. If the environment fails, the episode is returned with its `error` set."""

    def release(self, episode: Episode) -> Episode:
        """Free the environment of an episode that has been scored."""
        self._envs.release(episode.environment)
        return replace(episode, environment=None)

    def redact(self, episode: Episode) -> Episode:
        """Hide secrets before the episode is logged. A server may echo a variable that its task gave it."""
        hide = self._envs.secrets.hide
        return replace(episode, messages=hide(episode.messages), text=hide(episode.text), rewards=hide(episode.rewards))

    def check_failures(self, episodes: Sequence[Episode]) -> None:
        """Stop the run if all episodes failed, unless they are too few to tell a broken environment from bad luck."""
        failed = [episode for episode in episodes if episode.error]
        self._failures_in_a_row = self._failures_in_a_row + len(failed) if len(failed) == len(episodes) else 0
        self._has_worked |= not self._failures_in_a_row
        if self._failures_in_a_row >= (_MAX_FAILURES_IN_A_ROW if self._has_worked else 1):
            problem = f"The {self._name} failed in every episode.\nTask {failed[0].task.id}: {failed[0].error}"
            raise TrimtabError(problem, remedy=f"Fix the {self._name}.", resumable=True)
        if failed and not self._has_warned:
            self._has_warned = True
            consequence = "counts at the worst reward" if failed[0].sequences else "is left unscored"
            message = "An episode of task %s failed, and %s. Later failures are only counted.\n%s"
            log.warning(message, failed[0].task.id, consequence, failed[0].error)
        if not self._has_warned_of_reward and (lost := next((e for e in episodes if e.failed_rewards), None)):
            self._has_warned_of_reward = True
            message = (
                "The environment's reward on task %s was NaN or infinite, or its tool failed. It counts at its worst."
            )
            log.warning(message, lost.task.id)
        self._check_for_reward(episodes)

    def _check_for_reward(self, episodes: Sequence[Episode]) -> None:
        """Warn if the first episodes that depend on the environment's reward all lack one. It may only be rare."""
        judged = [e for e in episodes if not e.error and e.task.reward_key in self._envs.only_reward_for]
        if judged and not self._has_checked_for_reward:
            self._has_checked_for_reward = True
            if all(episode.reward is None and not episode.failed_rewards for episode in judged):
                log.warning(
                    "The environment has given no reward in %s, and the recipe has no other, so the score is 0. Unless "
                    "rewards are only rare, give one with Reply(..., reward=...), or set the recipe's reward.",
                    plural(len(judged), "episode"),
                )


class AgentLoop(EpisodeRunner):
    """trimtab's own loop, in which the model takes turns with tools, servers or the user's `Env`."""

    async def run_episode(self, sampler: Sampler, task: Task, params: SamplingParams, key: tuple[int, ...]) -> Episode:
        async with self._concurrency:
            state = _EpisodeState(task, key, self._envs.has_env_reward)
            env = self._envs.open(task)
            try:
                try:
                    await self._run_turns(state, env, sampler, params)
                finally:
                    sampler.end_episode(key)
                final_reward = await env.call(partial(EpisodeEnv.evaluate, answer=state.final_answer))
                if final_reward is None or math.isfinite(final_reward):
                    state.final_reward = final_reward
                else:
                    state.reward_failed = True
                return replace(state.to_episode(), environment=await env.call(EpisodeEnv.instance))
            except EpisodeError as error:
                message = self._envs.secrets.hide(str(error))
                return state.to_episode(message, is_unscored=isinstance(error, ServerUnavailableError))
            except RowError as error:
                return state.to_episode(f"The episode cannot be shown to the model: {error}")
            finally:
                await env.close()

    async def _run_turns(self, state: _EpisodeState, env: EnvProxy, sampler: Sampler, params: SamplingParams) -> None:
        first_prompt, tools = await env.call(partial(EpisodeEnv.reset, task=state.task))
        forces_calls = self._settings.tool_choice == "required"
        if forces_calls and not tools:
            raise EpisodeError("env.tool_choice is required, and the episode has no tool. Give it one, or set auto.")
        self._check_row(state.task, first_prompt, tools)
        tokenizer = self._tokenizer.for_row(state.task.template_args)
        buffer = state.buffer = MultiTurnBuffer(tokenizer, first_prompt, tools, forces_calls=forces_calls)
        for turn in range(self._settings.max_turns):
            prompt = buffer.next_prompt()
            tokens_left = self._max_tokens - len(prompt.ids)
            if tokens_left < 1:
                if turn == 0:
                    raise EpisodeError(
                        f"The first prompt has {len(prompt.ids):,} tokens with its tools, and an episode may have "
                        f"{self._max_tokens:,}. Raise env.max_tokens, if the model's context allows, or shorten it."
                    )
                state.out_of_tokens = True
                return
            if turn == 0:
                state.first_prompt = prompt
            request = GenerationRequest(
                prompt.ids,
                replace(params, max_new_tokens=min(params.max_new_tokens, tokens_left)),
                rng_key=(*state.key, turn),
                images=prompt.images,
                episode=state.key if self._settings.max_turns > 1 else None,
                episode_tokens=self._max_tokens,
            )
            completion = await sampler.generate(request)
            message, parse_error = buffer.add_completion(prompt, completion, params.stop)
            state.completions.append(completion)
            state.turns.append(Turn(len(buffer.messages) - 1, len(completion.ids)))
            state.text = buffer.last_text

            result = await env.call(partial(EpisodeEnv.step, message=message, parse_error=parse_error))
            state.turns[-1] = replace(state.turns[-1], reward=result.reward)
            state.tool_errors += result.tool_errors
            state.reward_failed |= result.reward_failed
            buffer.messages += result.messages
            if result.done:
                return
        state.out_of_turns = True

    def _check_row(self, task: Task, prompt: Prompt, tools: Sequence[Any]) -> None:
        """Refuse a row whose prompt or tools cannot be used in an environment."""
        if prompt is task.prompt and isinstance(prompt, str) and self._tokenizer.is_formatted(prompt):
            raise EpisodeError("The prompt is already in the model's chat format. With env, write it as messages.")
        available = {tool["function"]["name"] for tool in tools}
        if missing := [name for tool in task.tools or () if (name := tool["function"]["name"]) not in available]:
            raise EpisodeError(
                f"The row lists the tool {missing[0]}, which the environment lacks. "
                "Add it to env.tools, or set data.ignore: [tools]."
            )

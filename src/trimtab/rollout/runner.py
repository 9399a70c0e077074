"""Playing tasks: sample, then score."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from trimtab.core.errors import InputError
from trimtab.core.event_loop import EventLoop
from trimtab.core.protocols import Placement, Sampler
from trimtab.core.records import Decoding, Episode, Metrics, Request, Task
from trimtab.core.text import plural
from trimtab.data.readers.base import RowError
from trimtab.rewards.final_answer import closes_reasoning, ends_in_reasoning
from trimtab.rewards.scorer import Scorer
from trimtab.rewards.worst import ScoreRanges
from trimtab.rollout.agent_loop import Actor
from trimtab.tokenization.chat_tokenizer import Codec

log = logging.getLogger(__name__)

_TAG_TOKENS = 24
"""Enough of a prompt's end to hold a tag that opens reasoning, even if each character is a token."""


@dataclass(frozen=True)
class Rollouts:
    placement: Placement
    codec: Codec
    scorer: Scorer
    actor: Actor | None
    """None if a task is one prompt and one answer."""
    loop: EventLoop
    context: int | None
    seed: int
    steps: int

    def play(
        self, tasks: Mapping[int, Task], group_size: int, decoding: Decoding, *, stream: int, steps_done: int
    ) -> tuple[list[list[Episode]], Metrics]:
        """A group for each task. Draws depend on the seed, `stream` and the task's key in `tasks`."""

        async def sample(sampler: Sampler) -> list[Episode]:
            keys = [(self.seed, stream, slot, member) for slot in tasks for member in range(group_size)]
            episode = self.actor.episode if self.actor else self._one_turn
            return await asyncio.gather(*(episode(sampler, tasks[key[2]], decoding, key) for key in keys))

        start = time.perf_counter()
        with self.placement.sampling() as sampler:
            episodes = self.loop.run(sample(sampler))
        sampled = time.perf_counter()
        if self.actor:
            self.actor.review(episodes)
        groups = [episodes[first : first + group_size] for first in range(0, len(episodes), group_size)]
        groups, errors = self.loop.run(self.scorer.score(groups, steps_done, self.steps))
        if self.actor:
            groups = [list(map(self.actor.without_secrets, group)) for group in groups]
        times = {"seconds/sample": sampled - start, "seconds/reward": time.perf_counter() - sampled}
        return groups, {"reward_errors": errors} | times

    def as_one_step(self, parts: Iterable[list[list[Episode]]]) -> Iterator[list[list[Episode]]]:
        """Pass on the parts of an evaluation, with each failed reward at its worst over all of them.

        From the first failure on, parts wait for the last one, without the inputs that only learning needs.
        """
        ranges = ScoreRanges()
        waiting: list[list[list[Episode]]] = []
        for groups in parts:
            ranges.observe(episode for group in groups for episode in group)
            if waiting or any(episode.failed_rewards for group in groups for episode in group):
                waiting.append([[replace(e, images=(), sequences=None) for e in group] for group in groups])
            else:
                yield groups
        if failed := sum(bool(e.failed_rewards) for groups in waiting for group in groups for e in group):
            log.warning("A reward failed on %s, and counts at its worst there.", plural(failed, "held-out completion"))
        for groups in waiting:
            yield [self.scorer.with_worst(group, ranges) for group in groups]

    async def _one_turn(self, sampler: Sampler, task: Task, decoding: Decoding, key: tuple[int, ...]) -> Episode:
        try:
            tokens = self.codec.for_row(task.template_args).prompt(task.prompt, task.tools)
        except RowError as error:
            raise InputError(f"Task {task.id}: {error}") from None
        ids = tokens.ids
        if self.context is not None:
            if len(ids) >= self.context:
                raise InputError(f"Task {task.id} fills the model's context. Set data.max_prompt_tokens lower.")
            decoding = replace(decoding, max_new_tokens=min(decoding.max_new_tokens, self.context - len(ids)))
        completion = await sampler.generate(Request(ids, decoding, (*key, 0), tokens.images))
        text = self.codec.completion_text(completion.ids, decoding.stop)
        messages = [*self.codec.messages(task.prompt), {"role": "assistant", "content": text}]
        is_all_reasoning = ends_in_reasoning(self.codec.decode(ids[-_TAG_TOKENS:].tolist())) and not closes_reasoning(
            self.codec.decode(completion.ids.tolist())
        )
        return Episode(task, messages, text, ids, completion, images=tokens.images, is_all_reasoning=is_all_reasoning)

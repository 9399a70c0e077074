"""Playing tasks: sample, then score."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from trimtab.core.errors import InputError
from trimtab.core.event_loop import EventLoop
from trimtab.core.protocols import Placement, Sampler
from trimtab.core.records import Decoding, Episode, Metrics, Request, Task
from trimtab.data.table import RowError
from trimtab.models.codec import Codec
from trimtab.rewards.scorer import Scorer
from trimtab.rollout.acting import Actor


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
        return Episode(task, messages, text, ids, completion, images=tokens.images)

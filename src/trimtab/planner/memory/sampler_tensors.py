"""A sampler's tensors on one of its devices."""

from dataclasses import dataclass, replace

from trimtab.core.settings import ParallelDims, SamplerSettings
from trimtab.planner.memory import vllm
from trimtab.planner.memory.learner_tensors import Model, added
from trimtab.planner.trace import queries as q
from trimtab.planner.workload import Draws
from trimtab.sampler.cache_shape import initial_capacity, max_padded_batch_size


@dataclass(frozen=True)
class HeldSampler:
    policy: Model
    layout: ParallelDims
    is_vllm: bool
    image_tokens: int

    @property
    def has_own_weights(self) -> bool:
        return self.is_vllm or self.layout.sampler_devices > 0 or not self.layout.is_replicated

    @property
    def weight_bytes(self) -> int:
        return self.policy.stats.weight_bytes * self.has_own_weights // self.layout.sampler_parallel

    @property
    def parked_bytes(self) -> int:
        """Asleep, it keeps its frozen weights in the host's memory."""
        sleeps = self.has_own_weights and not self.layout.sampler_devices
        return self.policy.stats.frozen_bytes * sleeps // self.layout.sampler_parallel

    def in_use(self, draws: Draws, settings: SamplerSettings) -> tuple[int, int]:
        """The rows that would run at once at their longest, and the tokens of their cache."""
        if self.is_vllm:
            return vllm.extent(draws, settings.parallel_episodes, settings.cache_tokens)
        if self.policy.stats.capabilities.kv_cache:
            extent = initial_capacity(draws.extent, draws.group_size, settings.parallel_episodes, settings.cache_tokens)
            # For episodes the cache grows as they do, up to its limit.
            return extent.sequences, max(extent.tokens, (settings.cache_tokens or 0) * bool(draws.turns))
        longest = draws.prompt + draws.new
        rows = min(
            draws.extent.sequences, max_padded_batch_size(longest, settings.parallel_episodes, settings.cache_tokens)
        )
        return rows, rows * longest

    def awake(self, draws: Draws, settings: SamplerSettings) -> q.Usage:
        facts, (rows, tokens), budget = self.policy.stats, self.in_use(draws, settings), settings.micro_batch_tokens
        if self.is_vllm:
            size, rows = self.layout.sampler_parallel, settings.parallel_episodes
            return vllm.usage(facts, size, rows=rows, cache_tokens=tokens, prefill_tokens=budget)
        shape = draws.prompt, draws.new, min(draws.groups, rows), draws.group_size, draws.sorts
        question = q.Sampling(*shape, rows, tokens, budget)
        usage = self._of_episodes(question, draws, settings) if draws.turns else self.policy.sampling(question)
        if self.image_tokens:
            vision_encoder = self.policy.seeing(q.Seeing(self.image_tokens, backward=False, checkpointing=False))
            usage = usage | {"activations": max(usage["activations"], vision_encoder.peak)}
        return dict(added(usage, {"weights": self.weight_bytes + facts.copy_bytes * settings.sampling_copy}))

    def _of_episodes(self, question: q.Sampling, draws: Draws, settings: SamplerSettings) -> q.Usage:
        """The fuller of two moments: the longest episodes being read anew, and all episodes drawing at once."""
        facts, tokens, turn = self.policy.stats, question.most_tokens or 0, min(draws.turn_tokens, draws.new)
        history, rows = draws.prompt + draws.new - turn, min(settings.parallel_episodes, draws.extent.sequences)
        if not facts.capabilities.kv_cache:
            return self.policy.sampling(replace(question, prompt=history, new=turn, groups=rows, group_size=1))
        reread = max(1, min(tokens, question.prefill_tokens) // history)
        moments = (
            replace(question, prompt=history, new=1, groups=reread, group_size=1, most_rows=reread, most_tokens=None),
            replace(question, prompt=2, new=max(1, tokens // rows - 1), groups=rows, group_size=1, most_rows=rows),
        )
        activations = max(self.policy.sampling(moment)["activations"] for moment in moments)
        # The cache grows a layer at a time, and that layer is held twice.
        return {
            "cache": tokens * facts.cache_bytes,
            "activations": activations + tokens * facts.cache_bytes // facts.layers,
        }

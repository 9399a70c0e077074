"""Sampling with shared prefixes and continuous batching."""

from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trimtab.core.records import Plan
from trimtab.models.architecture import cache_shape
from trimtab.models.output_layer import OutputLayer
from trimtab.models.policy import Policy, decoder_of, run_decoder
from trimtab.models.tree import cheapest_cuts, pack
from trimtab.sampler import packed_weights
from trimtab.sampler.draw import draw
from trimtab.sampler.generation import Generation
from trimtab.sampler.graphs import Graphs
from trimtab.sampler.kv_cache import DecodeLayout, Extent, KVCache, PrefillLayout, move
from trimtab.sampler.scheduler import Prefix, Scheduler


class FastEngine:
    def __init__(self, policy: Policy, plan: Plan, *, graphs: bool) -> None:
        self._policy, self._plan, self._use_graphs = policy, plan, graphs
        self._weights: _Weights | None = None
        self._wave: _Wave | None = None

    def refresh(self) -> None:
        self.release()
        assert self._policy.output_layer is not None
        decoder, output = decoder_of(self._policy.model), self._policy.output_layer
        if packed_weights.is_worthwhile(self._policy.model):
            rows = self._plan.parallel_episodes
            decoder = packed_weights.packed_copy(decoder, rows)
            output = replace(output, head=packed_weights.packed_copy(output.head, rows))
        self._weights = _Weights(decoder, output)

    def release(self) -> None:
        self._weights = self._wave = None

    @torch.inference_mode()
    def step(self, waiting: deque[Generation]) -> list[Generation]:
        assert self._weights is not None, "The sampler is asleep."
        if self._wave is None:
            scheduler = Scheduler(waiting, self._plan.parallel_episodes)
            self._wave = _Wave(self._policy, self._weights, scheduler, graphs=self._use_graphs)
        wave = self._wave
        wave.prefill(wave.scheduler.admit(waiting), self._plan.micro_batch_tokens)
        finished = wave.decode() if wave.scheduler.rows else []
        if not wave.scheduler.rows and not (finished and waiting):
            self._wave = None
        return finished


@dataclass(frozen=True)
class _Weights:
    decoder: nn.Module
    output: OutputLayer


class _Wave:
    """The work done in one cache, from an idle engine to an idle engine."""

    def __init__(self, policy: Policy, weights: _Weights, scheduler: Scheduler, *, graphs: bool) -> None:
        self.scheduler, self._weights, self._device = scheduler, weights, policy.device
        shape = cache_shape(policy.model.config.get_text_config())
        self._cache = KVCache(shape, scheduler.capacity, policy.model.dtype, self._device)
        self._graphs = Graphs(scheduler.capacity, self._device) if graphs else None

    def prefill(self, new: list[Prefix], budget: int) -> None:
        """Prompts that begin alike, as with a system prompt or worked examples, share that part too."""
        new = [prefix for prefix in new if len(prefix.ids)]
        for part in cheapest_cuts([prefix.ids for prefix in new], budget):
            tree = pack([new[i].ids for i in part])
            ids, positions = (torch.from_numpy(array).to(self._device) for array in (tree.ids, tree.positions))
            layout = PrefillLayout(tree, [new[i].slot for i in part], self._cache)
            run_decoder(self._weights.decoder, ids, positions, layout)

    def decode(self) -> list[Generation]:
        rows, extent = list(self.scheduler.rows), self.scheduler.extent()
        if self._graphs:
            extent = self._graphs.round_up(extent)
        inputs = torch.from_numpy(self.scheduler.inputs(extent))
        uniforms = torch.tensor([row.uniform for row in rows] + [0.0] * (extent.rows - len(rows)), dtype=torch.float64)
        if self._graphs:
            drawn = self._graphs.run(self._forward, extent, inputs, uniforms)
        else:
            drawn = self._forward(extent, inputs.to(self._device), uniforms)
        for generation, outcome in zip(rows, drawn.tolist(), strict=False):
            generation.add(*outcome)
        for store, source, target, tokens in self.scheduler.retire():
            move(getattr(self._cache, store), source, target, tokens)
        return [generation for generation in rows if generation.finish_reason]

    def _forward(self, extent: Extent, inputs: Tensor, uniforms: Tensor) -> Tensor:
        tokens, prefix_lengths, ages, seats = inputs[: 4 * extent.rows].view(4, -1)
        layout = DecodeLayout(self._cache, extent, prefix_lengths, ages, seats, inputs[4 * extent.rows :])
        hidden = run_decoder(self._weights.decoder, tokens, prefix_lengths + ages, layout)
        return draw(self._weights.output.logits(hidden), uniforms, self.scheduler.decoding)

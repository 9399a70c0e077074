"""Sampling with shared prefixes and continuous batching."""

from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from trimtab.core.records import Knobs
from trimtab.models.architecture import cache_shape
from trimtab.models.output_layer import OutputLayer
from trimtab.models.policy import Policy, decoder_of, run_decoder
from trimtab.models.tree import cheapest_cuts, pack
from trimtab.sampler import packed_weights
from trimtab.sampler.draw import draw
from trimtab.sampler.extent import Extent
from trimtab.sampler.generation import Generation
from trimtab.sampler.graphs import Graphs
from trimtab.sampler.kv_cache import DecodeLayout, KVCache, PrefillLayout, move
from trimtab.sampler.scheduler import Prefix, Scheduler


class FastEngine:
    def __init__(self, policy: Policy, knobs: Knobs, *, graphs: bool) -> None:
        self._policy, self._knobs, self._use_graphs = policy, knobs, graphs
        self._weights: Weights | None = None
        self._wave: Wave | None = None

    def refresh(self) -> None:
        self.release()
        assert self._policy.output_layer is not None
        decoder, output = decoder_of(self._policy.model), self._policy.output_layer
        if self._knobs.sampling_copy and packed_weights.is_possible(self._policy.model):
            rows = self._knobs.parallel_episodes
            decoder = packed_weights.packed_copy(decoder, rows)
            output = replace(output, head=packed_weights.packed_copy(output.head, rows))
        self._weights = Weights(decoder, output)

    def release(self) -> None:
        self._weights = self._wave = None

    @torch.inference_mode()
    def step(self, waiting: deque[Generation]) -> list[Generation]:
        assert self._weights is not None, "The sampler is asleep."
        if self._wave is None:
            scheduler = Scheduler(waiting, self._knobs.parallel_episodes, self._knobs.cache_tokens)
            self._wave = Wave(self._policy, self._weights, scheduler, graphs=self._use_graphs)
        wave = self._wave
        wave.prefill(wave.scheduler.admit(waiting), self._knobs.micro_batch_tokens)
        finished = wave.decode() if wave.scheduler.rows else []
        if not wave.scheduler.rows and not (finished and waiting):
            self._wave = None
        return finished


@dataclass(frozen=True)
class Weights:
    decoder: nn.Module
    output: OutputLayer


class Wave:
    """The work done in one cache, from an idle engine to an idle engine."""

    def __init__(self, policy: Policy, weights: Weights, scheduler: Scheduler, *, graphs: bool) -> None:
        self.scheduler, self._weights = scheduler, weights
        self._device, self._kernels = policy.device, policy.kernels
        shape = cache_shape(policy.model.config.get_text_config())
        self.cache = KVCache(shape, scheduler.capacity, policy.model.dtype, self._device)
        self._graphs = Graphs(scheduler.capacity, self._device) if graphs else None

    def prefill(self, new: list[Prefix], budget: int) -> None:
        """Prompts that begin alike, as with a system prompt or worked examples, share that part too."""
        new = [prefix for prefix in new if len(prefix.ids)]
        for part in cheapest_cuts([prefix.ids for prefix in new], budget):
            tree = pack([new[i].ids for i in part])
            ids, positions = (torch.from_numpy(array).to(self._device) for array in (tree.ids, tree.positions))
            layout = PrefillLayout(tree, [new[i].slot for i in part], self.cache, self._kernels)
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
            move(getattr(self.cache, store), source, target, tokens)
        return [generation for generation in rows if generation.finish_reason]

    def _forward(self, extent: Extent, inputs: Tensor, uniforms: Tensor) -> Tensor:
        tokens, prefix_lengths, ages, seats = inputs[: 4 * extent.rows].view(4, -1)
        layout = DecodeLayout(self.cache, extent, prefix_lengths, ages, seats, inputs[4 * extent.rows :])
        hidden = run_decoder(self._weights.decoder, tokens, prefix_lengths + ages, layout)
        return draw(self._weights.output.logits(hidden), uniforms, self.scheduler.decoding)

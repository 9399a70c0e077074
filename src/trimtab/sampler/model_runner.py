"""The work done in one cache, from an idle engine to an idle engine."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import ModelInput, SamplingParams
from trimtab.cpu_kernels.attention import supports_attention
from trimtab.hardware.devices import dtype_name
from trimtab.models.attention import AttentionBackend
from trimtab.models.lm_head import LMHead
from trimtab.models.packing import (
    PackedSequence,
    concatenate_packed,
    image_lookahead,
    pack_sequences,
    position_offset,
    split_by_token_budget,
    to_packed,
)
from trimtab.models.policy import Policy, run_decoder, run_packed
from trimtab.models.spec import kv_cache_dims
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.cuda_graphs import CudaGraphRunner
from trimtab.sampler.kv_cache import (
    CompiledDecodeAttention,
    DecodeAttention,
    KVCache,
    PrefillAttention,
    ResumeAttention,
)
from trimtab.sampler.sampling import sample_tokens, uniforms_for
from trimtab.sampler.scheduler import Admission, Scheduler
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot, SequenceSlot


@dataclass(frozen=True)
class SamplingModel:
    decoder: nn.Module
    output: LMHead


class ModelRunner:
    def __init__(self, policy: Policy, weights: SamplingModel, scheduler: Scheduler, *, graphs: bool) -> None:
        self.scheduler, self._policy, self._weights = scheduler, policy, weights
        self._device, self._rules = policy.device, policy.image_rules
        self._dtype = dtype_name(policy.model.dtype)
        config = policy.model.config.get_text_config()
        shape = kv_cache_dims(config)
        self.cache = KVCache(shape, scheduler.capacity, policy.model.dtype, self._device)
        one_query = self.cache.rows[0].new_empty(1, config.num_attention_heads, shape[2])
        is_capped = getattr(config, "attn_logit_softcapping", None) is not None
        self._compiled = policy.kernels.use_cpu_kernels and supports_attention(one_query) and not (is_capped or graphs)
        self._use_graphs = graphs
        self._graphs: tuple[CacheShape, SamplingParams, CudaGraphRunner] | None = None

    def prefill(self, admitted: Admission, budget: int) -> None:
        self._rearrange()
        for line in admitted.lines:
            line.shift = position_offset(line.generation.request.images, self._rules)
        self._begin([prefix for prefix in admitted.prefixes if len(prefix)], budget)
        part: list[tuple[SequenceSlot, int]] = []
        for line, held in admitted.resumed:
            if _unheld(line, held):
                if part and sum(_unheld(*other) for other in part) + _unheld(line, held) > budget:
                    self._resume(part)
                    part = []
                part.append((line, held))
        if part:
            self._resume(part)

    def decode(self) -> list[SequenceState]:
        slots, graphs = self.scheduler.slots, self._current_graphs()
        rows, extent = self.scheduler.running, graphs.round_up(slots.extent()) if graphs else slots.extent()
        inputs = torch.from_numpy(slots.inputs(extent))
        uniforms = torch.tensor(
            [row.uniform for row in rows] + [0.0] * (extent.sequences - len(rows)), dtype=torch.float64
        )
        uniforms = uniforms_for(self._device, uniforms)
        if graphs:
            drawn = graphs.run(self._run_decode, extent, inputs, uniforms)
        else:
            drawn = self._run_decode(extent, inputs.to(self._device), uniforms)
        for generation, outcome in zip(rows, drawn.tolist(), strict=False):
            generation.append_token(*outcome, dtype=self._dtype)
        self.scheduler.retire()
        return [generation for generation in rows if generation.finish_reason]

    def _rearrange(self) -> None:
        changes = self.scheduler.slots.changes
        for change in changes:
            change(self.cache)
        changes.clear()

    def _current_graphs(self) -> CudaGraphRunner | None:
        """A graph holds the cache's addresses and the way of drawing."""
        capacity, sampling_params = self.scheduler.capacity, self.scheduler.sampling_params
        if self._use_graphs and not (
            self._graphs and self._graphs[0] is capacity and self._graphs[1] == sampling_params
        ):
            self._graphs = capacity, sampling_params, CudaGraphRunner(capacity, self._device)
        return self._graphs[2] if self._graphs else None

    def _begin(self, new: list[PrefixSlot], budget: int) -> None:
        """Prompts that begin alike, as with a system prompt or worked examples, share that part too."""
        rows = [to_packed(prefix.tokens, self._rules) for prefix in new]
        for part in split_by_token_budget([row.ids for row in rows], budget):
            tree, row = pack_sequences([rows[i] for i in part])
            slots, ahead = [new[i].slot for i in part], image_lookahead(row, self._rules)
            self._run_prefill(row, PrefillAttention(tree, slots, self.cache, self._policy.kernels, ahead))

    def _resume(self, resumed: list[tuple[SequenceSlot, int]]) -> None:
        rows, spans = [], []
        for line, held in resumed:
            request, prefix = line.generation.request, line.prefix
            whole = to_packed(ModelInput(request.prompt, request.images), self._rules)
            rows.append(whole.take(np.arange(held, len(whole) - 1)))
            slot = self.scheduler.slots.lines.index(line)
            spans.append((prefix.slot, len(prefix), slot, held - len(prefix), line.age))
        row = concatenate_packed(rows)
        self._run_prefill(
            row, ResumeAttention(spans, self.cache, self._policy.kernels, image_lookahead(row, self._rules))
        )

    def _run_prefill(self, row: PackedSequence, layout: AttentionBackend) -> None:
        run_packed(self._weights.decoder, self._policy.vision_encoder, row, layout, self._device)

    def _run_decode(self, extent: CacheShape, inputs: Tensor, uniforms: Tensor) -> Tensor:
        tokens, prefix_lengths, ages, seats, shifts = inputs[: 5 * extent.sequences].view(5, -1)
        rows = self.cache, extent, prefix_lengths, ages, seats
        layout = (
            CompiledDecodeAttention(*rows) if self._compiled else DecodeAttention(*rows, inputs[5 * extent.sequences :])
        )
        hidden = run_decoder(self._weights.decoder, prefix_lengths + ages + shifts, layout, input_ids=tokens)
        return sample_tokens(
            self._weights.output.logits(hidden), uniforms, self.scheduler.sampling_params, compiled=self._compiled
        )


def _unheld(line: SequenceSlot, held: int) -> int:
    return len(line.generation.keys) - 1 - held

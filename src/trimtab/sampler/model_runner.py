"""Allocates the KV cache, and runs the model's prefill and decode steps over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import ModelInput
from trimtab.cpu_kernels.attention import supports_attention
from trimtab.hardware.devices import dtype_name
from trimtab.models import packing
from trimtab.models.attention import AttentionBackend
from trimtab.models.lm_head import LMHead
from trimtab.models.policy import Policy, run_decoder, run_packed
from trimtab.sampler import kv_cache
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.cuda_graphs import CudaGraphRunner
from trimtab.sampler.sampling import sample_tokens, uniforms_for
from trimtab.sampler.scheduler import Admission, Scheduler
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot, SequenceSlot
from trimtab.sampler.state_cache import DecodeRecurrence, PrefillRecurrence


@dataclass(frozen=True)
class SamplingModel:
    """The modules that the sampler runs: the policy's own, or their sampling copy."""

    decoder: nn.Module
    lm_head: LMHead


class ModelRunner:
    """Runs prefill and decode steps for the scheduler's sequences over one KV cache, until the engine is idle."""

    def __init__(self, policy: Policy, model: SamplingModel, scheduler: Scheduler, *, graphs: bool) -> None:
        self._policy, self._model, self.scheduler = policy, model, scheduler
        self._device, self._dtype = policy.device, dtype_name(policy.model.dtype)
        config = policy.model.config.get_text_config()
        layout, dtype = policy.cache_layout, policy.model.dtype
        self.cache = kv_cache.KVCache(layout, scheduler.capacity, dtype, self._device)
        head_dim = max((kv.head_dim for kv in layout.kv.values()), default=1)
        example_query = torch.empty(1, config.num_attention_heads, head_dim, dtype=dtype, device=self._device)
        has_softcap = getattr(config, "attn_logit_softcapping", None) is not None
        is_latent = any(kv.tensors == 1 for kv in layout.kv.values())
        is_supported = supports_attention(example_query) and not (has_softcap or is_latent or graphs)
        self._use_cpu_kernels = policy.kernels.use_cpu_kernels and is_supported
        self._use_graphs = graphs
        self._graph_runner: CudaGraphRunner | None = None

    def prefill(self, admission: Admission, max_tokens: int) -> None:
        """Fill the KV cache for the sequences that were just admitted, in passes of at most `max_tokens`."""
        if self._policy.routing:  # A learner that shares the policy may have left its last micro-batch's.
            self._policy.routing.replayed = None
        for operation in self.scheduler.slots.pending_cache_ops:
            operation(self.cache)
        self.scheduler.slots.pending_cache_ops.clear()
        for slot in admission.slots:
            slot.position_offset = packing.position_offset(slot.sequence.request.images, self._policy.image_rules)
        self._prefill_prompts([prefix for prefix in admission.prefixes if len(prefix)], max_tokens)
        if self.cache.states:
            self._start_states(admission)
        batch: list[tuple[SequenceSlot, int]] = []
        batch_tokens = 0
        for slot, num_reused in admission.resumed:
            if num_new := slot.sequence.num_prefill_tokens - num_reused:
                if batch and batch_tokens + num_new > max_tokens:
                    self._prefill_resumed(batch)
                    batch, batch_tokens = [], 0
                batch.append((slot, num_reused))
                batch_tokens += num_new
        if batch:
            self._prefill_resumed(batch)

    def decode(self) -> list[SequenceState]:
        """Sample one token for each running sequence, and return the sequences that have finished."""
        running, slots = self.scheduler.running, self.scheduler.slots
        graphs = self._current_graph_runner()
        shape = graphs.round_up(slots.running_shape()) if graphs else slots.running_shape()
        inputs = torch.from_numpy(slots.decode_inputs(shape))
        padded_uniforms = [sequence.uniform for sequence in running] + [0.0] * (shape.sequences - len(running))
        uniforms = uniforms_for(self._device, torch.tensor(padded_uniforms, dtype=torch.float64))
        if graphs:
            outputs = graphs.run(self._run_decode, shape, inputs, uniforms)
        else:
            with self._recording_experts(running):
                outputs = self._run_decode(shape, inputs.to(self._device), uniforms)
        for sequence, sampled in zip(running, outputs.tolist(), strict=False):
            sequence.append_token(*sampled, dtype=self._dtype)
        self.scheduler.retire_finished()
        return [sequence for sequence in running if sequence.finish_reason]

    @contextmanager
    def _recording_experts(self, running: list[SequenceState]) -> Iterator[None]:
        """Give each sequence the experts that the decode step in the block chose, if the learner will replay them."""
        routing = self._policy.routing
        if not (routing and routing.replays):
            yield
            return
        with routing.recording() as choices:
            yield
        if choices:
            by_sequence = torch.stack(choices, dim=1).to("cpu", torch.int16).numpy()
            for sequence, experts in zip(running, by_sequence, strict=True):
                sequence.experts.append(experts)

    def _prefill_prompts(self, prefixes: list[PrefixSlot], max_tokens: int) -> None:
        """Prefill new prompts as prefix trees, so that a common start such as a system prompt is computed once."""
        rules = self._policy.image_rules
        prompts = [packing.to_packed(prefix.tokens, rules) for prefix in prefixes]
        for batch in packing.split_by_token_budget([prompt.ids for prompt in prompts], max_tokens):
            tree, packed = packing.pack_sequences([prompts[i] for i in batch])
            slots = [prefixes[i].index for i in batch]
            lookahead = packing.image_lookahead(packed, rules)
            attention = kv_cache.PrefillAttention(tree, slots, self.cache, self._policy.kernels, lookahead)
            recurrence = None
            if self.cache.states:
                recurrence = PrefillRecurrence.of_prompts(tree, slots, self.cache.states)
            self._run_prefill(packed, attention, recurrence)

    def _start_states(self, admission: Admission) -> None:
        """Copy its prompt's recurrent state to each sequence that is new, or that reuses only its first prompt."""
        continuing = {slot for slot, num_reused in admission.resumed if num_reused > len(slot.prefix)}
        if starting := [slot for slot in admission.slots if slot not in continuing]:
            self.cache.states.start_sequences(
                [self.scheduler.slots.sequences.index(slot) for slot in starting],
                [slot.prefix.index for slot in starting],
                empty=[prefix.index for prefix in admission.prefixes if not len(prefix)],
            )

    def _prefill_resumed(self, batch: list[tuple[SequenceSlot, int]]) -> None:
        """Prefill what each episode's prompt has gained since its last turn."""
        rules = self._policy.image_rules
        new_tokens, spans = [], []
        for slot, num_reused in batch:
            request, prefix = slot.sequence.request, slot.prefix
            prompt = packing.to_packed(ModelInput(request.prompt, request.images), rules)
            new_tokens.append(prompt.take(np.arange(num_reused, len(prompt) - 1)))
            index = self.scheduler.slots.sequences.index(slot)
            start, end = num_reused - len(prefix), slot.num_cached_tokens
            spans.append(kv_cache.ResumeSpan(prefix.index, len(prefix), index, start, end))
        packed = packing.concatenate_packed(new_tokens)
        lookahead = packing.image_lookahead(packed, rules)
        attention = kv_cache.ResumeAttention(spans, self.cache, self._policy.kernels, lookahead)
        recurrence = None
        if self.cache.states:
            lengths, slots = [len(tokens) for tokens in new_tokens], [span.slot for span in spans]
            recurrence = PrefillRecurrence.of_turns(lengths, slots, self.cache.states)
        self._run_prefill(packed, attention, recurrence)

    def _run_prefill(
        self, packed: packing.PackedSequence, attention: AttentionBackend, recurrence: PrefillRecurrence | None
    ) -> None:
        run_packed(self._model.decoder, self._policy.vision_encoder, packed, attention, recurrence, self._device)

    def _run_decode(self, shape: CacheShape, flat_inputs: Tensor, uniforms: Tensor) -> Tensor:
        """Run the part of a decode step that a CUDA graph captures, and return the result of `sample_tokens`."""
        inputs, states = kv_cache.DecodeInputs.unflatten(flat_inputs, shape.sequences), self.cache.states
        backend = kv_cache.CompiledDecodeAttention if self._use_cpu_kernels else kv_cache.DecodeAttention
        attention = backend(self.cache, shape, inputs)
        recurrence = DecodeRecurrence(states, shape.sequences, inputs.num_running) if states else None
        ids = self._policy.image_rules.pad_placeholders(inputs.tokens)
        hidden = run_decoder(self._model.decoder, inputs.positions(), attention, recurrence, input_ids=ids)
        params = self.scheduler.sampling_params
        return sample_tokens(self._model.lm_head.logits(hidden), uniforms, params, compiled=self._use_cpu_kernels)

    def _current_graph_runner(self) -> CudaGraphRunner | None:
        capacity, params = self.scheduler.capacity, self.scheduler.sampling_params
        if self._use_graphs and not (self._graph_runner and self._graph_runner.is_valid_for(capacity, params)):
            self._graph_runner = CudaGraphRunner(capacity, params, self._device)
        return self._graph_runner

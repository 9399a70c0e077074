"""Allocates the KV cache, and runs the model's prefill and decode steps over it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trimtab.core.records import ExpertChoices, ModelInput, SamplingParams
from trimtab.cpu_kernels.attention import supports_attention
from trimtab.gpu_kernels.logits import sample_with_triton
from trimtab.hardware.devices import dtype_name
from trimtab.models import packing
from trimtab.models.attention import AttentionBackend
from trimtab.models.lm_head import LMHead
from trimtab.models.policy import Policy, run_decoder, run_packed
from trimtab.sampler import kv_cache
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.cuda_graphs import CudaGraphRunner, round_up_shape
from trimtab.sampler.sampling import sample_mixed, sample_tokens, uniforms_for
from trimtab.sampler.scheduler import Admission, BaseScheduler
from trimtab.sampler.sequence import SequenceState
from trimtab.sampler.slot_manager import PrefixSlot, SequenceSlot
from trimtab.sampler.state_cache import DecodeRecurrence, PrefillRecurrence, TritonDecodeRecurrence


@dataclass(frozen=True)
class SamplingModel:
    """The modules that the sampler runs: the policy's own, or their sampling copy."""

    decoder: nn.Module
    lm_head: LMHead
    graphs: CudaGraphRunner | None = None
    """The graphs that outlast a KV cache, because they hold only the addresses of these modules' weights."""


class _StepOutput(NamedTuple):
    """What the part of a decode step that a CUDA graph captures leaves on the device."""

    result: Tensor
    """That of `sample_tokens`, or the last hidden states if the sequences need not share their sampling parameters."""
    experts: Tensor | None
    """[batch, layers, top_k]: the experts that a mixture chose, if the learner will replay them."""


class _LaunchedStep:
    """A decode step that the device may still be working on. Its result is copied to the host as soon as it ends."""

    def __init__(self, sequences: list[SequenceState], samples: Tensor, experts: Tensor | None) -> None:
        self.sequences, self.samples = sequences, samples
        self._on_host = samples.to("cpu", non_blocking=samples.is_cuda, copy=True)
        self._experts = None if experts is None else experts.to("cpu", non_blocking=experts.is_cuda, copy=True)
        self._copied = torch.cuda.current_stream().record_event() if samples.is_cuda else None

    def read(self) -> tuple[list[list[float]], ExpertChoices | None]:
        if self._copied:
            self._copied.synchronize()
        # The array is copied, since the sequences would otherwise keep a block of pinned memory for each step.
        return self._on_host.tolist(), None if self._experts is None else self._experts.numpy().copy()


class ModelRunner:
    """Runs prefill and decode steps for the scheduler's sequences over one KV cache, until the engine is idle."""

    def __init__(self, policy: Policy, model: SamplingModel, scheduler: BaseScheduler, *, graphs: bool) -> None:
        self._policy, self._model, self.scheduler = policy, model, scheduler
        self._device, self._dtype = policy.device, dtype_name(policy.model.dtype)
        config = policy.model.config.get_text_config()
        layout, dtype = policy.cache_layout, policy.model.dtype
        self.cache = kv_cache.KVCache(layout, scheduler.capacity, dtype, self._device)
        head_dim = max((kv.head_dim for kv in layout.kv.values()), default=1)
        example_query = torch.empty(1, config.num_attention_heads, head_dim, dtype=dtype, device=self._device)
        is_latent = any(kv.tensors == 1 for kv in layout.kv.values())
        is_supported = supports_attention(example_query) and not (is_latent or graphs)
        self._use_cpu_kernels = policy.kernels.use_cpu_kernels and is_supported
        self._use_graphs = graphs
        self._use_triton = policy.kernels.uses_triton("triton_decoding")
        self._own_graphs: tuple[CacheShape, CudaGraphRunner] | None = None
        self._ahead: _LaunchedStep | None = None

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
        """Read one decode step's tokens, and return the sequences that have finished.

        With graphs the next step is launched first, so that the device does not wait for the host. A sequence that
        turns out to have finished has then taken one step too many, whose token is dropped.
        """
        step = self._ahead or self._launch(None)
        self._ahead = self._launch(step) if self._can_launch_ahead() else None
        finished: list[SequenceState] = []
        samples, experts = step.read()
        for row, sequence in enumerate(step.sequences):
            if not sequence.finish_reason:
                if experts is not None:
                    sequence.experts.append(experts[row])
                sequence.append_token(*samples[row], dtype=self._dtype)
                finished += [sequence] if sequence.finish_reason else []
        self.scheduler.retire_finished()
        return finished

    def _can_launch_ahead(self) -> bool:
        """A step too many must fit in the KV cache, and must not advance a state that a later turn continues from."""
        if not (self._use_graphs and self.scheduler.has_room_for_step()):
            return False
        return all(
            sequence.tokens_left > 0 and not (self.cache.states and sequence.request.episode)
            for sequence in self.scheduler.running
        )

    def _launch(self, previous: _LaunchedStep | None) -> _LaunchedStep:
        """Start a decode step. The sequences of a `previous` step take their tokens from it, on the device."""
        running, slots = self.scheduler.running, self.scheduler.slots
        shape = slots.running_shape()
        if self._use_graphs:
            shape = round_up_shape(shape, self.scheduler.capacity)
        inputs = torch.from_numpy(np.concatenate([self.cache.stores.ravel(), slots.decode_inputs(shape)]))
        padded_uniforms = [sequence.uniform for sequence in running] + [0.0] * (shape.sequences - len(running))
        uniforms = uniforms_for(self._device, torch.tensor(padded_uniforms, dtype=torch.float64))
        if self._use_graphs:
            output, uniforms = self._replay(shape, inputs, uniforms, previous)
        else:
            output = self._run_decode(shape, inputs.to(self._device), uniforms)
        is_sampled = self.scheduler.sampling_params is not None
        samples = output.result if is_sampled else self._sample_each(running, output.result, uniforms)
        for sequence in running:
            sequence.num_in_flight += 1
        return _LaunchedStep(running, samples, output.experts)

    def _sample_each(self, running: list[SequenceState], hidden: Tensor, uniforms: Tensor) -> Tensor:
        """Sample with each sequence's own parameters. This is outside the graph, so new ones need no capture."""
        logits = self._model.lm_head.logits(hidden[: len(running)])
        params = [sequence.request.sampling_params for sequence in running]
        return sample_mixed(logits, uniforms[: len(running)], params, self._sample)

    def _replay(
        self, shape: CacheShape, inputs: Tensor, uniforms: Tensor, previous: _LaunchedStep | None
    ) -> tuple[_StepOutput, Tensor]:
        """Launch `_run_decode` as a graph. Return its result, and the uniforms on the device."""
        graphs, key = self._graphs_for(shape)
        rows = {sequence: row for row, sequence in enumerate(previous.sequences)} if previous else {}
        # The sequences that go on come before any new ones. Their rows in `previous` are sent ahead of the inputs.
        sources = [rows[sequence] for sequence in self.scheduler.running if sequence in rows]
        padded_sources = torch.tensor(sources + [0] * (shape.sequences - len(sources)))
        graph = graphs.load(
            (key, self.scheduler.sampling_params),
            lambda on_device, uniforms: self._run_decode(shape, on_device[shape.sequences :], uniforms),
            torch.cat([padded_sources, inputs]),
            uniforms,
        )
        if previous and sources:
            tokens = graph.inputs[shape.sequences + self.cache.stores.size :][: len(sources)]
            tokens.copy_(previous.samples[:, 0].index_select(0, graph.inputs[: len(sources)]))
        return graph.replay(), graph.uniforms

    def _graphs_for(self, shape: CacheShape) -> tuple[CudaGraphRunner, CacheShape]:
        """Return the graphs to use, and the part of the shape that a graph depends on."""
        key = replace(shape, prefix_tokens=0, sequence_tokens=0) if self._use_triton else shape
        if self._model.graphs and self._use_triton and not self.cache.states:
            return self._model.graphs, key
        capacity = self.scheduler.capacity  # These graphs hold the cache's addresses, which a resize changes.
        if not self._own_graphs or self._own_graphs[0] is not capacity:
            self._own_graphs = capacity, CudaGraphRunner(self._device)
        return self._own_graphs[1], key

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

    def _run_decode(self, shape: CacheShape, flat_inputs: Tensor, uniforms: Tensor) -> _StepOutput:
        """Run the part of a decode step that a CUDA graph captures."""
        stores, flat_inputs = flat_inputs.tensor_split([self.cache.stores.size])
        inputs, states = kv_cache.DecodeInputs.unflatten(flat_inputs, shape.sequences), self.cache.states
        attention: AttentionBackend
        if self._use_triton:
            attention = kv_cache.TritonDecodeAttention(stores, shape, inputs)
        else:
            backend = kv_cache.CompiledDecodeAttention if self._use_cpu_kernels else kv_cache.DecodeAttention
            attention = backend(self.cache, shape, inputs)
        uses_triton = self._policy.kernels.uses_triton("triton_recurrence")
        recurrence_class = TritonDecodeRecurrence if uses_triton else DecodeRecurrence
        recurrence = recurrence_class(states, shape.sequences, inputs.num_running) if states else None
        ids, routing = self._policy.image_rules.pad_placeholders(inputs.tokens), self._policy.routing
        recording: AbstractContextManager[list[Tensor]]
        recording = routing.recording() if routing and routing.replays else nullcontext([])
        with recording as choices:
            hidden = run_decoder(self._model.decoder, inputs.positions(), attention, recurrence, input_ids=ids)
        params = self.scheduler.sampling_params
        return _StepOutput(
            result=self._sample(self._model.lm_head.logits(hidden), uniforms, params) if params else hidden,
            experts=torch.stack(choices, dim=1).to(torch.int16) if choices else None,
        )

    def _sample(self, logits: Tensor, uniforms: Tensor, params: SamplingParams) -> Tensor:
        if self._policy.kernels.uses_triton("triton_sampling"):
            return sample_with_triton(logits, uniforms.to(logits.device), params)
        return sample_tokens(logits, uniforms, params, compiled=self._use_cpu_kernels)

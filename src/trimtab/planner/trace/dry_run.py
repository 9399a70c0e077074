"""The dry run: the real learner, sampler and vision encoder run on fake tensors, and their memory is traced."""

import logging
import math
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, count, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trimtab.core.errors import first_line, require_package
from trimtab.core.patching import replaced_attribute
from trimtab.core.protocols import LossInputs
from trimtab.core.records import NO_LIMIT, GenerationRequest, Ids, Image, Sample, SamplingParams
from trimtab.core.settings import LearnerSettings, ParallelDims
from trimtab.job.job import ModelRole
from trimtab.learner.distributed import DistributedLearner, DistributedTeacher
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher
from trimtab.models import dummy_images
from trimtab.models.cache_layout import kv_shape
from trimtab.models.kernels import KernelConfig
from trimtab.models.loading import make_policy, tuned_skeleton
from trimtab.models.policy import Policy, gradient_checkpointing
from trimtab.models.spec import read_model_spec
from trimtab.models.submodules import get_decoder, unwrap_peft
from trimtab.models.vision_encoder import VisionEncoder
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.sharded_model import parallelize
from trimtab.parallel.validate import check_parallel_dims
from trimtab.planner.trace import queries as q
from trimtab.planner.trace.extrapolate import DepthExtrapolator, Peaks, TracedFunction, peak_in_layers
from trimtab.planner.trace.model_stats import compute_model_stats
from trimtab.planner.trace.tracer import MemoryTracer
from trimtab.sampler.cache_shape import max_padded_batch_size
from trimtab.sampler.model_runner import ModelRunner, SamplingModel
from trimtab.sampler.sampling import sample_tokens
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import SequenceState, StopCriteria

log = logging.getLogger(__name__)


class DryRun:
    """A `MemoryEstimator` that traces each query on a model without weights, or raises `UntraceableError`."""

    def __init__(self, model: ModelRole) -> None:
        if model.optimizer.name == "adamw_8bit":
            require_package("bitsandbytes", "quantized", "optimizer.name: adamw_8bit")
        self._model = model
        self._spec = spec = read_model_spec(model.files, model.trust_remote_code, model.paths_off)
        self._tuned = tuned_skeleton(model.files, spec, model.tuning)
        self.stats = compute_model_stats(spec, self._tuned, model.tuning, model.device)
        lists = (m for m in get_decoder(unwrap_peft(self._tuned)).modules() if isinstance(m, nn.ModuleList))
        layers = next((modules for modules in lists if len(modules) == self.stats.layers), nn.ModuleList())
        kinds = None if spec.capabilities.custom_attention else getattr(spec.text_config, "layer_types", None)
        # If layers read each other's keys and values, none can be left out, and the second one traces them all.
        self._extrapolators = [
            DepthExtrapolator(self._tuned, layers, kinds),
            DepthExtrapolator(self._tuned, layers, list(range(len(layers)))),
        ]

    def learner_memory(self, query: q.LearnerQuery) -> q.LearnerMemory:
        peaks = self._trace(partial(self._run_learner, query), self._extrapolators)
        return q.LearnerMemory(
            resting=dict(peaks["resting"]),
            learn=dict(peak_in_layers(peaks)),
            optimizer=dict(peaks["optimizer"]),
            offloaded_bytes=peaks["offloaded"]["total"],
            offloaded_state=peaks["offloaded"]["state"],
        )

    def sampler_memory(self, query: q.SamplerQuery) -> q.SamplerMemory:
        if self._spec.capabilities.kv_cache:  # The built-in KV cache is allocated for all layers at once.
            peaks = self._trace(partial(self._run_sampler, query), self._extrapolators, shallow=True)
        else:
            peaks = self._trace(partial(self._run_generate, query), self._extrapolators)
        peak = peak_in_layers(peaks)
        return q.SamplerMemory(peak["cache"], peak["activations"])

    def vision_memory(self, query: q.VisionQuery) -> q.VisionMemory:
        image = dummy_images.dummy_image(self._spec.config, query.tokens, "")
        layers = dummy_images.vision_encoder_layers(unwrap_peft(self._tuned))
        peaks = self._trace(partial(_run_vision_encoder, query, image), [DepthExtrapolator(self._tuned, layers)])
        peak = max(usage["activations"] for usage in peaks.values())
        if not self._spec.capabilities.vision_encoder:  # The stock forward encodes all the tiles of an image at once.
            peak *= dummy_images.encoder_passes(image)
        saved = peaks["saved"]["activations"] if query.backward else 0
        embeddings = math.prod(dummy_images.embeddings_shape(self._spec.config, query.tokens)) * self.stats.dtype_bytes
        return q.VisionMemory(peak, saved, image.inputs["pixel_values"].nbytes, embeddings)

    def check_layout(self, dims: ParallelDims) -> None:
        check_parallel_dims(dims, self._spec, self._model.tuning, self._model.files, self._model.role)

    def _trace(
        self, run: TracedFunction, extrapolators: Sequence[DepthExtrapolator], *, shallow: bool = False
    ) -> Peaks:
        """Return the peaks from the first extrapolator that works, with the attention kernel of the planned device."""
        attention = nullcontext() if self._has_fused_attention() else sdpa_kernel(SDPBackend.MATH)
        quiet = replaced_attribute(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        with attention, quiet, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            for extrapolator in extrapolators:
                try:
                    return extrapolator.shallow(run) if shallow else extrapolator.extrapolate(run)
                except TimeoutError as error:
                    raise q.UntraceableError(str(error)) from None
                except MemoryError:  # It says nothing about the model, so it must not be cached.
                    raise
                except Exception as error:
                    log.debug("Tracing failed.", exc_info=True)
                    reason = _describe_failure(error)
        raise q.UntraceableError(reason)

    def _has_fused_attention(self) -> bool:
        """Without a fused kernel, torch falls back on plain attention, whose memory is quadratic in the length."""
        model, config = self._model, self._spec.text_config
        if model.device != "cuda" or self._spec.capabilities.custom_attention:
            return model.device in ("cpu", "cuda")
        # transformers passes grouped KV heads unexpanded, which on CUDA only FlashAttention accepts.
        is_grouped = kv_shape(config).heads < getattr(config, "num_attention_heads", 1)
        return not is_grouped or (model.has_flash_attention and model.tuning.dtype != "float32")

    def _make_policy(self, tuned: Any, longest: int) -> Policy:
        kernels = KernelConfig(self._model.device, self._model.has_flash_attention, self._model.device == "cuda")
        return make_policy(tuned, self._spec, longest, self._model.role, kernels)

    def _run_learner(self, query: q.LearnerQuery, tracer: MemoryTracer, tuned: Any) -> None:
        shape = query.micro_batch
        if not self._spec.capabilities.prefix_tree:
            # The stock forward cannot be traced with images, but their tokens take as much memory as text.
            shape = replace(shape, image_lengths=())
        samples = list(_dummy_samples(shape, self._spec.config))
        with tracer.allocating("weights"):
            policy = self._make_policy(tuned, max(len(sample.ids) for sample in samples))
        if policy.vision_encoder:
            policy.vision_encoder = _SkippedVisionEncoder(policy.model)
        # A teacher offloads nothing but its weights, so whatever it fetches counts as weights.
        store = _CountingStore(partial(tracer.allocating, "weights") if self._model.role == "teacher" else nullcontext)
        with _fake_mesh(query.sequence_parallel, query.tensor_parallel, query.expert_parallel) as mesh:
            learner = self._make_learner(policy, mesh, query, store, tracer)
            offloaded_state = store.bytes
            tracer.mark("resting")
            tracer.mark("optimizer")  # Without an optimizer step, this segment stays at the resting memory.
            tracer.mark(None)
            if isinstance(learner, LocalTeacher):
                learner.score(samples)
            elif query.backward:
                _run_update(learner, samples, tracer, accumulates=query.accumulates)
            else:
                learner.score(samples, reference=self._model.learner_config.keep_reference)
        tracer.peaks["offloaded"] = Counter(total=store.bytes, state=offloaded_state)

    def _make_learner(
        self, policy: Policy, mesh: Mesh | None, query: q.LearnerQuery, store: "_CountingStore", tracer: MemoryTracer
    ) -> LocalTeacher | LocalLearner:
        settings = LearnerSettings(
            micro_batch_tokens=NO_LIMIT, checkpointing=query.checkpointing, offload=query.offload
        )
        with tracer.allocating("weights"):
            model: Any = parallelize(policy, mesh) if mesh else policy
        with tracer.allocating("optimizer"):
            if self._model.role == "teacher":
                teacher_class = DistributedTeacher if mesh else LocalTeacher
                return teacher_class(model, settings, temperature=1.0, make_store=lambda: store)
            learner_class = DistributedLearner if mesh else LocalLearner
            config = replace(self._model.learner_config, pairs=False)
            learner = learner_class(model, LRSchedule(self._model.optimizer), settings, config, lambda: store)
            tracer.label([*policy.parameters(), *(weight.get() for weight in learner.reference.values())], "weights")
            return learner

    @torch.no_grad()
    def _run_sampler(self, query: q.SamplerQuery, tracer: MemoryTracer, tuned: Any) -> None:
        """Run the built-in sampler's largest prefill, and its last decoding step, which is the largest."""
        with tracer.allocating("weights"):
            policy = self._make_policy(tuned, query.prompt + query.new_tokens)
        assert policy.lm_head is not None
        waiting: deque[SequenceState] = deque()
        for group in range(query.groups):
            request = GenerationRequest(_distinct_ids(group, query.prompt), _sampling_params(query), (0,))
            waiting.extend(_EndlessSequence(request, StopCriteria((), str)) for _ in range(query.group_size))
        scheduler = Scheduler(waiting, query.max_sequences, query.cache_tokens)
        model = SamplingModel(get_decoder(policy.model), policy.lm_head)
        with tracer.allocating("cache"):
            runner = ModelRunner(policy, model, scheduler, graphs=False)
        admitted = scheduler.admit(waiting)
        del admitted.prefixes[max(1, query.prefill_tokens // query.prompt) :]
        runner.prefill(admitted, query.prefill_tokens)
        for sequence in scheduler.running:
            sequence.ids += [0] * (query.new_tokens - 1)
        runner.decode()

    @torch.no_grad()
    def _run_generate(self, query: q.SamplerQuery, tracer: MemoryTracer, tuned: Any) -> None:
        """Run the first and last pass of transformers' `generate`. Its loop reads tokens, so it cannot be traced."""
        longest = query.prompt + query.new_tokens
        model = self._make_policy(tuned, longest).model
        limit = max_padded_batch_size(longest, query.max_sequences, query.cache_tokens)
        rows = min(query.groups * query.group_size, limit)

        def forward(new: int, cached: int = 0, **cache: Any) -> Any:
            mask = torch.ones(rows, cached + new, dtype=torch.long)
            mask[1:, 0] = 0  # With any padding, transformers builds a full attention mask.
            last = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
            return model(torch.zeros(rows, new, dtype=torch.long), attention_mask=mask, use_cache=True, **last, **cache)

        forward(query.prompt)
        prefill_peaks = dict(tracer.peaks)
        # This pass only fills the cache for the last step. `generate` never makes it, so its peaks are left out.
        cache = {name: value for name, value in forward(longest - 1).items() if name != "logits"}
        left_out = tracer.peaks.keys() - prefill_peaks.keys()
        tracer.relabel("activations", "cache")
        logits = forward(1, longest - 1, **cache).logits[:, -1].to(torch.float32, copy=True)
        sample_tokens(logits, torch.zeros(rows, dtype=torch.float64), _sampling_params(query))
        tracer.peaks = {key: usage for key, usage in tracer.peaks.items() if key not in left_out} | prefill_peaks


def _run_update(learner: LocalLearner, samples: list[Sample], tracer: MemoryTracer, *, accumulates: bool) -> None:
    """Run one update, and begin the segment `optimizer` where the gradients are clipped."""
    optimizer, real_clip = learner.optimizer, learner.optimizer.clip_gradients
    for weight in learner.weights().values():
        weight.register_post_accumulate_grad_hook(lambda _: tracer.label(optimizer.gradients.values(), "gradients"))

    def clip(scale: float = 1.0) -> Tensor:
        tracer.mark("optimizer")
        with tracer.allocating("gradients"):
            return real_clip(scale)

    if accumulates:  # Clipping allocates all the gradients, as an earlier micro-batch would have.
        clip()
        tracer.mark(None)
    keep_gradients = replaced_attribute(optimizer, "zero_grad", lambda: None)
    with replaced_attribute(optimizer, "clip_gradients", clip), keep_gradients:
        learner.step(samples, _dummy_loss)


def _run_vision_encoder(query: q.VisionQuery, image: Image, tracer: MemoryTracer, tuned: Any) -> None:
    model = unwrap_peft(tuned)
    pixels = torch.empty(image.inputs["pixel_values"].shape, device="meta")
    checkpointing = gradient_checkpointing(model) if query.checkpointing else nullcontext()
    with torch.set_grad_enabled(query.backward), checkpointing:
        embeddings = dummy_images.encode(model, image, tracer.fake(pixels))
    tracer.mark("saved")
    tracer.mark(None)
    if query.backward:
        embeddings.sum().backward()


@contextmanager
def _fake_mesh(sequence_parallel: int, tensor_parallel: int, expert_parallel: int) -> Iterator[Mesh | None]:
    """Yield the mesh of rank 0 in a model-parallel group whose collectives do nothing, or None for a single rank.

    Collectives fill buffers that their caller allocated, so the memory is the same without them. torch's own fake
    process group is not used, because it would replace any group that the user's program has.
    """
    size = math.lcm(sequence_parallel * tensor_parallel, expert_parallel)
    if size == 1:
        yield None
        return
    replacements = {
        "get_world_size": lambda *_: size,
        "get_rank": lambda *_: 0,
        "new_subgroups_by_enumeration": lambda *_, **__: (None, None),
        "group": SimpleNamespace(WORLD=None),
        **dict.fromkeys(("all_reduce", "all_to_all_single", "all_gather_object"), lambda *_, **__: None),
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.enter_context(replaced_attribute(dist, name, replacement))
        mesh = Mesh(ParallelDims(size, False, sequence_parallel, tensor_parallel, expert_parallel), "cpu")
        mesh.data = mesh.alone  # The traced samples are already this rank's share.
        yield mesh


@dataclass(eq=False)
class _CountingStore:
    """An offload store that keeps only the total size of its tensors. They are fetched inside `fetching()`."""

    fetching: Callable[[], AbstractContextManager[None]]
    bytes: int = 0

    def __call__(self, tensor: Tensor) -> "_DiscardedTensor":
        self.bytes += tensor.nbytes
        return _DiscardedTensor(self, tensor.shape, tensor.new_empty(0))


@dataclass(eq=False)
class _DiscardedTensor:
    store: _CountingStore
    shape: torch.Size
    empty: Tensor

    def get(self) -> Tensor:
        with self.store.fetching():
            return self.empty.new_empty(self.shape)

    def set(self, tensor: Tensor) -> None:
        pass


class _SkippedVisionEncoder(VisionEncoder):
    """Allocates an image's embeddings without computing them. The real encoder is traced separately."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._whole_model = model

    def embeddings(self, image: Image, device: torch.device) -> Tensor:
        shape = dummy_images.embeddings_shape(self._whole_model.config, len(image.places))
        return self._whole_model.get_input_embeddings().weight.new_empty(shape)


class _EndlessSequence(SequenceState):
    """A sequence that ignores its sampled tokens, which are fake."""

    def append_token(self, *_: Any, **__: Any) -> None:
        pass


def _dummy_samples(shape: q.MicroBatch, config: Any) -> Iterator[Sample]:
    numbers = count()
    shared_prefix = _distinct_ids(0, shape.shared_prefix)
    for group, lengths in enumerate(shape.completions):
        prompt = np.concatenate([shared_prefix, _distinct_ids(group, shape.prompt - shape.shared_prefix)])
        # Images follow the shared prefix, or start earlier if they would not fit in the sample.
        first = max(0, min(shape.shared_prefix, shape.prompt + max(lengths) - 2 - sum(shape.image_lengths)))
        for length, number in zip(lengths, numbers, strict=False):
            ids = np.concatenate([prompt, _distinct_ids(number, length)])
            images = []
            for start, end in pairwise(accumulate(shape.image_lengths, initial=first)):
                owner = number if end > shape.prompt else 0  # An image beyond the prompt is the sample's own.
                if end < len(ids):
                    images.append(dummy_images.dummy_image(config, end - start, f"{group} {start} {owner}", start))
            yield Sample(ids, np.arange(len(ids)) >= max(1, shape.prompt), images=tuple(images))


def _distinct_ids(number: int, length: int) -> Ids:
    """Return token ids that begin differently for each `number`, so that packing does not merge them."""
    return np.resize(np.array([number % 100, number // 100], dtype=np.int64), length)


def _sampling_params(query: q.SamplerQuery) -> SamplingParams:
    return SamplingParams(query.new_tokens, temperature=0.9, top_p=0.9 if query.sorts_logits else 1.0)


def _dummy_loss(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """Any loss will do, because a loss holds only a few values per token."""
    return (outputs + (0 if inputs.entropy is None else inputs.entropy)).sum(), {}


def _describe_failure(error: Exception) -> str:
    if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
        return f"its control flow depends on computed values ({first_line(error)})"
    return f"its code fails without real weights ({first_line(error)[:160]})"

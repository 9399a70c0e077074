"""The real learner and the real sampler, run on a model without storage."""

import itertools
import logging
import math
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from trimtab.core.errors import InputError, first_line, require_package
from trimtab.core.protocols import LossInputs
from trimtab.core.records import GenerationRequest, Image, Sample, SamplingParams
from trimtab.core.settings import LearnerSettings, ParallelDims
from trimtab.job.job import ModelRole
from trimtab.learner.distributed import DistributedLearner, DistributedTeacher
from trimtab.learner.learner import LocalLearner
from trimtab.learner.schedule import LRSchedule
from trimtab.learner.scoring import LocalTeacher
from trimtab.models import dummy_images
from trimtab.models.kernels import KernelConfig
from trimtab.models.loading import make_policy, tuned_skeleton
from trimtab.models.policy import Policy, gradient_checkpointing
from trimtab.models.spec import kv_cache_dims, read_model_spec
from trimtab.models.submodules import get_decoder, unwrap_peft
from trimtab.parallel.sharded_model import parallelize
from trimtab.parallel.validate import check_parallel_dims
from trimtab.planner.trace import queries as q
from trimtab.planner.trace.extrapolate import DepthExtrapolator, highest
from trimtab.planner.trace.fake_process_group import lone_mesh
from trimtab.planner.trace.model_stats import compute_model_stats
from trimtab.planner.trace.tracer import MemoryTracer
from trimtab.sampler.cache_shape import max_padded_batch_size
from trimtab.sampler.model_runner import ModelRunner, SamplingModel
from trimtab.sampler.sampling import sample_tokens
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import SequenceState, StopCriteria

log = logging.getLogger(__name__)


class Rehearsal:
    def __init__(self, subject: ModelRole) -> None:
        if subject.optimizer.name == "adamw_8bit":
            require_package("bitsandbytes", "quantized", "optimizer.name: adamw_8bit")
        self._subject = subject
        self._architecture = read_model_spec(subject.files, subject.trust_remote_code, subject.paths_off)
        self._capabilities = self._architecture.capabilities
        self._tuned = tuned_skeleton(subject.files, self._architecture, subject.tuning)
        model = unwrap_peft(self._tuned)
        depth = kv_cache_dims(self._architecture.text_config)[0]
        lists = (m for m in get_decoder(model).modules() if isinstance(m, nn.ModuleList) and len(m) == depth)
        layers = next(lists, nn.ModuleList())
        kinds = (
            None
            if self._capabilities.custom_attention
            else getattr(self._architecture.text_config, "layer_types", None)
        )
        self._few = DepthExtrapolator(self._tuned, layers, kinds)
        # Layers that read each other's keys and values cannot be left out.
        self._all = DepthExtrapolator(self._tuned, layers, list(range(len(layers))))
        self._facts = compute_model_stats(self._architecture, self._tuned, subject.tuning)

    def stats(self) -> q.ModelStats:
        return self._facts

    def learning(self, question: q.Learning) -> q.Learned:
        peaks = self._traced(DepthExtrapolator.extrapolate, partial(self._learn, question))
        resting, update = highest(peaks, "resting"), highest(peaks, "optimizer")
        shelved = peaks["offloaded"]
        return q.Learned(dict(resting), dict(highest(peaks)), dict(update), shelved["bytes"], shelved["state"])

    def sampling(self, question: q.Sampling) -> q.Usage:
        if self._capabilities.kv_cache:  # Its cache is made for the whole depth at once.
            peaks = self._traced(DepthExtrapolator.shallow, partial(self._sample_fast, question))
        else:
            peaks = self._traced(DepthExtrapolator.extrapolate, partial(self._sample_plain, question))
        return {kind: size for kind, size in highest(peaks).items() if kind != "weights"}

    def seeing(self, question: q.Seeing) -> q.Seen:
        config, vision_encoder = (
            self._architecture.config,
            DepthExtrapolator(self._tuned, dummy_images.vision_encoder_layers(unwrap_peft(self._tuned))),
        )
        image = dummy_images.dummy_image(config, question.tokens, "")

        def run(tracer: MemoryTracer, tuned: Any) -> None:
            model, pixels = unwrap_peft(tuned), torch.empty(image.inputs["pixel_values"].shape, device="meta")
            with (
                torch.set_grad_enabled(question.backward),
                gradient_checkpointing(model if question.checkpointing else nn.Identity()),
            ):
                found = dummy_images.encode(model, image, tracer.fake(pixels))
            tracer.mark("kept")
            tracer.mark(None)
            if question.backward:
                found.sum().backward()

        peaks = self._traced(DepthExtrapolator.extrapolate, run, [vision_encoder])
        peak = max(usage["activations"] for usage in peaks.values())
        if not self._capabilities.vision_encoder:  # The stock forward encodes all the tiles of an image at once.
            peak *= dummy_images.encoder_passes(image)
        embeddings = math.prod(dummy_images.embeddings_shape(config, question.tokens)) * self._facts.item
        return q.Seen(
            peak, peaks["kept"]["activations"] * question.backward, image.inputs["pixel_values"].nbytes, embeddings
        )

    def refusal(self, layout: ParallelDims) -> str | None:
        subject = self._subject
        try:
            check_parallel_dims(layout, self._architecture, subject.tuning, subject.files)
        except InputError as error:
            return str(error)
        return None

    def _traced(self, method: Any, run: Any, choices: Sequence[DepthExtrapolator] = ()) -> Any:
        with self._like_the_device():
            for layers in choices or (self._few, self._all):
                try:
                    return method(layers, run)
                except TimeoutError as error:
                    raise q.UntraceableError(str(error)) from None
                except MemoryError:  # It says nothing about the model, so it must not be remembered.
                    raise
                except Exception as error:
                    log.debug("Tracing failed.", exc_info=True)
                    reason = _reason(error)
        raise q.UntraceableError(reason)

    @contextmanager
    def _like_the_device(self) -> Iterator[None]:
        attention = nullcontext() if self._has_fused_attention() else sdpa_kernel(SDPBackend.MATH)
        quiet = patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True)
        with attention, quiet, warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield

    def _has_fused_attention(self) -> bool:
        """Without it torch falls back on the formula, whose memory is quadratic."""
        subject, text = self._subject, self._architecture.text_config
        if subject.device != "cuda" or self._capabilities.custom_attention:
            return subject.device in ("cpu", "cuda")
        # transformers passes grouped heads as they are, which on CUDA only FlashAttention takes.
        is_grouped = kv_cache_dims(text)[1] < getattr(text, "num_attention_heads", 1)
        return not is_grouped or (subject.flash and subject.tuning.dtype != "float32")

    def _policy(self, tuned: Any, longest: int) -> Policy:
        return make_policy(
            tuned,
            self._architecture,
            longest,
            self._subject.role,
            KernelConfig(self._subject.device, self._subject.flash),
        )

    def _learn(self, question: q.Learning, tracer: MemoryTracer, tuned: Any) -> None:
        subject, shelf, config = self._subject, _Nowhere(), self._architecture.config
        # The stock forward cannot be traced with images. It holds as much for their tokens as for text.
        shape = (
            question.micro_batch if self._capabilities.prefix_tree else replace(question.micro_batch, image_lengths=())
        )
        samples = list(_samples(shape, config))
        team = ParallelDims(question.sequence * question.tensor, False, question.sequence, question.tensor)
        settings = LearnerSettings(
            micro_batch_tokens=2**62, checkpointing=question.checkpointing, offload=question.offload
        )
        policy = self._policy(tuned, max(len(sample.ids) for sample in samples))
        with ExitStack() as stack:
            if policy.vision_encoder:  # It is traced by itself, with few of its own layers.
                stack.enter_context(
                    patch.object(policy.vision_encoder, "embeddings", partial(_embeddings, policy, config))
                )
            scorer = self._scorer(policy, settings, team, shelf, tracer, stack)
            state = shelf.bytes
            tracer.mark("resting")
            tracer.mark("optimizer")
            tracer.mark(None)
            if isinstance(scorer, LocalTeacher):
                with patch.object(_Absent, "get", tracer.allocating("weights")(_Absent.get)):
                    scorer.score(samples)
            elif question.backward:
                _step(scorer, samples, tracer, several=question.several)
            else:
                scorer.score(samples, reference=subject.learner_config.keep_reference)
        tracer.peaks["offloaded"] = Counter(bytes=shelf.bytes, state=state)

    def _scorer(
        self,
        policy: Policy,
        settings: LearnerSettings,
        team: ParallelDims,
        shelf: "_Nowhere",
        tracer: MemoryTracer,
        stack: ExitStack,
    ) -> LocalTeacher | LocalLearner:
        subject, is_team = self._subject, team.workers > 1
        with tracer.allocating("weights"):
            held: Any = parallelize(policy, stack.enter_context(lone_mesh(team))) if is_team else policy
        with tracer.allocating("optimizer"):
            if subject.role == "teacher":
                return (DistributedTeacher if is_team else LocalTeacher)(
                    held, settings, temperature=1.0, make_store=lambda: shelf
                )
            duties, kind = replace(subject.learner_config, pairs=False), DistributedLearner if is_team else LocalLearner
            learner = kind(held, LRSchedule(subject.optimizer), settings, duties, lambda: shelf)
            tracer.label([*policy.parameters(), *(kept.get() for kept in learner.reference.values())], "weights")
            return learner

    @torch.no_grad()
    def _sample_fast(self, question: q.Sampling, tracer: MemoryTracer, tuned: Any) -> None:
        policy, waiting = self._policy(tuned, question.prompt + question.new), _generations(question)
        assert policy.lm_head is not None
        scheduler = Scheduler(waiting, question.most_rows, question.most_tokens)
        with tracer.allocating("cache"):
            wave = ModelRunner(
                policy, SamplingModel(get_decoder(policy.model), policy.lm_head), scheduler, graphs=False
            )
        admitted = scheduler.admit(waiting)
        del admitted.prefixes[max(1, question.prefill_tokens // question.prompt) :]
        wave.prefill(admitted, question.prefill_tokens)
        for generation in scheduler.running:
            generation.ids += [0] * (question.new - 1)
        with patch.object(SequenceState, "append_token"):  # The last step is the largest, and no row need finish.
            wave.decode()

    @torch.no_grad()
    def _sample_plain(self, question: q.Sampling, tracer: MemoryTracer, tuned: Any) -> None:
        """The first and the last pass of `generate`, whose own loop reads the tokens that it draws."""
        longest = question.prompt + question.new
        model = self._policy(tuned, longest).model
        rows = min(
            question.groups * question.group_size,
            max_padded_batch_size(longest, question.most_rows, question.most_tokens),
        )

        def forward(new: int, cached: int = 0, **cache: Any) -> Any:
            mask = torch.ones(rows, cached + new, dtype=torch.long)
            mask[1:, 0] = 0  # A batch with padding needs a whole mask.
            last = {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
            return model(torch.zeros(rows, new, dtype=torch.long), attention_mask=mask, use_cache=True, **last, **cache)

        forward(question.prompt)
        wanted = dict(tracer.peaks)
        cache = {name: value for name, value in forward(longest - 1).items() if name != "logits"}
        unwanted = tracer.peaks.keys() - wanted.keys()
        tracer.relabel("activations", "cache")
        logits = forward(1, longest - 1, **cache).logits[:, -1].to(torch.float32, copy=True)
        sample_tokens(logits, torch.zeros(rows, dtype=torch.float64), _decoding(question))
        tracer.peaks = {key: usage for key, usage in tracer.peaks.items() if key not in unwanted} | wanted


def _step(learner: LocalLearner, samples: list[Sample], tracer: MemoryTracer, *, several: bool) -> None:
    optimizer, real_clip = learner.optimizer, learner.optimizer.clip_gradients
    for weight in learner.weights().values():
        weight.register_post_accumulate_grad_hook(lambda _: tracer.label(optimizer.gradients.values(), "gradients"))

    def clip(scale: float = 1.0) -> Tensor:
        tracer.mark("optimizer")
        with tracer.allocating("gradients"):
            return real_clip(scale)

    if several:  # As in any micro-batch but the first, the gradients exist already.
        clip()
        tracer.mark(None)
    with patch.multiple(optimizer, clip_gradients=clip, zero_grad=lambda: None):
        learner.step(samples, _any_loss)


class _Nowhere:
    """A shelf that only adds up sizes."""

    def __init__(self) -> None:
        self.bytes = 0

    def __call__(self, tensor: Tensor) -> "_Absent":
        self.bytes += tensor.nbytes
        return _Absent(tensor)


class _Absent:
    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._nothing = tensor.shape, tensor.new_empty(0)

    def get(self) -> Tensor:
        return self._nothing.new_empty(self._shape)

    def set(self, tensor: Tensor) -> None:
        pass


def _embeddings(policy: Policy, config: Any, image: Image, _: torch.device) -> Tensor:
    like = policy.model.get_input_embeddings().weight
    return like.new_empty(dummy_images.embeddings_shape(config, len(image.places)))


def _samples(shape: q.MicroBatch, config: Any) -> Iterator[Sample]:
    numbers = itertools.count()
    for group, lengths in enumerate(shape.completions):
        prompt = np.concatenate([_spelt(0, shape.common), _spelt(group, shape.prompt - shape.common)])
        for length in lengths:
            ids = np.concatenate([prompt, _spelt(number := next(numbers), length)])
            # They are as early as the sample has room for. Those beyond the prompt are its own.
            start = max(0, min(shape.common, shape.prompt + max(lengths) - 2 - sum(shape.image_lengths)))
            images = tuple(
                dummy_images.dummy_image(config, end - begin, f"{group} {begin} {number * (end > shape.prompt)}", begin)
                for begin, end in itertools.pairwise(itertools.accumulate(shape.image_lengths, initial=start))
                if end < len(ids)
            )
            yield Sample(ids, np.arange(len(ids)) >= max(1, shape.prompt), images=images)


def _spelt(number: int, length: int) -> Any:
    """Tokens that begin unlike those of any other number."""
    return np.resize(np.array([number % 100, number // 100], dtype=np.int64), length)


def _generations(question: q.Sampling) -> deque[SequenceState]:
    prompts = [_spelt(group, question.prompt) for group in range(question.groups)]
    requests = [
        GenerationRequest(prompt, _decoding(question), (0,)) for prompt in prompts for _ in range(question.group_size)
    ]
    return deque(SequenceState(request, StopCriteria((), str)) for request in requests)


def _decoding(question: q.Sampling) -> SamplingParams:
    return SamplingParams(question.new, temperature=0.9, top_p=0.9 if question.sorts else 1.0)


def _any_loss(outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss holds a few numbers a token, which is nothing beside the model's."""
    return (outputs + (0 if inputs.entropy is None else inputs.entropy)).sum(), {}


def _reason(error: Exception) -> str:
    if type(error).__name__ in ("DataDependentOutputException", "DynamicOutputShapeException"):
        return f"what its code does depends on computed values ({first_line(error)})"
    return f"its code fails without real weights ({first_line(error)[:160]})"

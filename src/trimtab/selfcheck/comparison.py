"""Compares trimtab's learner and sampler with the stock forward and backward of transformers and peft.

The reference is the stock model in float32 on the CPU. The stock model also runs on the run's device and in its dtype,
and its distance from the reference measures the rounding there. A path agrees if it is within a few times that
distance, so rounding in 16 bits turns nothing off.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.core.records import GenerationRequest, ModelInput, Sample, SamplingParams
from trimtab.core.settings import SamplerSettings
from trimtab.models import quantization
from trimtab.models.experts import find_experts, stack_names
from trimtab.models.loading import fix_rotary_tables, make_policy
from trimtab.models.lora import add_adapter
from trimtab.models.policy import Policy
from trimtab.models.spec import ModelSpec
from trimtab.models.vision_encoder import stock_inputs
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.engine import ContinuousBatchingEngine
from trimtab.sampler.sequence import SequenceState, StopCriteria
from trimtab.selfcheck import small_model
from trimtab.selfcheck.case import Case
from trimtab.selfcheck.small_config import CONTEXT

_TEMPERATURE = 0.8
_ROUNDING_FACTOR = 5
"""How many times the stock model's own rounding error a path may be off by."""
_MIN_TOLERANCE = 2e-4
"""This is the tolerance in float32, where only the order of summation differs."""
_MAX_LORA_RANK = 64
_MAX_DECODING_STEPS = 200


@dataclass(frozen=True)
class _PassResult:
    """The result of one forward and backward pass, on the CPU."""

    outputs: Tensor
    """[tokens, 2]: the log-probability of each token in the loss, and the entropy there. Or the first column alone."""
    gradients: dict[str, Tensor]


class Comparison:
    """Holds the stock results for one case on one device, and compares any set of paths with them."""

    def __init__(self, case: Case, device: str) -> None:
        """Run the stock model, and raise whatever it raises."""
        self._case, self._device, self._dtype = case, device, getattr(torch, case.usage.dtype)
        self._weights = small_model.random_weights(case.config, self._dtype)
        self._samples = small_model.training_samples(case)
        self._reference = self._stock_model("cpu", torch.float32)
        is_reference = device == "cpu" and self._dtype == torch.float32
        self._stock = self._reference if is_reference else self._stock_model(device, self._dtype)
        self._expected = self._learn_stock(self._reference)
        self._rounded = self._expected if is_reference else self._learn_stock(self._stock)
        if not all(tensor.isfinite().all() for result in self._rounded for tensor in result.gradients.values()):
            raise FloatingPointError(f"the stock model's gradients are not finite in {case.usage.dtype}")
        self._rounding = _largest_difference(self._rounded[1].outputs, self._expected[1].outputs)

    def disagreement(self, paths_off: tuple[str, ...]) -> str | None:
        """Return a clause about the first difference from the stock model with all other paths on, if there is one."""
        policy = self._policy(paths_off)
        if "chunked_lm_head" not in paths_off and policy.lm_head is None:
            return "this model class changes its logits in a way that the chunked LM head does not"
        difference = next(self._compare_learning(policy), None)
        if difference is None and self._case.usage.samples and policy.capabilities.kv_cache:
            return next(self._compare_sampling(policy), None)
        return difference

    def _compare_learning(self, policy: Policy) -> Iterator[str]:
        """Compare the learner's three code paths: scoring, training, and training with checkpointing and entropy."""
        with torch.no_grad():
            scored = policy(self._samples, _TEMPERATURE).cpu()
        yield from self._compare_logprobs("learner", scored[:, None], self._expected[0].outputs)
        for is_second, expected, rounded in zip((False, True), self._expected, self._rounded, strict=True):
            outputs = policy(self._samples, _TEMPERATURE, checkpointing=is_second, entropy=is_second)
            outputs = outputs.view(len(outputs), -1)
            actual = _PassResult(outputs.detach().cpu(), _gradients(policy.tuned, _loss(outputs, 0)))
            yield from self._compare_logprobs("learner", actual.outputs, expected.outputs)
            error = _gradient_error(actual, expected)
            if not _within_rounding(error, _gradient_error(rounded, expected)):
                yield f"a gradient differs from transformers' by {error:.1%}"

    def _compare_sampling(self, policy: Policy) -> Iterator[str]:
        """The plan may drop the sampling copy after an OOM, so the sampler is checked without it too."""
        for sampling_copy in (False, True) if policy.can_make_sampling_copy else (False,):
            for sequence in _sample(policy, small_model.sample_prompts(self._case), sampling_copy=sampling_copy):
                yield from self._compare_completion(sequence)

    @torch.no_grad()
    def _compare_completion(self, sequence: SequenceState) -> Iterator[str]:
        request, completion = sequence.request, sequence.completion()
        whole = ModelInput(np.concatenate([request.prompt, completion.ids]), request.images)
        logprobs = _distributions(self._reference, whole)[len(request.prompt) - 1 :]
        drawn = torch.from_numpy(completion.ids)
        actual = torch.from_numpy(np.stack([completion.logprobs, completion.entropies], axis=-1))
        yield from self._compare_logprobs("sampler", actual, _logprobs_and_entropies(logprobs, drawn))
        # The rounding of a cumulative probability is far less than that of one token's log-probability.
        is_unfiltered = request.sampling_params.top_p == 1
        if is_unfiltered and not _within_rounding(_draw_error(sequence, logprobs), self._rounding / 4):
            yield "the sampler draws other tokens than the model's distribution gives"

    def _compare_logprobs(self, source: str, actual: Tensor, expected: Tensor) -> Iterator[str]:
        if not _within_rounding(error := _largest_difference(actual, expected), self._rounding):
            yield f"the {source}'s log-probabilities differ from transformers' by {error:.2g}"

    def _learn_stock(self, tuned: Any) -> tuple[_PassResult, _PassResult]:
        """Return the stock results without and with the entropy in the loss, computed one unpadded sample at a time."""
        outputs: list[Tensor] = []
        totals: tuple[dict[str, Tensor], ...] = ({}, {})
        for sample in self._samples:
            own = _stock_outputs(tuned, sample)
            for columns, total in enumerate(totals, start=1):
                loss = _loss(own[:, :columns], first_token=sum(map(len, outputs)))
                for name, gradient in _gradients(tuned, loss, retain_graph=columns == 1).items():
                    total[name] = total.get(name, 0) + gradient
            outputs.append(own.detach().cpu())
        joined = torch.cat(outputs)
        return _PassResult(joined[:, :1], totals[0]), _PassResult(joined, totals[1])

    def _stock_model(self, device: str, dtype: torch.dtype) -> Any:
        model = small_model.build_model(self._case.config, dtype, "eager", self._weights).to(device)
        if self._case.usage.method == "qlora":  # The stock linear layers get the values of the run's 4-bit weights.
            quantized = self._base_model("eager")
            for path, experts in find_experts(quantized).items():
                for name in stack_names(experts):
                    stack = getattr(experts, f"{name}_format").dequantize(getattr(experts, name), slice(None))
                    model.get_parameter(f"{path}.{name}").data.copy_(stack.mT if experts.is_transposed else stack)
            for name, layer in quantized.named_modules():
                if isinstance(layer, quantization.FourBitLinear):
                    stock, weight = model.get_submodule(name), layer.dequantize()
                    stock.weight.data.copy_(weight if type(stock) is torch.nn.Linear else weight.T)
        fix_rotary_tables(model, CONTEXT)
        return self._tune(model, dtype)

    def _base_model(self, attention: Any) -> Any:
        model = small_model.build_model(self._case.config, self._dtype, attention, self._weights).to(self._device)
        if self._case.usage.method == "qlora":
            quantization.quantize_in_place(model, self._dtype)
        return model

    def _policy(self, paths_off: tuple[str, ...]) -> Policy:
        spec = ModelSpec(self._case.config, trust_remote_code=False, parameters=0, paths_off=paths_off)
        tuned = self._tune(self._base_model(spec.attn_implementation), self._dtype)
        policy = make_policy(tuned, spec, CONTEXT, "policy")
        policy.kernels = replace(policy.kernels, max_chunk_logits=1)  # The smallest chunks, so that there are several.
        return policy

    def _tune(self, model: Any, dtype: torch.dtype) -> Any:
        """Make the same kinds of weights trainable as the run does. An adapter gets random values throughout."""
        usage = self._case.usage
        if usage.method == "full":
            return model.requires_grad_()
        rank = min(usage.rank or 16, _MAX_LORA_RANK)
        in_4_bits = quantization.quantized_layer_names(model) if usage.method == "qlora" else []
        frozen = {model.get_submodule(name).weight for name in in_4_bits}  # The stock model has these as floats.
        with torch.random.fork_rng(devices=[]):
            tuned = add_adapter(model, TuningConfig(rank=rank, alpha=2.0 * rank))
        generator = torch.Generator().manual_seed(1)
        for name, weight in tuned.named_parameters():
            if "lora_" in name:
                values = 0.5 * torch.randn(weight.shape, generator=generator) / weight.shape[1] ** 0.5
                weight.data = values.to(self._dtype).to(weight.device, dtype)
            elif usage.trains_base and not (usage.method == "qlora" and "base_layer" in name):
                weight.requires_grad = weight.is_floating_point() and weight not in frozen
        return tuned.eval()


def _sample(policy: Policy, prompts: Sequence[ModelInput], *, sampling_copy: bool) -> list[SequenceState]:
    """Sample more completions than run at once, of unequal lengths, and then a second turn of two of them."""
    settings = SamplerSettings(micro_batch_tokens=128, parallel_episodes=9, sampling_copy=sampling_copy)
    engine = ContinuousBatchingEngine(policy, settings, graphs=policy.use_graphs)
    engine.refresh()

    def complete(requests: Sequence[GenerationRequest]) -> list[SequenceState]:
        sequences = [SequenceState(request, StopCriteria((), str)) for request in requests]
        waiting = deque(sequences)
        for _ in range(_MAX_DECODING_STEPS):
            engine.step(waiting)
            if all(sequence.finish_reason for sequence in sequences):
                return sequences
        raise RuntimeError("the sampler did not finish")

    def request(number: int, prompt: ModelInput, sampling_params: SamplingParams) -> GenerationRequest:
        episode = (number,) if number < 2 else None
        return GenerationRequest(prompt.ids, sampling_params, (0, number), prompt.images, episode, CONTEXT)

    # Most rows take the shortest prompt, because the stock model computes each row's prompt again.
    rows = zip((0, 1, 0, 1, 2, 2, 2, 2, 2, 2), (6, 3, 2, 5, 27, 1, 2, 3, 4, 3), strict=True)
    first = complete(
        [request(n, prompts[p], SamplingParams(length, _TEMPERATURE)) for n, (p, length) in enumerate(rows)]
    )
    second = []
    reply_tokens = 130 if policy.kernels.triton else 7  # The decoding kernel cuts more than 128 keys into parts.
    for number, sequence in enumerate(first[:2]):
        so_far = ModelInput(np.concatenate([sequence.request.prompt, sequence.ids]), sequence.request.images)
        prompt = small_model.append_text(so_far, reply_tokens, seed=number)
        second.append(request(number, prompt, SamplingParams(3, _TEMPERATURE, top_p=0.9)))
    return first + complete(second)


def _distributions(tuned: Any, sequence: ModelInput) -> Tensor:
    """[tokens − 1, vocabulary]: the stock model's log-probabilities of each next token."""
    with stock_inputs(tuned, ModelInput(sequence.ids[:-1], sequence.images)) as arguments:
        logits = tuned(**arguments, use_cache=False).logits[0]
    return (logits.float() / _TEMPERATURE).log_softmax(-1)


def _stock_outputs(tuned: Any, sample: Sample) -> Tensor:
    first = int(sample.loss_mask.argmax())
    logprobs = _distributions(tuned, ModelInput(sample.ids, sample.images))[first - 1 :]
    return _logprobs_and_entropies(logprobs, torch.from_numpy(sample.ids[first:]).to(logprobs.device))


def _logprobs_and_entropies(logprobs: Tensor, tokens: Tensor) -> Tensor:
    """logprobs [tokens, vocabulary], tokens [tokens] → [tokens, 2]."""
    return torch.stack([logprobs.gather(-1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1)], dim=-1)


def _loss(outputs: Tensor, first_token: int) -> Tensor:
    """Return a sum in which each token has a weight of its own, so that gradients cannot be swapped unnoticed."""
    places = torch.arange(first_token, first_token + len(outputs), device=outputs.device)
    return (outputs * places.float().cos()[:, None]).sum()


def _gradients(tuned: Any, loss: Tensor, *, retain_graph: bool = False) -> dict[str, Tensor]:
    """Return every trainable weight's gradient in float32 on the CPU, with zeros where the loss does not reach."""
    weights = {name: weight for name, weight in tuned.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(loss, list(weights.values()), retain_graph=retain_graph, materialize_grads=True)
    return {name: gradient.float().cpu() for name, gradient in zip(weights, gradients, strict=True)}


def _gradient_error(actual: _PassResult, expected: _PassResult) -> float:
    """Return the largest relative error of any one weight's gradient.

    Some gradients, such as a key bias's, are zero apart from rounding. So each norm counts as at least median / 10.
    """
    norms = torch.stack([gradient.norm() for gradient in expected.gradients.values()])
    errors = torch.stack([(actual.gradients[name] - gradient).norm() for name, gradient in expected.gradients.items()])
    return (errors / norms.clamp(min=norms[norms > 0].median() / 10)).max().item()


def _draw_error(sequence: SequenceState, logprobs: Tensor) -> float:
    """Return the furthest that a draw's uniform number lies outside its token's interval of the CDF."""
    replay, uniforms = SequenceState(sequence.request, StopCriteria((), str)), []
    for token in sequence.ids:
        uniforms.append(replay.uniform)
        replay.append_token(token, 0.0, 0.0, dtype="float32")
    tokens, probabilities = torch.tensor(sequence.ids)[:, None], logprobs.exp()
    upper = probabilities.cumsum(-1).gather(-1, tokens)[:, 0]
    lower = upper - probabilities.gather(-1, tokens)[:, 0]
    return torch.maximum(lower - torch.tensor(uniforms), torch.tensor(uniforms) - upper).max().item()


def _largest_difference(actual: Tensor, expected: Tensor) -> float:
    return (actual - expected).abs().max().item()


def _within_rounding(error: float, stock_error: float) -> bool:
    """Return whether an error is small enough to be rounding. NaN is not."""
    return error <= _MIN_TOLERANCE + _ROUNDING_FACTOR * stock_error

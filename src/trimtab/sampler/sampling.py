"""Choosing the next token."""

import math

import torch
from torch import Tensor

from trimtab.core.records import SamplingParams
from trimtab.cpu_kernels.ops import sample_from_logits
from trimtab.hardware.devices import has_float64

# On a device without float64, running sums are in fixed point. Integers add up exactly, in whatever order.
_PROBABILITY_BITS = 60
_FRACTION_BITS = 31


def sample_tokens(
    logits: Tensor, uniforms: Tensor, sampling_params: SamplingParams, *, compiled: bool = False
) -> Tensor:
    """logits [rows, vocabulary], uniforms [rows] → [rows, 3]: token, log-probability, entropy.

    A row's uniform number is its only source of chance, so the draw does not depend on what else is in the batch.
    """
    if compiled and sampling_params.temperature and not _truncates(sampling_params):
        return sample_from_logits(logits, uniforms, sampling_params.temperature)
    uniforms = uniforms_for(logits.device, uniforms).to(logits.device)
    fixed_point = not uniforms.is_floating_point()
    logprobs = (logits if sampling_params.temperature in (0, 1) else logits / sampling_params.temperature).log_softmax(
        -1
    )
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1, keepdim=True)
    if sampling_params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        running = _running_sums(_truncated(probabilities, sampling_params, fixed_point), fixed_point)
        thresholds = _fraction_of(running[:, -1:], uniforms[:, None])
        tokens = torch.searchsorted(running, thresholds, right=True).clamp_(max=logits.shape[-1] - 1)
    dtype = torch.float32 if fixed_point else torch.float64  # float32 holds token ids up to 16 million.
    return torch.cat([column.to(dtype) for column in (tokens, logprobs.gather(-1, tokens), entropies)], dim=-1)


def uniforms_for(device: torch.device, uniforms: Tensor) -> Tensor:
    """Return float64 uniform numbers in a dtype that can be copied to the device: as they are, or in fixed point."""
    if uniforms.is_floating_point() and not has_float64(device):
        return (uniforms * 2**_FRACTION_BITS).long()
    return uniforms


def _running_sums(probabilities: Tensor, fixed_point: bool) -> Tensor:
    """A float32 sum would round differently from batch to batch, and flip many draws."""
    if fixed_point:
        return _in_fixed_point(probabilities).cumsum(-1)
    return probabilities.cumsum(-1, dtype=torch.float64)


def _in_fixed_point(probabilities: Tensor) -> Tensor:
    return (probabilities * 2.0**_PROBABILITY_BITS).long()


def _fraction_of(totals: Tensor, fractions: Tensor | float) -> Tensor:
    if totals.is_floating_point():
        return totals * fractions
    if not isinstance(fractions, Tensor):
        fractions = math.ceil(fractions * 2**_FRACTION_BITS)
    # In two halves, since the whole product has more than 63 bits.
    high, low = totals >> _FRACTION_BITS, totals & (2**_FRACTION_BITS - 1)
    return high * fractions + ((low * fractions) >> _FRACTION_BITS)


def _truncates(sampling_params: SamplingParams) -> bool:
    return bool(sampling_params.top_k or sampling_params.top_p < 1 or sampling_params.min_p)


def _truncated(probabilities: Tensor, sampling_params: SamplingParams, fixed_point: bool) -> Tensor:
    """Zero what top-k, then top-p, then min-p rule out, in the order of transformers."""
    if not _truncates(sampling_params):
        return probabilities
    floor = probabilities.amax(-1, keepdim=True) * sampling_params.min_p
    if sampling_params.top_k or sampling_params.top_p < 1:
        size = probabilities.shape[-1]
        top = probabilities.topk(min(sampling_params.top_k or size, size)).values
        if sampling_params.top_p < 1:
            running = _running_sums(top, fixed_point)
            before = running - (_in_fixed_point(top) if fixed_point else top)
            top = top.masked_fill(before >= _fraction_of(running[:, -1:], sampling_params.top_p), 1.0)
        floor = torch.maximum(floor, top.amin(-1, keepdim=True))
    return probabilities * (probabilities >= floor)

"""Picks the next token from the logits, with temperature, top-k, top-p and min-p, by inverse transform sampling."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.core.records import SamplingParams
from trimtab.cpu_kernels.ops import sample_from_logits
from trimtab.hardware.devices import has_float64

# On a device without float64, cumulative sums are in fixed point. Integers add up exactly, in whatever order.
_PROBABILITY_BITS = 60
_FRACTION_BITS = 31


def sample_tokens(logits: Tensor, uniforms: Tensor, params: SamplingParams, *, compiled: bool = False) -> Tensor:
    """Map logits [batch, vocabulary] and uniforms [batch] to [batch, 3]: the token, its log-probability, the entropy.

    A sequence's uniform number is its only source of randomness, so its token does not depend on the rest of the batch.
    """
    logits = logits.float()
    if compiled and params.temperature and not _truncates(params):
        return sample_from_logits(logits, uniforms, params.temperature)
    uniforms = uniforms_for(logits.device, uniforms).to(logits.device)
    fixed_point = not uniforms.is_floating_point()
    logprobs = (logits if params.temperature in (0, 1) else logits / params.temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1, keepdim=True)
    if params.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        cumulative = _cumsum(_truncate(probabilities, params, fixed_point, compiled), fixed_point)
        thresholds = _fraction_of(cumulative[:, -1:], uniforms[:, None])
        tokens = torch.searchsorted(cumulative, thresholds, right=True).clamp_(max=logits.shape[-1] - 1)
    dtype = torch.float32 if fixed_point else torch.float64  # float32 holds token ids up to 16 million.
    return torch.cat([column.to(dtype) for column in (tokens, logprobs.gather(-1, tokens), entropies)], dim=-1)


def sample_mixed(
    logits: Tensor,
    uniforms: Tensor,
    params: Sequence[SamplingParams],
    sample: Callable[[Tensor, Tensor, SamplingParams], Tensor] = sample_tokens,
) -> Tensor:
    """Sample each row with its own parameters, in one call of `sample` per distinct set. The host does not wait."""
    groups: dict[SamplingParams, list[int]] = {}
    for row, row_params in enumerate(params):
        groups.setdefault(row_params.without_limits(), []).append(row)
    if len(groups) == 1:
        return sample(logits, uniforms, params[0])
    order = torch.tensor([row for rows in groups.values() for row in rows], pin_memory=logits.is_cuda)
    order = order.to(logits.device, non_blocking=logits.is_cuda)
    uniforms = uniforms_for(logits.device, uniforms).to(logits.device)
    samples = [
        sample(logits.index_select(0, rows), uniforms.index_select(0, rows), group_params)
        for group_params, rows in zip(groups, order.split([len(rows) for rows in groups.values()]), strict=True)
    ]
    grouped = torch.cat(samples)
    return torch.empty_like(grouped).index_copy_(0, order, grouped)


def uniforms_for(device: torch.device, uniforms: Tensor) -> Tensor:
    """Return float64 uniform numbers in a dtype that can be copied to the device: as they are, or in fixed point."""
    if uniforms.is_floating_point() and not has_float64(device):
        return (uniforms * 2**_FRACTION_BITS).long()
    return uniforms


def _cumsum(probabilities: Tensor, fixed_point: bool) -> Tensor:
    # A float32 sum would round differently from batch to batch, and change many tokens.
    if fixed_point:
        return _to_fixed_point(probabilities).cumsum(-1)
    return probabilities.cumsum(-1, dtype=torch.float64)


def _to_fixed_point(probabilities: Tensor) -> Tensor:
    return (probabilities * 2.0**_PROBABILITY_BITS).long()


def _fraction_of(totals: Tensor, fractions: Tensor | float) -> Tensor:
    if totals.is_floating_point():
        return totals * fractions
    if not isinstance(fractions, Tensor):
        fractions = math.ceil(fractions * 2**_FRACTION_BITS)
    # Multiply in two halves, since the whole product has more than 63 bits.
    high, low = totals >> _FRACTION_BITS, totals & (2**_FRACTION_BITS - 1)
    return high * fractions + ((low * fractions) >> _FRACTION_BITS)


def _truncates(params: SamplingParams) -> bool:
    return bool(params.top_k or params.top_p < 1 or params.min_p)


def _truncate(probabilities: Tensor, params: SamplingParams, fixed_point: bool, on_host: bool) -> Tensor:
    """Zero the probabilities that top-k, then top-p, then min-p rule out, in the order of transformers."""
    if not _truncates(params):
        return probabilities
    cutoff = probabilities.amax(-1, keepdim=True) * params.min_p
    if params.top_k or params.top_p < 1:
        vocab_size = probabilities.shape[-1]
        if on_host and not params.top_k and not isinstance(probabilities, FakeTensor):
            # numpy sorts with SIMD instructions, and gives the same values many times sooner.
            top = torch.from_numpy(np.sort(probabilities.numpy())).flip(-1)
        else:
            top = probabilities.topk(min(params.top_k or vocab_size, vocab_size)).values
        if params.top_p < 1:
            cumulative = _cumsum(top, fixed_point)
            before = cumulative - (_to_fixed_point(top) if fixed_point else top)
            top = top.masked_fill(before >= _fraction_of(cumulative[:, -1:], params.top_p), 1.0)
        cutoff = torch.maximum(cutoff, top.amin(-1, keepdim=True))
    return probabilities * (probabilities >= cutoff)

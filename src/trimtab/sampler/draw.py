"""Choosing the next token."""

import torch
from torch import Tensor

from trimtab.compiled.rowwise import drawn
from trimtab.core.records import Decoding


def draw(logits: Tensor, uniforms: Tensor, decoding: Decoding, *, compiled: bool = False) -> Tensor:
    """logits [rows, vocabulary], uniforms [rows] → [rows, 3] in float64: token, log-probability, entropy.

    A row's uniform number is its only source of chance, so the draw does not depend on what else is in the batch.
    """
    if compiled and decoding.temperature and not _truncates(decoding):
        return drawn(logits, uniforms, decoding.temperature)
    # Apple's GPUs have no float64, nor have Intel's Arc A series.
    if logits.is_mps or (logits.is_xpu and not torch.xpu.get_device_properties(logits.device).has_fp64):
        logits = logits.cpu()
    logprobs = (logits if decoding.temperature in (0, 1) else logits / decoding.temperature).log_softmax(-1)
    probabilities = logprobs.exp()
    entropies = -(probabilities * logprobs).nansum(-1, keepdim=True)
    if decoding.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # A float32 sum would round differently from batch to batch, and flip many draws.
        running = _truncated(probabilities, decoding).cumsum(-1, dtype=torch.float64)
        thresholds = uniforms.to(running.device)[:, None] * running[:, -1:]
        tokens = torch.searchsorted(running, thresholds, right=True).clamp_(max=logits.shape[-1] - 1)
    return torch.cat([tokens.double(), logprobs.gather(-1, tokens).double(), entropies.double()], dim=-1)


def _truncates(decoding: Decoding) -> bool:
    return bool(decoding.top_k or decoding.top_p < 1 or decoding.min_p)


def _truncated(probabilities: Tensor, decoding: Decoding) -> Tensor:
    """Zero what top-k, then top-p, then min-p rule out, in the order of transformers."""
    if not _truncates(decoding):
        return probabilities
    floor = probabilities.amax(-1, keepdim=True) * decoding.min_p
    if decoding.top_k or decoding.top_p < 1:
        size = probabilities.shape[-1]
        top = probabilities.topk(min(decoding.top_k or size, size)).values
        if decoding.top_p < 1:
            running = top.cumsum(-1, dtype=torch.float64)
            top = top.masked_fill(running - top >= decoding.top_p * running[:, -1:], 1.0)
        floor = torch.maximum(floor, top.amin(-1, keepdim=True))
    return probabilities * (probabilities >= floor)

"""Blockwise 8-bit quantization of Adam's moments (Dettmers et al., 2022)."""

from functools import cache

import torch
from torch import Tensor

from trimtab.models.hub_kernels import import_bitsandbytes

MIN_NUMEL = 4096
"""The moments of a smaller tensor stay in float32."""
_BLOCK_SIZE = 256


def quantize(tensor: Tensor, *, signed: bool) -> tuple[Tensor, Tensor]:
    """Return uint8 codes in the tensor's shape, and one scale per block."""
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise(tensor, _codebook(signed).to(tensor.device), _BLOCK_SIZE)
    # A second moment rounds to 0 long before the first moment does, and Adam would then divide by epsilon alone.
    return codes if signed else codes.clamp_(min=1), scales


def dequantize(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    codebook = _codebook(signed).to(codes.device)
    return torch.ops.bitsandbytes.dequantize_blockwise(codes, scales, codebook, _BLOCK_SIZE, torch.float32)


def zeros_like(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of a moment that is all zeros."""
    for signed in (True, False):
        _codebook(signed)  # This imports bitsandbytes, which registers the operators above.
    scales = torch.zeros(-(-tensor.numel() // _BLOCK_SIZE), device=tensor.device)
    return torch.zeros_like(tensor, dtype=torch.uint8), scales


@cache
def _codebook(signed: bool) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=signed)

"""Adam's moments in 8 bits, block by block (Dettmers et al., 2022)."""

from functools import cache

import torch
from torch import Tensor

from trimtab.models.hub_kernels import import_bitsandbytes

SMALLEST = 4096
"""A smaller tensor stays in float32."""
_BLOCK = 256


def quantized(tensor: Tensor, *, signed: bool) -> tuple[Tensor, Tensor]:
    """The codes, and a scale for each block."""
    codes, scales = torch.ops.bitsandbytes.quantize_blockwise(tensor, _levels(signed).to(tensor.device), _BLOCK)
    # A second moment rounds to 0 long before its first does, and Adam would then divide by epsilon alone.
    return codes if signed else codes.clamp_(min=1), scales


def restored(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    levels = _levels(signed).to(codes.device)
    return torch.ops.bitsandbytes.dequantize_blockwise(codes, scales, levels, _BLOCK, torch.float32)


def zeros_like(tensor: Tensor) -> tuple[Tensor, Tensor]:
    _levels(True), _levels(False)  # This registers the operators.
    scales = torch.zeros(-(-tensor.numel() // _BLOCK), device=tensor.device)
    return torch.zeros_like(tensor, dtype=torch.uint8), scales


@cache
def _levels(signed: bool) -> Tensor:
    import_bitsandbytes()
    from bitsandbytes.functional import create_dynamic_map

    return create_dynamic_map(signed=signed)

"""Encodes weights in GGML's tensor types, and chooses each tensor's type for a `--quantize` value.

The `gguf` package encodes the simple types, but only decodes the K-quants, which are therefore encoded here. A K-quant
divides a row into blocks of 256 weights, and each block into groups. A group has its own scale, which is itself stored
as a small integer times the block's float16 scale.
"""

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

_BLOCK = 256
_PLAIN_TYPES = {"f32": TensorType.F32, "f16": TensorType.F16, "bf16": TensorType.BF16, "q8_0": TensorType.Q8_0}
_FOR_SHORT_ROWS = {TensorType.Q4_K: TensorType.Q5_0, TensorType.Q6_K: TensorType.Q8_0}
"""The type that replaces each K-quant if a row is not of whole blocks. These have blocks of 32."""
_FLOAT_DTYPES = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}
_EXTRA_LEVELS = (-1.0, -0.6, -0.3, 0.0, 0.3, 0.6, 1.0)
"""Each group's scale is searched from grids with this many more levels. More than zero clips the extreme weights."""


def tensor_type(quantize: str, name: str, shape: tuple[int, ...], num_layers: int, *, is_head: bool) -> TensorType:
    """Return the type of the GGUF tensor `name`. Norms, biases and a mixture's router always stay in float32."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return TensorType.F32
    chosen = _q4_k_m_type(name, num_layers, is_head=is_head) if quantize == "q4_k_m" else _PLAIN_TYPES[quantize]
    for candidate in (chosen, _FOR_SHORT_ROWS.get(chosen, chosen)):
        if shape[-1] % gguf.GGML_QUANT_SIZES[candidate][0] == 0:
            return candidate
    return TensorType.F16


def _q4_k_m_type(name: str, num_layers: int, *, is_head: bool) -> TensorType:
    """Q4_K_M is a mixture of types. It has more bits for the LM head, and for two projections in half the layers."""
    if is_head:
        return TensorType.Q6_K
    if ".attn_v." in name or ".attn_qkv." in name or ".ffn_down" in name:
        layer, eighth = int(name.split(".")[1]), num_layers // 8
        if not eighth <= layer < 7 * num_layers // 8 or (layer - eighth) % 3 == 2:
            return TensorType.Q6_K
    return TensorType.Q4_K


def encode_rows(rows: Tensor, kind: TensorType) -> np.ndarray:
    """Return the bytes of float32 `rows` of [rows, columns], as [rows, bytes per row]."""
    if kind in _FLOAT_DTYPES:
        return rows.to(_FLOAT_DTYPES[kind]).contiguous().view(torch.uint8).numpy()
    if kind == TensorType.Q6_K:
        return _encode_q6_k(rows.reshape(-1, _BLOCK)).reshape(len(rows), -1).numpy()
    if kind == TensorType.Q4_K:
        return _encode_q4_k(rows.reshape(-1, _BLOCK)).reshape(len(rows), -1).numpy()
    with np.errstate(all="ignore"):  # The caller checks the decoded values for an overflow.
        return gguf.quantize(rows.contiguous().numpy(), kind)


def decode_rows(data: np.ndarray, kind: TensorType) -> Tensor:
    """Return the float32 values that llama.cpp reads from the bytes that `encode_rows` gave."""
    if kind in _FLOAT_DTYPES:
        return torch.from_numpy(data).view(_FLOAT_DTYPES[kind]).float()
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(data, kind))


def _encode_q4_k(blocks: Tensor) -> Tensor:
    """Encode [blocks, 256] as Q4_K, in which a weight is `scale × level − offset` for a group of 32."""
    groups = blocks.reshape(-1, 8, 32)
    scales, offsets = _fit_scales_and_offsets(groups)
    scale_unit, scale_codes = _as_multiples(scales, scales.amax(1, keepdim=True) / 63, 0, 63)
    offset_unit, offset_codes = _as_multiples(offsets, offsets.amax(1, keepdim=True) / 63, 0, 63)
    shifted = groups + offset_unit.float() * offset_codes
    levels = (shifted * _inverse(scale_unit.float() * scale_codes)).round_().clamp_(0, 15).to(torch.uint8)

    # The last four groups' 6-bit codes are split: four bits in a byte of their own, and two above the first four's.
    codes = torch.stack([scale_codes, offset_codes], 1).to(torch.uint8).reshape(-1, 2, 2, 4)
    first, last = codes[:, :, 0], codes[:, :, 1]
    parts = [_bytes(scale_unit), _bytes(offset_unit), first | (last >> 4 << 6), _pack(last & 15, 4)]
    parts.append(_pack(levels.reshape(-1, 4, 2, 32), 4))
    return torch.cat([part.flatten(1) for part in parts], 1)


def _fit_scales_and_offsets(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Return each group's scale and offset, neither negative, as [blocks, groups, 1].

    Each candidate grid assigns the weights to levels, and weighted least squares then fits a line to those. Large
    weights count more, because the model's output is more sensitive to them.
    """
    importance = groups.abs() + groups.square().mean(-1, keepdim=True).sqrt()
    importance *= _inverse(importance.sum(-1, keepdim=True))
    mean = _dot(importance, groups)
    centered = groups - mean
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    span = groups.amax(-1, keepdim=True) - low
    fractions = (groups - low) * _inverse(span)
    best_scale, best_offset, best_error = span / 15, -low, torch.full_like(span, torch.inf)
    for extra in (*_EXTRA_LEVELS, None):
        # The last candidate refines the best so far.
        levels = (groups + best_offset) * _inverse(best_scale) if extra is None else fractions * (15 + extra)
        weighted = importance * levels.round_().clamp_(0, 15)
        mean_level, covariance = weighted.sum(-1, keepdim=True), _dot(weighted, centered)
        mean_square = _dot(weighted, levels)
        variance = mean_square - mean_level.square()
        offset = (covariance * _inverse(variance) * mean_level - mean).clamp_(min=0)
        scale = ((covariance + (mean + offset) * mean_level) * _inverse(mean_square)).clamp_(min=0)
        # This is the weighted squared error, less the weights' own variance, which is the same for every candidate.
        error = scale * (scale * variance - 2 * covariance) + (scale * mean_level - offset - mean).square()
        is_better = error < best_error
        best_scale, best_offset = scale.where(is_better, best_scale), offset.where(is_better, best_offset)
        best_error = error.where(is_better, best_error)
    return best_scale, best_offset


def _encode_q6_k(blocks: Tensor) -> Tensor:
    """Encode [blocks, 256] as Q6_K, in which a weight is `scale × level` for a group of 16, with levels from −32."""
    groups = blocks.reshape(-1, 16, 16)
    scales = _fit_signed_scales(groups)
    unit, codes = _as_multiples(scales, _extreme(scales, 1) / -128, -128, 127)
    levels = ((groups * _inverse(unit.float() * codes)).round_().clamp_(-32, 31) + 32).to(torch.uint8)
    low_bits, high_bits = _pack((levels & 15).reshape(-1, 2, 2, 64), 4), _pack((levels >> 4).reshape(-1, 2, 4, 32), 2)
    parts = [low_bits, high_bits, _bytes(codes.to(torch.int8)), _bytes(unit)]
    return torch.cat([part.flatten(1) for part in parts], 1)


def _fit_signed_scales(groups: Tensor) -> Tensor:
    """Return each group's scale, by least squares. Its sign gives the extreme weight the side that has more levels."""
    extreme = _extreme(groups, -1)
    fractions = groups * _inverse(extreme)
    best_scale, best_gain = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for reach in (30.0, 30.5, 31.0, 31.4, 31.7, 32.0, 32.3, 32.7):
        levels = (fractions * -reach).round_().clamp_(-32, 31)
        correlation = _dot(levels, groups)
        scale = correlation * _inverse(_dot(levels, levels))
        gain = scale * correlation
        best_scale, best_gain = scale.where(gain > best_gain, best_scale), gain.maximum(best_gain)
    return best_scale


def _as_multiples(values: Tensor, unit: Tensor, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    """Return `unit` in float16, and the whole multiples of it that are nearest to `values`."""
    unit = unit.half()
    return unit, (values * _inverse(unit.float())).round_().clamp_(lowest, highest)


def _pack(values: Tensor, bits: int) -> Tensor:
    """Pack [..., 8 / bits, n] into bytes of [..., n], with the first in the lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (values << shifts).sum(-2, dtype=torch.uint8)


def _extreme(values: Tensor, dim: int) -> Tensor:
    """Return the value of the largest magnitude, with its sign."""
    low, high = values.amin(dim, keepdim=True), values.amax(dim, keepdim=True)
    return high.where(high > -low, low)


def _inverse(values: Tensor) -> Tensor:
    """Return the reciprocals, with zero for that of zero, as in a group whose weights are all equal."""
    return values.reciprocal().nan_to_num_(nan=torch.nan, posinf=0, neginf=0)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)

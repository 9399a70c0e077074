"""A decode step of a hybrid model's recurrent layers, on Triton kernels.

Each advances the states of the first `num_running` [1] sequences in place. `models/scan_rules.py` has the formulas.
"""

from typing import Any

import torch
from torch import Tensor

from trimtab.gpu_kernels.launch import block_size, launch_kernel, num_blocks

_STATE_ELEMENTS_PER_PROGRAM = 4096
_CHANNELS_PER_PROGRAM = 512


def convolve_step(windows: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None, num_running: Tensor) -> Tensor:
    """windows [batch, taps − 1, channels], inputs [batch, channels], weight [channels, 1, taps] → like `inputs`."""
    (batch_size, channels), out = inputs.shape, inputs.new_empty(inputs.shape)
    launch_kernel(
        "recurrence.convolve",
        (batch_size, num_blocks(channels, _CHANNELS_PER_PROGRAM)),
        *(out, windows, *_rows_with_strides(inputs), weight.contiguous(), bias, num_running),
        CHANNELS=channels,
        TAPS=weight.shape[-1],
        BLOCK=_CHANNELS_PER_PROGRAM,
    )
    return out


def delta_rule_step(states: Tensor, num_running: Tensor, *inputs: Tensor) -> Tensor:
    """states [batch, heads, key size, value size] → [batch, heads, value size]. The inputs are `GatedDeltaRule`'s."""
    (batch_size, heads, key_dim, value_dim), (_, key, value, *_) = states.shape, inputs
    out, block_value = value.new_empty(value.shape), _block_across(value_dim, key_dim)
    launch_kernel(
        "recurrence.delta_rule",
        (num_blocks(value_dim, block_value), heads, batch_size),
        *(out, states, *_rows_with_strides(*inputs), num_running),
        HEADS=heads,
        GROUP=heads // key.shape[1],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_KEY=block_size(key_dim),
        BLOCK_VALUE=block_value,
    )
    return out


def mamba2_step(states: Tensor, num_running: Tensor, decay_rate: Tensor, skip: Tensor, *inputs: Tensor) -> Tensor:
    """states [batch, heads, head size, state size] → [batch, heads, head size]. The inputs are `Mamba2Rule`'s."""
    (batch_size, heads, head_dim, state_dim), (x, _, write, _) = states.shape, inputs
    out, block_head = x.new_empty(x.shape, dtype=torch.float32), _block_across(head_dim, state_dim)
    launch_kernel(
        "recurrence.mamba2",
        (num_blocks(head_dim, block_head), heads, batch_size),
        *(out, states, *_rows_with_strides(*inputs), decay_rate, skip, num_running),
        HEADS=heads,
        GROUP=heads // write.shape[1],
        HEAD_DIM=head_dim,
        STATE_DIM=state_dim,
        BLOCK_HEAD=block_head,
        BLOCK_STATE=block_size(state_dim),
    )
    return out


def _block_across(size: int, summed_size: int) -> int:
    """A program takes all of the dimension that it sums over, and this much of the other."""
    return min(block_size(size), max(1, _STATE_ELEMENTS_PER_PROGRAM // block_size(summed_size)))


def _rows_with_strides(*tensors: Tensor) -> list[Any]:
    """Return each tensor and the stride of its first dimension. A slice of a wider projection is not copied."""
    rows = [tensor if tensor[0].is_contiguous() else tensor.contiguous() for tensor in tensors]
    return [argument for tensor in rows for argument in (tensor, tensor.stride(0))]

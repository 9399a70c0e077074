"""Attention for a decode step on Triton kernels, which read each group's prompt once.

The kernels read every length from device memory, and the KV cache's address and size too. So one CUDA graph serves
sequences of any length, and stays valid when the cache is freed and allocated again. FlashAttention's decoding kernel
takes the cache as an argument, and has no soft cap or attention sinks in torch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimtab.cpu_kernels.ops import with_unit_stride
from trimtab.gpu_kernels.launch import block_size, launch_kernel, num_blocks

_BUSY_PROGRAMS, _MAX_SPLITS = 256, 16
"""The keys are split until there are this many programs, so that a few long sequences still occupy the whole GPU."""
_MIN_PART_TOKENS = 128
_TILE_BYTES = 2**14
"""A block of keys, of values or of queries has at most this size, which fits the 64 KiB of shared memory on a T4."""
_NO_WINDOW = 2**30


class DecodeBatch(NamedTuple):
    """The sequences of a decode step, as int64 tensors on the device. `kv_cache.DecodeInputs` describes them."""

    grid: Tensor
    """[prefixes, max_seqs_per_prefix]"""
    places: Tensor
    prefix_lengths: Tensor
    num_cached: Tensor
    num_running: Tensor


def attend_decoding(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    stores: Tensor,
    batch: DecodeBatch,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Return [batch, heads, value width], and append `key` and `value` [batch, kv_heads, width] to the KV cache.

    `stores` [2, 3] has the address, the slots and the tokens per slot of the layer's prefixes, and of its sequences.
    A `value` that is narrower than the key must be the key's first features, and the cache then holds only keys.
    """
    query, key, value = map(with_unit_stride, (query, key, value))
    (batch_size, heads, width), (_, kv_heads, value_width) = query.shape, value.shape
    (num_prefixes, members), group = batch.grid.shape, heads // kv_heads
    block_value = block_size(value_width, smallest=16)
    max_tile_rows = min(64, max(16, _TILE_BYTES // (block_value * query.element_size())))
    prefix_splits, own_splits = (_count_splits(slots * kv_heads) for slots in (num_prefixes, batch_size))
    num_parts = prefix_splits + own_splits
    constants: dict[str, Any] = {"KV_HEADS": kv_heads, "GROUP": group, "WIDTH": width, "VALUE_WIDTH": value_width}
    constants |= {"SOFTCAP": softcap and float(softcap), "PARTS": num_parts}
    constants |= {"STEP": _MIN_PART_TOKENS, "BLOCK_VALUE": block_value}
    outputs = query.new_empty(batch_size, heads, num_parts, value_width, dtype=torch.float32)
    logsumexps = query.new_empty(batch_size, heads, num_parts, dtype=torch.float32)
    lengths = batch.prefix_lengths, batch.num_cached, batch.num_running

    for store, grid, slots, sharing, splits, first_part in (
        (stores[0], batch.grid, num_prefixes, members, prefix_splits, 0),
        (stores[1], None, batch_size, 1, own_splits, prefix_splits),
    ):
        block_rows = min(max_tile_rows, block_size(sharing * group, smallest=16))
        launch_kernel(
            "attention.attend_part",
            (slots * num_blocks(sharing * group, block_rows), kv_heads, splits),
            *(outputs, logsumexps, *_with_strides(query), store, grid, batch.places, *lengths),
            *(first_part, float(scale), window or _NO_WINDOW),
            MEMBERS=sharing,
            SPLITS=splits,
            BLOCK_ROWS=block_rows,
            BLOCK_KEYS=max_tile_rows,
            BLOCK_ROTARY=block_size(width - value_width, smallest=16),
            **constants,
            num_stages=2,
        )
    out = query.new_empty(batch_size, heads, value_width)
    launch_kernel(
        "attention.merge_parts",
        (batch_size, heads),
        *(out, outputs, logsumexps, *_with_strides(query), *_with_strides(key), *_with_strides(value)),
        *(sinks, stores[1], *lengths, float(scale)),
        PREFIX_SPLITS=prefix_splits,
        BLOCK_PARTS=block_size(num_parts),
        BLOCK_WIDTH=block_size(width),
        **constants,
    )
    return out


def _count_splits(programs: int) -> int:
    return min(_MAX_SPLITS, block_size(num_blocks(_BUSY_PROGRAMS, programs)))


def _with_strides(heads: Tensor) -> tuple[Any, ...]:
    return heads, *heads.stride()[:2]

"""Our attention inside stock models. A forward pass brings a layout, which knows who attends to whom."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from trimtab.core.records import Ids
from trimtab.cpu_kernels import attention as compiled
from trimtab.models.kernels import KernelConfig
from trimtab.models.packing import Branch

_MASK_ALIGNMENT = 16
"""Memory-efficient SDPA pads a mask whose rows are not aligned, and each layer then saves its own padded copy."""


@dataclass(frozen=True)
class AttentionParams:
    index: int
    scale: float
    window: int | None
    """A token sees itself and the `window − 1` before it."""
    softcap: float | None


class AttentionBackend(Protocol):
    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All four are [tokens, heads, head size]. Keys and values may have fewer heads."""


def register() -> str:
    """The name to give transformers as `attn_implementation`."""
    AttentionInterface.register("trimtab", _attend)
    return "trimtab"


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    trimtab_attention: AttentionBackend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    layer = AttentionParams(module.layer_idx, scaling, sliding_window, softcap)  # type: ignore[arg-type]
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return trimtab_attention.attend(layer, query, key, value).unsqueeze(0), None


def soft_cap(scores: Tensor, softcap: float | None) -> Tensor:
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


class TreeAttention:
    """Each branch gathers the keys and values along its path, and attends causally, aligned at the bottom right."""

    def __init__(
        self, branches: Sequence[Branch], device: torch.device, kernels: KernelConfig, ahead: Ids | None = None
    ) -> None:
        """`ahead` [tokens] is how many later tokens of its branch each token attends to as well."""
        self._kernels = kernels
        self._query_lengths = [branch.length for branch in branches]
        self._key_lengths = [len(branch.path) for branch in branches]
        self._paths = torch.from_numpy(np.concatenate([branch.path for branch in branches])).to(device)
        parts = [] if ahead is None else np.split(ahead, np.cumsum(self._query_lengths)[:-1])
        self._ahead = {number: torch.from_numpy(part).to(device) for number, part in enumerate(parts) if part.any()}
        # Two tensors, even where they are equal: given one tensor twice, varlen_attn may choose cuDNN.
        self._query_starts, self._key_starts = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
            for lengths in (self._query_lengths, self._key_lengths)
        )
        self._masks: dict[tuple[int | None, ...], Tensor] = {}
        self._compiled = None
        if kernels.use_cpu_kernels:
            later = torch.from_numpy(ahead).to(device, torch.long) if ahead is not None else None
            self._compiled = compiled.Branches(self._query_starts, self._key_starts, self._paths, later)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        at_once = layer.softcap is None and not self._ahead and self._kernels.has_varlen(query)
        if self._compiled and not at_once and layer.softcap is None and compiled.supports_attention(query):
            return compiled.attend_tree(query, key, value, self._compiled, layer.window, layer.scale)
        key, value = key.index_select(0, self._paths), value.index_select(0, self._paths)
        if at_once:
            return self._all_branches(layer, query, key, value)
        branches = zip(
            query.split(self._query_lengths), key.split(self._key_lengths), value.split(self._key_lengths), strict=True
        )
        return torch.cat([self._one_branch(layer, number, *branch) for number, branch in enumerate(branches)])

    def _all_branches(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return varlen.varlen_attn(  # type: ignore[return-value]
            query.contiguous(),
            key,
            value,
            self._query_starts,
            self._key_starts,
            max(self._query_lengths),
            max(self._key_lengths),
            scale=layer.scale,
            window_size=(-1 if layer.window is None else layer.window - 1, 0),
            **_grouped_query_option(varlen.varlen_attn),
        )

    def _one_branch(self, layer: AttentionParams, number: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        window = layer.window if layer.window is not None and layer.window < len(key) else None
        is_square = len(query) == len(key) and window is None and layer.softcap is None and number not in self._ahead
        mask = None if is_square else self._mask(number, query, len(key), window)
        query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
        on_cpu = self._kernels.device == "cpu"
        if layer.softcap is not None or not on_cpu:
            # Only the CPU's fused kernel takes a mask together with grouped heads.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        if layer.softcap is not None:
            # Recomputed in the backward pass, since the scores are quadratic in length.
            output = checkpoint(_capped, layer, query, key, value, mask, use_reentrant=False, preserve_rng_state=False)
        else:
            output = scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_square, scale=layer.scale, enable_gqa=on_cpu
            )
        return output.squeeze(0).transpose(0, 1)

    def _mask(self, number: int, query: Tensor, keys: int, window: int | None) -> Tensor:
        """[queries, keys], to add to the scores. All layers share it."""
        shape = len(query), keys, window, number if number in self._ahead else None
        if shape not in self._masks:
            places = torch.arange(keys, device=query.device)
            distance = places[keys - len(query) :, None] - places
            earliest = -self._ahead[number][:, None] if number in self._ahead else 0
            hidden = (distance < earliest) | (distance >= (window or keys))
            aligned = query.new_zeros(len(query), keys + -keys % _MASK_ALIGNMENT)
            self._masks[shape] = aligned[:, :keys].masked_fill_(hidden, -torch.inf)
        return self._masks[shape]


@cache
def _grouped_query_option(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """Return the argument that allows fewer key heads than query heads.

    The kernel has always taken them. torch 2.11 passes them on as they are, and later releases want a flag.
    """
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _capped(layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    scores = soft_cap(query @ key.mT * layer.scale, layer.softcap) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value

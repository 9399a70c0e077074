"""Replaces the attention function of stock transformers models, and implements tree attention.

Each forward pass is given an `AttentionBackend`, which knows which tokens attend to which. The learner's backend is
`TreeAttention`. The sampler's backends, which also read and write the KV cache, are in `sampler/kv_cache.py`.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from trimtab.cpu_kernels import attention as cpu_attention
from trimtab.models.kernels import KernelConfig
from trimtab.models.latent_attention import LatentAttention
from trimtab.models.packing import Branch, Lookahead

_MASK_ALIGNMENT = 16
"""Memory-efficient SDPA pads a mask whose stride is not aligned, and each layer then saves its own padded copy."""


@dataclass(frozen=True)
class AttentionParams:
    """The attention settings of the decoder layer with this `index`."""

    index: int
    scale: float
    window: int | None
    """With a sliding window, a token attends to itself and the `window - 1` tokens before it."""
    softcap: float | None
    sinks: Tensor | None = None
    """[heads]: the score of an attention sink, which takes part in each softmax and has a value of zero."""
    latent: LatentAttention | None = None
    """With latent attention, the layer that can expand the compressed vectors, which are given as key and value."""

    @property
    def score_rule(self) -> cpu_attention.ScoreRule:
        return cpu_attention.ScoreRule(self.window, self.scale, self.softcap)


class AttentionBackend(Protocol):
    """Computes attention for every layer of one forward pass."""

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return [tokens, heads, head_dim], like `query`. `key` and `value` are [tokens, kv_heads, head_dim]."""


def register_attention() -> str:
    """Register trimtab's attention function with transformers, and return its `attn_implementation` name."""
    AttentionInterface.register("trimtab", _attention_forward)
    return "trimtab"


def _attention_forward(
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
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    latent = module if isinstance(module, LatentAttention) else None
    layer = AttentionParams(module.layer_idx, scaling, sliding_window, softcap, s_aux, latent)  # type: ignore[arg-type]
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return trimtab_attention.attend(layer, query, key, value).unsqueeze(0), None


def soft_cap(scores: Tensor, softcap: float | None) -> Tensor:
    """Return softcap · tanh(scores / softcap), as in Gemma 2, or the scores themselves if there is no cap."""
    return scores if softcap is None else torch.tanh(scores / softcap) * softcap


class TreeAttention:
    """Attention over a prefix tree: each branch attends causally to the keys and values on its path from the root.

    A branch is the end of its path, so the causal mask is aligned at the bottom right. With `lookahead`, an image's
    tokens also attend to the rest of that image.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        device: torch.device,
        kernels: KernelConfig,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._kernels = kernels
        self._query_lengths = [branch.length for branch in branches]
        self._key_lengths = [len(branch.path) for branch in branches]
        self._paths = torch.from_numpy(np.concatenate([branch.path for branch in branches])).to(device)
        is_mixed = lookahead is not None and lookahead.only_in_windows
        self._causal = TreeAttention(branches, device, kernels) if is_mixed else None
        by_branch = [] if lookahead is None else np.split(lookahead.counts, np.cumsum(self._query_lengths)[:-1])
        self._lookahead = {i: torch.from_numpy(part).to(device) for i, part in enumerate(by_branch) if part.any()}
        # Two tensors, even where they are equal: given one tensor twice, varlen_attn may choose cuDNN.
        self._cu_seqlens_q = torch.tensor([0, *accumulate(self._query_lengths)], dtype=torch.int32, device=device)
        self._cu_seqlens_k = torch.tensor([0, *accumulate(self._key_lengths)], dtype=torch.int32, device=device)
        self._masks: dict[tuple[int | None, ...], Tensor] = {}
        self._cpu_tree = None
        if kernels.use_cpu_kernels:
            counts = None if lookahead is None else torch.from_numpy(lookahead.counts).to(device, torch.long)
            self._cpu_tree = cpu_attention.TreeIndices(self._cu_seqlens_q, self._cu_seqlens_k, self._paths, counts)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.latent:
            return layer.latent.attend_expanded(partial(self._attend, replace(layer, latent=None)), query, key)
        if self._causal and layer.window is None:
            return self._causal.attend(layer, query, key, value)
        return self._attend(layer, query, key, value)

    def _attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        is_plain = layer.softcap is None and layer.sinks is None and not self._lookahead
        use_varlen = is_plain and self._kernels.has_varlen(query)
        if self._cpu_tree and not use_varlen and cpu_attention.supports_attention(query):
            return cpu_attention.attend_tree(query, key, value, self._cpu_tree, layer.score_rule, layer.sinks)
        key, value = _GatherPaths.apply(key, value, self._paths)
        if use_varlen:
            return self._attend_varlen(layer, query, key, value)
        branches = zip(
            query.split(self._query_lengths), key.split(self._key_lengths), value.split(self._key_lengths), strict=True
        )
        return torch.cat([self._attend_branch(layer, index, *tensors) for index, tensors in enumerate(branches)])

    def _attend_varlen(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute all the branches in one call of FlashAttention."""
        return varlen.varlen_attn(  # type: ignore[return-value]
            query.contiguous(),
            key,
            value,
            self._cu_seqlens_q,
            self._cu_seqlens_k,
            max(self._query_lengths),
            max(self._key_lengths),
            scale=layer.scale,
            window_size=(-1 if layer.window is None else layer.window - 1, 0),
            **_gqa_option(varlen.varlen_attn),
        )

    def _attend_branch(self, layer: AttentionParams, branch: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Compute one branch with SDPA, or with eager attention if the scores are soft-capped."""
        window = layer.window if layer.window is not None and layer.window < len(key) else None
        is_capped = layer.softcap is not None
        has_sinks, head_dim = layer.sinks is not None, query.shape[-1]
        needs_mask = window is not None or is_capped or has_sinks or branch in self._lookahead
        is_causal = len(query) == len(key) and not needs_mask
        mask = None if is_causal else self._mask(branch, query, len(key), window, has_sinks=has_sinks)
        if layer.sinks is not None:
            query, key, value = _append_sink(layer.sinks / layer.scale, query, key, value)
        query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
        on_cpu = self._kernels.device == "cpu"
        if is_capped or not on_cpu:
            # Only the CPU's fused kernel takes a mask together with grouped-query attention.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        if is_capped:
            # The scores are quadratic in length, so the backward pass recomputes them.
            output = checkpoint(_eager, layer, query, key, value, mask, use_reentrant=False, preserve_rng_state=False)
        else:
            output = scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_causal, scale=layer.scale, enable_gqa=on_cpu
            )
        output = output.squeeze(0).transpose(0, 1)
        return output[..., :head_dim] if has_sinks else output

    def _mask(self, branch: int, query: Tensor, num_keys: int, window: int | None, *, has_sinks: bool) -> Tensor:
        """Return a branch's additive mask [queries, keys]. It is cached, so that all the layers share it."""
        cache_key = len(query), num_keys, window, has_sinks, branch if branch in self._lookahead else None
        if cache_key not in self._masks:
            positions = torch.arange(num_keys, device=query.device)
            distance = positions[num_keys - len(query) :, None] - positions
            min_distance = -self._lookahead[branch][:, None] if branch in self._lookahead else 0
            is_masked = (distance < min_distance) | (distance >= (window or num_keys))
            width = num_keys + has_sinks  # The sink is one more key, which every token sees.
            aligned = query.new_zeros(len(query), width + -width % _MASK_ALIGNMENT)
            aligned[:, :num_keys].masked_fill_(is_masked, -torch.inf)
            self._masks[cache_key] = aligned[:, :width]
        return self._masks[cache_key]


class _GatherPaths(torch.autograd.Function):
    """Gathers the keys and values on each branch's path. Their gradients share one buffer, which saves a call."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, value: Tensor, paths: Tensor) -> tuple[Tensor, Tensor]:
        ctx.paths, ctx.shape = paths, key.shape
        return key.index_select(0, paths), value.index_select(0, paths)

    @staticmethod
    def backward(ctx: Any, grad_key: Tensor, grad_value: Tensor) -> tuple[Tensor, Tensor, None]:
        of_key, of_value = grad_key.new_zeros(2, *ctx.shape)
        return of_key.index_add_(0, ctx.paths, grad_key), of_value.index_add_(0, ctx.paths, grad_value), None


def _append_sink(scores: Tensor, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Express attention sinks as one more key, so that SDPA's fused kernels compute them and their gradients.

    The queries get their head's entry of `scores` as an extra feature, which only the new key has. Seven more features
    of zero keep the head size a multiple of 8.
    """
    head_dim = query.shape[-1]
    query = torch.cat([query, pad(scores.to(query.dtype)[:, None], (0, 7)).expand(len(query), -1, -1)], dim=-1)
    key, value = (pad(tensor, (0, 8, 0, 0, 0, 1)) for tensor in (key, value))
    key[-1, :, head_dim] = 1
    return query, key, value


@cache
def _gqa_option(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """Return the argument that allows fewer KV heads than query heads. torch 2.11 needs none, and later ones do."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def _eager(layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Return softmax(soft_cap(scale · query @ key.T) + mask) @ value, for tensors of [1, heads, tokens, head_dim]."""
    scores = soft_cap(query @ key.mT * layer.scale, layer.softcap) + mask
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value

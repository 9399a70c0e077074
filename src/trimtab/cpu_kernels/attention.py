"""The compiled attention kernels: one for a prefix tree, and one for a decoding step over the KV cache.

A query is [tokens, heads, head_dim], and keys and values are [tokens, kv_heads, head_dim]. The kernels compute
in float32. They widen a KV cache in bfloat16 as they read it, and other tensors in bfloat16 are widened beforehand.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trimtab.cpu_kernels.allocation import new_result
from trimtab.cpu_kernels.ops import Argument, call_kernel, with_unit_stride

_MAX_HEADS, _MAX_HEAD_DIM = 192, 256  # BLOCK_Q and MAX_HEAD_DIM in attention.c.
_NO_WINDOW = 2**30


def supports_attention(query: Tensor) -> bool:
    is_supported = query.is_cpu and query.dtype in (torch.float32, torch.bfloat16) and query.numel() > 0
    return is_supported and query.shape[1] <= _MAX_HEADS and query.shape[2] <= _MAX_HEAD_DIM


@dataclass(frozen=True)
class TreeIndices:
    """The branches of a prefix tree, as the kernel takes them."""

    starts: Tensor
    """int32 [branches + 1]: where each branch's queries begin."""
    path_starts: Tensor
    """int32 [branches + 1]: where each branch's part of `paths` begins."""
    paths: Tensor
    """int64: the indices of the keys that each branch attends to, of which the last are its own."""
    lookahead: Tensor | None
    """int64 [tokens]: the number of later tokens that each token also attends to."""


class ScoreRule(NamedTuple):
    """How a layer turns products of queries and keys into scores."""

    window: int | None
    scale: float
    softcap: float | None

    def arguments(self) -> tuple[Argument, ...]:
        return self.window or _NO_WINDOW, float(self.scale), float(self.softcap or 0)


def attend_tree(
    query: Tensor, key: Tensor, value: Tensor, tree: TreeIndices, rule: ScoreRule, sinks: Tensor | None
) -> Tensor:
    assert tree.paths.dtype is torch.long and tree.starts.dtype is tree.path_starts.dtype is torch.int32
    settings = len(tree.starts) - 1, tree.starts, tree.path_starts, tree.paths, tree.lookahead, *rule.arguments()
    return _TreeAttentionFunction.apply(query, key, value, sinks, tree.paths, settings)


class _TreeAttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, paths: Tensor, settings: Any
    ) -> Tensor:
        output, logsumexp = _attend("attend_tree", query, key, value, sinks, settings)
        ctx.paths, ctx.settings = paths, settings
        ctx.save_for_backward(query, key, value, output, logsumexp, sinks)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Sinks need no change in the kernel, since the saved output and logsumexp include them."""
        *tensors, sinks = ctx.saved_tensors
        grad_output, query, key, value, output, logsumexp = (tensor.float() for tensor in (grad_output, *tensors))
        grad_query = new_result(query, query.shape)
        path_grads = new_result(key, (2, len(ctx.paths), *key.shape[1:])).zero_()  # Per entry of `paths`.
        saved = output.contiguous(), logsumexp.contiguous(), *_qkv_arguments(query, key, value)
        call_kernel("attend_tree_backward", grad_query, *path_grads, grad_output.contiguous(), *saved, *ctx.settings)
        grad_key, grad_value = (
            new_result(key, key.shape).zero_().index_add_(0, ctx.paths, grad) for grad in path_grads
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_sinks = -((sinks - logsumexp).exp() * (grad_output * output).sum(-1)).sum(0)
        return grad_query, grad_key, grad_value, grad_sinks, None, None


def attend_cached(
    query: Tensor, key: Tensor, value: Tensor, cache: tuple[Argument, ...], sinks: Tensor | None
) -> Tensor:
    """Attend with one new token per sequence, and append its key and value to the KV cache."""
    return _attend("attend_cached", query, key, value, sinks, cache)[0]


def _attend(
    kernel: str, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, others: tuple[Argument, ...]
) -> tuple[Tensor, Tensor]:
    """Return the output in the query's dtype, and each softmax's logsumexp [tokens, heads]."""
    output, logsumexp = (new_result(query, shape) for shape in (query.shape, query.shape[:2]))
    call_kernel(kernel, output, logsumexp, *_qkv_arguments(query.float(), key.float(), value.float()), *others)
    if sinks is not None:
        _include_sinks(output, logsumexp, sinks.float())
    return output.to(query.dtype), logsumexp


def _include_sinks(output: Tensor, logsumexp: Tensor, sinks: Tensor) -> None:
    """Add exp(sinks) [heads] to each softmax's denominator, in place."""
    output.mul_((logsumexp - sinks).sigmoid().unsqueeze(-1))
    logsumexp.copy_(logsumexp.logaddexp(sinks))


def kv_cache_arguments(prefixes: Tensor, sequences: Tensor, metadata: Tensor, rule: ScoreRule) -> tuple[Argument, ...]:
    """Return one layer's KV cache as the kernels take it.

    `prefixes` has the shared prompts and `sequences` each sequence's own tokens, both as [2, slots, kv_heads, tokens,
    head_dim]. `metadata` [3, batch] has each sequence's prefix slot, its prefix's length and its own cached length.
    """
    stores = prefixes, prefixes.shape[1], prefixes.shape[3], sequences, sequences.shape[1], sequences.shape[3]
    return metadata.shape[1], *stores, int(prefixes.dtype is torch.bfloat16), metadata, *rule.arguments()


def _qkv_arguments(query: Tensor, key: Tensor, value: Tensor) -> tuple[Argument, ...]:
    (_, heads, head_dim), kv_heads = query.shape, key.shape[1]
    assert value.shape == key.shape and key.shape[2] == head_dim and heads % kv_heads == 0
    query, key, value = with_unit_stride(query), with_unit_stride(key), with_unit_stride(value)
    return query, *query.stride()[:2], key, *key.stride()[:2], value, *value.stride()[:2], heads, kv_heads, head_dim

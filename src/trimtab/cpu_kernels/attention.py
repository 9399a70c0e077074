"""Attention over a tree of branches, and over a decoding cache. Queries, keys and values are [tokens, heads, width]."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimtab.cpu_kernels.ops import Argument, call_kernel, dense_rows, is_cpu_float32

_WIDEST, _LARGEST_GROUP = 256, 192
_NO_WINDOW = 2**30


def supports_attention(query: Tensor) -> bool:
    return is_cpu_float32(query) and query.shape[1] <= _LARGEST_GROUP and query.shape[2] <= _WIDEST


@dataclass(frozen=True)
class Branches:
    starts: Tensor
    """int32 [branches + 1]: where each branch's queries begin."""
    path_starts: Tensor
    """int32 [branches + 1]: where its part of `paths` begins."""
    paths: Tensor
    """The keys that each branch attends to, of which the last are its own."""
    ahead: Tensor | None


def attend_tree(query: Tensor, key: Tensor, value: Tensor, tree: Branches, window: int | None, scale: float) -> Tensor:
    assert tree.paths.dtype is torch.long and tree.starts.dtype is tree.path_starts.dtype is torch.int32
    settings = len(tree.starts) - 1, tree.starts, tree.path_starts, tree.paths, tree.ahead, window or _NO_WINDOW
    return _Tree.apply(query, key, value, tree.paths, (*settings, float(scale)))


class _Tree(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, paths: Tensor, settings: tuple[Argument, ...]
    ) -> Tensor:
        output, log_totals = query.new_empty(query.shape), query.new_empty(query.shape[:2])
        call_kernel("attend_tree", output, log_totals, *_heads(query, key, value), *settings)
        context.paths, context.settings = paths, settings
        context.save_for_backward(query, key, value, output, log_totals)
        return output

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_totals = context.saved_tensors
        to_query, by_path = query.new_empty(query.shape), key.new_zeros(2, len(context.paths), *key.shape[1:])
        known = upstream.contiguous(), output.contiguous(), log_totals.contiguous(), *_heads(query, key, value)
        call_kernel("attend_tree_backward", to_query, *by_path, *known, *context.settings)
        return to_query, *(key.new_zeros(key.shape).index_add_(0, context.paths, each) for each in by_path), None, None


def attend_cached(query: Tensor, key: Tensor, value: Tensor, cache: tuple[Argument, ...]) -> Tensor:
    """One new token a row, whose key and value are filed in the cache."""
    output, log_totals = query.new_empty(query.shape), query.new_empty(query.shape[:2])
    call_kernel("attend_cached", output, log_totals, *_heads(query, key, value), *cache)
    return output


def kv_cache_arguments(
    prefixes: Tensor, lines: Tensor, places: Tensor, window: int | None, scale: float
) -> tuple[Argument, ...]:
    """`places` [3, rows] has each row's prefix, that prefix's length, and how many tokens its line holds.

    The stores are [2, slots, heads, tokens, width].
    """
    stores = prefixes, prefixes.shape[1], prefixes.shape[3], lines, lines.shape[1], lines.shape[3]
    return places.shape[1], *stores, places, window or _NO_WINDOW, float(scale)


def _heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Argument, ...]:
    (_, heads, width), shape = query.shape, key.shape
    assert value.shape == shape and shape[2] == width and heads % shape[1] == 0
    assert query.dtype is key.dtype is value.dtype
    query, key, value = dense_rows(query), dense_rows(key), dense_rows(value)
    return query, *query.stride()[:2], key, *key.stride()[:2], value, *value.stride()[:2], heads, shape[1], width

"""Keys and values for decoding: one copy for each prompt, and one for each sequence's own tokens."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trimtab.core.records import Ids
from trimtab.cpu_kernels.attention import attend_cached, kv_cache_arguments
from trimtab.models.attention import AttentionParams, TreeAttention, soft_cap
from trimtab.models.kernels import KernelConfig
from trimtab.models.packing import Branch, PrefixTree
from trimtab.sampler.cache_shape import CacheShape


class KVCache:
    """Each store is [2, slots, heads, tokens, width]. There is one a layer, so that resizing needs little room."""

    def __init__(
        self, shape: tuple[int, int, int], extent: CacheShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        layers, self.heads, self._width = shape
        self._dtype, self.device = dtype, device
        self.prefixes = [self._allocate(extent.prefixes, extent.prefix_tokens) for _ in range(layers)]
        self.rows = [self._allocate(extent.sequences, extent.sequence_tokens) for _ in range(layers)]

    def move_prefix(self, source: int, target: int, tokens: int) -> None:
        for store in self.prefixes:
            store[:, target, :, :tokens] = store[:, source, :, :tokens]

    def move_sequence(self, source: int, target: int, tokens: int) -> None:
        for store in self.rows:
            store[:, target, :, :tokens] = store[:, source, :, :tokens]

    def swap_rows(self, first: int, second: int, tokens: int) -> None:
        for store in self.rows:
            held = store[:, first, :, :tokens].clone()
            store[:, first, :, :tokens] = store[:, second, :, :tokens]
            store[:, second, :, :tokens] = held

    def resize(self, extent: CacheShape) -> None:
        sizes = (
            (self.prefixes, extent.prefixes, extent.prefix_tokens),
            (self.rows, extent.sequences, extent.sequence_tokens),
        )
        for layer in range(len(self.rows)):
            for stores, slots, tokens in sizes:
                if (stores[layer].shape[1], stores[layer].shape[3]) != (slots, tokens):
                    kept, stores[layer] = stores[layer][:, :slots, :, :tokens], self._allocate(slots, tokens)
                    stores[layer][:, : kept.shape[1], :, : kept.shape[3]] = kept

    def _allocate(self, slots: int, tokens: int) -> Tensor:
        # Zeros, because masked entries are still multiplied, and 0 × NaN is NaN.
        return torch.zeros(2, slots, self.heads, tokens, self._width, dtype=self._dtype, device=self.device)


class PrefillAttention(TreeAttention):
    """Tree attention over new prompts, which also files each prompt's keys and values under its slot."""

    def __init__(
        self, tree: PrefixTree, slots: list[int], cache: KVCache, kernels: KernelConfig, ahead: Ids | None
    ) -> None:
        super().__init__(tree.branches, cache.device, kernels, ahead)
        self._stores = cache.prefixes
        self._sources = torch.from_numpy(np.concatenate(tree.paths)).to(cache.device)
        self._at = _entries([(slot, 0, len(path)) for slot, path in zip(slots, tree.paths, strict=True)], cache.device)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for store, new in zip(self._stores[layer.index], (key, value), strict=True):
            store[self._at] = new[self._sources]
        return super().attend(layer, query, key, value)


class ResumeAttention(TreeAttention):
    """What came between two turns, such as a tool's output. It is filed after its line's tokens, and attends to all."""

    def __init__(
        self, spans: Sequence[tuple[int, int, int, int, int]], cache: KVCache, kernels: KernelConfig, ahead: Ids | None
    ) -> None:
        """A span is a prefix's slot and length, then a line's slot and where its new tokens start and end."""
        shared = {slot: length for slot, length, *_ in spans}
        prefix_starts = dict(zip(shared, accumulate(shared.values(), initial=0), strict=False))
        branches, own_start = [], sum(shared.values())
        for prefix, length, _, start, end in spans:
            path = np.concatenate([prefix_starts[prefix] + np.arange(length), own_start + np.arange(end)])
            branches.append(Branch(end - start, path))
            own_start += end
        super().__init__(branches, cache.device, kernels, ahead)
        self._cache = cache
        self._shared = _entries([(slot, 0, length) for slot, length in shared.items()], cache.device)
        self._own = _entries([(slot, 0, end) for _, _, slot, _, end in spans], cache.device)
        self._new = _entries([span[2:] for span in spans], cache.device)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        held = []
        stores = zip(self._cache.prefixes[layer.index], self._cache.rows[layer.index], (key, value), strict=True)
        for prefixes, rows, new in stores:
            rows[self._new] = new
            held.append(torch.cat([prefixes[self._shared], rows[self._own]]))
        return super().attend(layer, query, *held)


def _entries(runs: Sequence[tuple[int, int, int]], device: torch.device) -> tuple[Tensor, slice, Tensor]:
    """An index that takes [tokens, heads, width] from half a store. A run is a slot, a start and an end."""
    slots = np.concatenate([np.full(end - start, slot) for slot, start, end in runs])
    places = np.concatenate([np.arange(start, end) for _, start, end in runs])
    return torch.from_numpy(slots).to(device), slice(None), torch.from_numpy(places).to(device)


class CompiledDecodeAttention:
    """`DecodeAttention` in one call a layer, which reads only what each row holds."""

    def __init__(self, cache: KVCache, extent: CacheShape, prefix_lengths: Tensor, ages: Tensor, seats: Tensor) -> None:
        self._cache, self._places = cache, torch.stack([seats // extent.max_seqs_per_prefix, prefix_lengths, ages])

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_cached(
            query, key, value, kv_cache_arguments(*self.of_layer(layer.index), layer.window, layer.scale)
        )

    def of_layer(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._cache.prefixes[index], self._cache.rows[index], self._places


class DecodeAttention:
    """One new token a row. The rows of a prompt attend to it together, in one matrix product.

    For that product the rows sit in a grid of [prefixes, seats]. Shapes depend on `extent` alone and no value is
    read back, so a step can be captured as a CUDA graph.
    """

    def __init__(
        self, cache: KVCache, extent: CacheShape, prefix_lengths: Tensor, ages: Tensor, seats: Tensor, occupants: Tensor
    ) -> None:
        """`ages` [rows] counts each row's cached tokens. `seats` [rows] and `occupants` [grid] are inverses."""
        device, heads = ages.device, cache.heads
        self._cache, self._extent = cache, extent
        self._sizes = [extent.prefix_tokens, extent.sequence_tokens]
        self._write_at = torch.arange(extent.sequences * heads, device=device) * cache.rows[0].shape[3]
        self._write_at += ages[:, None].expand(-1, heads).flatten()

        head = torch.arange(heads, device=device)
        self._to_grid = (occupants.view(-1, 1, extent.max_seqs_per_prefix) * heads + head[:, None]).flatten()
        prefix, seat = seats[:, None] // extent.max_seqs_per_prefix, seats[:, None] % extent.max_seqs_per_prefix
        self._from_grid = ((prefix * heads + head) * extent.max_seqs_per_prefix + seat).flatten()

        in_prefix, in_row = (torch.arange(size, device=device) for size in self._sizes)
        self._distance = torch.cat([(prefix_lengths + ages)[:, None] - in_prefix, ages[:, None] - in_row], dim=1)
        self._unwritten = torch.cat([in_prefix >= prefix_lengths[:, None], in_row > ages[:, None]], dim=1)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, width = key.shape
        extent, prefixes, own = self._extent, self._cache.prefixes[layer.index], self._cache.rows[layer.index]
        prefix_keys, prefix_values = prefixes[:, : extent.prefixes, :, : extent.prefix_tokens].flatten(1, 2).unbind()
        own_keys, own_values = own[:, :rows, :, : extent.sequence_tokens].flatten(1, 2).unbind()
        for store, new in zip(own.view(2, -1, width).unbind(), (key, value), strict=True):
            # Not index_copy_, which on MPS goes through the whole store before torch 2.13.
            store.index_put_((self._write_at,), new.reshape(-1, width))

        queries = query.reshape(rows * heads, -1, width)
        parts = self._shared(_scores, queries, prefix_keys.mT), _scores(queries, own_keys.mT)
        scores = soft_cap(torch.cat(parts, dim=-1).mul_(layer.scale), layer.softcap)
        weights = scores.add_(self._mask(layer.window, heads, scores.dtype)).softmax(-1).to(value.dtype)
        on_prefix, on_own = weights.split_with_sizes(self._sizes, -1)
        return self._shared(torch.bmm, on_prefix, prefix_values).baddbmm_(on_own, own_values).view(query.shape)

    def _shared(self, times: Callable[[Tensor, Tensor], Tensor], of_rows: Tensor, of_prefixes: Tensor) -> Tensor:
        """[rows × heads, queries, a] times each row's own [prefixes × heads, a, b]."""
        grid = of_rows.index_select(0, self._to_grid).view(of_prefixes.shape[0], -1, of_rows.shape[-1])
        product = times(grid, of_prefixes).view(-1, of_rows.shape[1], of_prefixes.shape[-1])
        return product.index_select(0, self._from_grid)

    def _mask(self, window: int | None, heads: int, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            hidden = self._unwritten if window is None else self._unwritten | (self._distance >= window)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask[:, None].expand(-1, heads, -1).flatten(0, 1)[:, None]
        return self._masks[window]


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    """In float32, as the learner's kernels hold them. Qwen2's are too large for 16 bits to tell apart, or to hold."""
    if queries.is_cuda and torch.version.cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys, torch.float32)
    return torch.bmm(queries.float(), keys.float())

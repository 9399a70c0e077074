"""The built-in sampler's KV cache, and the attention backends that write and read it in prefill and decode."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.core.records import Ids
from trimtab.cpu_kernels.attention import ScoreRule, attend_cached, kv_cache_arguments
from trimtab.gpu_kernels.attention import DecodeBatch, attend_decoding
from trimtab.models.attention import AttentionParams, TreeAttention, soft_cap
from trimtab.models.cache_layout import CacheLayout, KVShape
from trimtab.models.kernels import KernelConfig
from trimtab.models.packing import Branch, Lookahead, PrefixTree
from trimtab.sampler.cache_shape import CacheShape
from trimtab.sampler.state_cache import StateCache


class KVCache:
    """The KV cache, in two parts: one slot per prompt, which a group shares, and one per sequence for its own tokens.

    Each part is a tensor of [2, slots, kv_heads, tokens, head_dim] per layer, so resizing needs little spare memory.
    With latent attention, the first size is 1. The states of any recurrent layers move with the slots.
    """

    def __init__(self, layout: CacheLayout, shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
        self._layout, self._dtype, self.device, self.shape = layout, dtype, device, shape
        layers = layout.kv.items()
        self._prefixes = {index: self._allocate(kv, shape.prefixes, shape.prefix_tokens) for index, kv in layers}
        self._sequences = {index: self._allocate(kv, shape.sequences, shape.sequence_tokens) for index, kv in layers}
        self.states = StateCache(layout.states, shape, dtype, device)
        self.stores = self._describe_stores()
        """[layers, 2, 3]: the address, the slots and the tokens per slot of each layer's two parts."""

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        """Return a layer's two parts. A layer that borrows another's writes the same keys and values there again."""
        index = self._layout.borrowed.get(index, index)
        return self._prefixes[index], self._sequences[index]

    def move_prefix(self, source: int, target: int, tokens: int) -> None:
        for kv in self._prefixes.values():
            kv[:, target, :, :tokens] = kv[:, source, :, :tokens]
        self.states.move_prefix(source, target)

    def move_sequence(self, source: int, target: int, tokens: int) -> None:
        for kv in self._sequences.values():
            kv[:, target, :, :tokens] = kv[:, source, :, :tokens]
        self.states.move_sequence(source, target)

    def swap_sequences(self, first: int, second: int, tokens: int) -> None:
        for kv in self._sequences.values():
            saved = kv[:, first, :, :tokens].clone()
            kv[:, first, :, :tokens] = kv[:, second, :, :tokens]
            kv[:, second, :, :tokens] = saved
        self.states.swap_sequences(first, second)

    def resize(self, shape: CacheShape) -> None:
        self.shape = shape
        for index in self._layout.kv:
            self._resize_layer(self._prefixes, index, shape.prefixes, shape.prefix_tokens)
            self._resize_layer(self._sequences, index, shape.sequences, shape.sequence_tokens)
        self.states.resize(shape)
        self.stores = self._describe_stores()

    def _describe_stores(self) -> Ids:
        layers = [*self._layout.kv, *self._layout.borrowed]
        stores = np.zeros((max(layers, default=-1) + 1, 2, 3), dtype=np.int64)
        for index in layers:
            for row, part in zip(stores[index], self.layer(index), strict=True):
                row[:] = 0 if isinstance(part, FakeTensor) else part.data_ptr(), part.shape[1], part.shape[3]
        return stores

    def _resize_layer(self, part: dict[int, Tensor], index: int, slots: int, tokens: int) -> None:
        old = part[index]
        if (old.shape[1], old.shape[3]) != (slots, tokens):
            part[index] = self._allocate(self._layout.kv[index], slots, tokens)
            part[index][:, : old.shape[1], :, : old.shape[3]] = old[:, :slots, :, :tokens]

    def _allocate(self, kv: KVShape, slots: int, tokens: int) -> Tensor:
        # It must start as zeros, because masked entries are still multiplied, and 0 × NaN is NaN.
        return torch.zeros(kv.tensors, slots, kv.heads, tokens, kv.head_dim, dtype=self._dtype, device=self.device)


class PrefillAttention(TreeAttention):
    """Tree attention over new prompts, which also writes each prompt's keys and values to its prefix slot."""

    def __init__(
        self, tree: PrefixTree, slots: list[int], cache: KVCache, kernels: KernelConfig, lookahead: Lookahead | None
    ) -> None:
        super().__init__(tree.branches, cache.device, kernels, lookahead)
        self._cache = cache
        self._sources = torch.from_numpy(np.concatenate(tree.paths)).to(cache.device)
        ranges = [(slot, 0, len(path)) for slot, path in zip(slots, tree.paths, strict=True)]
        self._targets = _cache_index(ranges, cache.device)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for cached, new in zip(self._cache.layer(layer.index)[0], (key, value), strict=False):
            cached[self._targets] = new[self._sources]
        return super().attend(layer, query, key, value)


class ResumeSpan(NamedTuple):
    """Where a resumed sequence is in the KV cache. Its new tokens go from `start` to `end` of its own slot."""

    prefix_slot: int
    prefix_length: int
    slot: int
    start: int
    end: int


class ResumeAttention(TreeAttention):
    """Prefill of the tokens between two turns, such as a tool's output. They attend to all that their sequence has."""

    def __init__(
        self, spans: Sequence[ResumeSpan], cache: KVCache, kernels: KernelConfig, lookahead: Lookahead | None
    ) -> None:
        # `attend` gathers the keys and values of each prefix once, and after those each sequence's own.
        prefix_lengths = {span.prefix_slot: span.prefix_length for span in spans}
        prefix_starts = dict(zip(prefix_lengths, accumulate(prefix_lengths.values(), initial=0), strict=False))
        own_start = sum(prefix_lengths.values())
        branches = []
        for span in spans:
            in_prefix = prefix_starts[span.prefix_slot] + np.arange(span.prefix_length)
            branches.append(Branch(span.end - span.start, np.concatenate([in_prefix, own_start + np.arange(span.end)])))
            own_start += span.end
        super().__init__(branches, cache.device, kernels, lookahead)
        self._cache = cache
        self._prefix_index = _cache_index([(slot, 0, length) for slot, length in prefix_lengths.items()], cache.device)
        self._own_index = _cache_index([(span.slot, 0, span.end) for span in spans], cache.device)
        self._new_index = _cache_index([(span.slot, span.start, span.end) for span in spans], cache.device)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        prefixes, sequences = self._cache.layer(layer.index)
        gathered = []
        for shared, own, new in zip(prefixes, sequences, (key, value), strict=False):
            own[self._new_index] = new
            gathered.append(torch.cat([shared[self._prefix_index], own[self._own_index]]))
        return super().attend(layer, query, gathered[0], gathered[-1])


class ChunkAttention(TreeAttention):
    """Prefill of the tokens from `start` to `end` of one prompt, whose earlier tokens are in its prefix slot."""

    def __init__(self, slot: int, start: int, end: int, cache: KVCache, kernels: KernelConfig) -> None:
        super().__init__([Branch(end - start, np.arange(end))], cache.device, kernels, None)
        self._cache = cache
        self._new_index = _cache_index([(slot, start, end)], cache.device)
        self._index = _cache_index([(slot, 0, end)], cache.device)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        gathered = []
        for cached, new in zip(self._cache.layer(layer.index)[0], (key, value), strict=False):
            cached[self._new_index] = new
            gathered.append(cached[self._index])
        return super().attend(layer, query, gathered[0], gathered[-1])


class DecodeInputs(NamedTuple):
    """The inputs of a decode step, as `SlotManager.decode_inputs` lays them out. All but the last two are [batch].

    To attend to their prompts together, the sequences have places in a grid of [prefixes, max_seqs_per_prefix].
    """

    tokens: Tensor
    prefix_lengths: Tensor
    num_cached_tokens: Tensor
    grid_indices: Tensor
    """Each sequence's place in the flattened grid."""
    position_offsets: Tensor
    grid: Tensor
    """The sequence at each place of the flattened grid."""
    num_running: Tensor
    """[1]: the number of sequences in the batch that are not padding."""

    @classmethod
    def unflatten(cls, flat: Tensor, batch_size: int) -> "DecodeInputs":
        grid_start = 5 * batch_size
        return cls._make((*flat[:grid_start].view(5, -1), flat[grid_start:-1], flat[-1:]))

    def positions(self) -> Tensor:
        return self.prefix_lengths + self.num_cached_tokens + self.position_offsets


class DecodeAttention:
    """Attention for one new token per sequence. The sequences of a prompt attend to it in one matrix multiplication.

    All shapes depend on `shape` alone and no value is read back, so a step can be captured as a CUDA graph.
    """

    def __init__(self, cache: KVCache, shape: CacheShape, inputs: DecodeInputs) -> None:
        self._arguments = cache, shape, inputs
        self._by_kv_heads: dict[int, _GroupedDecode] = {}

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if (num_heads := key.shape[1]) not in self._by_kv_heads:
            self._by_kv_heads[num_heads] = _GroupedDecode(*self._arguments, num_heads)
        attend = partial(self._by_kv_heads[num_heads].attend, layer)
        return layer.latent.attend_absorbed(attend, query, key) if layer.latent else attend(query, key, value)


class _GroupedDecode:
    """`DecodeAttention` for the layers with one number of KV heads, which share these indices and masks."""

    def __init__(self, cache: KVCache, shape: CacheShape, inputs: DecodeInputs, num_heads: int) -> None:
        num_cached, prefix_lengths = inputs.num_cached_tokens, inputs.prefix_lengths
        device, grid_width = num_cached.device, shape.max_seqs_per_prefix
        self._cache, self._shape = cache, shape
        self._sizes = [shape.prefix_tokens, shape.sequence_tokens]
        self._write_index = torch.arange(shape.sequences * num_heads, device=device) * cache.shape.sequence_tokens
        self._write_index += num_cached[:, None].expand(-1, num_heads).flatten()

        heads = torch.arange(num_heads, device=device)
        self._to_grid = (inputs.grid.view(-1, 1, grid_width) * num_heads + heads[:, None]).flatten()
        prefix, column = inputs.grid_indices[:, None] // grid_width, inputs.grid_indices[:, None] % grid_width
        self._from_grid = ((prefix * num_heads + heads) * grid_width + column).flatten()

        in_prefix, in_own = (torch.arange(size, device=device) for size in self._sizes)
        lengths = prefix_lengths + num_cached
        self._distance = torch.cat([lengths[:, None] - in_prefix, num_cached[:, None] - in_own], 1)
        self._unwritten = torch.cat([in_prefix >= prefix_lengths[:, None], in_own > num_cached[:, None]], 1)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch_size, num_heads, head_dim = key.shape
        shape, (prefixes, own) = self._shape, self._cache.layer(layer.index)
        in_prefix = prefixes[:, : shape.prefixes, :, : shape.prefix_tokens].flatten(1, 2)
        in_own = own[:, :batch_size, :, : shape.sequence_tokens].flatten(1, 2)
        prefix_keys, prefix_values, own_keys, own_values = in_prefix[0], in_prefix[-1], in_own[0], in_own[-1]
        for cached, new in zip(own.view(len(own), -1, head_dim).unbind(), (key, value), strict=False):
            # On MPS before torch 2.13, index_copy_ would go through the whole cache.
            cached.index_put_((self._write_index,), new.reshape(-1, head_dim))

        queries = query.reshape(batch_size * num_heads, -1, head_dim)
        parts = self._bmm_with_prefix(_float32_bmm, queries, prefix_keys.mT), _float32_bmm(queries, own_keys.mT)
        scores = soft_cap(torch.cat(parts, dim=-1).mul_(layer.scale), layer.softcap)
        scores.add_(self._mask(layer.window, num_heads, scores.dtype))
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks.view(num_heads, -1, 1).repeat(batch_size, 1, 1)], dim=-1)
        on_prefix, on_own, _ = scores.softmax(-1).to(value.dtype).tensor_split(list(accumulate(self._sizes)), -1)
        return self._bmm_with_prefix(torch.bmm, on_prefix, prefix_values).baddbmm_(on_own, own_values).view(query.shape)

    def _bmm_with_prefix(self, bmm: Callable[[Tensor, Tensor], Tensor], left: Tensor, by_prefix: Tensor) -> Tensor:
        """Multiply [batch × kv_heads, queries, a] by each sequence's entry of [prefixes × kv_heads, a, b]."""
        grid = left.index_select(0, self._to_grid).view(by_prefix.shape[0], -1, left.shape[-1])
        product = bmm(grid, by_prefix).view(-1, left.shape[1], by_prefix.shape[-1])
        return product.index_select(0, self._from_grid)

    def _mask(self, window: int | None, num_heads: int, dtype: torch.dtype) -> Tensor:
        """Return [batch × kv_heads, 1, keys] to add to the scores. Layers with the same sliding window share it."""
        if window not in self._masks:
            masked = self._unwritten if window is None else self._unwritten | (self._distance >= window)
            mask = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -torch.inf)
            self._masks[window] = mask[:, None].expand(-1, num_heads, -1).flatten(0, 1)[:, None]
        return self._masks[window]


class CompiledDecodeAttention:
    """`DecodeAttention` as one call of a C kernel per layer, which reads only the tokens that each sequence has."""

    def __init__(self, cache: KVCache, shape: CacheShape, inputs: DecodeInputs) -> None:
        self._cache = cache
        prefix_slots = inputs.grid_indices // shape.max_seqs_per_prefix
        self._metadata = torch.stack([prefix_slots, inputs.prefix_lengths, inputs.num_cached_tokens])
        self.fused_step: Any = None
        """The buffers that the step's fused decoder layers share."""

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attend_cached(query, key, value, self.kernel_arguments(layer.index, layer.score_rule), layer.sinks)

    def kernel_arguments(self, index: int, rule: ScoreRule) -> Any:
        """Describe one layer's KV cache to a C kernel."""
        return kv_cache_arguments(*self._cache.layer(index), self._metadata, rule)


class TritonDecodeAttention:
    """`DecodeAttention` on Triton kernels. They find the KV cache through `stores`, a copy of `KVCache.stores`."""

    def __init__(self, stores: Tensor, shape: CacheShape, inputs: DecodeInputs) -> None:
        self._stores = stores.view(-1, 2, 3)
        grid = inputs.grid.view(shape.prefixes, shape.max_seqs_per_prefix)
        lengths = inputs.prefix_lengths, inputs.num_cached_tokens
        self._batch = DecodeBatch(grid, inputs.grid_indices, *lengths, inputs.num_running)

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        options: dict[str, Any] = {name: getattr(layer, name) for name in ("scale", "window", "softcap", "sinks")}

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return attend_decoding(query, key, value, self._stores[layer.index], self._batch, **options)

        if not layer.latent:
            return attend(query, key, value)
        rank = layer.latent.kv_lora_rank
        return layer.latent.attend_absorbed(lambda q, k, v: attend(q, k, v[..., :rank]), query, key)


def _cache_index(ranges: Sequence[tuple[int, int, int]], device: torch.device) -> tuple[Tensor, slice, Tensor]:
    """Return the index that takes ranges of (slot, start, end) from keys or values, as [tokens, kv_heads, head_dim]."""
    slots = np.concatenate([np.full(end - start, slot) for slot, start, end in ranges])
    tokens = np.concatenate([np.arange(start, end) for _, start, end in ranges])
    return torch.from_numpy(slots).to(device), slice(None), torch.from_numpy(tokens).to(device)


def _float32_bmm(queries: Tensor, keys: Tensor) -> Tensor:
    """Compute attention scores in float32, as the learner's kernels do. Qwen2's are too large for 16 bits."""
    if queries.is_cuda and torch.version.cuda and queries.dtype != torch.float32:
        return torch.bmm(queries, keys, torch.float32)
    return torch.bmm(queries.float(), keys.float())

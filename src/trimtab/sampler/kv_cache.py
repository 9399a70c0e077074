"""Keys and values for decoding: one copy for each prompt, and one for each completion's own tokens."""

import torch
from torch import Tensor

from trimtab.models.attention import Layer, TreeLayout, cap
from trimtab.models.kernels import Kernels
from trimtab.models.tree import Tree
from trimtab.sampler.extent import Extent


class KVCache:
    def __init__(self, shape: tuple[int, int, int], extent: Extent, dtype: torch.dtype, device: torch.device) -> None:
        layers, self.heads, width = shape

        def allocate(slots: int, tokens: int) -> Tensor:
            # Zeros, because masked entries are still multiplied, and 0 × NaN is NaN.
            return torch.zeros(layers, 2, slots, self.heads, tokens, width, dtype=dtype, device=device)

        self.prefixes = allocate(extent.prefixes, extent.prefix_tokens)
        self.rows = allocate(extent.rows, extent.row_tokens)


def move(store: Tensor, source: int, target: int, tokens: int) -> None:
    store[:, :, target, :, :tokens] = store[:, :, source, :, :tokens]


class PrefillLayout(TreeLayout):
    """Tree attention over new prompts, which also files each prompt's keys and values under its slot."""

    def __init__(self, tree: Tree, slots: list[int], cache: KVCache, kernels: Kernels) -> None:
        device = cache.prefixes.device
        super().__init__(tree, device, kernels)
        self._store = cache.prefixes
        self._sources = torch.cat([torch.from_numpy(path) for path in tree.paths]).to(device)
        self._slots = torch.tensor(slots).repeat_interleave(torch.tensor([len(p) for p in tree.paths])).to(device)
        self._places = torch.from_numpy(tree.positions).to(device)[self._sources]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for store, new in zip(self._store[layer.index], (key, value), strict=True):
            store[self._slots, :, self._places] = new[self._sources]
        return super().attend(layer, query, key, value)


class DecodeLayout:
    """One new token a row. The rows of a prompt attend to it together, in one matrix product.

    For that product the rows sit in a grid of [prefixes, seats]. Shapes depend on `extent` alone and no value is
    read back, so a step can be captured as a CUDA graph.
    """

    def __init__(
        self, cache: KVCache, extent: Extent, prefix_lengths: Tensor, ages: Tensor, seats: Tensor, occupants: Tensor
    ) -> None:
        """`ages` [rows] counts each row's cached tokens. `seats` [rows] and `occupants` [grid] are inverses."""
        device, heads = ages.device, cache.heads
        # Views for all the layers are made here at once: on a small model, each operation in `attend` counts.
        prefixes = cache.prefixes[:, :, : extent.prefixes, :, : extent.prefix_tokens].flatten(2, 3)
        own = cache.rows[:, :, : extent.rows, :, : extent.row_tokens].flatten(2, 3)
        self._reads = list(zip(prefixes[:, 0].mT, prefixes[:, 1], own[:, 0].mT, own[:, 1], strict=True))
        self._writes = list(zip(*cache.rows.flatten(2, 4).unbind(1), strict=True))
        self._sizes = [extent.prefix_tokens, extent.row_tokens]
        self._write_at = torch.arange(extent.rows * heads, device=device) * cache.rows.shape[4]
        self._write_at += ages[:, None].expand(-1, heads).flatten()

        head = torch.arange(heads, device=device)
        self._to_grid = (occupants.view(-1, 1, extent.seats) * heads + head[:, None]).flatten()
        prefix, seat = seats[:, None] // extent.seats, seats[:, None] % extent.seats
        self._from_grid = ((prefix * heads + head) * extent.seats + seat).flatten()

        in_prefix, in_row = (torch.arange(size, device=device) for size in self._sizes)
        self._distance = torch.cat([(prefix_lengths + ages)[:, None] - in_prefix, ages[:, None] - in_row], dim=1)
        self._unwritten = torch.cat([in_prefix >= prefix_lengths[:, None], in_row > ages[:, None]], dim=1)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, width = key.shape
        prefix_keys, prefix_values, own_keys, own_values = self._reads[layer.index]
        for store, new in zip(self._writes[layer.index], (key, value), strict=True):
            store.index_copy_(0, self._write_at, new.reshape(-1, width))

        queries = (query * layer.scale).reshape(rows * heads, -1, width)
        scores = torch.cat([self._shared_product(queries, prefix_keys), torch.bmm(queries, own_keys)], dim=-1)
        scores = cap(scores, layer.softcap).add_(self._mask(layer.window, heads, scores.dtype))
        weights = scores.softmax(-1, dtype=torch.float32).to(value.dtype)
        on_prefix, on_own = weights.split_with_sizes(self._sizes, -1)
        return self._shared_product(on_prefix, prefix_values).baddbmm_(on_own, own_values).view(query.shape)

    def _shared_product(self, of_rows: Tensor, of_prefixes: Tensor) -> Tensor:
        """[rows × heads, queries, a] times each row's own [prefixes × heads, a, b]."""
        grid = of_rows.index_select(0, self._to_grid).view(of_prefixes.shape[0], -1, of_rows.shape[-1])
        product = torch.bmm(grid, of_prefixes).view(-1, of_rows.shape[1], of_prefixes.shape[-1])
        return product.index_select(0, self._from_grid)

    def _mask(self, window: int | None, heads: int, dtype: torch.dtype) -> Tensor:
        if window not in self._masks:
            hidden = self._unwritten if window is None else self._unwritten | (self._distance >= window)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask[:, None].expand(-1, heads, -1).flatten(0, 1)[:, None]
        return self._masks[window]

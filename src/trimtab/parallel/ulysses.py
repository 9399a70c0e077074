"""Sequence parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023), for packed rows.

A rank runs the decoder on a slice of the row. For attention alone it trades that for the whole row of a few heads, so
the tree's layout never learns that the row was cut.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trimtab.models.attention import AttentionBackend, AttentionParams
from trimtab.models.lm_head import LMHead
from trimtab.parallel.mesh import RankGroup


def run_slice(
    run_packed: Callable[[Any, AttentionBackend], Tensor], ranks: RankGroup, row: Any, layout: AttentionBackend
) -> Tensor:
    """In place of `Policy.run_packed`, and with its result."""
    hidden = run_packed(row.take(_own_places(len(row), ranks)), _ByHeads(layout, ranks, len(row)))
    return ranks.gather(hidden)[: len(row)]


@dataclass(frozen=True)
class SharedOutputLayer:
    """The ranks of one micro-batch all have its hidden states, so each computes the logits of some tokens."""

    layer: LMHead
    ranks: RankGroup

    def logprobs(self, hidden: Tensor, targets: Tensor, *arguments: Any, **options: Any) -> Tensor:
        own = torch.from_numpy(_own_places(len(targets), self.ranks)).to(hidden.device)
        found = self.layer.logprobs(hidden.index_select(0, own), targets[own], *arguments, **options)
        return self.ranks.gather(found)[: len(targets)]


@dataclass(frozen=True)
class _ByHeads:
    inner: AttentionBackend
    ranks: RankGroup
    tokens: int
    """Of the whole row, without padding."""

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size, own = self.ranks.size, len(query)
        if (copies := size // math.gcd(size, key.shape[1])) > 1:
            key, value = (tensor.repeat_interleave(copies, dim=1) for tensor in (key, value))
        by_rank = [tensor.unflatten(1, (size, -1)).transpose(0, 1) for tensor in (query, key, value)]
        row = self.ranks.exchange(torch.cat(by_rank, dim=2)).flatten(0, 1)[: self.tokens]
        query, key, value = row.split([tensor.shape[2] for tensor in by_rank], dim=1)
        # Attention keeps its query for the backward pass, and a view would keep the keys and values with it.
        output = self.inner.attend(layer, query.contiguous(), key, value)
        output = pad(output, (0, 0, 0, 0, 0, size * own - self.tokens)).unflatten(0, (size, own))
        return self.ranks.exchange(output).transpose(0, 1).flatten(1, 2)


def _own_places(count: int, ranks: RankGroup) -> Any:
    """The last place is repeated as padding."""
    each = -(-count // ranks.size)
    return np.arange(ranks.rank * each, (ranks.rank + 1) * each).clip(max=count - 1)

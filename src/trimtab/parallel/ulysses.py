"""Sequence parallelism as in DeepSpeed-Ulysses (Jacobs et al., 2023), for packed sequences.

Each rank runs the decoder on a slice of the tokens. Around attention, an all-to-all trades that for all the tokens of a
few heads, so the attention backend never learns that the sequence was split.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from trimtab.core.records import Ids
from trimtab.models.attention import AttentionBackend, AttentionParams
from trimtab.models.lm_head import LMHead
from trimtab.models.packing import PackedSequence
from trimtab.models.policy import Policy
from trimtab.parallel.mesh import RankGroup


def apply_sequence_parallel(policy: Policy, ranks: RankGroup) -> None:
    """Split the policy's forward pass over `ranks`. A sampler that shares the policy runs the decoder by itself."""
    run_packed = policy.run_packed

    def run_own_tokens(packed: PackedSequence, attention: AttentionBackend, recurrence: object) -> Tensor:
        assert recurrence is None, "A model with recurrent layers is refused."
        own_tokens = packed.take(_own_indices(len(packed), ranks))
        hidden = run_packed(own_tokens, _UlyssesAttention(attention, ranks, len(packed)), None)
        return ranks.all_gather(hidden)[: len(packed)]

    policy.run_packed = run_own_tokens  # type: ignore[method-assign]


@dataclass(frozen=True, kw_only=True)
class TokenParallelLMHead(LMHead):
    """An LM head whose ranks all have the same hidden states, and each compute the log-probabilities of some tokens.

    `logits`, which is all that a sampler calls, stays local.
    """

    ranks: RankGroup

    def logprobs(self, hidden: Tensor, targets: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        own = torch.from_numpy(_own_indices(len(targets), self.ranks)).to(hidden.device)
        logprobs = super().logprobs(hidden.index_select(0, own), targets[own], *args, **kwargs)
        return self.ranks.all_gather(logprobs)[: len(targets)]


@dataclass(frozen=True)
class _UlyssesAttention:
    inner: AttentionBackend
    ranks: RankGroup
    num_tokens: int
    """The length of the whole packed sequence, without padding."""

    def attend(self, layer: AttentionParams, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Go from [own tokens, heads, head_dim] to [all tokens, own heads, head_dim], attend, and go back."""
        if layer.latent:  # Its weights are for all the heads, so it expands the keys before they are exchanged.
            return layer.latent.attend_expanded(partial(self.attend, replace(layer, latent=None)), query, key)
        sp_size, num_own = self.ranks.size, len(query)
        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks.chunk(sp_size)[self.ranks.rank])
        if (repeats := sp_size // math.gcd(sp_size, key.shape[1])) > 1:  # Each rank needs whole KV heads.
            key, value = (tensor.repeat_interleave(repeats, dim=1) for tensor in (key, value))
        by_rank = [tensor.unflatten(1, (sp_size, -1)).transpose(0, 1) for tensor in (query, key, value)]
        qkv = self.ranks.all_to_all(torch.cat(by_rank, dim=2)).flatten(0, 1)[: self.num_tokens]
        query, key, value = qkv.split([tensor.shape[2] for tensor in by_rank], dim=1)
        # Attention saves its query for the backward pass, and a view would keep the keys and values alive with it.
        output = self.inner.attend(layer, query.contiguous(), key, value)
        output = pad(output, (0, 0, 0, 0, 0, sp_size * num_own - self.num_tokens)).unflatten(0, (sp_size, num_own))
        return self.ranks.all_to_all(output).transpose(0, 1).flatten(1, 2)


def _own_indices(num_tokens: int, ranks: RankGroup) -> Ids:
    """Return this rank's equal share of the token indices. The last index is repeated as padding."""
    per_rank = -(-num_tokens // ranks.size)
    return np.arange(ranks.rank * per_rank, (ranks.rank + 1) * per_rank).clip(max=num_tokens - 1)

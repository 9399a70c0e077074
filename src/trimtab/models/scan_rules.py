"""The recurrences of linear attention layers: the gated delta rule, and Mamba-2's state space model.

Each has a chunked form for many tokens, and a single step for decoding. The chunked form is transformers' own function,
which on a GPU calls flash-linear-attention's or mamba-ssm's kernel if that package is installed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

_CHUNK_TOKENS, _MIN_CHUNK_TOKENS = 64, 16


class ScanRule(Protocol):
    """A recurrence over float32 states. A token whose inputs are all zero leaves the state unchanged."""

    def scan(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final state, for inputs of [batch, tokens, ...]. No `state` means zeros."""

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """Return the output for inputs of [batch, ...], and advance `state` in place."""


@dataclass(frozen=True)
class GatedDeltaRule:
    """Gated DeltaNet (Yang et al., 2024). Its state is [batch, value heads, key size, value size].

    The inputs are the query, the key, the value, the logarithm of the decay, and the strength of the write.
    """

    chunked: Callable[..., Any]

    def scan(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        options = {"chunk_size": _chunk_size(query)} if query.is_cpu else {}  # The GPU kernel has one chunk size.
        options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return self.chunked(query, key, value, g=log_decay, beta=beta, initial_state=state, **options)

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """state = decay · state + key ⊗ beta · (value − key @ decay · state), and the output is query @ state."""
        query, key, value, log_decay, beta = inputs
        pair = torch.stack([query, key], dim=2).float()
        pair = pair * (pair.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        pair = pair.repeat_interleave(value.shape[1] // key.shape[1], dim=1)
        decay = log_decay.float().exp()[..., None, None]
        # The state is large, so one multiplication reads it for both the query and the key.
        from_query, from_key = (pair @ state * decay).unbind(2)
        query, key = pair.unbind(2)
        written = (value - from_key) * beta[..., None]
        state.mul_(decay).addcmul_(key[..., None], written[..., None, :])
        output = from_query + (query * key).sum(-1, keepdim=True) * written
        return (output * query.shape[-1] ** -0.5).to(value.dtype)


@dataclass(frozen=True)
class Mamba2Rule:
    """Mamba-2 (Dao and Gu, 2024). Its state is [batch, heads, head size, state size].

    The inputs are x, the step size after its softplus, and the vectors B and C, which a group of heads shares.
    """

    chunked: Callable[..., Any]
    decay_rate: Tensor
    """The paper's A [heads], which is negative."""
    skip: Tensor
    """The paper's D [heads]."""

    def scan(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, step_size, write, read = inputs
        options = {"chunk_size": _chunk_size(x), "D": self.skip, "initial_states": state, "return_final_states": True}
        return self.chunked(x, step_size, self.decay_rate, write, read, **options)

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """state = exp(step size · A) · state + step size · x ⊗ B, and the output is state @ C + D · x."""
        x, step_size, write, read = (tensor.float() for tensor in inputs)
        write, read = (tensor.repeat_interleave(x.shape[1] // write.shape[1], dim=1) for tensor in (write, read))
        state.mul_((step_size * self.decay_rate).exp()[..., None, None])
        state.addcmul_((x * step_size[..., None])[..., None], write[..., None, :])
        return (state @ read[..., None]).squeeze(-1) + x * self.skip[:, None]


def _chunk_size(batch: Tensor) -> int:
    """Return a power of two. Work within a chunk is quadratic, so short sequences get short chunks."""
    return min(_CHUNK_TOKENS, max(_MIN_CHUNK_TOKENS, 1 << (batch.shape[1] - 1).bit_length()))

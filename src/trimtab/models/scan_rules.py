"""The recurrences of linear attention layers: the gated delta rule, and Mamba-2's state space model.

Each has a chunked form for many tokens, and a single step for decoding. On a GPU, the chunked form is the kernel of
flash-linear-attention or mamba-ssm if that package is installed, which transformers' own function calls.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from trimtab.gpu_kernels.recurrence import delta_rule_step, mamba2_step

_CHUNK_TOKENS, _MIN_CHUNK_TOKENS = 64, 16


class ScanRule(Protocol):
    """A recurrence over float32 states. A token whose inputs are all zero leaves the state unchanged."""

    def scan(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs and the final state, for inputs of [batch, tokens, ...]. No `state` means zeros."""

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """Return the output for inputs of [batch, ...], and advance `state` in place."""

    def step_with_triton(self, state: Tensor, num_running: Tensor, *inputs: Tensor) -> Tensor:
        """Do the same in one GPU kernel, which leaves alone the states after the first `num_running`."""


@dataclass(frozen=True)
class GatedDeltaRule:
    """Gated DeltaNet (Yang et al., 2024). Its state is [batch, value heads, key size, value size].

    The inputs are the query, the key, the value, the logarithm of the decay, and the strength of the write.
    """

    chunked: Callable[..., Any]

    def scan(self, state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        if not uses_flash_linear_attention(query):
            return _chunked_delta_rule(state, *inputs)
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return self.chunked(query, key, value, g=log_decay, beta=beta, initial_state=state, **options)

    def step(self, state: Tensor, *inputs: Tensor) -> Tensor:
        """state = decay · state + key ⊗ beta · (value − key @ decay · state), and the output is query @ state."""
        query, key, value, log_decay, beta = inputs
        pair = _unit_length(torch.stack([query, key], dim=2)).repeat_interleave(value.shape[1] // key.shape[1], dim=1)
        decay = log_decay.float().exp()[..., None, None]
        # The state is large, so one multiplication reads it for both the query and the key.
        from_query, from_key = (pair @ state * decay).unbind(2)
        query, key = pair.unbind(2)
        written = (value - from_key) * beta[..., None]
        state.mul_(decay).addcmul_(key[..., None], written[..., None, :])
        output = from_query + (query * key).sum(-1, keepdim=True) * written
        return (output * query.shape[-1] ** -0.5).to(value.dtype)

    def step_with_triton(self, state: Tensor, num_running: Tensor, *inputs: Tensor) -> Tensor:
        return delta_rule_step(state, num_running, *inputs)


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

    def step_with_triton(self, state: Tensor, num_running: Tensor, *inputs: Tensor) -> Tensor:
        return mamba2_step(state, num_running, self.decay_rate, self.skip, *inputs)


def uses_flash_linear_attention(query: Tensor) -> bool:
    return query.is_cuda and query.dtype != torch.float32 and _is_installed("fla")


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


def _chunked_delta_rule(state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Compute `GatedDeltaRule.scan` in PyTorch, with three operators per chunk and all the others batched over chunks.

    transformers' version indexes into whole tensors in its loop, which makes its backward pass quadratic in length.
    """
    query, key, value, log_decay, beta = inputs
    (batch, tokens, heads, _), size, dtype = value.shape, _chunk_size(value), value.dtype

    def in_chunks(tensor: Tensor) -> Tensor:
        """[batch, tokens, heads or fewer, width] → float32 [chunks, batch × heads, chunk size, width]."""
        padded = pad(tensor.float(), (0, 0, 0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)
        return padded.unsqueeze(3).expand(-1, -1, -1, heads // tensor.shape[2], -1, -1).flatten(1, 3)

    query, key, value = in_chunks(_unit_length(query)), in_chunks(_unit_length(key)), in_chunks(value)
    beta, log_kept = in_chunks(beta[..., None]), in_chunks(log_decay[..., None]).cumsum(-2)
    positions = torch.arange(size, device=key.device)
    is_later = positions > positions[:, None]
    kept_between = (log_kept - log_kept.mT).masked_fill(is_later, -torch.inf).exp()
    kept_from_start, kept_to_end = log_kept.exp(), (log_kept[:, :, -1:] - log_kept).exp()

    # What a token writes depends on what the earlier tokens of its chunk wrote, which is a triangular system.
    overlaps = key @ key.mT * kept_between * beta
    mixing = torch.linalg.solve_triangular(overlaps, beta[..., 0].diag_embed(), upper=False, unitriangular=True)
    chunks = mixing @ value, mixing * kept_from_start.mT @ key, (key * kept_to_end).mT, kept_from_start[:, :, -1:]

    state = key.new_zeros(batch * heads, key.shape[-1], value.shape[-1]) if state is None else state.flatten(0, 1)
    states, writes = [], []
    for from_values, readers, writers, kept in zip(*(tensor.unbind() for tensor in chunks), strict=True):
        states.append(state)
        writes.append(torch.baddbmm(from_values, readers, state, alpha=-1))
        state = torch.baddbmm(state * kept, writers, writes[-1])

    output = query @ torch.stack(states) * kept_from_start + query @ key.mT * kept_between @ torch.stack(writes)
    output = (output * key.shape[-1] ** -0.5).to(dtype).unflatten(1, (batch, heads)).permute(1, 0, 3, 2, 4)
    return output.flatten(1, 2)[:, :tokens], state.unflatten(0, (batch, heads))


def _unit_length(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    return vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _chunk_size(batch: Tensor) -> int:
    """Return a power of two. Work within a chunk is quadratic, so short sequences get short chunks."""
    return min(_CHUNK_TOKENS, max(_MIN_CHUNK_TOKENS, 1 << (batch.shape[1] - 1).bit_length()))

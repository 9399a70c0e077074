"""Computes log-probabilities from hidden states in chunks, so that all the logits never exist at once."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.cpu_kernels.ops import is_cpu_float32, matmul
from trimtab.gpu_kernels.logits import LogitTransform, TritonLogprobsFunction
from trimtab.models.attention import soft_cap
from trimtab.models.compiled_layers import CompiledLinear
from trimtab.models.families import Capabilities, family_of
from trimtab.models.kernels import KernelConfig

_MIN_CHUNK_TOKENS = 128


@dataclass(frozen=True)
class LMHead:
    """A model's LM head with what follows it: logits = softcap · tanh(scale · head(hidden) / softcap)."""

    head: Any
    vocab_size: int
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """Return logits [tokens, vocab] in the model's dtype, for `hidden` [tokens, hidden]."""
        return self.scale_and_cap(self.head(hidden))

    def scale_and_cap(self, raw: Tensor) -> Tensor:
        return soft_cap(raw if self.scale == 1 else raw * self.scale, self.softcap)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, kernels: KernelConfig, *, entropy: bool = False
    ) -> Tensor:
        """Return `target_logprobs` for `hidden` [tokens, hidden], computing only some of the logits at a time."""
        fused = kernels.uses_triton("triton_lm_head")
        trains_head = torch.is_grad_enabled() and any(weight.requires_grad for weight in self.head.parameters())
        is_linear = type(self.head) in (nn.Linear, CompiledLinear) and (fused or self.softcap is None)
        chunk_logits = kernels.chunk_logits * (2 if fused else 1)  # The kernel makes no float32 copies.
        chunk_tokens = max(_MIN_CHUNK_TOKENS, chunk_logits // self.vocab_size)
        chunks = list(zip(hidden.split(chunk_tokens), targets.split(chunk_tokens), strict=True))
        if entropy or trains_head or not is_linear:
            function = self._fused_chunk if fused else self._chunk
            checkpointed = partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)
            return torch.cat([checkpointed(*chunk, temperature, entropy) for chunk in chunks])
        # With a frozen head, a log-probability depends on one hidden state alone. Its gradient is therefore computed
        # now, while the logits exist. The last line adds a term that is zero, and has that gradient.
        buffer = hidden.new_empty(len(chunks[0][0]), self.head.out_features)
        linear_chunk = self._fused_linear_chunk if fused else self._linear_chunk
        logprobs, gradients = zip(*(linear_chunk(*chunk, temperature, buffer) for chunk in chunks), strict=True)
        if not hidden.requires_grad:
            return torch.cat(logprobs)
        return torch.cat(logprobs) + ((hidden - hidden.detach()) * torch.cat(gradients)).sum(-1, dtype=torch.float32)

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        return target_logprobs(self.logits(hidden).float(), targets, temperature, entropy=entropy)

    def _fused_chunk(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        transform = LogitTransform(self.scale, self.softcap, temperature)
        outputs = TritonLogprobsFunction.apply(self.head(hidden).contiguous(), targets, transform)
        return outputs if entropy else outputs[:, 0]

    @torch.no_grad()
    def _fused_linear_chunk(
        self, hidden: Tensor, targets: Tensor, temperature: float, buffer: Tensor
    ) -> tuple[Tensor, Any]:
        """Do what `_linear_chunk` does, with Triton kernels between the two matmuls."""
        raw, transform = self._project(hidden, buffer), LogitTransform(self.scale, self.softcap, temperature)
        statistics = transform.statistics(raw, targets)
        if not hidden.requires_grad:
            return statistics[:, 0], None
        return statistics[:, 0], transform.gradient(raw, targets, statistics, out=raw) @ self.head.weight

    @torch.no_grad()
    def _linear_chunk(self, hidden: Tensor, targets: Tensor, temperature: float, buffer: Tensor) -> tuple[Tensor, Any]:
        """Return log p(target) [tokens], and its gradient [tokens, hidden] if `hidden` requires one.

        The gradient is (one_hot(target) - p) @ weight · scale / temperature. `buffer` takes the logits.
        """
        raw = self._project(hidden, buffer)
        factor = self.scale / temperature
        logits = raw.float() if factor == 1 else raw.float().mul_(factor)
        target_logits = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, targets[:, None])
        sum_exp = logits.exp_().sum(-1, keepdim=True)
        logprobs = (target_logits - sum_exp.log()).squeeze(-1)
        if not hidden.requires_grad:
            return logprobs, None
        logits.scatter_add_(-1, targets[:, None], -sum_exp).mul_(-factor / sum_exp)
        return logprobs, self._matmul(hidden)(logits.to(raw.dtype), self.head.weight)

    def _project(self, hidden: Tensor, buffer: Tensor) -> Tensor:
        raw = self._matmul(hidden)(hidden, self.head.weight.T, out=buffer[: len(hidden)])
        return raw if self.head.bias is None else raw.add_(self.head.bias)

    def _matmul(self, hidden: Tensor) -> Any:
        return matmul if type(self.head) is CompiledLinear and is_cpu_float32(hidden) else torch.mm


def target_logprobs(logits: Tensor, targets: Tensor, temperature: float, *, entropy: bool = False) -> Tensor:
    """Return log_softmax(logits / temperature) at the targets, for `logits` [tokens, vocab] and `targets` [tokens].

    The result is [tokens]. With `entropy` it is [tokens, 2], and the second column is the distribution's entropy.
    """
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logprobs.gather(-1, targets[:, None]).squeeze(-1)
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1)], dim=-1) if entropy else chosen


def find_lm_head(model: Any, capabilities: Capabilities) -> LMHead | None:
    """Return the model's `LMHead`, or None if the model does something to its logits that `LMHead` cannot."""
    if (head := model.get_output_embeddings()) is None:
        return None
    config, family = model.config, family_of(model.config.model_type)
    vocab_size = config.get_text_config().vocab_size
    softcap = getattr(config.get_text_config() if family.caps_logits else config, "final_logit_softcapping", None)
    divisor = getattr(config, "logits_scaling", None) or 1.0
    if capabilities.custom_attention:  # The stock forward cannot be probed, so the family's entry says what it does.
        scale = 1 / divisor if family.divides_logits else 1.0
        return LMHead(head, vocab_size, scale, softcap if family.caps_logits else None)
    lm_head = LMHead(head, vocab_size, (getattr(config, "logit_scale", None) or 1.0) / divisor, softcap)
    return lm_head if _matches_stock_logits(lm_head, model) else None


@torch.no_grad()
def _matches_stock_logits(lm_head: LMHead, model: Any) -> bool:
    """Replace the head's output with known values, and check that the model turns them into the expected logits."""
    probes = []

    def insert_probe(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        probes.append(torch.linspace(-50, 50, output.shape[-1]).to(output).expand_as(output))
        return probes[-1].clone()

    with lm_head.head.register_forward_hook(insert_probe):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False).logits
    if len(probes) != 1 or not probes[0].shape == logits.shape == (1, 2, logits.shape[-1]):
        return False
    tolerance = 4 * torch.finfo(probes[0].dtype).eps
    return torch.allclose(lm_head.scale_and_cap(probes[0]).float(), logits.float(), rtol=tolerance, atol=1e-5)

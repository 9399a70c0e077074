"""From hidden states to log-probabilities, a chunk at a time, so that all the logits never exist at once."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.cpu_kernels.ops import is_cpu_float32, matmul
from trimtab.models.attention import soft_cap
from trimtab.models.compiled_layers import CompiledLinear
from trimtab.models.families import Capabilities, family_of

_FEWEST_ROWS = 128


@dataclass(frozen=True)
class LMHead:
    """logits = softcap · tanh(scale · head(hidden) / softcap)"""

    head: Any
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.head(hidden)).float()

    def finish(self, raw: Tensor) -> Tensor:
        return soft_cap(raw if self.scale == 1 else raw * self.scale, self.softcap)

    def logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, chunk_logits: int, *, entropy: bool = False
    ) -> Tensor:
        """hidden [tokens, width], targets [tokens] → as `pick_logprobs`, in float32."""
        rows = max(_FEWEST_ROWS, chunk_logits // self.vocabulary)
        chunks = list(zip(hidden.split(rows), targets.split(rows), strict=True))
        trains_head = torch.is_grad_enabled() and any(p.requires_grad for p in self.head.parameters())
        if entropy or trains_head or self.softcap is not None or type(self.head) not in (nn.Linear, CompiledLinear):
            again = partial(checkpoint, self._chunk, use_reentrant=False, preserve_rng_state=False)
            return torch.cat([again(*chunk, temperature, entropy) for chunk in chunks])
        # With a frozen head, a log-probability depends on one hidden state alone. Its gradient is therefore taken
        # now, while the logits exist, and the backward pass only scales it.
        buffer = hidden.new_empty(len(chunks[0][0]), self.head.out_features)
        values, slopes = zip(*(self._linear_chunk(*chunk, temperature, buffer) for chunk in chunks), strict=True)
        if not hidden.requires_grad:
            return torch.cat(values)
        return torch.cat(values) + ((hidden - hidden.detach()) * torch.cat(slopes)).sum(-1, dtype=torch.float32)

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> Tensor:
        return pick_logprobs(self.logits(hidden), targets, temperature, entropy=entropy)

    @torch.no_grad()
    def _linear_chunk(self, hidden: Tensor, targets: Tensor, temperature: float, buffer: Tensor) -> tuple[Tensor, Any]:
        """log p(target), and its gradient for `hidden`: (one-hot(target) − p) · weight · scale / temperature."""
        head: Any = self.head
        multiply: Any = matmul if type(head) is CompiledLinear and is_cpu_float32(hidden) else torch.mm
        raw = multiply(hidden, head.weight.T, out=buffer[: len(hidden)])
        if head.bias is not None:
            raw += head.bias
        factor = self.scale / temperature
        logits = raw.float() if factor == 1 else raw.float().mul_(factor)
        chosen = logits.sub_(logits.amax(-1, keepdim=True)).gather(-1, targets[:, None])
        total = logits.exp_().sum(-1, keepdim=True)
        logprobs = (chosen - total.log()).squeeze(-1)
        if not hidden.requires_grad:
            return logprobs, None
        logits.scatter_add_(-1, targets[:, None], -total).mul_(-factor / total)
        return logprobs, multiply(logits.to(raw.dtype), head.weight)


def pick_logprobs(logits: Tensor, targets: Tensor, temperature: float, *, entropy: bool = False) -> Tensor:
    """[tokens]; or with `entropy`, [tokens, 2]: the target's log-probability, and the distribution's entropy."""
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    chosen = logprobs.gather(-1, targets[:, None]).squeeze(-1)
    return torch.stack([chosen, -(logprobs.exp() * logprobs).sum(-1)], dim=-1) if entropy else chosen


def find_output_layer(model: Any, capabilities: Capabilities) -> LMHead | None:
    """None if the model does something to its logits that the formula above does not describe."""
    head, config = model.get_output_embeddings(), model.config
    if head is None:
        return None
    vocabulary = config.get_text_config().vocab_size
    softcap = getattr(config, "final_logit_softcapping", None)
    divisor = getattr(config, "logits_scaling", None) or 1.0
    if capabilities.custom_attention:  # The stock forward cannot be probed, so the family's entry says what it does.
        family = family_of(config.model_type)
        scale = 1 / divisor if family.divides_logits else 1.0
        return LMHead(head, vocabulary, scale, softcap if family.caps_logits else None)
    layer = LMHead(head, vocabulary, (getattr(config, "logit_scale", None) or 1.0) / divisor, softcap)
    return layer if _describes(layer, model) else None


@torch.no_grad()
def _describes(layer: LMHead, model: Any) -> bool:
    """Put known values in place of the head's output, and see what the model makes of them."""
    planted = []

    def plant(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        planted.append(torch.linspace(-50, 50, output.shape[-1]).to(output).expand_as(output))
        return planted[-1].clone()

    with layer.head.register_forward_hook(plant):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False).logits
    if len(planted) != 1 or not planted[0].shape == logits.shape == (1, 2, logits.shape[-1]):
        return False
    tolerance = 4 * torch.finfo(planted[0].dtype).eps
    return torch.allclose(layer.finish(planted[0]).float(), logits.float(), rtol=tolerance, atol=1e-5)

"""From hidden states to log-probabilities, a chunk at a time, so that all the logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trimtab.models.attention import cap

# On a CPU a chunk stays under glibc's 32 MiB threshold where it can, so that its memory is reused, not mapped anew.
_CHUNK_LOGITS = {"cpu": 7 * 2**20, "mps": 2**25, "cuda": 2**26}
_FEWEST_ROWS = 128


@dataclass(frozen=True)
class OutputLayer:
    """logits = softcap · tanh(scale · head(hidden) / softcap)"""

    head: nn.Module
    vocabulary: int
    scale: float = 1.0
    softcap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.finish(self.head(hidden)).float()

    def finish(self, raw: Tensor) -> Tensor:
        return cap(raw if self.scale == 1 else raw * self.scale, self.softcap)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """hidden [tokens, width], targets [tokens] → [tokens] in float32."""
        rows = max(_FEWEST_ROWS, _CHUNK_LOGITS[hidden.device.type] // self.vocabulary)
        if not torch.is_grad_enabled():
            compute = self._chunk
        elif any(parameter.requires_grad for parameter in self.head.parameters()):
            compute = self._recomputed_chunk
        else:
            compute = self._linearised_chunk
        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        return torch.cat([compute(states, tokens, temperature) for states, tokens in chunks])

    def _chunk(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return pick_logprobs(self.logits(hidden), targets, temperature)

    def _recomputed_chunk(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        return checkpoint(self._chunk, hidden, targets, temperature, use_reentrant=False, preserve_rng_state=False)

    def _linearised_chunk(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """With a frozen head, a log-probability depends on one hidden state alone.

        Its gradient is therefore taken now, while the logits exist, and the backward pass only scales it.
        """
        point = hidden.detach().requires_grad_()
        logprobs = self._chunk(point, targets, temperature)
        (slope,) = torch.autograd.grad(logprobs.sum(), point)
        return logprobs.detach() + ((hidden - point.detach()) * slope).sum(-1, dtype=torch.float32)


def pick_logprobs(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    scaled = logits if temperature == 1 else logits / temperature
    return scaled.log_softmax(-1).gather(-1, targets[:, None]).squeeze(-1)


def find_output_layer(model: Any, *, fast: bool) -> OutputLayer | None:
    """None if the model does something to its logits that the formula above does not describe."""
    head, config = model.get_output_embeddings(), model.config
    if head is None:
        return None
    vocabulary = config.get_text_config().vocab_size
    softcap = getattr(config, "final_logit_softcapping", None)
    divisor = getattr(config, "logits_scaling", None) or 1.0
    if fast:
        scale = 1 / divisor if config.model_type == "granite" else 1.0
        return OutputLayer(head, vocabulary, scale, softcap if config.model_type.startswith("gemma") else None)
    layer = OutputLayer(head, vocabulary, (getattr(config, "logit_scale", None) or 1.0) / divisor, softcap)
    return layer if _describes(layer, model) else None


@torch.no_grad()
def _describes(layer: OutputLayer, model: Any) -> bool:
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

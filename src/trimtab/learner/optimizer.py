"""AdamW on float32 master weights, so that small updates are not rounded away in bfloat16."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from trimtab.recipe import schema


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: schema.Optimizer, dtype: torch.dtype) -> None:
        """An adapter comes in float32, and from here on computes in `dtype`. A float32 weight is its own master."""
        assert settings.lr is not None, "The recipe has not been resolved."
        self._parameters = parameters
        self.masters = {name: _master(p, dtype if "lora_" in name else p.dtype) for name, p in parameters.items()}
        self._max_norm = settings.max_grad_norm
        groups = [
            {"params": [m for m in self.masters.values() if m.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [m for m in self.masters.values() if m.ndim <= 1], "weight_decay": 0.0},
        ]
        self._adam = torch.optim.AdamW(groups, lr=settings.lr, betas=settings.betas, fused=True)

    def drop_gradients(self) -> None:
        for tensor in (*self._parameters.values(), *self.masters.values()):
            tensor.grad = None

    def clip(self) -> Tensor:
        """Give the gradient's norm before clipping. A pass that was skipped counts as a gradient of zero."""
        for master in self.masters.values():
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        norm = nn.utils.get_total_norm([master.grad for master in self.masters.values() if master.grad is not None])
        if self._max_norm:
            nn.utils.clip_grads_with_norm_(self.masters.values(), self._max_norm, norm)
        return norm

    def step(self) -> None:
        self._adam.step()
        self._publish()

    def state(self) -> dict[str, Tensor]:
        moments = self._adam.state
        return {f"{name}/{k}": v for name, master in self.masters.items() for k, v in moments.get(master, {}).items()}

    @torch.no_grad()
    def restore(self, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> None:
        self._adam.state.clear()
        for name, master in self.masters.items():
            master.copy_(weights[name])
        for key, tensor in state.items():
            name, _, kind = key.rpartition("/")
            master = self.masters[name]
            self._adam.state[master][kind] = tensor.to(master.device, copy=True)
        self._publish()

    @torch.no_grad()
    def _publish(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter is not self.masters[name]:
                parameter.copy_(self.masters[name])


def _master(parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return parameter
    master = parameter.detach().to(torch.float32, copy=True)
    parameter.data = parameter.data.to(dtype)
    parameter.register_post_accumulate_grad_hook(partial(_accumulate, master))
    return master


def _accumulate(master: Tensor, parameter: Tensor) -> None:
    """Micro-batches add up in float32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None

"""AdamW on float32 master weights, so that small updates are not rounded away in 16 bits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from trimtab.learner import adam8bit
from trimtab.learner.offload import OffloadedTensor, OffloadStore, OnDevice
from trimtab.recipe.algorithm import OptimizerConfig

STATE_KINDS = ("weights", "first_moments", "second_moments")


class MixedPrecisionAdamW:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerConfig,
        dtype: torch.dtype,
        shelf: OffloadStore | None = None,
    ) -> None:
        """An adapter comes in float32, and from here on computes in `dtype`. A float32 weight is its own master.

        With a `shelf` the state waits there. Then, and in 8 bits, an update fetches that of one weight at a time.
        """
        self._parameters, self._settings = parameters, settings
        self._devices = {parameter.device for parameter in parameters.values()}
        self._one_at_a_time = shelf is not None or settings.name == "adamw_8bit" or len(self._devices) > 1
        self.total_norm: Callable[[Mapping[str, Tensor]], Tensor] = _total_norm
        """Where other workers hold a part of each gradient, this adds the parts up first."""
        self._gradients: dict[str, Tensor] = {}
        self.accumulate = partial(_accumulate, self._gradients)
        """Takes a name and a gradient that autograd left elsewhere. A method would keep the model alive in a hook."""
        self.state: dict[str, dict[str, OffloadedTensor]] = {kind: {} for kind in STATE_KINDS}
        self.steps = 0
        keep = shelf or OnDevice
        for name, parameter in parameters.items():
            if (working := dtype if "lora_" in name else parameter.dtype) == torch.float32:
                self.state["weights"][name] = OnDevice(parameter.detach())
            else:
                self.state["weights"][name] = keep(parameter.detach().to(torch.float32, copy=True))
                parameter.data = parameter.data.to(working)
            for moments in (self.state[kind] for kind in STATE_KINDS[1:]):
                if settings.name == "adamw_8bit" and parameter.numel() >= adam8bit.SMALLEST:
                    moments[name], moments[f"{name}/scales"] = map(keep, adam8bit.zeros_like(parameter))
                else:
                    moments[name] = keep(torch.zeros_like(parameter, dtype=torch.float32))
            parameter.register_post_accumulate_grad_hook(partial(_take, self._gradients, name))

    @property
    def gradients(self) -> Mapping[str, Tensor]:
        return self._gradients

    def zero_grad(self) -> None:
        self._gradients.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def clip_gradients(self, loss_scale: float = 1.0) -> Tensor:
        """Clip the gradient, and return its norm before clipping.

        A weight without a gradient gets zeros. The learner's `GradientCheck` has made sure that this is right.
        """
        for name, parameter in self._parameters.items():
            if name not in self._gradients:
                self._gradients[name] = torch.zeros_like(parameter, dtype=torch.float32)
        gradients = {name: self._gradients[name] for name in self._parameters}
        if loss_scale != 1:
            torch._foreach_mul_(list(gradients.values()), 1 / loss_scale)
        norm = self.total_norm(gradients)
        if limit := self._settings.max_grad_norm:
            factor = (limit / (norm + 1e-6)).clamp(max=1.0)
            for device in self._devices:
                torch._foreach_mul_([g for g in gradients.values() if g.device == device], factor.to(device))
        return norm

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for is_matrix in (True, False):
            names = [name for name, parameter in self._parameters.items() if (parameter.ndim > 1) == is_matrix]
            for part in [[name] for name in names] if self._one_at_a_time else filter(None, [names]):
                self._update(part, rate, self._settings.weight_decay if is_matrix else 0.0)
        self.steps += 1

    @torch.no_grad()
    def restore(self, kind: str, name: str, tensor: Tensor) -> None:
        self._set(kind, name, tensor.to(self._parameters[name].device, torch.float32))
        if kind == "weights":
            self._parameters[name].copy_(tensor)

    def _update(self, names: Sequence[str], rate: float, decay: float) -> None:
        weights, firsts, seconds = fetched = [[self._get(kind, name) for name in names] for kind in STATE_KINDS]
        counts = list(torch.full((len(names),), float(self.steps), device=weights[0].device).unbind())
        beta1, beta2 = self._settings.betas
        options = {"lr": rate, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": 1e-8}
        gradients = [self._gradients[name] for name in names]
        adamw(weights, gradients, firsts, seconds, [], counts, fused=True, amsgrad=False, maximize=False, **options)  # type: ignore[arg-type]
        for kind, tensors in zip(STATE_KINDS, fetched, strict=True):
            for name, tensor in zip(names, tensors, strict=True):
                self._set(kind, name, tensor)
        for name, master in zip(names, weights, strict=True):
            if self._parameters[name].dtype != torch.float32:
                self._parameters[name].copy_(master)

    def _get(self, kind: str, name: str) -> Tensor:
        tensor, scales = self.state[kind][name].get(), self.state[kind].get(f"{name}/scales")
        return adam8bit.restored(tensor, scales.get(), signed=kind == "first_moments") if scales else tensor

    def _set(self, kind: str, name: str, tensor: Tensor) -> None:
        if scales := self.state[kind].get(f"{name}/scales"):
            tensor, new_scales = adam8bit.quantized(tensor, signed=kind == "first_moments")
            scales.set(new_scales)
        self.state[kind][name].set(tensor)


def _total_norm(gradients: Mapping[str, Tensor]) -> Tensor:
    return nn.utils.get_total_norm(gradients.values())


def _take(gradients: dict[str, Tensor], name: str, parameter: Tensor) -> None:
    assert parameter.grad is not None
    _accumulate(gradients, name, parameter.grad)
    parameter.grad = None


def _accumulate(gradients: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    """Micro-batches add up in float32."""
    gradients[name] = gradients[name].add_(gradient) if name in gradients else gradient.float()

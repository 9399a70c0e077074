"""AdamW on float32 master weights, so that small updates are not rounded away in 16 bits."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from trimtab.learner import adam8bit
from trimtab.learner.offload import OffloadedTensor, OffloadStore, OnDevice
from trimtab.recipe.algorithm import OptimizerConfig

STATE_KINDS = ("weights", "first_moments", "second_moments")
"""The master weights and Adam's two moments. These are also the names of a checkpoint's files."""
_SMALL_NUMEL, _MAX_WAITING = 2**18, 64
"""So many small 16-bit gradients, such as LoRA's, are accumulated together. One call each would be a fifth of all."""


class MixedPrecisionAdamW:
    """AdamW that accumulates gradients in float32, and can offload its state or keep its moments in 8 bits."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerConfig,
        dtype: torch.dtype,
        store: OffloadStore | None = None,
        *,
        keeps_state: bool = True,
    ) -> None:
        """LoRA weights arrive in float32, and are cast to `dtype` here. A float32 weight is its own master weight.

        Unless it `keeps_state`, it allocates nothing, and can only restore weights.
        """
        self._parameters, self._settings, self._keeps_state = parameters, settings, keeps_state
        self._devices = {parameter.device for parameter in parameters.values()}
        is_8bit = settings.name == "adamw_8bit"
        # Offloaded or quantized state is brought back for one weight at a time.
        self._one_at_a_time = store is not None or is_8bit or len(self._devices) > 1
        self.total_norm: Callable[[Mapping[str, Tensor]], Tensor] = lambda named: get_total_norm(named.values())
        """Returns the gradient's norm. A distributed learner sets one that first all-reduces the gradients."""
        self.gradients: dict[str, Tensor] = {}
        self._waiting: dict[str, Tensor] = {}
        self.accumulate = partial(_accumulate, self.gradients)
        """Adds a micro-batch's gradient by name. It is no method, since in a hook that would keep the model alive."""
        self.state: dict[str, dict[str, OffloadedTensor]] = {kind: {} for kind in STATE_KINDS}
        self.steps = 0
        store = store or OnDevice
        for name, parameter in parameters.items():
            compute_dtype = dtype if "lora_" in name else parameter.dtype
            if not keeps_state:
                parameter.data = parameter.data.to(compute_dtype)
                continue
            if compute_dtype == torch.float32:
                self.state["weights"][name] = OnDevice(parameter.detach())
            else:
                self.state["weights"][name] = store(parameter.detach().to(torch.float32, copy=True))
                parameter.data = parameter.data.to(compute_dtype)
            for moments in (self.state["first_moments"], self.state["second_moments"]):
                if is_8bit and parameter.numel() >= adam8bit.MIN_NUMEL:
                    moments[name], moments[f"{name}/scales"] = map(store, adam8bit.zeros_like(parameter))
                else:
                    moments[name] = store(torch.zeros_like(parameter, dtype=torch.float32))
            parameter.register_post_accumulate_grad_hook(partial(_take_gradient, self.gradients, self._waiting, name))

    def zero_grad(self) -> None:
        self.gradients.clear()
        self._waiting.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def end_backward(self) -> None:
        """Complete `gradients` after a backward pass."""
        _accumulate_waiting(self.gradients, self._waiting)

    def clip_gradients(self, loss_scale: float = 1.0) -> Tensor:
        """Unscale and clip the gradients, and return their norm before clipping.

        A weight without a gradient gets zeros. The learner's `GradientCheck` has made sure that this is right.
        """
        for name, parameter in self._parameters.items():
            if name not in self.gradients:
                self.gradients[name] = torch.zeros_like(parameter, dtype=torch.float32)
        gradients = {name: self.gradients[name] for name in self._parameters}
        if loss_scale != 1:
            torch._foreach_mul_(list(gradients.values()), 1 / loss_scale)
        norm = self.total_norm(gradients)
        if max_norm := self._settings.max_grad_norm:
            factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for device in self._devices:
                torch._foreach_mul_([g for g in gradients.values() if g.device == device], factor.to(device))
        return norm

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the weights. Weight decay applies to matrices, and not to biases and norms."""
        for is_matrix, weight_decay in ((True, self._settings.weight_decay), (False, 0.0)):
            names = [name for name, parameter in self._parameters.items() if (parameter.ndim > 1) == is_matrix]
            if self._one_at_a_time:
                for name in names:
                    self._update([name], lr, weight_decay)
            elif names:
                self._update(names, lr, weight_decay)
        self.steps += 1

    @torch.no_grad()
    def restore(self, kind: str, name: str, tensor: Tensor) -> None:
        """Set one tensor of the state. A master weight is copied into the model too."""
        if self._keeps_state:
            self._set(kind, name, tensor.to(self._parameters[name].device, torch.float32))
        if kind == "weights":
            self._parameters[name].copy_(tensor)

    def _update(self, names: Sequence[str], lr: float, weight_decay: float) -> None:
        state = [[self._get(kind, name) for name in names] for kind in STATE_KINDS]
        masters, exp_avgs, exp_avg_sqs = state
        gradients = [self.gradients[name] for name in names]
        steps = list(torch.full((len(names),), float(self.steps), device=masters[0].device).unbind())
        beta1, beta2 = self._settings.betas
        options: dict[str, Any] = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": weight_decay, "eps": 1e-8}
        adamw(
            masters, gradients, exp_avgs, exp_avg_sqs, [], steps, fused=True, amsgrad=False, maximize=False, **options
        )
        for kind, tensors in zip(STATE_KINDS, state, strict=True):
            for name, tensor in zip(names, tensors, strict=True):
                self._set(kind, name, tensor)
        parameters = [self._parameters[name] for name in names]
        if rounded := [pair for pair in zip(parameters, masters, strict=True) if pair[0].dtype != torch.float32]:
            torch._foreach_copy_([parameter for parameter, _ in rounded], [master for _, master in rounded])

    def _get(self, kind: str, name: str) -> Tensor:
        tensor = self.state[kind][name].get()
        if scales := self.state[kind].get(f"{name}/scales"):
            return adam8bit.dequantize(tensor, scales.get(), signed=kind == "first_moments")
        return tensor

    def _set(self, kind: str, name: str, tensor: Tensor) -> None:
        if scales := self.state[kind].get(f"{name}/scales"):
            tensor, new_scales = adam8bit.quantize(tensor, signed=kind == "first_moments")
            scales.set(new_scales)
        self.state[kind][name].set(tensor)


def _take_gradient(gradients: dict[str, Tensor], waiting: dict[str, Tensor], name: str, parameter: Any) -> None:
    gradient, parameter.grad = parameter.grad, None
    is_small = gradient.dtype != torch.float32 and gradient.numel() <= _SMALL_NUMEL
    if not is_small or name in waiting or any(other.device != gradient.device for other in islice(waiting.values(), 1)):
        _accumulate(gradients, name, gradient)
        return
    waiting[name] = gradient
    if len(waiting) == _MAX_WAITING:
        _accumulate_waiting(gradients, waiting)


def _accumulate_waiting(gradients: dict[str, Tensor], waiting: dict[str, Tensor]) -> None:
    if not waiting:
        return
    widened = {name: torch.empty_like(gradient, dtype=torch.float32) for name, gradient in waiting.items()}
    torch._foreach_copy_(list(widened.values()), list(waiting.values()))
    if earlier := [name for name in waiting if name in gradients]:
        torch._foreach_add_([gradients[name] for name in earlier], [widened.pop(name) for name in earlier])
    gradients |= widened
    waiting.clear()


def _accumulate(gradients: dict[str, Tensor], name: str, gradient: Tensor) -> None:
    gradients[name] = gradients[name].add_(gradient) if name in gradients else gradient.float()

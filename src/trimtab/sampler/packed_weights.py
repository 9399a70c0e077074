"""A copy of a model for sampling on a CPU: LoRA folded in, and weights in oneDNN's own layout."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.models.four_bits import FourBitLinear
from trimtab.models.lean_lora import LeanLora

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def is_possible(model: Any) -> bool:
    """Never in bfloat16, where folding rounds most of a small adapter away."""
    return (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    )


class PackedLinear(nn.Module):
    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        """One product that gives the outputs of all the layers, side by side."""
        super().__init__()
        weights, biases = zip(*map(_folded, layers), strict=True)
        self.widths = [len(weight) for weight in weights]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0].contiguous()
        bias = None if biases[0] is None else torch.cat(biases)
        self._operands: Any = torch.ops.mkldnn._reorder_linear_weight(weight, rows), bias, "none", [], ""
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, *self._operands)


class _Joined:
    """Layers that are given the same input. The first to be called computes for all: a call has a high fixed cost."""

    def __init__(self, layers: Sequence[Any], rows: int) -> None:
        self._linear = PackedLinear(layers, rows)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def output(self, number: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or number not in self._unclaimed:
            outputs = self._linear.forward(inputs).split_with_sizes(self._linear.widths, -1)
            self._inputs, self._unclaimed = inputs, dict(enumerate(outputs))
        if len(self._unclaimed) == 1:
            self._inputs = None
        return self._unclaimed.pop(number)


@torch.no_grad()
def packed_copy(module: Any, rows: int) -> Any:
    """Shares everything but the linear layers with `module`, which is left untouched."""
    if _can_pack(module):
        return PackedLinear([module], rows)
    if module is None or isinstance(module, lora.LoraLayer):
        return module
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    for names in _SAME_INPUT:
        layers = [twin._modules.get(name) for name in names]
        if all(map(_can_pack, layers)):
            joined = _Joined(layers, rows)
            for number, name in enumerate(names):
                del twin._modules[name]
                setattr(twin, name, partial(joined.output, number))
    for name, child in twin._modules.items():
        twin._modules[name] = packed_copy(child, rows)
        vars(twin)[name] = twin._modules[name]  # Found without going through Module.__getattr__.
    return twin


def _can_pack(module: Any) -> bool:
    return type(module) in (nn.Linear, Conv1D, FourBitLinear, LeanLora)


def _folded(layer: Any) -> tuple[Tensor, Tensor | None]:
    """The weight as [outputs, inputs], and the bias. GPT-2 stores the transpose."""
    if isinstance(layer, FourBitLinear):
        return layer.unpacked(), layer.bias
    if not isinstance(layer, LeanLora):
        return layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias
    (weight, bias), (up, down, scale) = _folded(layer.base_layer), layer.factors()
    return torch.addmm(weight, up, down, alpha=scale), bias

"""A copy of a model for sampling on a CPU: LoRA folded in, and weights in oneDNN's own layout."""

import copy
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.hardware.devices import total_memory


def is_worthwhile(model: Any) -> bool:
    """Never in bfloat16, where folding rounds most of a small adapter away; and only where two copies fit well."""
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    return (
        model.device.type == "cpu"
        and model.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and weight_bytes < total_memory("cpu") / 4
    )


class PackedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, rows: int) -> None:
        super().__init__()
        self._operands = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), rows), bias, "none", [], ""
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, *self._operands)


@torch.no_grad()
def packed_copy(module: Any, rows: int) -> nn.Module:
    """Shares everything but the linear layers with `module`, which is left untouched."""
    if type(module) is nn.Linear or type(module) is Conv1D:
        return PackedLinear(_matrix(module), module.bias, rows)
    if isinstance(module, lora.LoraLayer):
        return _folded(module, rows) if _is_plain_lora(module) else module
    twin = copy.copy(module)
    twin._modules = {
        name: child if child is None else packed_copy(child, rows) for name, child in module._modules.items()
    }
    return twin


def _is_plain_lora(layer: Any) -> bool:
    return type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None


def _folded(layer: Any, rows: int) -> PackedLinear:
    up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
    weight = torch.addmm(_matrix(layer.base_layer), up, down, alpha=layer.scaling["default"])
    return PackedLinear(weight, layer.base_layer.bias, rows)


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]. GPT-2 stores the transpose."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()

"""A copy of a model for sampling on a CPU: LoRA folded in, and weights in oneDNN's own layout."""

import copy
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trimtab.hardware.devices import total_memory
from trimtab.models.lean_lora import LeanLora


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
    if isinstance(module, LeanLora):
        up, down, scale = module.factors()
        return PackedLinear(
            torch.addmm(_matrix(module.base_layer), up, down, alpha=scale), module.base_layer.bias, rows
        )
    if isinstance(module, lora.LoraLayer):
        return module
    twin = copy.copy(module)
    twin._modules = {
        name: child if child is None else packed_copy(child, rows) for name, child in module._modules.items()
    }
    return twin


def _matrix(layer: Any) -> Tensor:
    """[outputs, inputs]. GPT-2 stores the transpose."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()

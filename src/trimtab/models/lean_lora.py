"""peft's LoRA layer with its update added in place."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn

from trimtab.cpu_kernels.calling import takes
from trimtab.cpu_kernels.products import Linear
from trimtab.models.compiled_layers import CompiledLinear


class LeanLora(lora.Linear):  # type: ignore[misc]
    """peft makes three more tensors the size of the output. On a CPU the gaps that they leave in the heap are
    seldom reused, which cost a quarter of a step's peak memory."""

    def factors(self) -> tuple[Tensor, Tensor, float]:
        """The update to the weight is scale · up @ down."""
        return self.lora_B["default"].weight, self.lora_A["default"].weight, self.scaling["default"]

    def forward(self, inputs: Tensor) -> Tensor:
        up, down, scale = self.factors()
        rows = inputs.flatten(0, -2)
        base = self.base_layer
        if type(base) is CompiledLinear and base.bias is None and takes(rows):
            return Linear.apply(rows, base.weight, up, down, scale).unflatten(0, inputs.shape[:-1])
        output = base(rows)
        low_rank = rows.to(down.dtype) @ down.T
        output.addmm_(low_rank.to(output.dtype), up.T.to(output.dtype), alpha=scale)
        return output.unflatten(0, inputs.shape[:-1])


def make_lean(model: nn.Module) -> None:
    """Variants such as DoRA keep peft's own forward."""
    layer: Any
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and layer.lora_B["default"].bias is None:
            layer.__class__ = LeanLora

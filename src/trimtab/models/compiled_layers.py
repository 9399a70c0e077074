"""Stock layers that run on the compiled kernels. Each keeps its weights and its name, and only changes its class."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation

from trimtab.cpu_kernels import ops
from trimtab.cpu_kernels.ops import LinearFunction, is_cpu_float32
from trimtab.models.families import FAMILIES

# The classes of every family, because a vision-language model may hold another family's decoder.
_NORM_OFFSETS = {family.norm_class: family.norm_offset for family in FAMILIES.values() if family.norm_class}
_GATED = {family.mlp_class for family in FAMILIES.values() if family.mlp_class}


class CompiledLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not is_cpu_float32(input):
            return super().forward(input)
        output = LinearFunction.apply(input.reshape(-1, input.shape[-1]), self.weight, None, None, 1.0)
        output = output if self.bias is None else output.add_(self.bias)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], -1)


class CompiledNorm(nn.Module):
    weight: Tensor
    constants: tuple[float, float]
    """What is added to the weight, and to the mean square."""

    def forward(self, inputs: Tensor) -> Tensor:
        return (
            ops.RMSNormFunction.apply(inputs, self.weight, *self.constants)
            if is_cpu_float32(inputs)
            else super().forward(inputs)
        )


class CompiledMLP(nn.Module):
    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_cpu_float32(inputs):
            return super().forward(inputs)
        rows = inputs.flatten(0, -2)
        output = self.down_proj(ops.SwiGLUFunction.apply(self.gate_proj(rows), self.up_proj(rows)))
        return output.unflatten(0, inputs.shape[:-1])


def use_kernels(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        kind: Any = type(module)
        if kind is nn.Linear:
            module.__class__ = CompiledLinear
        elif kind.__name__ in _NORM_OFFSETS:
            offset = _NORM_OFFSETS[kind.__name__]
            module.constants = offset, float(module.eps if offset else module.variance_epsilon)
            module.__class__ = _over(CompiledNorm, kind)
        elif kind.__name__ in _GATED and isinstance(module.act_fn, nn.SiLU | SiLUActivation):
            module.__class__ = _over(CompiledMLP, kind)


@cache
def _over(ours: type, stock: type) -> type:
    return type(f"Compiled{stock.__name__}", (ours, stock), {})

"""Runs a model's linear layers, norms, RoPE and MLPs on the compiled CPU kernels.

Each layer only changes its class. It keeps its weights and its name, so checkpoints and adapters are unaffected.
"""

from typing import Any

from torch import Tensor, nn
from transformers.activations import GELUTanh, SiLUActivation

from trimtab.core.patching import with_mixin
from trimtab.cpu_kernels.ops import LinearFunction, RMSNormFunction, RopeFunction, SwiGLUFunction, is_cpu_float32
from trimtab.models.families import FAMILIES
from trimtab.models.rope import redirect_rope
from trimtab.models.submodules import get_decoder

# The classes of every family, because a vision-language model may hold another family's decoder.
_NORM_OFFSETS = {family.norm_class: family.norm_offset for family in FAMILIES.values() if family.norm_class}
GATED_MLPS = {family.mlp_class for family in FAMILIES.values() if family.mlp_class}


class CompiledLinear(nn.Linear):
    """A linear layer that uses the compiled matmul."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_cpu_float32(input):
            return super().forward(input)
        output = LinearFunction.apply(input.reshape(-1, input.shape[-1]), self.weight, None, None, 1.0)
        if self.bias is not None:
            output.add_(self.bias)
        return output if input.ndim == 2 else output.view(*input.shape[:-1], -1)


class CompiledNorm(nn.Module):
    """A mixin that gives a family's RMSNorm class the fused kernel."""

    weight: Tensor
    constants: tuple[float, float]
    """The offset that is added to the weight, and epsilon."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_cpu_float32(inputs):
            return super().forward(inputs)
        return RMSNormFunction.apply(inputs, self.weight, *self.constants)


class CompiledMLP(nn.Module):
    """A mixin that gives a family's gated MLP class the fused SwiGLU kernel."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        if not is_cpu_float32(inputs):
            return super().forward(inputs)
        flat = inputs.flatten(0, -2)
        output = self.down_proj(SwiGLUFunction.apply(self.gate_proj(flat), self.up_proj(flat)))
        return output.unflatten(0, inputs.shape[:-1])


def use_compiled_layers(model: Any) -> None:
    """Change the class of each of the model's layers that has a compiled version."""
    for module in model.modules():
        stock: Any = type(module)
        if stock is nn.Linear:
            module.__class__ = CompiledLinear
        elif (constants := norm_constants(module)) and hasattr(module, "weight"):
            module.constants = constants
            module.__class__ = with_mixin(CompiledNorm, stock)
        elif stock.__name__ in GATED_MLPS and is_silu(module.act_fn):
            module.__class__ = with_mixin(CompiledMLP, stock)
    redirect_rope(get_decoder(model), _compiled_rope)


def _compiled_rope(query: Tensor, key: Tensor | None, cos: Tensor, sin: Tensor) -> tuple[Tensor, Any]:
    return RopeFunction.apply(query, cos, sin), None if key is None else RopeFunction.apply(key, cos, sin)


def norm_constants(module: Any) -> tuple[float, float] | None:
    """Return the offset that a stock RMSNorm adds to its weight, and its epsilon. Any other module gives None."""
    if (offset := _NORM_OFFSETS.get(type(module).__name__)) is None:
        return None
    return offset, float(module.eps if hasattr(module, "eps") else module.variance_epsilon)


def is_silu(activation: Any) -> bool:
    return isinstance(activation, nn.SiLU | SiLUActivation)


def is_gelu(activation: Any) -> bool:
    """Whether an activation is GELU's tanh form."""
    return isinstance(activation, GELUTanh)

"""trimtab's forward pass for the routed experts of a mixture, with LoRA and with 4-bit weights.

transformers stacks a layer's experts into two weights of three dimensions. peft adapts such a weight by adding the
update to a copy of all of it in each forward pass, which takes gigabytes, and in 16 bits rounds most of it away.
Here the tokens are sorted by expert, and each expert's LoRA is applied to its own tokens as two low-rank products.

Only the classes of the modules change, so checkpoints and adapters are those of transformers and peft. Every call goes
through the experts' own module and its wrappers, where a hook sees `top_k_index` as the second argument.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from trimtab.core.errors import InputError
from trimtab.core.patching import with_mixin
from trimtab.cpu_kernels.ops import SwiGLUFunction, is_cpu_float32
from trimtab.gpu_kernels.experts import ExpertFactors, expert_linear
from trimtab.gpu_kernels.layers import TritonGateFunction
from trimtab.models.compiled_layers import is_gelu, is_silu
from trimtab.models.grouped_matmul import GROUPED_MM_ALIGNMENT, RowGroups, has_grouped_mm
from trimtab.models.kernels import KernelConfig
from trimtab.models.quantized_experts import StackFormat

# The number of 4-bit weights that are dequantized at a time. A CPU wants them in its cache, and a GPU wants few calls.
_CPU_CHUNK_ELEMENTS, _GPU_CHUNK_ELEMENTS = 2**20, 2**25
_ACTIVATION_PART_ELEMENTS, _MAX_ACTIVATION_PARTS = 2**23, 16


@dataclass(frozen=True)
class SortedRows:
    """One row for each pair of a token and one of its experts, sorted by expert."""

    experts: Tensor
    """[rows]: the expert of each row."""
    order: Tensor
    """[rows]: each row's place in the flattened `top_k_index`."""
    token_of_row: Tensor
    rows_of_token: Tensor
    """[tokens, top_k]"""

    @classmethod
    def of(cls, top_k_index: Tensor) -> Self:
        experts, order = top_k_index.flatten().short().sort(stable=True)  # A GPU's radix sort is faster on few bits.
        positions = torch.arange(len(order), device=order.device)
        rows_of_token = torch.empty_like(order).scatter_(0, order, positions).view(top_k_index.shape)
        return cls(experts.long(), order, order // top_k_index.shape[1], rows_of_token)

    def ends(self, num_experts: int) -> Tensor:
        """Return [experts]: the row after each expert's last."""
        return torch.searchsorted(self.experts, torch.arange(num_experts, device=self.order.device), right=True)


class RoutedExperts(nn.Module):
    """A mixin that gives trimtab's forward pass to an experts class of transformers' `ExpertsInterface`."""

    kernels: KernelConfig
    has_sampling_kernel = False
    """Whether the sampler runs them on the Triton kernel, which never makes the host wait."""

    @property
    def is_sampling_with_triton(self) -> bool:
        return self.has_sampling_kernel and torch.is_inference_mode_enabled()

    def forward(
        self: Any,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        adapters: Mapping[str, ExpertFactors] = {},
    ) -> Tensor:
        """hidden_states [tokens, hidden], top_k_index and top_k_weights [tokens, top_k] → [tokens, hidden]."""
        rows = SortedRows.of(top_k_index)
        outputs = self.run_rows(hidden_states, rows, adapters)
        return _WeightedSum.apply(outputs, top_k_weights, rows.order, rows.rows_of_token).to(hidden_states.dtype)

    def run_rows(self: Any, hidden_states: Tensor, rows: SortedRows, adapters: Mapping[str, ExpertFactors]) -> Tensor:
        """Return [rows, hidden]: the output of each row's expert for its token. Expert parallelism overrides this."""
        first, second = stack_names(self)
        ends = rows.ends(len(self.down_proj))

        def project(name: str, inputs: Tensor, *gather: Tensor | None) -> Tensor:
            if self.is_sampling_with_triton:
                return _project_with_triton(self, name, inputs, gather[0], ends, adapters.get(name))
            a, b, scale = adapters.get(name, (None, None, 1.0))
            stack = _Stack(self.kernels, self.is_transposed, stack_format(self, name), scale)
            output = _ExpertLinear.apply(inputs, getattr(self, name), a, b, ends, *gather, stack)
            if self.has_bias:
                output += getattr(self, f"{name}_bias").index_select(0, rows.experts)
            return output

        outputs = self._activate(project(first, hidden_states, rows.token_of_row, rows.rows_of_token))
        outputs = project(second, outputs, None, None)
        if getattr(self, "has_post_expert_norm", False):
            outputs = self._apply_post_expert_norm(outputs, rows.experts)
        return outputs

    def _activate(self: Any, projected: Tensor) -> Tensor:
        activation = self._apply_gate if self.has_gate else self.act_fn
        is_default_gate = self.has_gate and activation.__name__ == "_default_apply_gate"
        is_swiglu = is_default_gate and is_silu(self.act_fn)
        is_geglu = is_default_gate and is_gelu(self.act_fn)
        if (is_swiglu or is_geglu) and self.kernels.uses_triton("triton_activations"):
            return TritonGateFunction.apply(projected, None, is_geglu)
        if is_swiglu and is_cpu_float32(projected) and self.kernels.use_cpu_kernels:
            return SwiGLUFunction.apply(*projected.chunk(2, dim=-1))
        # A vector among the weights may be the activation's own, which would need a gradient too.
        if not projected.requires_grad or any(weight.ndim < 2 for weight in self.parameters()):
            return activation(projected)
        return _RecomputedActivation.apply(projected, activation)


class ExpertsLora(ParamWrapper):  # type: ignore[misc]
    """peft's LoRA on one stack, which hands its factors to `RoutedExperts`. That of the other stack may wrap it."""

    fixed_factors: ExpertFactors | None = None
    """The factors of a sampling copy, which are laid out only once."""

    def factors(self) -> ExpertFactors:
        """Return the factors in the compute dtype. peft's A is [experts · rank, in], and B [out, rank · experts]."""
        experts = self.get_base_layer()
        quantized = stack_format(experts, self.parameter_name)
        dtype = (self.get_param() if quantized is None else quantized).dtype
        a = self.lora_A["default"].weight.unflatten(0, (self.num_experts, -1)).to(dtype)
        b = self.lora_B["default"].weight.unflatten(1, (-1, self.num_experts)).to(dtype).permute(2, 1, 0)
        if experts.is_sampling_with_triton:
            return ExpertFactors(a, b, self.scaling["default"])
        if has_grouped_mm(experts.kernels, dtype) and (padding := -a.shape[1] % GROUPED_MM_ALIGNMENT):
            a, b = (nn.functional.pad(factor, (0, 0, 0, padding)) for factor in (a, b))
        return ExpertFactors(a, b.contiguous(), self.scaling["default"])

    def forward(self, *arguments: Tensor, adapters: Mapping[str, ExpertFactors] = {}, **named: Tensor) -> Tensor:
        if not self.disable_adapters:
            adapters = {**adapters, self.parameter_name: self.fixed_factors or self.factors()}
        return self.base_layer(*arguments, adapters=adapters, **named)


def is_stacked_experts(module: nn.Module) -> bool:
    """Return whether a module is a layer's routed experts in the layout of transformers' `ExpertsInterface`."""
    attributes = vars(module)
    return "has_gate" in attributes and "is_transposed" in attributes and "down_proj" in module._parameters


def find_experts(model: nn.Module) -> dict[str, Any]:
    """Return the model's modules of routed experts, by name."""
    return {name: module for name, module in model.named_modules() if is_stacked_experts(module)}


def find_routers(model: nn.Module) -> list[str]:
    """Return the names of the modules that choose the experts. A small change to one changes which experts run."""
    return [
        f"{path}.{name}"
        for path, parent in model.named_modules()
        for name, _ in parent.named_children()
        if name == "router" or (name == "gate" and hasattr(parent, "experts"))
    ]


def stack_names(experts: Any) -> tuple[str, str]:
    """Return the names of the experts' two weights, in the order in which they are applied."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def stack_format(experts: Any, name: str) -> StackFormat | None:
    """Return the 4-bit format of one of the experts' weights, or None if it is not quantized."""
    return experts._modules.get(f"{name}_format")


def use_routed_experts(model: Any, kernels: KernelConfig) -> None:
    """Give the model's experts trimtab's forward pass. If that path is off, only 4-bit ones get it, having no other."""
    for experts in find_experts(model).values():
        if kernels.allows("routed_experts") or stack_format(experts, "down_proj") is not None:
            experts.kernels = kernels
            if not isinstance(experts, RoutedExperts):
                experts.__class__ = with_mixin(RoutedExperts, experts.__class__)
    for layer in model.modules():
        if type(layer) is ParamWrapper and isinstance(layer.get_base_layer(), RoutedExperts):
            _check_is_stack(layer)
            layer.__class__ = ExpertsLora


def use_expert_sampling_kernel(model: nn.Module) -> None:
    for experts in find_experts(model).values():
        experts.has_sampling_kernel = True


def _project_with_triton(
    experts: Any, name: str, inputs: Tensor, token_of_row: Tensor | None, ends: Tensor, lora: ExpertFactors | None
) -> Tensor:
    weight, quantized = getattr(experts, name), stack_format(experts, name)
    return expert_linear(
        inputs.to((weight if quantized is None else quantized).dtype),
        token_of_row,
        ends,
        weight.mT if experts.is_transposed and quantized is None else weight,
        tables=None if quantized is None else quantized.tables(),
        bias=getattr(experts, f"{name}_bias") if experts.has_bias else None,
        lora=lora,
    )


def _check_is_stack(layer: Any) -> None:
    if layer.parameter_name not in stack_names(layer.get_base_layer()):
        problem = f"the adapter has LoRA on the experts' {layer.parameter_name}, which is not one of their matrices."
        raise InputError(problem, key="model", remedy="Merge it into its base with peft, and name the result.")


@dataclass(frozen=True)
class _Stack:
    """What a projection needs to know about its stack of weights, apart from tensors."""

    kernels: KernelConfig
    is_transposed: bool
    quantized: StackFormat | None
    lora_scale: float

    def multiply(
        self, groups: RowGroups, rows: Tensor, weight: Tensor, *second: Tensor | None, is_forward: bool
    ) -> Tensor:
        """Multiply rows by their experts' [in, out] going forward, or by [out, in], and add a `second` product."""
        if self.quantized is None:
            return groups.matmul(rows, weight if is_forward == self.is_transposed else weight.mT, *second)
        elements = _CPU_CHUNK_ELEMENTS if self.kernels.device == "cpu" else _GPU_CHUNK_ELEMENTS
        output = rows.new_empty(len(rows), self.quantized.shape[1 if is_forward else 2])
        x, y = second
        for experts, span, chunk in groups.split(max(1, elements // self.quantized.expert_size)):
            matrices = self.quantized.dequantize(weight, experts)
            own_second = () if x is None or y is None else (x[span], y[experts])
            chunk.matmul(rows[span], matrices.mT if is_forward else matrices, *own_second, out=output[span])
            del matrices
        return output


class _ExpertLinear(torch.autograd.Function):
    """One projection of all the experts, with any LoRA, on rows that are sorted by expert.

    The first projection gets one row per token, and gathers them with `token_of_row`. The backward pass gathers them
    again and dequantizes the weights again, so that autograd keeps neither.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        weight: Tensor,
        a: Tensor | None,
        b: Tensor | None,
        ends: Tensor,
        token_of_row: Tensor | None,
        rows_of_token: Tensor | None,
        stack: _Stack,
    ) -> Tensor:
        dtype = (weight if stack.quantized is None else stack.quantized).dtype
        rows = _gather(inputs, token_of_row).to(dtype)
        groups = RowGroups(ends, len(rows), stack.kernels)
        low_rank = None if a is None else groups.matmul(rows, a.mT).mul_(stack.lora_scale)
        ctx.stack = stack
        kept_inputs = inputs if any(ctx.needs_input_grad[1:3]) else None
        ctx.save_for_backward(kept_inputs, weight, a, b, low_rank, ends, token_of_row, rows_of_token)
        return stack.multiply(groups, rows, weight, low_rank, b, is_forward=True)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, a, b, low_rank, ends, token_of_row, rows_of_token = ctx.saved_tensors
        needs_inputs, needs_weight, needs_a, needs_b = ctx.needs_input_grad[:4]
        stack, groups = ctx.stack, RowGroups(ends, len(grad_output), ctx.stack.kernels)
        grad_inputs = grad_weight = grad_a = None
        grad_low_rank = None if b is None else groups.matmul(grad_output, b.mT).mul_(stack.lora_scale)
        if inputs is not None:
            rows = _gather(inputs, token_of_row).to(grad_output.dtype)
            if needs_a and grad_low_rank is not None:
                grad_a = groups.outer(grad_low_rank, rows)
            if needs_weight:
                grad_weight = (
                    groups.outer(rows, grad_output) if stack.is_transposed else groups.outer(grad_output, rows)
                )
            del rows
        if needs_inputs:
            grad_inputs = stack.multiply(groups, grad_output, weight, grad_low_rank, a, is_forward=False)
            if rows_of_token is not None:
                grad_inputs = sum_per_token(grad_inputs, rows_of_token, None)
        grad_b = groups.outer(low_rank, grad_output) if needs_b else None
        return grad_inputs, grad_weight, grad_a, grad_b, None, None, None, None


class _RecomputedActivation(torch.autograd.Function):
    """An activation that keeps only its input. gpt-oss's would keep three times as much, for each expert of a token.

    Both passes take a part of the rows at a time, which bounds the temporary tensors too.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(projected)
        return torch.cat([activation(part) for part in projected.chunk(_activation_parts(projected))])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (projected,) = ctx.saved_tensors
        grad_projected, parts = torch.empty_like(projected), _activation_parts(projected)
        tensors = projected.detach(), grad_output, grad_projected
        for part, grad_part, destination in zip(*(tensor.chunk(parts) for tensor in tensors), strict=True):
            with torch.enable_grad():
                output = ctx.activation(part.requires_grad_())
            destination.copy_(torch.autograd.grad(output, part, grad_part)[0])
        return grad_projected, None


def _activation_parts(projected: Tensor) -> int:
    return min(_MAX_ACTIVATION_PARTS, math.ceil(projected.numel() / _ACTIVATION_PART_ELEMENTS))


class _WeightedSum(torch.autograd.Function):
    """Adds up each token's rows under the router's weights. Neither pass scatters, so both are deterministic."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, order, rows_of_token)
        return sum_per_token(rows, rows_of_token, weights.to(rows.dtype))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, order, rows_of_token = ctx.saved_tensors
        grad_rows = grad_output.index_select(0, order // weights.shape[1])
        grad_weights = None if rows is None else torch.linalg.vecdot(grad_rows, rows)[rows_of_token]
        return grad_rows.mul_(weights.flatten()[order, None]), grad_weights, None, None


def _gather(inputs: Tensor, token_of_row: Tensor | None) -> Tensor:
    return inputs if token_of_row is None else inputs.index_select(0, token_of_row)


def sum_per_token(rows: Tensor, rows_of_token: Tensor, weights: Tensor | None) -> Tensor:
    """rows [tokens · top_k, width], rows_of_token and weights [tokens, top_k] → [tokens, width], summed in float32."""
    if is_cpu_float32(rows):  # This gathers and adds in one pass.
        return nn.functional.embedding_bag(rows_of_token, rows, mode="sum", per_sample_weights=weights)
    gathered = rows[rows_of_token]
    return (gathered if weights is None else gathered.mul_(weights[..., None])).sum(1)

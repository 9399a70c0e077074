"""QLoRA's frozen layers: NF4 with double quantization (Dettmers et al., 2023), through bitsandbytes.

A mixture's routed experts are quantized too, and its routers are not. It is the other way around with `first_layers`,
which is `TuningConfig.has_first_layers`.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import get_keys_to_not_convert

from trimtab.models.experts import find_routers
from trimtab.models.hub_kernels import import_bitsandbytes
from trimtab.models.quantized_experts import NF4_BLOCK_SIZE, NF4_NESTED_BLOCK_SIZE, Mxfp4Stack, Nf4Stack
from trimtab.models.stored_experts import is_mxfp4, quantize_experts

_NF4_SETTINGS: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


class FourBitLinear(nn.Linear):
    """An NF4 layer that dequantizes its weight for each matmul, so that sampling, training and exports all agree.

    bitsandbytes' own layer repacks itself for inference on some processors, and no gradient passes it after that.
    The weight's absmax per block is itself quantized, as levels[codes] · scales + offset.
    """

    codes: Tensor
    scales: Tensor
    levels: Tensor
    offset: Tensor
    samples_fused: bool = False
    """Whether the sampler may use bitsandbytes' `gemm_4bit`, which multiplies a few rows without dequantizing."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, packed: Tensor, bias: Any, **state: Tensor) -> None:
        super().__init__(shape[1], shape[0], bias=False, device="meta")
        self.weight = nn.Parameter(packed, requires_grad=False)
        self.bias = bias
        self._dtype = dtype
        for name, tensor in state.items():
            self.register_buffer(name, tensor, persistent=False)

    def dequantize(self) -> Tensor:
        """Return the weight [out, in] in the compute dtype."""
        ops = torch.ops.bitsandbytes
        shape = self.out_features, self.in_features
        absmax = ops.dequantize_blockwise(self.codes, self.scales, self.levels, NF4_NESTED_BLOCK_SIZE, torch.float32)
        # With AVX-512, bitsandbytes takes the wrong scales unless each row is of whole blocks, or there is only one.
        rows = shape if self.in_features % NF4_BLOCK_SIZE == 0 else (1, math.prod(shape))
        weight = ops.dequantize_4bit(self.weight, absmax + self.offset, NF4_BLOCK_SIZE, "nf4", rows, self._dtype)
        return weight.view(shape)

    def forward(self, inputs: Tensor) -> Tensor:
        if self.samples_fused and torch.is_inference_mode_enabled():
            shape = self.out_features, self.in_features
            arguments = self.scales, NF4_BLOCK_SIZE, "nf4", self.bias, self.codes, self.levels, self.offset
            return torch.ops.bitsandbytes.gemm_4bit(inputs, self.weight, shape, *arguments)
        output = _FourBitMatmul.apply(inputs.flatten(0, -2), self)
        if self.bias is not None:
            output = output + self.bias
        return output if inputs.ndim == 2 else output.unflatten(0, inputs.shape[:-1])


class _SkeletonFourBitLinear(FourBitLinear):
    """Takes the same memory as `FourBitLinear`, and can be traced where bitsandbytes is not installed."""

    def dequantize(self) -> Tensor:
        return self.weight.new_empty(self.out_features, self.in_features, dtype=self._dtype)


class _FourBitMatmul(torch.autograd.Function):
    """Dequantizes the weight again in the backward pass, so that autograd does not keep it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: FourBitLinear) -> Tensor:
        ctx.layer = layer
        return inputs @ layer.dequantize().T

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output @ ctx.layer.dequantize(), None


def use_fused_4bit_matmul(decoder: Any) -> None:
    """Let the sampler use `gemm_4bit` in each 4-bit layer whose rows are of whole blocks, as that kernel needs."""
    for layer in decoder.modules():
        if type(layer) is FourBitLinear and layer.in_features % NF4_BLOCK_SIZE == 0:
            layer.samples_fused = True


def nf4_config(dtype: torch.dtype, skeleton: Any = None) -> Any:
    """Return the `quantization_config` with which transformers quantizes each linear layer as it loads it.

    The routers of `skeleton`, which is the model on the meta device, are left as they are.
    """
    import_bitsandbytes()
    routers = [] if skeleton is None else find_routers(skeleton)
    skipped = [*get_keys_to_not_convert(skeleton), *routers] if routers else None
    return BitsAndBytesConfig(**_NF4_SETTINGS, bnb_4bit_compute_dtype=dtype, llm_int8_skip_modules=skipped)


def supports_qlora(config: Any) -> bool:
    """Whether a model is unquantized, or stored in NF4 or MXFP4. Any other format would load as it is stored."""
    if not (stored := getattr(config, "quantization_config", None)) or is_mxfp4(stored):
        return True
    return _NF4_SETTINGS.items() <= stored.items() and stored.get("bnb_4bit_quant_storage") in (None, "uint8")


def replace_bitsandbytes_layers(model: Any, dtype: torch.dtype) -> None:
    """Replace each layer that transformers has quantized with a `FourBitLinear`."""
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            model.set_submodule(name, _from_quant_state(layer.weight.data, layer.weight.quant_state, layer.bias, dtype))


def disable_repacking(model: Any) -> None:
    """Stop bitsandbytes' own layers from repacking themselves for inference, after which no gradient passes them."""
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False


def quantize_in_place(model: Any, dtype: torch.dtype) -> None:
    """Give a model that is already in memory the 4-bit layers that loading would, each on its weight's device."""
    for name in quantized_layer_names(model):
        model.set_submodule(name, quantize_linear(model.get_submodule(name), dtype))
    quantize_experts(model, dtype)


def quantize_linear(layer: Any, dtype: torch.dtype) -> FourBitLinear:
    import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    weight = _linear_weight(layer).to(dtype).contiguous()
    packed, state = quantize_4bit(weight, blocksize=NF4_BLOCK_SIZE, compress_statistics=True, quant_type="nf4")
    return _from_quant_state(packed, state, layer.bias, dtype)


def quantize_skeleton(model: Any, dtype: torch.dtype, *, first_layers: bool = False) -> None:
    """Give a model on the meta device the 4-bit layers that loading would."""
    if not first_layers:
        stored = getattr(model.config, "quantization_config", None)
        quantize_experts(model, dtype, Mxfp4Stack if is_mxfp4(stored) else Nf4Stack)
    for name in quantized_layer_names(model, first_layers=first_layers):
        layer = model.get_submodule(name)
        shape = _linear_weight(layer).shape
        blocks = math.ceil(shape.numel() / NF4_BLOCK_SIZE)
        with torch.device("meta"):
            packed = torch.empty(math.ceil(shape.numel() / 2), 1, dtype=torch.uint8)
            state = {"codes": torch.empty(blocks, dtype=torch.uint8), "levels": torch.empty(256)}
            state |= {"scales": torch.empty(math.ceil(blocks / NF4_NESTED_BLOCK_SIZE)), "offset": torch.empty(())}
        model.set_submodule(name, _SkeletonFourBitLinear(shape, dtype, packed, layer.bias, **state))


def quantized_layer_names(model: Any, *, first_layers: bool = False) -> list[str]:
    """Return the linear layers of an unquantized model that QLoRA keeps in 4 bits: all but the LM head and routers."""
    head = model.get_output_embeddings()
    routers = () if first_layers else tuple(f"{name}." for name in find_routers(model))
    linear = (name for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D) and layer is not head)
    return [name for name in linear if not f"{name}.".startswith(routers)]


def _linear_weight(layer: Any) -> Any:
    """Return a layer's weight as [out, in]."""
    return layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()


def _from_quant_state(packed: Tensor, state: Any, bias: Any, dtype: torch.dtype) -> FourBitLinear:
    buffers = {"codes": state.absmax, "scales": state.state2.absmax, "levels": state.state2.code}
    return FourBitLinear(state.shape, dtype, packed, bias, offset=state.offset, **buffers)

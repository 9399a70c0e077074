"""QLoRA's frozen layers: NF4 with double quantization (Dettmers et al., 2023), through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from trimtab.models.hub_kernels import import_bitsandbytes

_BLOCK, _OUTER_BLOCK = 64, 256


class FourBitLinear(nn.Linear):
    """Unpacks its weight for each product, so that sampling, learning and an export all compute with the same one.

    bitsandbytes' own layer repacks itself for inference on some processors, and then cannot be trained through.
    """

    codes: Tensor
    scales: Tensor
    levels: Tensor
    offset: Tensor

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, packed: Tensor, bias: Any, **state: Tensor) -> None:
        super().__init__(shape[1], shape[0], bias=False, device="meta")
        self.weight, self.bias, self._dtype = nn.Parameter(packed, requires_grad=False), bias, dtype
        for name, tensor in state.items():
            self.register_buffer(name, tensor, persistent=False)

    def dequantize(self) -> Tensor:
        operators, shape = torch.ops.bitsandbytes, (self.out_features, self.in_features)
        maxima = operators.dequantize_blockwise(self.codes, self.scales, self.levels, _OUTER_BLOCK, torch.float32)
        return operators.dequantize_4bit(self.weight, maxima + self.offset, _BLOCK, "nf4", shape, self._dtype).view(
            shape
        )

    def forward(self, inputs: Tensor) -> Tensor:
        rows = _Product.apply(inputs.flatten(0, -2), self)
        rows = rows if self.bias is None else rows + self.bias
        return rows if inputs.ndim == 2 else rows.unflatten(0, inputs.shape[:-1])


class _Unfilled(FourBitLinear):
    """Takes the same memory, and can be traced where bitsandbytes is not installed."""

    def dequantize(self) -> Tensor:
        return self.weight.new_empty(self.out_features, self.in_features, dtype=self._dtype)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, where autograd would keep it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, layer: FourBitLinear) -> Tensor:
        context.layer = layer
        return rows @ layer.dequantize().T

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ context.layer.dequantize(), None


def quantization(dtype: torch.dtype) -> Any:
    """With it, transformers quantizes a weight at a time as it loads."""
    import_bitsandbytes()
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def supports_qlora(config: Any) -> bool:
    """A model that is stored quantized loads as it is stored, whatever is asked for."""
    stored = getattr(config, "quantization_config", None)
    wanted = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return not stored or (wanted.items() <= stored.items() and stored.get("bnb_4bit_quant_storage") in (None, "uint8"))


def adopt_layers(model: Any, dtype: torch.dtype) -> None:
    """Put our layer in place of each that transformers has quantized."""
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(model.named_modules()):
        if isinstance(layer, Linear4bit):
            model.set_submodule(name, _from_packed(layer.weight.data, layer.weight.quant_state, layer.bias, dtype))


def keep_trainable(model: Any) -> None:
    """Stop bitsandbytes' own layers from repacking themselves for inference, after which no gradient passes them."""
    from bitsandbytes.nn import Linear4bit

    for layer in model.modules():
        if isinstance(layer, Linear4bit):
            layer.support_avx512bf16_for_cpu = False


def quantize_in_place(model: Any, dtype: torch.dtype) -> None:
    """Give a model that is already in memory the 4-bit layers that loading would, each on its weight's device."""
    import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    for name in quantized_layer_names(model):
        layer = model.get_submodule(name)
        weight = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
        packed, state = quantize_4bit(
            weight.to(dtype).contiguous(), blocksize=_BLOCK, compress_statistics=True, quant_type="nf4"
        )
        model.set_submodule(name, _from_packed(packed, state, layer.bias, dtype))


def quantize_skeleton(model: Any, dtype: torch.dtype) -> None:
    """Give a model on the meta device the layers that loading would."""
    for name in quantized_layer_names(model):
        layer = model.get_submodule(name)
        shape = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        blocks = -(-layer.weight.numel() // _BLOCK)
        with torch.device("meta"):
            packed = torch.empty(-(-layer.weight.numel() // 2), 1, dtype=torch.uint8)
            parts = {"codes": torch.empty(blocks, dtype=torch.uint8), "levels": torch.empty(256)}
            parts |= {"scales": torch.empty(-(-blocks // _OUTER_BLOCK)), "offset": torch.empty(())}
        model.set_submodule(name, _Unfilled(shape, dtype, packed, layer.bias, **parts))


def quantized_layer_names(model: Any) -> list[str]:
    """The layers of an unquantized model that QLoRA keeps in 4 bits: every linear layer but the LM head."""
    head = model.get_output_embeddings()
    return [name for name, layer in model.named_modules() if type(layer) in (nn.Linear, Conv1D) and layer is not head]


def _from_packed(packed: Tensor, state: Any, bias: Any, dtype: torch.dtype) -> FourBitLinear:
    """`state` is bitsandbytes' QuantState for the packed weight."""
    parts = {"codes": state.absmax, "scales": state.state2.absmax, "levels": state.state2.code}
    return FourBitLinear(state.shape, dtype, packed, bias, offset=state.offset, **parts)

"""The 4-bit formats of a stack of expert weights, from which a few experts can be dequantized at a time.

A stack is packed as [experts, bytes], and each expert as a matrix [out, in] whichever way the model lays it out.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from trimtab.gpu_kernels.experts import FourBitTables
from trimtab.models.hub_kernels import import_bitsandbytes

NF4_BLOCK_SIZE, NF4_NESTED_BLOCK_SIZE = 64, 256
MXFP4_BLOCK_SIZE = 32
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_VALUES = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
_E8M0_BIAS = 127
_NF4_VALUES = (
    *(-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.184773430, -0.0910500363, 0.0),
    *(0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0),
)
"""The quantiles of a normal distribution that NF4 rounds to (Dettmers et al., 2023, appendix E)."""


class StackFormat(nn.Module):
    """Holds the scales of one quantized stack. The packed weights stay a parameter of the experts' module."""

    values: Tensor
    """[16]: the number that each four bits stand for."""
    _per_expert: tuple[str, ...]
    """The buffers that have a row for each expert."""

    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> None:
        """`shape` is [experts, out, in], and `dtype` is the one to compute in."""
        super().__init__()
        self.shape, self.dtype = shape, dtype
        self.expert_size = shape[1] * shape[2]
        for name, tensor in self._empty_state(device):
            self.register_buffer(name, tensor, persistent=False)

    @property
    def traffic_per_weight(self) -> float:
        """The bytes that are moved to use one weight: it is read, written dequantized, and read again."""
        return 0.5 + 2 * self.dtype.itemsize

    def empty_packed(self, device: torch.device) -> Tensor:
        """Return room for the packed weights."""
        return torch.empty(self.shape[0], self.expert_size // 2, dtype=torch.uint8, device=device)

    def keep_experts(self, experts: slice) -> None:
        """Drop the scales of all the other experts."""
        self.shape = (experts.stop - experts.start, self.shape[1], self.shape[2])
        for name in self._per_expert:
            setattr(self, name, getattr(self, name)[experts].clone())

    def dequantize(self, packed: Tensor, experts: slice) -> Tensor:
        """Return some experts of the whole `packed` stack, as [experts, out, in]."""
        raise NotImplementedError

    def tables(self) -> FourBitTables:
        """Return what the GPU's kernel needs to dequantize while it multiplies."""
        raise NotImplementedError

    def _empty_state(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        raise NotImplementedError


class Nf4Stack(StackFormat):
    """NF4 with double quantization. Each expert is quantized as a `FourBitLinear` would be, padded to whole blocks."""

    codes: Tensor
    scales: Tensor
    levels: Tensor
    offsets: Tensor
    _per_expert = ("codes", "scales", "offsets")

    @property
    def _blocks(self) -> int:
        return math.ceil(self.expert_size / NF4_BLOCK_SIZE)

    def empty_packed(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape[0], self._blocks * NF4_BLOCK_SIZE // 2, dtype=torch.uint8, device=device)

    def quantize(self, packed: Tensor, expert: int, weight: Tensor) -> None:
        """Store one expert's weight [out, in]."""
        import_bitsandbytes()
        from bitsandbytes.functional import quantize_4bit

        flat = weight.to(packed.device, self.dtype).flatten()
        if padding := -len(flat) % NF4_BLOCK_SIZE:
            flat = nn.functional.pad(flat, (0, padding))
        values, state = quantize_4bit(flat, blocksize=NF4_BLOCK_SIZE, compress_statistics=True, quant_type="nf4")
        packed[expert] = values.flatten()
        self.codes[expert, : self._blocks] = state.absmax
        self.scales[expert] = state.state2.absmax
        self.offsets[expert] = state.offset
        self.levels.copy_(state.state2.code)

    def dequantize(self, packed: Tensor, experts: slice) -> Tensor:
        packed, codes, scales = packed[experts], self.codes[experts], self.scales[experts]
        if isinstance(packed, FakeTensor):  # The planner must not need bitsandbytes.
            return packed.new_empty(len(packed), *self.shape[1:], dtype=self.dtype)
        ops = torch.ops.bitsandbytes
        absmax = ops.dequantize_blockwise(codes, scales.flatten(), self.levels, NF4_NESTED_BLOCK_SIZE, torch.float32)
        absmax = (absmax[:, : self._blocks] + self.offsets[experts]).flatten()
        shape = len(absmax), NF4_BLOCK_SIZE
        weights = ops.dequantize_4bit(packed.view(-1, 1), absmax, NF4_BLOCK_SIZE, "nf4", shape, self.dtype)
        return weights.view(len(packed), -1)[:, : self.expert_size].unflatten(1, self.shape[1:])

    def tables(self) -> FourBitTables:
        return FourBitTables(
            self.shape, self.values, NF4_BLOCK_SIZE, self.codes, self.levels, self.scales, self.offsets
        )

    def _empty_state(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        yield "values", torch.tensor(_NF4_VALUES, dtype=torch.float32, device=device)
        experts, nested_blocks = self.shape[0], math.ceil(self._blocks / NF4_NESTED_BLOCK_SIZE)
        yield "codes", torch.zeros(experts, nested_blocks * NF4_NESTED_BLOCK_SIZE, dtype=torch.uint8, device=device)
        yield "scales", torch.empty(experts, nested_blocks, dtype=torch.float32, device=device)
        yield "offsets", torch.empty(experts, 1, dtype=torch.float32, device=device)
        yield "levels", torch.empty(256, dtype=torch.float32, device=device)


class Mxfp4Stack(StackFormat):
    """MXFP4, in which gpt-oss is published. It is kept as stored, since converting it to NF4 would round twice."""

    exponents: Tensor
    byte_values: Tensor
    _per_expert = ("exponents",)

    @property
    def traffic_per_weight(self) -> float:
        """Without a fused kernel, each byte also becomes an index of 32 bits, and scaling is a pass of its own."""
        return super().traffic_per_weight + 4 + 2 * self.dtype.itemsize

    def dequantize(self, packed: Tensor, experts: slice) -> Tensor:
        weights = dequantize_mxfp4(packed[experts], self.exponents[experts], self.byte_values)
        return weights.view(-1, *self.shape[1:])

    def tables(self) -> FourBitTables:
        return FourBitTables(self.shape, self.values, MXFP4_BLOCK_SIZE, self.exponents)

    def _empty_state(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        yield "values", torch.tensor(_E2M1_VALUES, dtype=torch.float32, device=device)
        blocks = self.expert_size // MXFP4_BLOCK_SIZE
        yield "exponents", torch.empty(self.shape[0], blocks, dtype=torch.uint8, device=device)
        yield "byte_values", mxfp4_byte_values(self.dtype, device)


def mxfp4_byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return [256, 2]: the two numbers that each byte stands for, of which the first is in its low four bits."""
    return torch.tensor([(low, high) for high in _E2M1_VALUES for low in _E2M1_VALUES], dtype=dtype, device=device)


def dequantize_mxfp4(packed: Tensor, exponents: Tensor, byte_values: Tensor) -> Tensor:
    """Return [blocks, 32] in the dtype of `byte_values`. Each block is 16 bytes of `packed`, times a power of two."""
    blocks = byte_values.index_select(0, packed.flatten().int()).view(-1, MXFP4_BLOCK_SIZE)
    return blocks.mul_((exponents.reshape(-1, 1).float() - _E8M0_BIAS).exp2_().to(blocks.dtype))

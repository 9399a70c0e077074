"""One projection of a mixture's experts while sampling, on a Triton kernel that also applies LoRA and dequantizes.

The kernel reads from device memory which rows each expert has, so that a decode step can be a CUDA graph. torch's
`grouped_mm` makes the host wait on GPUs before Hopper, and takes neither float16 nor 4-bit weights there.
"""

from typing import NamedTuple

from torch import Tensor

from trimtab.cpu_kernels.ops import with_unit_stride
from trimtab.gpu_kernels.launch import block_size, launch_kernel, num_blocks

_FEW_ROWS_PER_EXPERT = 12


class _Tile(NamedTuple):
    """What a program multiplies at a time, and how many steps ahead it loads. These were the fastest on an H100."""

    rows: int
    outputs: int
    input_bytes: int
    stages: int


_FEW_ROWS, _MANY_ROWS, _FOUR_BITS = _Tile(16, 64, 256, 3), _Tile(64, 128, 128, 3), _Tile(64, 128, 128, 1)


class ExpertFactors(NamedTuple):
    """The LoRA of one stack. Expert e's update to its weight [out, in] is scale · b[e].T @ a[e]."""

    a: Tensor
    """[experts, rank, in]"""
    b: Tensor
    """[experts, rank, out]"""
    scale: float


class FourBitTables(NamedTuple):
    """What turns a packed stack [experts, bytes] into weights. The last three are for NF4, and None for MXFP4."""

    shape: tuple[int, int, int]
    """[experts, out, in]"""
    values: Tensor
    """[16]: the number that each four bits stand for."""
    block: int
    """The weights that share a scale."""
    codes: Tensor
    """[experts, blocks]: each scale in one byte. In MXFP4 that is its exponent."""
    code_values: Tensor | None = None
    code_scales: Tensor | None = None
    offsets: Tensor | None = None


def expert_linear(
    inputs: Tensor,
    token_of_row: Tensor | None,
    ends: Tensor,
    weight: Tensor,
    *,
    tables: FourBitTables | None = None,
    bias: Tensor | None = None,
    lora: ExpertFactors | None = None,
) -> Tensor:
    """Return [rows, out], for rows that are sorted by expert. `ends` [experts] has the row after each expert's last.

    The rows are `inputs[token_of_row]`, or else `inputs` itself. Without `tables`, `weight` is [experts, out, in].
    """
    inputs = with_unit_stride(inputs)
    experts, width, in_width = tables.shape if tables else weight.shape
    rows = len(inputs if token_of_row is None else token_of_row)
    assert not (tables and in_width % 2), "Two weights share a byte, so a row must have an even number."
    tile = _FOUR_BITS if tables else _FEW_ROWS if rows <= _FEW_ROWS_PER_EXPERT * experts else _MANY_ROWS
    rank = lora.a.shape[1] if lora else 0

    of_weight = (weight, weight.stride(0), 0, 0) if tables else (weight, *weight.stride())
    of_tables = (tables.values, tables.codes, tables.codes.stride(0), *tables[4:]) if tables else (None,) * 6
    of_lora = (lora.a.contiguous(), lora.b, *lora.b.stride(), float(lora.scale)) if lora else (None,) * 6
    out = inputs.new_empty(rows, width)
    launch_kernel(
        "experts.expert_linear",
        (num_blocks(width, tile.outputs), num_blocks(rows, tile.rows * experts), experts),
        *(out, inputs, inputs.stride(0), token_of_row, ends, bias, *of_weight, *of_tables, *of_lora),
        OUT=width,
        IN=in_width,
        RANK=rank,
        SCALE_BLOCK=tables and tables.block,
        BLOCK_ROWS=tile.rows,
        BLOCK_OUT=tile.outputs,
        BLOCK_IN=max(tables.block if tables else 1, tile.input_bytes // inputs.element_size()),
        BLOCK_RANK=block_size(max(rank, 1), smallest=16),
        num_stages=tile.stages,
    )
    return out

"""The matmul of a mixture's experts while sampling. `gpu_kernels/experts.py` has the shapes."""

import triton
import triton.language as tl


@triton.jit
def _dequantized_tile(
    packed: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    code_values: tl.tensor,
    code_scales: tl.tensor,
    offset: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
) -> tl.tensor:
    """Return one expert's weights [BLOCK_OUT, BLOCK_IN]. With `code_values` the format is NF4, and otherwise MXFP4."""
    is_column = columns[:, None] < OUT
    pairs = first // 2 + tl.arange(0, BLOCK_IN // 2)[None, :]
    both = tl.load(packed + columns[:, None] * (IN // 2) + pairs, is_column & (pairs < IN // 2), other=0).to(tl.int32)

    run: tl.constexpr = SCALE_BLOCK if IN % SCALE_BLOCK == 0 else 2  # The weights in a row that surely share a scale.
    run_starts = first + run * tl.arange(0, BLOCK_IN // run)[None, :]
    blocks, is_block = (columns[:, None] * IN + run_starts) // SCALE_BLOCK, is_column & (run_starts < IN)
    block_codes = tl.load(codes + blocks, is_block, other=0).to(tl.int32)
    if code_values is None:
        even, odd = both & 15, both >> 4
        scales = tl.exp2(block_codes.to(tl.float32) - 127)
    else:
        even, odd = both >> 4, both & 15
        scales = tl.load(code_values + block_codes) * tl.load(code_scales + blocks // 256, is_block, other=0.0)
        scales += tl.load(offset)
    numbers = tl.reshape(tl.join(tl.load(values + even), tl.load(values + odd)), (BLOCK_OUT, BLOCK_IN // run, run))
    return tl.reshape(numbers * scales[:, :, None], (BLOCK_OUT, BLOCK_IN))


@triton.jit
def expert_linear_kernel(
    out: tl.tensor,
    inputs: tl.tensor,
    input_stride: tl.tensor,
    token_of_row: tl.tensor,
    ends: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    expert_stride: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    values: tl.tensor,
    codes: tl.tensor,
    codes_stride: tl.tensor,
    code_values: tl.tensor,
    code_scales: tl.tensor,
    offsets: tl.tensor,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    b_expert_stride: tl.tensor,
    b_rank_stride: tl.tensor,
    b_out_stride: tl.tensor,
    lora_scale: tl.tensor,
    OUT: tl.constexpr,
    IN: tl.constexpr,
    RANK: tl.constexpr,
    SCALE_BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUT: tl.constexpr,
    BLOCK_IN: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Compute some output columns for the rows of one expert. An expert without rows reads none of its weights."""
    expert = tl.program_id(2).to(tl.int64)
    columns, ranks = tl.program_id(0) * BLOCK_OUT + tl.arange(0, BLOCK_OUT), tl.arange(0, BLOCK_RANK)
    start = tl.load(ends + expert - 1, expert > 0, other=0) + tl.program_id(1) * BLOCK_ROWS
    end = tl.load(ends + expert)
    weight += expert * expert_stride
    if codes is not None:
        codes += expert * codes_stride
    if code_values is not None:
        code_scales += expert * (codes_stride // 256)
        offsets += expert

    while start < end:
        rows = start + tl.arange(0, BLOCK_ROWS)
        sources = rows
        if token_of_row is not None:
            sources = tl.load(token_of_row + rows, rows < end, other=0)
        total = tl.zeros((BLOCK_ROWS, BLOCK_OUT), tl.float32)
        low_rank = tl.zeros((BLOCK_ROWS, BLOCK_RANK), tl.float32)
        for first in range(0, IN, BLOCK_IN):
            features = first + tl.arange(0, BLOCK_IN)
            is_input = (rows < end)[:, None] & (features < IN)[None, :]
            x = tl.load(inputs + sources[:, None] * input_stride + features[None, :], is_input, other=0.0)
            if codes is None:
                is_weight = (features < IN)[:, None] & (columns < OUT)[None, :]
                tile = tl.load(weight + features[:, None] * in_stride + columns[None, :] * out_stride, is_weight, 0.0)
            else:
                tile = _dequantized_tile(
                    weight,
                    values,
                    codes,
                    code_values,
                    code_scales,
                    offsets,
                    columns,
                    first,
                    OUT,
                    IN,
                    SCALE_BLOCK,
                    BLOCK_OUT,
                    BLOCK_IN,
                )
                tile = tl.trans(tile.to(x.dtype))
            total = tl.dot(x, tile, total, input_precision="ieee")
            if lora_a is not None:
                in_a = (expert * RANK + ranks[None, :]) * IN + features[:, None]
                a = tl.load(lora_a + in_a, (features < IN)[:, None] & (ranks < RANK)[None, :], other=0.0)
                low_rank = tl.dot(x, a.to(x.dtype), low_rank, input_precision="ieee")
        if lora_a is not None:
            in_b = expert * b_expert_stride + ranks[:, None] * b_rank_stride + columns[None, :] * b_out_stride
            b = tl.load(lora_b + in_b, (ranks < RANK)[:, None] & (columns < OUT)[None, :], other=0.0)
            scaled = (low_rank * lora_scale).to(out.dtype.element_ty)
            total = tl.dot(scaled, b.to(out.dtype.element_ty), total, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + expert * OUT + columns, columns < OUT, other=0.0)[None, :]
        tl.store(out + rows[:, None] * OUT + columns[None, :], total, (rows < end)[:, None] & (columns < OUT)[None, :])
        start += tl.num_programs(1) * BLOCK_ROWS

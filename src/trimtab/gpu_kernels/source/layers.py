"""RMSNorm, RoPE and gated activations, each in one pass over its tensors. `gpu_kernels/layers.py` has the shapes."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows", "inner"])
def rms_norm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    grad_output: tl.tensor,
    addend: tl.tensor,
    sums: tl.tensor,
    num_rows: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    offset: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Write the norm of x [outer, inner, WIDTH], or the gradient of x if there is a `grad_output`.

    An `addend` is added to x before the norm, and the sum goes to `sums`. Going backward it is added to the result.
    """
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_WIDTH)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    row_starts = rows // inner * outer_stride + rows % inner * inner_stride
    values = tl.load(x + row_starts + columns, mask, other=0.0).to(tl.float32)
    if sums is not None:
        rounded = (values + tl.load(addend + rows * WIDTH + columns, mask, other=0.0)).to(sums.dtype.element_ty)
        tl.store(sums + rows * WIDTH + columns, rounded, mask)
        values = rounded.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    normalized = values * inverse_rms
    gain = tl.full((1, BLOCK_WIDTH), 1.0, tl.float32)
    if weight is not None:
        gain = tl.load(weight + columns, columns < WIDTH, other=0.0).to(tl.float32) + offset
    if grad_output is None:
        result = normalized * gain
    else:
        weighted = tl.load(grad_output + rows * WIDTH + columns, mask, other=0.0).to(tl.float32) * gain
        result = (weighted - normalized * (tl.sum(weighted * normalized, 1) / WIDTH)[:, None]) * inverse_rms
        if addend is not None:
            result += tl.load(addend + rows * WIDTH + columns, mask, other=0.0)
    tl.store(out + rows * WIDTH + columns, result, mask)


@triton.jit
def _rotate_heads(
    out: tl.tensor,
    x: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    signed_sin: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    partners = tl.where(columns < HALF, columns + HALF, columns - HALF)
    for first in range(0, HEADS, BLOCK_HEADS):
        heads = first + tl.arange(0, BLOCK_HEADS).to(tl.int64)[:, None]
        mask = (heads < HEADS) & (columns < DIM)
        own = tl.load(x + heads * head_stride + columns, mask, other=0.0).to(tl.float32)
        partner = tl.load(x + heads * head_stride + partners, mask & (columns < 2 * HALF), other=0.0).to(tl.float32)
        tl.store(out + heads * DIM + columns, own * cos + partner * signed_sin, mask)


@triton.jit
def rope_kernel(
    out_query: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    out_key: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    table_stride: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Rotate one token's heads, or with a `direction` of -1 rotate them back, which is the backward pass."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK_DIM)[None, :]
    in_table = token * table_stride + tl.where(columns < HALF, columns, columns - HALF)
    cos = tl.load(cos_table + in_table, columns < 2 * HALF, other=1.0).to(tl.float32)
    sin = tl.load(sin_table + in_table, columns < 2 * HALF, other=0.0).to(tl.float32) * direction
    sin = tl.where(columns < HALF, -sin, sin)
    out, x = out_query + token * HEADS * DIM, query + token * query_stride
    _rotate_heads(out, x, query_head_stride, cos, sin, HEADS, DIM, HALF, BLOCK_HEADS, BLOCK_DIM)
    if key is not None:
        out, x = out_key + token * KV_HEADS * DIM, key + token * key_stride
        _rotate_heads(out, x, key_head_stride, cos, sin, KV_HEADS, DIM, HALF, BLOCK_HEADS, BLOCK_DIM)


@triton.jit
def _activation(x: tl.tensor, IS_GELU: tl.constexpr) -> tl.tensor:
    """Return the activation and its derivative. SiLU and GELU's tanh form are both x · sigmoid(u(x))."""
    if IS_GELU:
        u = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        u_slope = 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    else:
        u = x
        u_slope = 1.0
    sigmoid = tl.sigmoid(u)
    return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid) * u_slope


@triton.jit
def gate_kernel(
    out: tl.tensor,
    gates: tl.tensor,
    gate_stride: tl.tensor,
    ups: tl.tensor,
    up_stride: tl.tensor,
    grad_output: tl.tensor,
    WIDTH: tl.constexpr,
    IS_GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write activation(gate) · up. With a `grad_output`, write the gradients of gate and up side by side."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    gate = tl.load(gates + row * gate_stride + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(ups + row * up_stride + columns, mask, other=0.0).to(tl.float32)
    activated, slope = _activation(gate, IS_GELU)
    if grad_output is None:
        tl.store(out + row * WIDTH + columns, activated * up, mask)
    else:
        grad = tl.load(grad_output + row * WIDTH + columns, mask, other=0.0).to(tl.float32)
        tl.store(out + row * 2 * WIDTH + columns, grad * up * slope, mask)
        tl.store(out + row * 2 * WIDTH + WIDTH + columns, grad * activated, mask)


@triton.jit(do_not_specialize=["num_rows"])
def lora_gate_kernel(
    out: tl.tensor,
    projected: tl.tensor,
    lora_b: tl.tensor,
    num_rows: tl.tensor,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    IS_GELU: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add LoRA's second product to gate and up, and write activation(gate) · up."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    row_starts = projected + rows * (2 * WIDTH + RANK)
    gate = tl.load(row_starts + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(row_starts + WIDTH + columns, mask, other=0.0).to(tl.float32)
    for first in range(0, RANK, 16):
        ranks = first + tl.arange(0, 16)
        low_rank = tl.load(
            row_starts + 2 * WIDTH + ranks[None, :], (rows < num_rows) & (ranks[None, :] < RANK), other=0.0
        )
        in_b, b_mask = columns * RANK + ranks[:, None], (columns < WIDTH) & (ranks[:, None] < RANK)
        gate += tl.dot(low_rank, tl.load(lora_b + in_b, b_mask, other=0.0), input_precision="ieee")
        up += tl.dot(low_rank, tl.load(lora_b + WIDTH * RANK + in_b, b_mask, other=0.0), input_precision="ieee")
    activated, _ = _activation(gate, IS_GELU)
    tl.store(out + rows * WIDTH + columns, activated * up, mask)

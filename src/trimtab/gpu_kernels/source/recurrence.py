"""One decode step of a recurrent layer, which reads and writes its state once. `gpu_kernels/recurrence.py` has the
shapes. A row of padding leaves its state alone.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_running"])
def convolve_kernel(
    out: tl.tensor,
    windows: tl.tensor,
    inputs: tl.tensor,
    input_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    num_running: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolve some channels of one sequence, and move its window on by the new token."""
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channels < CHANNELS
    is_kept = channels < tl.where(sequence < tl.load(num_running), CHANNELS, 0)
    window = windows + sequence * (TAPS - 1) * CHANNELS + channels
    total = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, other=0.0)
    for tap in tl.static_range(TAPS):
        if tap < TAPS - 1:
            x = tl.load(window + tap * CHANNELS, is_channel, other=0.0)
        else:
            x = tl.load(inputs + sequence * input_stride + channels, is_channel, other=0.0).to(windows.dtype.element_ty)
        total += x.to(tl.float32) * tl.load(weight + channels * TAPS + tap, is_channel, other=0.0).to(tl.float32)
        if tap > 0:
            tl.debug_barrier()  # Another thread may not yet have read the entry that this one replaces.
            tl.store(window + (tap - 1) * CHANNELS, x, is_kept)
    tl.store(out + sequence * CHANNELS + channels, total, is_channel)


@triton.jit
def _unit_vector(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit(do_not_specialize=["num_running"])
def delta_rule_kernel(
    out: tl.tensor,
    states: tl.tensor,
    queries: tl.tensor,
    query_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    log_decays: tl.tensor,
    log_decay_stride: tl.tensor,
    betas: tl.tensor,
    beta_stride: tl.tensor,
    num_running: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Advance some value columns of one head's state, as `GatedDeltaRule.step` does."""
    sequence, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    rows, columns = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    is_row, is_column = rows < KEY_DIM, columns < VALUE_DIM
    is_state = (rows[:, None] < tl.where(sequence < tl.load(num_running), KEY_DIM, 0)) & is_column[None, :]
    at = states + ((sequence * HEADS + head) * KEY_DIM + rows[:, None]) * VALUE_DIM + columns[None, :]
    decay = tl.exp(tl.load(log_decays + sequence * log_decay_stride + head).to(tl.float32))
    state = tl.load(at, is_state, other=0.0) * decay

    query = _unit_vector(queries + sequence * query_stride + head // GROUP * KEY_DIM + rows, is_row)
    key = _unit_vector(keys + sequence * key_stride + head // GROUP * KEY_DIM + rows, is_row)
    value = tl.load(values + sequence * value_stride + head * VALUE_DIM + columns, is_column, other=0.0).to(tl.float32)
    beta = tl.load(betas + sequence * beta_stride + head).to(tl.float32)
    state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
    tl.store(at, state, is_state)
    output = tl.sum(state * query[:, None], 0) * KEY_DIM**-0.5
    tl.store(out + (sequence * HEADS + head) * VALUE_DIM + columns, output, is_column)


@triton.jit(do_not_specialize=["num_running"])
def mamba2_kernel(
    out: tl.tensor,
    states: tl.tensor,
    inputs: tl.tensor,
    input_stride: tl.tensor,
    step_sizes: tl.tensor,
    step_size_stride: tl.tensor,
    writes: tl.tensor,
    write_stride: tl.tensor,
    reads: tl.tensor,
    read_stride: tl.tensor,
    decay_rates: tl.tensor,
    skips: tl.tensor,
    num_running: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    STATE_DIM: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> None:
    """Advance some rows of one head's state, as `Mamba2Rule.step` does."""
    sequence, head = tl.program_id(2).to(tl.int64), tl.program_id(1)
    rows, columns = tl.program_id(0) * BLOCK_HEAD + tl.arange(0, BLOCK_HEAD), tl.arange(0, BLOCK_STATE)
    is_row, is_column = rows < HEAD_DIM, columns < STATE_DIM
    is_state = (rows[:, None] < tl.where(sequence < tl.load(num_running), HEAD_DIM, 0)) & is_column[None, :]
    at = states + ((sequence * HEADS + head) * HEAD_DIM + rows[:, None]) * STATE_DIM + columns[None, :]
    step_size = tl.load(step_sizes + sequence * step_size_stride + head).to(tl.float32)
    state = tl.load(at, is_state, other=0.0) * tl.exp(step_size * tl.load(decay_rates + head))

    x = tl.load(inputs + sequence * input_stride + head * HEAD_DIM + rows, is_row, other=0.0).to(tl.float32)
    in_group = head // GROUP * STATE_DIM + columns
    write = tl.load(writes + sequence * write_stride + in_group, is_column, other=0.0).to(tl.float32)
    read = tl.load(reads + sequence * read_stride + in_group, is_column, other=0.0).to(tl.float32)
    state += (x * step_size)[:, None] * write[None, :]
    tl.store(at, state, is_state)
    output = tl.sum(state * read[None, :], 1) + x * tl.load(skips + head).to(tl.float32)
    tl.store(out + (sequence * HEADS + head) * HEAD_DIM + rows, output, is_row)

"""Attention for one new token per sequence, as in Flash-Decoding (Dao, 2023) and Hydragen (Juravsky, 2024).

The cached keys are cut into parts, which separate programs attend to. A last kernel merges the parts by their
logsumexp, includes the new token, and appends that to the KV cache. `gpu_kernels/attention.py` has the shapes.
"""

import triton
import triton.language as tl

_INDICES = ["store", "grid", "places", "prefix_lengths", "num_cached", "num_running"]
"""These are slices of one tensor, and a kernel must not be compiled again for each of their alignments."""


@triton.jit
def _part_length(length: tl.tensor, SPLITS: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, SPLITS * STEP), 1) * STEP


@triton.jit
def _find_head(
    store: tl.tensor,
    like: tl.tensor,
    slot: tl.tensor,
    kv_head: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_LATENT: tl.constexpr,
) -> tl.tensor:
    """Return the addresses of one head's keys and values. `store` holds the tensor's address, slots and tokens."""
    first = tl.multiple_of(tl.load(store).to(tl.pointer_type(like.dtype.element_ty)), 16)
    head_size = tl.load(store + 2) * WIDTH
    keys = first + (slot * KV_HEADS + kv_head) * head_size
    values = keys
    if not IS_LATENT:
        values = keys + tl.load(store + 1) * KV_HEADS * head_size
    return keys, values


@triton.jit
def _soft_cap(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
    return scores


@triton.jit(do_not_specialize=[*_INDICES, "first_part"])
def attend_part_kernel(
    outputs: tl.tensor,
    logsumexps: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    store: tl.tensor,
    grid: tl.tensor,
    places: tl.tensor,
    prefix_lengths: tl.tensor,
    num_cached: tl.tensor,
    num_running: tl.tensor,
    first_part: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    MEMBERS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_ROTARY: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Attend to one part of one slot's keys, with all the query heads of all the sequences that share the slot.

    With a `grid` the slot is a prefix's, which up to MEMBERS sequences share. Otherwise it is a sequence's own.
    """
    row_blocks: tl.constexpr = (MEMBERS * GROUP + BLOCK_ROWS - 1) // BLOCK_ROWS
    slot, kv_head, split = tl.program_id(0) // row_blocks, tl.program_id(1), tl.program_id(2)
    rows = tl.program_id(0) % row_blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    heads, is_row = kv_head * GROUP + rows % GROUP, rows < MEMBERS * GROUP
    if grid is None:
        sequences = slot.to(tl.int64) + 0 * rows
        is_row = is_row & (sequences < tl.load(num_running))
        lengths = tl.load(num_cached + sequences, is_row, other=0)
        first_seen = lengths + 1 - window
    else:
        place = slot * MEMBERS + rows // GROUP
        sequences = tl.load(grid + place, is_row, other=0)
        is_row = is_row & (sequences < tl.load(num_running)) & (tl.load(places + sequences) == place)
        lengths = tl.load(prefix_lengths + sequences, is_row, other=0)
        first_seen = lengths + tl.load(num_cached + sequences) + 1 - window
    length = tl.max(lengths, 0).to(tl.int32)
    part_length = _part_length(length, SPLITS, STEP)

    if split * part_length < length:
        end = tl.minimum(length, (split + 1) * part_length)
        start = tl.maximum(split * part_length, tl.min(tl.where(is_row, first_seen, length), 0).to(tl.int32))
        keys, values = _find_head(store, query, slot, kv_head, KV_HEADS, WIDTH, WIDTH > VALUE_WIDTH)
        query_rows = (query + sequences * query_stride + heads * query_head_stride)[:, None]
        features = tl.arange(0, BLOCK_VALUE)[None, :]
        queries = tl.load(query_rows + features, is_row[:, None] & (features < VALUE_WIDTH), other=0.0)
        if WIDTH > VALUE_WIDTH:  # A latent key ends in rotary features, which are no part of the value.
            rotary = VALUE_WIDTH + tl.arange(0, BLOCK_ROTARY)[None, :]
            rotary_queries = tl.load(query_rows + rotary, is_row[:, None] & (rotary < WIDTH), other=0.0)

        peak = tl.full((BLOCK_ROWS,), -1e30, tl.float32)
        total = tl.zeros((BLOCK_ROWS,), tl.float32)
        sums = tl.zeros((BLOCK_ROWS, BLOCK_VALUE), tl.float32)
        while start < end:
            for offset in range(0, STEP, BLOCK_KEYS):  # Triton overlaps loads with products only in a `for` loop.
                tokens = start + offset + tl.arange(0, BLOCK_KEYS)
                is_cached = (tokens < end)[:, None]
                at, mask = tokens[:, None] * WIDTH, is_cached & (features < VALUE_WIDTH)
                key_block = tl.load(keys + at + features, mask, other=0.0)
                scores = tl.dot(queries, tl.trans(key_block), input_precision="ieee")
                if WIDTH > VALUE_WIDTH:
                    rotary_keys = tl.load(keys + at + rotary, is_cached & (rotary < WIDTH), other=0.0)
                    scores += tl.dot(rotary_queries, tl.trans(rotary_keys), input_precision="ieee")
                    value_block = key_block
                else:
                    value_block = tl.load(values + at + features, mask, other=0.0)
                is_seen = (tokens[None, :] < end) & (tokens[None, :] >= first_seen[:, None])
                scores = tl.where(is_seen, _soft_cap(scores * scale, SOFTCAP), float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, shrink = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
                sums = sums * shrink[:, None] + tl.dot(
                    weights.to(value_block.dtype), value_block, input_precision="ieee"
                )
                total, peak = total * shrink + tl.sum(weights, 1), new_peak
            start += STEP

        total = tl.maximum(total, 1e-30)  # It is zero if the whole part lies before the sliding window.
        parts = (sequences * KV_HEADS * GROUP + heads) * PARTS + first_part + split
        tl.store(logsumexps + parts, peak + tl.log(total), is_row)
        mask = is_row[:, None] & (features < VALUE_WIDTH)
        tl.store(outputs + parts[:, None] * VALUE_WIDTH + features, sums / total[:, None], mask)


@triton.jit(do_not_specialize=["store", "prefix_lengths", "num_cached", "num_running"])
def merge_parts_kernel(
    out: tl.tensor,
    outputs: tl.tensor,
    logsumexps: tl.tensor,
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    sinks: tl.tensor,
    store: tl.tensor,
    prefix_lengths: tl.tensor,
    num_cached: tl.tensor,
    num_running: tl.tensor,
    scale: tl.tensor,
    PREFIX_SPLITS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    SOFTCAP: tl.constexpr,
    PARTS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Finish one head of one sequence. A row of padding attends to its new token alone, and is not cached."""
    sequence, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    kv_head, is_running = head // GROUP, sequence < tl.load(num_running)
    features, value_features = tl.arange(0, BLOCK_WIDTH), tl.arange(0, BLOCK_VALUE)
    is_feature, is_value_feature = features < WIDTH, value_features < VALUE_WIDTH
    new_query = tl.load(query + sequence * query_stride + head * query_head_stride + features, is_feature, other=0.0)
    new_key = tl.load(key + sequence * key_stride + kv_head * key_head_stride + features, is_feature, other=0.0)
    value_row = value + sequence * value_stride + kv_head * value_head_stride
    new_value = tl.load(value_row + value_features, is_value_feature, other=0.0)
    score = _soft_cap(tl.sum(new_query.to(tl.float32) * new_key.to(tl.float32), 0) * scale, SOFTCAP)

    prefix_length = tl.load(prefix_lengths + sequence, is_running, other=0)
    own_length = tl.load(num_cached + sequence, is_running, other=0)
    parts = tl.arange(0, BLOCK_PARTS)
    in_prefix = parts * _part_length(prefix_length, PREFIX_SPLITS, STEP) < prefix_length
    in_own = (parts - PREFIX_SPLITS) * _part_length(own_length, PARTS - PREFIX_SPLITS, STEP) < own_length
    is_written = tl.where(parts < PREFIX_SPLITS, in_prefix, in_own)
    row = sequence * KV_HEADS * GROUP + head
    part_scores = tl.load(logsumexps + row * PARTS + parts, is_written, other=float("-inf"))
    in_outputs = (row * PARTS + parts)[:, None] * VALUE_WIDTH + value_features[None, :]
    part_outputs = tl.load(outputs + in_outputs, is_written[:, None] & is_value_feature[None, :], other=0.0)

    peak = tl.maximum(tl.max(part_scores, 0), score)
    part_weights, weight = tl.exp(part_scores - peak), tl.exp(score - peak)
    total = tl.sum(part_weights, 0) + weight
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - peak)
    merged = tl.sum(part_outputs * part_weights[:, None], 0) + weight * new_value.to(tl.float32)
    tl.store(out + row * VALUE_WIDTH + value_features, merged / total, is_value_feature)

    if is_running & (head % GROUP == 0):
        keys, values = _find_head(store, query, sequence, kv_head, KV_HEADS, WIDTH, WIDTH > VALUE_WIDTH)
        tl.store(keys + own_length * WIDTH + features, new_key, is_feature)
        if WIDTH == VALUE_WIDTH:
            tl.store(values + own_length * WIDTH + value_features, new_value, is_value_feature)

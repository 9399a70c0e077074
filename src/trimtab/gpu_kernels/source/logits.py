"""Kernels that each take one row of logits: its log-probabilities, their gradient, and sampling from it."""

import triton
import triton.language as tl


@triton.jit
def _scaled_and_capped(raw: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    logits = raw.to(tl.float32) * SCALE
    if SOFTCAP is not None:
        logits = SOFTCAP * (2 * tl.sigmoid(2 * logits / SOFTCAP) - 1)  # This is SOFTCAP · tanh(logits / SOFTCAP).
    return logits


@triton.jit
def _softmax_statistics(
    row: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest logit, the log of the sum of exp((logit - highest) / temperature), and the entropy."""
    highest = tl.full((BLOCK,), float("-inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _scaled_and_capped(tl.load(row + columns, columns < VOCAB, other=0.0), SCALE, SOFTCAP)
        highest = tl.maximum(highest, tl.where(columns < VOCAB, logits, float("-inf")))
    peak = tl.max(highest, 0)
    totals = tl.zeros((BLOCK,), tl.float32)
    moments = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        logits = _scaled_and_capped(tl.load(row + columns, columns < VOCAB, other=0.0), SCALE, SOFTCAP)
        scores = tl.where(columns < VOCAB, (logits - peak) * inverse_temperature, float("-inf"))
        weights = tl.exp(scores)
        totals += weights
        moments += weights * tl.where(weights > 0, scores, 0.0)
    total = tl.sum(totals, 0)
    return peak, tl.log(total), tl.log(total) - tl.sum(moments, 0) / total


@triton.jit
def logprobs_kernel(
    statistics: tl.tensor,
    raw: tl.tensor,
    targets: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write four numbers: the target's log-probability, the entropy, and two that the gradient needs."""
    index = tl.program_id(0).to(tl.int64)
    row = raw + index * VOCAB
    peak, log_total, entropy = _softmax_statistics(row, inverse_temperature, VOCAB, SCALE, SOFTCAP, BLOCK)
    target = _scaled_and_capped(tl.load(row + tl.load(targets + index)), SCALE, SOFTCAP)
    tl.store(statistics + 4 * index, (target - peak) * inverse_temperature - log_total)
    tl.store(statistics + 4 * index + 1, entropy)
    tl.store(statistics + 4 * index + 2, peak)
    tl.store(statistics + 4 * index + 3, log_total)


@triton.jit
def logprobs_backward_kernel(
    grad_raw: tl.tensor,
    raw: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    grad_outputs: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the gradient of the log-probability, or that of it and the entropy under `grad_outputs` [rows, 2]."""
    index = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = _scaled_and_capped(tl.load(raw + index * VOCAB + columns, columns < VOCAB, other=0.0), SCALE, SOFTCAP)
    peak, log_total = tl.load(statistics + 4 * index + 2), tl.load(statistics + 4 * index + 3)
    logprobs = (logits - peak) * inverse_temperature - log_total
    probabilities = tl.exp(logprobs)
    grad = tl.where(columns == tl.load(targets + index), 1.0, 0.0) - probabilities
    if grad_outputs is not None:
        of_entropy = -probabilities * tl.where(probabilities > 0, logprobs + tl.load(statistics + 4 * index + 1), 0.0)
        grad = grad * tl.load(grad_outputs + 2 * index) + of_entropy * tl.load(grad_outputs + 2 * index + 1)
    if SOFTCAP is not None:
        grad *= 1 - (logits / SOFTCAP) * (logits / SOFTCAP)
    tl.store(grad_raw + index * VOCAB + columns, grad * (SCALE * inverse_temperature), columns < VOCAB)


@triton.jit
def _weights(
    row: tl.tensor, columns: tl.tensor, peak: tl.tensor, inverse_temperature: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Return probabilities that are scaled so that the highest is exactly 1."""
    logits = tl.load(row + columns, columns < VOCAB, other=float("-inf")).to(tl.float32)
    return tl.exp((logits - peak) * inverse_temperature)


@triton.jit
def _mass_from(
    cutoff: tl.tensor,
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        weights = _weights(row, start + tl.arange(0, BLOCK), peak, inverse_temperature, VOCAB)
        sums += tl.where(weights >= cutoff, weights, 0.0)
    return tl.sum(sums, 0)


@triton.jit
def _find_cutoff(
    wanted: tl.tensor,
    row: tl.tensor,
    peak: tl.tensor,
    inverse_temperature: tl.tensor,
    COUNTS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Return the highest cutoff such that the weights from it upwards reach `wanted`, in count or else in mass.

    Positive floats are ordered like their bits, and those up to 1 have 30. Each pass over the row settles two of them.
    """
    bits = tl.zeros((), tl.int32)
    for level in range(15):
        unit = 1 << (28 - 2 * level)
        low = tl.zeros((BLOCK,), tl.float32)
        middle = tl.zeros((BLOCK,), tl.float32)
        high = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, VOCAB, BLOCK):
            weights = _weights(row, start + tl.arange(0, BLOCK), peak, inverse_temperature, VOCAB)
            above = weights.to(tl.int32, bitcast=True) - bits
            amounts = tl.full((BLOCK,), 1.0, tl.float32) if COUNTS else weights
            low += tl.where(above >= unit, amounts, 0.0)
            middle += tl.where(above >= 2 * unit, amounts, 0.0)
            high += tl.where(above >= 3 * unit, amounts, 0.0)
        steps = (tl.sum(low, 0) >= wanted).to(tl.int32) + (tl.sum(middle, 0) >= wanted).to(tl.int32)
        bits += unit * (steps + (tl.sum(high, 0) >= wanted).to(tl.int32))
    return tl.minimum(bits.to(tl.float32, bitcast=True), 1.0)


@triton.jit
def sample_kernel(
    samples: tl.tensor,
    logits: tl.tensor,
    uniforms: tl.tensor,
    inverse_temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    VOCAB: tl.constexpr,
    IS_GREEDY: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
) -> None:
    """Write the token, its log-probability and the entropy. `top_k` and `top_p` are None where they do not apply."""
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCAB
    peak, log_total, entropy = _softmax_statistics(row, inverse_temperature, VOCAB, 1.0, None, BLOCK)
    if IS_GREEDY:
        firsts = tl.full((BLOCK,), VOCAB - 1, tl.int32)
        for start in range(0, VOCAB, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            is_highest = tl.load(row + columns, columns < VOCAB, other=float("-inf")).to(tl.float32) == peak
            firsts = tl.minimum(firsts, tl.where(is_highest, columns, VOCAB - 1))
        token = tl.min(firsts, 0)
    else:
        cutoff = tl.zeros((), tl.float32)
        if top_k is not None:
            cutoff = _find_cutoff(top_k, row, peak, inverse_temperature, True, VOCAB, BLOCK)
        if top_p is not None:
            mass = top_p * _mass_from(cutoff, row, peak, inverse_temperature, VOCAB, BLOCK)
            cutoff = tl.maximum(cutoff, _find_cutoff(mass, row, peak, inverse_temperature, False, VOCAB, BLOCK))
        cutoff = tl.maximum(cutoff, min_p)

        # Inverse transform sampling in two levels: first the block, and then the token within it.
        blocks = tl.arange(0, NUM_BLOCKS)
        masses = tl.zeros((NUM_BLOCKS,), tl.float64)
        for start in range(0, VOCAB, BLOCK):
            weights = _weights(row, start + tl.arange(0, BLOCK), peak, inverse_temperature, VOCAB)
            block_mass = tl.sum(tl.where(weights >= cutoff, weights, 0.0), 0).to(tl.float64)
            masses = tl.where(blocks == start // BLOCK, block_mass, masses)
        threshold = tl.load(uniforms + index) * tl.sum(masses, 0)
        block = _first_beyond(masses, threshold, blocks)
        threshold -= tl.sum(tl.where(blocks < block, masses, 0.0), 0)
        weights = _weights(row, block * BLOCK + tl.arange(0, BLOCK), peak, inverse_temperature, VOCAB)
        kept = tl.where(weights >= cutoff, weights, 0.0).to(tl.float64)
        token = block * BLOCK + _first_beyond(kept, threshold, tl.arange(0, BLOCK))
    logprob = (tl.load(row + token).to(tl.float32) - peak) * inverse_temperature - log_total
    tl.store(samples + 3 * index, token.to(tl.float64))
    tl.store(samples + 3 * index + 1, logprob.to(tl.float64))
    tl.store(samples + 3 * index + 2, entropy.to(tl.float64))


@triton.jit
def _first_beyond(masses: tl.tensor, threshold: tl.tensor, indices: tl.tensor) -> tl.tensor:
    """Return where the cumulative sum passes the threshold, or the last entry with mass if rounding keeps it below."""
    last = tl.max(tl.where(masses > 0, indices, 0), 0)
    return tl.min(tl.where((tl.cumsum(masses, 0) > threshold) & (masses > 0), indices, last), 0)

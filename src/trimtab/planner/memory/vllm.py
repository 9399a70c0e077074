"""What vLLM holds on one of an engine's devices. Its code cannot be traced, so this is arithmetic."""

from trimtab.planner.trace import queries as q
from trimtab.planner.workload import Draws

_LOGIT_COPIES = 3
_UNSPLIT_WIDTHS = 6


def usage(facts: q.ModelStats, size: int, *, rows: int, cache_tokens: int, prefill_tokens: int) -> q.Usage:
    """`size` is the engine's devices. With fewer key heads than that, each is held several times."""
    prefill = prefill_tokens * facts.item * (_UNSPLIT_WIDTHS * facts.width + facts.products // size)
    return {
        "weights": facts.weight_bytes // size,
        "cache": cache_tokens * facts.cache_bytes // min(size, facts.key_heads),
        "activations": prefill + _LOGIT_COPIES * 4 * rows * facts.vocabulary,
    }


def extent(draws: Draws, most_rows: int, most_tokens: int | None) -> tuple[int, int]:
    """The rows that run at once, and the tokens of the cache, in whose pages a group's prompt is held once."""
    for rows in range(min(most_rows, draws.extent.sequences), 0, -1):
        tokens = -(-rows // draws.group_size) * draws.prompt + rows * draws.new
        if tokens <= (most_tokens or tokens):
            break
    return rows, max(tokens, most_tokens or 0)

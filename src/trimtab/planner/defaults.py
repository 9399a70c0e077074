"""Cautious settings for what `resources` leaves open, from a rough count of bytes. They predict nothing."""

from trimtab.core.records import Plan
from trimtab.hardware.devices import total_memory
from trimtab.models.architecture import Architecture, cache_shape
from trimtab.recipe.schema import Resources, Tuning

_SMALLEST_MICRO_BATCH = 256


def default_plan(
    pinned: Resources, device: str, architecture: Architecture, tuning: Tuning, prompt_tokens: int, new_tokens: int
) -> Plan:
    item = 4 if tuning.dtype == "float32" else 2
    # Full tuning adds float32 gradients and two moments; in 16 bits, master weights too.
    per_weight = item if tuning.method == "lora" else 16 + item % 4
    room = max(0, total_memory(device) - architecture.parameters * per_weight) // 3

    text = architecture.text
    layers, key_heads, head_size = cache_shape(text)
    inner = getattr(text, "intermediate_size", None)
    layer_bytes = (12 * text.hidden_size + 4 * (inner if isinstance(inner, int) else 4 * text.hidden_size)) * item

    # A prompt is computed once in each micro-batch that holds any of its group, so long prompts want large ones.
    efficient = max(512 if device == "cpu" else 4096, 3 * prompt_tokens, prompt_tokens + 3 * new_tokens)
    # Smaller micro-batches cost less than recomputing, down to the size at which prompts stop being shared.
    least = max(pinned.micro_batch_tokens or max(512, 3 * prompt_tokens), prompt_tokens + new_tokens)
    too_large = least * layers * layer_bytes > room
    checkpointing = too_large if pinned.checkpointing is None else pinned.checkpointing
    token_bytes = layers * text.hidden_size * item + 2 * layer_bytes if checkpointing else layers * layer_bytes

    episode_bytes = (prompt_tokens + new_tokens) * layers * 2 * key_heads * head_size * item + 32 * text.vocab_size
    episodes = min(64 if device == "cpu" else 256, max(1, room // episode_bytes))
    return Plan(
        device=device,
        micro_batch_tokens=pinned.micro_batch_tokens or min(efficient, max(_SMALLEST_MICRO_BATCH, room // token_bytes)),
        checkpointing=checkpointing,
        parallel_episodes=pinned.parallel_episodes or episodes,
    )

"""Ways to break an accelerated path, and ways in which a later transformers might change a model class."""

from dataclasses import replace
from functools import wraps

import torch
from transformers.models.llama import modeling_llama as llama

from trimtab.cpu_kernels import attention as compiled_attention
from trimtab.cpu_kernels import ops
from trimtab.models import attention, experts, lm_head, lora, policy
from trimtab.sampler import cpu_fused, cuda_graphs, kv_cache, sampling


def wrap(monkeypatch, owner, name, change):
    """Replace a function by `change(original, *arguments)`."""
    original = getattr(owner, name)

    @wraps(original, updated=())
    def changed(*arguments, **options):
        return change(original, *arguments, **options)

    monkeypatch.setattr(owner, name, changed)


def fail(*_, **__):
    raise RuntimeError("no kernel image is available")


def lora_has_no_backward(patch):
    wrap(patch, lora.FusedLoraLinear, "factors", lambda real, layer: (real(layer)[0].detach(), *real(layer)[1:]))


def experts_swap_their_adapters(patch):
    wrap(patch, experts.ExpertsLora, "factors", lambda real, layer: real(layer)._replace(a=real(layer).a.flip(0)))


def head_ignores_the_temperature(patch):
    def chunk(real, layer, hidden, targets, _temperature, buffer):
        return real(layer, hidden, targets, 1.0, buffer)

    wrap(patch, lm_head.LMHead, "_linear_chunk", chunk)


def head_misplaces_later_chunks(patch):
    def chunk(real, layer, hidden, targets, temperature, buffer):
        return real(layer, hidden, targets.roll(int(len(hidden) < len(buffer))), temperature, buffer)

    wrap(patch, lm_head.LMHead, "_linear_chunk", chunk)


def head_is_wrong_without_gradients(patch):
    def chunk(real, layer, hidden, *arguments):
        logprobs, slopes = real(layer, hidden, *arguments)
        return logprobs if hidden.requires_grad else 1.5 * logprobs, slopes

    wrap(patch, lm_head.LMHead, "_linear_chunk", chunk)


def positions_follow_the_packed_row(patch):
    def pack(real, rows):
        tree, row = real(rows)
        return tree, replace(row, positions=torch.arange(len(row)).numpy())

    wrap(patch, policy, "pack_sequences", pack)


def window_is_one_too_long(patch):
    wrap(
        patch,
        attention,
        "AttentionParams",
        lambda real, n, scale, window, *rest: real(n, scale, window and window + 1, *rest),
    )


def soft_cap_is_ignored(patch):
    wrap(patch, attention, "AttentionParams", lambda real, n, scale, window, *_: real(n, scale, window, None))


def tree_attention_raises(patch):
    patch.setattr(attention.TreeAttention, "attend", fail)


def kv_cache_does_not_move_rows(patch):
    patch.setattr(kv_cache.KVCache, "move_sequence", lambda *_: None)


def second_turn_is_not_cached(patch):
    wrap(patch, kv_cache.ResumeAttention, "attend", lambda real, own, layer, q, k, v: real(own, layer, q, k, 0 * v))


def compiled_attention_gives_nan(patch):
    wrap(patch, compiled_attention, "attend_tree", lambda real, *arguments: real(*arguments) * torch.nan)


def compiled_draw_ignores_its_uniform(patch):
    wrap(
        patch,
        sampling,
        "sample_from_logits",
        lambda real, logits, uniforms, temperature: real(logits, 1 - uniforms, temperature),
    )


def fused_norm_has_a_wrong_backward(patch):
    real = ops.RMSNormFunction.backward
    wrong = staticmethod(lambda *arguments: (1.05 * (found := real(*arguments))[0], *found[1:]))
    patch.setattr(ops.RMSNormFunction, "backward", wrong)


def sampling_copy_drops_lora(patch):
    wrap(patch, cpu_fused, "_merged_weight", lambda real, layer: real(getattr(layer, "base_layer", layer)))


def fused_decode_layer_does_nothing(patch):
    patch.setattr(cpu_fused, "call_kernel", lambda *_: None)


def graphs_replay_stale_inputs(patch):
    patch.setattr(cuda_graphs.CudaGraphRunner, "_capture", lambda _, step: lambda first=step(): first)  # noqa: B008


def class_scales_its_logits(patch):
    def forward(real, *arguments, **options):
        output = real(*arguments, **options)
        output.logits = output.logits * 0.7
        return output

    wrap(patch, llama.LlamaForCausalLM, "forward", forward)


def class_clamps_its_mlp(patch):
    def forward(mlp, inputs):
        return mlp.down_proj(mlp.act_fn(mlp.gate_proj(inputs).clamp(max=1)) * mlp.up_proj(inputs))

    patch.setattr(llama.LlamaMLP, "forward", forward)


def class_keeps_a_window_in_its_mask(patch):
    def mask(real, **options):
        def is_near(_batch, _head, query, key):
            return query - key < 16

        return real(**options, and_mask_function=is_near)

    wrap(patch, llama, "create_causal_mask", mask)


def class_differs_in_every_fourth_layer(patch):
    def forward(real, layer, *arguments, **options):
        is_stock = "trimtab_attention" not in options
        return arguments[0] if is_stock and layer.self_attn.layer_idx % 4 == 3 else real(layer, *arguments, **options)

    wrap(patch, llama.LlamaDecoderLayer, "forward", forward)


def class_drops_unknown_arguments(patch):
    def forward(real, *arguments, trimtab_attention=None, **options):
        return real(*arguments, **options)

    wrap(patch, llama.LlamaAttention, "forward", forward)


def class_scales_each_layers_output(patch):
    def forward(real, layer, hidden, *arguments, **options):
        return hidden + 0.8 * (real(layer, hidden, *arguments, **options) - hidden)

    wrap(patch, llama.LlamaDecoderLayer, "forward", forward)

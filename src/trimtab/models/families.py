"""One entry per model family, which states what trimtab can do with it. Other code asks the entry, not the name.

A model that is not listed still trains, on the slow path: transformers' own forward pass and `generate`.

To add a model family to the fast path:

1. Add a `ModelFamily` to `FAMILIES`, under the `model_type` in its config.json. Only `title` and `capabilities`
   are needed if the model is built like Llama. Read the other fields to see where yours differs.
2. Add a tiny configuration to `FAST` in `benchmarks/random_models.py`, with whatever sets the family apart turned on.
   trimtab's attention function is given no mask, so a sliding window that exists only in the mask would be ignored
   silently. Make the window shorter than the tests' sequences. A family that takes images also goes in `VISION`.
3. Run `pytest tests/models tests/sampler tests/cpu_kernels tests/parallel tests/selfcheck -k <model_type>`, which
   compares it with the stock model.
4. Run `scripts/models_table.py`, which writes its row in docs/models.md.

This module imports no torch, because cached plans and exported jobs read it. It names classes by their `__name__`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The parts of trimtab's own code that can run a model. With none of them, it takes the slow path.

    A family's entry says which it supports, and `ModelSpec.capabilities` says which a run may use.
    """

    custom_attention: bool = False
    """trimtab's attention function replaces the stock one, and trimtab calls the decoder. The others all need this."""
    prefix_tree: bool = False
    """The learner packs a micro-batch into one prefix tree. Otherwise it pads the sequences into a batch."""
    kv_cache: bool = False
    """The sampler decodes with trimtab's KV cache, and so can use a packed copy of the weights."""
    sequence_parallel: bool = False
    """Ranks can split the tokens of a micro-batch, and exchange them for heads around attention."""
    tensor_parallel: bool = False
    """Ranks can split the layers' matrices, as the model's tensor-parallel plan says."""
    compiled_layers: bool = False
    """Linear layers, norms, MLPs and RoPE can run on the compiled CPU kernels and on the Triton kernels."""
    host_embedding: bool = False
    """The embedding table can stay in host memory, because the model reads it only by calling its module."""
    vision_encoder: bool = False
    """trimtab calls the vision encoder, and caches its outputs. It follows from `images`, so entries leave it out."""
    cuda_graphs: bool = False
    """A decode step can be a CUDA graph. Entries leave it out: a mixture has it only with `triton_experts` on."""


@dataclass(frozen=True)
class StateShape:
    """What a recurrent layer keeps for each sequence."""

    window: tuple[int, int]
    """The earlier inputs that its convolution needs, as tokens and channels."""
    scan: tuple[int, int, int] | None = None
    """The matrix of each head, if a scan follows the convolution."""


class ImageLayout(Enum):
    """How an image becomes tokens.

    A new layout needs its encoder in `vision_encoder.py`, its shapes in `dummy_images.py`, and its text in
    `tokenization/image_tokens.py`.
    """

    TILES = auto()
    """The image is scaled to a grid of square tiles, each with a fixed number of tokens."""
    PATCHES = auto()
    """The image keeps its shape. Each square of patches is a token, with a position in time, height and width."""
    SQUARE = auto()
    """The image is scaled to one square, with a fixed number of tokens."""
    POOLED = auto()
    """The image keeps its shape, and is scaled to fill a budget of tokens. Each is the mean of a square of patches."""


class ImageAttention(Enum):
    """Where the tokens of one image also attend to its later tokens."""

    CAUSAL = auto()
    """Nowhere."""
    BIDIRECTIONAL = auto()
    """In every layer."""
    BIDIRECTIONAL_IN_WINDOWS = auto()
    """In the layers with a sliding window, if the decoder's config sets `use_bidirectional_attention` to "vision"."""


@dataclass(frozen=True, kw_only=True)
class ImageSupport:
    """How a family of vision-language models takes images."""

    title: str
    """The family's name in the message that suggests models for data with images."""
    layout: ImageLayout
    attention: ImageAttention = ImageAttention.CAUSAL
    token_types_name: str | None = None
    """The argument of the stock forward pass that says which tokens are an image's."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """What trimtab knows about the models of one `model_type`. The defaults describe a family that is not listed."""

    title: str = ""
    """The models of this family, for the table in docs/models.md."""
    capabilities: Capabilities = field(default_factory=Capabilities)
    images: ImageSupport | None = None
    """None if trimtab trains the family on text alone."""
    decoder_types: tuple[str, ...] | None = None
    """For a family that can wrap any decoder, the `model_type`s of the decoders that the capabilities hold for."""
    has_text_class: bool = False
    """Whether `AutoModelForCausalLM` would load only the text half of its checkpoints. See `ModelFiles.text_only`."""
    padded_tokens: tuple[str, ...] = ()
    """The config's keys of the placeholder tokens that the model reads as the pad token, even if it sampled them."""
    overflows_float16: bool = False
    """Whether its activations outgrow float16, so that `tuning.dtype: auto` must not choose it."""

    # The layers, where they are not ordinary attention.
    state_shape: Callable[[Any], StateShape] | None = None
    """For a hybrid of attention and recurrent layers, the state of a recurrent one, from the decoder's config."""
    latent_attention: bool = False
    """Whether keys and values are expanded from a compressed vector, as in DeepSeek V3."""
    borrows_kv: bool = False
    """Whether the last `num_kv_shared_layers` layers use the keys and values of the last other layer of their type."""

    # The LM head.
    divides_logits: bool = False
    """Whether the logits are divided by the config's `logits_scaling`."""
    caps_logits: bool = False
    """Whether the logits are soft-capped at the `final_logit_softcapping` in the decoder's config."""

    # The classes that CPU and GPU kernels replace. A class that no entry names runs its stock code.
    norm_class: str | None = None
    """Its RMSNorm."""
    norm_offset: float = 0.0
    """What that norm adds to its weight before it multiplies by it."""
    mlp_class: str | None = None
    """Its MLP, if that computes down_proj(act_fn(gate_proj(x)) * up_proj(x))."""
    repeats_rotary_tables: bool = True
    """Whether its rotary tables hold each angle twice, once for each member of a pair of features."""
    decoder_layer_class: str | None = None
    """Its decoder layer, if that computes what Llama's does, with at most QKV biases, QK norms and a window added."""
    window_in_config: bool = False
    """Whether that layer's attention reads `sliding_window` from the config, and not from an attribute of its own."""

    # Tensor parallelism.
    tp_plan: Mapping[str, str] | None = None
    """The style of each projection of a layer, if transformers' plan is not to be used. See `tp_plan.py`."""
    transposed_weights: bool = False
    """Whether the projections store their weights as [inputs, outputs], as transformers' `Conv1D` does."""

    small_shape: Mapping[str, Any] | None = field(default_factory=lambda: _SMALL)
    """The config's arguments for the small model on which `trimtab doctor --full` checks a family of text models.

    It is None for a family that runs none of trimtab's code beyond what the others do, which keeps that command quick.
    """


def _short_convolution(config: Any) -> StateShape:
    return StateShape(window=(config.conv_L_cache - 1, config.hidden_size))


def _gated_delta_net(config: Any) -> StateShape:
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim
    channels = 2 * config.linear_num_key_heads * key_size + config.linear_num_value_heads * value_size
    window = config.linear_conv_kernel_dim - 1, channels
    return StateShape(window, scan=(config.linear_num_value_heads, key_size, value_size))


def _mamba2(heads: int, head_dim: int, state_size: int, groups: int, conv_width: int) -> StateShape:
    return StateShape((conv_width - 1, heads * head_dim + 2 * groups * state_size), (heads, head_dim, state_size))


def _nemotron_mamba2(c: Any) -> StateShape:
    return _mamba2(c.mamba_num_heads, c.mamba_head_dim, c.ssm_state_size, c.n_groups, c.conv_kernel)


def _granite_mamba2(c: Any) -> StateShape:
    return _mamba2(c.mamba_n_heads, c.mamba_d_head, c.mamba_d_state, c.mamba_n_groups, c.mamba_d_conv)


_SMALL: dict[str, Any] = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}

_DENSE_DECODER = Capabilities(
    custom_attention=True,
    prefix_tree=True,
    kv_cache=True,
    sequence_parallel=True,
    tensor_parallel=True,
    compiled_layers=True,
    host_embedding=True,
)
"""The capabilities of a decoder in which every layer is ordinary attention and one MLP."""
_WHOLE_MATRICES = replace(_DENSE_DECODER, tensor_parallel=False)
"""Those of a decoder whose matrices trimtab cannot split, such as one with experts."""
_HYBRID = replace(_WHOLE_MATRICES, sequence_parallel=False)
"""Those of a decoder with recurrent layers, which need all of a sequence's tokens on one rank."""
_DENSE_HYBRID = replace(_HYBRID, tensor_parallel=True)

_LFM2 = ModelFamily(capabilities=_HYBRID, state_shape=_short_convolution, small_shape=None)
_DELTA_NET = ModelFamily(capabilities=_HYBRID, state_shape=_gated_delta_net, norm_offset=1.0, small_shape=None)
_LATENT = ModelFamily(capabilities=_WHOLE_MATRICES, latent_attention=True, small_shape=None)
_GEMMA = ModelFamily(capabilities=_DENSE_DECODER, overflows_float16=True, caps_logits=True, norm_offset=1.0)
_GEMMA4 = ModelFamily(capabilities=_WHOLE_MATRICES, overflows_float16=True, borrows_kv=True, caps_logits=True)
_QWEN_IMAGES = ImageSupport(title="Qwen3-VL", layout=ImageLayout.PATCHES, token_types_name="mm_token_type_ids")
_QWEN3_5 = replace(_DELTA_NET, images=replace(_QWEN_IMAGES, title="Qwen3.5"), has_text_class=True)
_SMOLVLM = ModelFamily(
    title="SmolVLM, Idefics3",
    capabilities=_DENSE_DECODER,
    images=ImageSupport(title="SmolVLM", layout=ImageLayout.TILES),
    decoder_types=("llama", "qwen2"),
)

FAMILIES = {
    "llama": ModelFamily(
        title="Llama, SmolLM2",
        capabilities=_DENSE_DECODER,
        norm_class="LlamaRMSNorm",
        mlp_class="LlamaMLP",
        decoder_layer_class="LlamaDecoderLayer",
    ),
    "qwen2": ModelFamily(
        title="Qwen2, Qwen2.5",
        capabilities=_DENSE_DECODER,
        norm_class="Qwen2RMSNorm",
        mlp_class="Qwen2MLP",
        decoder_layer_class="Qwen2DecoderLayer",
    ),
    "qwen3": ModelFamily(
        title="Qwen3",
        capabilities=_DENSE_DECODER,
        norm_class="Qwen3RMSNorm",
        mlp_class="Qwen3MLP",
        decoder_layer_class="Qwen3DecoderLayer",
    ),
    "mistral": ModelFamily(
        title="Mistral",
        capabilities=_DENSE_DECODER,
        norm_class="MistralRMSNorm",
        mlp_class="MistralMLP",
        decoder_layer_class="MistralDecoderLayer",
        window_in_config=True,
    ),
    "gemma2": replace(_GEMMA, title="Gemma 2", norm_class="Gemma2RMSNorm", mlp_class="Gemma2MLP"),
    "gemma3_text": replace(_GEMMA, title="Gemma 3, text only", norm_class="Gemma3RMSNorm", mlp_class="Gemma3MLP"),
    "phi3": ModelFamily(
        title="Phi-3",
        capabilities=_DENSE_DECODER,
        norm_class="Phi3RMSNorm",
        # transformers' plan gathers the outputs of the fused matrices, so every rank would compute all the heads.
        tp_plan={
            "self_attn.qkv_proj": "qkv_colwise",
            "self_attn.o_proj": "rowwise",
            "mlp.gate_up_proj": "packed_colwise",
            "mlp.down_proj": "rowwise",
        },
    ),
    "granite": ModelFamily(
        title="Granite 3",
        capabilities=_DENSE_DECODER,
        divides_logits=True,
        norm_class="GraniteRMSNorm",
        mlp_class="GraniteMLP",
    ),
    "gpt2": ModelFamily(
        title="GPT-2",
        capabilities=_DENSE_DECODER,
        # transformers has no plan for it.
        tp_plan={
            "attn.c_attn": "qkv_colwise",
            "attn.c_proj": "rowwise",
            "mlp.c_fc": "colwise",
            "mlp.c_proj": "rowwise",
        },
        transposed_weights=True,
        small_shape={"n_embd": 256, "n_head": 4},
    ),
    "olmo3": ModelFamily(
        title="Olmo 3", capabilities=_DENSE_DECODER, norm_class="Olmo3RMSNorm", mlp_class="Olmo3MLP", small_shape=None
    ),
    "smollm3": ModelFamily(
        title="SmolLM3",
        capabilities=_DENSE_DECODER,
        norm_class="SmolLM3RMSNorm",
        mlp_class="SmolLM3MLP",
        small_shape=None,
    ),
    "ministral3": ModelFamily(
        title="Ministral 3, text only",
        capabilities=_DENSE_DECODER,
        norm_class="Ministral3RMSNorm",
        mlp_class="Ministral3MLP",
        small_shape=None,
    ),
    "qwen3_moe": ModelFamily(
        title="Qwen3 MoE",
        capabilities=_WHOLE_MATRICES,
        norm_class="Qwen3MoeRMSNorm",
        mlp_class="Qwen3MoeMLP",
    ),
    "gpt_oss": ModelFamily(
        title="gpt-oss",
        capabilities=_WHOLE_MATRICES,
        overflows_float16=True,
        norm_class="GptOssRMSNorm",
        repeats_rotary_tables=False,
    ),
    "lfm2": replace(_LFM2, title="LFM2", capabilities=_DENSE_HYBRID, norm_class="Lfm2RMSNorm"),
    "lfm2_moe": replace(_LFM2, title="LFM2 MoE", norm_class="Lfm2MoeRMSNorm"),
    "qwen3_5_text": replace(
        _DELTA_NET,
        title="Qwen3.5, text only",
        capabilities=_DENSE_HYBRID,
        norm_class="Qwen3_5RMSNorm",
        mlp_class="Qwen3_5MLP",
    ),
    "qwen3_5_moe_text": replace(
        _DELTA_NET, title="Qwen3.5 MoE, text only", norm_class="Qwen3_5MoeRMSNorm", mlp_class="Qwen3_5MoeMLP"
    ),
    "qwen3_next": replace(
        _DELTA_NET, title="Qwen3-Next", norm_class="Qwen3NextRMSNorm", mlp_class="Qwen3NextMLP", small_shape=_SMALL
    ),
    "nemotron_h": ModelFamily(
        title="Nemotron-H, Nemotron 3",
        capabilities=_HYBRID,
        state_shape=_nemotron_mamba2,
        norm_class="NemotronHRMSNorm",
    ),
    "granitemoehybrid": ModelFamily(
        title="Granite 4",
        capabilities=_HYBRID,
        state_shape=_granite_mamba2,
        divides_logits=True,
        norm_class="GraniteMoeHybridRMSNorm",
        small_shape=None,
    ),
    "gemma4_text": replace(
        _GEMMA4,
        title="Gemma 4, text only",
        norm_class="Gemma4RMSNorm",
        mlp_class="Gemma4TextMLP",
        small_shape=_SMALL | {"global_head_dim": 128, "num_kv_shared_layers": 6},
    ),
    "deepseek_v3": replace(
        _LATENT,
        title="DeepSeek V3",
        norm_class="DeepseekV3RMSNorm",
        mlp_class="DeepseekV3MLP",
        small_shape=_SMALL | {"num_key_value_heads": 4},
    ),
    "glm4_moe_lite": replace(
        _LATENT,
        title="GLM-4.7-Flash",
        overflows_float16=True,
        norm_class="Glm4MoeLiteRMSNorm",
        mlp_class="Glm4MoeLiteMLP",
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2_5_vl": ModelFamily(
        title="Qwen2.5-VL",
        capabilities=_DENSE_DECODER,
        images=replace(_QWEN_IMAGES, title="Qwen2.5-VL"),
        norm_class="Qwen2_5_VLRMSNorm",
        mlp_class="Qwen2MLP",
    ),
    "qwen3_vl": ModelFamily(
        title="Qwen3-VL",
        capabilities=_DENSE_DECODER,
        images=_QWEN_IMAGES,
        norm_class="Qwen3VLTextRMSNorm",
        mlp_class="Qwen3VLTextMLP",
        decoder_layer_class="Qwen3VLTextDecoderLayer",
    ),
    "qwen3_vl_moe": ModelFamily(
        title="Qwen3-VL MoE",
        capabilities=_WHOLE_MATRICES,
        images=_QWEN_IMAGES,
        norm_class="Qwen3VLMoeTextRMSNorm",
        mlp_class="Qwen3VLMoeTextMLP",
    ),
    "qwen3_5": replace(_QWEN3_5, title="Qwen3.5", capabilities=_DENSE_HYBRID),
    "qwen3_5_moe": replace(_QWEN3_5, title="Qwen3.5 MoE"),
    "gemma3": replace(
        _GEMMA,
        title="Gemma 3",
        caps_logits=False,
        images=ImageSupport(
            title="Gemma 3",
            layout=ImageLayout.SQUARE,
            attention=ImageAttention.BIDIRECTIONAL,
            token_types_name="token_type_ids",
        ),
        norm_class="Gemma3RMSNorm",
    ),
    "gemma4": replace(
        _GEMMA4,
        title="Gemma 4",
        images=ImageSupport(
            title="Gemma 4",
            layout=ImageLayout.POOLED,
            attention=ImageAttention.BIDIRECTIONAL_IN_WINDOWS,
            token_types_name="mm_token_type_ids",
        ),
        padded_tokens=("image_token_id", "video_token_id", "audio_token_id"),
        small_shape=None,
    ),
    "mistral3": ModelFamily(
        title="Ministral 3, Mistral Small 3",
        capabilities=_DENSE_DECODER,
        decoder_types=("ministral3", "mistral"),
        small_shape=None,
    ),
}

OVERFLOWING_NAMES = ("gemma", "glm4", "gpt_oss", "plamo")
"""A family that is not listed overflows float16 if its `model_type` contains one of these."""


def family_of(model_type: str) -> ModelFamily:
    """Return the entry for a `model_type`. A family that is not listed gets a generic one, with no capabilities."""
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    return ModelFamily(overflows_float16=any(name in model_type for name in OVERFLOWING_NAMES))

"""One entry per model family, which states what trimtab can do with it. Other code asks the entry, not the name.

A model that is not listed still trains, on the slow path: transformers' own forward pass and `generate`.

To add a model family to the fast path:

1. Add a `ModelFamily` to `FAMILIES`, under the `model_type` in its config.json. Only `capabilities` is needed if
   the model is built like Llama. Read the other fields to see where yours differs.
2. Add a tiny configuration to `FAST` in `benchmarks/random_models.py`, with whatever sets the family apart turned on.
   trimtab's attention function is given no mask, so a sliding window that exists only in the mask would be ignored
   silently. Make the window shorter than the tests' sequences. A family that takes images also goes in `VISION`.
3. Run `pytest tests/models tests/sampler tests/cpu_kernels tests/parallel tests/selfcheck -k <model_type>`, which
   compares it with the stock model.
4. Add its row to docs/models.md.

This module imports no torch, because cached plans and exported jobs read it. It names classes by their `__name__`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto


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
    """The sampler decodes with trimtab's KV cache, and so can use CUDA graphs or a packed copy of the weights."""
    sequence_parallel: bool = False
    """Ranks can split the tokens of a micro-batch, and exchange them for heads around attention."""
    tensor_parallel: bool = False
    """Ranks can split the attention heads and the MLP's matrices."""
    compiled_layers: bool = False
    """On a CPU, linear layers, norms and MLPs can run on the compiled kernels."""
    host_embedding: bool = False
    """The embedding table can stay in host memory, because the model reads it only by calling its module."""
    vision_encoder: bool = False
    """trimtab calls the vision encoder, and caches its outputs. It follows from `images`, so entries leave it out."""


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


@dataclass(frozen=True, kw_only=True)
class ImageSupport:
    """How a family of vision-language models takes images."""

    title: str
    """The family's name in the message that suggests models for data with images."""
    layout: ImageLayout
    bidirectional: bool = False
    """Whether the tokens of one image all attend to each other."""
    token_types_name: str | None = None
    """The argument of the stock forward pass that says which tokens are an image's."""


@dataclass(frozen=True, kw_only=True)
class ModelFamily:
    """What trimtab knows about the models of one `model_type`. The defaults describe a family that is not listed."""

    capabilities: Capabilities = field(default_factory=Capabilities)
    images: ImageSupport | None = None
    """None if trimtab trains the family on text alone."""
    decoder_types: tuple[str, ...] | None = None
    """For a family that can wrap any decoder, the `model_type`s of the decoders that the capabilities hold for."""
    overflows_float16: bool = False
    """Whether its activations outgrow float16, so that `tuning.dtype: auto` must not choose it."""

    # The LM head.
    divides_logits: bool = False
    """Whether the logits are divided by the config's `logits_scaling`."""
    caps_logits: bool = False
    """Whether the logits are soft-capped at the config's `final_logit_softcapping`."""

    # The classes that compiled CPU kernels replace. A class that no entry names runs its stock code.
    norm_class: str | None = None
    """Its RMSNorm."""
    norm_offset: float = 0.0
    """What that norm adds to its weight before it multiplies by it."""
    mlp_class: str | None = None
    """Its MLP, if that computes down_proj(act_fn(gate_proj(x)) * up_proj(x))."""
    decoder_layer_class: str | None = None
    """Its decoder layer, if that computes what Llama's does, with at most QKV biases, QK norms and a window added."""
    window_in_config: bool = False
    """Whether that layer's attention reads `sliding_window` from the config, and not from an attribute of its own."""

    # Tensor parallelism.
    column_parallel: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    """The projections that are split by their outputs."""
    row_parallel: tuple[str, ...] = ("o_proj", "down_proj")
    """The projections that are split by their inputs."""
    transposed_weights: bool = False
    """Whether the projections store their weights as [inputs, outputs], as transformers' `Conv1D` does."""

    small_shape: Mapping[str, int] = field(
        default_factory=lambda: {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    )
    """The config's arguments for the small model on which `trimtab doctor --full` checks a family of text models."""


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

_GEMMA = ModelFamily(capabilities=_DENSE_DECODER, overflows_float16=True, caps_logits=True, norm_offset=1.0)
_SMOLVLM = ModelFamily(
    capabilities=_DENSE_DECODER,
    images=ImageSupport(title="SmolVLM", layout=ImageLayout.TILES),
    decoder_types=("llama", "qwen2"),
)

FAMILIES = {
    "llama": ModelFamily(
        capabilities=_DENSE_DECODER,
        norm_class="LlamaRMSNorm",
        mlp_class="LlamaMLP",
        decoder_layer_class="LlamaDecoderLayer",
    ),
    "qwen2": ModelFamily(
        capabilities=_DENSE_DECODER,
        norm_class="Qwen2RMSNorm",
        mlp_class="Qwen2MLP",
        decoder_layer_class="Qwen2DecoderLayer",
    ),
    "qwen3": ModelFamily(
        capabilities=_DENSE_DECODER,
        norm_class="Qwen3RMSNorm",
        mlp_class="Qwen3MLP",
        decoder_layer_class="Qwen3DecoderLayer",
    ),
    "mistral": ModelFamily(
        capabilities=_DENSE_DECODER,
        norm_class="MistralRMSNorm",
        mlp_class="MistralMLP",
        decoder_layer_class="MistralDecoderLayer",
        window_in_config=True,
    ),
    "gemma2": replace(_GEMMA, norm_class="Gemma2RMSNorm"),
    "gemma3_text": replace(_GEMMA, norm_class="Gemma3RMSNorm"),
    "phi3": ModelFamily(
        capabilities=_DENSE_DECODER,
        norm_class="Phi3RMSNorm",
        column_parallel=("qkv_proj", "gate_up_proj"),
    ),
    "granite": ModelFamily(
        capabilities=_DENSE_DECODER,
        divides_logits=True,
        norm_class="GraniteRMSNorm",
        mlp_class="GraniteMLP",
    ),
    "gpt2": ModelFamily(
        capabilities=_DENSE_DECODER,
        column_parallel=("c_attn", "c_fc"),
        row_parallel=("c_proj",),
        transposed_weights=True,
        small_shape={"n_embd": 256, "n_head": 4},
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2_5_vl": ModelFamily(
        capabilities=_DENSE_DECODER,
        images=ImageSupport(title="Qwen2.5-VL", layout=ImageLayout.PATCHES, token_types_name="mm_token_type_ids"),
        norm_class="Qwen2_5_VLRMSNorm",
        mlp_class="Qwen2MLP",
    ),
    "qwen3_vl": ModelFamily(
        capabilities=_DENSE_DECODER,
        images=ImageSupport(title="Qwen3-VL", layout=ImageLayout.PATCHES, token_types_name="mm_token_type_ids"),
        norm_class="Qwen3VLTextRMSNorm",
        mlp_class="Qwen3VLTextMLP",
        decoder_layer_class="Qwen3VLTextDecoderLayer",
    ),
    "gemma3": replace(
        _GEMMA,
        images=ImageSupport(
            title="Gemma 3", layout=ImageLayout.SQUARE, bidirectional=True, token_types_name="token_type_ids"
        ),
        norm_class="Gemma3RMSNorm",
    ),
}

OVERFLOWING_NAMES = ("gemma", "glm4", "gpt_oss", "plamo")
"""A family that is not listed overflows float16 if its `model_type` contains one of these."""


def family_of(model_type: str) -> ModelFamily:
    """Return the entry for a `model_type`. A family that is not listed gets a generic one, with no capabilities."""
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    return ModelFamily(overflows_float16=any(name in model_type for name in OVERFLOWING_NAMES))

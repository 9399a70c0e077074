"""Reads what a model's config says about it, before any weight is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from trimtab.core.errors import InputError, UntrustedCodeError, first_line, is_out_of_memory
from trimtab.models.adapter_embeddings import adapter_vocab_size
from trimtab.models.attention import register_attention
from trimtab.models.families import Capabilities, ImageSupport, ModelFamily, family_of
from trimtab.models.files import ModelFiles
from trimtab.models.hub_kernels import without_hub_kernels
from trimtab.models.recurrent_layers import can_redirect
from trimtab.models.submodules import get_decoder
from trimtab.models.tp_plan import read_tp_plan

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")


@dataclass(frozen=True)
class ModelSpec:
    """A model's transformers config, with what a run may do with the model."""

    config: Any
    trust_remote_code: bool
    parameters: int
    """The number of parameters of the base model, including any vision encoder."""
    paths_off: tuple[str, ...] = ()
    """The accelerated paths that the recipe or the self-check has turned off, with those that need them."""
    unsupported: str | None = None
    """Why tree attention cannot run this model, as a clause. None if it can."""

    @property
    def family(self) -> ModelFamily:
        return family_of(self.config.model_type)

    @property
    def capabilities(self) -> Capabilities:
        """What a run may use: the family's capabilities, unless the config or a path that is off rules them out."""
        if self.unsupported or "tree_attention" in self.paths_off:
            return Capabilities()
        host_waits = num_experts(self.text_config) and "triton_experts" in self.paths_off
        graphs = self.family.capabilities.kv_cache and not host_waits
        splits = self.family.capabilities.tensor_parallel and bool(read_tp_plan(self.text_config))
        return replace(
            self.family.capabilities, vision_encoder=self.takes_images, cuda_graphs=graphs, tensor_parallel=splits
        )

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context_length(self) -> int | None:
        text = self.text_config
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        return limit if limit and limit > 0 else None

    @property
    def takes_images(self) -> bool:
        """Whether trimtab can give the model images. Other vision-language models are trained on text alone."""
        return self.unsupported is None and find_image_support(self.config) is not None

    @property
    def loader_name(self) -> str:
        """The auto class with which a user's code loads the result, under the names that training gave its weights."""
        return str((AutoModelForImageTextToText if self.takes_images else auto_model_class(self.config)).__name__)

    @property
    def attn_implementation(self) -> dict[str, str] | str | None:
        """The `attn_implementation` to load the model with. The encoders keep their stock attention."""
        if not self.capabilities.custom_attention:
            return self.stock_attention
        name = register_attention()
        return {"": name, "text_config": name, "vision_config": "sdpa", "audio_config": "eager"}

    @property
    def stock_attention(self) -> str | None:
        return stock_attention(self.config)

    def skeleton(self, **options: Any) -> Any:
        """Build the model on the meta device. `options` go to `from_config`."""
        return _skeleton(auto_model_class(self.config), self.config, self.trust_remote_code, **options)


def read_model_spec(files: ModelFiles, trust_remote_code: bool, paths_off: tuple[str, ...] = ()) -> ModelSpec:
    """Read a model's config, and raise `InputError` unless transformers can build a causal language model from it."""
    with explain_load_errors(files):
        config = read_config(files.root, trust_remote_code)
        model = _skeleton(auto_model_class(config), config, trust_remote_code)
        if files.base and (size := adapter_vocab_size(files, model)) != config.get_text_config().vocab_size:
            config.get_text_config().vocab_size = size
            model = _skeleton(auto_model_class(config), config, trust_remote_code)
        full_model = model
        if _is_vision_language(config) and not hasattr(model.config, "vision_config"):  # Only its text half loads.
            full_model = _skeleton(AutoModelForImageTextToText, config, trust_remote_code)
    is_masked_lm = any(name.endswith("MaskedLM") for name in config.architectures or ())
    if is_masked_lm or getattr(config, "is_encoder_decoder", False):
        problem = f"{files.name} ({config.model_type}) is not a causal language model."
        raise InputError(problem, key="model", remedy="Choose one that is.")
    parameters = sum(weight.numel() for weight in full_model.parameters())
    return ModelSpec(config, trust_remote_code, parameters, paths_off, _unsupported_reason(config, model))


def read_config(files: ModelFiles, trust_remote_code: bool) -> Any:
    """Return the config to load these files with, which is the decoder's alone if they are `text_only`."""
    config = AutoConfig.from_pretrained(files.folder, trust_remote_code=trust_remote_code)
    if files.text_only:
        quantization, config = getattr(config, "quantization_config", None), config.get_text_config()
        if quantization:
            config.quantization_config = quantization
    return without_hub_kernels(config)


def find_image_support(config: Any) -> ImageSupport | None:
    """Return how a model takes images, or None if its family takes none or its config has no vision encoder."""
    return family_of(config.model_type).images if getattr(config, "vision_config", None) else None


@contextmanager
def explain_load_errors(files: ModelFiles) -> Iterator[None]:
    """Turn a library's failure to load these files into an `InputError`. An OOM passes through unchanged."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            remedy = "If you trust it, set trust_remote_code: true."
            raise UntrustedCodeError(f"{files.name} comes with its own code.", key="model", remedy=remedy) from None
        problem = f"transformers cannot load {files.name} as a causal language model: {first_line(error)[:300]}"
        raise InputError(problem, key="model") from None


def short_table_length(config: Any) -> int | None:
    """Return the most tokens for which a LongRoPE model uses its short rotary table, or None for any other model."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else None


def stock_attention(config: Any) -> str | None:
    """Return the `attn_implementation` with which stock transformers computes a model correctly, or None for any.

    Its usual choice, SDPA, would ignore a soft cap on the scores.
    """
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def auto_model_class(config: Any) -> Any:
    """Return the class that loads a model. A listed family is loaded whole, as TRL and vLLM load it."""
    if family_of(config.model_type).has_text_class:
        return AutoModelForImageTextToText
    has_no_text_class = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and _is_vision_language(config)
    return AutoModelForImageTextToText if has_no_text_class else AutoModelForCausalLM


def num_experts(text_config: Any) -> int:
    """Return the number of routed experts in each of a decoder's mixtures, or zero if it has none."""
    layer_types = getattr(text_config, "layer_types", None) or ()
    if "mlp" in layer_types and "moe" not in layer_types:  # Nemotron-H's config has a number either way.
        return 0
    counts = (getattr(text_config, name, None) for name in EXPERT_COUNT_KEYS)
    return next((count for count in counts if isinstance(count, int)), 0)


def _unsupported_reason(config: Any, model: Any) -> str | None:
    text = config.get_text_config()
    family = family_of(config.model_type)
    if not type(model).__module__.startswith("transformers.models."):
        return "it comes with its own modeling code"
    if not family.capabilities.custom_attention:
        return f"trimtab has no tree attention for {config.model_type} models"
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return "its attention is bidirectional"
    if family.decoder_types and text.model_type not in family.decoder_types:
        return f"trimtab has no tree attention for {config.model_type} with a {text.model_type} decoder"
    if family.state_shape and not can_redirect(get_decoder(model)):
        return "this release of transformers computes its recurrent layers in a way that trimtab does not know"
    return None


def _is_vision_language(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _skeleton(auto_class: Any, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    with torch.device("meta"):
        return auto_class.from_config(deepcopy(config), trust_remote_code=trust_remote_code, **options)

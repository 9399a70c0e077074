"""What a model's configuration says about it, before any weight is loaded."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from trimtab.core.errors import InputError, UntrustedCodeError, first_line
from trimtab.models import attention
from trimtab.models.adapter_embeddings import adapter_vocabulary
from trimtab.models.families import Capabilities, ModelFamily, family_of
from trimtab.models.files import ModelFiles
from trimtab.models.hub_kernels import without_hub_kernels


@dataclass(frozen=True)
class ModelSpec:
    config: Any
    trust_remote_code: bool
    parameters: int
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
        return replace(self.family.capabilities, vision_encoder=self.takes_images)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def context_length(self) -> int | None:
        limit = getattr(self.text_config, "max_position_embeddings", None) or getattr(
            self.text_config, "max_seq_len", None
        )
        return limit if limit and limit > 0 else None

    @property
    def takes_images(self) -> bool:
        """In trimtab. Other models with a tower are trained on text alone."""
        return self.unsupported is None and self.family.images is not None

    @property
    def attn_implementation(self) -> dict[str, str] | str | None:
        """What transformers is given as `attn_implementation`."""
        if not self.capabilities.custom_attention:
            return self.stock_attention
        ours = attention.register()
        return {"": ours, "text_config": ours, "vision_config": "sdpa"}

    @property
    def stock_attention(self) -> str | None:
        """The `attn_implementation` with which stock transformers computes this model correctly."""
        return stock_attention(self.config)

    def skeleton(self, **options: Any) -> Any:
        """The model without storage."""
        return _skeleton(auto_model_class(self.config), self.config, self.trust_remote_code, **options)


def read_model_spec(files: ModelFiles, trust_remote_code: bool, paths_off: tuple[str, ...] = ()) -> ModelSpec:
    try:
        config = AutoConfig.from_pretrained(files.root.folder, trust_remote_code=trust_remote_code)
        config = without_hub_kernels(config)
        model = whole = _skeleton(auto_model_class(config), config, trust_remote_code)
        if files.base and (size := adapter_vocabulary(files, model)) != config.get_text_config().vocab_size:
            config.get_text_config().vocab_size = size
            model = whole = _skeleton(auto_model_class(config), config, trust_remote_code)
        if _sees_images(config) and not hasattr(model.config, "vision_config"):  # Only its text half is loaded.
            whole = _skeleton(AutoModelForImageTextToText, config, trust_remote_code)
    except Exception as error:
        raise unloadable(files, error) from None
    if getattr(config, "is_encoder_decoder", False) or _masked(config):
        raise InputError(
            f"model: {files.name} ({config.model_type}) is not a causal language model. Choose one that is."
        )
    parameters = sum(p.numel() for p in whole.parameters())
    return ModelSpec(config, trust_remote_code, parameters, paths_off, _why_unsupported(config, model))


def stock_attention(config: Any) -> str | None:
    """None leaves the choice to transformers. Its usual choice, SDPA, would ignore a soft cap on the scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def auto_model_class(config: Any) -> Any:
    only_with_images = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and _sees_images(config)
    return AutoModelForImageTextToText if only_with_images else AutoModelForCausalLM


def unloadable(files: ModelFiles, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return UntrustedCodeError(
            f"{files.name} comes with its own code.",
            key="model",
            remedy="If you trust it, set trust_remote_code: true.",
        )
    return InputError(
        f"model: transformers cannot load {files.name} as a causal language model: {first_line(error)[:300]}"
    )


def kv_cache_dims(text_config: Any) -> tuple[int, int, int]:
    """Layers, key heads, and the size of a head. Where layers differ, the last one's."""
    layers = text_config.num_hidden_layers
    config = (
        text_config.per_layer_config[layers - 1] if getattr(text_config, "is_heterogeneous", False) else text_config
    )
    heads = getattr(config, "num_attention_heads", None) or 1
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return layers, getattr(config, "num_key_value_heads", None) or heads, width


def _why_unsupported(config: Any, model: Any) -> str | None:
    text, family = config.get_text_config(), family_of(config.model_type)
    if not type(model).__module__.startswith("transformers.models."):
        return "it comes with its own modeling code"
    if not family.capabilities.custom_attention:
        return f"trimtab has no tree attention for {config.model_type} models"
    if getattr(text, "use_bidirectional_attention", False):
        return "its attention is bidirectional"
    if family.decoder_types and text.model_type not in family.decoder_types:
        return f"trimtab has no tree attention for {config.model_type} with a {text.model_type} decoder"
    return None


def _sees_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _masked(config: Any) -> bool:
    return any(name.endswith("MaskedLM") for name in config.architectures or ())


def _skeleton(loader: Any, config: Any, trust_remote_code: bool, **options: Any) -> Any:
    with torch.device("meta"):
        return loader.from_config(deepcopy(config), trust_remote_code=trust_remote_code, **options)

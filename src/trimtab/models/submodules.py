"""Finds the parts of a transformers model: its decoder, its vision encoder, its embeddings and its layers."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def unwrap_peft(tuned: Any) -> Any:
    """Return the transformers model inside peft's wrapper, with the adapter's layers in it, or the model itself."""
    return tuned.get_base_model() if hasattr(tuned, "get_base_model") else tuned


def get_decoder(model: Any) -> Any:
    """Return the text backbone, without the LM head or a vision encoder."""
    body = model.base_model
    return getattr(body, "language_model", None) or getattr(body, "text_model", body)


def vision_encoder_weights(model: Any) -> set[nn.Parameter]:
    """Return the weights of the vision encoder and its projector. A text-only model has none."""
    return set(model.base_model.parameters()) - set(get_decoder(model).parameters())


def embedding_paths(model: Any) -> list[str]:
    """Return the module names of the input embeddings and the LM head."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [path for path, module in model.named_modules() if module in layers]


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """Return the model's repeated blocks, including those of a vision encoder."""
    return list(_outermost_layers(model, getattr(model, "_no_split_modules", None) or ()))


def _outermost_layers(module: nn.Module, class_names: Collection[str]) -> Iterator[nn.Module]:
    is_listed = any(cls.__name__ in class_names for cls in type(module).__mro__)
    if is_listed or isinstance(module, GradientCheckpointingLayer):
        yield module
    else:
        for child in module.children():
            yield from _outermost_layers(child, class_names)

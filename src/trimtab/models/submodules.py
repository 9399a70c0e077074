"""Finds the parts of a transformers model."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def get_decoder(model: Any) -> Any:
    """The text backbone, without the output layer or a vision tower."""
    body = model.base_model
    return getattr(body, "language_model", None) or getattr(body, "text_model", body)


def vision_encoder_weights(model: Any) -> set[nn.Parameter]:
    """Those of the encoder and of its projection. A model of text alone has none."""
    return set(model.base_model.parameters()) - set(get_decoder(model).parameters())


def embedding_paths(model: Any) -> list[str]:
    """The module names of a transformers model's input embeddings and LM head."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    return [path for path, module in model.named_modules() if any(module is layer for layer in layers)]


def _layers(module: nn.Module, class_names: Collection[str]) -> Iterator[nn.Module]:
    """The outermost only."""
    if isinstance(module, GradientCheckpointingLayer) or any(
        kind.__name__ in class_names for kind in type(module).__mro__
    ):
        yield module
    else:
        for child in module.children():
            yield from _layers(child, class_names)


def transformer_layers(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, those of a vision tower too."""
    return list(_layers(model, getattr(model, "_no_split_modules", None) or ()))


def unwrap_peft(tuned: Any) -> Any:
    """Return the transformers model inside peft's wrapper, with the adapter's layers in it, or the model itself."""
    return tuned.get_base_model() if hasattr(tuned, "get_base_model") else tuned

"""Handles the embedding tables that come with some adapters, such as one with added tokens.

peft stores whole embedding tables beside the LoRA weights when the vocabulary was resized or an embedding is targeted.
They replace the base model's, and may stay frozen. Every result that is made from such an adapter must keep them.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch

from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import TensorReaders, open_tensors, stored_shapes
from trimtab.models.submodules import embedding_paths, unwrap_peft


def embedding_keys(keys: Iterable[str], model: Any) -> dict[str, str]:
    """Map each of an adapter's stored keys that belongs to an embedding layer to the name that peft gives it today."""
    paths = embedding_paths(model)
    names = {}
    for key in keys:
        for path in paths:
            _, is_in_layer, parameter = key.rpartition(f".{path.rpartition('.')[2]}.")
            if is_in_layer and "lora_" not in parameter:
                names[key] = f"base_model.model.{path}.{parameter}"
    return names


def adapter_vocab_size(files: ModelFiles, model: Any) -> int:
    """Return the number of embeddings that the adapter in `files` needs its base, `model`, to have."""
    shapes = stored_shapes(files.weight_files())
    if sizes := [shapes[key][0] for key in embedding_keys(shapes, model) if key.endswith(".weight")]:
        return max(sizes)
    indices = (files.adapter_config or {}).get("trainable_token_indices") or []
    tokens = chain(*indices.values()) if isinstance(indices, dict) else indices
    return max([model.config.get_text_config().vocab_size, *(token + 1 for token in tokens)])


@torch.no_grad()
def resize_vocabulary(model: Any, size: int) -> None:
    """Truncate or extend the embeddings. New ones are zeros, so that they are the same each time the model loads."""
    if size != (old_size := model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(size, mean_resizing=False)
        for path in embedding_paths(model):
            for parameter in model.get_submodule(path).parameters():
                parameter[old_size:] = 0


def frozen_embeddings(files: ModelFiles | None, tuned: Any) -> TensorReaders:
    """Return the tables in an adapter's file that replace frozen parameters of `tuned`, by parameter name."""
    if files is None or files.base is None or (model := unwrap_peft(tuned)) is tuned:
        return {}
    stored = open_tensors(files.weight_files())
    frozen = {name for name, weight in tuned.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: stored[key] for key, name in embedding_keys(stored, model).items() if name in frozen}

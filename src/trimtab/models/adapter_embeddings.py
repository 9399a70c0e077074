"""The embeddings that an adapter brings with it, as one with added tokens does.

peft stores whole embedding tables beside the LoRA weights when the vocabulary was resized or an embedding is targeted.
They replace the base model's, and may stay frozen. Every result that is made from such an adapter must keep them.
"""

from collections.abc import Iterable
from typing import Any

import torch

from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import TensorReaders, open_tensors, stored_shapes
from trimtab.models.submodules import embedding_paths

_PEFT_PREFIX = "base_model.model."


def embedding_keys(keys: Iterable[str], model: Any) -> dict[str, str]:
    """Of an adapter's stored keys, those under an embedding layer, each with the name that peft gives it today."""
    paths, found = embedding_paths(model), {}
    for key in keys:
        for path in paths:
            _, is_under, rest = key.rpartition(f".{path.rpartition('.')[2]}.")
            if is_under and "lora_" not in rest:
                found[key] = f"{_PEFT_PREFIX}{path}.{rest}"
    return found


def adapter_vocabulary(files: ModelFiles, model: Any) -> int:
    """The number of embeddings that the adapter in `files` needs of its base, `model`."""
    shapes = stored_shapes(files.weight_files())
    if rows := [shapes[key][0] for key in embedding_keys(shapes, model) if key.endswith(".weight")]:
        return max(rows)
    trained = (files.adapter_config or {}).get("trainable_token_indices") or []
    tokens = [token for each in trained.values() for token in each] if isinstance(trained, dict) else trained
    return max([model.config.get_text_config().vocab_size, *(token + 1 for token in tokens)])


@torch.no_grad()
def resize_vocabulary(model: Any, size: int) -> None:
    """Cut or extend the embeddings. New rows are zeros, so that they are the same each time the model is loaded."""
    if size != (old_size := model.config.get_text_config().vocab_size):
        model.resize_token_embeddings(size, mean_resizing=False)
        for path in embedding_paths(model):
            for parameter in model.get_submodule(path).parameters():
                parameter[old_size:] = 0


def frozen_embeddings(files: ModelFiles | None, tuned: Any) -> TensorReaders:
    """The tables in an adapter's file that replace frozen parameters of `tuned`, by those parameters' names."""
    if files is None or files.base is None or not hasattr(tuned, "get_base_model"):
        return {}
    stored = open_tensors(files.weight_files())
    frozen = {name for name, weight in tuned.named_parameters(remove_duplicate=False) if not weight.requires_grad}
    return {name: stored[key] for key, name in embedding_keys(stored, tuned.get_base_model()).items() if name in frozen}

"""Loading a rank's part of a policy, without ever holding the whole.

transformers reads the files as it always does, with its renaming, joining and quantising. As each matrix of a decoder
layer arrives, the rank keeps its piece and leaves a stand-in with a shape and no size. Adapters are then added as in one
process, so they start from the same random numbers.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from transformers import core_model_loading

from trimtab.core.errors import InputError
from trimtab.models.architecture import Architecture
from trimtab.models.files import ModelFiles
from trimtab.models.loading import load_policy
from trimtab.parallel.layouts import refusal
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.part import Hollowed, Part, decoder_layers, spread
from trimtab.parallel.tensor_parallel import block_of
from trimtab.recipe.schema import Tuning


def load_part(
    files: ModelFiles,
    architecture: Architecture,
    tuning: Tuning,
    mesh: Mesh,
    *,
    seed: int,
    longest: int,
    role: str = "policy",
) -> Part:
    """As `load_policy`."""
    if reason := refusal(mesh.knobs, architecture, tuning, files):
        raise InputError(reason)
    hollowed: Hollowed = {}
    copied = (files.adapter_config or {}).get("modules_to_save") or tuning.train_modules or ()
    with nullcontext() if mesh.whole else _keeping_pieces(mesh, getattr(torch, tuning.dtype), copied, hollowed):
        policy = load_policy(
            files, architecture, tuning, device=str(mesh.device), seed=seed, longest=longest, role=role
        )
    part = spread(policy, mesh, hollowed)
    if hollowed:
        raise InputError(
            f"model: the weights of {files.name} are rewritten after they have been read, so they cannot be read in "
            "pieces. Set resources.sharding to false and resources.tensor_parallel to 1, or name a plain model."
        )
    return part


@contextmanager
def _keeping_pieces(mesh: Mesh, dtype: torch.dtype, copied: Any, hollowed: Hollowed) -> Iterator[None]:
    """`copied` are the modules that peft trains a copy of, for which it needs their values."""
    place = core_model_loading.set_param_for_module

    @cache
    def layer_prefixes(model: Any) -> tuple[str, ...]:
        layers = set(decoder_layers(model))
        return tuple(f"{name}." for name, module in model.named_modules() if module in layers)

    def place_hollow(model: Any, name: str, *arguments: Any, **options: Any) -> None:
        place(model, name, *arguments, **options)
        if not name.startswith(layer_prefixes(model)) or any(f"{suffix}." in name for suffix in copied):
            return
        path, _, attribute = name.rpartition(".")
        weight = model.get_submodule(path)._parameters.get(attribute)
        if weight is None or weight.is_meta or weight.ndim < 2 or weight.dtype not in (dtype, torch.uint8):
            return
        piece = block_of(name, weight.shape, model.config.get_text_config(), mesh.tensor)
        if mesh.sharding:
            piece = piece.chunk(mesh.replicas.rank, mesh.replicas.size)
        kept = piece.cut(weight.data)
        weight.data = weight.data.new_zeros(()).expand(weight.shape)
        hollowed[weight.untyped_storage()] = kept.cpu() if mesh.on_host else kept

    with (
        patch.object(core_model_loading, "set_param_for_module", place_hollow),
        # The one would reserve room for the whole model on the device, and the other read ahead without a bound.
        patch("transformers.modeling_utils.caching_allocator_warmup"),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield

"""Loads one rank's slices of a policy, without ever holding the whole model.

transformers reads the files as it always does, with its renaming, fusing and quantizing. As each matrix of a decoder
layer arrives, the rank keeps its slice and leaves a placeholder. Adapters are then added as in one process, so they
start from the same random numbers.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, partialmethod
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from torch import nn
from transformers import core_model_loading

from trimtab.core.errors import InputError
from trimtab.core.patching import replaced_attribute
from trimtab.models.files import ModelFiles
from trimtab.models.loading import load_policy
from trimtab.models.spec import ModelSpec, num_experts
from trimtab.models.tensor_slice import TensorSlice
from trimtab.parallel.expert_loading import reading_own_experts
from trimtab.parallel.expert_parallel import expert_slice, is_expert_weight
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.placeholders import PlaceholderWeights
from trimtab.parallel.sharded_model import ShardedModel, decoder_layers, parallelize
from trimtab.parallel.tensor_parallel import tensor_parallel_slice
from trimtab.parallel.validate import check_parallel_dims
from trimtab.recipe.schema import TuningConfig


def load_sharded_model(
    files: ModelFiles,
    spec: ModelSpec,
    tuning: TuningConfig,
    mesh: Mesh,
    *,
    seed: int,
    longest: int,
    role: str = "policy",
) -> ShardedModel:
    """Do what `load_policy` does, for one rank of the mesh."""
    check_parallel_dims(mesh.dims, spec, tuning, files, role)
    placeholders = PlaceholderWeights(cpu_offload=mesh.cpu_offload)
    modules_to_save = (files.adapter_config or {}).get("modules_to_save") or tuning.train_modules or ()
    if not mesh.holds_whole_model:  # Joining would allocate whole weights.
        spec = replace(spec, paths_off=(*spec.paths_off, "joined_projections"))
    with nullcontext() if mesh.holds_whole_model else _load_slices_only(mesh, tuning, modules_to_save, placeholders):
        policy = load_policy(files, spec, tuning, device=str(mesh.device), seed=seed, longest=longest, role=role)
    model = parallelize(policy, mesh, placeholders)
    if placeholders:
        raise InputError(
            f"the weights of {files.name} are rewritten after they have been read, so they cannot be read in slices.",
            key="model",
            remedy="Set sharding to false, and tensor_parallel and expert_parallel to 1, or name a plain model.",
        )
    return model


@contextmanager
def _load_slices_only(
    mesh: Mesh, tuning: TuningConfig, modules_to_save: Collection[str], placeholders: PlaceholderWeights
) -> Iterator[None]:
    """Make transformers and peft work with placeholders. `modules_to_save` stay whole, since peft copies them."""
    set_param = core_model_loading.set_param_for_module
    dtype = getattr(torch, tuning.dtype)
    patches = ExitStack()
    read_in_part: dict[str, TensorSlice] = {}

    def call_materialized(module: nn.Module, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with placeholders.materialize_module(module):
            return method(module, *args, **kwargs)

    @cache
    def layer_prefixes(model: Any) -> tuple[str, ...]:
        layers = set(decoder_layers(model))
        for layer in layers:  # The slow path runs a forward pass to probe the LM head. Some kernels need real weights.
            forward = partial(call_materialized, layer, type(layer).forward)
            patches.enter_context(replaced_attribute(layer, "forward", forward))
        return tuple(f"{name}." for name, module in model.named_modules() if module in layers)

    def may_slice(model: Any, name: str) -> bool:
        return name.startswith(layer_prefixes(model)) and not any(f"{suffix}." in name for suffix in modules_to_save)

    def set_param_and_slice(model: Any, name: str, *args: Any, **kwargs: Any) -> None:
        set_param(model, name, *args, **kwargs)
        if not may_slice(model, name):
            return
        path, _, attribute = name.rpartition(".")
        weight = model.get_submodule(path)._parameters.get(attribute)
        if weight is None or weight.is_meta:
            return
        held = read_in_part.get(name) or TensorSlice.whole(weight.shape)
        if held.is_whole and (weight.ndim < 2 or weight.dtype not in (dtype, torch.uint8)):
            return
        own_slice = tensor_parallel_slice(name, weight.shape, model.config.get_text_config(), mesh.tensor)
        replicas = mesh.replicas
        if mesh.expert.size > 1 and is_expert_weight(name):
            own_slice = expert_slice(name, held.whole_shape, num_experts(model.config.get_text_config()), mesh.expert)
            replicas = mesh.expert_replicas
        if mesh.sharding:
            own_slice = own_slice.chunk(replicas.rank, replicas.size)
        placeholders.replace(weight, own_slice, held)

    with patches:
        if mesh.expert.size > 1 and tuning.method != "qlora":  # QLoRA has its own reader, of one expert at a time.
            read_in_part = patches.enter_context(reading_own_experts(mesh.expert, may_slice))
        patches.enter_context(replaced_attribute(core_model_loading, "set_param_for_module", set_param_and_slice))
        # Merging an adapter is elementwise, so it is right on the slice although the rest of the matrix is zeros.
        for lora_class in (lora.Linear, lora.Conv1d, lora.ParamWrapper):
            merge = partialmethod(call_materialized, lora_class.merge)
            patches.enter_context(replaced_attribute(lora_class, "merge", merge))
        yield

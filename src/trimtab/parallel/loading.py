"""Loading a rank's part of a policy, without ever holding the whole.

transformers reads the files as it always does, with its renaming, joining and quantizing. As each matrix of a decoder
layer arrives, the rank keeps its piece and leaves a stand-in. Adapters are then added as in one process, so they start
from the same random numbers.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial, partialmethod
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from torch import nn
from transformers import core_model_loading

from trimtab.core.errors import InputError
from trimtab.models.files import ModelFiles
from trimtab.models.loading import load_policy
from trimtab.models.pretrained import temporary_attribute
from trimtab.models.spec import ModelSpec
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.placeholders import PlaceholderWeights
from trimtab.parallel.sharded_model import ShardedModel, decoder_layers, parallelize
from trimtab.parallel.tensor_parallel import block_of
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
    """As `load_policy`."""
    check_parallel_dims(mesh.dims, spec, tuning, files)
    stand_ins, dtype = PlaceholderWeights(on_host=mesh.on_host), getattr(torch, tuning.dtype)
    copied = (files.adapter_config or {}).get("modules_to_save") or tuning.train_modules or ()
    with nullcontext() if mesh.holds_whole_model else _keeping_pieces(mesh, dtype, copied, stand_ins):
        policy = load_policy(files, spec, tuning, device=str(mesh.device), seed=seed, longest=longest, role=role)
    part = parallelize(policy, mesh, stand_ins)
    if stand_ins:
        raise InputError(
            f"model: the weights of {files.name} are rewritten after they have been read, so they cannot be read in "
            "pieces. Set resources.sharding to false and resources.tensor_parallel to 1, or name a plain model."
        )
    return part


@contextmanager
def _keeping_pieces(
    mesh: Mesh, dtype: torch.dtype, copied: Collection[str], stand_ins: PlaceholderWeights
) -> Iterator[None]:
    """`copied` are the modules that peft trains a copy of, for which it needs their values."""
    place, changes = core_model_loading.set_param_for_module, ExitStack()

    def while_filled(module: nn.Module, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with stand_ins.filled(module):
            return method(module, *arguments, **options)

    @cache
    def layer_prefixes(model: Any) -> tuple[str, ...]:
        layers = set(decoder_layers(model))
        for layer in layers:  # The slow path probes its output layer, and some kernels refuse a stand-in.
            changes.enter_context(
                temporary_attribute(layer, "forward", partial(while_filled, layer, type(layer).forward))
            )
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
        stand_ins.hollow(weight, piece.chunk(mesh.replicas.rank, mesh.replicas.size) if mesh.sharding else piece)

    with changes:
        changes.enter_context(temporary_attribute(core_model_loading, "set_param_for_module", place_hollow))
        for kind in (lora.Linear, lora.Conv1d, lora.ParamWrapper):  # A merge adds to each number by itself.
            changes.enter_context(temporary_attribute(kind, "merge", partialmethod(while_filled, kind.merge)))
        yield

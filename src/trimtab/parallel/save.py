"""Saves a sharded model in the format of transformers. No rank holds more than one file's tensors at a time."""

import math
import re
from collections import ChainMap, deque
from collections.abc import Iterator
from copy import deepcopy
from itertools import chain, groupby
from pathlib import Path

from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from trimtab.models.safetensors_io import write_shards
from trimtab.parallel.sharded_model import ShardedModel, to_local


def save_sharded_model(sharded: ShardedModel, folder: Path) -> None:
    """Gather the weights a layer at a time, and write them on the first rank. Every rank must call it."""
    model = sharded.policy.model
    weights = dict(model.named_parameters())
    # A layer stays together, because the files may hold as one tensor what the model has as several.
    names_by_layer = (names for _, names in groupby(weights, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)))
    layers = (dict(ChainMap(*sharded.gather(names, lambda name: to_local(weights[name])))) for names in names_by_layer)
    if sharded.mesh.rank != 0:
        deque(layers, maxlen=0)  # This takes part in the collectives, and drops their results.
        return

    def checkpoint_tensors() -> Iterator[tuple[str, Tensor]]:
        persistent = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in persistent}
        for tensors in chain(layers, [buffers]):
            for key, tensor in revert_weight_conversion(model, tensors).items():
                yield key, tensor.to("cpu", copy=True)

    folder.mkdir(parents=True, exist_ok=True)
    specs = [sharded.shard_specs[name] for name in weights]
    total_bytes = sum(math.prod(spec.slice.whole_shape) * spec.dtype.itemsize for spec in specs)
    write_shards(checkpoint_tensors(), folder, total_bytes)
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)

"""Writing a model whose weights are split, as transformers loads it. No rank holds more than a file's worth."""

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
from trimtab.parallel.sharded_model import ShardedModel, local


def write_model(part: ShardedModel, folder: Path) -> None:
    """Every rank calls it, and the first writes."""
    model = part.policy.model
    weights = dict(model.named_parameters())
    # A layer stays together, because the files may hold as one tensor what the model has as several.
    layers = (names for _, names in groupby(weights, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)))
    wholes = (dict(ChainMap(*part.gathered(names, lambda name: local(weights[name])))) for names in layers)
    if part.mesh.rank:
        deque(wholes, maxlen=0)
        return

    def as_stored() -> Iterator[tuple[str, Tensor]]:
        saved = model.state_dict().keys()
        buffers = {name: buffer for name, buffer in model.named_buffers() if name in saved}
        for bucket in chain(wholes, [buffers]):
            for key, tensor in revert_weight_conversion(model, bucket).items():
                yield key, tensor.to("cpu", copy=True)

    folder.mkdir(parents=True, exist_ok=True)
    holdings = (part.holdings[name] for name in weights)
    write_shards(as_stored(), folder, sum(math.prod(h.piece.whole_shape) * h.dtype.itemsize for h in holdings))
    config = deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
